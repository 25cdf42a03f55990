"""What a model does at one length, in terms that are the same at any if it can stream.

No axis rule shows that Python has used the length as a number, as in `pad(x, -length % 4)`. A trace at another does.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

from ggnet.graph import composites, trace
from ggnet.graph import primitives as p
from ggnet.graph.tensor import CONSTANT, Tensor, ancestors
from ggnet.layers.layer import Layer
from ggnet.layers.stream_state import Carried, StreamState

#: Whether these appear depends on sizes alone.
_MOVES = "reshape", "broadcast", "transpose", "output"


def _print(y: Tensor) -> tuple[Any, ...]:
    numbers: list[Any] = [x for x in y.attrs.values() if isinstance(x, float | p.Window)]
    if y.op is CONSTANT:
        numbers.append(y.attrs["value"].tobytes())
    elif "starts" in y.attrs:
        numbers += [y.attrs["starts"], [a - b for a, b in zip(y.shape, y.inputs[0].shape, strict=True)]]
    return y.scope, y.kind, numbers, composites.settings(y)


def fingerprint(run: Callable[[], Sequence[Tensor]], carriers: Container[str], bounds: set[int]) -> list[Any]:
    """`carriers` are the scopes of the layers that answer for themselves. `bounds` gains the ends of slices."""
    inside: list[range] = []

    def call(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if trace.scope() not in carriers:
            return layer.call(*args, **kwargs)
        first = p.full((), 0).serial
        with trace.comparing(set()):
            outputs = layer.call(*args, **kwargs | {"stream": StreamState(Carried(), args[0].shape[1])})
        inside.append(range(first, p.full((), 0).serial))
        return outputs

    with trace.Trace(is_dry=True, is_sealed=True, call_layer=call).active(), trace.comparing(bounds):
        nodes = ancestors(run())
    return [_print(y) for y in nodes if y.op.name not in _MOVES and not any(y.serial in one for one in inside)]
