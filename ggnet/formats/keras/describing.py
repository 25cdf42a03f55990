"""A model as the description that Keras draws it from: the inverse of `networks`."""

import itertools
from collections import Counter
from typing import Any

from ggnet import layers as L
from ggnet.base import tree
from ggnet.base.configurable import BUILT_IN, Configurable, name_of, overridden
from ggnet.base.tree import Slot
from ggnet.formats.keras import layer_order, op_classes, stand_ins, weights
from ggnet.formats.keras.entries import Entries
from ggnet.formats.keras.objects import Unsupported
from ggnet.graph.dtypes import BOOL, FLOAT
from ggnet.layers.operation import Operation
from ggnet.layers.structure import own_weights, parameters_of, title_of, walk
from ggnet.networks.network import Network
from ggnet.networks.runtime import is_drawn, signature_of, wiring_of
from ggnet.networks.topology import Step, Topology, slots_in

#: A layer's name, the number of its call, and the number of that call's output.
History = tuple[str, int, int]


def _is_graph(layer: Any) -> bool:
    return isinstance(layer, Network) and is_drawn(layer) and not overridden(type(layer), "call")


def _is_chain(layer: Any) -> bool:
    return isinstance(layer, BUILT_IN["layer.Sequential"])


def _batch_size(model: Network, first: L.InputLayer) -> int | None:
    """Keras holds a model to the size that it declares, so only one that needs a size gets it."""
    stateful: list[Any] = [layer for layer in walk(model) if getattr(layer, "stateful", False)]
    sizes = [
        *(x.shape[0] for layer in stateful for x in layer.states),
        first.batch_size,
        *(first.batch_shape or ())[:1],
    ]
    if stateful and not any(sizes):
        raise Unsupported("Keras needs the batch size of a stateful layer. Give `Input` a `batch_size`.")
    return next(filter(None, sizes)) if stateful else None


def _output_numbers(step: Step) -> list[int]:
    """Keras numbers the outputs in a dict in the order of its keys."""
    if step.output_count == 1 or isinstance(step.layer, Operation | Network):
        return list(range(step.output_count))
    order = tree.leaves(tree.with_sorted_keys(tree.refill(step.layer.output, itertools.count())))
    return [order.index(n) if len(order) == step.output_count else n for n in range(step.output_count)]


class _Layout(weights.Layout):
    def attributes(self, layer: L.Layer) -> list[tuple[str, Any]]:
        """Keras meets the `layers` of a model that is not drawn among its other attributes."""
        found = super().attributes(layer)
        if isinstance(layer, Network) and not is_drawn(layer):
            return sorted([*found, ("layers", self.inside(layer))], key=lambda item: (item[0][0] == "_", item[0]))
        return found


