"""How a layer that runs on the host takes part in a trace.

Its result is one more input of the program. A dry trace with a `Plan` finds out which results are needed, and how
their arguments follow from the model's inputs. The real trace then finds each among its inputs by the same key.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ggnet.data.arrays import is_nest
from ggnet.data.prepared import Prepared
from ggnet.data.strings import as_strings, is_text
from ggnet.errors import StateError
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.axes import Follower, Mixed, Place
from ggnet.graph.dtypes import INT, STRING
from ggnet.graph.tensor import CONSTANT, PLACEHOLDER, Array, Op, Tensor, ancestors, constant, copy, exact, placeholder
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape, require_numbers
from ggnet.tracing.function import evaluate

if TYPE_CHECKING:
    from ggnet.layers.host import HostLayer

#: As a trace's `host`, it makes each call a node: a lookup in a `table` with a `default`, or one that nothing can run.
EXPORTED, LOOKUP, ON_HOST = object(), Op("lookup"), Op("host")


def _slice(y: Tensor, x: Array) -> Array:
    parts = zip(y.attrs["starts"], y.attrs["steps"], y.shape, strict=True)
    return x[tuple(slice(start, start + step * size, step) for start, step, size in parts)]


def _split(y: Tensor, x: Array) -> list[Array]:
    axis = y.attrs["axis"]
    return np.split(x, np.cumsum([shape[axis] for shape in y.attrs["shapes"]])[:-1], axis)


def _to_integer(y: Tensor, x: Array) -> Array:
    return x if x.dtype.kind in "iu" else np.asarray(evaluate(lambda: f.cast(x, INT)))


#: The ops that only move values. NumPy does them, and so keeps strings and 64 bits.
_MOVES: dict[str, Callable[..., Any]] = {
    "constant": lambda y: y.attrs.get("text", y.attrs.get("whole", y.attrs["value"])),
    "reshape": lambda y, x: x.reshape(y.shape),
    "transpose": lambda y, x: x.transpose(y.attrs["order"]),
    "broadcast": lambda y, x: np.broadcast_to(x, y.shape),
    "concat": lambda y, *parts: np.concatenate(parts, y.attrs["axis"]),
    "output": lambda y, parts: parts[y.attrs["index"]],
    "slice": _slice,
    "split": _split,
    "to_integer": _to_integer,
}


def _value_of(x: Tensor, known: dict[Tensor, Array]) -> Array:
    nodes, values = ancestors([x], known), dict[Tensor, Any](known)
    if all(y.op.name in _MOVES for y in nodes):
        for y in nodes:
            values[y] = _MOVES[y.op.name](y, *(values[one] for one in y.inputs))
        return np.asarray(values[x])

    def again() -> Tensor:
        for y in ancestors([x]):
            is_given = y in known
            values[y] = f.cast(known[y], y.dtype) if is_given else y.on([values[one] for one in y.inputs])
        return values[x]  # type: ignore[no-any-return]

    return np.asarray(evaluate(again))


class Given:
    """The inputs of a trace, among which are the results of the host."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        #: For each, what it is called in a key.
        self._sources: dict[Tensor, Hashable] = {x: _key_of(x, number) for number, x in enumerate(inputs)}
        self._results = {key: x for x, key in self._sources.items()}

    def result(self, layer: "HostLayer", arguments: Sequence[Tensor], shape: OpenShape) -> Tensor:
        key = id(layer), *(self._path(layer, x) for x in arguments)
        if key not in self._results:
            self._results[key] = self._missing(layer, arguments, key)
            self._sources[self._results[key]] = key
        return f.reshape(self._results[key], [size or -1 for size in shape])

    def _path(self, layer: "HostLayer", x: Tensor) -> Hashable:
        """How `x` follows from the inputs, in terms that are the same for any number of rows."""

        def step(y: Tensor) -> Hashable:
            if y.inputs:
                attrs = {name: x for name, x in y.attrs.items() if name != "shapes"}
                return y.op.name, y.shape[1:], repr(attrs)
            if y.op is CONSTANT:
                return repr(_value_of(y, {}).tolist())
            if y not in self._sources:
                raise _too_late(layer, "its input cannot depend on weights, noise or a loop")
            return self._sources[y]

        return x.shape[1:], *(step(y) for y in ancestors([x]) if y.op.name != "reshape")

    def _missing(self, layer: "HostLayer", arguments: Sequence[Tensor], key: Hashable) -> Tensor:
        raise _too_late(layer, "the model must call it in the same way in training and in prediction")


def _key_of(x: Tensor, number: int) -> Hashable:
    return number if x.attrs.get("key") in (None, STRING) else x.attrs["key"]


