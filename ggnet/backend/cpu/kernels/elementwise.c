/* Maps over strided views, reductions, the Adam update and dropout masks. */
#include "vector.h"

/* The common stride patterns get loops of their own, which the compiler vectorises. */
#define MAP(expression) \
    if (to == 1 && from_a == 1 && from_b == 1) EACH(i, count) { float x = a[i], y = b[i]; (void)y; out[i] = expression; } \
    else if (to == 1 && from_a == 1 && !from_b) { float y = *b; (void)y; EACH(i, count) { float x = a[i]; out[i] = expression; } } \
    else if (to == 1 && !from_a && from_b <= 1) { float x = *a; EACH(i, count) { float y = b[from_b ? i : 0]; (void)y; out[i] = expression; } } \
    else FOR(i, count) { float x = a[i * from_a], y = b[i * from_b]; (void)y; out[i * to] = expression; } \
    break

INLINE void map_row(const map_args *k, float *out, const float *a, const float *b, int64_t count) {
    int64_t to = k->out_strides[MAP_RANK - 1], from_a = k->a_strides[MAP_RANK - 1], from_b = k->b_strides[MAP_RANK - 1];
    float scale = (float)k->scale, offset = (float)k->offset;
    switch (k->function) {
        case F_IDENTITY: MAP(x);
        case F_AFFINE: MAP(x * scale + offset);
        case F_EXP: MAP(fast_exp(x));
        case F_EXPM1: MAP(fast_expm1(x));
        case F_SOFTPLUS: MAP(relu(x) + log1pf(fast_exp(-fabsf(x))));
        case F_TANH: MAP(fast_tanh(x));
        case F_SIGMOID: MAP(fast_sigmoid(x));
        case F_RELU: MAP(relu(x));
        case F_SQRT: MAP(sqrtf(x));
        case F_ABS: MAP(fabsf(x));
        case F_STEP: MAP(x > 0 ? 1.0f : 0.0f);
        case F_IS_ZERO: MAP(x == 0 ? 1.0f : 0.0f);
        case F_FINITE: MAP(x > FLT_MAX ? FLT_MAX : x < -FLT_MAX ? -FLT_MAX : x);
        case F_ADD: MAP(x + y);
        case F_SUBTRACT: MAP(x - y);
        case F_MULTIPLY: MAP(x * y);
        case F_DIVIDE: MAP(x / y);
        case F_POWER: MAP(powf(x, y));
        /* Adding -0 changes nothing, not even the sign of a zero. */
        case F_IF: MAP(x != 0 ? y : -0.0f);
        case F_UNLESS: MAP(x != 0 ? -0.0f : y);
        case F_RELU_GRADIENT: MAP(x > 0 ? y : 0);
        case F_TANH_GRADIENT: MAP(y * (1 - x * x));
        case F_SIGMOID_GRADIENT: MAP(y * x * (1 - x));
    }
}

KERNEL(map) {
    int64_t total = 1, index[MAP_RANK] = {0}, out = 0, a = 0, b = 0;
    FOR(d, MAP_RANK) total *= k.shape[d];
    span mine = share(total, 16, thread, threads);
    for (int64_t d = MAP_RANK - 1, rest = mine.begin; rest && d >= 0; rest /= k.shape[d--]) {
        index[d] = rest % k.shape[d];
        out += index[d] * k.out_strides[d], a += index[d] * k.a_strides[d], b += index[d] * k.b_strides[d];
    }
    for (int64_t left = mine.end - mine.begin; left > 0;) {
        int64_t count = least(left, k.shape[MAP_RANK - 1] - index[MAP_RANK - 1]);
        map_row(&k, k.out + out, k.a + a, k.b + b, count);
        left -= count;
        /* Advance like an odometer. */
        for (int64_t d = MAP_RANK - 1, step = count; d >= 0; d--, step = 1) {
            int wraps = index[d] + step == k.shape[d];
            if (wraps) step = -index[d];
            index[d] += step;
            out += step * k.out_strides[d], a += step * k.a_strides[d], b += step * k.b_strides[d];
            if (!wraps) break;
        }
    }
}

enum { REDUCE_WIDTH = 512 };

