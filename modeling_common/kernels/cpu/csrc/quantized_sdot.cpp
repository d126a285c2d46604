#ifdef __aarch64__
#define FA_SDOT
#define FA_LANES 4
#define FA_QUANTIZED quantized_sdot
#define FA_TARGET "arch=armv8.2-a+dotprod"
#define FA_KERNELS "quantized_linear.h"
#include "on_target.h"
#endif
