"""One record per layer that no hand-drawn architecture has. It feeds `diagnose`, the layer tests and the fuzzer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

#: The shape of a row in each architecture that is drawn from records.
SHAPES = {
    "merges": (6,), "global_pooling": (4, 4, 2), "decoder_1d": (6, 2), "decoder_2d": (3, 3, 2), "activations": (6,),
}  # fmt: skip


class Record(NamedTuple):
    layer: str
    #: In "merges", the layer gets a list of two tensors.
    architecture: str
    arguments: tuple[Any, ...] = ()
    #: Other settings. The tests try each by itself, and the fuzzer mixes them.
    options: Mapping[str, Any] = {}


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
]
