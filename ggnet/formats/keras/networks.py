"""Keras's description of a model, drawn again with ggnet's layers."""

import contextlib
import graphlib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ggnet.base import names, tree
from ggnet.base.configurable import BUILT_IN
from ggnet.base.watching import is_built_in
from ggnet.errors import FileFormatError, GgnetError
from ggnet.formats.blame import MALFORMED
from ggnet.formats.keras import budget, hdf5, operations, tf_ops, weights
from ggnet.formats.keras.objects import Objects, Unsupported, explain, is_from_keras
from ggnet.layers import Bidirectional, InputLayer, Lambda, Layer, UpSampling2D
from ggnet.layers.applied import MergeOfKeras2, merges_otherwise
from ggnet.layers.structure import sublayers_of
from ggnet.layers.symbolic import Symbol, symbols_in
from ggnet.networks.network import Network

_MOST_SHOWN = 50
#: Their keys in `BUILT_IN`, since `models` lies above this package.
_MODELS = {"Functional": "layer.Model", "Sequential": "layer.Sequential"}
#: A layer's name and the number of one of its calls.
Node = tuple[str, int]


def abridged(items: Collection[str]) -> list[str]:
    return [*items][:_MOST_SHOWN] + [f"... and {len(items) - _MOST_SHOWN} more"] * (len(items) > _MOST_SHOWN)


def _is_tensor(data: Any) -> bool:
    return isinstance(data, dict) and data.get("class_name") == "__keras_tensor__"


def _sources(data: Any) -> list[Node]:
    if _is_tensor(data):
        name, call, _ = data["config"]["keras_history"]
        return [(name, call)]
    branches = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return [node for branch in branches for node in _sources(branch)]


def _flattened(outputs: Any) -> list[Symbol]:
    """In Keras's order, which sorts a dict's keys."""
    if isinstance(outputs, dict):
        outputs = [outputs[key] for key in sorted(outputs)]
    return [x for branch in outputs for x in _flattened(branch)] if isinstance(outputs, list | tuple) else [outputs]


def _symbols_for(shapes: Any) -> Any:
    if isinstance(shapes, dict):
        return {key: _symbols_for(shape) for key, shape in shapes.items()}
    if isinstance(shapes[0], list | dict):
        return [_symbols_for(shape) for shape in shapes]
    budget.check_shape(shapes)
    return InputLayer(batch_shape=shapes).output


def _calls_in(entry: Any) -> int:
    """The calls that a model describes, counted without making a layer."""
    match entry:
        case {"config": {"layers": list(inner)}}:
            uses = [x.get("inbound_nodes") if isinstance(x, dict) else None for x in inner]
            return sum(
                (len(nodes) or 1 if isinstance(nodes, list) else 1) * (1 + _calls_in(x))
                for x, nodes in zip(inner, uses, strict=True)
            )
    return 0


