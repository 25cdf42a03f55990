"""TensorFlow's functions and operators, which Keras 2 lists among a model's layers."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import ggnet.ops
from ggnet.base import tree
from ggnet.formats.keras import arguments, budget
from ggnet.formats.keras.objects import Unsupported
from ggnet.layers.symbolic import Symbol

#: It finds its functions on first use, so their types are unknown.
ops: Any = ggnet.ops

_SAME = """
    abs add ceil cos elu equal erf exp expand_dims expm1 floor greater greater_equal less less_equal log log1p
    log_softmax logical_and logical_not logical_or maximum minimum multiply negative not_equal ones_like relu relu6
    reshape round rsqrt selu sigmoid sign silu sin softmax softplus softsign sqrt square squeeze stop_gradient subtract
    swish tanh tile transpose zeros_like divide divide_no_nan
""".split()
#: TensorFlow's name, and that of the function here which takes the same arguments in the same order.
_RENAMED = {name: name for name in _SAME} | {
    "bias_add": "add", "clip_by_value": "clip", "pow": "power", "reverse": "flip", "truediv": "divide",
    **{f"reduce_{name}": name for name in "all any logsumexp max mean min prod std sum".split()},
    "reduce_variance": "var",
}  # fmt: skip
#: TensorFlow's arguments, in an order that fits each of those functions.
_POSITIONS = "y bias axis shape perm multiples clip_value_min clip_value_max".split()
_NEUTRAL = {"conjugate": False, "batch_dims": 0, "mode": "CONSTANT", "data_format": "NHWC", "output_type": "int64"}
#: The ops of TensorFlow 2.0 to 2.3's graphs whose names are not those of their functions in camel case.
_NODES = {
    "AddV2": "add", "Sub": "subtract", "Mul": "multiply", "RealDiv": "divide", "Neg": "negative", "Pack": "stack",
    "ConcatV2": "concat", "GatherV2": "gather", "ReverseV2": "reverse", "MatMul": "matmul", "BatchMatMulV2": "matmul",
    "ArgMax": "argmax", **{name: f"reduce_{name.lower()}" for name in ("Max", "Mean", "Min", "Prod", "Sum")},
}  # fmt: skip
_TYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_INT32": "int32", "DT_INT64": "int64", "DT_BOOL": "bool"}


def _split(x: Symbol, num_or_size_splits: Any, axis: int = 0) -> Any:
    budget.check_calls(num_or_size_splits if isinstance(num_or_size_splits, int) else len(num_or_size_splits))
    if isinstance(num_or_size_splits, int):
        return ops.split(x, num_or_size_splits, axis)
    rest = (x.shape[axis] or 0) - sum(num_or_size_splits) - 1
    return ops.split(x, list(itertools.accumulate(rest if n == -1 else n for n in num_or_size_splits[:-1])), axis)


def _unstack(x: Symbol, num: Any = None, axis: int = 0) -> Any:
    budget.check_calls(x.shape[axis] or 1)
    return ops.unstack(x, axis=axis)


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    return ops.matmul(*(ops.swapaxes(x, -1, -2) if flip else x for x, flip in ((a, transpose_a), (b, transpose_b))))


def _strided_slice(x: Symbol, begin: Any, end: Any, strides: Any, **masks: int) -> Any:
    def part(axis: int) -> Any:
        on = {name.removesuffix("_mask") for name, bits in masks.items() if bits >> axis & 1}
        if on & {"ellipsis", "new_axis", "shrink_axis"}:
            return ... if "ellipsis" in on else None if "new_axis" in on else begin[axis]
        return slice(None if "begin" in on else begin[axis], None if "end" in on else end[axis], strides[axis])

    return x[tuple(map(part, range(len(begin))))]


def _l2_normalize(x: Symbol, axis: Any = None, epsilon: float = 1e-12) -> Any:
    return x * ops.rsqrt(ops.maximum(ops.sum(ops.square(x), axis, keepdims=True), epsilon))


_OTHERS: dict[str, Callable[..., Any]] = {
    "argmax": lambda x, axis=0: ops.argmax(x, axis),
    "cast": lambda x, dtype: ops.cast(x, dtype),
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "convert_to_tensor": lambda x, dtype=None: ops.cast(x, dtype) if dtype else x[...],
    "gather": lambda x, indices, axis=0: ops.take(x, np.array(indices) if type(indices) is list else indices, axis),
    "gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "getitem": lambda x, slice_spec: x[tuple(slice_spec) if isinstance(slice_spec, list) else slice_spec],
    "identity": lambda x: x[...],
    "l2_normalize": _l2_normalize,
    "leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "matmul": _matmul,
    "pad": lambda x, paddings, constant_values=0: ops.pad(x, paddings, constant_values=constant_values),
    "split": _split,
    "squared_difference": lambda x, y: ops.square(ops.subtract(x, y)),
    "stack": lambda values, axis=0: ops.stack(values, axis),
    "strided_slice": _strided_slice,
    "unstack": _unstack,
    "where": lambda condition, x, y: ops.where(condition, x, y),
}


def is_operation(entry: Mapping[str, Any]) -> bool:
    return entry["class_name"] in ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")


def _attributes(node: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a graph's node, by the names that its function has for them."""
    names = {"keep_dims": "keepdims", "squeeze_dims": "axis", "adj_x": "transpose_a", "adj_y": "transpose_b"}
    result: dict[str, Any] = {}
    for name, held in node.get("attr", {}).items():
        match held:
            case {"i": number} if name != "N":
                result[name] = int(number)
            case {"b": value} | {"f": value} if name != "Truncate":
                result[names.get(name, name)] = value
            case {"list": {"i": list(numbers)}}:
                result[names.get(name, name)] = list(map(int, numbers))
            case {"type": kind} if name == "DstT":
                result["dtype"] = _TYPES.get(kind, kind)
            case {"s": encoded} if encoded != "TkhXQw==":  # "NHWC"
                raise Unsupported(arguments.unsupported(name, encoded))
    return result


