/* The arguments of every kernel. Python reads this file to pack them by name, so keep to its form:
 * one `typedef struct {...} NAME_args;` per kernel, holding pointers, int64_t, double and axis.
 * Arrays are contiguous unless strides are given. Strides count floats. */
#ifndef GGNET_KERNELS_H
#define GGNET_KERNELS_H

#include <stdint.h>

enum { MAP_RANK = 6, TILE_ROWS = 6, BLOCK_DEPTH = 256, BLOCK_COLUMNS = 256 };

enum {
    F_IDENTITY, F_AFFINE, F_EXP, F_EXPM1, F_SOFTPLUS, F_TANH, F_SIGMOID, F_RELU, F_SQRT, F_ABS, F_STEP,
    F_IS_ZERO, F_FINITE,
    F_ADD, F_SUBTRACT, F_MULTIPLY, F_DIVIDE, F_POWER, F_IF, F_UNLESS,
    F_RELU_GRADIENT, F_TANH_GRADIENT, F_SIGMOID_GRADIENT,
    F_SUM, F_MAX, F_SUM_OF_SQUARES
};

enum { CELL_SIMPLE, CELL_LSTM, CELL_GRU };

/* Position i lies at table[i], or at i * stride without a table. Tables let a matrix be any view,
 * such as the overlapping patches of an image. */
typedef struct { const int64_t *table; int64_t stride; } axis;

/* c = activation(a b + bias), or c += a b. Part p of the depth goes to c + p * c_part. */
typedef struct {
    const float *a, *b, *bias;
    float *c, *scratch;
    axis a_batch, a_rows, a_columns, b_batch, b_rows, b_columns, c_batch, c_rows, c_columns;
    int64_t batch, rows, columns, depth, activation, accumulate;
    int64_t row_parts, row_group, column_parts, depth_parts, c_part;
} product_args;

typedef struct {
    const float *a, *b;
    float *out;
    int64_t function, shape[MAP_RANK], out_strides[MAP_RANK], a_strides[MAP_RANK], b_strides[MAP_RANK];
    double scale, offset;
} map_args;

/* (outer, length, inner) to (outer, chunks of the length, inner). With inner = 1, the length is contiguous. */
typedef struct {
    const float *x;
    float *out;
    int64_t function, outer, outer_stride, length, length_stride, inner, chunk;
} reduce_args;

/* The softmax of x * scale. Row i's 0-or-1 mask, if any, starts at allowed + allowed_rows[i]. */
typedef struct {
    const float *x, *allowed;
    const int64_t *allowed_rows;
    float *y;
    int64_t rows, width;
    double scale;
} softmax_args;

typedef struct { const float *y, *g; float *dx; int64_t rows, width; double scale; } softmax_gradient_args;
typedef struct { const float *x; float *index; int64_t rows, width; } first_maximum_args;

typedef struct {
    const float *logits, *labels;
    float *loss, *slope;
    int64_t rows, width;
} crossentropy_args;

typedef struct {
    const float *x, *scale, *offset;
    float *y, *statistics;
    int64_t rows, width, centre;
    double epsilon;
} normalize_args;

/* `sums` is (parts, 2, width): each part's share of the gradients of scale and offset. */
typedef struct {
    const float *x, *scale, *statistics, *g;
    float *dx, *sums;
    int64_t rows, width, centre, parts;
} normalize_gradient_args;

/* `sums` is (parts, 2, width): the sums of g and of g * (x - centre). Without g, zeros and the sums of squares. */
typedef struct { const float *x, *centre, *g; float *sums; int64_t rows, width, parts; } column_sums_args;

/* y = (x - centre) * slope + shift, plus g * g_slope if there is a g. */
typedef struct {
    const float *x, *centre, *slope, *shift, *g, *g_slope;
    float *y;
    int64_t rows, width;
} column_affine_args;

/* Gives y from x; or, with g, dx from x, y and g. */
typedef struct {
    const float *x, *g;
    float *y, *dx;
    int64_t batch, channels, image[2], pooled[2], size[2], strides[2], before[2];
} max_pool_args;

typedef struct {
    const float *weight, *g, *m, *v, *rate;
    float *new_weight, *new_m, *new_v;
    int64_t size;
    double beta_1, beta_2, epsilon;
} adam_args;

typedef struct {
    const uint32_t *key;
    const float *places;
    float *values;
    int64_t size, draws, threshold;
    double scale;
} noise_args;

typedef struct { const uint32_t *key; float *values; int64_t size, threshold; double scale; } first_dropout_args;

/* Time-major. `hidden` and `memory` have steps + 1 entries, the first being the initial state.
 * `memory` is an LSTM's cell state, or the recurrent term of a GRU's candidate. */
typedef struct {
    const float *inputs, *kernel, *bias, *mask, *first_hidden, *first_memory;
    float *gates, *hidden, *memory, *scratch;
    int64_t cell, steps, batch, units, scratch_size;
} recur_args;

typedef struct {
    const float *gates, *hidden, *memory, *kernel, *mask, *g_sequence, *g_hidden, *g_memory;
    float *d_inputs, *d_projected, *d_hidden, *d_memory, *scratch;
    int64_t cell, steps, batch, units, scratch_size;
} recur_gradient_args;

#endif
