// Hands the kernels the OpenMP runtime that the driver is linked to, as library.py hands them torch's.
#include <omp.h>

extern "C" void GOMP_parallel(void (*function)(void*), void* argument, unsigned threads, unsigned flags);
extern "C" void fa_use_openmp(decltype(GOMP_parallel)* parallel, int (*thread)(), int (*size)());

__attribute__((constructor)) static void hand_over() {
    fa_use_openmp(GOMP_parallel, omp_get_thread_num, omp_get_num_threads);
}
