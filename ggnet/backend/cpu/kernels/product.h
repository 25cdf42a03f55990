/* The matrix product's parts, for kernels that multiply by one matrix many times. */
#ifndef GGNET_PRODUCT_H
#define GGNET_PRODUCT_H

#include "vector.h"

#define PANEL (2 * LANES)

typedef struct { float *data; axis rows, columns; } matrix;
typedef struct { const float *bias; int64_t accumulate, activation; } finish;

INLINE matrix strided(const float *data, int64_t row_stride, int64_t column_stride) {
    return (matrix){(float *)data, {NULL, row_stride}, {NULL, column_stride}};
}

/* Copies a block of b into panels of PANEL columns, each contiguous and padded with zeros. */
void pack(float *packed, matrix b, span depth, span columns);

/* c[rows, columns] from a[rows, depth] and the packed block. The depth is at most BLOCK_DEPTH. */
void multiply_block(matrix c, matrix a, const float *packed, span rows, span columns, span depth, finish last);

#endif
