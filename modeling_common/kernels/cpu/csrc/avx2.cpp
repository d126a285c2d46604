#ifdef __x86_64__
#define FA_AVX2
#define FA_LANES 8
#define FA_RUN run_avx2
#define FA_TARGET "avx2,fma,f16c"
#define FA_KERNELS "run.h"
#include "on_target.h"
#endif
