"""Valid random arguments for each layer that takes one tensor, written as Python source."""

import inspect
import math
import random

import ggnet as gg
from ggnet.diagnostics.records import RECORDS, SHAPES, Record
from tests.layers.cases import ACTIVATIONS, RECURRENT


class Code(str):
    """Source that goes into a call as it is."""

    __repr__ = str.__str__


def call(function, /, *args, **kwargs):
    return Code(f"{function}({', '.join([*map(repr, args), *(f'{key}={x!r}' for key, x in kwargs.items())])})")


class Dice(random.Random):
    def pick(self, *choices):
        return self.choice(choices)

    def chance(self, probability=0.5):
        return self.random() < probability

    def some(self, **options):
        """Each option one time in three, so that the defaults are tried too."""
        return {key: value for key, value in options.items() if self.chance(1 / 3)}

    def size(self):
        """Small, but sometimes beyond a vector of 8 or 16 floats."""
        return self.pick(1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 6, 8, 9, 17)

    def divisor(self, number):
        return self.choice([n for n in range(1, number + 1) if number % n == 0])

    def activation(self):
        return self.choice([*ACTIVATIONS.split(), "relu", "tanh", None, Code("ops.sin")])

    def initializer(self):
        names = "he_normal", "he_uniform", "lecun_normal", "glorot_normal", "orthogonal", "normal", "truncated_normal"
        return self.pick(*names, call("gg.initializers.RandomUniform", -0.5, 0.5, seed=3))

    def regularizer(self):
        return self.pick("l1", "l2", call("gg.regularizers.L1L2", 0.01, 0.02))

    def lora(self):
        return {"lora_rank": self.randint(1, 2)} if self.chance(0.15) else {}

    def axis(self, shape):
        """One of known size, counted from either end."""
        return self.choice([axis for axis, size in enumerate(shape) if size]) - self.pick(0, len(shape))

    def axes(self, shape):
        known = [axis for axis, size in enumerate(shape) if size]
        return self.axis(shape) if self.chance() else tuple(self.sample(known, self.randint(1, len(known))))


def affine(d, kernel="kernel"):
    options = {f"{kernel}_initializer": d.initializer(), f"{kernel}_regularizer": d.regularizer()}
    return d.some(use_bias=d.chance(), bias_initializer="uniform", **options)


def _window(d, shape, *paddings):
    padding = d.pick("valid", "same", *paddings)
    sizes = tuple(d.randint(1, min(size or 2, 4) if padding == "valid" else 4) for size in shape[1:-1])
    return sizes, {"padding": padding} | d.some(strides=tuple(d.randint(1, 3) for _ in sizes))


def _sliding(d, shape, *paddings):
    sizes, options = _window(d, shape, *paddings)
    if options["padding"] != "valid" and "strides" not in options:
        options |= d.some(dilation_rate=d.randint(2, 3))
    return {"kernel_size": sizes, "activation": d.activation()} | options


def _convolution(d, shape):
    groups = d.pick(1, d.divisor(shape[-1]))
    options = _sliding(d, shape, *["causal"] * (len(shape) == 3)) | d.lora()
    return {"filters": d.size() if groups == 1 else groups * d.randint(1, 2), "groups": groups} | options | affine(d)


def _transposed(d, shape):
    options = {"filters": d.size()} | _sliding(d, shape) | affine(d)
    if "strides" in options and options["padding"] == "valid":
        options |= d.some(output_padding=tuple(map(d.randrange, options["strides"])))
    return options


def _depthwise(d, shape):
    return _sliding(d, shape) | d.some(depth_multiplier=2)


def _pooling(d, shape):
    sizes, options = _window(d, shape)
    return {"pool_size": sizes} | options


def recurrent(d, name):
    gated = {"recurrent_activation": d.pick("sigmoid", "tanh")}
    own = {"SimpleRNN": {}, "LSTM": gated | {"unit_forget_bias": False}, "GRU": gated | {"reset_after": False}}[name]
    options = d.some(dropout=0.3, recurrent_dropout=0.2, go_backwards=True, zero_output_for_mask=True, **own)
    options |= d.some(activation=d.pick("relu", "tanh", "softplus", None), recurrent_regularizer=d.regularizer())
    return {"units": d.size(), "return_sequences": d.chance()} | options | affine(d)


def _bidirectional(d, shape):
    name = d.choice(RECURRENT)
    options = recurrent(d, name)
    opposite = call(f"L.{d.choice(RECURRENT)}", options["units"], return_sequences=options["return_sequences"],
                    go_backwards=not options.get("go_backwards"))  # fmt: skip
    merge_mode = d.pick("sum", "mul", "ave")
    return {"layer": call(f"L.{name}", **options)} | d.some(merge_mode=merge_mode, backward_layer=opposite)


def _cells(d, shape):
    def cell(name):
        return call(f"L.{name}Cell", d.size(), **d.some(dropout=0.3, recurrent_dropout=0.2, activation="softplus"))

    stack = [cell(name) for name in d.sample(RECURRENT, 3)]
    return {"cell": d.pick(stack[0], stack, stack, stack)} | d.some(return_sequences=True, go_backwards=True)


