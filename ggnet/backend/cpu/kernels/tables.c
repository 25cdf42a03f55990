/* Rows of a table by their numbers, and the transpose of that. */
#include "vector.h"

INLINE int64_t row_number(float index, int64_t rows) {
    return index >= (float)rows ? rows - 1 : index > 0 ? least((int64_t)index, rows - 1) : 0;
}

KERNEL(copy_rows) {
    FOR_SHARE(i, k.count)
        memcpy(k.target + i * k.bytes, k.source + least(most(k.numbers[i], 0), k.rows - 1) * k.bytes, k.bytes);
}

KERNEL(gather) {
    FOR_SHARE(i, k.count) {
        const float *row = k.table + row_number(k.indices[i], k.rows) * k.width;
        EACH(j, k.width) k.out[i * k.width + j] = row[j];
    }
}

/* Each thread owns a range of the table, so equal indices add up in their order. */
KERNEL(scatter_add) {
    span mine = share(k.rows, 1, thread, threads);
    memset(k.table + mine.begin * k.width, 0, 4 * (mine.end - mine.begin) * k.width);
    FOR(i, k.count) {
        int64_t row = row_number(k.indices[i], k.rows);
        if (row >= mine.begin && row < mine.end)
            EACH(j, k.width) k.table[row * k.width + j] += k.values[i * k.width + j];
    }
}
