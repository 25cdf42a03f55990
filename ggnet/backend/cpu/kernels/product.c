/* The matrix product. A tile of TILE_ROWS x PANEL results stays in registers; b is packed, and a is
 * read in place through its offsets, so transposes and image patches need no copy. */
#include "product.h"

INLINE int64_t at(axis along, int64_t i) { return along.table ? along.table[i] : i * along.stride; }

static int is_contiguous(axis along, int64_t begin, int64_t count) {
    if (!along.table) return along.stride == 1 || count == 1;
    FOR(i, count) if (along.table[begin + i] != along.table[begin] + i) return 0;
    return 1;
}

#if defined(__clang__)
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

/* Four rows become four columns. */
INLINE void transpose_rows(float *to, int64_t stride, const float *p, const float *q, const float *r, const float *s, int64_t count) {
    int64_t i = 0;
    for (; i + 4 <= count; i += 4, to += 4 * stride) {
        quad w = *(quad *)(p + i), x = *(quad *)(q + i), y = *(quad *)(r + i), z = *(quad *)(s + i);
        quad low1 = SHUFFLE(w, x, 0, 4, 1, 5), low2 = SHUFFLE(y, z, 0, 4, 1, 5);
        quad high1 = SHUFFLE(w, x, 2, 6, 3, 7), high2 = SHUFFLE(y, z, 2, 6, 3, 7);
        *(quad *)to = SHUFFLE(low1, low2, 0, 1, 4, 5);
        *(quad *)(to + stride) = SHUFFLE(low1, low2, 2, 3, 6, 7);
        *(quad *)(to + 2 * stride) = SHUFFLE(high1, high2, 0, 1, 4, 5);
        *(quad *)(to + 3 * stride) = SHUFFLE(high1, high2, 2, 3, 6, 7);
    }
    for (; i < count; i++, to += stride) *(quad *)to = (quad){p[i], q[i], r[i], s[i]};
}

void transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t rows, int64_t columns) {
    int64_t i = 0;
    for (; i + 4 <= rows; i += 4, from += 4 * from_stride)
        transpose_rows(to + i, to_stride, from, from + from_stride, from + 2 * from_stride, from + 3 * from_stride, columns);
    for (; i < rows; i++, from += from_stride) FOR(j, columns) to[j * to_stride + i] = from[j];
}

void pack(float *packed, matrix b, span depth, span columns) {
    int64_t count = depth.end - depth.begin, first = columns.begin;
    int64_t whole = (columns.end - first) / PANEL;
    if (whole && is_contiguous(b.columns, first, whole * PANEL)) {
        /* Eight rows at a time, so that both the reads and the writes run along cache lines. */
        for (int64_t top = 0; top < count; top += 8) FOR(panel, whole) {
            const float *from = b.data + at(b.columns, first) + panel * PANEL;
            for (int64_t i = top; i < least(top + 8, count); i++) {
                const float *row = from + at(b.rows, depth.begin + i);
                FOR(j, 2) store(packed + (panel * count + i) * PANEL + j * LANES, load(row + j * LANES));
            }
        }
        first += whole * PANEL;
        packed += whole * PANEL * count;
    }
    for (; first < columns.end; first += PANEL, packed += PANEL * count) {
        int64_t width = least(PANEL, columns.end - first), offsets[PANEL];
        FOR(j, width) offsets[j] = at(b.columns, first + j);
        if (width == PANEL && is_contiguous(b.rows, depth.begin, count)) {
            const float *top = b.data + at(b.rows, depth.begin);
            for (int j = 0; j < PANEL; j += 4)
                transpose_rows(packed + j, PANEL, top + offsets[j], top + offsets[j + 1], top + offsets[j + 2], top + offsets[j + 3], count);
            continue;
        }
        int64_t quads = is_contiguous(b.columns, first, width) ? width / 4 * 4 : 0;
        FOR(i, count) {
            const float *row = b.data + at(b.rows, depth.begin + i);
            float *to = packed + i * PANEL;
            FOR(j, 2) store(to + j * LANES, (vec){0});
            for (int64_t j = 0; j < quads; j += 4) *(quad *)(to + j) = *(const quad *)(row + offsets[j]);
            for (int64_t j = quads; j < width; j++) to[j] = row[offsets[j]];
        }
    }
}

INLINE void activate(float *values, int64_t count, finish last) {
    if (last.ceiling) EACH(j, count) values[j] = values[j] > last.ceiling ? last.ceiling : relu(values[j]);
    if (last.is_tanh) EACH(j, count) values[j] = fast_tanh(values[j]);
}

/* One tile's rows of a and c, and what is common to its panels. */
typedef struct {
    const float *a[TILE_ROWS];
    float *c[TILE_ROWS];
    const int64_t *steps;
    int64_t height, depth;
    axis c_columns;
    finish last;
} tile;

