"""The forms of small composites: on rows, on elements, and noise."""

import math
from typing import Any

import numpy as np

from ggnet.backend.cpu.kernel_calls import form, kernel, threads_for
from ggnet.backend.cpu.norms import rows_of
from ggnet.graph import functions as f
from ggnet.graph import noise
from ggnet.graph import primitives as p
from ggnet.graph.autodiff import unbroadcast
from ggnet.graph.dtypes import INT
from ggnet.graph.noise import Mask, Position
from ggnet.graph.tensor import Array, Op, Shape, Tensor, constant, copy


@form
def gelu_slope(x: Tensor) -> Tensor:
    return p.unary("gelu_slope", x)


@form
def larger(a: Tensor, b: Tensor) -> Tensor:
    return p.binary("maximum", a, b)


@form
def smaller(a: Tensor, b: Tensor) -> Tensor:
    return p.binary("minimum", a, b)


def _shared_out(g: Tensor, a: Tensor, b: Tensor, order: int) -> list[Tensor]:
    shares = (p.binary("share_of_maximum", *pair[::order]) for pair in ((a, b), (b, a)))
    return [unbroadcast(g * share, x.shape) for share, x in zip(shares, (a, b), strict=True)]


@form
def larger_gradient(g: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    return _shared_out(g, a, b, 1)


@form
def smaller_gradient(g: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    return _shared_out(g, a, b, -1)


@form
def activation_gradient(name: str, y: Tensor, g: Tensor) -> Tensor:
    return p.binary(f"{name}_gradient", y, g)


@form
def softmax_gradient(y: Tensor, g: Tensor, scale: float = 1) -> Tensor:
    return kernel("softmax_gradient", {"y": y, "g": g}, {"dx": y.shape}, {"dx": "g"}, scale=scale, **rows_of(y))[0]


@form
def attention_weights(scores: Tensor, scale: float, allowed: Tensor | None) -> Tensor:
    return Tensor(p.SOFTMAX, [scores] if allowed is None else [scores, allowed], scores.shape, scale=scale)


@form
def attention_weights_gradient(g: Tensor, scores: Tensor, scale: float, allowed: Tensor | None) -> list[Tensor]:
    slope = softmax_gradient(attention_weights(scores, scale, allowed), g, scale)
    return [slope] if allowed is None else [slope, f.zeros(allowed.shape)]


@form
def first_maximum(x: Tensor) -> Tensor:
    (index,) = kernel("first_maximum", {"x": x}, {"index": (*x.shape[:-1], 1)}, **rows_of(x))
    return copy(index, INT, bound=x.shape[-1])


@form
def sum_of_squares(x: Tensor) -> Tensor:
    return Tensor(Op("reduce"), [x], (), function="sum_of_squares", axes=tuple(range(x.ndim)))


def _crossentropy(logits: Tensor, labels: Tensor) -> list[Tensor]:
    outputs = {"loss": labels.shape, "slope": logits.shape}
    return kernel(
        "crossentropy", {"logits": logits, "labels": labels}, outputs, {"slope": "logits"}, effort=8, **rows_of(logits)
    )


@form
def sparse_crossentropy(logits: Tensor, labels: Tensor) -> Tensor:
    return _crossentropy(logits, labels)[0]


@form
def sparse_crossentropy_gradient(g: Tensor, logits: Tensor, labels: Tensor) -> list[Tensor]:
    return [_crossentropy(logits, labels)[1] * f.expand_dims(g, -1), f.zeros(labels.shape)]


@form
def adam(
    weight: Tensor, g: Tensor, m: Tensor, v: Tensor, rate: Tensor, beta_1: float, beta_2: float, epsilon: float
) -> list[Tensor]:
    inputs = {"weight": weight, "g": g, "m": m, "v": v, "rate": rate}
    pairs = {"new_weight": "weight", "new_m": "m", "new_v": "v"}
    outputs = dict.fromkeys(pairs, weight.shape)
    return kernel(
        "adam", inputs, outputs, pairs, effort=1, size=weight.size, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon
    )


@form
def feed(shape: Shape, mask: Mask | None) -> Tensor | None:
    # The kernel numbers the values in one run.
    if mask is None or (mask.layout and mask.layout.runs > 1) or (mask.edition == 1 and mask.rate is None):
        return None

    def fill(out: Array, position: Position) -> None:
        out.view(np.uint32)[:] = mask.key(position)

    key = {"key": noise.feed((3,), fill)}
    sizes: Any = {"size": math.prod(shape), "threshold": mask.threshold, "scale": mask.scale}
    sizes["threads"] = threads_for(4 * sizes["size"])
    if mask.edition == 1:
        return kernel("first_dropout", key, {"values": shape}, **sizes)[0]
    inputs = key | {"places": constant(noise.place_table())}
    return kernel("noise", inputs, {"values": shape}, draws=mask.draws, **sizes)[0]
