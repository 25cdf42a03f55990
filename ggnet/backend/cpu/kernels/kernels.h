/* The arguments of every kernel. Python reads this file to pack them by name, so keep to its form:
 * one `typedef struct {...} NAME_args;` per kernel, holding pointers, int64_t, double and axis.
 * Arrays are contiguous unless strides are given. Strides count floats. */
#ifndef GGNET_KERNELS_H
#define GGNET_KERNELS_H

#include <stdint.h>

enum { MOST_THREADS = 512, TILE_ROWS = 6, BLOCK_DEPTH = 256, BLOCK_VECTORS = 32, COPIED_TILES = 8, LINE = 16 };
enum { QUERY_VECTORS = 4, KEYS = 96 };
/* Floats at the end of a product's scratch, for four rows of a quantized matrix. */
enum { UNPACKED = 3072 };

/* A slot is a little longer than a tile, so that the slots fall into different sets of the cache. */
enum { MAP_RANK = 6, TILE = 512, SLOT = 528, MOST_SLOTS = 80 };

enum {
    F_IDENTITY, F_AFFINE, F_EXP, F_EXPM1, F_LOG, F_SIN, F_COS, F_SOFTPLUS, F_TANH, F_SIGMOID, F_RELU, F_GELU,
    F_GELU_SLOPE, F_SQRT, F_ABS, F_SIGN, F_FLOOR, F_TRUNC, F_STEP, F_IS_ZERO, F_FINITE,
    F_ADD, F_SUBTRACT, F_MULTIPLY, F_DIVIDE, F_POWER, F_MAXIMUM, F_MINIMUM, F_SHARE_OF_MAXIMUM,
    F_RELU_GRADIENT, F_TANH_GRADIENT, F_SIGMOID_GRADIENT,
    F_MULTIPLY_ADD, F_SELECT,
    F_SUM, F_DOT, F_MAX, F_SUM_OF_SQUARES
};

enum { CELL_SIMPLE, CELL_LSTM, CELL_GRU };

/* Position i lies at table[i], or at i * stride without a table. Tables let a matrix be any view,
 * such as the overlapping patches of an image. */
typedef struct { const int64_t *table; int64_t stride; } axis;

/* c = activation(a b + bias + addend), where the addend lies as c does, and may be c. Part p of the depth goes to
 * c + p * c_part.
 * With ggml's function `unpack`, b or its transpose is quantized: rows of `row_bytes`, in blocks of `block` values.
 * Here and below, a `ceiling` other than 0 means a relu that stops there, and each thread has `scratch_size` floats. */
typedef struct {
    const float *a, *b, *bias, *addend;
    float *c, *scratch;
    axis a_batch, a_rows, a_columns, b_batch, b_rows, b_columns, c_batch, c_rows, c_columns;
    int64_t batch, rows, columns, depth, is_tanh, is_bf16;
    int64_t row_parts, row_group, column_parts, depth_parts, c_part, scratch_size;
    double ceiling;
    const void *unpack;
    int64_t row_bytes, block, block_bytes, is_transposed;
} product_args;

/* `round` and `dot` are ggml's functions for the type of the blocks. */
typedef struct {
    const float *x;
    const char *blocks;
    const void *round, *dot;
    float *y, *scratch;
    int64_t rows, row_bytes, width, padded_width, scratch_size;
} quantized_row_args;

/* Several matrices, `apart` floats from one another, in the form that `multiply_block` reads. */
typedef struct {
    const float *b;
    float *packed;
    int64_t count, apart, row_stride, column_stride, depth, columns;
} pack_args;

/* A (3, 3, channels, filters) kernel at Winograd's points. Flipped, it is that of the transposed convolution. */
typedef struct {
    const float *kernel;
    float *packed;
    int64_t tile, channels, filters, is_flipped;
} winograd_weights_args;

