/* A chain of elementwise steps and closing sums, as one pass over memory.
 *
 * The values go through all steps a tile at a time. Each operand and each intermediate result has a slot: the memory
 * itself where a tile is contiguous there, and otherwise a place in the scratch, which stays in the cache. */
#include "vector.h"

typedef struct { float *data; int64_t strides[MAP_RANK]; } operand;
typedef struct { int64_t function, to, a, b, c; double scale, offset; } step;
enum { ROW = MAP_RANK - 2, COLUMN = MAP_RANK - 1 };

/* The standard normal distribution below x, by Abramowitz and Stegun 7.1.26; and exp(-x * x / 2). */
typedef struct { float below, bell; } normal;
INLINE normal normal_at(float x) {
    float t = 1 / (1 + 0.231641888f * fabsf(x)), bell = fast_exp(-0.5f * x * x);
    float inner = 0.710706871f + t * (-0.726576014f + t * 0.530702715f);
    float tail = bell * t * (0.127414796f + t * (-0.142248368f + t * inner));
    return (normal){x > 0 ? 1 - tail : tail, bell};
}
INLINE float gelu_slope(float x) {
    normal at = normal_at(x);
    return at.below + x * at.bell * 0.398942280f;
}

#define MAP(expression) \
    _Pragma("GCC ivdep") _Pragma("GCC unroll 4") FOR(i, count) { \
        float x = a[i], y = b[i], z = c[i]; \
        (void)y, (void)z; \
        out[i] = expression; \
    } \
    break

INLINE void apply(const step *s, float *out, const float *a, const float *b, const float *c, int64_t count) {
    float scale = (float)s->scale, offset = (float)s->offset;
    switch (s->function) {
        case F_IDENTITY: MAP(x);
        case F_AFFINE: MAP(x * scale + offset);
        case F_EXP: MAP(fast_exp(x));
        case F_EXPM1: MAP(fast_expm1(x));
        case F_LOG: MAP(logf(x));
        case F_SIN: MAP(sinf(x));
        case F_COS: MAP(cosf(x));
        case F_SOFTPLUS: MAP(relu(x) + log1pf(fast_exp(-fabsf(x))));
        case F_TANH: MAP(fast_tanh(x));
        case F_SIGMOID: MAP(fast_sigmoid(x));
        case F_RELU: MAP(relu(x));
        case F_GELU: MAP(x * normal_at(x).below);
        case F_GELU_SLOPE: MAP(gelu_slope(x));
        case F_SQRT: MAP(sqrtf(x));
        case F_ABS: MAP(fabsf(x));
        case F_SIGN: MAP(x > 0 ? 1.0f : x < 0 ? -1.0f : 0.0f);
        case F_FLOOR: MAP(floorf(x));
        case F_TRUNC: MAP(truncf(x));
        case F_STEP: MAP(x > 0 ? 1.0f : 0.0f);
        case F_IS_ZERO: MAP(x == 0 ? 1.0f : 0.0f);
        case F_FINITE: MAP(x > FLT_MAX ? FLT_MAX : x < -FLT_MAX ? -FLT_MAX : x);
        case F_ADD: MAP(x + y);
        case F_SUBTRACT: MAP(x - y);
        case F_MULTIPLY: MAP(x * y);
        case F_DIVIDE: MAP(x / y);
        case F_POWER: MAP(powf(x, y));
        case F_MAXIMUM: MAP(maximum(x, y));
        case F_MINIMUM: MAP(((x < y) | (x != x)) ? x : y);
        case F_SHARE_OF_MAXIMUM: MAP(x > y ? 1.0f : x < y ? 0.0f : 0.5f);
        case F_RELU_GRADIENT: MAP(x > 0 ? y : 0);
        case F_TANH_GRADIENT: MAP(y * (1 - x * x));
        case F_SIGMOID_GRADIENT: MAP(y * x * (1 - x));
        /* The offset is -0. It makes the product round, so that joining two steps never changes a bit. */
        case F_MULTIPLY_ADD: MAP(x * y + offset + z);
        case F_SELECT: MAP(x != 0 ? y : z);
    }
}

INLINE void copy_tile(float *to, const int64_t *to_strides, const float *from, const int64_t *from_strides,
                      int64_t rows, int64_t width) {
    int64_t out = to_strides[1], in = from_strides[1];
    for (; rows--; to += to_strides[0], from += from_strides[0]) {
        float first = *from;
        if (out == 1 && in == 1) EACH(j, width) to[j] = from[j];
        else if (out == 1 && !in) EACH(j, width) to[j] = first;
        else FOR(j, width) to[j * out] = from[j * in];
    }
}

/* Adds `rows` rows of a, or of a * b, to `width` sums. */
INLINE void add_columns(float *sums, const float *a, const float *b, int64_t rows, int64_t width, const int is_dot) {
    int64_t j = 0;
#define ADD_COLUMNS(vectors) \
    for (; j + vectors * LANES <= width; j += vectors * LANES) { \
        vec total[vectors]; \
        UNROLLED FOR(v, vectors) total[v] = load(sums + j + v * LANES); \
        for (int64_t at = j; at < rows * width; at += width) UNROLLED FOR(v, vectors) { \
            if (is_dot) total[v] += load(a + at + v * LANES) * load(b + at + v * LANES); \
            else total[v] += load(a + at + v * LANES); \
        } \
        UNROLLED FOR(v, vectors) store(sums + j + v * LANES, total[v]); \
    }
    ADD_COLUMNS(4) ADD_COLUMNS(2) ADD_COLUMNS(1)
    for (int64_t at = 0; at < rows * width; at += width)
        for (int64_t i = j; i < width; i++) sums[i] += is_dot ? a[at + i] * b[at + i] : a[at + i];
}

