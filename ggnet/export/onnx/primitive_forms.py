"""The primitives in ONNX's ops."""

import math
import operator
from typing import Any

import numpy as np

from ggnet.backend import expansions
from ggnet.export.onnx.builder import longs, text
from ggnet.export.onnx.translating import Translator, form, held
from ggnet.export.onnx.zipping import Free, Node, each, joined
from ggnet.export.subject import Refusal
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.dtypes import INT, STRING
from ggnet.graph.nonlinear import logits_behind
from ggnet.graph.tensor import CONSTANT

_END, _LARGEST = 2**62, float(np.finfo(np.float32).max)
_BINARY = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow"}


@form
def variable(t: Translator, y: Node) -> str:
    return t.op.stored(y.array().astype(held(y.dtype), copy=False), y.first.name)  # type: ignore[attr-defined]


@form
def feed(t: Translator, y: Node, _: Any, noise: Any) -> str:
    values = t.op("RandomUniformLike", t.op("Expand", 0.0, t.op.sizes(y.shape)))
    if noise.rate is None:
        return t.op("Clip", values, 2.0**-24, 1 - 2.0**-24)
    return t.op("Where", t.op("Less", values, noise.rate), 0.0, noise.scale)


@form
def lookup(t: Translator, y: Node, x: Node) -> str:
    table = y.attrs["table"]
    keys = {"keys_strings": list(map(text, table))} if x.dtype == STRING else {"keys_int64s": list(table)}
    values = {"values_int64s": list(table.values()), "default_int64": y.attrs["default"]}
    given = t.name(x) if x.dtype == STRING else t.typed(x, np.int64)
    return t.op.cast(t.op("LabelEncoder", given, domain="ai.onnx.ml", **keys, **values), np.int32)


@form
def output(t: Translator, y: Node, several: Node) -> Any:
    return t.name(several)[y.attrs["index"]]


@form
def reshape(t: Translator, y: Node, x: Node) -> Any:
    if y.dtype == INT and x.dtype != INT:
        # The largest int32 is no float.
        return t.op.cast(t.op("Min", t.typed(x, float), np.float64(2**31 - 1)), np.int32)
    (name,) = t.alike(y, x)
    if y.shape == x.shape:
        return name if isinstance(name, str) else t.op.stored(name)
    # Run times move a transpose past these two, and so join convolutions that have their channels first.
    if [size for size in x.shape if size != 1] == [size for size in y.shape if size != 1]:
        for kind, shape in (("Squeeze", x.shape), ("Unsqueeze", y.shape)):
            name = t.op(kind, name, longs(*(n for n, size in enumerate(shape) if size == 1))) if 1 in shape else name
        return name
    free = [axis for axis, size in enumerate(y.shape) if isinstance(size, Free)]
    for left_out in free[:0:-1]:
        try:
            return t.op("Reshape", name, t.op.sizes(p.resized(tuple(y.shape), left_out, -1)))
        except Refusal:
            continue
    return t.op("Reshape", name, t.op.sizes(p.resized(tuple(y.shape), free[0], -1) if free else y.shape))


@form
def transpose(t: Translator, y: Node, x: Node) -> str:
    return t.op("Transpose", t.name(x), perm=y.attrs["order"])


@form
def broadcast(t: Translator, y: Node, x: Node) -> str:
    old = [1] * (len(y.shape) - len(x.shape)) + x.shape
    return t.op("Expand", t.name(x), t.op.sizes([1 if a == b else a for a, b in zip(y.shape, old, strict=True)]))


def _place(wanted: Any, size: Any) -> Any:
    """As Python spells it, if it can: a number that the end cuts off, or one that counts back from there."""
    back = each(operator.sub, size, wanted)
    if not isinstance(wanted, Free) or each(min, size, max(wanted)) == wanted:
        return int(np.max(wanted))
    return -int(np.max(back)) if each(min, size, int(np.max(back))) == back else wanted


@form
def slice_(t: Translator, y: Node, x: Node) -> Any:
    cuts = []
    parts = zip(y.numbers(lambda y: y.attrs["starts"]), y.attrs["steps"], y.shape, x.shape, strict=True)
    for axis, (start, step, count, size) in enumerate(parts):
        end = each(lambda start, step, count: start + (count - 1) * step + 1, start, step, count)
        runs_out = each(lambda end, step, size: end + step > size, end, step, size) is True
        cuts += [(_place(start, size), _END if runs_out else _place(end, size), axis, step)] * (count != size)
    if len({x.attrs["steps"] for x in y.tensors}) > 1:
        raise Refusal("takes a slice whose step depends on a free size.")
    return t.op("Slice", t.name(x), *map(t.op.sizes, zip(*cuts, strict=True))) if cuts else t.name(x)


@form
def embed(t: Translator, y: Node, x: Node) -> Any:
    (name,), fill, shape = t.alike(y, x), np.array(y.attrs["fill"], held(y.dtype)), list(x.shape)
    for axis, step in enumerate(y.attrs["steps"]):
        if step > 1:
            spaced = t.op("Pad", t.op("Unsqueeze", name, longs(axis + 1)), longs(0, step - 1), fill, longs(axis + 1))
            shape[axis] = each(operator.mul, shape[axis], step)
            name = t.op("Reshape", spaced, t.op.sizes(shape))
    before = y.numbers(lambda y: y.attrs["starts"])
    pads = [*before, *map(lambda *sizes: each(lambda a, b, c: a - b - c, *sizes), y.shape, shape, before)]
    return t.op("Pad", name, t.op.sizes(pads), fill) if any(pads) else name


@form
def concat(t: Translator, y: Node, *parts: Node) -> str:
    return t.op("Concat", *t.alike(y, *parts), axis=y.attrs["axis"])