class Describer(Entries):
    def __init__(self) -> None:
        super().__init__()
        self.layout = _Layout()
        self.originals: stand_ins.Originals = {}
        self._described: dict[L.Layer, dict[str, Any]] = {}
        #: How often Keras will have called each layer when it gets this far. It counts across models.
        self._calls: Counter[L.Layer] = Counter()

    def object(self, value: Configurable) -> dict[str, Any]:
        if not isinstance(value, L.Layer):
            return super().object(value)
        if value in self._described:
            self._described[value].setdefault("shared_object_id", 1 + list(self._described).index(value))
            return self._described[value]
        entry = self._described[value] = {}
        with self.reporting(title_of(value)):
            if any(weight.packed for weight in own_weights(value)):
                raise Unsupported("Keras has other kinds of quantized weights. Call model.dequantize() first.")
            if is_drawn(value) and not _is_graph(value):
                raise Unsupported("It is drawn as a graph, and yet has a `call` of its own.")
            entry |= self._graph(value) if _is_graph(value) else super().object(value)
            if isinstance(value, Network) and not _is_graph(value):
                entry["build_config"] = self._build_config(value)
            self.layout.class_names[value] = entry["class_name"]
        return entry

    def _build_config(self, model: Network) -> dict[str, Any]:
        ends = signature_of(model)
        shapes = tree.refill(ends.inputs, ([None, *spec.shape[1:]] for spec in ends.input_specs))
        return {"input_shape": self(shapes)}

    def _graph(self, model: Any) -> dict[str, Any]:
        wiring, used = wiring_of(model), dict[L.Layer, Any]()
        if model.activity_regularizer:
            raise Unsupported("Keras's files keep no activity regularizer of a model.")
        by_layer: dict[L.Layer, list[Step]] = {}
        for step in wiring.steps:
            by_layer.setdefault(step.layer, []).append(step)
        for layer, steps in by_layer.items():
            used[layer] = None
            with self.reporting(title_of(layer)):
                used[layer] = stand_ins.stand_in(steps, wiring.specs, self.originals)
        self.layout.orders[model] = [used[x] for x in layer_order.layers_of(model) if used.get(x) is not None]
        # Keras gives a model's mark to all its layers.
        config = {"name": model.name, "trainable": any(layer.trainable for layer in walk(model))}
        inputs = [self._input(model, layer) for layer in wiring.input_layers]
        if not _is_chain(model):
            entries = {layer: self(one) for layer, one in used.items() if not isinstance(layer, Operation)}
            config |= self._wiring(wiring, inputs, entries, used)
            # As Keras lists them, since a reader may take the order of the weights from here.
            places = {layer.name: place for place, layer in enumerate(self.layout.orders[model])}
            config["layers"].sort(key=lambda listed: places.get(listed.own["name"], len(places)))
            return {"module": "keras.src.models.functional", "class_name": "Functional", "config": config}
        config["layers"] = [*inputs, *(self(used[step.layer]) for step in wiring.steps)]
        for done, step in enumerate(wiring.steps):
            # Keras draws the whole chain again for each layer that it adds.
            self._calls[used[step.layer]] += len(wiring.steps) - done
        return {"module": "keras", "class_name": "Sequential", "config": config}

    def _input(self, model: Network, layer: L.InputLayer) -> dict[str, Any]:
        shape = [_batch_size(model, layer), *layer.output.shape[1:]]
        config = {"name": layer.name, "batch_shape": shape, "dtype": layer.dtype or FLOAT}
        return {"module": "keras.layers", "class_name": name_of(L.InputLayer), "config": config}

    def _wiring(
        self, wiring: Topology, inputs: list[Any], entries: dict[L.Layer, Any], used: dict[L.Layer, Any]
    ) -> dict[str, Any]:
        histories: list[History] = [(layer.name, 0, 0) for layer in wiring.input_layers]
        nodes: dict[str, list[Any]] = {layer.name: [] for layer in (*wiring.input_layers, *entries)}
        listed = dict(zip(nodes, inputs, strict=False))
        first_calls = {layer.name: self._calls[one] for layer, one in used.items()}

        def argument(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return self(leaf)
            spec, history = wiring.specs[leaf.number], list(histories[leaf.number])
            config = {"shape": list(spec.shape), "dtype": spec.dtype, "keras_history": history}
            return {"class_name": "__keras_tensor__", "config": config}

        for step in wiring.steps:
            name, layer = step.layer.name, used[step.layer]
            if isinstance(layer, Operation):
                # Only the names of layers are sure to be distinct.
                while name in nodes:
                    name += "_"
            nodes.setdefault(name, [])
            with self.reporting(title_of(step.layer)):
                listed[name], args, kwargs = self._call(wiring, step, name, entries)
                nodes[name].append(tree.transform(argument, {"args": args, "kwargs": kwargs}))
            call = 0 if isinstance(layer, Operation) else self._calls[layer]
            histories += [(name, call, number) for number in _output_numbers(step)]
            self._calls[layer] += 1
        # Here alone, a nested functional model's calls count from 1.
        nested = {layer.name for layer, one in used.items() if _is_graph(one) and not _is_chain(one)}

        def end(slot: Slot) -> list[Any]:
            name, call, number = histories[slot.number]
            return [name, call + (name in nested), number]

        layers = [_Listed(entry, name, nodes[name], first_calls.get(name, 0)) for name, entry in listed.items()]
        inputs, outputs = tree.transform(end, (wiring.inputs, wiring.outputs))
        return {"layers": layers, "input_layers": inputs, "output_layers": outputs}

    def _call(self, wiring: Topology, step: Step, name: str, entries: dict[L.Layer, Any]) -> tuple[Any, Any, Any]:
        """The entry of what a step calls, and the arguments."""
        if isinstance(step.layer, Operation):
            cls, config, args = op_classes.call_of(step.layer.function, step)
            operands = [wiring.specs[slot].dtype for slot in slots_in(step)]
            if cls.name in ("Add", "Subtract", "Negative") and operands == [BOOL] * len(args):
                raise Unsupported("Keras does not compute with bools as numbers. Cast them first.")
            return {"module": cls.module, "class_name": cls.name, "config": self(config) | {"name": name}}, args, {}
        # Keras takes only tensors by position.
        count = next((n for n, x in enumerate(step.args) if n and not slots_in(step._replace(args=x, kwargs={}))), None)
        by_name = dict(
            list(zip(parameters_of(type(step.layer).call), step.args, strict=False))[count:] if count else []
        )
        return entries[step.layer], step.args[:count], by_name | step.kwargs


class _Listed:
    """An entry of a functional model. It is put together last, when it is known which layers are shared."""

    def __init__(self, entry: Any, name: str, nodes: list[Any], first_call: int) -> None:
        self._entry = entry
        self.own: dict[str, Any] = {"name": name, "inbound_nodes": nodes}
        if first_call:
            self.own["first_call"] = first_call

    def whole(self) -> Any:
        return self._entry | self.own
