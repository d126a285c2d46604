// The library's entry points. Compiled for the baseline processor, so they are safe to call anywhere.
#include "launch.h"

enum InstructionSet { PORTABLE, AVX2, AVX512, AVX512_BF16 };

extern "C" int fa_best_instruction_set() {
#ifdef __x86_64__
    // Intel's vectors multiply bfloat16 pairs at half the rate of floats, and AMD's at twice it.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) return AVX512_BF16;
    // Every processor with AVX2 and FMA has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? AVX512 : AVX2;
#endif
    return PORTABLE;
}

// Nearly all of Intel's processors with bfloat16 also have matrix units for it, which torch uses and we don't.
extern "C" int fa_has_matrix_units() {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("intel");
#else
    return 0;
#endif
}

extern "C" int fa_run(int instruction_set, const Launch* launches, Index count, int threads) {
#ifdef __x86_64__
    if (instruction_set == AVX512_BF16) return run_avx512_bf16(launches, count, threads);
    if (instruction_set == AVX512) return run_avx512(launches, count, threads);
    if (instruction_set == AVX2) return run_avx2(launches, count, threads);
#endif
    return run_portable(launches, count, threads);
}
