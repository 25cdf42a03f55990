"""Pieces of a graph that were traced once from a user's function, and run again with no Python of theirs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ggnet.base import tree
from ggnet.graph import trace
from ggnet.graph.noise import repeated
from ggnet.graph.tensor import Before, Tensor, ancestors, as_tensor


def tensors_in(value: Any) -> list[Tensor]:
    """The leaves of nested tensors, arrays and numbers, without those that are None."""
    return [as_tensor(x) for x in tree.leaves(value) if x is not None]


def nested_as(value: Any, tensors: Iterable[Any]) -> Any:
    """The inverse of `tensors_in`."""
    remaining = iter(tensors)
    return tree.transform(lambda x: x if x is None else next(remaining), value)


class Body:
    """What `outputs` compute from `parameters`, among the tensors since `before`. The rest is `captured` as it is."""

    def __init__(self, parameters: Sequence[Tensor], outputs: Sequence[Tensor], before: Before) -> None:
        self.parameters, self.outputs, self.nodes = parameters, outputs, []
        inside = set(parameters)
        for node in ancestors(outputs, before):
            if node not in inside and not inside.isdisjoint(node.inputs):
                inside.add(node)
                self.nodes.append(node)
        used = [*(x for node in self.nodes for x in node.inputs), *outputs]
        self.captured = list(dict.fromkeys(x for x in used if x not in inside))

    def __call__(self, arguments: Sequence[Tensor], captured: Sequence[Tensor]) -> list[Tensor]:
        new = dict(zip([*self.parameters, *self.captured], [*arguments, *captured], strict=True))
        for node in self.nodes:
            new[node] = node.on([new[x] for x in node.inputs])
        return [new[y] for y in self.outputs]


class Traced:
    """One call of a user's function, and what it did on the side, which has not yet reached the trace around it."""

    def __init__(self, function: Callable[[], Any], repeats: int = 1, **changes: Any) -> None:
        self._outer, self.before = trace.current(), Before()
        self._first_noise = len(self._outer.noise)
        with self._outer.nested(repeats, **changes).active() as inner:
            self.result = function()
            self.outputs = tensors_in(self.result)
        self._inner = inner
        self.assigned = {x: value for x, value in inner.updates.items() if value is not self._outer.updates.get(x)}
        #: The tensors of its penalties, range checks and importance rows.
        self.notes = [
            *(one.value for one in inner.penalties),
            *(one.values for one in inner.checks),
            *(x for one in inner.matrix_inputs or () for x in one[1:]),
        ]

    def noise(self, count: int) -> dict[Tensor, Tensor]:
        """For each draw that it made, `count` of them on a new first axis."""
        drawn = self._outer.noise[self._first_noise :]
        self._outer.noise[self._first_noise :] = many = [repeated(x, count) for x in drawn]
        return dict(zip(drawn, many, strict=True))

    def pass_on(
        self, notes: Iterable[Tensor], total: Callable[[Tensor], Tensor], by_row: Callable[[Tensor], Tensor]
    ) -> None:
        """`notes` stand for its own. `total` makes one number of a penalty's, and `by_row` puts the batch first."""
        outer, inner, new = self._outer, self._inner, iter(notes)
        outer.penalties += [one._replace(value=total(next(new))) for one in inner.penalties]
        outer.checks += [one._replace(values=by_row(next(new))) for one in inner.checks]
        if outer.matrix_inputs is not None:
            for one in inner.matrix_inputs or ():
                outer.matrix_inputs.append(one._replace(rows=by_row(next(new)), real=by_row(next(new))))
