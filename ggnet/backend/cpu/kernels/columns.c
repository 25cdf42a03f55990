/* The two passes over a matrix that batch normalisation and its gradient are made of. */
#include "vector.h"

KERNEL(column_sums) {
    FOR_SHARE(part, k.parts) {
        float *plain = k.sums + 2 * part * k.width, *weighted = plain + k.width;
        memset(plain, 0, 8 * k.width);
        span rows = share(k.rows, 1, part, k.parts);
        for (int64_t row = rows.begin; row < rows.end; row++) {
            const float *x = k.x + row * k.width;
            if (k.g) EACH(j, k.width) {
                plain[j] += k.g[row * k.width + j];
                weighted[j] += k.g[row * k.width + j] * (x[j] - k.centre[j]);
            } else EACH(j, k.width) weighted[j] += (x[j] - k.centre[j]) * (x[j] - k.centre[j]);
        }
    }
}

KERNEL(column_affine) {
    FOR_SHARE(row, k.rows) {
        const float *x = k.x + row * k.width;
        float *y = k.y + row * k.width;
        if (k.g) EACH(j, k.width) y[j] = (x[j] - k.centre[j]) * k.slope[j] + k.shift[j] + k.g[row * k.width + j] * k.g_slope[j];
        else EACH(j, k.width) y[j] = (x[j] - k.centre[j]) * k.slope[j] + k.shift[j];
    }
}