/* Finishes `count` adjacent columns. `count` is a constant wherever this is inlined. */
INLINE void finish_piece(const tile *t, const float *sums, int64_t column, const int count) {
    finish last = t->last;
    int64_t offset = at(t->c_columns, column);
    float bias[PANEL];
    EACH(j, count) bias[j] = 0;
    if (last.bias) EACH(j, count) bias[j] = last.bias[column + j];
    FOR(i, t->height) {
        float *c = t->c[i] + offset, row[PANEL];
        EACH(j, count) row[j] = sums[i * PANEL + j] + bias[j];
        if (last.accumulate) EACH(j, count) row[j] += c[j];
        activate(row, count, last);
        EACH(j, count) c[j] = row[j];
    }
}

/* The general way out of the registers: runs of adjacent columns, each in the largest pieces that fit. */
static void finish_edge(const tile *t, const float *sums, int64_t column, int64_t width, int contiguous) {
    for (int64_t j = 0, end = contiguous ? width : 0; j < width;) {
        while (end < width && (end == j || is_contiguous(t->c_columns, column + end - 1, 2))) end++;
        if (end - j >= LANES) finish_piece(t, sums + j, column + j, LANES), j += LANES;
        else if (end - j >= 4) finish_piece(t, sums + j, column + j, 4), j += 4;
        else if (end - j >= 2) finish_piece(t, sums + j, column + j, 2), j += 2;
        else finish_piece(t, sums + j, column + j, 1), j += 1;
    }
}

/* `height` and `vectors` are constants wherever this is inlined, so `sums` lives in registers. */
INLINE void multiply_tile(const tile *t, const float *panel, int64_t column, int64_t width, int contiguous,
                          const int height, const int vectors) {
    vec sums[TILE_ROWS][2];
    const float *a[TILE_ROWS];
    UNROLLED FOR(i, height) {
        a[i] = t->a[i];
        UNROLLED FOR(j, vectors) sums[i][j] = (vec){0};
    }
    const int64_t *step = t->steps, *end = step + t->depth;
    /* Do not unroll this loop: GCC then runs out of registers, and it loses a third of its speed. */
    do {
        vec b[2];
        UNROLLED FOR(j, vectors) b[j] = load(panel + j * LANES);
        UNROLLED FOR(i, height) {
            vec value = splat(a[i][*step]);
            UNROLLED FOR(j, vectors) sums[i][j] += value * b[j];
        }
        panel += PANEL;
    } while (++step < end);

    finish last = t->last;
    if (width < vectors * LANES || !contiguous || last.is_tanh) {
        float spilled[TILE_ROWS * PANEL];
        UNROLLED FOR(i, height) UNROLLED FOR(j, vectors) store(spilled + i * PANEL + j * LANES, sums[i][j]);
        finish_edge(t, spilled, column, width, contiguous);
        return;
    }
    int64_t offset = at(t->c_columns, column);
    if (last.bias) UNROLLED FOR(j, vectors) {
        vec bias = load(last.bias + column + j * LANES);
        UNROLLED FOR(i, height) sums[i][j] += bias;
    }
    if (!last.accumulate) {
        if (last.ceiling) UNROLLED FOR(i, height) UNROLLED FOR(j, vectors) sums[i][j] = rectified(sums[i][j], last.ceiling);
        /* Rows past the edge repeat the last one, so storing them does no harm. */
        UNROLLED FOR(i, height) {
            float *c = t->c[i] + offset;
            UNROLLED FOR(j, vectors) store(c + j * LANES, sums[i][j]);
        }
        return;
    }
    /* Row by row, because the rows of an image's patches overlap. */
    UNROLLED FOR(i, height) if (i < height - 1 || t->height == height) {
        float *c = t->c[i] + offset;
        UNROLLED FOR(j, vectors) store(c + j * LANES, rectified(sums[i][j] + load(c + j * LANES), last.ceiling));
    }
}

INLINE void multiply_tiles(const tile *t, const float *packed, span columns, int contiguous, const int height) {
    for (int64_t column = columns.begin; column < columns.end; column += PANEL, packed += PANEL * t->depth) {
        int64_t width = least(PANEL, columns.end - column);
        int adjacent = contiguous || is_contiguous(t->c_columns, column, width);
        if (width > LANES) multiply_tile(t, packed, column, width, adjacent, height, 2);
        else multiply_tile(t, packed, column, width, adjacent, height, 1);
    }
}

