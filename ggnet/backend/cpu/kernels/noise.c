/* Dropout masks and uniform values. */
#include "vector.h"

/* The same hash as ggnet/graph/noise.py. */
INLINE uint32_t scramble(uint32_t word) {
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    word = (word ^ word >> 13) * 0xC2B2AE35u;
    return word ^ word >> 16;
}

KERNEL(first_dropout) {
    span mine = share(k.size, 16, thread, threads);
    uint32_t start = k.key[0], second = k.key[1], third = k.key[2], threshold = (uint32_t)k.threshold;
    float scale = (float)k.scale;
    SIMD for (int64_t i = mine.begin; i < mine.end; i++)
        k.values[i] = scramble(scramble(((uint32_t)i + start) ^ second) + third) >= threshold ? scale : 0;
}

void draw_noise(const noise_args *k, int64_t first, int64_t count, float *values) {
    enum { TERMS = 8, CHUNK = 256, PAGE = 1 << 14 };
    int64_t start = k->key[0] + first;
    uint32_t second = k->key[1], third = k->key[2];
    int32_t threshold = (int32_t)k->threshold;
    float scale = (float)k->scale;
    for (int64_t chunk = start / CHUNK; chunk * CHUNK < start + count; chunk++) {
        int64_t shift = chunk * CHUNK - start, from = most(-shift, 0), to = least(count - shift, CHUNK);
        FOR(draw, k->draws) {
            uint32_t row = (uint32_t)(chunk % PAGE * TERMS + 1), page = (uint32_t)((chunk / PAGE * 2 + draw) * TERMS);
            float a[TERMS];
            SIMD for (uint32_t t = 0; t < TERMS; t++) {
                uint32_t word = scramble(scramble((page + t) ^ second) + third);
                a[t] = (float)(int32_t)((scramble(row + t) * (word | 1) + (word >> 10)) & 1023);
            }
            const float *b = k->places;
#define TERM(t) a[t] * b[t * CHUNK + i]
#define BITS ((int32_t)(TERM(0) + TERM(1) + TERM(2) + TERM(3) + TERM(4) + TERM(5) + TERM(6) + TERM(7)) & 0xFFFF)
            if (k->draws == 1) {
                SIMD for (int64_t i = from; i < to; i++) values[shift + i] = BITS >= threshold ? scale : 0;
            } else if (!draw) {
                SIMD for (int64_t i = from; i < to; i++) values[shift + i] = (float)BITS * 0x1p-16f;
            } else {
                SIMD for (int64_t i = from; i < to; i++) values[shift + i] += ((float)(BITS >> 9) + 0.5f) * 0x1p-23f;
            }
        }
    }
}

KERNEL(noise) {
    span mine = share(k.size, 256, thread, threads);
    draw_noise(&k, mine.begin, mine.end - mine.begin, k.values + mine.begin);
}