typedef struct {
    const float *x, *packed, *bias;
    float *y, *scratch;
    int64_t tile, channels, filters, batch, image[2], result[2], before[2], block, scratch_size;
    double ceiling;
} winograd_args;

/* The kernel's gradient at the points, for each slab of the tiles; and from those, the gradient itself. */
typedef struct {
    const float *x, *g;
    float *sums, *scratch;
    int64_t tile, channels, filters, batch, image[2], result[2], before[2], block, scratch_size, slabs, channel_parts;
} winograd_sums_args;
typedef struct { const float *sums; float *kernel; int64_t tile, channels, filters, slabs; } winograd_kernel_args;

/* With g, y is the kernel's gradient for each slab of the rows. Columns `period` apart use the same taps.
 * Each tap has `group` rows of weights: in row r, channel c adds to the result c ^ r. */
typedef struct {
    const float *x, *kernel, *bias, *g, *zeros;
    const int64_t *rows, *columns;
    float *y, *scratch;
    int64_t batch, channels, image[2], result[2], size[2], period, group, slabs, scratch_size;
    double ceiling;
} depthwise_args;

/* Gives y and the softmax's statistics; or, with g, the gradients from those. Results are (batch, time, heads, width),
 * and dk and dv have a leading axis of slabs. `key` and what follows it are as in `noise`. */
typedef struct {
    const float *q, *k, *v, *g, *allowed, *places, *dropout;
    float *y, *statistics, *dq, *dk, *dv, *scratch;
    int64_t q_strides[4], k_strides[4], v_strides[4], g_strides[4], allowed_strides[4];
    int64_t batch, heads, queries, keys, width, value_width, slabs, scratch_size;
    double scale;
    const uint32_t *key;
    const float *noise_places;
    int64_t threshold;
    double noise_scale;
} attention_args;

/* Causal attention of a few queries to a cache. It reads no key past their places. */
typedef struct {
    const float *q, *k, *v, *allowed, *places;
    float *y, *scratch;
    int64_t q_strides[4], k_strides[4], v_strides[4], allowed_strides[4];
    int64_t batch, heads, queries, keys, width, value_width, scratch_size;
    double scale;
} cached_attention_args;

/* The operands are the inputs, the outputs and the sums, in this order. Sums are as in `reduce`. */
typedef struct {
    const int64_t *operands, *steps;
    float *scratch;
    int64_t inputs, outputs, sums, slots, step_count, shape[MAP_RANK], length, inner, chunk;
} chain_args;

/* Training steps, as `Burst` describes them. `first` and `seconds` are sequences of threads.c. */
typedef struct {
    const void *first;
    const int64_t *seconds;
    const float *batches, *limits, *report, *alarm;
    float *given, *reports;
    int64_t *done;
    int64_t steps, given_size, report_size;
} burst_args;

/* Runs ops of ggml's own. */
typedef struct { const void *compute; const int64_t *plans; } stock_args;

typedef struct { const char *source; const int64_t *numbers; char *target; int64_t rows, count, bytes; } copy_rows_args;
typedef struct { const float *table, *indices; float *out; int64_t rows, width, count; } gather_args;
typedef struct { const float *values, *indices; float *table; int64_t rows, width, count; } scatter_add_args;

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
 * `memory` is an LSTM's cell state, or the recurrent term of a GRU's candidate.
 * `dropout` is (gates, batch, units), and with it the kernel is packed gate by gate. */
typedef struct {
    const float *inputs, *packed, *bias, *mask, *dropout, *first_hidden, *first_memory;
    float *gates, *hidden, *memory, *projected, *dropped;
    int64_t cell, steps, batch, units;
} recur_args;

typedef struct {
    const float *gates, *hidden, *memory, *packed, *mask, *dropout, *g_sequence, *g_hidden, *g_memory;
    float *d_inputs, *d_projected, *d_hidden, *d_memory, *dropped;
    int64_t cell, steps, batch, units;
} recur_gradient_args;

#endif
