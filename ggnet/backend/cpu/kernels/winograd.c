/* 3 x 3 convolutions by Winograd's minimal filtering: y = A'[(G w G') * (B' x B)]A for each tile of m x m results.
 *
 * With m = 2 the points are 0, 1, -1 and infinity; with m = 4 they are 0, NEAR, -NEAR, FAR, -FAR and infinity, which
 * round far less than the usual 1 and 2. A thread takes a block of tiles through all three stages, in its cache.
 * There are at least LANES channels and filters. */
#include "product.h"

#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
#define SIDE (m + 2)
#define BY_TILE(function) (k.tile == 2 ? function(&k, thread, threads, 2) : function(&k, thread, threads, 4))

/* The transforms along one axis. Each reads its values `step` apart, and writes over them. */
#define V(i) v[(i) * step]
INLINE void from_inputs(vec *v, const int step, const int m) {
    vec d0 = V(0), d1 = V(1), d2 = V(2), d3 = V(3);
    if (m == 2) {
        V(0) = d2 - d0, V(1) = d2 + d1, V(2) = d2 - d1, V(3) = d3 - d1;
        return;
    }
    vec d4 = V(4), near_even = d4 - FAR2 * d2, near_odd = d3 - FAR2 * d1, far_even = d4 - NEAR2 * d2;
    vec far_odd = d3 - NEAR2 * d1;
    V(0) = d4 - (NEAR2 + FAR2) * d2 + NEAR2 * FAR2 * d0;
    V(1) = near_even + NEAR * near_odd, V(2) = near_even - NEAR * near_odd;
    V(3) = far_even + FAR * far_odd, V(4) = far_even - FAR * far_odd;
    V(5) = V(5) - (NEAR2 + FAR2) * d3 + NEAR2 * FAR2 * d1;
}

/* A polynomial of `count` coefficients at the points. */
INLINE void at_points(vec *v, const int step, const int m, const int count) {
    vec c0 = V(0), c1 = V(1), c2 = V(count > 2 ? 2 : 0), last = V(count - 1);
    UNROLLED FOR(pair, m / 2) {
        float point = m == 2 ? 1 : pair ? FAR : NEAR, square = point * point;
        vec even = c0, odd = c1;
        if (count > 2) even += square * c2;
        if (count > 3) odd += square * last;
        V(1 + 2 * pair) = even + point * odd, V(2 + 2 * pair) = even - point * odd;
    }
    V(m + 1) = last;
}

/* The transpose of that. */
INLINE void from_points(vec *v, const int step, const int m, const int count) {
    vec sums[4] = {V(0)};
    UNROLLED FOR(pair, m / 2) {
        float point = m == 2 ? 1 : pair ? FAR : NEAR, power = 1;
        vec both[] = {V(1 + 2 * pair) + V(2 + 2 * pair), V(1 + 2 * pair) - V(2 + 2 * pair)};
        UNROLLED FOR(i, count) {
            if (i && !pair) sums[i] = power * both[i % 2];
            else sums[i] += power * both[i % 2];
            power *= point;
        }
    }
    sums[count - 1] += V(m + 1);
    UNROLLED FOR(i, count) V(i) = sums[i];
}

/* G is `at_points` with each point's row scaled by this. */
INLINE float scale_of(int64_t point, const int m) {
    if (m == 2) return point == 0 ? -1 : point == 3 ? 1 : 0.5f;
    float own = point < 3 ? NEAR2 : FAR2, other = point < 3 ? FAR2 : NEAR2;
    return point == 0 ? 1 / (NEAR2 * FAR2) : point == 5 ? 1 : 1 / (2 * own * (own - other));
}

/* Both axes, on a square of `size` values in the corner of SIDE x SIDE. */
INLINE void spread(vec *v, const int m, const int size) {
    UNROLLED FOR(i, size) at_points(v + i * SIDE, 1, m, size);
    UNROLLED FOR(j, SIDE) at_points(v + j, SIDE, m, size);
}
INLINE void collect(vec *v, const int m, const int size) {
    UNROLLED FOR(j, SIDE) from_points(v + j, SIDE, m, size);
    UNROLLED FOR(i, size) from_points(v + i * SIDE, 1, m, size);
}

#define FOR_CELLS(i, j, size) UNROLLED FOR(i, size) UNROLLED FOR(j, size)
/* The last vector steps back over channels that are already done. */
#define FOR_VECTORS(c, first, end) \
    for (int64_t next_ = (first), c; c = least(next_, (end) - LANES), next_ < (end); next_ += LANES)

