"""The composites that the CPU kernels compute in one go.

Each form stands in for the composite of its name, and must give the same values. A gradient that needs what the
forward kernel left behind asks for that kernel again, and lowering runs it once.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ggnet.backend.cpu.kernels import CONSTANTS
from ggnet.backend.expansions import present
from ggnet.backend.process import thread_count
from ggnet.graph import functions as f
from ggnet.graph import noise
from ggnet.graph import primitives as p
from ggnet.graph.dtypes import INT
from ggnet.graph.nn import Padding
from ggnet.graph.noise import Mask, Position
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import Array, Op, Shape, Tensor, constant, copy, several

FORMS: dict[str, Callable[..., Any]] = {}
_WIDEST_PANEL = 32
_CELLS = {kind: CONSTANTS[f"CELL_{kind.upper()}"] for kind in ("simple", "lstm", "gru")}
F = TypeVar("F", bound=Callable[..., Any])


def _form(function: F) -> F:
    FORMS[function.__name__] = function
    return function


class Call(NamedTuple):
    """One run of a kernel. The names are fields of its struct in kernels.h."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    parameters: tuple[tuple[str, Any], ...]
    #: (output, input): the pairs that the kernel allows to be the same memory.
    overwrites: tuple[tuple[str, str], ...]
    #: The cost per input float, relative to an addition.
    effort: int


KERNEL = Op("kernel")


def _kernel(
    name: str,
    inputs: Mapping[str, Tensor | None],
    outputs: Mapping[str, Shape],
    overwrites: Mapping[str, str] = {},
    effort: int = 2,
    **parameters: Any,
) -> list[Tensor]:
    given = {field: x for field, x in inputs.items() if x is not None}
    call = Call(name, tuple(given), tuple(outputs), tuple(parameters.items()), tuple(overwrites.items()), effort)
    return several(KERNEL, list(given.values()), list(outputs.values()), call=call, function=name)


