"""The coarse ops that the CPU kernels compute in one go, each with its gradient.

Each function here stands in for the `composite` of the same name, and must give the same values.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ggnet.backend.cpu.kernels import CONSTANTS
from ggnet.backend.process import thread_count
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.nn import Padding
from ggnet.graph.noise import Mask, Noise, Position
from ggnet.graph.primitives import Window
from ggnet.graph.recurrence import Cell
from ggnet.graph.tensor import OUTPUT, Array, Op, Shape, Tensor, placeholder, several

OVERRIDES: dict[str, Callable[..., Any]] = {}
_WIDEST_PANEL = 32
F = TypeVar("F", bound=Callable[..., Any])


def _override(function: F) -> F:
    OVERRIDES[function.__name__] = function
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
PASS_THROUGH = Op("pass_through", lambda node, gs: [None] * len(gs) + node.attrs["rule"](*gs))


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


def _with_gradient(
    values: Sequence[Tensor], sources: Sequence[Tensor | None], rule: Callable[..., Any]
) -> list[Tensor]:
    """`values`, where `rule` turns their gradients into one gradient per source."""

    def present(*gs: Tensor | None) -> list[Tensor | None]:
        return [g for g, x in zip(rule(*gs), sources, strict=True) if x is not None]

    inputs = [*map(f.stop_gradient, values), *(x for x in sources if x is not None)]
    return several(PASS_THROUGH, inputs, [x.shape for x in values], rule=present)


def _rows(x: Tensor) -> dict[str, Any]:
    return {"rows": x.size // x.shape[-1], "width": x.shape[-1]}


def _product_gradient(y: Tensor, g: Tensor) -> list[Tensor]:
    x, kernel, *bias = y.inputs
    if activation := y.attrs["activation"]:
        g = p.activation_gradient(activation, y, g)
    return [p.matmul(g, p.swap_last(kernel)), p.matmul(p.swap_last(x), g), *[g] * len(bias)]


PRODUCT = Op("matmul", _product_gradient)


@_override
def product(x: Tensor, kernel: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    inputs = [x, kernel] if bias is None else [x, kernel, bias]
    return Tensor(PRODUCT, inputs, p.matmul(x, kernel).shape, activation=activation)


def _fold_product_gradient(y: Tensor, g: Tensor) -> list[Tensor]:
    a, b = y.inputs
    g = p.reshape(p.windows(g, y.attrs["window"]), (a.shape[0], b.shape[1]))
    return [p.matmul(g, p.swap_last(b)), p.matmul(p.swap_last(a), g)]


FOLD_PRODUCT = Op("fold_product", _fold_product_gradient)


@_override
def fold(patches: Tensor, shape: Shape, window: Window) -> Tensor | None:
    """A convolution's input gradient, or a transposed convolution, without storing the patches."""
    source = p.unreshaped(patches)
    if source.op is not p.MATMUL or source.shape != (math.prod(patches.shape[:3]), math.prod(patches.shape[3:])):
        return None
    return Tensor(FOLD_PRODUCT, source.inputs, shape, window=window, patches=patches.shape)


@_override
def activation_gradient(name: str, y: Tensor, g: Tensor) -> Tensor:
    source = p.unreshaped(g)
    unpool = source.inputs[0] if source.op is OUTPUT else source
    if unpool.op is KERNEL and unpool.attrs["call"].name == "max_pool" and len(unpool.inputs) == 3:
        x, pooled, pooled_g = unpool.inputs
        if p.unreshaped(x) is y:
            # Only the maxima get a gradient, so the activation's slope is taken on the small side of the pooling.
            inputs = [x, pooled, activation_gradient(name, pooled, pooled_g)]
            return p.reshape(
                several(KERNEL, inputs, [x.shape], call=unpool.attrs["call"], function="max_pool")[0], y.shape
            )
    return p.binary(f"{name}_gradient", y, g)


@_override
def softmax_gradient(y: Tensor, g: Tensor, scale: float = 1) -> Tensor:
    return _kernel("softmax_gradient", {"y": y, "g": g}, {"dx": y.shape}, {"dx": "g"}, scale=scale, **_rows(y))[0]


