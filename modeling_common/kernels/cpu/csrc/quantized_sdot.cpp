#ifdef __aarch64__
#define FA_SDOT
#define FA_LANES 4
#define FA_QUANTIZED quantized_sdot
#ifndef __ARM_FEATURE_DOTPROD  // every Mac has it, and this older architecture would take features away
#define FA_TARGET "arch=armv8.2-a+dotprod"
#endif
#define FA_KERNELS "quantized_linear.h"
#include "on_target.h"
#endif
