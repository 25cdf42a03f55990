"""The order in which Keras keeps layers and weights, and the values that a file has for them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ggnet.base import names
from ggnet.errors import DataError, FileFormatError, ShapeError
from ggnet.formats.keras import layer_order
from ggnet.graph.tensor import Array
from ggnet.graph.variable import Variable
from ggnet.layers import Layer
from ggnet.layers.structure import own_weights, sublayers_of, weights_by_name
from ggnet.networks.network import Network
from ggnet.networks.runtime import is_drawn

#: Where Keras's class has another name than the one that it is published under.
CLASS_NAMES = {"GroupQueryAttention": "GroupedQueryAttention"}


class Layout:
    """Where a model's description is at hand, it says what Keras's classes and orders were."""

    def __init__(self, is_keras_2: bool = False) -> None:
        self.is_keras_2 = is_keras_2
        self.class_names: dict[Layer, str] = {}
        self.orders: dict[Layer, list[Layer]] = {}

    def inside(self, layer: Layer) -> list[Layer]:
        if isinstance(layer, Network) and layer not in self.orders:
            has_mask_ops = is_drawn(layer) and layer.built and not self.is_keras_2
            self.orders[layer] = layer_order.layers_of(layer) if has_mask_ops else layer.layers
        return self.orders.get(layer) or sublayers_of(layer)

    def layers(self, outer: Layer) -> list[Layer]:
        """It and all inside it, each once."""
        met: dict[Layer, None] = {}
        pending = [outer]
        while pending:
            if (layer := pending.pop()) not in met:
                met[layer] = None
                pending += reversed(self.inside(layer))
        return list(met)

    def weights(self, outer: Layer) -> list[Variable]:
        """In the order of Keras's `weights`."""
        return list(dict.fromkeys(weight for layer in self.layers(outer) for weight in own_weights(layer)))

    def groups(self, model: Network) -> dict[Layer, str]:
        """Each layer's path, with a "/" after it. A shared layer lies where it is first met."""
        paths: dict[Layer, str] = {}

        def visit(value: Any, path: str) -> None:
            if isinstance(value, Layer) and value not in paths:
                paths[value] = path
                children: Iterable[tuple[str, Any]] = self.attributes(value)
            elif isinstance(value, list | tuple | dict):
                children = self._items(value.values() if isinstance(value, dict) else value)
            else:
                return
            for name, child in children:
                visit(child, f"{path}{name}/")

        visit(model, "")
        return paths

    def attributes(self, layer: Layer) -> list[tuple[str, Any]]:
        inside = self.inside(layer)
        if is_drawn(layer):
            return [("layers", inside)]
        found = [
            (name, value)
            for name, value in vars(layer).items()
            if name != "_own_arguments" and (not isinstance(value, Layer) or value in inside)
        ]
        return sorted(found, key=lambda item: (item[0].startswith("_"), item[0])) if inside else []

    def stem(self, item: Any) -> str:
        """What an item of a list or dict is named after."""
        if not isinstance(item, Layer):
            return "container"
        name = self.class_names.get(item, type(item).__name__)
        return names.snake_case(CLASS_NAMES.get(name, name))

    def _items(self, container: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        counts: Counter[str] = Counter()
        for item in container:
            if isinstance(item, Layer | list | tuple | dict):
                stem = self.stem(item)
                yield f"{stem}_{counts[stem]}" if counts[stem] else stem, item
                counts[stem] += 1


class Matches:
    """The values that a file has for a model's weights, checked before any weight is changed."""

    def __init__(self, model: Network, path: str, skip_mismatch: bool = False) -> None:
        self.path, self._skips = path, skip_mismatch
        self._titles = {weight: name for name, weight in weights_by_name(model).items()}
        self._values: dict[Variable, Array] = {}
        self.warnings: list[str] = []
        #: The arguments of `set_vocabulary`, for each layer that learned one.
        self.vocabularies: dict[Any, tuple[list[Any], Array | None]] = {}

    def title(self, weight: Variable) -> str:
        return self._titles.get(weight, weight.name)

    def misfit(self, why: str) -> None:
        if not self._skips:
            raise ShapeError(why)
        self.warnings.append(f"Skipped: {why}")

    def add(self, weight: Variable, key: str, array: Array | None) -> None:
        if array is None:
            raise FileFormatError(f"{self.path} has {key!r:.200} in a type that is not supported, such as bfloat16.")
        if array.shape != weight.shape:
            return self.misfit(
                f"The model's {self.title(weight)!r} has the shape {weight.shape}, "
                f"but in its place {self.path} has {key!r:.200} of shape {array.shape}."
            )
        try:
            self._values[weight] = weight.convert(array, self.title(weight))
        except DataError as error:
            raise FileFormatError(f"{self.path} cannot be loaded. {error}") from None

    def note_order(self, names: Mapping[str, str | None]) -> None:
        """`names` has the name in the file of each of some layers that go by order."""
        if set(names) == set(names.values()) and (moved := [x for x, theirs in names.items() if x != theirs]):
            self.warnings.append(
                f"It has the layers {', '.join(moved)} in another order. As in Keras, weights go by order, not name."
            )

    def write(self) -> None:
        if self._titles and not self._values:
            self.warnings.append("None of them has a place in the model, so nothing has changed.")
        for layer, learned in self.vocabularies.items():
            layer.set_vocabulary(*learned)
        for weight, array in self._values.items():
            weight.write(array)
