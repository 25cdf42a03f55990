/* Whole recurrences. Rows of a batch never meet, so each thread takes its rows through all steps. */
#include "product.h"

static const int64_t GATES[] = {[CELL_SIMPLE] = 1, [CELL_LSTM] = 4, [CELL_GRU] = 3};

INLINE int64_t padded(int64_t columns) { return groups_of(columns, PANEL) * PANEL; }

static void pack_whole(float *packed, matrix b, int64_t depth, int64_t columns) {
    for (int64_t top = 0; top < depth; top += BLOCK_DEPTH)
        pack(packed + top * padded(columns), b, (span){top, least(top + BLOCK_DEPTH, depth)}, (span){0, columns});
}

static void multiply_whole(float *c, const float *a, const float *packed, int64_t rows, int64_t depth,
                           int64_t columns, finish first) {
    for (int64_t top = 0; top < depth; top += BLOCK_DEPTH, first = (finish){NULL, 1, F_IDENTITY})
        multiply_block(strided(c, columns, 1), strided(a, depth, 1), packed + top * padded(columns), (span){0, rows},
                       (span){0, columns}, (span){top, least(top + BLOCK_DEPTH, depth)}, first);
}

static void copy_or_clear(float *to, const float *from, int64_t offset, int64_t count) {
    if (from) memcpy(to + offset, from + offset, 4 * count);
    else memset(to + offset, 0, 4 * count);
}

/* One row's step. x is the projected input, q the projected state, and `next` leads to the new states. */
INLINE void step(int64_t cell, int64_t u, const float *x, const float *q, float *gates, float *h, float *m, int64_t next) {
    if (cell == CELL_SIMPLE) {
        EACH(j, u) h[next + j] = fast_tanh(x[j] + q[j]);
        return;
    }
    EACH(j, 2 * u) gates[j] = fast_sigmoid(x[j] + q[j]);
    if (cell == CELL_LSTM) {
        EACH(j, u) gates[2 * u + j] = fast_tanh(x[2 * u + j] + q[2 * u + j]);
        EACH(j, u) gates[3 * u + j] = fast_sigmoid(x[3 * u + j] + q[3 * u + j]);
        EACH(j, u) {
            m[next + j] = gates[u + j] * m[j] + gates[j] * gates[2 * u + j];
            h[next + j] = gates[3 * u + j] * fast_tanh(m[next + j]);
        }
    } else EACH(j, u) {
        float candidate = fast_tanh(x[2 * u + j] + gates[u + j] * q[2 * u + j]);
        gates[2 * u + j] = candidate;
        m[next + j] = q[2 * u + j];
        h[next + j] = candidate + gates[j] * (h[j] - candidate);
    }
}

KERNEL(recur) {
    span mine = share(k.batch, 1, thread, threads);
    int64_t u = k.units, width = GATES[k.cell] * u, rows = mine.end - mine.begin, next = k.batch * u;
    if (!rows) return;
    float *packed = k.scratch + thread * k.scratch_size;
    float *projected = k.scratch + threads * k.scratch_size + mine.begin * width;
    pack_whole(packed, strided(k.kernel, width, 1), u, width);
    copy_or_clear(k.hidden, k.first_hidden, mine.begin * u, rows * u);
    copy_or_clear(k.memory, k.first_memory, mine.begin * u, rows * u);
    FOR(time, k.steps) {
        int64_t first = time * k.batch + mine.begin;
        multiply_whole(projected, k.hidden + first * u, packed, rows, u, width, (finish){k.bias, 0, F_IDENTITY});
        FOR(row, rows) {
            int64_t at = first + row;
            float *h = k.hidden + at * u, *m = k.memory + at * u;
            if (k.mask && !k.mask[at]) {
                memcpy(h + next, h, 4 * u);
                memcpy(m + next, m, 4 * u);
            } else step(k.cell, u, k.inputs + at * width, projected + row * width, k.gates + at * width, h, m, next);
        }
    }
}

/* Turns dh and dm into the gradients of x and q, and leaves in them what flows straight to the step before. */
INLINE void step_back(int64_t cell, int64_t u, const float *gates, const float *h, const float *m, int64_t next,
                      float *dh, float *dm, float *dx, float *dq) {
    if (cell == CELL_SIMPLE) EACH(j, u) {
        dx[j] = dh[j] * (1 - h[next + j] * h[next + j]);
        dh[j] = 0;
    } else if (cell == CELL_LSTM) EACH(j, u) {
        float write = gates[j], forget = gates[u + j], candidate = gates[2 * u + j], show = gates[3 * u + j];
        float shown = fast_tanh(m[next + j]), dc = dm[j] + dh[j] * show * (1 - shown * shown);
        dx[j] = dc * candidate * write * (1 - write);
        dx[u + j] = dc * m[j] * forget * (1 - forget);
        dx[2 * u + j] = dc * write * (1 - candidate * candidate);
        dx[3 * u + j] = dh[j] * shown * show * (1 - show);
        dm[j] = dc * forget;
        dh[j] = 0;
    } else EACH(j, u) {
        float update = gates[j], reset = gates[u + j], candidate = gates[2 * u + j];
        float d_candidate = dh[j] * (1 - update) * (1 - candidate * candidate);
        dx[j] = dq[j] = dh[j] * (h[j] - candidate) * update * (1 - update);
        dx[u + j] = dq[u + j] = d_candidate * m[next + j] * reset * (1 - reset);
        dx[2 * u + j] = d_candidate;
        dq[2 * u + j] = d_candidate * reset;
        dh[j] *= update;
    }
}

KERNEL(recur_gradient) {
    span mine = share(k.batch, 1, thread, threads);
    int64_t u = k.units, width = GATES[k.cell] * u, rows = mine.end - mine.begin;
    if (!rows) return;
    float *packed = k.scratch + thread * k.scratch_size, *d_projected = k.d_projected ? k.d_projected : k.d_inputs;
    pack_whole(packed, strided(k.kernel, 1, width), width, u);
    copy_or_clear(k.d_hidden, k.g_hidden, mine.begin * u, rows * u);
    copy_or_clear(k.d_memory, k.g_memory, mine.begin * u, rows * u);
    for (int64_t time = k.steps - 1; time >= 0; time--) {
        for (int64_t row = mine.begin; row < mine.end; row++) {
            int64_t at = time * k.batch + row;
            float *dh = k.d_hidden + row * u, *dx = k.d_inputs + at * width, *dq = d_projected + at * width;
            if (k.g_sequence) EACH(j, u) dh[j] += k.g_sequence[at * u + j];
            if (k.mask && !k.mask[at]) {
                memset(dx, 0, 4 * width);
                memset(dq, 0, 4 * width);
            } else step_back(k.cell, u, k.gates + at * width, k.hidden + at * u, k.memory + at * u, k.batch * u, dh,
                             k.d_memory + row * u, dx, dq);
        }
        multiply_whole(k.d_hidden + mine.begin * u, d_projected + (time * k.batch + mine.begin) * width, packed, rows,
                       width, u, (finish){NULL, 1, F_IDENTITY});
    }
}
