/* Kernels that work along the last axis: softmax, cross-entropy, normalisation. */
#include "vector.h"

/* Each pass covers several rows, so that one row's reduction overlaps the next one's. */
enum { SOFTMAX_ROWS = 8 };

KERNEL(softmax) {
    span mine = share(k.rows, 1, thread, threads);
    float scale = (float)k.scale, peak[SOFTMAX_ROWS], inverse[SOFTMAX_ROWS];
    for (int64_t first = mine.begin, width = k.width; first < mine.end; first += SOFTMAX_ROWS) {
        int64_t rows = least(SOFTMAX_ROWS, mine.end - first);
        const float *x = k.x + first * width;
        float *y = k.y + first * width;
        if (k.allowed) {
            FOR(i, rows) {
                const float *allowed = k.allowed + k.allowed_rows[first + i];
                EACH(j, width) {
                    float score = x[i * width + j];
                    y[i * width + j] = allowed[j] != 0 ? score : -INFINITY;
                }
            }
            x = y;
        }
        FOR(i, rows) peak[i] = row_max(x + i * width, width);
        FOR(i, rows) EACH(j, width) y[i * width + j] = (x[i * width + j] - peak[i]) * scale;
        EACH(j, rows * width) y[j] = fast_exp(y[j]);
        FOR(i, rows) inverse[i] = 1 / row_sum(y + i * width, width);
        FOR(i, rows) {
            if (k.allowed && peak[i] == -INFINITY) memset(y + i * width, 0, 4 * width);
            else EACH(j, width) y[i * width + j] *= inverse[i];
        }
    }
}

KERNEL(softmax_gradient) {
    FOR_SHARE(row, k.rows) {
        const float *y = k.y + row * k.width, *g = k.g + row * k.width;
        float *dx = k.dx + row * k.width, mean = row_dot(y, g, k.width), scale = (float)k.scale;
        EACH(j, k.width) dx[j] = y[j] * (g[j] - mean) * scale;
    }
}

KERNEL(first_maximum) {
    FOR_SHARE(row, k.rows) {
        const float *x = k.x + row * k.width;
        float peak = has_nan(x, k.width) ? NAN : row_max(x, k.width);
        int64_t j = 0;
        while (j < k.width - 1 && x[j] != peak && x[j] == x[j]) j++;
        k.index[row] = (float)j;
    }
}

KERNEL(crossentropy) {
    FOR_SHARE(row, k.rows) {
        const float *x = k.logits + row * k.width, label = k.labels[row];
        float *slope = k.slope + row * k.width;
        if (!(label >= 0 && label < (float)k.width && label == (float)(int64_t)label)) {
            memset(slope, 0, 4 * k.width);
            k.loss[row] = 0;
            continue;
        }
        float peak = row_max(x, k.width), chosen = x[(int64_t)label];
        EACH(j, k.width) slope[j] = exp_to_one(x[j] - peak);
        float sum = row_sum(slope, k.width), inverse = 1 / sum;
        EACH(j, k.width) slope[j] *= inverse;
        k.loss[row] = logf(sum) - (chosen - peak);
        slope[(int64_t)label] -= 1;
    }
}

KERNEL(normalize) {
    float per_width = 1 / (float)k.width;
    FOR_SHARE(row, k.rows) {
        const float *x = k.x + row * k.width;
        float *y = k.y + row * k.width, mean = k.centre ? row_sum(x, k.width) * per_width : 0;
        EACH(j, k.width) y[j] = x[j] - mean;
        float inverse = 1 / sqrtf(row_dot(y, y, k.width) * per_width + (float)k.epsilon);
        EACH(j, k.width) y[j] = y[j] * inverse * k.scale[j] + k.offset[j];
        k.statistics[2 * row] = mean;
        k.statistics[2 * row + 1] = inverse;
    }
}

KERNEL(normalize_gradient) {
    float per_width = 1 / (float)k.width;
    FOR_SHARE(part, k.parts) {
        float *d_scale = k.sums + 2 * part * k.width, *d_offset = d_scale + k.width;
        memset(d_scale, 0, 8 * k.width);
        span rows = share(k.rows, 1, part, k.parts);
        for (int64_t row = rows.begin; row < rows.end; row++) {
            const float *x = k.x + row * k.width, *g = k.g + row * k.width;
            float *dx = k.dx + row * k.width, mean = k.statistics[2 * row], inverse = k.statistics[2 * row + 1];
            /* dx first holds g * normalised x, whose dot product with the scale is needed. */
            EACH(j, k.width) {
                dx[j] = g[j] * (x[j] - mean) * inverse;
                d_scale[j] += dx[j];
                d_offset[j] += g[j];
            }
            float along = row_dot(dx, k.scale, k.width) * per_width * inverse;
            float shift = k.centre ? row_dot(g, k.scale, k.width) * per_width : 0;
            EACH(j, k.width) dx[j] = inverse * (g[j] * k.scale[j] - shift - (x[j] - mean) * along);
        }
    }
}