@form
def split(t: Translator, y: Node, x: Node) -> list[str]:
    if len({len(one.attrs["shapes"]) for one in y.tensors}) > 1:
        raise Refusal("takes a free axis apart step by step. Use gg.ops.scan, or give the input a fixed size.")
    sizes = y.numbers(lambda y: [shape[y.attrs["axis"]] for shape in y.attrs["shapes"]])
    return t.op.ops("Split", [t.name(x), t.op.sizes(sizes)], len(sizes), axis=y.attrs["axis"])


def windows_of(t: Translator, name: str, window: p.Window) -> str:
    for axis, size, stride, gap, extent in reversed(list(zip((1, 2), *window, window.extent, strict=True))):
        end = t.op("Squeeze", t.op("Sub", t.op("Shape", name, start=axis, end=axis + 1), longs(extent - 1)))
        starts = t.op("Unsqueeze", t.op("Range", np.int64(0), end, np.int64(stride)), longs(1))
        name = t.op("Gather", name, t.op("Add", starts, gap * longs(*range(size))), axis=axis)
    return t.op("Transpose", name, perm=(0, 1, 3, 2, 4, 5))


def _window(y: Node) -> p.Window:
    if isinstance(joined(x.attrs["window"] for x in y.tensors), Free):
        raise Refusal("has a window whose size is free. Give the input a fixed size.")
    return p.Window(*y.attrs["window"])


@form
def windows(t: Translator, y: Node, x: Node) -> str:
    return windows_of(t, t.typed(x), _window(y))


@form
def fold(t: Translator, y: Node, patches: Node) -> str:
    columns = t.op("Flatten", t.op("Transpose", t.typed(patches), perm=(1, 2, 0, 5, 3, 4)), axis=2)
    shape = t.op.sizes([y.shape[0], each(operator.mul, y.shape[3], math.prod((window := _window(y)).size)), -1])
    given = t.op("Reshape", t.op("Transpose", columns), shape), t.op.sizes(y.shape[1:3]), longs(*window.size)
    image = t.op("Col2Im", *given, strides=window.strides, dilations=window.dilation)
    return t.op("Transpose", image, perm=(0, 2, 3, 1))


@form
def unary(t: Translator, y: Node, x: Node) -> Any:
    op, kind = t.op, y.first.kind
    if kind in ("expm1", "trunc"):
        equal = expansions.expm1 if kind == "expm1" else lambda x: f.sign(x) * f.floor(f.abs(x))
        return t.written(y, lambda y: equal(p.as_float(y.inputs[0])))
    if kind == "log" and logits_behind(y.first.inputs[0], "sigmoid") is not None:
        # A run time's sigmoid need not keep the digits of a small result.
        return t.written(y, lambda y: -f.softplus(f.negative(logits_behind(y.inputs[0], "sigmoid"))))
    name = t.typed(x)
    if kind in ("step", "is_zero"):
        return op.cast(op("Greater" if kind == "step" else "Equal", name, 0), np.float32)
    if kind == "gelu":
        return op("Mul", op("Mul", name, op("Add", op("Erf", op("Div", name, math.sqrt(2))), 1)), 0.5)
    return op("Clip", name, -_LARGEST, _LARGEST) if kind == "finite" else op(kind.capitalize(), name)


@form
def affine(t: Translator, y: Node, x: Node) -> Any:
    name, (scale, offset) = t.typed(x), y.numbers(lambda y: (y.attrs["scale"], y.attrs["offset"]))
    name = name if scale == 1 else t.op("Mul", name, t.op.number(scale))
    return name if offset == 0 else t.op("Add", name, t.op.number(offset))


@form
def binary(t: Translator, y: Node, a: Node, b: Node) -> str:
    return t.op(_BINARY[y.first.kind], *t.alike(y, a, b))


@form
def difference(t: Translator, y: Node, a: Node, b: Node) -> str:
    return t.op.cast(t.op("Sub", t.typed(a, np.int64), t.typed(b, np.int64)), np.float32)


@form
def select(t: Translator, y: Node, condition: Node, a: Node, b: Node) -> str:
    return t.op("Where", t.typed(condition, bool), *t.alike(y, a, b))


@form
def reduce(t: Translator, y: Node, x: Node) -> str:
    return t.op(f"Reduce{y.first.kind.capitalize()}", *t.alike(y, x), longs(*y.attrs["axes"]))


@form
def softmax(t: Translator, y: Node, x: Node) -> str:
    return t.op("Softmax", t.typed(x), axis=-1)


@form
def matmul(t: Translator, y: Node, a: Node, b: Node) -> str:
    return t.op("MatMul", t.typed(a), t.typed(b))


def _indices(t: Translator, x: Node, count: Any) -> Any:
    """ONNX refuses an index past the end, and counts a negative one from there."""
    name = t.typed(x, np.int64)
    if p.unmoved(x.first).op is CONSTANT:
        return name
    if p.unmoved(x.first) in t.checked:
        return t.op("Where", t.op("Less", name, np.int64(0)), longs(_END), name)
    return t.op("Min", t.op("Max", name, np.int64(0)), t.op.size(each(operator.sub, count, 1)))


@form
def gather(t: Translator, y: Node, table: Node, indices: Node) -> str:
    return t.op("Gather", t.name(table), _indices(t, indices, table.shape[0]))


@form
def scatter_add(t: Translator, y: Node, rows: Node, indices: Node) -> str:
    places = t.op("Reshape", _indices(t, indices, y.shape[0]), longs(-1, 1))
    return t.op("ScatterND", t.op("Expand", 0.0, t.op.sizes(y.shape)), places, t.typed(rows), reduction="add")
