/* The functions that exported models call. A model gets only the paragraphs that it uses, so keep each
   definition free of blank lines, and after those that it needs. */

/* A matrix of shape (inputs, outputs). Either `floats` is set, or `bytes` and `scale` are. */
typedef struct {
    const float *floats;
    const int8_t *bytes;
    const float *scale;
    const int *index;
    const float *diagonal;
    int inputs, outputs;
} gg_matrix;

/* y = x W, for `count` outputs from `first` on. W is floats, row by row. */
static void gg_rows(const gg_matrix *m, float *y, const float *x, int first, int count)
{
    int out = 0;
    for (; out + 8 <= count; out += 8) {
        float sum[8] = {0};
        for (int in = 0; in < m->inputs; in++) {
            const float *w = m->floats + in * m->outputs + first + out;
            for (int k = 0; k < 8; k++) sum[k] += w[k] * x[in];
        }
        memcpy(y + out, sum, sizeof sum);
    }
    for (; out < count; out++) {
        float sum = 0;
        for (int in = 0; in < m->inputs; in++) sum += m->floats[in * m->outputs + first + out] * x[in];
        y[out] = sum;
    }
}

/* y = x W, for `count` outputs from `first` on. W is in blocks of 4 inputs by 8 outputs: all of them, or those
   that `index` lists. */
static void gg_blocks(const gg_matrix *m, float *y, const float *x, int first, int count)
{
    const int *index = m->index;
    int at = 0;
    for (int out = 0; out < first + count; out += 8) {
        const int blocks = index ? *index++ : m->inputs / 4;
        float sum[8] = {0};
        for (int b = 0; out >= first && b < blocks; b++) {
            const float *v = x + (index ? index[b] : 4 * b);
            if (m->bytes) {
                const int8_t *q = m->bytes + at + 32 * b;
                for (int k = 0; k < 8; k++, q += 4) sum[k] += q[0] * v[0] + q[1] * v[1] + q[2] * v[2] + q[3] * v[3];
            } else {
                const float *w = m->floats + at + 32 * b;
                for (int k = 0; k < 8; k++) sum[k] += w[k] * v[0] + w[8 + k] * v[1] + w[16 + k] * v[2] + w[24 + k] * v[3];
            }
        }
        for (int k = 0; out >= first && k < 8; k++) {
            /* The stored scale also undoes a factor of 127, for run times that round their inputs to 8 bits. */
            if (m->bytes) sum[k] *= 127 * m->scale[out + k];
            if (m->diagonal) sum[k] += m->diagonal[out + k] * x[(out + k) % m->inputs];
            y[out - first + k] = sum[k];
        }
        at += 32 * blocks;
        if (index) index += blocks;
    }
}

static int gg_are_finite(const float *x, int count)
{
    for (int i = 0; i < count; i++)
        if (!isfinite(x[i])) return 0;
    return 1;
}

/* The range comes first, because a cast from outside it is undefined. */
static int gg_is_id(float x, int limit)
{
    return x >= 0 && x < (float)limit && (float)(int)x == x;
}

static float gg_max(float a, float b)
{
    return a > b || isnan(a) ? a : b;
}

static float gg_relu(float x)
{
    return x < 0 ? 0 : x;
}

static float gg_sigmoid(float x)
{
    const float e = expf(-fabsf(x));
    return (x < 0 ? e : 1) / (1 + e);
}

static float gg_softplus(float x)
{
    return gg_relu(x) + log1pf(expf(-fabsf(x)));
}

static float gg_gelu(float x)
{
    return 0.5f * x * erfcf(-0.707106781f * x);
}

static float gg_sign(float x)
{
    return x > 0 ? 1.0f : x < 0 ? -1.0f : x;
}

static float gg_finite(float x)
{
    return x > FLT_MAX ? FLT_MAX : x < -FLT_MAX ? -FLT_MAX : x;
}

/* The sum is compensated, for vocabularies with many small terms. */
static void gg_softmax(float *y, const float *x, int count)
{
    float peak = x[0], sum = 0, lost = 0;
    for (int i = 1; i < count; i++) peak = gg_max(peak, x[i]);
    for (int i = 0; i < count; i++) {
        const float term = (y[i] = expf(x[i] - peak)) + lost, total = sum + term;
        lost = term - (total - sum);
        sum = total;
    }
    for (int i = 0; i < count; i++) y[i] /= sum;
}
