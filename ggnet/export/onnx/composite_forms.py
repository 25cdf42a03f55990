"""The composites that ONNX has an op for. Its images have their channels first."""

import math
from typing import Any

import numpy as np

from ggnet.export.onnx.builder import longs
from ggnet.export.onnx.primitive_forms import windows_of
from ggnet.export.onnx.translating import Translator, form, held
from ggnet.export.onnx.zipping import Free, Node
from ggnet.graph import functions as f
from ggnet.graph import nn, resampling
from ggnet.graph.nn import Padding
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import Tensor, constant

#: The first that has RMSNormalization.
RMS_OPSET = 23
_FIRST, _LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_RESIZING: dict[str, dict[str, Any]] = {
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    resampling.TORCH_CUBIC: {"mode": "cubic"},
}


def _pads(padding: Padding) -> list[int]:
    return [pair[side] for side in (0, 1) for pair in padding]


def _open_axes(x: Node, padding: Padding) -> list[int]:
    """Those whose padding is only known in a run."""
    return [n for n, pair in enumerate(padding) if isinstance(pair, nn.Same) and isinstance(x.shape[n + 1], Free)]


def _margins(t: Translator, x: Node, window: Window, padding: Padding) -> str:
    pairs: list[Any] = [(longs(before), longs(after)) for before, after in padding]
    for axis in _open_axes(x, padding):
        stride, extent = window.strides[axis], window.extent[axis]
        last = t.op("Mod", t.op("Sub", t.op.size(x.shape[axis + 1]), longs(1)), longs(stride))
        total = t.op("Max", t.op("Sub", longs(extent - 1), last), longs(0))
        pairs[axis] = (before := t.op("Div", total, longs(2))), t.op("Sub", total, before)
    return t.op("Concat", *_pads(pairs), axis=0)


def _slid(t: Translator, kind: str, x: Node, window: Window, padding: Padding, *inputs: Any, **others: Any) -> str:
    def slid(name: str, **where: Any) -> str:
        sizes = {"kernel_shape": window.size, "strides": window.strides}
        image = t.op(kind, t.op("Transpose", name, perm=_FIRST), *inputs, **sizes, **where, **others)
        return t.op("Transpose", image, perm=_LAST)

    if not _open_axes(x, padding):
        return slid(t.typed(x), pads=_pads(padding))
    # Run times differ on a window that is dilated, or shorter than its stride.
    is_plain = min(np.subtract(window.size, window.strides)) >= 0 and max(window.dilation) == 1
    if is_plain and list(padding) == nn.window_padding("same", x.first.shape[1:3], window):
        return slid(t.typed(x), auto_pad="SAME_UPPER")
    margins = _margins(t, x, window, padding), -math.inf if kind == "MaxPool" else 0, longs(1, 2)
    y = slid(t.op("Pad", t.typed(x), *margins))
    if kind != "AveragePool":
        return y
    return t.op("Div", y, slid(t.op("Pad", t.op("Expand", 1, t.op.sizes([1, *x.shape[1:3], 1])), *margins)))


@form
def dense(t: Translator, y: Node, x: Node, kernel: Node, bias: Node | None) -> str:
    matrix = (
        t.op.stored(kernel.array(), "kernel") if kernel.is_fixed and kernel.op.name == "reshape" else t.typed(kernel)
    )
    if len(x.shape) == 2:
        return t.op("Gemm", t.typed(x), matrix, *[t.typed(bias)] * bool(bias))
    product = t.op("MatMul", t.typed(x), matrix)
    return t.op("Add", product, t.typed(bias)) if bias else product


@form
def patches(t: Translator, y: Node, x: Node, window: Window, padding: Padding) -> str:
    return windows_of(t, t.op("Pad", t.typed(x), _margins(t, x, window, padding), 0, longs(1, 2)), window)


@form
def convolve(t: Translator, y: Node, x: Node, kernel: Node, bias: Node | None, window: Window, padding: Padding) -> str:
    inputs, groups = (t.arranged(kernel, (3, 2, 0, 1)), t.typed(bias)), x.first.shape[3] // kernel.first.shape[2]
    return _slid(t, "Conv", x, window, padding, *inputs, group=groups, dilations=window.dilation)


@form
def convolve_depthwise(t: Translator, y: Node, x: Node, kernel: Node, bias: Any, window: Window, padding: Any) -> str:
    filters = t.op("Reshape", t.arranged(kernel, (2, 3, 0, 1)), longs(-1, 1, *window.size))
    return _slid(t, "Conv", x, window, padding, filters, t.typed(bias), group=x.shape[3], dilations=window.dilation)


@form
def convolve_transposed(t: Translator, y: Node, x: Node, kernel: Node, bias: Any, window: Window, crop: Any) -> str:
    cuts, gaps = (np.maximum(sign * longs(*_pads(crop)), 0) for sign in (1, -1))
    given = t.op("Transpose", t.typed(x), perm=_FIRST), t.arranged(kernel, (3, 2, 0, 1))
    where = {
        "kernel_shape": window.size,
        "strides": window.strides,
        "dilations": window.dilation,
        "pads": cuts.tolist(),
    }
    image = t.op("Transpose", t.op("ConvTranspose", *given, None if gaps.any() else t.typed(bias), **where), perm=_LAST)
    if not gaps.any():
        return image
    image = t.op("Pad", image, gaps, 0, longs(1, 2))
    return t.op("Add", image, t.typed(bias)) if bias else image


@form
def max_pool(t: Translator, y: Node, x: Node, window: Window, padding: Padding) -> str:
    return _slid(t, "MaxPool", x, window, padding)


