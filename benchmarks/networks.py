"""The larger models, in the layers that ggnet and Keras share. `torch_networks.py` has their twins."""


def _normed(L, layer, x):
    return L.BatchNormalization()(layer(x))


def resnet(K, x, classes, *widths):
    L = K.layers

    def convolved(x, filters, size=3, strides=1):
        return _normed(L, L.Conv2D(filters, size, strides, "same", use_bias=False), x)

    h = L.ReLU()(convolved(x, widths[0]))
    for filters in widths:
        strides = 1 if filters == h.shape[-1] else 2
        inner = convolved(L.ReLU()(convolved(h, filters, 3, strides)), filters)
        h = L.ReLU()(inner + (h if strides == 1 else convolved(h, filters, 1, 2)))
    return L.Dense(classes)(L.GlobalAveragePooling2D()(h))


def mobilenet(K, x, classes, *widths):
    """MobileNetV2's blocks. One that widens also halves the image."""
    L = K.layers
    h = L.ReLU(6.0)(_normed(L, L.Conv2D(widths[0], 3, 2, "same", use_bias=False), x))
    for filters in widths:
        keeps = filters == h.shape[-1]
        inner = L.ReLU(6.0)(_normed(L, L.Conv2D(6 * h.shape[-1], 1, use_bias=False), h))
        inner = L.ReLU(6.0)(_normed(L, L.DepthwiseConv2D(3, 2 - keeps, "same", use_bias=False), inner))
        inner = _normed(L, L.Conv2D(filters, 1, use_bias=False), inner)
        h = h + inner if keeps else inner
    return L.Dense(classes)(L.GlobalAveragePooling2D()(h))


def unet(K, x, classes, groups, *widths):
    L, skips = K.layers, []

    def block(h, filters):
        for _ in range(2):
            h = L.Activation("silu")(L.GroupNormalization(groups)(L.Conv2D(filters, 3, padding="same")(h)))
        return h

    for filters in widths[:-1]:
        skips.append(block(x, filters))
        x = L.MaxPooling2D()(skips[-1])
    x = block(x, widths[-1])
    for skip in reversed(skips):
        x = block(L.Concatenate()([L.Conv2DTranspose(skip.shape[-1], 2, 2)(x), skip]), skip.shape[-1])
    return L.Conv2D(classes, 1)(x)


def _blocks(L, h, count, heads, is_causal):
    width = h.shape[-1]
    for _ in range(count):
        normed = L.LayerNormalization()(h)
        h = h + L.MultiHeadAttention(heads, width // heads)(normed, normed, use_causal_mask=is_causal)
        h = h + L.Dense(width)(L.Dense(4 * width, "gelu")(L.LayerNormalization()(h)))
    return L.LayerNormalization()(h)


def gpt(K, x, classes, words, width, heads, blocks):
    class Positions(K.layers.Layer):
        def build(self, shape):
            self.table = self.add_weight(shape[1:], "zeros", name="table")

        def call(self, h):
            return h + self.table

    L = K.layers
    return L.Dense(classes)(_blocks(L, Positions()(L.Embedding(words, width)(x)), blocks, heads, True))


def attention(K, x, classes, heads, blocks):
    L = K.layers
    return L.Dense(classes)(L.GlobalAveragePooling1D()(_blocks(L, x, blocks, heads, False)))


def text(K, x, classes, words, width, units):
    L = K.layers
    return L.Dense(classes)(L.LSTM(units)(L.Embedding(words, width)(x)))


def embedding(K, x, classes, words, width, units):
    L = K.layers
    return L.Dense(classes)(L.Dense(units, "relu")(L.Flatten()(L.Embedding(words, width)(x))))


def tabular(K, x, classes, *widths):
    L = K.layers
    for units in widths:
        x = L.Dropout(0.1)(L.ReLU()(_normed(L, L.Dense(units), x)))
    return L.Dense(classes)(x)
