/* Convolution in groups that fit a vector, depthwise above all, and its gradients. It needs LANES channels.
 *
 * Tables say which row and column of x each tap of each result reads, or -1 for none. So strides, dilation, padding
 * and the transposed convolution are all the same to this code. */
#include "product.h"

enum { PIXELS = 4 };

/* The cells that one tap reads for a few pixels of a row. */
typedef struct { const float *x[PIXELS]; int64_t weight; } tap;

INLINE int64_t find_taps(const depthwise_args *k, tap *taps, int64_t item, int64_t row, int64_t column) {
    int64_t count = 0;
    FOR(j, k->size[1]) {
        int64_t columns[PIXELS], any = -1;
        UNROLLED FOR(p, PIXELS) {
            int64_t own = column + p * k->period;
            any &= columns[p] = own < k->result[1] ? k->columns[own * k->size[1] + j] : -1;
        }
        FOR(i, any < 0 ? 0 : k->size[0]) {
            int64_t source = k->rows[row * k->size[0] + i];
            if (source < 0) continue;
            const float *line = k->x + (item * k->image[0] + source) * k->image[1] * k->channels;
            UNROLLED FOR(p, PIXELS) taps[count].x[p] = columns[p] < 0 ? k->zeros : line + columns[p] * k->channels;
            taps[count++].weight = (i * k->size[1] + j) * k->group * k->channels;
        }
    }
    return count;
}

/* Lane i takes lane i ^ r. */
INLINE vec swapped(vec x, int64_t r) {
    lane_mask order;
    FOR(i, LANES) order[i] = (int32_t)i;
    order ^= (int32_t)r;
#if defined(__clang__)
    vec y;
    FOR(i, LANES) y[i] = x[order[i]];
    return y;
#else
    return __builtin_shuffle(x, order);
#endif
}

INLINE void add_taps(const depthwise_args *k, vec sums[PIXELS][2], const tap *taps, int64_t count, int64_t c, int64_t r,
                     const int vectors) {
    FOR(t, count) UNROLLED FOR(v, vectors) {
        vec weight = load(k->kernel + taps[t].weight + r * k->channels + c + v * LANES);
        UNROLLED FOR(p, PIXELS) sums[p][v] += weight * load(taps[t].x[p] + c + v * LANES);
    }
}

INLINE void filter(const depthwise_args *k, const tap *taps, int64_t count, float *y, int64_t pixels, int64_t c,
                   const int vectors) {
    vec sums[PIXELS][2];
    UNROLLED FOR(p, PIXELS) UNROLLED FOR(v, vectors) sums[p][v] = load_or_zeros(k->bias, c + v * LANES);
    /* The sums are kept swapped by the row at hand. */
    for (int64_t r = k->group - 1; r; r--) {
        UNROLLED FOR(p, PIXELS) UNROLLED FOR(v, vectors) sums[p][v] = swapped(sums[p][v], r ^ ((r + 1) & (k->group - 1)));
        add_taps(k, sums, taps, count, c, r, vectors);
    }
    if (k->group > 1) UNROLLED FOR(p, PIXELS) UNROLLED FOR(v, vectors) sums[p][v] = swapped(sums[p][v], 1);
    add_taps(k, sums, taps, count, c, 0, vectors);
    UNROLLED FOR(p, PIXELS) if (p < pixels) UNROLLED FOR(v, vectors)
        store(y + p * k->period * k->channels + c + v * LANES, rectified(sums[p][v], (float)k->ceiling));
}

/* The channels before `first` are done already. */
INLINE void correlate(const depthwise_args *k, const tap *taps, int64_t count, const float *g, float *sums,
                      int64_t pixels, int64_t c, int64_t first, const int vectors) {
    vec slopes[PIXELS][2];
    lane_mask is_new;
    FOR(i, LANES) is_new[i] = -(c + i >= first);
    UNROLLED FOR(p, PIXELS) UNROLLED FOR(v, vectors) {
        slopes[p][v] = load_or_zeros(p < pixels ? g : NULL, p * k->period * k->channels + c + v * LANES);
        if (vectors == 1) slopes[p][v] = keep(is_new, slopes[p][v]);
    }
    for (int64_t r = 0; r < k->group; r++, sums += k->channels) {
        if (r) UNROLLED FOR(p, PIXELS) UNROLLED FOR(v, vectors) slopes[p][v] = swapped(slopes[p][v], r ^ (r - 1));
        FOR(t, count) {
            tap one = taps[t];
            UNROLLED FOR(v, vectors) {
                vec total = slopes[0][v] * load(one.x[0] + c + v * LANES);
                UNROLLED FOR(p, PIXELS - 1) total += slopes[p + 1][v] * load(one.x[p + 1] + c + v * LANES);
                store(sums + one.weight + c + v * LANES, total + load(sums + one.weight + c + v * LANES));
            }
        }
    }
}

KERNEL(depthwise) {
    tap *taps = (tap *)(k.scratch + thread * k.scratch_size);
    int64_t weights = k.size[0] * k.size[1] * k.group * k.channels;
    FOR_SHARE(slab, k.slabs) {
        float *sums = k.g ? k.y + slab * weights : NULL;
        if (k.g) memset(sums, 0, 4 * weights);
        span lines = share(k.batch * k.result[0], 1, slab, k.slabs);
        for (int64_t line = lines.begin; line < lines.end; line++) FOR(phase, k.period)
            for (int64_t column = phase; column < k.result[1]; column += PIXELS * k.period) {
                int64_t count = find_taps(&k, taps, line / k.result[0], line % k.result[0], column), c = 0;
                int64_t at = (line * k.result[1] + column) * k.channels;
                int64_t pixels = groups_of(k.result[1] - column, k.period);
                for (; c + PANEL <= k.channels; c += PANEL) {
                    if (k.g) correlate(&k, taps, count, k.g + at, sums, pixels, c, c, 2);
                    else filter(&k, taps, count, k.y + at, pixels, c, 2);
                }
                for (; c < k.channels; c += LANES) {
                    if (k.g) correlate(&k, taps, count, k.g + at, sums, pixels, least(c, k.channels - LANES), c, 1);
                    else filter(&k, taps, count, k.y + at, pixels, least(c, k.channels - LANES), 1);
                }
            }
    }
}
