"""Softmax, cross-entropy and norms."""

from typing import Any

from ggnet.backend import ggml
from ggnet.backend.expansions import present
from ggnet.backend.gpu.routines import Gpu, divisor, form, routine
from ggnet.backend.instructions import Operand
from ggnet.backend.portable import LARGEST, LONGEST_LOOP, row_pieces
from ggnet.backend.views import View
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph import primitives as p
from ggnet.graph.tensor import Tensor

#: `rms_norm` gives each row a workgroup along one axis, with 512 threads and a long program.
_MOST_ROWS, _NARROWEST = 1 << 15, 256
#: At least 8 threads share a row, and a shader loops over it up to three times.
_WIDEST = 8 * LONGEST_LOOP


def _by_rows(gpu: Gpu, *arguments: Any) -> View:
    """The views, then ggml's name for the op, and its numbers."""
    views = [gpu.dense(x) for x in arguments if isinstance(x, View)]
    name, *numbers = arguments[len(views) :]
    *leading, width = views[0].shape
    out = gpu.new(*leading, 1 if name == "mean" else width)
    for first, rows in row_pieces(views[0].size // width, _MOST_ROWS if name == "rms_norm" else 1 << 18):
        result, *sources = (Operand.of(x, rows, x.shape[-1], shift=first * x.shape[-1]) for x in (out, *views))
        gpu.call(name, result, *sources, *numbers)
    return out


def _along_rows(name: str, inputs: list[Tensor], *numbers: float) -> Tensor:
    shape = inputs[0].shape
    y: Tensor = routine(_by_rows, inputs, (*shape[:-1], 1) if name == "mean" else shape, name, *numbers)
    return y.on(inputs, function=name)


@form
def softmax_gradient(y: Tensor, g: Tensor, scale: float = 1.0) -> Tensor | None:
    return _along_rows("soft_max_ext_back", [g, y], scale, 0.0) if y.shape[-1] <= _WIDEST else None


def _scaled_softmax(gpu: Gpu, scores: View, *others: Any) -> View:
    *masks, scale = others
    out, added = gpu.new(*scores.shape), None
    for mask in masks:
        # ggml repeats a mask only along the batch and the heads.
        shape = (*mask.shape[:-2], *scores.shape[-2:])
        added = Operand.of(gpu.dense(mask.broadcast(shape)), *shape)
    gpu.call("soft_max_ext", Operand.of(out, *out.shape), Operand.of(gpu.dense(scores), *out.shape), added, scale, 0.0)
    return out


@form
def attention_weights(scores: Tensor, scale: float, allowed: Tensor | None) -> Tensor | None:
    if not 2 <= scores.ndim <= 4 or scores.shape[-1] > _WIDEST:
        return None
    masks = [] if allowed is None else [p.affine(allowed, -nn.LOWEST, nn.LOWEST)]
    y: Tensor = routine(_scaled_softmax, [scores, *masks], scores.shape, scale)
    return y if allowed is None else y * allowed


@form
def attention_weights_gradient(g: Tensor, scores: Tensor, scale: float, allowed: Tensor | None) -> Any:
    if (y := attention_weights(scores, scale, allowed)) is None:
        return None
    return [softmax_gradient(y, g, scale), *([] if allowed is None else [f.zeros(allowed.shape)])]


def _picked(gpu: Gpu, x: View, places: Operand) -> View:
    """One value from each row of a dense matrix."""
    (rows, width), out = x.shape, gpu.new(x.shape[0], 1)
    gpu.call("get_rows", Operand.of(out, rows, 1, 1), Operand.of(x, rows, width, 1), places._replace(shape=(rows, 1)))
    return out


def _crossentropy(gpu: Gpu, logits: View, labels: View) -> list[View]:
    """The loss, and for its gradient: the exponentials, their sums, the labels as integers, and which are valid."""
    rows, classes = labels.size, logits.shape[-1]
    logits, labels = gpu.dense(logits).reshaped(rows, classes), gpu.reshape(labels, rows, 1)
    shifted = gpu._combine("subtract", logits, gpu.row_maxima(logits).reshaped(rows, 1))
    places = gpu._indices(labels, classes)
    # Vulkan's step is 1 at 0.
    is_valid = gpu._map("step", gpu._combine("multiply", labels, gpu._map("scale_bias", labels, -1.0, classes - 1)))
    picked, powers = _picked(gpu, shifted, places), gpu._map("exp", shifted)
    total = gpu.sum(powers, (1,))
    # A class may be ruled out with a logit of minus infinity.
    loss = gpu._combine("subtract", gpu._map("log", total), gpu._clamped(picked, -LARGEST, 0))
    return [gpu._combine("multiply", loss, is_valid), powers, total, View.of(places.block, (rows,)), is_valid]


def _crossentropy_slope(gpu: Gpu, g: View, powers: View, total: View, integers: View, is_valid: View) -> View:
    (rows, classes), weight = powers.shape, gpu._combine("multiply", is_valid, g)
    slope = gpu._combine("multiply", powers, gpu._combine("divide", weight, total))
    places, target = Operand.of(integers, rows, type=ggml.I32), Operand.of(slope, rows, classes, 1)
    gpu.put(target, gpu._combine("subtract", _picked(gpu, slope, places), weight), places)
    return slope


def _scored(logits: Tensor, labels: Tensor) -> list[Tensor]:
    rows = labels.size
    shapes = [(rows, 1), (rows, logits.shape[-1]), (rows, 1), (rows,), (rows, 1)]
    results: list[Tensor] = routine(_crossentropy, [logits, labels], shapes)
    return results


@form
def sparse_crossentropy(logits: Tensor, labels: Tensor) -> Tensor:
    return f.reshape(_scored(logits, labels)[0], labels.shape)


@form
def sparse_crossentropy_gradient(g: Tensor, logits: Tensor, labels: Tensor) -> list[Tensor]:
    _, powers, *others = _scored(logits, labels)
    slope = routine(_crossentropy_slope, [f.reshape(g, (-1, 1)), powers, *others], powers.shape)
    return [f.reshape(slope, logits.shape), f.zeros(labels.shape)]


def _centred(x: Tensor, centre: bool) -> Tensor:
    # `norm` takes the variance as a difference of squares, which would lose the digits of a large mean.
    return x - _along_rows("mean", [x]) if centre else x


@form
def normalize_rows(x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, centre: bool) -> Any:
    if not (0 if centre else _NARROWEST) <= x.shape[-1] <= _WIDEST:
        return None
    y = _along_rows("norm" if centre else "rms_norm", [_centred(x, centre)], epsilon)
    return nn.biased(y if scale is None else y * scale, offset)


@form
def normalize_rows_gradient(
    g: Tensor, x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, centre: bool
) -> list[Tensor] | None:
    if x.shape[-1] > _WIDEST:
        return None
    y = nn.normalize_rows(x, None, None, epsilon, centre)
    dx = _along_rows("rms_norm_back", [g if scale is None else g * scale, _centred(x, centre)], epsilon)
    rows = tuple(range(x.ndim - 1))
    return present([_centred(dx, centre), f.sum(g * y, rows), f.sum(g, rows)], [x, scale, offset])


@form
def normalize_columns_gradient(
    gs: list[Tensor], x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, mask: Tensor | None
) -> list[Tensor] | None:
    if mask is not None or (g := gs[0]) is None:
        return None
    _, mean, variance = nn.normalize_columns(x, None, None, epsilon, None)
    centred, inverse, share = x - mean, f.rsqrt(variance + epsilon), 1 / x.shape[0]
    d_offset, d_scale = f.sum(g, 0), f.sum(g * centred, 0) * inverse
    slope = inverse if scale is None else inverse * scale
    dx = (g - d_offset * share - centred * (d_scale * inverse * share)) * slope
    return present([dx, d_scale, d_offset], [x, scale, offset])


@form
def sum_of_squares(x: Tensor) -> Tensor | None:
    """As dot products, which read `x` once."""
    if not (width := x.size if x.size <= LONGEST_LOOP else divisor(x.size, 64, LONGEST_LOOP)):
        return None
    rows = f.reshape(x, (-1, 1, width))
    return f.sum(routine(_dots, [rows], (rows.shape[0], 1, 1)))


def _dots(gpu: Gpu, rows: View) -> View:
    return gpu._dot_rows(rows := gpu.dense(rows), rows)
