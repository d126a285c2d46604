// 128-bit vectors: NEON on Arm, SSE2 on x86-64.
#ifndef FA_LANES  // the tests widen it, to run AVX-512's tile shapes on any processor
#define FA_LANES 4
#endif
#define FA_RUN run_portable
#include "system.h"

#include "run.h"
