/* Attention and its gradient in tiles of KEYS x QUERIES scores, which are never stored.
 *
 * The queries lie along the vectors, so the softmax needs no sums across lanes. Keys and values stay in place. */
#include "product.h"

#define QUERIES (QUERY_VECTORS * LANES)
#define FOR_QUERIES(j) EACH(j, QUERIES)

/* One head's block of queries. The lanes past `count` hold zeros. */
typedef struct {
    int64_t item, head, number, first, count;
    /* All its queries see the keys before `seen`, and none sees those from `end` on. */
    int64_t seen, end;
    float places[QUERIES];
    const float *k, *v;
} block;

INLINE const float *row_of(const float *x, const int64_t *strides, const block *b, int64_t time) {
    return x + b->item * strides[0] + b->head * strides[1] + time * strides[2];
}

INLINE int64_t keys_up_to(float place, int64_t keys) {
    return place >= (float)keys ? keys : place >= 0 ? (int64_t)place + 1 : 0;
}

static block block_of(const attention_args *k, int64_t number, int64_t first) {
    block b = {number / k->heads, number % k->heads, number, first, least(QUERIES, k->queries - first), k->keys,
               k->keys, {0}, NULL, NULL};
    b.k = row_of(k->k, k->k_strides, &b, 0), b.v = row_of(k->v, k->v_strides, &b, 0);
    if (k->places) b.end = 0;
    FOR(j, k->places ? b.count : 0) {
        int64_t visible = keys_up_to(b.places[j] = k->places[first + j], k->keys);
        b.seen = least(b.seen, visible), b.end = most(b.end, visible);
    }
    return b;
}

static void to_lanes(float *to, const float *from, int64_t stride, int64_t count, int64_t width, float scale) {
    if (count < QUERIES) memset(to, 0, 4 * width * QUERIES);
    transpose(to, QUERIES, from, stride, count, width);
    if (scale != 1) EACH(i, width * QUERIES) to[i] *= scale;
}

/* out[key][query] = rows[key] . lanes[query] */
static void by_key(float *out, const float *rows, int64_t stride, const float *lanes, int64_t keys, int64_t width) {
    multiply_small((small_product){.c = out, .c_row = QUERIES, .a = rows, .a_row = stride, .a_step = 1, .b = lanes,
                                   .b_step = QUERIES, .b_panel = PANEL, .rows = keys, .columns = QUERIES,
                                   .depth = width});
}

/* lanes[query] += the sum of weights[key][query] * rows[key] */
static void add_over_keys(float *lanes, const float *rows, int64_t stride, const float *weights, int64_t keys,
                          int64_t width) {
    multiply_small((small_product){.c = lanes, .c_row = QUERIES, .a = rows, .a_row = 1, .a_step = stride, .b = weights,
                                   .b_step = QUERIES, .b_panel = PANEL, .rows = width, .columns = QUERIES,
                                   .depth = keys, .accumulate = 1});
}

/* sums[key] += the sum of weights[key][query] * rows[query] */
static void add_over_queries(float *sums, const float *rows, const float *weights, int64_t keys, int64_t queries,
                             int64_t width) {
    multiply_small((small_product){.c = sums, .c_row = whole_vectors(width), .a = weights, .a_row = QUERIES,
                                   .a_step = 1, .b = rows, .b_step = whole_vectors(width), .b_panel = PANEL,
                                   .rows = keys, .columns = width, .depth = queries, .accumulate = 1});
}

/* Minus infinity where a key is hidden. */
static void find_scores(const attention_args *k, const block *b, float *scores, const float *q, int64_t first,
                        int64_t keys) {
    by_key(scores, b->k + first * k->k_strides[2], k->k_strides[2], q, keys, k->width);
    for (int64_t i = most(b->seen - first, 0); i < keys; i++)
        FOR_QUERIES(j)
            scores[i * QUERIES + j] = b->places[j] >= (float)(first + i) ? scores[i * QUERIES + j] : -INFINITY;
    FOR(i, k->allowed ? keys : 0) {
        const float *allowed =
            row_of(k->allowed, k->allowed_strides, b, b->first) + (first + i) * k->allowed_strides[3];
        int64_t stride = k->allowed_strides[2];
        if (stride || !*allowed)
            FOR(j, b->count) scores[i * QUERIES + j] = allowed[j * stride] != 0 ? scores[i * QUERIES + j] : -INFINITY;
    }
}