def as_constants(value: Any) -> Any:
    """For a call on data: the same nest, with a constant for each array of strings."""
    if isinstance(value, Mapping):
        return {key: as_constants(x if is_nest(x) or is_text(x) else np.asarray(x)) for key, x in value.items()}
    if is_nest(value):
        return type(value)(map(as_constants, value))
    if not is_text(value):
        return value
    strings = as_strings(value, "`inputs`")
    return Tensor(CONSTANT, (), strings.shape, STRING, value=np.zeros(strings.shape, np.float32), text=strings)


def offer(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Call it first in a trace of a model, with all the placeholders. It returns them as the model must get them."""
    if trace.current().host is None and any("key" in x.attrs for x in inputs):
        trace.current().host = Given(inputs)
    return [copy(x, STRING) if x.attrs.get("key") == STRING else x for x in inputs]


class _Request(NamedTuple):
    layer: "HostLayer"
    arguments: Sequence[Tensor]
    key: Hashable


class Plan(Given):
    """What the host must do for data of some shapes. It is made by a dry trace on `inputs`, which have `values`."""

    def __init__(self, inputs: Sequence[Tensor], values: Sequence[Array]) -> None:
        super().__init__(inputs)
        self._inputs, self._rows = inputs, inputs[0].shape[0]
        self._requests: dict[Tensor, _Request] = {}
        self._ragged: set[Tensor] = set()
        self._known: dict[Tensor, Any] = dict(zip(inputs, values, strict=True))

    def _missing(self, layer: "HostLayer", arguments: Sequence[Tensor], key: Hashable) -> Tensor:
        if not self._ragged.isdisjoint(ancestors(arguments)):
            raise _too_late(layer, "its input needs a fixed length. Give `output_sequence_length`")
        if not self._keeps_rows(layer, arguments):
            raise _too_late(layer, "each row of its input and its output must come from one row of the data")
        result = _run(request := _Request(layer, arguments, key), self._known, self._rows)
        x = placeholder(result.shape, result.row_shape.dtype)
        self._requests[x], self._known[x] = request, result
        if result.lengths is not None:
            self._ragged.add(x)
        return x

    def _keeps_rows(self, layer: "HostLayer", arguments: Sequence[Tensor]) -> bool:
        shape = layer._shape_for((-1, *arguments[0].shape[1:]))
        if shape[:1] != (-1,) or not arguments[0].ndim or (None in shape and arguments[0].shape[0] != self._rows):
            return False
        follower = Follower(self._rows)
        follower.places |= dict.fromkeys(self._sources, Place(0))
        try:
            return self._rows == 1 or all(follower.leads(x, 0) for x in arguments)
        except Mixed:
            return False

    def results(self, values: Sequence[Array]) -> dict[str, Prepared]:
        """By names for messages. The first call must be for the values that it was made with."""
        known, self._known = self._known, {}
        if not known:
            known = dict(zip(self._inputs, values, strict=True))
            for x, request in self._requests.items():
                known[x] = _run(request, known, self._rows)
        return {f"{one.layer.name} ({n})": known[x] for n, (x, one) in enumerate(self._requests.items())}


def _run(request: _Request, known: dict[Tensor, Any], rows: int) -> Prepared:
    needed = {x: known[x] for x in ancestors(request.arguments) if x in known}
    arrays = {x: value.dense() if isinstance(value, Prepared) else value for x, value in needed.items()}
    result = request.layer._for_graph([_value_of(x, arrays) for x in request.arguments]).in_rows(rows)
    result.key = request.key
    return result


def _too_late(layer: "HostLayer", need: str) -> StateError:
    return StateError(
        f"{title_of(layer)} runs on the host, before the network does, so {need}. "
        "Or call it on the data, outside the model."
    )


def result_of(layer: "HostLayer", arguments: Sequence[Tensor], dtype: str) -> Tensor:
    current, shape = trace.current(), layer._shape_for(arguments[0].shape)
    require_numbers(arguments, may_move=True)
    if all(x.inputs or x.op is CONSTANT for x in ancestors(arguments)):
        values = constant(layer._for_graph([_value_of(x, {}) for x in arguments]).dense())
        return exact(values) if dtype == INT else values
    if current.host is EXPORTED:
        if (result := layer._exported(arguments[0])) is not None:
            return result
        return Tensor(ON_HOST, arguments, (size or current.free_length for size in shape), dtype)
    if isinstance(current.host, Given):
        return current.host.result(layer, arguments, shape)
    if not current.is_dry:
        from_inputs = any(x.op is PLACEHOLDER for x in ancestors(arguments))
        raise _too_late(layer, "only a model can compile it" if from_inputs else "its input cannot depend on weights")
    return placeholder((size or current.free_length for size in shape), dtype)
