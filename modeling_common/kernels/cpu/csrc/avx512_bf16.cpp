#ifdef __x86_64__
#define FA_AVX512
#define FA_BF16_PAIRS
#define FA_LANES 16
#define FA_RUN run_avx512_bf16
#define FA_TARGET "avx512bf16,avx512f,avx512dq,avx2,fma,f16c"
#define FA_KERNELS "run.h"
#include "on_target.h"
#endif
