"""One record per layer that no hand-drawn architecture has. It feeds `diagnose`, the layer tests and the fuzzer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

#: The shape of a row in each architecture that is drawn from records.
SHAPES = {
    "merges": (6,), "global_pooling": (4, 4, 2), "decoder_1d": (6, 2), "decoder_2d": (3, 3, 2), "activations": (6,),
    "volumes": (3, 3, 3, 2), "augmentations": (4, 4, 3),
}  # fmt: skip

_ARCHITECTURE_OF = {"1D": "decoder_1d", "2D": "decoder_2d", "3D": "volumes"}


class Record(NamedTuple):
    layer: str
    #: In "merges", the layer gets a list of two tensors. In "augmentations", it gets values from 0 to 1.
    architecture: str
    arguments: tuple[Any, ...] = ()
    #: Other settings. The tests try each by itself, and the fuzzer mixes them.
    options: Mapping[str, Any] = {}
    #: Arguments that it always gets, by name.
    named: Mapping[str, Any] = {}


_IN_EACH_RANK = {"Cropping": 1, "AdaptiveMaxPooling": 2, "AdaptiveAveragePooling": 2, "SpatialDropout": 0.2}

RECORDS = [
    *(Record(name, "merges") for name in ("Subtract", "Multiply", "Average", "Maximum", "Minimum")),
    Record("Dot", "merges", (1,), {"normalize": True}),
    *(Record(f"Global{kind}Pooling2D", "global_pooling", (), {"keepdims": True}) for kind in ("Max", "Average")),
    *(Record(f"Global{kind}Pooling1D", "decoder_1d", (), {"keepdims": True}) for kind in ("Max", "Average")),
    *(Record(f"{kind}Pooling1D", "decoder_1d", (3,), {"strides": 1, "padding": "same"}) for kind in ("Max", "Average")),
    Record("Conv1DTranspose", "decoder_1d", (4, 3, 2), {"use_bias": False}),
    *(Record(f"{name}1D", "decoder_1d") for name in ("ZeroPadding", "UpSampling")),
    Record("Permute", "decoder_1d", ((2, 1),)),
    Record("Conv2DTranspose", "decoder_2d", (4, 3, 2, "same"), {"use_bias": False}),
    Record("GroupNormalization", "decoder_2d", (2,), {"center": False}),
    Record("DepthwiseConv2D", "decoder_2d", (2,), {"depth_multiplier": 2}),
    Record("AveragePooling2D", "decoder_2d", (2,), {"padding": "same"}),
    *(Record(f"{name}2D", "decoder_2d") for name in ("ZeroPadding", "UpSampling")),
    *(Record(name, "activations") for name in ("LeakyReLU", "ELU", "ReLU", "Softmax", "Identity")),
    *(Record(name, "activations") for name in ("PReLU", "UnitNormalization")),
    Record("Activation", "activations", ("gelu",)),
    Record("Reshape", "activations", ((2, 3),)),
    *(Record(name, "activations", (0.2,)) for name in ("GaussianNoise", "GaussianDropout", "AlphaDropout")),
    Record("ActivityRegularization", "activations", (0.01, 0.02)),
    Record("MelSpectrogram", "activations", (4, 2), named={"num_mel_bins": 2, "power_to_db": False}),
    Record("STFTSpectrogram", "decoder_1d", ("real", 4, 2), named={"window": None}),  # SciPy is slow to load.
    Record("EinsumDense", "decoder_1d", ("abc,cd->abd", (None, 3)), {"bias_axes": "d"}),
    Record("DepthwiseConv1D", "decoder_1d", (3,)),
    *(Record(f"SeparableConv{rank}", _ARCHITECTURE_OF[rank], (3, 2)) for rank in ("1D", "2D")),
    *(
        Record(f"{name}{rank}", architecture, (argument,))
        for name, argument in _IN_EACH_RANK.items()
        for rank, architecture in _ARCHITECTURE_OF.items()
    ),
    *(Record(name, "volumes", (2, 2)) for name in ("Conv3D", "Conv3DTranspose")),
    *(Record(f"{kind}Pooling3D", "volumes", (2,)) for kind in ("Max", "Average")),
    *(Record(f"Global{kind}Pooling3D", "volumes") for kind in ("Max", "Average")),
    *(Record(f"{name}3D", "volumes", ((1, 1, 2),)) for name in ("ZeroPadding", "UpSampling")),
    # Augmentations are slow to trace, so these stand for the others, which reach no further op.
    Record("RandomFlip", "augmentations"),
    Record("RandomRotation", "augmentations", (0.2,)),
    Record("Resizing", "augmentations", (3, 2)),
    *(Record(f"Random{name}", "augmentations", (0.5, (0, 1))) for name in ("Contrast", "Sharpness")),
    Record("Equalization", "augmentations", ((0, 1), 8)),
]
