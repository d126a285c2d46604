#ifndef FA_LANES  // as in portable.cpp
#define FA_LANES 4
#endif
#define FA_QUANTIZED quantized_portable
#include "system.h"

#include "quantized_linear.h"