def _rows(x: Tensor) -> dict[str, Any]:
    return {"rows": x.size // x.shape[-1], "width": x.shape[-1]}


@_form
def activation_gradient(name: str, y: Tensor, g: Tensor) -> Tensor:
    return p.binary(f"{name}_gradient", y, g)


@_form
def softmax_gradient(y: Tensor, g: Tensor, scale: float = 1) -> Tensor:
    return _kernel("softmax_gradient", {"y": y, "g": g}, {"dx": y.shape}, {"dx": "g"}, scale=scale, **_rows(y))[0]


@_form
def attention_weights(scores: Tensor, scale: float, allowed: Tensor | None) -> Tensor:
    return Tensor(p.SOFTMAX, [scores] if allowed is None else [scores, allowed], scores.shape, scale=scale)


@_form
def attention_weights_gradient(g: Tensor, scores: Tensor, scale: float, allowed: Tensor | None) -> list[Tensor]:
    slope = softmax_gradient(attention_weights(scores, scale, allowed), g, scale)
    return [slope] if allowed is None else [slope, f.zeros(allowed.shape)]


@_form
def first_maximum(x: Tensor) -> Tensor:
    (index,) = _kernel("first_maximum", {"x": x}, {"index": (*x.shape[:-1], 1)}, **_rows(x))
    return copy(index, INT, bound=x.shape[-1])


@_form
def sum_of_squares(x: Tensor) -> Tensor:
    return Tensor(Op("reduce"), [x], (), function="sum_of_squares", axes=tuple(range(x.ndim)))


def _crossentropy(logits: Tensor, labels: Tensor) -> list[Tensor]:
    outputs = {"loss": labels.shape, "slope": logits.shape}
    return _kernel("crossentropy", {"logits": logits, "labels": labels}, outputs, effort=8, **_rows(logits))


@_form
def sparse_crossentropy(logits: Tensor, labels: Tensor) -> Tensor:
    return _crossentropy(logits, labels)[0]


@_form
def sparse_crossentropy_gradient(g: Tensor, logits: Tensor, labels: Tensor) -> list[Tensor]:
    return [_crossentropy(logits, labels)[1] * f.expand_dims(g, -1), f.zeros(labels.shape)]


def _or_full(weight: Tensor | None, x: Tensor, value: float) -> Tensor:
    return p.full(x.shape[-1:], value) if weight is None else weight


def _normalize(x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, centre: bool) -> list[Tensor]:
    inputs = {"x": x, "scale": _or_full(scale, x, 1), "offset": _or_full(offset, x, 0)}
    outputs = {"y": x.shape, "statistics": (_rows(x)["rows"], 2)}
    return _kernel("normalize", inputs, outputs, epsilon=epsilon, centre=centre, **_rows(x))


@_form
def normalize_rows(*arguments: Any) -> Tensor:
    return _normalize(*arguments)[0]


@_form
def normalize_rows_gradient(
    g: Tensor, x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, centre: bool
) -> list[Tensor]:
    statistics, parts = _normalize(x, scale, offset, epsilon, centre)[1], min(-(-_rows(x)["rows"] // 64), 64)
    inputs = {"x": x, "scale": _or_full(scale, x, 1), "statistics": statistics, "g": g}
    outputs = {"dx": x.shape, "sums": (parts, 2, x.shape[-1])}
    dx, sums = _kernel("normalize_gradient", inputs, outputs, parts=parts, centre=centre, **_rows(x))
    return present([dx, *f.unstack(f.sum(sums, 0))], [x, scale, offset])


def _column_sums(x: Tensor, g: Tensor | None) -> list[Tensor]:
    parts, inputs = -(-x.shape[0] // 256), {"x": x, "centre": f.mean(x, 0), "g": g}
    (sums,) = _kernel("column_sums", inputs, {"sums": (parts, 2, x.shape[1])}, parts=parts, **_rows(x))
    return f.unstack(f.sum(sums, 0))


def _column_affine(x: Tensor, overwrites: Mapping[str, str], **inputs: Tensor) -> Tensor:
    inputs = {"x": x, "centre": f.mean(x, 0), **inputs}
    return _kernel("column_affine", inputs, {"y": x.shape}, overwrites, **_rows(x))[0]


def _column_slopes(x: Tensor, scale: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    variance = _column_sums(x, None)[1] * (1 / x.shape[0])
    inverse = f.rsqrt(variance + epsilon)
    return variance, inverse, inverse if scale is None else inverse * scale


@_form
def normalize_columns(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, mask: Tensor | None
) -> list[Tensor] | None:
    if mask is not None:
        return None
    variance, _, slope = _column_slopes(x, scale, epsilon)
    return [_column_affine(x, {}, slope=slope, shift=_or_full(offset, x, 0)), f.mean(x, 0), variance]


@_form
def normalize_columns_gradient(
    gs: list[Tensor], x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, mask: Tensor | None
) -> list[Tensor] | None:
    if mask is not None or (g := gs[0]) is None:
        return None
    (_, inverse, slope), (d_offset, along) = _column_slopes(x, scale, epsilon), _column_sums(x, g)
    share = slope * (-1 / x.shape[0])
    dx = _column_affine(
        x, {"y": "g"}, slope=share * along * inverse * inverse, shift=share * d_offset, g=g, g_slope=slope
    )
    return present([dx, along * inverse, d_offset], [x, scale, offset])


def _pooling(x: Tensor, window: Window, padding: Padding) -> dict[str, Any]:
    batch, *image, channels = x.shape
    pooled = window.positions(tuple(size + sum(pair) for size, pair in zip(image, padding, strict=True)))
    return {
        "batch": batch, "channels": channels, "image": tuple(image), "pooled": pooled, "size": window.size,
        "strides": window.strides, "before": tuple(before for before, _ in padding),
    }  # fmt: skip


@_form
def max_pool(x: Tensor, window: Window, padding: Padding) -> Tensor:
    sizes = _pooling(x, window, padding)
    return _kernel("max_pool", {"x": x}, {"y": (x.shape[0], *sizes["pooled"], x.shape[3])}, **sizes)[0]


@_form
def max_pool_gradient(g: Tensor, x: Tensor, window: Window, padding: Padding) -> list[Tensor]:
    inputs = {"x": x, "y": max_pool(x, window, padding), "g": g}
    return _kernel("max_pool", inputs, {"dx": x.shape}, **_pooling(x, window, padding))


@_form
def adam(
    weight: Tensor, g: Tensor, m: Tensor, v: Tensor, rate: Tensor, beta_1: float, beta_2: float, epsilon: float
) -> list[Tensor]:
    inputs = {"weight": weight, "g": g, "m": m, "v": v, "rate": rate}
    pairs = {"new_weight": "weight", "new_m": "m", "new_v": "v"}
    outputs = dict.fromkeys(pairs, weight.shape)
    return _kernel("adam", inputs, outputs, pairs, 1, size=weight.size, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)


@_form
def feed(shape: Shape, mask: Mask | None) -> Tensor | None:
    # The kernel numbers the values in one run.
    if mask is None or (mask.layout and mask.layout.runs > 1) or (mask.edition == 1 and mask.rate is None):
        return None

    def fill(out: Array, position: Position) -> None:
        out.view(np.uint32)[:] = mask.key(position)

    key = {"key": noise.feed((3,), fill)}
    sizes: Any = {"size": math.prod(shape), "threshold": mask.threshold, "scale": mask.scale}
    if mask.edition == 1:
        return _kernel("first_dropout", key, {"values": shape}, **sizes)[0]
    inputs = key | {"places": constant(noise.place_table())}
    return _kernel("noise", inputs, {"values": shape}, draws=mask.draws, **sizes)[0]


def _recur(
    kind: str, inputs: Tensor, kernel: Tensor, bias: Tensor | None, states: list[Tensor], mask: Tensor | None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What the kernel leaves, and its sizes."""
    (steps, batch, width), units = inputs.shape, kernel.shape[0]
    # Room for one packed kernel per thread, in either direction.
    packed = -(-(width + _WIDEST_PANEL) * (units + _WIDEST_PANEL) // 64) * 64
    sizes = {"cell": _CELLS[kind], "steps": steps, "batch": batch, "units": units, "scratch_size": packed}
    given = {"inputs": inputs, "kernel": kernel, "bias": bias, "mask": mask}
    given |= zip(("first_hidden", "first_memory"), states, strict=False)
    history, scratch = (steps + 1, batch, units), (thread_count() * packed + batch * width,)
    outputs = {"gates": inputs.shape, "hidden": history, "memory": history, "scratch": scratch}
    left = _kernel("recur", given, outputs, {"gates": "inputs"}, 8 + units // 8, **sizes)
    return dict(zip(outputs, left[:3], strict=False)), sizes


@_form
def recurrence(kind: str, *arguments: Any) -> list[Tensor] | None:
    if kind not in _CELLS:
        return None
    _, hidden, memory = _recur(kind, *arguments)[0].values()
    return [hidden[1:], hidden[-1], memory[-1]][: 2 + (kind == "lstm")]


@_form
def recurrence_gradient(
    gs: list[Tensor], kind: str, inputs: Tensor, kernel: Tensor, bias: Tensor | None, states: list[Tensor], mask: Any
) -> list[Tensor] | None:
    if kind not in _CELLS:
        return None
    (saved, sizes), (units, width), state = (
        _recur(kind, inputs, kernel, bias, states, mask),
        kernel.shape,
        states[0].shape,
    )
    given = (
        saved | {"kernel": kernel, "mask": mask} | dict(zip(("g_sequence", "g_hidden", "g_memory"), gs, strict=False))
    )
    scratch = (thread_count() * sizes["scratch_size"],)
    outputs = {"d_inputs": inputs.shape, "d_hidden": state, "d_memory": state, "scratch": scratch}
    outputs |= {"d_projected": inputs.shape} if kind == "gru" else {}
    d_inputs, d_hidden, d_memory, _, *own = _kernel(
        "recur_gradient", given, outputs, {"d_inputs": "gates"}, 8 + units // 8, **sizes
    )
    d_projected = f.reshape(own[0] if own else d_inputs, (-1, width))
    d_kernel = p.matmul(p.swap_last(f.reshape(saved["hidden"][:-1], (-1, units))), d_projected)
    results = [d_inputs, d_kernel, f.sum(d_projected, 0), d_hidden, d_memory, f.zeros(inputs.shape[:2])]
    return present(results, [inputs, kernel, bias, *[*states, None][:2], mask])