/* The tile's part of the dropout mask, which is given or drawn. Without dropout it returns 0. */
static int find_dropout(const attention_args *k, const block *b, float *mask, float *spare, int64_t first,
                        int64_t keys) {
    int64_t start = (b->number * k->queries + b->first) * k->keys + first;
    noise_args noise = {.key = k->key, .places = k->noise_places, .draws = 1, .threshold = k->threshold,
                        .scale = k->noise_scale};
    FOR(j, k->key ? b->count : 0) draw_noise(&noise, start + j * k->keys, keys, spare + j * KEYS);
    if (k->key) to_lanes(mask, spare, KEYS, b->count, keys, 1);
    if (k->dropout) to_lanes(mask, k->dropout + start, k->keys, b->count, keys, 1);
    return k->key || k->dropout;
}

static void attend(const attention_args *k, const block *b, float *scratch) {
    float *scores = scratch, *mask = scores + KEYS * QUERIES, *spare = mask + KEYS * QUERIES;
    float *q = spare + KEYS * QUERIES;
    float *y = q + k->width * QUERIES, peak[QUERIES], total[QUERIES], shrink[QUERIES];
    to_lanes(q, row_of(k->q, k->q_strides, b, b->first), k->q_strides[2], b->count, k->width, (float)k->scale);
    memset(y, 0, 4 * k->value_width * QUERIES);
    FOR_QUERIES(j) peak[j] = -FLT_MAX, total[j] = 0;
    for (int64_t first = 0; first < b->end; first += KEYS) {
        int64_t keys = least(KEYS, b->end - first);
        find_scores(k, b, scores, q, first, keys);
        FOR_QUERIES(j) shrink[j] = peak[j];
        FOR(i, keys) FOR_QUERIES(j) peak[j] = scores[i * QUERIES + j] > peak[j] ? scores[i * QUERIES + j] : peak[j];
        FOR_QUERIES(j) shrink[j] = exp_to_one(shrink[j] - peak[j]), total[j] *= shrink[j];
        FOR(i, keys) FOR_QUERIES(j) total[j] += scores[i * QUERIES + j] = exp_to_one(scores[i * QUERIES + j] - peak[j]);
        if (find_dropout(k, b, mask, spare, first, keys)) EACH(i, keys * QUERIES) scores[i] *= mask[i];
        FOR(i, first ? k->value_width : 0) FOR_QUERIES(j) y[i * QUERIES + j] *= shrink[j];
        add_over_keys(y, b->v + first * k->v_strides[2], k->v_strides[2], scores, keys, k->value_width);
    }
    FOR_QUERIES(j) total[j] = total[j] == 0 ? 0 : 1 / total[j];
    FOR(i, k->value_width) FOR_QUERIES(j) y[i * QUERIES + j] *= total[j];
    int64_t row = k->heads * k->value_width;
    transpose(k->y + (b->item * k->queries + b->first) * row + b->head * k->value_width, row, y, QUERIES,
              k->value_width, b->count);
    float *statistics = k->statistics + 2 * (b->number * k->queries + b->first);
    FOR(j, b->count) statistics[2 * j] = peak[j], statistics[2 * j + 1] = total[j];
}

static void copy_rows(float *to, int64_t to_stride, const float *from, int64_t stride, int64_t rows, int64_t width,
                      float scale) {
    FOR(i, rows) EACH(j, width) to[i * to_stride + j] = from[i * stride + j] * scale;
}

