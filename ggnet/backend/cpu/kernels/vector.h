/* What the kernels share. The library is compiled once per instruction set; loops marked SIMD and
 * the `vec` type follow the compiler's target, so nothing here is written twice. */
#ifndef GGNET_VECTOR_H
#define GGNET_VECTOR_H

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#endif

#include "kernels.h"

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define SIMD _Pragma("omp simd")
#define UNROLLED _Pragma("GCC unroll 8")
#define FOR(i, count) for (int64_t i = 0; i < (count); i++)
#define EACH(i, count) SIMD FOR(i, count)

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t lane_mask __attribute__((vector_size(4 * LANES)));

INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE vec load_or_zeros(const float *from, int64_t offset) {
    if (from) return load(from + offset);
    return (vec){0};
}
INLINE void store(float *to, vec value) { *(vec *)to = value; }

/* The first `count` lanes alone, up to all of them. Nothing behind those is touched. */
#if defined(__AVX512F__)
#define HAS_MASKS 1
INLINE vec load_first(const float *from, int64_t count) { return _mm512_maskz_loadu_ps((1u << count) - 1, from); }
INLINE void store_first(float *to, vec value, int64_t count) { _mm512_mask_storeu_ps(to, (1u << count) - 1, value); }
#else
/* The sanitizers' build for 16 lanes takes the same branches. */
#define HAS_MASKS (LANES == 16)
INLINE void copy_first(float *to, const float *from, int64_t count) {
    UNROLLED for (int piece = LANES; piece; piece /= 2)
        if (count & piece) memcpy(to, from, 4 * piece), to += piece, from += piece;
}
INLINE vec load_first(const float *from, int64_t count) {
    float lanes[LANES] = {0};
    copy_first(lanes, from, count);
    return load(lanes);
}
INLINE void store_first(float *to, vec value, int64_t count) { copy_first(to, (const float *)&value, count); }
#endif

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec keep(lane_mask where, vec value) { return (vec)(where & (lane_mask)value); }

/* The larger of two, or NaN if either is, so that a step that made one is noticed. */
INLINE float maximum(float a, float b) { return ((a > b) | (a != a)) ? a : b; }
INLINE vec larger(vec a, vec b) {
    lane_mask first = (a > b) | (a != a);
    return (vec)((first & (lane_mask)a) | (~first & (lane_mask)b));
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t groups_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

/* Part `index` of `parts` near-equal shares of `count` items, cut at multiples of `group`. */
typedef struct { int64_t begin, end; } span;
INLINE span share(int64_t count, int64_t group, int64_t index, int64_t parts) {
    if (parts == 1) return (span){0, count};
    int64_t groups = groups_of(count, group);
    return (span){least(groups * index / parts * group, count), least(groups * (index + 1) / parts * group, count)};
}
#define FOR_SHARE(i, count) \
    for (int64_t i = share(count, 1, thread, threads).begin, end_ = share(count, 1, thread, threads).end; i < end_; i++)

/* exp(x) = 2 * half_scale * (1 + rest). Halving the scale lets overflow reach infinity. */
typedef struct { float half_scale, rest; } exponential;
INLINE exponential split_exp(float x) {
    /* Clamped as integers, and NaN put back: GCC turns float comparisons with constants into many blends. */
    typedef union { float value; uint32_t bits; int32_t signed_bits; } word;
    word clamped = {x}, low = {-87.6f}, high = {89.0f};
    clamped.bits = clamped.bits < low.bits ? clamped.bits : low.bits;
    clamped.signed_bits = clamped.signed_bits < high.signed_bits ? clamped.signed_bits : high.signed_bits;
    clamped.signed_bits |= -(x != x);
    x = clamped.value;
    word rounded = {x * 1.44269504f + 12582912.0f}, scale;
    float n = rounded.value - 12582912.0f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f));
    series = 0.5f + r * (1 / 6.0f + r * (1 / 24.0f + r * series));
    scale.bits = (rounded.bits + 126) << 23;
    return (exponential){scale.value, r + r * r * series};
}
INLINE float fast_exp(float x) {
    exponential e = split_exp(x);
    return e.half_scale * (2 + 2 * e.rest);
}
/* For x <= 0, which needs no upper bound. NaN passes through. */
INLINE float exp_to_one(float x) {
    union { float value; uint32_t bits; } rounded = {x * 1.44269504f + 12582912.0f}, scale;
    float n = rounded.value - 12582912.0f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 0.166665207f + r * (0.0416683875f + r * (0.00836871138f + r * 0.00138146105f));
    scale.bits = (rounded.bits + 127) << 23;
    float result = scale.value * (1 + r * (1 + r * (0.499999935f + r * series)));
    return x < -87 ? 0 : result;
}
INLINE float fast_sigmoid(float x) { return 1 / (1 + fast_exp(-x)); }
INLINE float fast_expm1(float x) {
    exponential e = split_exp(x);
    return 2 * (e.half_scale * e.rest + (e.half_scale - 0.5f));
}
INLINE float fast_tanh(float x) {
    /* Through exp(..) - 1, which keeps its relative accuracy near 0. */
    float less_one = fast_expm1(-2 * fabsf(x));
    return copysignf(less_one / (less_one + 2), x);
}
/* NaN passes through. */
INLINE float relu(float x) { return x < 0 ? 0 : x; }
/* relu, and then no more than the ceiling. A ceiling of 0 leaves the value as it is. */
INLINE vec rectified(vec x, float ceiling) {
    if (!ceiling) return x;
    lane_mask is_above = x > ceiling;
    return (vec)((is_above & (lane_mask)splat(ceiling)) | (~(is_above | (x < 0)) & (lane_mask)x));
}

