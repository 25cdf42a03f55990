/* The matrix product's parts, for kernels that multiply by one matrix many times. */
#ifndef GGNET_PRODUCT_H
#define GGNET_PRODUCT_H

#include "vector.h"

#define PANEL (2 * LANES)
/* With 32 registers a tile spans two panels, which takes fewer loads for each product. */
#if LANES == 16 || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
/* Calls `function` with the vectors that the next tile takes as a constant. */
#define WITH_VECTORS(columns, function, ...) \
    (TILE_VECTORS == 4 && (columns) > 3 * LANES   ? function(__VA_ARGS__, TILE_VECTORS) \
     : TILE_VECTORS == 4 && (columns) > 2 * LANES ? function(__VA_ARGS__, TILE_VECTORS - 1) \
     : (columns) > LANES                          ? function(__VA_ARGS__, 2) \
                                                  : function(__VA_ARGS__, 1))

typedef struct { float *data; axis rows, columns; } matrix;
/* To `accumulate` adds what lies `apart` bytes from each result. */
typedef struct { const float *bias; int64_t accumulate, is_tanh; float ceiling; intptr_t apart; } finish;

INLINE int64_t padded(int64_t columns) { return groups_of(columns, PANEL) * PANEL; }
INLINE int64_t whole_vectors(int64_t columns) { return groups_of(columns, LANES) * LANES; }
/* Rows that are an odd number of cache lines apart do not evict one another. */
INLINE int64_t odd_lines(int64_t floats) { return (groups_of(floats, LINE) | 1) * LINE; }

INLINE matrix strided(const float *data, int64_t row_stride, int64_t column_stride) {
    return (matrix){(float *)data, {NULL, row_stride}, {NULL, column_stride}};
}

/* Copies a block of b into panels of PANEL columns, each contiguous and padded with zeros. */
void pack(float *packed, matrix b, span depth, span columns);

/* c[rows, columns] from a[rows, depth] and the packed block. The depth is at most BLOCK_DEPTH.
 * `copy` is room for parts of an a that is transposed, or NULL. */
void multiply_block(matrix c, matrix a, const float *packed, span rows, span columns, span depth, finish last,
                    float *copy);

/* c = a b, or c += a b. The rows of b and c are contiguous, and have room for whole vectors. */
typedef struct {
    float *c;
    const float *a, *b;
    int64_t c_row, a_row, a_step, b_step, b_panel, rows, columns, depth, accumulate;
} small_product;
void multiply_small(small_product p);

/* to[j][i] = from[i][j] */
void transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t rows, int64_t columns);

#endif
