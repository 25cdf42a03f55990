"""Models that are drawn alike in Keras 2, Keras 3 and ggnet. `K` is the framework."""

import numpy as np

ROW, STEPS, IMAGE, VOLUME = (4,), (5, 4), (6, 6, 3), (4, 4, 4, 2)
FIRST = {"data_format": "channels_first"}


def made(name, shape, *args, **kwargs):
    return name, [shape], lambda L, x: getattr(L, name)(*args, **kwargs)(x)


def merged(name, *args, **kwargs):
    return name, [STEPS, STEPS], lambda L, *xs: getattr(L, name)(*args, **kwargs)(list(xs))


def spatial(rank, shape):
    pools = [f"{kind}Pooling{rank}D" for kind in ("Max", "Average")]
    return [
        made(f"Conv{rank}D", shape, 2, 2, activation="relu"),
        made(f"Conv{rank}D", shape, 2, 3, strides=2, padding="same", use_bias=False),
        made(f"Conv{rank}DTranspose", shape, 2, 3, strides=2, padding="same"),
        made(f"ConvLSTM{rank}D", (2, *shape), 2, 2, return_sequences=rank == 2),
        made(f"Cropping{rank}D", shape, 1),
        made(f"ZeroPadding{rank}D", shape, 1),
        made(f"UpSampling{rank}D", shape, 2),
        made(f"SpatialDropout{rank}D", shape, 0.5),
        *(made(name, shape, 2, padding="same") for name in pools),
        *(made(f"Global{name}", shape) for name in pools),
        *(made(f"Adaptive{name}", shape, 2) for name in pools),
        *(made(f"{kind}Conv{rank}D", shape, 2, 2, depth_multiplier=2) for kind in ("Separable",) if rank < 3),
        *(made(f"{kind}Conv{rank}D", shape, 2, depth_multiplier=2) for kind in ("Depthwise",) if rank < 3),
    ]


def recurrent(name):
    return [
        made(name, STEPS, 3),
        made(name, STEPS, 3, return_sequences=True, return_state=True, go_backwards=True, dropout=0.1),
        (f"{name}Cell", [STEPS], lambda L, x: L.RNN(getattr(L, f"{name}Cell")(3))(x)),
        ("Bidirectional", [STEPS], lambda L, x: L.Bidirectional(getattr(L, name)(2, return_sequences=True))(x)),
    ]


def decoder(L, x, y):
    _, *state = L.LSTM(3, return_state=True)(x)
    return L.LSTM(3)(y, initial_state=state)


def adapted(L, x):
    layer = L.Normalization()
    layer.adapt(np.arange(12.0).reshape(3, 4) ** 0.5)
    return layer(x)


WITHOUT_ARGUMENTS = """
    AugMix AutoContrast ContrastLimitedAdaptiveHistogramEqualization CutMix MixUp RandAugment
    RandomColorJitter RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomInvert
    RandomPerspective RandomShear Flatten Identity UnitNormalization LayerNormalization RMSNormalization
    BatchNormalization PReLU Softmax ReLU LeakyReLU ELU ThresholdedReLU
"""
WITH_A_FRACTION = """
    RandomContrast RandomHue RandomRotation RandomZoom RandomHeight RandomWidth Dropout AlphaDropout GaussianDropout
    GaussianNoise ActivityRegularization LeakyReLU ELU ThresholdedReLU Masking
"""
ACTIVATIONS = "elu exponential gelu hard_sigmoid linear mish relu selu sigmoid softmax softplus softsign swish tanh"