def _conv_lstm(d, shape):
    sizes, options = _window(d, shape[1:])
    return {"filters": d.randint(1, 3), "kernel_size": sizes} | options | d.some(return_sequences=True, dropout=0.3)


def _delta_net(d, shape):
    heads = d.randint(1, 2)
    return {"num_heads": heads, "key_dim": d.size()} | d.some(value_dim=d.size(), num_value_heads=2 * heads)


def _time_distributed(d, shape):
    step = (None, *shape[2:])
    return {"layer": layer(d, *some_layers(d, 1, step), step)}


def _transformer(d, shape):
    heads = d.divisor(shape[-1])
    options = d.some(ff_dim=d.size(), norm="layer", causal=True, dropout=0.2, activation=d.activation())
    return {"num_heads": heads, "rope": shape[-1] // heads % 2 == 0 and d.chance()} | options


def _scaled(d, axis):
    return d.some(axis=axis, center=False, scale=False, epsilon=0.1, gamma_regularizer="l2", beta_initializer="normal")


def _groups(d, shape):
    axis = d.axis(shape)
    return _scaled(d, axis) | {"axis": axis, "groups": d.pick(-1, d.divisor(shape[axis]))}


def _normalization(d, shape):
    given = d.pick({"mean": 0.5, "variance": 2.0}, {"mean": [0.5] * shape[-1], "variance": [0.5] * shape[-1]})
    return d.pick(given, {"axis": d.pick(None, d.axes(shape))}) | d.some(invert=True)


def _reshape(d, shape):
    if None in shape[1:]:
        return {"target_shape": (-1, d.divisor(shape[-1]))}
    sizes, left = [], math.prod(shape[1:])
    for _ in range(d.randint(0, 3)):
        sizes.append(d.divisor(left))
        left //= sizes[-1]
    return {"target_shape": (*sizes, d.pick(left, -1))}


def _margins(d):
    return d.randint(0, 2), d.randint(0, 2)


def _nothing(d, shape):
    return {}


def _keepdims(d, shape):
    return d.some(keepdims=True)


ANY = 2, 3, 4, 5
#: The ranks that a layer takes, and a function from the dice and the input's shape to its arguments.
LAYERS = {
    "Dense": (ANY, lambda d, s: {"units": d.size(), "activation": d.activation()} | affine(d) | d.lora()),
    "Dropout": (ANY, lambda d, s: {"rate": 0.3} | d.some(noise_shape=tuple(d.pick(1, n) for n in s), seed=5)),
    "Masking": (ANY, _nothing),
    "Identity": (ANY, _nothing),
    "Activation": (ANY, lambda d, s: {"activation": d.activation()}),
    "ReLU": (ANY, lambda d, s: d.some(max_value=0.8, negative_slope=0.1, threshold=0.3)),
    "LeakyReLU": (ANY, lambda d, s: d.some(negative_slope=0.1)),
    "ELU": (ANY, lambda d, s: d.some(alpha=0.6)),
    "Softmax": (ANY, lambda d, s: d.some(axis=d.axes(s))),
    **{f"Conv{n}D": ((n + 2,), _convolution) for n in (1, 2, 3)},
    **{f"Conv{n}DTranspose": ((n + 2,), _transposed) for n in (1, 2, 3)},
    **{f"DepthwiseConv{n}D": ((n + 2,), lambda d, s: _depthwise(d, s) | affine(d, "depthwise")) for n in (1, 2)},
    **{f"SeparableConv{n}D": ((n + 2,), lambda d, s: _depthwise(d, s) | {"filters": d.size()}) for n in (1, 2)},
    **{f"ConvLSTM{n}D": ((n + 3,), _conv_lstm) for n in (1, 2, 3)},
    **{f"{kind}Pooling{n}D": ((n + 2,), _pooling) for kind in ("Max", "Average") for n in (1, 2, 3)},
    **{f"Global{kind}Pooling{n}D": ((n + 2,), _keepdims) for kind in ("Max", "Average") for n in (1, 2, 3)},
    "SequencePooling": ((3,), lambda d, s: {"mode": d.pick("mean", "max", "first", "last")}),
    **{name: ((3,), lambda d, s, name=name: recurrent(d, name)) for name in RECURRENT},
    "Bidirectional": ((3,), _bidirectional),
    "RNN": ((3,), _cells),
    "GatedDeltaNet": ((3,), _delta_net),
    "Lambda": (ANY, lambda d, s: {"function": Code("ops.cumsum"), "arguments": {"axis": d.axis(s)}}),
    "TimeDistributed": ((3, 4, 5), _time_distributed),
    "SpectralNormalization": (ANY, lambda d, s: {"layer": call("L.Dense", d.size())} | d.some(power_iterations=2)),
    "Pipeline": (ANY, lambda d, s: {"layers": [layer(d, name, s) for name in ("Dropout", "Dense")]}),
    "PositionalEmbedding": ((3,), lambda d, s: d.some(max_length=s[1] + 2) if s[1] else {"max_length": 40}),
    "TransformerBlock": ((3,), _transformer),
    "BatchNormalization": (ANY, lambda d, s: _scaled(d, d.axis(s)) | d.some(momentum=0.5)),
    "LayerNormalization": (ANY, lambda d, s: _scaled(d, d.axes(s))),
    "RMSNormalization": (ANY, lambda d, s: d.some(axis=d.axes(s), epsilon=0.01)),
    "GroupNormalization": (ANY, _groups),
    "Normalization": (ANY, _normalization),
    "Rescaling": (ANY, lambda d, s: {"scale": d.pick(-0.5, [1.5] * s[-1])} | d.some(offset=0.25)),
    "Discretization": ((2,), lambda d, s: {"bin_boundaries": [-0.4, 0.3], "output_mode": d.pick("one_hot", "count")}),
    "CategoryEncoding": ((2,), lambda d, s: {"num_tokens": 3} | d.some(output_mode=d.pick("one_hot", "count"))),
    "Flatten": (ANY, _nothing),
    "Reshape": (ANY, _reshape),
    "Permute": (ANY, lambda d, s: {"dims": tuple(d.sample(range(1, len(s)), len(s) - 1))}),
    "RepeatVector": ((2,), lambda d, s: {"n": d.randint(1, 4)}),
    "ZeroPadding1D": ((3,), lambda d, s: d.some(padding=_margins(d))),
    "ZeroPadding2D": ((4,), lambda d, s: d.some(padding=(_margins(d), _margins(d)))),
    "UpSampling1D": ((3,), lambda d, s: d.some(size=d.randint(1, 3))),
    "UpSampling2D": ((4,), lambda d, s: d.some(size=(d.randint(1, 3), d.randint(1, 2)), interpolation="bilinear")),
}


def _recorded(record):
    names = inspect.signature(getattr(gg.layers, record.layer)).parameters
    given = dict(zip(names, record.arguments, strict=False)) | record.named
    return (len(SHAPES[record.architecture]) + 1,), lambda d, shape: given | d.some(**record.options)


MERGES = "Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate", "Dot"
MERGES += tuple(record.layer for record in RECORDS if record.architecture == "merges" and record.layer not in MERGES)
_UNIT = (0, 1)
#: The arguments of the layers on images that `diagnose` leaves out.
_ON_IMAGES = {
    **dict.fromkeys(("RandomPerspective", "RandomGrayscale", "CutMix", "MixUp"), ()),
    **dict.fromkeys(("RandomShear", "RandomTranslation", "RandomZoom"), (0.2, 0.3)),
    **{f"Random{name}": (0.5, _UNIT) for name in ("Brightness", "ColorDegeneration", "Hue", "Invert", "Saturation")},
    "CenterCrop": (3, 2),
    "RandomElasticTransform": (1.0, 0.5, "bilinear", "reflect", 0.0, _UNIT),
    "RandomErasing": (1.0, (0.1, 0.4), None, _UNIT),
    "RandomGaussianBlur": (1.0, 3, 1.0, _UNIT),
    "RandomPosterization": (3, _UNIT),
    "RandomColorJitter": (_UNIT, 0.2, 0.2),
    "Solarization": (0.2, 0.5, _UNIT),
    "AutoContrast": (_UNIT,),
    "ContrastLimitedAdaptiveHistogramEqualization": (_UNIT, 4.0, (2, 2)),
}
MORE_AUGMENTATIONS = [Record(name, "augmentations", arguments) for name, arguments in _ON_IMAGES.items()]
MORE_AUGMENTATIONS += [Record("RandomCrop", "augmentations", (3, 2), named={"resizes_at_inference": True})]
#: These trace many other augmentations, and so cost as much as ten models.
_POLICIES = [Record("RandAugment", "augmentations", (_UNIT, 1)), Record("AugMix", "augmentations", (_UNIT, 1, 1))]
# The functions above go deeper than a record does.
_RECORDS = [record for record in RECORDS + MORE_AUGMENTATIONS + _POLICIES if record.layer not in (*LAYERS, *MERGES)]
LAYERS |= {record.layer: _recorded(record) for record in _RECORDS}
#: A record's arguments suit one shape of row.
ROW_SHAPES = {record.layer: SHAPES[record.architecture] for record in _RECORDS}


def takes(name, shape):
    return shape[1:] == ROW_SHAPES[name] if name in ROW_SHAPES else len(shape) in LAYERS[name][0]


_RARE = {record.layer: 0.2 for record in _RECORDS if record.architecture == "augmentations"}
_RARE |= {record.layer: 0 for record in _POLICIES}


def some_layers(d, count, shape=None):
    """Names of layers, for `shape` if it is given. Augmentations are rare, since their noise blinds the oracle."""
    names = [name for name in LAYERS if shape is None or takes(name, shape)]
    return d.choices(names, [_RARE.get(name, 1) for name in names], k=count)


def layer(d, name, shape):
    options = LAYERS[name][1](d, shape)
    if d.chance(0.1):
        options |= d.pick({"trainable": False}, {"activity_regularizer": call("gg.regularizers.L2", 0.001)})
    return call(f"L.{name}", **options)