ATTENTION_WEIGHTS = Op("softmax", lambda y, g: [softmax_gradient(y, g, y.attrs["scale"]), None][: len(y.inputs)])


@_override
def attention_weights(scores: Tensor, scale: float, allowed: Tensor | None) -> Tensor:
    return Tensor(ATTENTION_WEIGHTS, [scores] if allowed is None else [scores, allowed], scores.shape, scale=scale)


@_override
def first_maximum(x: Tensor) -> Tensor:
    return _kernel("first_maximum", {"x": x}, {"index": (*x.shape[:-1], 1)}, **_rows(x))[0]


@_override
def sum_of_squares(x: Tensor) -> Tensor:
    return Tensor(Op("reduce"), [x], (), function="sum_of_squares", axes=tuple(range(x.ndim)))


@_override
def sparse_crossentropy(logits: Tensor, labels: Tensor) -> Tensor:
    outputs = {"loss": labels.shape, "slope": logits.shape}
    loss, slope = _kernel("crossentropy", {"logits": logits, "labels": labels}, outputs, effort=8, **_rows(logits))
    return _with_gradient([loss], [logits], lambda g: [slope * f.expand_dims(g, -1)])[0]


@_override
def normalize_rows(x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, centre: bool) -> Tensor:
    sizes: dict[str, Any] = _rows(x) | {"centre": centre}
    factor = f.ones(x.shape[-1:]) if scale is None else scale
    inputs = {"x": x, "scale": factor, "offset": f.zeros(x.shape[-1:]) if offset is None else offset}
    y, statistics = _kernel(
        "normalize", inputs, {"y": x.shape, "statistics": (sizes["rows"], 2)}, epsilon=epsilon, **sizes
    )

    def gradient(g: Tensor) -> list[Tensor]:
        parts = min(-(-sizes["rows"] // 64), 64)
        inputs = {"x": x, "scale": factor, "statistics": statistics, "g": g}
        dx, sums = _kernel(
            "normalize_gradient", inputs, {"dx": x.shape, "sums": (parts, 2, x.shape[-1])}, parts=parts, **sizes
        )
        return [dx, *f.unstack(f.sum(sums, 0))]

    return _with_gradient([y], [x, scale, offset], gradient)[0]


@_override
def normalize_columns(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, mask: Tensor | None
) -> list[Tensor] | None:
    if mask is not None:
        return None
    (rows, width), mean = x.shape, f.mean(x, 0)

    def sums(g: Tensor | None) -> list[Tensor]:
        parts = -(-rows // 256)
        inputs = {"x": x, "centre": mean, "g": g}
        return f.unstack(
            f.sum(_kernel("column_sums", inputs, {"sums": (parts, 2, width)}, parts=parts, **_rows(x))[0], 0)
        )

    def affine(overwrites: Mapping[str, str], **inputs: Tensor) -> Tensor:
        return _kernel("column_affine", {"x": x, "centre": mean, **inputs}, {"y": x.shape}, overwrites, **_rows(x))[0]

    variance = sums(None)[1] * (1 / rows)
    inverse = f.rsqrt(variance + epsilon)
    slope = inverse if scale is None else inverse * scale

    def gradient(g: Tensor) -> list[Tensor]:
        d_offset, along = sums(g)
        share = slope * (-1 / rows)
        dx = affine({"y": "g"}, slope=share * along * inverse * inverse, shift=share * d_offset, g=g, g_slope=slope)
        return [dx, along * inverse, d_offset]

    y = affine({}, slope=slope, shift=f.zeros((width,)) if offset is None else offset)
    return [*_with_gradient([y], [x, scale, offset], gradient), f.stop_gradient(mean), f.stop_gradient(variance)]


@_override
def max_pool(x: Tensor, window: Window, padding: Padding) -> Tensor:
    batch, *image, channels = x.shape
    pooled = window.positions(tuple(size + sum(pair) for size, pair in zip(image, padding, strict=True)))
    geometry: dict[str, Any] = {
        "batch": batch, "channels": channels, "image": tuple(image), "pooled": pooled, "size": window.size,
        "strides": window.strides, "before": tuple(before for before, _ in padding),
    }  # fmt: skip
    (y,) = _kernel("max_pool", {"x": x}, {"y": (batch, *pooled, channels)}, **geometry)
    return _with_gradient(
        [y], [x], lambda g: _kernel("max_pool", {"x": x, "y": y, "g": g}, {"dx": x.shape}, **geometry)
    )[0]


@_override
def adam(
    weight: Tensor, g: Tensor, m: Tensor, v: Tensor, rate: Tensor, beta_1: float, beta_2: float, epsilon: float
) -> list[Tensor]:
    inputs = {"weight": weight, "g": g, "m": m, "v": v, "rate": rate}
    pairs = {"new_weight": "weight", "new_m": "m", "new_v": "v"}
    outputs = dict.fromkeys(pairs, weight.shape)
    return _kernel("adam", inputs, outputs, pairs, 1, size=weight.size, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)


@_override
def make_mask(shape: Shape, mask: Mask) -> Tensor:
    def fill(out: Array, position: Position) -> None:
        out.view(np.uint32)[:] = mask.key(position)

    key = placeholder((3,))
    trace.current().noise.append(Noise(key, fill))
    size, scale = math.prod(shape), 1 / (1 - mask.rate)
    return _kernel("dropout", {"key": key}, {"mask": shape}, size=size, threshold=mask.threshold, scale=scale)[0]


@_override
def recur(cell: Cell, inputs: Tensor, states: Sequence[Tensor], mask: Tensor | None) -> list[Tensor] | None:
    code = CONSTANTS.get(f"CELL_{cell.kind.upper()}")
    if code is None or cell.dropout or cell.activation is not f.tanh or cell.gate is not f.sigmoid:
        return None
    steps, batch, width = inputs.shape
    units, threads = cell.kernel.shape[0], thread_count()
    # Room for one packed kernel per thread, in either direction.
    packed = -(-(width + _WIDEST_PANEL) * (units + _WIDEST_PANEL) // 64) * 64
    sizes: dict[str, Any] = {"cell": code, "steps": steps, "batch": batch, "units": units, "scratch_size": packed}
    history, state = (steps + 1, batch, units), (batch, units)
    gates, hidden, memory, _ = _kernel(
        "recur",
        {"inputs": inputs, "kernel": cell.kernel, "bias": cell.bias, "mask": mask}
        | dict(zip(("first_hidden", "first_memory"), states, strict=False)),
        {"gates": inputs.shape, "hidden": history, "memory": history, "scratch": (threads * packed + batch * width,)},
        {"gates": "inputs"},
        8 + units // 8,
        **sizes,
    )

    def gradient(g_sequence: Tensor | None, g_hidden: Tensor | None, g_memory: Tensor | None = None) -> list[Tensor]:
        saved = {"gates": gates, "hidden": hidden, "memory": memory, "kernel": cell.kernel, "mask": mask}
        outputs = {"d_inputs": inputs.shape, "d_hidden": state, "d_memory": state, "scratch": (threads * packed,)}
        if cell.kind == "gru":
            outputs["d_projected"] = inputs.shape
        gs = {"g_sequence": g_sequence, "g_hidden": g_hidden, "g_memory": g_memory}
        d_inputs, d_hidden, d_memory, _, *own = _kernel(
            "recur_gradient", saved | gs, outputs, {"d_inputs": "gates"}, 8 + units // 8, **sizes
        )
        d_projected = f.reshape(own[0] if own else d_inputs, (-1, width))
        d_kernel = p.matmul(p.swap_last(f.reshape(hidden[:-1], (-1, units))), d_projected)
        return [d_inputs, d_kernel, d_projected, d_hidden, d_memory][: 3 + len(states)]

    values = [hidden[1:], hidden[-1], memory[-1]][: 1 + len(states)]
    return _with_gradient(values, [inputs, cell.kernel, cell.bias, *states], gradient)
