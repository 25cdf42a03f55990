"""One batch through a model, cut into sections that each run alone: one layer forwards, or one layer backwards."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ggnet.backend.devices import Device
from ggnet.graph.noise import Position
from ggnet.graph.tensor import OUTPUT, Array, Tensor, ancestors
from ggnet.tracing.function import Function

Values = Mapping[Tensor, Array]
BACKWARD = ":backward"


def scope_of(x: Tensor) -> str:
    return (x.inputs[0] if x.op is OUTPUT else x).scope


class Section:
    """The nodes of one scope. `given` has what they take from the data and from other sections."""

    def __init__(self) -> None:
        self.nodes: list[Tensor] = []
        self.given: dict[Tensor, None] = {}
        self.results: dict[Tensor, None] = {}

    def leaves(self) -> list[Tensor]:
        """Its weights, constants and noise. Each device makes its own noise, so that is compared too."""
        return list(dict.fromkeys(x for node in self.nodes for x in node.inputs if not (x.inputs or x in self.given)))

    def on(self, device: Device, position: Position, others: Mapping[Any, Tensor]) -> Callable[[Values], Values]:
        """From the values of `given` to those of `results`. `others` take the place of some leaves."""

        def body(*inputs: Tensor) -> list[Tensor]:
            new = {**others, **dict(zip(self.given, inputs, strict=True))}
            for node in self.nodes:
                new[node] = node.on([new.get(x, x) for x in node.inputs])
            return [new[y] for y in self.results]

        function = Function(device, [(x.shape, x.dtype) for x in self.given], body)

        def run(values: Values) -> Values:
            for target, x in zip(function.inputs, self.given, strict=True):
                target[...] = values[x]
            function.draw(position)
            function.run()
            return dict(zip(self.results, function.results(), strict=True))

        return run


def cut(wanted: Iterable[Tensor], data: Sequence[Tensor]) -> dict[str, Section]:
    """By scope. A section's results are those that are `wanted`, and those that other sections take."""
    sections, wanted, inputs = defaultdict[str, Section](Section), dict.fromkeys(wanted), set(data)
    for node in filter(lambda x: x.inputs, ancestors(wanted)):
        section = sections[scope := scope_of(node)]
        section.nodes.append(node)
        if node in wanted:
            section.results[node] = None
        for x in node.inputs:
            if x in inputs:
                section.given[x] = None
            elif x.inputs and scope_of(x) != scope:
                section.given[x] = sections[scope_of(x)].results[x] = None
    return dict(sections)
