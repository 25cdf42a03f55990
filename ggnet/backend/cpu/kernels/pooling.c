/* Max pooling and its gradient, vectorised over channels. */
#include "vector.h"

/* The cells of one window that lie inside the image, and the distances between them. */
typedef struct { int64_t rows, columns, down, across; } window;

#define FOR_CELLS(cell, channel) \
    FOR(i, w.rows) for (int64_t j = 0, cell = i * w.down + (channel); j < w.columns; j++, cell += w.across)

INLINE void pool(window w, int64_t channels, const float *x, float *y) {
    if (channels < LANES) FOR(c, channels) {
        float best = -INFINITY;
        FOR_CELLS(cell, c) best = maximum(best, x[cell]);
        y[c] = best;
    } else for (int64_t next = 0; next < channels; next += LANES) {
        /* The last vector steps back over channels that are already done. */
        int64_t c = least(next, channels - LANES);
        vec best = splat(-INFINITY);
        FOR_CELLS(cell, c) best = larger(best, load(x + cell));
        store(y + c, best);
    }
}

/* The first cell that equals the maximum takes the whole gradient. Only windows that overlap need to add. */
INLINE void unpool(window w, int64_t channels, const float *x, const float *y, const float *g, float *dx,
                   const int adds) {
    int64_t next = 0;
    for (; channels >= LANES && next + (adds ? LANES : 1) <= channels; next += LANES) {
        int64_t c = least(next, channels - LANES);
        vec best = load(y + c), left = load(g + c);
        FOR_CELLS(cell, c) {
            lane_mask hit = load(x + cell) == best;
            vec taken = keep(hit, left);
            if (adds) taken += load(dx + cell);
            store(dx + cell, taken);
            left = keep(~hit, left);
        }
    }
    for (int64_t c = next; c < channels; c++) {
        float left = g[c];
        FOR_CELLS(cell, c) {
            float taken = x[cell] == y[c] ? left : 0;
            dx[cell] = adds ? dx[cell] + taken : taken;
            left -= taken;
        }
    }
}

KERNEL(max_pool) {
    int64_t down = k.image[1] * k.channels, image_size = k.image[0] * down;
    int overlaps = 0, tiles = 1;
    FOR(side, 2) {
        overlaps |= k.size[side] > k.strides[side];
        tiles &= k.size[side] == k.strides[side] && k.pooled[side] * k.size[side] - k.before[side] >= k.image[side];
    }
    /* A gradient that must first be cleared goes by whole images. */
    span lines = share(k.batch * k.pooled[0], k.g && !tiles ? k.pooled[0] : 1, thread, threads);
    for (int64_t line = lines.begin; line < lines.end; line++) {
        int64_t item = line / k.pooled[0], row = line % k.pooled[0];
        if (k.g && !tiles && !row) memset(k.dx + item * image_size, 0, 4 * image_size);
        FOR(column, k.pooled[1]) {
            int64_t top = row * k.strides[0] - k.before[0], left = column * k.strides[1] - k.before[1];
            int64_t rows = least(top + k.size[0], k.image[0]) - most(top, 0);
            int64_t columns = least(left + k.size[1], k.image[1]) - most(left, 0);
            int64_t from = item * image_size + most(top, 0) * down + most(left, 0) * k.channels;
            int64_t to = ((item * k.pooled[0] + row) * k.pooled[1] + column) * k.channels;
            /* Constant bounds unroll the loops for the usual window. */
            window w = {rows, columns, down, k.channels}, usual = {2, 2, down, k.channels};
            int is_usual = rows == 2 && columns == 2;
            if (!k.g && is_usual) pool(usual, k.channels, k.x + from, k.y + to);
            else if (!k.g) pool(w, k.channels, k.x + from, k.y + to);
            else if (overlaps) unpool(w, k.channels, k.x + from, k.y + to, k.g + to, k.dx + from, 1);
            else if (is_usual) unpool(usual, k.channels, k.x + from, k.y + to, k.g + to, k.dx + from, 0);
            else unpool(w, k.channels, k.x + from, k.y + to, k.g + to, k.dx + from, 0);
        }
    }
}
