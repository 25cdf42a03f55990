/* One row times a quantized matrix, by ggml's dot products. It is bound by memory, so what counts is to fetch ahead. */
#include "vector.h"

enum { AHEAD = 4096 };
typedef void (*rounding)(const float *, void *, int64_t);
typedef void (*dot_product)(int, float *, size_t, const void *, size_t, const void *, size_t, int);

KERNEL(quantized_row) {
    float *scaled = k.scratch + thread * k.scratch_size, *rounded = scaled + k.padded_width;
    /* ggml passes the inputs through float16, so they are brought into its range. */
    EACH(i, k.width) scaled[i] = fabsf(k.x[i]);
    float peak = (has_nan(k.x, k.width) ? NAN : row_max(scaled, k.width)) + 1e-30f;
    EACH(i, k.width) scaled[i] = k.x[i] / peak;
    memset(scaled + k.width, 0, 4 * (k.padded_width - k.width));
    ((rounding)k.round)(scaled, rounded, k.padded_width);

    span rows = share(k.rows, LINE, thread, threads);
    for (int64_t row = rows.begin, fetched = row * k.row_bytes; row < rows.end; row++) {
        for (; fetched < least((row + 1) * k.row_bytes + AHEAD, rows.end * k.row_bytes); fetched += 4 * LINE)
            __builtin_prefetch(k.blocks + fetched, 0, 2);
        ((dot_product)k.dot)((int)k.padded_width, k.y + row, 0, k.blocks + row * k.row_bytes, 0, rounded, 0, 1);
        k.y[row] *= peak;
    }
}
