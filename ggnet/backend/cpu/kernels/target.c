/* Tells Python about this build and this CPU. */
#include "vector.h"

/* The checksum of kernels.h, by which Python tells a library that is older than its argument structs. */
EXPORT unsigned ggnet_header_crc(void) { return HEADER_CRC; }

EXPORT int ggnet_lanes(void) { return LANES; }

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
