/* Whole recurrences. Rows of a batch never meet, so each thread takes its rows through all steps. */
#include "product.h"

static const int64_t GATES[] = {[CELL_SIMPLE] = 1, [CELL_LSTM] = 4, [CELL_GRU] = 3};

KERNEL(pack) {
    int64_t panels = groups_of(k.columns, PANEL);
    FOR_SHARE(task, k.count * panels) for (int64_t top = 0; top < k.depth; top += BLOCK_DEPTH) {
        int64_t number = task / panels, left = task % panels * PANEL, end = least(top + BLOCK_DEPTH, k.depth);
        pack(k.packed + (number * k.depth + top) * padded(k.columns) + left * (end - top),
             strided(k.b + number * k.apart, k.row_stride, k.column_stride), (span){top, end},
             (span){left, least(left + PANEL, k.columns)});
    }
}

static void multiply_whole(matrix c, matrix a, const float *packed, span rows, int64_t depth, int64_t columns,
                           finish first) {
    for (int64_t top = 0; top < depth; top += BLOCK_DEPTH, first = (finish){.accumulate = 1})
        multiply_block(c, a, packed + top * padded(columns), rows, (span){0, columns},
                       (span){top, least(top + BLOCK_DEPTH, depth)}, first, NULL);
}

#define EACH_UNIT(i, rows) SIMD for (int64_t i = rows.begin * u; i < rows.end * u; i++)

static void copy_or_clear(float *to, const float *from, int64_t offset, int64_t count) {
    if (from) memcpy(to + offset, from + offset, 4 * count);
    else memset(to + offset, 0, 4 * count);
}

/* One row's step. x is the projected input, q the projected state, and `next` leads to the new states. */
INLINE void step(int64_t cell, int64_t u, const float *x, const float *q, float *gates, float *h, float *m,
                 int64_t next) {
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
    copy_or_clear(k.hidden, k.first_hidden, mine.begin * u, rows * u);
    copy_or_clear(k.memory, k.first_memory, mine.begin * u, rows * u);
    FOR(time, k.steps) {
        int64_t first = time * k.batch + mine.begin;
        const float *before = k.hidden + time * next;
        if (!k.dropout)
            multiply_whole(strided(k.projected, width, 1), strided(before, u, 1), k.packed, mine, u, width,
                           (finish){.bias = k.bias});
        else FOR(gate, GATES[k.cell]) {
            EACH_UNIT(i, mine) k.dropped[i] = before[i] * k.dropout[gate * next + i];
            multiply_whole(strided(k.projected + gate * u, width, 1), strided(k.dropped, u, 1),
                           k.packed + gate * u * padded(u), mine, u, u,
                           (finish){.bias = k.bias ? k.bias + gate * u : NULL});
        }
        FOR(row, rows) {
            int64_t at = first + row;
            float *h = k.hidden + at * u, *m = k.memory + at * u;
            if (k.mask && !k.mask[at]) {
                memcpy(h + next, h, 4 * u);
                memcpy(m + next, m, 4 * u);
            } else step(k.cell, u, k.inputs + at * width, k.projected + (mine.begin + row) * width,
                        k.gates + at * width, h, m, next);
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
    float *d_projected = k.d_projected ? k.d_projected : k.d_inputs;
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
        const float *slopes = d_projected + time * k.batch * width;
        if (!k.dropout)
            multiply_whole(strided(k.d_hidden, u, 1), strided(slopes, width, 1), k.packed, mine, width, u,
                           (finish){.accumulate = 1});
        else FOR(gate, GATES[k.cell]) {
            multiply_whole(strided(k.dropped, u, 1), strided(slopes + gate * u, width, 1),
                           k.packed + gate * u * padded(u), mine, u, u, (finish){0});
            EACH_UNIT(i, mine) k.d_hidden[i] += k.dropped[i] * k.dropout[gate * k.batch * u + i];
        }
    }
}
