/* The matrix product. A tile of TILE_ROWS x WIDEST results stays in registers; b is packed, and a is
 * read in place through its offsets, so transposes and image patches need no copy. */
#include "product.h"

#define WIDEST (TILE_VECTORS * LANES)
/* In floats. */
enum { FIRST_CACHE = 8192 };
typedef uint32_t word __attribute__((may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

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
INLINE void transpose_rows(float *to, int64_t stride, const float *p, const float *q, const float *r, const float *s,
                           int64_t count) {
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
        transpose_rows(to + i, to_stride, from, from + from_stride, from + 2 * from_stride, from + 3 * from_stride,
                       columns);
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
                transpose_rows(packed + j, PANEL, top + offsets[j], top + offsets[j + 1], top + offsets[j + 2],
                               top + offsets[j + 3], count);
            continue;
        }
        if (HAS_MASKS && is_contiguous(b.columns, first, width)) {
            FOR(i, count) FOR(j, 2) {
                const float *row = b.data + at(b.rows, depth.begin + i) + offsets[0] + j * LANES;
                store(packed + i * PANEL + j * LANES, load_first(row, least(most(width - j * LANES, 0), LANES)));
            }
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

/* The values `part` of a quantized row, somewhere in `room`. That has two blocks to spare. */
INLINE const float *unpacked(const product_args *k, float *room, int64_t row, span part) {
    int64_t first = part.begin / k->block, count = groups_of(part.end, k->block) - first;
    ((void (*)(const void *, float *, int64_t))k->unpack)(
        (const char *)k->b + row * k->row_bytes + first * k->block_bytes, room, count * k->block);
    return room + part.begin - first * k->block;
}

/* As `pack`, from a quantized b. `room` holds four rows of a block. */
static void pack_quantized(const product_args *k, float *packed, span depth, span columns, float *room) {
    int64_t count = depth.end - depth.begin, width = columns.end - columns.begin;
    if (width % PANEL) memset(packed + width / PANEL * PANEL * count, 0, 4 * PANEL * count);
    for (int64_t j = 0; k->is_transposed && j < width; j += 4) {
        const float *rows[4];
        FOR(n, 4)
            rows[n] = unpacked(k, room + n * (count + 2 * k->block), columns.begin + least(j + n, width - 1), depth);
        transpose_rows(packed + j / PANEL * PANEL * count + j % PANEL, PANEL, rows[0], rows[1], rows[2], rows[3],
                       count);
    }
    FOR(i, k->is_transposed ? 0 : count) {
        const float *row = unpacked(k, room, depth.begin + i, columns);
        float *to = packed + i * PANEL;
        FOR(panel, width / PANEL) FOR(j, 2)
            store(to + panel * PANEL * count + j * LANES, load(row + panel * PANEL + j * LANES));
        FOR(j, width % PANEL) to[width / PANEL * PANEL * count + j] = row[width / PANEL * PANEL + j];
    }
}

INLINE void activate(float *values, int64_t count, finish last) {
    if (last.ceiling) EACH(j, count) values[j] = values[j] > last.ceiling ? last.ceiling : relu(values[j]);
    if (last.is_tanh) EACH(j, count) values[j] = fast_tanh(values[j]);
}

INLINE const float *addend_of(const float *c, finish last) { return (const float *)((intptr_t)c + last.apart); }

/* One tile's rows of a and c, and what is common to its panels. */
typedef struct {
    const float *a[TILE_ROWS];
    float *c[TILE_ROWS];
    const int64_t *steps;
    /* c `is_far` if it is too large to be in the first cache. */
    int64_t height, depth, is_far;
    axis c_columns;
    finish last;
} tile;

/* Finishes `count` adjacent columns. `count` is a constant wherever this is inlined. */
INLINE void finish_piece(const tile *t, const float *sums, int64_t column, const int count) {
    finish last = t->last;
    int64_t offset = at(t->c_columns, column);
    float bias[LANES];
    EACH(j, count) bias[j] = 0;
    if (last.bias) EACH(j, count) bias[j] = last.bias[column + j];
    FOR(i, t->height) {
        float *c = t->c[i] + offset, row[LANES];
        EACH(j, count) row[j] = sums[i * WIDEST + j] + bias[j];
        if (last.accumulate) EACH(j, count) row[j] += addend_of(c, last)[j];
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

/* Adds the two products in each lane, whose halves are bf16 numbers. */
INLINE vec add_pairs(vec sum, vec a, vec b) {
#if defined(__AVX512F__)
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    /* The instruction's definition, with which any processor can test the rest. */
    sum += (vec)((words)a & 0xFFFF0000u) * (vec)((words)b & 0xFFFF0000u);
    return sum + (vec)((words)a << 16) * (vec)((words)b << 16);
#endif
}

/* To the nearest, in the high half. NaN stays NaN. */
INLINE words rounded_to_bf16(vec x) {
    words bits = (words)x;
    return (bits + 0x7FFF + (bits >> 16 & 1)) | (words)(x != x);
}

/* Each of the first `half` floats shares its word with the one `half` later, of which there are `rest`. */
INLINE void pair_up(float *to, const float *from, int64_t half, int64_t rest) {
    for (int64_t i = 0; i < half; i += LANES) {
        int whole = i + LANES <= rest;
        vec low = whole ? load(from + i) : load_first(from + i, least(half - i, LANES));
        vec high = whole ? load(from + half + i) : load_first(from + half + i, most(rest - i, 0));
        store(to + i, (vec)(rounded_to_bf16(low) >> 16 | (rounded_to_bf16(high) & 0xFFFF0000u)));
    }
}

/* One vector of results from `column` on, of which `count` lanes exist. */
INLINE void finish_vector(const tile *t, vec sums[TILE_ROWS][TILE_VECTORS], int j, int64_t column, int64_t count,
                          const int height) {
#define GET(from) (count == LANES ? load(from) : load_first(from, count))
    finish last = t->last;
    int64_t offset = at(t->c_columns, column);
    vec bias = last.bias ? GET(last.bias + column) : (vec){0};
    /* A tile of 2, 4 or 6 rows may lack its last. */
    UNROLLED FOR(i, height) if (i < height - 1 || t->height == height) {
        float *c = t->c[i] + offset;
        vec value = sums[i][j] + bias;
        if (last.accumulate) value += GET(addend_of(c, last));
        value = rectified(value, last.ceiling);
        if (count == LANES) store(c, value);
        else store_first(c, value, count);
    }
}

/* The last three are constants wherever this is inlined, so `sums` lives in registers. */
INLINE void multiply_tile(const tile *t, const float *panel, int64_t column, int64_t width, int contiguous,
                          const int is_bf16, const int height, const int vectors) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    const float *a[TILE_ROWS];
    UNROLLED FOR(i, height) {
        a[i] = t->a[i];
        UNROLLED FOR(j, vectors) sums[i][j] = (vec){0};
    }
    const int64_t *step = t->steps, *end = step + t->depth, apart = PANEL * t->depth;
    if (contiguous && t->is_far) UNROLLED FOR(i, height) UNROLLED for (int j = 0; j < vectors * LANES; j += LINE)
        __builtin_prefetch(t->c[i] + at(t->c_columns, column) + j, 1);
    /* Do not unroll this loop: GCC then runs out of registers, and it loses a third of its speed. */
    do {
        vec b[TILE_VECTORS];
        UNROLLED FOR(j, vectors) b[j] = load(panel + j / 2 * apart + j % 2 * LANES);
        UNROLLED FOR(i, height) {
            vec value = (vec)(*(const word *)(a[i] + *step) - (words){0});
            if (is_bf16) UNROLLED FOR(j, vectors) sums[i][j] = add_pairs(sums[i][j], value, b[j]);
            else UNROLLED FOR(j, vectors) sums[i][j] += splat(a[i][*step]) * b[j];
        }
        panel += PANEL;
    } while (++step < end);

    if (contiguous && !t->last.is_tanh && (width == vectors * LANES || HAS_MASKS)) {
        UNROLLED FOR(j, vectors - 1) finish_vector(t, sums, j, column + j * LANES, LANES, height);
        int64_t done = (vectors - 1) * LANES;
        finish_vector(t, sums, vectors - 1, column + done, HAS_MASKS ? width - done : LANES, height);
        return;
    }
    float spilled[TILE_ROWS * WIDEST];
    UNROLLED FOR(i, height) UNROLLED FOR(j, vectors) store(spilled + i * WIDEST + j * LANES, sums[i][j]);
    finish_edge(t, spilled, column, width, contiguous);
}

INLINE void multiply_tiles(const tile *t, const float *packed, span columns, int contiguous, const int is_bf16,
                           const int height) {
    for (int64_t column = columns.begin; column < columns.end; column += WIDEST, packed += WIDEST * t->depth) {
        int64_t width = least(WIDEST, columns.end - column);
        int adjacent = contiguous || is_contiguous(t->c_columns, column, width);
        WITH_VECTORS(width, multiply_tile, t, packed, column, width, adjacent, is_bf16, height);
    }
}

/* The tiles of a from `row` on, each as (depth, TILE_ROWS). Several at once, so that each cache line is read once. */
static void copy_tiles(float *to, matrix a, const int64_t *steps, int64_t depth, int64_t row, int64_t end) {
    int64_t whole = least((end - row) / TILE_ROWS, COPIED_TILES), starts[COPIED_TILES * TILE_ROWS];
    int is_adjacent = 1;
    FOR(i, COPIED_TILES * TILE_ROWS) starts[i] = at(a.rows, least(row + i, end - 1));
    FOR(n, whole) is_adjacent &= is_contiguous(a.rows, row + n * TILE_ROWS, TILE_ROWS);
    if (is_adjacent) FOR(i, depth) FOR(n, whole)
        memcpy(to + (n * depth + i) * TILE_ROWS, a.data + starts[n * TILE_ROWS] + steps[i], 4 * TILE_ROWS);
    for (int64_t n = is_adjacent ? whole : 0; n < least(groups_of(end - row, TILE_ROWS), COPIED_TILES); n++)
        FOR(i, depth) UNROLLED FOR(j, TILE_ROWS)
            to[(n * depth + i) * TILE_ROWS + j] = a.data[starts[n * TILE_ROWS + j] + steps[i]];
}

/* `copy` has room for COPIED_TILES tiles of a. */
INLINE void multiply_rows(matrix c, matrix a, const float *packed, span rows, span columns, span depth, finish last,
                          float *copy, const int is_bf16) {
    int64_t steps[BLOCK_DEPTH], own_steps[BLOCK_DEPTH], count = depth.end - depth.begin, half = groups_of(count, 2);
    float paired[TILE_ROWS * (BLOCK_DEPTH / 2 + LANES)];
    if (a.columns.table) FOR(i, count) steps[i] = a.columns.table[depth.begin + i];
    else FOR(i, count) steps[i] = (depth.begin + i) * a.columns.stride;
    /* A transposed tile of a takes a cache line per step, and those lines evict one another. If several
     * tiles will read it, a copy is cheaper. */
    int copies = is_bf16 ? !is_contiguous(a.columns, depth.begin, count)
                         : copy && count > 16 && steps[1] - steps[0] >= 48 &&
                               count * (steps[1] - steps[0]) > FIRST_CACHE && columns.end - columns.begin > WIDEST;
    if (copies || is_bf16) FOR(i, count) own_steps[i] = copies ? i * TILE_ROWS : i;
    tile t = {.steps = copies || is_bf16 ? own_steps : steps, .depth = is_bf16 ? half : count, .c_columns = c.columns,
              .last = last, .is_far = (rows.end - rows.begin) * (columns.end - columns.begin) > FIRST_CACHE};
    int contiguous = is_contiguous(c.columns, columns.begin, columns.end - columns.begin);

    for (int64_t row = rows.begin, number = 0; row < rows.end; row += t.height, number++) {
        /* Two tiles of 4 keep the multipliers busier than one of 6 and one of 2. */
        int64_t left = rows.end - row;
        t.height = !copies && (left == 7 || left == 8) ? 4 : least(TILE_ROWS, left);
        float *own = copies ? copy + number % COPIED_TILES * count * TILE_ROWS : NULL;
        if (copies && own == copy) copy_tiles(copy, a, steps, count, row, rows.end);
        if (copies && is_bf16) pair_up(paired, own, half * TILE_ROWS, (count - half) * TILE_ROWS), own = paired;
        UNROLLED FOR(i, TILE_ROWS) {
            int64_t real = row + least(i, t.height - 1);
            t.a[i] = copies ? own + i : a.data + at(a.rows, real);
            t.c[i] = c.data + at(c.rows, real);
        }
        FOR(i, is_bf16 && !copies ? TILE_ROWS : 0) {
            pair_up(paired + i * whole_vectors(half), t.a[i] + steps[0], half, count - half);
            t.a[i] = paired + i * whole_vectors(half);
        }
        if (t.height > 4) multiply_tiles(&t, packed, columns, contiguous, is_bf16, 6);
        else if (t.height > 2) multiply_tiles(&t, packed, columns, contiguous, is_bf16, 4);
        else multiply_tiles(&t, packed, columns, contiguous, is_bf16, 2);
    }
}

void multiply_block(matrix c, matrix a, const float *packed, span rows, span columns, span depth, finish last,
                    float *copy) {
    multiply_rows(c, a, packed, rows, columns, depth, last, copy, 0);
}

/* As that, with both operands rounded to bf16. The packed block shrinks to half in place. */
static void multiply_rounded(matrix c, matrix a, float *packed, span rows, span columns, span depth, finish last,
                             float *copy) {
    int64_t whole = (depth.end - depth.begin) * PANEL, half = groups_of(depth.end - depth.begin, 2) * PANEL;
    FOR(panel, groups_of(columns.end - columns.begin, PANEL))
        pair_up(packed + panel * half, packed + panel * whole, half, whole - half);
    multiply_rows(c, a, packed, rows, columns, depth, last, copy, 1);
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
    /* Nothing large lies on the stack, which a user may have made small. */
    float *copy = k.scratch + (int64_t)thread * k.scratch_size;
    float *packed = copy + least(groups_of(k.depth, k.depth_parts), BLOCK_DEPTH) * COPIED_TILES * TILE_ROWS;
    int64_t parts = k.row_parts * k.column_parts * k.depth_parts;
    int by_rows = k.rows <= 2 && k.depth_parts == 1 && !k.addend && !k.unpack && !k.b_columns.table &&
                  k.b_columns.stride == 1 && !k.c_columns.table && k.c_columns.stride == 1;
    finish whole = {k.bias, 0, k.is_tanh, (float)k.ceiling, 0};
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
        int64_t wide = block_size(columns, BLOCK_VECTORS * LANES, WIDEST), deep = block_size(depth, BLOCK_DEPTH, 1);
        if (k.is_transposed) deep = block_size(depth, BLOCK_DEPTH, k.block);
        for (int64_t left = columns.begin; left < columns.end; left += wide)
            for (int64_t top = depth.begin; top < depth.end; top += deep) {
                span across = {left, least(left + wide, columns.end)}, down = {top, least(top + deep, depth.end)};
                finish last = down.end == depth.end ? whole : (finish){0};
                last.accumulate = k.addend || top > depth.begin;
                if (k.addend && top == depth.begin) last.apart = (intptr_t)k.addend - (intptr_t)k.c;
                if (k.unpack) pack_quantized(&k, packed, down, across, copy + k.scratch_size - UNPACKED);
                else pack(packed, b, down, across);
                if (k.is_bf16) multiply_rounded(c, a, packed, rows, across, down, last, copy);
                else multiply_block(c, a, packed, rows, across, down, last, copy);
            }
    }
}
