#ifdef __x86_64__
#define FA_AVX512
#define FA_LANES 16
#define FA_RUN run_avx512
#define FA_TARGET "avx512f,avx512dq,avx2,fma,f16c"
#define FA_KERNELS "run.h"
#include "on_target.h"
#endif
