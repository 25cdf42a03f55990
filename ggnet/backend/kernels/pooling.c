/* Max pooling and its gradient, vectorised over channels. */
#include "vector.h"

/* The cells of one window that lie inside the image. */
INLINE span window(const max_pool_args *k, int side, int64_t position) {
    int64_t begin = position * k->strides[side] - k->before[side];
    return (span){most(begin, 0), least(begin + k->size[side], k->image[side])};
}

#define FOR_CELLS(cell) \
    for (int64_t i = rows.begin; i < rows.end; i++) \
        for (int64_t j = columns.begin, cell = (i * k->image[1] + j) * k->channels + c; j < columns.end; \
             j++, cell += k->channels)

INLINE void pool(const max_pool_args *k, const float *x, float *y, span rows, span columns) {
    int64_t c = 0;
    for (; c + LANES <= k->channels; c += LANES) {
        vec best = splat(-INFINITY);
        FOR_CELLS(cell) best = larger(best, load(x + cell));
        store(y + c, best);
    }
    for (; c < k->channels; c++) {
        float best = -INFINITY;
        FOR_CELLS(cell) best = best > x[cell] ? best : x[cell];
        y[c] = best;
    }
}

/* The first cell that equals the maximum takes the whole gradient. */
INLINE void unpool(const max_pool_args *k, const float *x, const float *y, const float *g, float *dx, span rows,
                   span columns) {
    int64_t c = 0;
    for (; c + LANES <= k->channels; c += LANES) {
        vec best = load(y + c), left = load(g + c);
        FOR_CELLS(cell) {
            lane_mask hit = load(x + cell) == best;
            store(dx + cell, load(dx + cell) + keep(hit, left));
            left = keep(~hit, left);
        }
    }
    for (; c < k->channels; c++) {
        float left = g[c];
        FOR_CELLS(cell) {
            float taken = x[cell] == y[c] ? left : 0;
            dx[cell] += taken;
            left -= taken;
        }
    }
}

KERNEL(max_pool) {
    int64_t image_size = k.image[0] * k.image[1] * k.channels;
    FOR_SHARE(item, k.batch) {
        const float *x = k.x + item * image_size;
        if (k.g) memset(k.dx + item * image_size, 0, 4 * image_size);
        FOR(row, k.pooled[0]) FOR(column, k.pooled[1]) {
            int64_t at = ((item * k.pooled[0] + row) * k.pooled[1] + column) * k.channels;
            span rows = window(&k, 0, row), columns = window(&k, 1, column);
            if (k.g) unpool(&k, x, k.y + at, k.g + at, k.dx + item * image_size, rows, columns);
            else pool(&k, x, k.y + at, rows, columns);
        }
    }
}
