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

/* Eight outputs of an int8 matrix. Each place in a block has a sum of its own, a form that compilers vectorize. */
static void gg_int8_blocks(float *y, const int8_t *q, const float *scale, const float *x, const int *index, int blocks)
{
    float sum[32] = {0};
    for (int b = 0; b < blocks; b++, q += 32) {
        const float *v = x + (index ? index[b] : 4 * b);
        const float v4[16] = {v[0], v[1], v[2], v[3], v[0], v[1], v[2], v[3],
                              v[0], v[1], v[2], v[3], v[0], v[1], v[2], v[3]};
        for (int k = 0; k < 16; k++) sum[k] += q[k] * v4[k];
        for (int k = 0; k < 16; k++) sum[16 + k] += q[16 + k] * v4[k];
    }
    /* The stored scale also undoes a factor of 127, for run times that round their inputs to 8 bits. */
    for (int k = 0; k < 8; k++) y[k] = (sum[4 * k] + sum[4 * k + 1] + sum[4 * k + 2] + sum[4 * k + 3]) * 127 * scale[k];
}

/* Eight outputs of a sparse float matrix. */
static void gg_float_blocks(float *y, const float *w, const float *x, const int *index, int blocks)
{
    float sum[8] = {0};
    for (int b = 0; b < blocks; b++, w += 32) {
        const float *v = x + (index ? index[b] : 4 * b);
        for (int k = 0; k < 8; k++) sum[k] += w[k] * v[0] + w[8 + k] * v[1] + w[16 + k] * v[2] + w[24 + k] * v[3];
    }
    memcpy(y, sum, sizeof sum);
}

/* y = x W, for `count` outputs from `first` on. W is in blocks of 4 inputs by 8 outputs: all of them, or those
   that `index` lists. */
static void gg_blocks(const gg_matrix *m, float *y, const float *x, int first, int count)
{
    const int *index = m->index;
    int at = 0;
    for (int out = 0; out < first + count; out += 8) {
        const int blocks = index ? *index++ : m->inputs / 4;
        if (out >= first) {
            if (m->bytes) gg_int8_blocks(y, m->bytes + at, m->scale + out, x, index, blocks);
            else gg_float_blocks(y, m->floats + at, x, index, blocks);
            for (int k = 0; m->diagonal && k < 8; k++) y[k] += m->diagonal[out + k] * x[(out + k) % m->inputs];
            y += 8;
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

static int gg_index(float x, int count)
{
    return x >= (float)count ? count - 1 : x > 0 ? (int)x : 0;
}

/* The steps of a sequence that follow from so many of another's. */
static long long gg_count(long long steps, int shift, int stride, int times)
{
    return steps > 0 && steps + shift > 0 ? (steps + shift) / stride * times : 0;
}

static long long gg_least(long long a, long long b)
{
    return a < b ? a : b;
}

/* The "same" padding before so many steps. */
static int gg_lead(long long steps, int stride, int extent)
{
    const int total = extent - 1 - (int)((steps - 1) % stride);
    return total > 0 ? total / 2 : 0;
}

/* Cosines and then sines. Far positions need angles in double. */
static void gg_turns(float *y, const double *frequencies, int count, long long step)
{
    for (int i = 0; i < count; i++) {
        y[i] = (float)cos((double)step * frequencies[i]);
        y[count + i] = (float)sin((double)step * frequencies[i]);
    }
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