KERNEL(reduce) {
    int64_t chunks = groups_of(k.length, k.chunk), blocks = groups_of(k.inner, REDUCE_WIDTH);
    FOR_SHARE(task, k.outer * chunks * blocks) {
        int64_t row = blocks == 1 ? task : task / blocks, left = (task - row * blocks) * REDUCE_WIDTH;
        int64_t outer = chunks == 1 ? row : row / chunks, first = (row - outer * chunks) * k.chunk;
        int64_t length = least(k.chunk, k.length - first), width = least(REDUCE_WIDTH, k.inner - left);
        int64_t stride = k.length_stride, i = 1;
        const float *x = k.x + outer * k.outer_stride + first * stride + left;
        float *out = k.out + row * k.inner + left;
        if (k.inner == 1) {
            if (k.function == F_SUM) *out = row_sum(x, length);
            else if (k.function == F_MAX) *out = has_nan(x, length) ? NAN : row_max(x, length);
            else *out = row_dot(x, x, length);
            continue;
        }
        /* Accumulate apart from `out`, whose cache lines a neighbouring thread may be writing. */
        float sums[REDUCE_WIDTH];
        EACH(j, width) sums[j] = x[j];
        for (; k.function == F_SUM && i + 4 <= length; i += 4) {
            const float *p = x + i * stride;
            EACH(j, width) sums[j] += (p[j] + p[stride + j]) + (p[2 * stride + j] + p[3 * stride + j]);
        }
        for (; i < length; i++) {
            const float *p = x + i * stride;
            if (k.function == F_SUM) EACH(j, width) sums[j] += p[j];
            else EACH(j, width) sums[j] = maximum(p[j], sums[j]);
        }
        EACH(j, width) out[j] = sums[j];
    }
}

KERNEL(adam) {
    span mine = share(k.size, 16, thread, threads);
    float rate = *k.rate, mix_1 = (float)(1 - k.beta_1), mix_2 = (float)(1 - k.beta_2), epsilon = (float)k.epsilon;
    SIMD for (int64_t i = mine.begin; i < mine.end; i++) {
        float g = k.g[i], m = k.m[i] + (g - k.m[i]) * mix_1, v = k.v[i] + (g * g - k.v[i]) * mix_2;
        k.new_weight[i] = k.weight[i] - m * rate / (sqrtf(v) + epsilon);
        k.new_m[i] = m;
        k.new_v[i] = v;
    }
}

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

KERNEL(noise) {
    enum { TERMS = 8, CHUNK = 256, PAGE = 1 << 14 };
    int64_t start = k.key[0];
    uint32_t second = k.key[1], third = k.key[2];
    int32_t threshold = (int32_t)k.threshold;
    float scale = (float)k.scale;
    FOR_SHARE(number, groups_of(start % CHUNK + k.size, CHUNK)) {
        int64_t chunk = start / CHUNK + number;
        int64_t shift = chunk * CHUNK - start, from = most(-shift, 0), to = least(k.size - shift, CHUNK);
        FOR(draw, k.draws) {
            uint32_t row = (uint32_t)(chunk % PAGE * TERMS + 1), page = (uint32_t)((chunk / PAGE * 2 + draw) * TERMS);
            float a[TERMS];
            SIMD for (uint32_t t = 0; t < TERMS; t++) {
                uint32_t word = scramble(scramble((page + t) ^ second) + third);
                a[t] = (float)(int32_t)((scramble(row + t) * (word | 1) + (word >> 10)) & 1023);
            }
            const float *b = k.places;
#define TERM(t) a[t] * b[t * CHUNK + i]
#define BITS ((int32_t)(TERM(0) + TERM(1) + TERM(2) + TERM(3) + TERM(4) + TERM(5) + TERM(6) + TERM(7)) & 0xFFFF)
            if (k.draws == 1) {
                SIMD for (int64_t i = from; i < to; i++) k.values[shift + i] = BITS >= threshold ? scale : 0;
            } else if (!draw) {
                SIMD for (int64_t i = from; i < to; i++) k.values[shift + i] = (float)BITS * 0x1p-16f;
            } else {
                SIMD for (int64_t i = from; i < to; i++) k.values[shift + i] += ((float)(BITS >> 9) + 0.5f) * 0x1p-23f;
            }
        }
    }
}