/* Writes the block's dq, and adds to dk and dv. */
static void attend_back(const attention_args *k, const block *b, float *scratch, float *dk, float *dv) {
    int64_t width = k->width, values = k->value_width, key_row = whole_vectors(width);
    int64_t value_row = whole_vectors(values);
    float *weights = scratch, *mask = weights + KEYS * QUERIES, *slopes = mask + KEYS * QUERIES;
    float *q = slopes + KEYS * QUERIES;
    float *g = q + key_row * QUERIES, *dq = g + value_row * QUERIES, *q_rows = dq + key_row * QUERIES;
    float *g_rows = q_rows + key_row * QUERIES;
    float peak[QUERIES] = {0}, inverse[QUERIES] = {0}, mean[QUERIES] = {0}, scale = (float)k->scale;
    copy_rows(q_rows, key_row, row_of(k->q, k->q_strides, b, b->first), k->q_strides[2], b->count, width, scale);
    copy_rows(g_rows, value_row, row_of(k->g, k->g_strides, b, b->first), k->g_strides[2], b->count, values, 1);
    to_lanes(q, q_rows, key_row, b->count, width, 1);
    to_lanes(g, g_rows, value_row, b->count, values, 1);
    memset(dq, 0, 4 * width * QUERIES);
    int64_t start = (b->item * k->queries + b->first) * k->heads + b->head;
    FOR(j, b->count) {
        const float *statistics = k->statistics + 2 * (b->number * k->queries + b->first + j);
        peak[j] = statistics[0], inverse[j] = statistics[1];
        mean[j] = row_dot(g_rows + j * value_row, k->y + (start + j * k->heads) * values, values);
    }
    for (int64_t first = 0; first < b->end; first += KEYS) {
        int64_t keys = least(KEYS, b->end - first);
        int drops = find_dropout(k, b, mask, slopes, first, keys);
        find_scores(k, b, weights, q, first, keys);
        by_key(slopes, b->v + first * k->v_strides[2], k->v_strides[2], g, keys, values);
        if (drops) EACH(i, keys * QUERIES) slopes[i] *= mask[i];
        for (int64_t at = 0; at < keys * QUERIES; at += QUERIES) FOR_QUERIES(j) {
            weights[at + j] = exp_to_one(weights[at + j] - peak[j]) * inverse[j];
            slopes[at + j] = weights[at + j] * (slopes[at + j] - mean[j]);
        }
        if (drops) EACH(i, keys * QUERIES) weights[i] *= mask[i];
        add_over_queries(dv + first * value_row, g_rows, weights, keys, b->count, values);
        add_over_queries(dk + first * key_row, q_rows, slopes, keys, b->count, width);
        add_over_keys(dq, b->k + first * k->k_strides[2], k->k_strides[2], slopes, keys, width);
    }
    EACH(i, width * QUERIES) dq[i] *= scale;
    transpose(k->dq + start * width, k->heads * width, dq, QUERIES, width, b->count);
}

/* A head's blocks are dealt out to its slabs in turn, since under a causal mask the later ones cost more. */
KERNEL(attention) {
    float *scratch = k.scratch + thread * k.scratch_size;
    int64_t key_row = whole_vectors(k.width), value_row = whole_vectors(k.value_width);
    FOR_SHARE(task, k.batch * k.heads * k.slabs) {
        int64_t number = task / k.slabs, slab = task % k.slabs;
        float *dk = scratch + QUERIES * 3 * (KEYS + key_row + value_row), *dv = dk + k.keys * key_row;
        if (k.g) memset(dk, 0, 4 * k.keys * (key_row + value_row));
        for (int64_t first = slab * QUERIES; first < k.queries; first += k.slabs * QUERIES) {
            block b = block_of(&k, number, first);
            if (k.g) attend_back(&k, &b, scratch, dk, dv);
            else attend(&k, &b, scratch);
        }
        if (!k.g) continue;
        int64_t start = (slab * k.batch + number / k.heads) * k.keys * k.heads + number % k.heads;
        copy_rows(k.dk + start * k.width, k.heads * k.width, dk, key_row, k.keys, k.width, 1);
        copy_rows(k.dv + start * k.value_width, k.heads * k.value_width, dv, value_row, k.keys, k.value_width, 1);
    }
}

KERNEL(cached_attention) {
    float *scores = k.scratch + thread * k.scratch_size;
    FOR_SHARE(task, k.batch * k.heads * k.queries) {
        int64_t query = task % k.queries, count = keys_up_to(k.places[query], k.keys);
        block b = {.item = task / k.queries / k.heads, .head = task / k.queries % k.heads};
        const float *q = row_of(k.q, k.q_strides, &b, query);
        float *y = k.y + task * k.value_width, peak = -FLT_MAX;
        FOR(i, count) {
            int is_hidden = k.allowed && !row_of(k.allowed, k.allowed_strides, &b, query)[i * k.allowed_strides[3]];
            scores[i] = is_hidden ? -INFINITY : row_dot(q, row_of(k.k, k.k_strides, &b, i), k.width) * (float)k.scale;
            peak = scores[i] > peak ? scores[i] : peak;
        }
        EACH(i, count) scores[i] = exp_to_one(scores[i] - peak);
        float total = row_sum(scores, count), inverse = total == 0 ? 0 : 1 / total;
        memset(y, 0, 4 * k.value_width);
        FOR(i, count) {
            const float *v = row_of(k.v, k.v_strides, &b, i), share = scores[i] * inverse;
            EACH(j, k.value_width) y[j] += share * v[j];
        }
    }
}