/* Adds the values from number `first` on to the sums of their chunks. */
INLINE void add_up(const chain_args *k, float *out, const float *a, const float *b, int64_t first, int64_t count,
                   const int is_dot) {
    int64_t inner = k->inner, item = k->length * inner, piece = k->chunk * inner, pieces = groups_of(item, piece);
    int64_t within = first % item, done = within % piece;
    float *sums = out + (first / item * pieces + within / piece) * inner;
    for (int64_t taken; count; a += taken, b += taken, count -= taken) {
        taken = least(count, least(piece - done, item - within));
        if (inner == 1) {
            *sums = (done ? *sums : 0) + (is_dot ? row_dot(a, b, taken) : row_sum(a, taken));
        } else {
            int64_t column = done % inner, width = least(inner - column, taken), rows = column ? 1 : taken / width;
            if (!done) memset(sums, 0, 4 * inner);
            add_columns(sums + column, a, b, rows, width, is_dot);
            taken = rows * width;
        }
        done += taken, within += taken;
        if (done == piece || within == item) sums += inner, done = 0;
        if (within == item) within = 0;
    }
}

/* With sums, a thread takes whole chunks. */
INLINE span own_values(const chain_args *k, int64_t total, int thread, int threads) {
    if (!k->sums || threads == 1) return share(total, 16, thread, threads);
    int64_t item = k->length * k->inner, piece = k->chunk * k->inner, pieces = groups_of(item, piece);
    span mine = share(total / item * pieces, 1, thread, threads);
    return (span){mine.begin / pieces * item + mine.begin % pieces * piece,
                  mine.end / pieces * item + mine.end % pieces * piece};
}

KERNEL(chain) {
    const operand *operands = (const operand *)k.operands;
    const step *steps = (const step *)k.steps;
    int64_t total = 1, index[MAP_RANK] = {0}, moving = k.inputs + k.outputs, width = k.shape[COLUMN];
    float *slots[MOST_SLOTS], *at[MOST_SLOTS], *scratch = k.scratch + thread * k.slots * SLOT;
    /* What each input's place in the scratch holds. A broadcast one need not be copied again. */
    struct { const float *from; int64_t rows, width; } held[MOST_SLOTS];
    FOR(i, k.slots) slots[i] = scratch + i * SLOT;
    FOR(i, moving + k.sums) slots[i] = at[i] = operands[i].data, held[i].from = NULL;
    FOR(d, MAP_RANK) total *= k.shape[d];
    span mine = own_values(&k, total, thread, threads);
    for (int64_t d = COLUMN, rest = mine.begin; rest && d >= 0; rest /= k.shape[d--]) {
        index[d] = rest % k.shape[d];
        FOR(i, moving) at[i] += index[d] * operands[i].strides[d];
    }
    /* A mere copy has no steps, and needs no tiles. */
    int64_t tile = k.step_count ? TILE : total, most_rows = tile / width;
    for (int64_t first = mine.begin, count; first < mine.end; first += count) {
        int64_t left = mine.end - first, columns = least(least(width - index[COLUMN], tile), left), rows = 1;
        if (columns == width) rows = least(most_rows, k.shape[ROW] - index[ROW]);
        if (rows * columns > left) rows = left / columns;
        count = rows * columns;
        const int64_t dense[] = {columns, 1};
        if (!k.step_count) copy_tile(at[1], operands[1].strides + ROW, at[0], operands[0].strides + ROW, rows, columns);
        else FOR(i, moving) {
            const int64_t *strides = operands[i].strides + ROW;
            int is_dense = (strides[1] == 1 || columns == 1) && (rows == 1 || strides[0] == columns);
            slots[i] = is_dense ? at[i] : scratch + i * SLOT;
            if (is_dense || i >= k.inputs) continue;
            if (held[i].from == at[i] && held[i].width == columns && held[i].rows >= rows) continue;
            copy_tile(slots[i], dense, at[i], strides, rows, columns);
            held[i].from = at[i], held[i].rows = rows, held[i].width = columns;
        }
        for (const step *s = steps; s < steps + k.step_count; s++) {
            if (s->function == F_SUM) add_up(&k, slots[s->to], slots[s->a], slots[s->a], first, count, 0);
            else if (s->function == F_DOT) add_up(&k, slots[s->to], slots[s->a], slots[s->b], first, count, 1);
            else apply(s, slots[s->to], slots[s->a], slots[s->b], slots[s->c], count);
        }
        for (int64_t i = k.inputs; k.step_count && i < moving; i++)
            if (slots[i] != at[i]) copy_tile(at[i], operands[i].strides + ROW, slots[i], dense, rows, columns);
        /* Advance like an odometer. */
        for (int64_t d = columns == width ? ROW : COLUMN, by = d == ROW ? rows : columns; d >= 0; d--, by = 1) {
            int wraps = index[d] + by == k.shape[d];
            if (wraps) by = -index[d];
            index[d] += by;
            FOR(i, moving) at[i] += by * operands[i].strides[d];
            if (!wraps) break;
        }
    }
}
