"""Where Keras keeps each weight. Its paths are made of classes and attributes, never of layers' names."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ggnet.base import names
from ggnet.errors import DataError, FileFormatError, ShapeError
from ggnet.formats.keras import hdf5, layer_order
from ggnet.graph.tensor import Array
from ggnet.graph.variable import Variable
from ggnet.layers import Layer
from ggnet.layers.recurrent import Recurrent
from ggnet.layers.structure import own_weights, sublayers_of, weights_by_name
from ggnet.networks.network import Network


class Layout:
    """Where a model's description is at hand, it says what Keras's classes and orders were."""

    def __init__(self) -> None:
        self.class_names: dict[Layer, str] = {}
        self.orders: dict[Layer, list[Layer]] = {}

    def _inside(self, layer: Layer) -> list[Layer]:
        if isinstance(layer, Network) and layer not in self.orders:
            self.orders[layer] = layer_order.layers_of(layer) if layer.built else layer.layers
        return self.orders.get(layer) or sublayers_of(layer)

    def weights(self, model: Network) -> list[Variable]:
        """In the order of Keras's `model.weights`."""
        met: dict[Layer, None] = {}
        pending: list[Layer] = [model]
        while pending:
            if (layer := pending.pop()) not in met:
                met[layer] = None
                pending += reversed(self._inside(layer))
        return [weight for layer in met for weight in own_weights(layer)]

    def groups(self, model: Network) -> dict[Layer, str]:
        """Each layer's path, with a "/" after it. A shared layer lies where it is first met."""
        paths: dict[Layer, str] = {}

        def visit(value: Any, path: str) -> None:
            if isinstance(value, Layer) and value not in paths:
                paths[value] = path
                children: Iterable[tuple[str, Any]] = self._attributes(value)
            elif isinstance(value, list | tuple | dict):
                children = self._items(value.values() if isinstance(value, dict) else value)
            else:
                return
            for name, child in children:
                visit(child, f"{path}{name}/")

        visit(model, "")
        return paths

    def _attributes(self, layer: Layer) -> list[tuple[str, Any]]:
        inside = self._inside(layer)
        if isinstance(layer, Network):
            return [("layers", inside)]
        found = [
            (name, value)
            for name, value in vars(layer).items()
            if name != "_own_arguments" and (not isinstance(value, Layer) or value in inside)
        ]
        return sorted(found, key=lambda item: (item[0].startswith("_"), item[0])) if inside else []

    def _items(self, container: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        counts: Counter[str] = Counter()
        for item in container:
            if isinstance(item, Layer):
                own_name = type(item).__name__
                stem = names.snake_case(self.class_names.get(item, own_name))
            elif isinstance(item, list | tuple | dict):
                stem = "container"
            else:
                continue
            yield f"{stem}_{counts[stem]}" if counts[stem] else stem, item
            counts[stem] += 1


def _belongs_to_training(key: str) -> bool:
    """A nested model that was compiled has these beside its layers."""
    return any(part == "optimizer" or part.endswith("metrics") for part in key.split("/"))


def matched(model: Network, layout: Layout, stored: hdf5.Contents, path: str) -> list[Array]:
    """The file's value for each of `model.weights`. None may be missing, of another shape, or left over."""
    titles = {weight: name for name, weight in weights_by_name(model).items()}
    remaining = dict(stored.arrays)
    values = {}
    for layer, group in layout.groups(model).items():
        for index, weight in enumerate(own_weights(layer)):
            key = f"{group}{'cell/' * isinstance(layer, Recurrent)}vars/{index}"
            name = titles.get(weight, f"{layer.name}/{weight.name}")
            if key not in remaining:
                raise ShapeError(f"{path} lacks the weight {name!r} of shape {weight.shape}: it has no {key!r}.")
            if (array := remaining.pop(key)) is None:
                raise FileFormatError(f"{path} has {key!r} in a type that is not supported, such as bfloat16.")
            if array.shape != weight.shape:
                raise ShapeError(
                    f"The model's {name!r} has the shape {weight.shape}, "
                    f"but in its place {path} has {key!r} of shape {array.shape}."
                )
            try:
                values[weight] = weight.convert(array, name)
            except DataError as error:
                raise FileFormatError(f"{path} cannot be loaded. {error}") from None
    for key in remaining:
        if key.startswith("layers/") and not _belongs_to_training(key):
            raise ShapeError(f"{path} has more weights than the model: {key!r:.200} has no counterpart.")
    return [values[weight] for weight in titles]


def misplaced(model: Network, layout: Layout, stored: hdf5.Contents) -> list[str]:
    """The layers that get the weights of a sibling, where the file has the same names in another order."""
    siblings: dict[tuple[str, type], dict[str, str | None]] = {}
    for layer, group in layout.groups(model).items():
        if layer.weights:
            parent = group[:-1].rpartition("/")[0]
            siblings.setdefault((parent, type(layer)), {})[layer.name] = stored.names.get(f"{group}vars")
    return [
        ours
        for pairs in siblings.values()
        if set(pairs) == set(pairs.values())
        for ours, theirs in pairs.items()
        if ours != theirs
    ]