#: The layer's name, its inputs, and what draws it. An input is a shape, or a shape and the values that it may take.
LAYERS = [
    *(case for rank, shape in enumerate([STEPS, IMAGE, VOLUME], 1) for case in spatial(rank, shape)),
    *(case for name in ("SimpleRNN", "GRU", "LSTM") for case in recurrent(name)),
    *(made(name, IMAGE) for name in WITHOUT_ARGUMENTS.split()),
    *(made(name, IMAGE, 0.2) for name in WITH_A_FRACTION.split()),
    *(made("Activation", ROW, name) for name in ACTIVATIONS.split()),
    *(merged(name) for name in "Add Average Concatenate Maximum Minimum Multiply Subtract".split()),
    *(made(name, IMAGE, 4, 5) for name in ("CenterCrop", "RandomCrop", "Resizing")),
    merged("Dot", 2, normalize=True),
    merged("Attention", use_scale=True),
    merged("Attention", score_mode="concat"),
    merged("AdditiveAttention"),
    made("Conv1D", STEPS, 2, 2, padding="causal", dilation_rate=2),
    made("Conv2D", (5, 5, 4), 2, 2, groups=2),
    made("Conv2DTranspose", IMAGE, 2, 3, strides=2, output_padding=1),
    made("GlobalMaxPooling2D", IMAGE, keepdims=True, **FIRST),
    made("Flatten", IMAGE, **FIRST),
    made("ZeroPadding2D", IMAGE, ((0, 1), (2, 0)), **FIRST),
    made("UpSampling2D", IMAGE, (2, 3), interpolation="bilinear"),
    made("Dense", STEPS, 3, "hard_sigmoid", kernel_regularizer="l2", activity_regularizer="l1"),
    made("Dense", ROW, 3, kernel_initializer="he_normal", kernel_constraint="max_norm", trainable=False),
    made("EinsumDense", STEPS, "abc,cde->abde", (None, 2, 3), bias_axes="de"),
    made("BatchNormalization", STEPS, axis=1, scale=False),
    made("LayerNormalization", IMAGE, axis=(1, 3), center=False),
    made("GroupNormalization", STEPS, 2),
    made("Normalization", ROW, mean=[0.0, 1.0, 2.0, 3.0], variance=[4.0, 3.0, 2.0, 1.0]),
    made("PReLU", IMAGE, shared_axes=[1, 2]),
    made("ReLU", ROW, 1.0, 0.1, 0.2),
    made("GRU", STEPS, 3, reset_after=False, recurrent_activation="hard_sigmoid"),
    made("Permute", IMAGE, (3, 1, 2)),
    made("RepeatVector", ROW, 2),
    made("Reshape", IMAGE, (-1, 9)),
    made("Rescaling", IMAGE, 0.5, 1.0),
    made("RandomTranslation", IMAGE, 0.1, 0.2),
    made("Discretization", ROW, [-0.5, 0.0, 1.0]),
    made("MelSpectrogram", (64,), 16, 8, num_mel_bins=4),
    made("STFTSpectrogram", (64, 1), "magnitude", 16, window=None),
    made("Embedding", (ROW, range(6)), 6, 3, mask_zero=True),
    made("ReversibleEmbedding", (ROW, range(6)), 6, 3, tie_weights=False),
    made("CategoryEncoding", (ROW, range(6)), 6, "count"),
    ("Normalization", [ROW], adapted),
    ("LSTM", [STEPS, STEPS], decoder),
    ("RNN", [STEPS], lambda L, x: L.RNN([L.GRUCell(2), L.LSTMCell(3)], return_sequences=True)(x)),
    ("StackedRNNCells", [STEPS], lambda L, x: L.RNN(L.StackedRNNCells([L.LSTMCell(2), L.LSTMCell(3)]))(x)),
    ("TimeDistributed", [(2, *IMAGE)], lambda L, x: L.TimeDistributed(L.Conv2D(2, 2))(x)),
    ("TimeDistributed", [STEPS], lambda L, x: L.TimeDistributed(L.BatchNormalization())(x)),
    ("SpectralNormalization", [ROW], lambda L, x: L.SpectralNormalization(L.Dense(3))(x)),
    ("MultiHeadAttention", [STEPS, STEPS], lambda L, x, y: L.MultiHeadAttention(2, 3, 2)(x, y)),
    ("MultiHeadAttention", [STEPS], lambda L, x: L.MultiHeadAttention(2, 2)(x, x, x, use_causal_mask=True)),
    ("GroupQueryAttention", [STEPS, STEPS], lambda L, x, y: L.GroupQueryAttention(2, 4, 2)(x, y)),
    ("Dense", [ROW], lambda L, x: L.Dense(3, L.LeakyReLU(0.1))(x)),
    # Keras cannot draw it in a model of its own.
    ("Equalization", [IMAGE], lambda L, x: L.Pipeline([L.Equalization((-4, 4))])(x)),
    ("Pipeline", [ROW], lambda L, x: L.Pipeline([L.Rescaling(2.0), L.Dense(2)])(x)),
]
#: Keras 3 fails to write these to an .h5 file.
COLORS = [
    *(made(f"Random{name}", IMAGE, 0.2) for name in ("Brightness", "ColorDegeneration", "Saturation", "Sharpness")),
    made("RandomPosterization", IMAGE, 4),
    made("Solarization", IMAGE),
]

WORDS, TEXTS = ["cat", "dog", "émeu", "owl"], ["The cat, the DOG!", "an owl", "émeu cat cat", ""]


def learned(name, shape, values, **kwargs):
    def draw(L, x):
        layer = getattr(L, name)(**kwargs)
        layer.adapt(np.array([*values[:3], values[0]]))
        return layer(x)

    return name, [(shape, values)], draw


