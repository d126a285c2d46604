#ifdef __x86_64__
#define FA_AVX512
#define FA_BF16_PAIRS
#define FA_LANES 16
#define FA_RUN run_avx512_bf16
#include "system.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bf16,avx512f,avx512dq,avx2,fma,f16c"))), apply_to = function)
#include "run.h"
#pragma clang attribute pop
#else
#pragma GCC target("avx512bf16,avx512f,avx512dq,avx2,fma,f16c")
#include "run.h"
#endif
#endif
