/* Products of blocks that already lie in the cache, in layouts that their kernels have chosen. */
#include "product.h"

/* `height` and `vectors` are constants wherever this is inlined, so `sums` lives in registers. */
INLINE void small_tile(const small_product *p, float *c, const float *a, const float *b, const int height,
                       const int vectors) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    int64_t a_row = p->a_row, a_step = p->a_step, b_step = p->b_step, c_row = p->c_row, left = p->depth;
    int64_t b_panel = p->b_panel;
    UNROLLED FOR(i, height) UNROLLED FOR(j, vectors) sums[i][j] = (vec){0};
    do {
        vec row[TILE_VECTORS];
        UNROLLED FOR(j, vectors) row[j] = load(b + j / 2 * b_panel + j % 2 * LANES);
        UNROLLED FOR(i, height) {
            vec value = splat(a[i * a_row]);
            UNROLLED FOR(j, vectors) sums[i][j] += value * row[j];
        }
        a += a_step, b += b_step;
    } while (--left);
    if (p->accumulate) UNROLLED FOR(i, height) UNROLLED FOR(j, vectors) sums[i][j] += load(c + i * c_row + j * LANES);
    UNROLLED FOR(i, height) UNROLLED FOR(j, vectors) store(c + i * c_row + j * LANES, sums[i][j]);
}

INLINE void small_panel(const small_product *p, float *c, const float *b, const int vectors) {
    const float *a = p->a;
    int64_t left = p->rows;
#define TILES(height, condition) \
    for (; condition; left -= height, a += height * p->a_row, c += height * p->c_row) \
        small_tile(p, c, a, b, height, vectors);
    /* Two tiles of 4 keep the multipliers busier than one of 6 and one of 2. */
    TILES(6, left > 8 || left == 6) TILES(4, left >= 4) TILES(3, left == 3) TILES(2, left == 2) TILES(1, left)
}

void multiply_small(small_product p) {
    for (int64_t column = 0; column < p.columns; column += TILE_VECTORS * LANES)
        WITH_VECTORS(p.columns - column, small_panel, &p, p.c + column, p.b + column / PANEL * p.b_panel);
}
