/* Tells Python about this build and this CPU. */
#include "vector.h"

#if defined(__AVX512F__)
#include <cpuid.h>
#endif

/* The checksum of kernels.h, by which Python tells a library that is older than its argument structs. */
EXPORT unsigned ggnet_header_crc(void) { return HEADER_CRC; }

EXPORT int ggnet_lanes(void) { return LANES; }

/* Whether this build multiplies bf16 numbers in one instruction, on this CPU. */
EXPORT int ggnet_has_bf16(void) {
#if defined(__AVX512F__)
    unsigned features, others[3];
    return __get_cpuid_count(7, 1, &features, others, others + 1, others + 2) && features >> 5 & 1;
#else
    return 0;
#endif
}

/* The widest vectors that the CPU runs. Only the baseline build is safe to ask. */
EXPORT int ggnet_cpu_lanes(void) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") ? 16 : 8;
#endif
    return 4;
}