class Builder(Objects):
    """Makes every layer that it can before it gives up, so that one error lists all that is wrong."""

    def __init__(self, custom_objects: Mapping[str, Any] | None) -> None:
        super().__init__(custom_objects)
        self.layout = weights.Layout()
        #: The layers' titles by cause, so that one cause in many layers cannot crowd out the others.
        self._problems: dict[str, dict[str, None]] = {}
        self._marks: dict[Layer, bool] = {}
        self._shared: dict[Any, Layer] = {}
        self._by_name: dict[str, list[Layer]] = {}
        self._costs: dict[Layer, int] = {}
        self._calls = 0
        self._values_left, self._stored_names = math.inf, Counter[str]()
        #: What the calls of the model that is being drawn have given so far.
        self._results: dict[Node, list[Symbol]] = {}

    def limit_values_to(self, stored: hdf5.Contents) -> None:
        self._stored_names = Counter(stored.names.values())
        # With room to spare, so that a few missing weights get the message that names them.
        self._values_left = budget.MOST_SIZE + sum(x.size for x in stored.arrays.values() if x is not None)

    def model(self, config: Mapping[str, Any], path: str) -> Network:
        try:
            with self._reporting(config):
                budget.check_calls(_calls_in(config))
                model = self._layer(config)
                if not isinstance(model, Network):
                    raise Unsupported("Only models can be loaded.")
                if not model.built and (shape := (config.get("build_config") or {}).get("input_shape")):
                    self._call(model, [_symbols_for(shape)], {})
        except Unsupported:
            lines = [f"{', '.join(abridged(titles))}: {why}" for why, titles in self._problems.items()]
            raise FileFormatError("\n- ".join([f"{path} cannot be loaded:", *abridged(lines)])) from None
        # Outermost first, because a mark reaches everything inside.
        for layer, mark in reversed(self._marks.items()):
            layer.trainable = mark
        return model

    @contextlib.contextmanager
    def _reporting(self, entry: Any) -> Iterator[None]:
        try:
            yield
        except (GgnetError, MemoryError, *MALFORMED) as error:
            if why := explain(error):
                entry = entry if isinstance(entry, dict) else {}
                name = entry["config"].get("name") if isinstance(entry.get("config"), dict) else None
                title = f"{entry.get('class_name', 'A layer')!s:.60} {name or entry.get('name', '')!r:.100}"
                cause = why.removeprefix(f"{title}: ").removeprefix(f"{title} ")
                self._problems.setdefault(cause, {})[title] = None
            raise Unsupported from None

    def __call__(self, data: Any) -> Any:
        return self._tensor(*data["config"]["keras_history"]) if _is_tensor(data) else super().__call__(data)

    def _tensor(self, name: str, call: int, index: int) -> Symbol:
        outputs = self._results.get((name, call), [])
        if not 0 <= index < len(outputs):
            raise Unsupported(f"No layer gives output {index} of call {call} of {name!r:.100}.")
        return outputs[index]

    def class_of(self, entry: Mapping[str, Any]) -> Any:
        if is_from_keras(entry) and entry["class_name"] in _MODELS:
            return BUILT_IN[_MODELS[entry["class_name"]]]
        return super().class_of(entry)

    def object(self, entry: Mapping[str, Any]) -> Any:
        cls = self.class_of(entry)
        if isinstance(cls, type) and issubclass(cls, Layer):
            with self._reporting(entry):
                return self._layer(entry)
        return super().object(entry)

    # Layers

    def _layer(self, entry: Mapping[str, Any]) -> Layer:
        cls, config = self.class_of(entry), dict(entry["config"])
        if not (isinstance(cls, type) and issubclass(cls, Layer)):
            raise Unsupported(f"custom_objects must hold a subclass of gg.layers.Layer for it, got {cls!r:.100}.")
        if cls is not InputLayer and (known := self._met_before(entry)) is not None:
            return known
        if issubclass(cls, Network) and "input_layers" in config:
            layer: Layer = self._functional(cls, config)
        elif issubclass(cls, Network) and is_built_in(cls):
            layer = self._sequential(config)
        else:
            layer = self._plain_layer(cls, self.of_lambda(config) if cls is Lambda else config)
        self.layout.class_names[layer] = entry["class_name"]
        self._marks[layer] = config.get("trainable", True)
        self._by_name.setdefault(layer.name, []).append(layer)
        if "shared_object_id" in entry:
            self._shared[entry["shared_object_id"]] = layer
        return layer

    def _met_before(self, entry: Mapping[str, Any]) -> Layer | None:
        if (number := entry.get("shared_object_id")) is None or number in self._shared:
            return self._shared.get(number)
        # Keras gives no number to a first use that is inside a nested model. The weights tell: they hold it once.
        name = entry["config"].get("name")
        namesakes = self._by_name.get(name, [])
        if len(namesakes) >= self._stored_names[name]:
            for layer in reversed(namesakes):
                if self.layout.class_names[layer] == entry["class_name"]:
                    return self._shared.setdefault(number, layer)
        return None

    def _plain_layer(self, cls: type[Layer], config: dict[str, Any]) -> Layer:
        arguments = self.arguments(cls, config)
        if issubclass(cls, Bidirectional):
            # Keras describes the forward copy, and the wrapper is about to name a copy of that.
            arguments["layer"].name = arguments["layer"].name.removeprefix("forward_")
        layer = cls.from_config(arguments)
        if config.get("name") and layer.name != config["name"]:
            layer.name = config["name"]
            names.reserve(layer.name)
        if isinstance(layer, Bidirectional):
            self._marks[layer.forward_layer] = layer.layer.trainable
        if isinstance(layer, InputLayer):
            budget.check_shape(layer.output.shape)
        self._costs[layer] = 1 + sum(self._costs.get(inner, 1) for inner in sublayers_of(layer))
        return layer

    def _steps(self, entries: list[Any]) -> list[Any]:
        """A layer or an op for each entry."""
        budget.check_calls(len(entries))
        steps: list[Any] = []
        for entry in entries:
            with contextlib.suppress(Unsupported), self._reporting(entry):
                if operations.is_operation(entry):
                    steps.append(operations.Function(entry, self))
                else:
                    steps.append(tf_ops.Function(entry) if tf_ops.is_operation(entry) else self._layer(entry))
        # Drawing takes time, which is wasted once the file is going to be refused.
        if self._problems:
            raise Unsupported
        return steps

    def _spend(self, steps: list[Any]) -> int:
        """Count calls before making them. Shared and wrapped models hide theirs from `_calls_in`."""
        cost = sum(self._costs.get(step, 1) for step in steps)
        self._calls += cost
        budget.check_calls(self._calls)
        return cost

    def _call(self, step: Any, args: list[Any], kwargs: dict[str, Any], chain: Any = None) -> Any:
        if not symbols_in((args, kwargs)):
            raise Unsupported("It is called without a tensor.")
        is_new = isinstance(step, Layer) and not step.built
        if isinstance(step, UpSampling2D):
            # Interpolation makes its tables as it is drawn.
            budget.check_shape((None, *(n and n * k for n, k in zip(args[0].shape[1:], (*step.size, 1), strict=False))))
        outputs = step(*args, **kwargs) if chain is None else chain.add(step) or chain.output
        for output in tree.leaves(outputs):
            budget.check_shape(output.shape)
        self._spend(tree.leaves(outputs)[1:])
        self._values_left -= step.count_params() if is_new else 0
        if self._values_left < 0:
            shapes = [weight.shape for weight in step.weights]
            raise Unsupported(f"It declares weights of the shapes {shapes!r:.200}, which is more than the file holds.")
        return outputs

    # Models

    def _sequential(self, config: Mapping[str, Any]) -> Any:
        entries = config["layers"]
        chain = self._steps(entries)
        if not all(isinstance(layer, Layer) for layer in chain):
            raise Unsupported("A Sequential takes only layers.")
        model: Any = BUILT_IN["layer.Sequential"](name=config.get("name"))
        cost = self._spend(chain)
        for layer, entry in zip(chain, entries, strict=True):
            with self._reporting(entry):
                if model.built:
                    self._call(layer, [model.output], {}, model)
                else:
                    model.add(layer)
        self._costs[model] = 1 + cost
        return model

    def _functional(self, cls: Any, config: Mapping[str, Any]) -> Any:
        entries = {entry["name"]: entry for entry in config["layers"]}
        steps = dict(zip(entries, self._steps(config["layers"]), strict=True))
        nodes = {
            (name, number): node
            for name, entry in entries.items()
            for number, node in enumerate(entry["inbound_nodes"])
        }
        cost = self._spend([steps[name] for name, _ in nodes])
        self._results = {(name, 0): [step.output] for name, step in steps.items() if isinstance(step, InputLayer)}
        # A layer's calls keep their order, so that its first call stays its first.
        needs = {(name, number): [*_sources(node), (name, number - 1)] for (name, number), node in nodes.items()}
        try:
            order = [key for key in graphlib.TopologicalSorter(needs).static_order() if key in nodes]
        except graphlib.CycleError:
            raise Unsupported("Its layers form a cycle.") from None
        for name, number in order:
            with self._reporting(entries[name]):
                args, kwargs = self(nodes[name, number]["args"]), self(nodes[name, number]["kwargs"])
                kwargs = {key: value for key, value in kwargs.items() if key != "mask" or value is not None}
                if not self.layout.is_keras_2:
                    # Keras 3 notes the mode at each call, and overrides it with the model's whenever that runs.
                    kwargs.pop("training", None)
                elif merges_otherwise(steps[name], args[0]):
                    steps[name] = MergeOfKeras2(steps[name], name=name)
                self._results[name, number] = _flattened(self._call(steps[name], args, kwargs))

        def end(data: Any) -> Any:
            match data:
                case [str(name), int(call), int(index)]:
                    return self._tensor(name, call, index)
                case dict():
                    return {key: end(item) for key, item in data.items()}
                case list():
                    return [end(item) for item in data]
            raise Unsupported(f"{data!r:.100} is not an input or an output.")

        model: Any = cls(inputs=end(config["input_layers"]), outputs=end(config["output_layers"]), name=config["name"])
        self.layout.orders[model] = [step for step in steps.values() if isinstance(step, Layer)]
        self._costs[model] = 1 + cost
        return model
