#ifdef __x86_64__
#define FA_AVX512
#define FA_LANES 16
#define FA_QUANTIZED quantized_avx512
#define FA_TARGET "avx512bw,avx512f,avx512dq,avx2,fma,f16c"
#define FA_KERNELS "quantized_linear.h"
#include "on_target.h"
#endif