class Function:
    def __init__(self, entry: Mapping[str, Any]) -> None:
        config = entry["config"]
        self._name, self._node, self._constants = config["name"], config.get("node_def"), config.get("constants") or {}
        given = self._node["op"] if self._node else config["function"]
        self._function = _NODES.get(given) or re.sub("(?<!^)(?=[A-Z])", "_", given).lower().rpartition(".")[2]
        if self._function not in _RENAMED and self._function not in _OTHERS:
            raise Unsupported(f"TensorFlow's {given!r:.100} is not supported.")

    def _of_node(self, tensors: Any) -> list[Any]:
        args = list(tensors)
        for position in sorted(self._constants, key=int):
            args.insert(int(position), self._constants[position])
        return {"concat": [args[:-1], args[-1]], "stack": [args]}.get(self._function, args)

    def __call__(self, first: Any, **kwargs: Any) -> Any:
        args, kwargs = (self._of_node(first), _attributes(self._node)) if self._node else ([first], kwargs)
        kwargs = {
            name: value
            for name, value in kwargs.items()
            if name != "name" and value is not None and repr(value) != repr(_NEUTRAL.get(name))
        }
        if self._function in _RENAMED:
            args += [kwargs.pop(name) for name in _POSITIONS if name in kwargs]
            name = _RENAMED[self._function]
            if not self._function.startswith("reduce_") and name not in "flip reshape squeeze tile transpose".split():
                args = [np.array(x, np.float32) if isinstance(x, list) else x for x in args]
            outputs = getattr(ops, name)(*args, **kwargs)
        else:
            outputs = _OTHERS[self._function](*args, **kwargs)
        # Keras names a model's outputs, and so their losses, after the layers.
        if (layer := tree.leaves(outputs)[0].call.layer).name != self._name:
            layer.name = self._name
        return outputs