typedef struct { int64_t item, top, left; } corner;
INLINE corner corner_of(int64_t tile, const int64_t *result, const int m) {
    int64_t across = groups_of(result[1], m), down = groups_of(result[0], m);
    return (corner){tile / across / down, tile / across % down * m, tile % across * m};
}
INLINE int64_t count_tiles(int64_t batch, const int64_t *result, const int m) {
    return batch * groups_of(result[0], m) * groups_of(result[1], m);
}

/* Where each cell of a square lies in an image. Those outside it lie at `outside`. */
INLINE void find_cells(float **cells, const float *image, const int64_t *sizes, int64_t channels, corner at,
                       const float *outside, const int size) {
    FOR_CELLS(i, j, size) {
        int64_t row = at.top + i, column = at.left + j;
        int is_inside = (uint64_t)row < (uint64_t)sizes[0] && (uint64_t)column < (uint64_t)sizes[1];
        cells[i * size + j] =
            (float *)(is_inside ? image + ((at.item * sizes[0] + row) * sizes[1] + column) * channels : outside);
    }
}

/* Some channels of one tile's inputs, to `to[point * plane + channel - first]`. */
INLINE void transform_inputs(float *to, int64_t plane, float **cells, span channels, const int m) {
    FOR_VECTORS(c, channels.begin, channels.end) {
        vec v[36];
        UNROLLED FOR(j, SIDE) {
            UNROLLED FOR(i, SIDE) v[i * SIDE + j] = load(cells[i * SIDE + j] + c);
            from_inputs(v + j, SIDE, m);
        }
        float *next = to + c - channels.begin;
        UNROLLED FOR(i, SIDE) {
            from_inputs(v + i * SIDE, 1, m);
            UNROLLED FOR(j, SIDE) store(next, v[i * SIDE + j]), next += plane;
        }
    }
}

INLINE void transform_weights(const winograd_weights_args *k, int thread, int threads, const int m) {
    int64_t plane = k->channels * padded(k->filters) + LINE, taps = k->channels * k->filters;
    FOR_SHARE(task, groups_of(k->filters, PANEL) * k->channels) for (int64_t half = 0; half < PANEL; half += LANES) {
        int64_t c = task % k->channels, first = task / k->channels * PANEL + half;
        int64_t count = least(LANES, k->filters - first);
        vec v[36];
        FOR_CELLS(i, j, 3) {
            const float *tap = k->kernel + (k->is_flipped ? 8 - 3 * i - j : 3 * i + j) * taps;
            float lanes[LANES] = {0};
            if (k->is_flipped) FOR(n, count) lanes[n] = tap[(first + n) * k->channels + c];
            else if (count == LANES) store(lanes, load(tap + c * k->filters + first));
            else FOR(n, count) lanes[n] = tap[c * k->filters + first + n];
            v[i * SIDE + j] = load(lanes);
        }
        spread(v, m, 3);
        FOR_CELLS(i, j, SIDE)
            store(k->packed + (i * SIDE + j) * plane + task * PANEL + half,
                  v[i * SIDE + j] * (scale_of(i, m) * scale_of(j, m)));
    }
}
KERNEL(winograd_weights) { BY_TILE(transform_weights); }