INLINE float lane_sum(vec v) {
    union { vec whole; quad parts[LANES / 4]; } split = {v};
    quad sum = split.parts[0];
    UNROLLED FOR(i, LANES / 4 - 1) sum += split.parts[i + 1];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float lane_max(vec v) {
    float lanes[LANES];
    store(lanes, v);
    UNROLLED for (int width = LANES / 2; width; width /= 2)
        UNROLLED FOR(i, width) lanes[i] = lanes[i] > lanes[i + width] ? lanes[i] : lanes[i + width];
    return lanes[0];
}

INLINE float row_sum(const float *x, int64_t count) {
    vec sum = {0}, other = {0};
    float tail = 0;
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        sum += load(x + i) + load(x + i + LANES);
        other += load(x + i + 2 * LANES) + load(x + i + 3 * LANES);
    }
    sum += other;
    for (; i + LANES <= count; i += LANES) sum += load(x + i);
    for (; i < count; i++) tail += x[i];
    return lane_sum(sum) + tail;
}

INLINE float row_dot(const float *a, const float *b, int64_t count) {
    vec even = {0}, odd = {0};
    float tail = 0;
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        even += load(a + i) * load(b + i) + load(a + i + LANES) * load(b + i + LANES);
        odd += load(a + i + 2 * LANES) * load(b + i + 2 * LANES) + load(a + i + 3 * LANES) * load(b + i + 3 * LANES);
    }
    for (; i + LANES <= count; i += LANES) even += load(a + i) * load(b + i);
    for (; i < count; i++) tail += a[i] * b[i];
    return lane_sum(even + odd) + tail;
}

INLINE int has_nan(const float *x, int64_t count) {
    int found = 0;
    FOR(i, count) found |= x[i] != x[i];
    return found;
}

/* It may miss a NaN. */
INLINE float row_max(const float *x, int64_t count) {
    float best = x[0];
    if (count < LANES) {
        FOR(i, count) best = x[i] > best ? x[i] : best;
        return best;
    }
    float lanes[LANES];
    store(lanes, load(x + count - LANES));
    for (int64_t i = 0; i + LANES < count; i += LANES)
        EACH(j, LANES) lanes[j] = x[i + j] > lanes[j] ? x[i + j] : lanes[j];
    return lane_max(load(lanes));
}

/* The `count` values from number `first` on. */
void draw_noise(const noise_args *k, int64_t first, int64_t count, float *values);

/* Defines ggnet_NAME, which computes one of several parts. They may run in any order, or at once. */
#define KERNEL(name) \
    INLINE void run_##name(const name##_args k, int thread, int threads); \
    EXPORT void ggnet_##name(const name##_args *arguments, int thread, int threads) { \
        run_##name(*arguments, thread, threads); \
    } \
    INLINE void run_##name(const name##_args k, int thread, int threads)

#endif