void multiply_block(matrix c, matrix a, const float *packed, span rows, span columns, span depth, finish last) {
    int64_t steps[BLOCK_DEPTH], copied_steps[BLOCK_DEPTH];
    float copy[BLOCK_DEPTH * TILE_ROWS];
    tile t = {.depth = depth.end - depth.begin, .c_columns = c.columns, .last = last};
    FOR(i, t.depth) steps[i] = at(a.columns, depth.begin + i);
    /* A transposed tile of a takes a cache line per step, and those lines evict one another. If several
     * panels will read it, a copy is cheaper. */
    int copies = t.depth > 16 && steps[1] - steps[0] >= 48 && columns.end - columns.begin > 2 * PANEL;
    if (copies) FOR(i, t.depth) copied_steps[i] = i * TILE_ROWS;
    int contiguous = is_contiguous(c.columns, columns.begin, columns.end - columns.begin);

    for (int64_t row = rows.begin; row < rows.end; row += t.height) {
        /* Two tiles of 4 keep the multipliers busier than one of 6 and one of 2. */
        int64_t left = rows.end - row;
        t.height = left == 7 || left == 8 ? 4 : least(TILE_ROWS, left);
        UNROLLED FOR(i, TILE_ROWS) {
            int64_t real = row + least(i, t.height - 1);
            t.a[i] = a.data + at(a.rows, real);
            t.c[i] = c.data + at(c.rows, real);
        }
        t.steps = steps;
        if (copies && t.height == TILE_ROWS && is_contiguous(a.rows, row, TILE_ROWS)) {
            FOR(i, t.depth) memcpy(copy + i * TILE_ROWS, t.a[0] + steps[i], 4 * TILE_ROWS);
            FOR(i, TILE_ROWS) t.a[i] = copy + i;
            t.steps = copied_steps;
        }
        if (t.height > 4) multiply_tiles(&t, packed, columns, contiguous, 6);
        else if (t.height > 2) multiply_tiles(&t, packed, columns, contiguous, 4);
        else multiply_tiles(&t, packed, columns, contiguous, 2);
    }
}

/* One row times a row-major b. Packing would cost more than the product. */
static void multiply_row(float *c, const float *a, axis along, matrix b, span columns, int64_t depth, finish last) {
    int64_t width = columns.end - columns.begin, i = 0;
    const float *left = b.data + columns.begin;
    c += columns.begin;
    EACH(j, width) c[j] = last.bias ? last.bias[columns.begin + j] : 0;
    for (; i + 4 <= depth; i += 4) {
        const float *row[4];
        float x[4];
        FOR(n, 4) row[n] = left + at(b.rows, i + n), x[n] = a[at(along, i + n)];
        EACH(j, width) c[j] += x[0] * row[0][j] + x[1] * row[1][j] + x[2] * row[2][j] + x[3] * row[3][j];
    }
    for (; i < depth; i++) {
        const float *row = left + at(b.rows, i), x = a[at(along, i)];
        EACH(j, width) c[j] += x * row[j];
    }
    activate(c, width, last);
}

/* Cuts a span into equal blocks of at most `limit`, so that the last one is not a sliver. */
INLINE int64_t block_size(span whole, int64_t limit, int64_t group) {
    int64_t count = whole.end - whole.begin;
    return count <= limit ? limit : groups_of(groups_of(count, groups_of(count, limit)), group) * group;
}

KERNEL(product) {
    float *packed = k.scratch + (int64_t)thread * k.scratch_size;
    int64_t parts = k.row_parts * k.column_parts * k.depth_parts;
    int by_rows = k.rows <= 2 && k.depth_parts == 1 && !k.accumulate && !k.b_columns.table &&
                  k.b_columns.stride == 1 && !k.c_columns.table && k.c_columns.stride == 1;
    finish whole = {k.bias, 0, k.is_tanh, (float)k.ceiling};
    FOR_SHARE(task, k.batch * parts) {
        int64_t item = task / parts, part = task % parts, slab = part / (k.row_parts * k.column_parts);
        span rows = share(k.rows, k.row_group, part % k.row_parts, k.row_parts);
        span columns = share(k.columns, PANEL, part / k.row_parts % k.column_parts, k.column_parts);
        span depth = share(k.depth, 1, slab, k.depth_parts);
        matrix a = {(float *)k.a + at(k.a_batch, item), k.a_rows, k.a_columns};
        matrix b = {(float *)k.b + at(k.b_batch, item), k.b_rows, k.b_columns};
        matrix c = {k.c + at(k.c_batch, item) + slab * k.c_part, k.c_rows, k.c_columns};
        if (by_rows) {
            for (int64_t i = rows.begin; i < rows.end; i++)
                multiply_row(c.data + at(c.rows, i), a.data + at(a.rows, i), a.columns, b, columns, k.depth, whole);
            continue;
        }
        int64_t wide = block_size(columns, BLOCK_COLUMNS, PANEL), deep = block_size(depth, BLOCK_DEPTH, 1);
        for (int64_t left = columns.begin; left < columns.end; left += wide)
            for (int64_t top = depth.begin; top < depth.end; top += deep) {
                span across = {left, least(left + wide, columns.end)}, down = {top, least(top + deep, depth.end)};
                finish last = down.end == depth.end ? whole : (finish){0};
                last.accumulate = k.accumulate || top > depth.begin;
                pack(packed, b, down, across);
                multiply_block(c, a, packed, rows, across, down, last);
            }
    }
}
