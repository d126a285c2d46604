#ifdef __x86_64__
#define FA_AVX2
#define FA_LANES 8
#define FA_RUN run_avx2
#include "system.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#include "run.h"
#pragma clang attribute pop
#else
#pragma GCC target("avx2,fma,f16c")
#include "run.h"
#endif
#endif
