"""The wiring of a model, as a flat list of steps: what runs it, copies it and saves it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ggnet.base import names, tree
from ggnet.base.tree import Slot
from ggnet.data.arrays import names_in
from ggnet.errors import ArgumentError, ArgumentTypeError
from ggnet.graph.dtypes import FLOAT
from ggnet.layers.input import InputLayer
from ggnet.layers.layer import Layer
from ggnet.layers.operation import Operation
from ggnet.layers.structure import own_weights, sublayers_of, title_of
from ggnet.layers.symbolic import Call, OpenShape, Spec, Symbol

Key = tuple[Call, int]


class Step(NamedTuple):
    """A layer's call. Its tensors are slots: the inputs are numbered first, then each step's outputs."""

    layer: Layer
    args: Any
    kwargs: Any
    output_count: int = 1


def run_steps(steps: Sequence[Step], inputs: Sequence[Any], outputs: Any) -> Any:
    """Works on graph tensors and on symbols alike."""
    values = list(inputs)

    def fetch(leaf: Any) -> Any:
        return values[leaf.number] if isinstance(leaf, Slot) else leaf

    for layer, args, kwargs, _ in steps:
        args, kwargs = tree.transform(fetch, (args, kwargs))
        values += tree.leaves(layer(*args, **kwargs))
    return tree.transform(fetch, outputs)


def normal_form(ends: Any, what: str) -> Any:
    """One symbol, a list of several, or a dict in the order of its keys, as in Keras. They may nest."""
    ends = tree.with_sorted_keys(ends)
    items = tree.leaves(ends)
    if not items or not all(isinstance(item, Symbol) for item in items):
        raise ArgumentTypeError(
            f"Model: `{what}` must be a symbolic tensor, or lists and dicts of them, got {ends!r:.200}. "
            "Start from gg.Input(...) and call layers on it."
        )
    return ends if isinstance(ends, dict) else list(ends) if len(items) > 1 else items[0]


def names_of(ends: Any, stem: str) -> list[str]:
    """For the inputs or outputs of a model that is not drawn."""
    count = len(tree.leaves(ends))
    is_named = isinstance(ends, dict) and len(ends) == count
    return names_in(ends, list(ends) if is_named else [f"{stem}_{n + 1}" for n in range(count)])


def _drawn_names(ends: Any, own: Sequence[str]) -> list[str]:
    """An end that lies in a dict is named by its path there, and any other by its layer."""
    found = [
        name if all(isinstance(key, int) for key in path) else "_".join(map(str, path))
        for path, name in zip(tree.paths(ends), own, strict=True)
    ]
    return names_in(ends, list(ends) if isinstance(ends, dict) and len(ends) == len(own) else names.distinct(found))


def work_of(layer: Layer) -> float:
    if isinstance(signature := getattr(layer, "_io_signature", None), Topology):
        return signature.work()
    return sum(x.size for x in own_weights(layer) if x.name != "embeddings") + sum(map(work_of, sublayers_of(layer)))


class Signature:
    """What a built model takes and gives. Running and training it need no more than this."""

    #: Nested as the model's data is.
    inputs: Any
    outputs: Any
    input_names: list[str]
    output_names: list[str]
    input_specs: list[Spec]
    output_specs: list[Spec]
    #: The shapes that data may have. They can be more open than the specs.
    accepted: list[OpenShape]

    @classmethod
    def of(cls, inputs: Any, outputs: Any) -> "Signature":
        """For a model that is not drawn, from nested specs. Only its layers can say what other sizes they take."""
        self = cls()
        self.inputs, self.outputs = (tree.refill(x, map(Slot, itertools.count())) for x in (inputs, outputs))
        self.input_names, self.output_names = names_of(inputs, "input"), names_of(outputs, "output")
        self.input_specs, self.output_specs = tree.leaves(inputs), tree.leaves(outputs)
        self.accepted = [(None,) * len(spec.shape) for spec in self.input_specs]
        return self

    def in_order(self, x: Any) -> Any:
        """Inputs with their dicts in the model's order, since a user's code may go through them by position."""
        return tree.aligned(self.inputs, x) if tree.leaves_along(self.inputs, x) else x

    def set_specs(self, inputs: Any, outputs: Any) -> None:
        """From symbols."""
        self.input_specs = [x.spec for x in tree.leaves(inputs)]
        self.output_specs = [x.spec for x in tree.leaves(outputs)]
        self.accepted = [(None, *spec.shape[1:]) for spec in self.input_specs]


class Topology(Signature):
    def __init__(self, inputs: Any, outputs: Any) -> None:
        self.set_specs(inputs, outputs)
        given, wanted = tree.leaves(inputs), tree.leaves(outputs)
        slots = {symbol.key: number for number, symbol in enumerate(given)}
        if len(slots) < len(given):
            raise ArgumentError("Model: the same tensor appears twice in `inputs`.")
        self.input_layers = [_input_layer(symbol) for symbol in given]
        #: Per slot: its spec, and the layer that gives it.
        self.specs: list[Spec] = [symbol.spec for symbol in given]
        self.sources: list[Layer] = list(self.input_layers)
        self.steps: list[Step] = []

        def as_slot(leaf: Any) -> Any:
            return Slot(slots[leaf.key]) if isinstance(leaf, Symbol) else leaf

        given_layers = dict(zip(slots, self.input_layers, strict=True))
        calls, self.operations = _keras_order(*_search(wanted, given_layers), given_layers)
        for call in calls:
            args, kwargs = tree.transform(as_slot, (call.args, call.kwargs))
            self.steps.append(Step(call.layer, args, kwargs, len(tree.leaves(call.specs))))
            for index, spec in enumerate(tree.leaves(call.specs)):
                slots.setdefault((call, index), len(self.specs))
                self.specs.append(spec)
                self.sources.append(call.layer)
        self.inputs, self.outputs = tree.transform(as_slot, (inputs, outputs))
        self.layers = [layer for layer in self.operations if not isinstance(layer, Operation)]
        require_distinct_names(self.layers)
        self.input_names = _drawn_names(inputs, [layer.name for layer in self.input_layers])
        self.output_names = _drawn_names(outputs, [x.name for x in wanted])

    def run(self, inputs: Sequence[Any]) -> Any:
        return run_steps(self.steps, inputs, self.outputs)

    def work(self) -> float:
        """Roughly, the multiply-adds for one row. Each weight counts once per position."""
        total, slot = 0.0, len(self.input_layers)
        for step in self.steps:
            inner = getattr(step.layer, "_io_signature", None)
            shapes = [self.specs[number].shape for number in (*slots_in(step), slot)]
            positions = max(_positions(shape) for shape in shapes)
            products = sum(weight.size for weight in step.layer.weights if weight.name != "embeddings")
            total += inner.work() if isinstance(inner, Topology) else positions * products
            slot += step.output_count
        return total


def _positions(shape: Sequence[int | None]) -> int:
    count = 1
    for size in shape[1:-1]:
        count *= size or 64
    return count


def slots_in(step: Step) -> list[int]:
    return [leaf.number for leaf in tree.leaves((step.args, step.kwargs)) if isinstance(leaf, Slot)]


def require_distinct_names(layers: Sequence[Layer]) -> None:
    owners: dict[str, Layer] = {}
    for layer in layers:
        if owners.setdefault(layer.name, layer) is not layer:
            raise ArgumentError(f"The name {layer.name!r} is used by two layers of one model. Give each its own name.")


def _input_layer(symbol: Symbol) -> InputLayer:
    """A model cut from the middle of another gets new input layers."""
    layer = symbol.call.layer
    if isinstance(layer, InputLayer):
        return layer
    return input_like(symbol, f"{layer.name}_output" + (f"_{symbol.index}" if symbol.index else ""))


def input_like(symbol: Symbol, name: Any = None) -> InputLayer:
    return InputLayer(symbol.shape[1:], dtype=None if symbol.dtype == FLOAT else symbol.dtype, name=name)


def _search(outputs: Sequence[Symbol], given: dict[Key, InputLayer]) -> tuple[list[Call], list[Layer]]:
    """Depth first from the outputs: the calls in an order to run them, and the layers as first met."""
    done: dict[Call, None] = {}
    first_met: dict[Layer, None] = {}
    pending: list[tuple[Symbol, Layer | None, bool]] = [(symbol, None, False) for symbol in reversed(outputs)]
    while pending:
        symbol, user, is_ready = pending.pop()
        call = symbol.call
        if is_ready:
            done[call] = None
        elif symbol.key in given:
            first_met.setdefault(given[symbol.key])
        elif isinstance(call.layer, InputLayer):
            raise ArgumentError(
                f"The graph is disconnected: {title_of(user) if user else 'an output'} needs the input "
                f"{symbol.name!r} of shape {symbol.shape}, which is not among the model's `inputs`."
            )
        elif call not in done:
            first_met.setdefault(call.layer)
            pending.append((symbol, None, True))
            pending += [(x, call.layer, False) for x in reversed(call.inputs)]
    return list(done), list(first_met)


def _keras_order(
    calls: Sequence[Call], first_met: Sequence[Layer], given: dict[Key, InputLayer]
) -> tuple[list[Call], list[Layer]]:
    """Farthest from the outputs first. It fixes the order of a shared layer's updates, and of the weights."""
    call_depths: dict[Any, int] = {}
    depths: dict[Layer, int] = {}
    for call in reversed(calls):
        call_depths[call] = depths[call.layer] = depth = max(call_depths.get(call, 0), depths.get(call.layer, 0))
        for symbol in call.inputs:
            source = given.get(symbol.key, symbol.call)
            call_depths[source] = max(call_depths.get(source, 0), depth + 1)
    depths |= {layer: call_depths.pop(layer, 0) for layer in given.values()}
    unused = [layer for layer in given.values() if layer not in first_met]
    layers = sorted([*unused, *first_met], key=lambda layer: -depths[layer])
    return sorted(call_depths, key=lambda call: -call_depths[call]), layers