INLINE void convolve(const winograd_args *k, int thread, int threads, const int m) {
    int64_t in_row = odd_lines(k->channels), out_row = odd_lines(k->filters);
    int64_t in_plane = odd_lines(k->block * in_row), out_plane = odd_lines(k->block * out_row);
    float *zeros = k->scratch + thread * k->scratch_size, *waste = zeros + in_row, *inputs = waste + out_row;
    float *products = inputs + SIDE * SIDE * in_plane, *cells[36];
    memset(zeros, 0, 4 * k->channels);
    span mine = share(count_tiles(k->batch, k->result, m), 1, thread, threads);
    for (int64_t first = mine.begin; first < mine.end; first += k->block) {
        int64_t count = least(k->block, mine.end - first);
        FOR(tile, count) {
            corner at = corner_of(first + tile, k->result, m);
            at.top -= k->before[0], at.left -= k->before[1];
            find_cells(cells, k->x, k->image, k->channels, at, zeros, SIDE);
            transform_inputs(inputs + tile * in_row, in_plane, cells, (span){0, k->channels}, m);
        }
        FOR(point, SIDE * SIDE) multiply_small((small_product){
            .c = products + point * out_plane, .c_row = out_row, .a = inputs + point * in_plane, .a_row = in_row,
            .a_step = 1, .b = k->packed + point * (k->channels * padded(k->filters) + LINE), .b_step = PANEL,
            .b_panel = PANEL * k->channels, .rows = count, .columns = k->filters, .depth = k->channels});
        FOR(tile, count) {
            find_cells(cells, k->y, k->result, k->filters, corner_of(first + tile, k->result, m), waste, m);
            FOR_VECTORS(c, 0, k->filters) {
                vec v[36], bias = load_or_zeros(k->bias, c);
                const float *next = products + tile * out_row + c;
                FOR_CELLS(i, j, SIDE) v[i * SIDE + j] = load(next), next += out_plane;
                collect(v, m, m);
                FOR_CELLS(i, j, m) store(cells[i * m + j] + c, rectified(v[i * SIDE + j] + bias, (float)k->ceiling));
            }
        }
    }
}
KERNEL(winograd) { BY_TILE(convolve); }

INLINE void correlate(const winograd_sums_args *k, int thread, int threads, const int m) {
    int64_t in_row = odd_lines(k->channels), out_row = odd_lines(k->filters), width = padded(k->filters);
    int64_t in_plane = odd_lines(k->block * in_row), out_plane = odd_lines(k->block * out_row);
    int64_t plane = k->channels * width + LINE;
    float *zeros = k->scratch + thread * k->scratch_size, *inputs = zeros + in_row + out_row;
    float *slopes = inputs + SIDE * SIDE * in_plane, *cells[36];
    memset(zeros, 0, 4 * (in_row + out_row));
    FOR_SHARE(task, k->slabs * k->channel_parts) {
        span mine = share(count_tiles(k->batch, k->result, m), 1, task / k->channel_parts, k->slabs);
        span channels = share(k->channels, 1, task % k->channel_parts, k->channel_parts);
        float *sums = k->sums + task / k->channel_parts * SIDE * SIDE * plane + channels.begin * width;
        for (int64_t first = mine.begin; first < mine.end; first += k->block) {
            int64_t count = least(k->block, mine.end - first);
            FOR(tile, count) {
                corner at = corner_of(first + tile, k->result, m);
                find_cells(cells, k->g, k->result, k->filters, at, zeros, m);
                FOR_VECTORS(c, 0, k->filters) {
                    vec v[36];
                    FOR_CELLS(i, j, m) v[i * SIDE + j] = load(cells[i * m + j] + c);
                    spread(v, m, m);
                    float *next = slopes + tile * out_row + c;
                    FOR_CELLS(i, j, SIDE) store(next, v[i * SIDE + j]), next += out_plane;
                }
                at.top -= k->before[0], at.left -= k->before[1];
                find_cells(cells, k->x, k->image, k->channels, at, zeros, SIDE);
                transform_inputs(inputs + tile * in_row, in_plane, cells, channels, m);
            }
            FOR(point, SIDE * SIDE) multiply_small((small_product){
                .c = sums + point * plane, .c_row = width, .a = inputs + point * in_plane, .a_row = 1, .a_step = in_row,
                .b = slopes + point * out_plane, .b_step = out_row, .b_panel = PANEL,
                .rows = channels.end - channels.begin, .columns = k->filters, .depth = count,
                .accumulate = first > mine.begin});
        }
    }
}
KERNEL(winograd_sums) { BY_TILE(correlate); }

INLINE void collect_weights(const winograd_kernel_args *k, int thread, int threads, const int m) {
    int64_t width = padded(k->filters), plane = k->channels * width + LINE;
    FOR_SHARE(channel, k->channels) FOR_VECTORS(c, 0, k->filters) {
        vec v[36] = {0};
        const float *next = k->sums + channel * width + c;
        FOR(slab, k->slabs)
            FOR_CELLS(i, j, SIDE) v[i * SIDE + j] += load(next) * (scale_of(i, m) * scale_of(j, m)), next += plane;
        collect(v, m, 3);
        FOR_CELLS(i, j, 3) store(k->kernel + ((3 * i + j) * k->channels + channel) * k->filters + c, v[i * SIDE + j]);
    }
}
KERNEL(winograd_kernel) { BY_TILE(collect_weights); }
