/* Reductions of strided views, and the Adam update. */
#include "vector.h"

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