@form
def average_pool(t: Translator, y: Node, x: Node, window: Window, padding: Padding) -> str:
    return _slid(t, "AveragePool", x, window, padding)


@form
def adaptive_pool(t: Translator, y: Node, x: Node, count: int, averages: bool) -> Any:
    def by_membership(node: Tensor) -> Tensor:
        length = (x := node.inputs[0]).shape[2]
        cells, edges = f.arange(length, dtype="int32") * count, np.arange(count, dtype=np.int32)[:, None]
        starts = f.multiply(edges, constant(np.int32(length)))
        inside = f.logical_and(cells + count > starts, cells < starts + length)
        if averages:
            return f.matmul(inside / f.sum(inside, 1, True), x)
        return f.max(f.where(inside[..., None], x[:, :, None], -math.inf), 3)

    return t.written(y, by_membership) if isinstance(x.shape[2], Free) else None


def _resize(t: Translator, y: Node, x: Node, axis: int, method: str, antialias: bool) -> Any:
    count = y.shape[axis]
    if not (isinstance(x.shape[axis], Free) or isinstance(y.shape[axis], Free)):
        return None
    old, new = t.op.size(x.shape[axis]), t.op.size(count)
    if method == "nearest":
        doubled = t.op("Add", t.op("Mul", t.op.count_to(count), longs(2)), longs(1))
        places = t.op("Div", t.op("Mul", doubled, old), t.op("Mul", new, longs(2)))
        return t.op("Gather", t.name(x), places, axis=axis)
    if method not in _RESIZING or antialias:

        def by_matrix(y: Tensor) -> Tensor:
            size, count = (constant(float(one.shape[axis])) for one in (y.inputs[0], y))
            return resampling.resampled(y.inputs[0], axis, y.shape[axis], size / count, 0.0, method, antialias)

        return t.written(y, by_matrix)
    # As an image whose height is the axis, since run times have the cubic kernel only for those.
    rows = t.op("Flatten", t.typed(x), axis=axis)
    image = t.op("Reshape", rows, t.op("Concat", longs(0, 1), old, longs(-1), axis=0))
    sizes = t.op("Concat", t.op("Shape", image, end=2), new, t.op("Shape", image, start=3), axis=0)
    return t.op("Reshape", t.op("Resize", image, None, None, sizes, **_RESIZING[method]), t.op.sizes(y.shape))


@form
def resized(t: Translator, y: Node, x: Node, axis: int, count: int, method: str, antialias: bool) -> Any:
    return _resize(t, y, x, axis, method, antialias)


@form
def enlarged(t: Translator, y: Node, x: Node, axis: int, factor: int, method: str) -> Any:
    return _resize(t, y, x, axis, method, False)


def _weight(t: Translator, given: Node | None, size: int, default: float) -> Any:
    return np.full(size, default, np.float32) if given is None else t.typed(given)


@form
def normalize_rows(t: Translator, y: Node, x: Node, scale: Any, offset: Any, epsilon: float, centre: bool) -> Any:
    if isinstance(x.shape[-1], Free) or not (centre or (t.newest_opset >= RMS_OPSET and offset is None)):
        return None
    inputs = t.typed(x), _weight(t, scale, x.shape[-1], 1), *[t.typed(offset)] * bool(offset)
    return t.op("LayerNormalization" if centre else "RMSNormalization", *inputs, epsilon=float(epsilon))


@form
def standardize(t: Translator, y: Node, x: Node, variance: Node, scale: Any, offset: Any, epsilon: float) -> Any:
    rank, size = len(x.shape), x.shape[-1]
    if x.first.kind != "subtract" or not x.inputs[1].shape == variance.shape == [size] or rank < 2:
        return None
    weights = _weight(t, scale, size, 1), _weight(t, offset, size, 0), t.typed(x.inputs[1]), t.typed(variance)
    first = t.op("Transpose", t.typed(x.inputs[0]), perm=(0, rank - 1, *range(1, rank - 1)))
    return t.op(
        "Transpose", t.op("BatchNormalization", first, *weights, epsilon=float(epsilon)), perm=(0, *range(2, rank), 1)
    )


@form
def normalize_groups(t: Translator, y: Node, x: Node, scale: Any, offset: Any, epsilon: float, groups: int) -> str:
    grouped = t.op("Reshape", t.op("Transpose", t.typed(x), perm=(0, 2, 1)), longs(0, groups, -1))
    weights = (_weight(t, None, groups, default) for default in (1, 0))
    name = t.op("InstanceNormalization", grouped, *weights, epsilon=float(epsilon))
    name = t.op("Transpose", t.op("Reshape", name, longs(0, x.shape[2], -1)), perm=(0, 2, 1))
    name = t.op("Mul", name, t.typed(scale)) if scale else name
    return t.op("Add", name, t.typed(offset)) if offset else name


@form
def larger(t: Translator, y: Node, a: Node, b: Node) -> str:
    return t.op("Max", t.typed(a), t.typed(b))


@form
def smaller(t: Translator, y: Node, a: Node, b: Node) -> str:
    return t.op("Min", t.typed(a), t.typed(b))


@form
def first_maximum(t: Translator, y: Node, x: Node) -> str:
    return t.op.cast(t.op("ArgMax", t.typed(x), axis=-1), np.int32)


@form
def cumsum(t: Translator, y: Node, x: Node, axis: int) -> str:
    return t.op("CumSum", t.typed(x, held(y.dtype)), np.int64(axis))