#: Those that run on the host.
LOOKUPS = [
    made("StringLookup", (ROW, WORDS), vocabulary=WORDS[1:]),
    made("IntegerLookup", (ROW, range(6)), vocabulary=[4, 2, 5], output_mode="multi_hot"),
    made("Hashing", (ROW, WORDS), 7),
    made("TextVectorization", ((1,), TEXTS), vocabulary=WORDS, output_sequence_length=4),
    ("HashedCrossing", [((1,), WORDS), ((1,), range(6))], lambda L, *xs: L.HashedCrossing(7)(xs)),
]
ADAPTED = [
    learned("StringLookup", ROW, WORDS, mask_token=""),
    learned("IntegerLookup", ROW, [7, 3, 9, 1]),
    learned("TextVectorization", (1,), TEXTS, output_sequence_length=4),
    learned("TextVectorization", (1,), TEXTS, output_mode="tf_idf"),
]
#: Each with the kinds of file that Keras can write of it. "old.h5" is Keras 2's `save_weights("x.h5")`.
GROUPS = {
    "layers": (LAYERS, ["keras", "h5", "weights.h5", "old.h5"]),
    "colors": (COLORS, ["keras", "weights.h5"]),
    "lookups": (LOOKUPS, ["keras", "h5"]),
    "adapted": (ADAPTED, ["keras"]),
}


def _input(K, described):
    if not isinstance(described[0], tuple):
        return K.Input(described)
    return K.Input(described[0], dtype="string" if isinstance(described[1][0], str) else "int32")


def data_for(cases):
    random = np.random.default_rng(0)
    return [
        random.choice(x[1], (3, *x[0])) if isinstance(x[0], tuple) else random.normal(size=(3, *x)).astype("f4")
        for _, inputs, _ in cases
        for x in inputs
    ]


def side_by_side(K, cases):
    """One model of all the cases, and the case of each of its outputs."""
    inputs, outputs, owners = [], [], []
    for name, described, draw in cases:
        inputs += (xs := [_input(K, x) for x in described])
        ys = draw(K.layers, *xs)
        outputs += (ys := list(ys) if isinstance(ys, list | tuple) else [ys])
        owners += [name] * len(ys)
    return K.Model(inputs, outputs), owners


def tangled(K):
    """Models in models, with weights that are shared, frozen, and not learned."""
    L = K.layers
    x, ids = K.Input((4,), name="x"), K.Input((5,), dtype="int32", name="ids")
    shared, inner = L.Dense(4, "tanh", name="shared"), K.Input((4,))
    h = L.Dense(4, trainable=False, name="frozen")(L.BatchNormalization(momentum=0.5, name="norm")(inner))
    pair = K.Model(inner, [L.Dense(4, name="last")(h), h], name="pair")
    tower = K.Sequential([K.Input((4,)), L.BatchNormalization(momentum=0.5), L.Dense(4)], name="tower")
    words = L.Bidirectional(L.GRU(2), name="reader")(L.Embedding(7, 3, mask_zero=True, name="words")(ids))
    first, second = pair(shared(x)), pair(tower(shared(words)))
    h = L.Concatenate()([first[0], second[1], tower(second[0])])
    model = K.Model([x, ids], [L.Dense(3, "softmax", name="kind")(h), L.Dense(1, name="size")(h)])
    losses = {"kind": K.losses.SparseCategoricalCrossentropy(), "size": "mae"}
    metrics = {"kind": ["accuracy"], "size": ["mse", K.metrics.RootMeanSquaredError()]}
    model.compile(K.optimizers.SGD(0.05, 0.9), losses, loss_weights={"kind": 1.0, "size": 0.5}, metrics=metrics)
    return model


def small(K, **kwargs):
    L = K.layers
    return K.Sequential([K.Input((4,)), L.Dense(4, "tanh", name="hidden", **kwargs), L.Dense(4, name="head", **kwargs)])


def own_classes(K):
    class Block(K.layers.Layer):
        def __init__(self, width, **kwargs):
            super().__init__(**kwargs)
            self.width = width
            self.norm, self.dense = K.layers.BatchNormalization(), K.layers.Dense(width)
            self.stack = K.Sequential([K.layers.Dense(width), K.layers.Dense(width)])

        def build(self, shape):
            self.gain = self.add_weight(shape=(self.width,), name="gain")

        def call(self, x):
            return self.stack(self.dense(self.norm(x))) * self.gain

        def get_config(self):
            return super().get_config() | {"width": self.width}

    class Net(K.Model):
        def __init__(self, width, **kwargs):
            super().__init__(**kwargs)
            self.width = width
            self.first, self.rest = Block(width), [K.layers.Dense(width), K.layers.Dense(width)]
            self.output_layer = K.layers.Dense(width)

        def call(self, x):
            return self.output_layer(self.rest[1](self.rest[0](self.first(x))))

        def get_config(self):
            return {"width": self.width}

    return {"Block": Block, "Net": Net}


def doubled(x, gain=2):
    return x * gain


def with_own_parts(K):
    L = K.layers
    functions = [L.Lambda(doubled, arguments={"gain": 3}, name="triple"), L.Lambda(lambda x: x + 1, name="shift")]
    return K.Sequential([K.Input((4,)), own_classes(K)["Block"](4), *functions, L.Dense(2, doubled)])


_random = np.random.default_rng(1)
X, Y = _random.normal(size=(2, 8, 4)).astype("f4")
TANGLED = [X, _random.integers(7, size=(8, 5))], [_random.integers(3, size=8), Y[:, :1]]
