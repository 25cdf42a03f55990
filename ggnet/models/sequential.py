"""A functional model that is drawn for you, one layer after another."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from ggnet.base import checks, tree
from ggnet.errors import ArgumentError, ArgumentTypeError, StateError
from ggnet.layers.input import InputLayer
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import open_shape
from ggnet.layers.symbolic import Symbol
from ggnet.models.model import Model
from ggnet.networks.topology import require_distinct_names


class Sequential(Model):
    """A chain of layers. Without an `Input` first, it is built when it first sees data.

    `model >> layer` is a new Sequential that shares the layers.
    """

    _takes_list = False
    _lists_inputs = False

    def __init__(self, layers: Iterable[Any] | None = None, trainable: bool = True, name: str | None = None) -> None:
        if not isinstance(layers, Iterable | None) or isinstance(layers, Symbol | str | np.ndarray):
            raise ArgumentTypeError(f"Sequential: `layers` must be a list of layers, got {layers!r:.100}.")
        self._start({"trainable": trainable, "name": name})
        self._chain: list[Layer] = []
        #: The input's shape came from data, so only the layers can say what other lengths they take.
        self._is_inferred = False
        for layer in layers or ():
            self.add(layer)

    @property
    def layers(self) -> list[Layer]:
        """The layers, without the input."""
        return list(self._chain)

    def add(self, layer: Any) -> None:
        """Append a layer, or start with an `Input`."""
        if isinstance(layer, Symbol) and isinstance(layer.call.layer, InputLayer):
            layer = layer.call.layer
        if not isinstance(layer, Layer):
            hint = " Call the class to make one." if isinstance(layer, type) else ""
            raise ArgumentTypeError(f"Sequential takes layers, got {layer!r:.100}.{hint}")
        if isinstance(layer, InputLayer):
            if self._chain or self._topology:
                raise ArgumentError(f"{self._title}: an Input can only come first.")
            return self._draw(layer.output, [])
        if self in layer._walk():
            raise ArgumentError(f"{self._title} cannot contain itself.")
        require_distinct_names([*self._chain, layer])
        if self._topology:
            self._draw(self.input, [layer], self.output)
        elif not self._chain and isinstance(layer, Model) and layer.built and len(layer.inputs) == 1:
            self._draw(InputLayer(layer.inputs[0].shape[1:]).output, [layer], is_inferred=True)
        elif not self._chain and layer.input_shape is not None and not isinstance(layer, Model):
            self._draw(InputLayer(layer.input_shape).output, [layer])
        if not self._chain and isinstance(layer, Model):
            # Its weights mean nothing without the encoding that they were trained under.
            self._encoding = layer._encoding
        self._chain.append(layer)
        self._encoding = self._encoding and self._encoding.for_inputs_only()
        if not self.trainable:
            layer.trainable = False

    def pop(self) -> Layer:
        """Remove the last layer, and return it."""
        if not self._chain:
            raise StateError(f"{self._title} has no layer to remove.")
        layer = self._chain.pop()
        self._encoding = self._encoding and self._encoding.for_inputs_only()
        if self._topology:
            self._draw(self.input, self._chain)
        return layer

    def build(self, input_shape: Any) -> None:
        """Make the weights for inputs of this shape, which includes the batch."""
        shape = checks.checked(self._title, "input_shape", input_shape, open_shape)
        if self._topology is None:
            if not self._chain:
                raise StateError(f"{self._title} has no layers.")
            self._draw(InputLayer(shape[1:]).output, self._chain, is_inferred=True)

    def _unbuild(self) -> None:
        super()._unbuild()
        self.__dict__.update(_topology=None, _symbols=None, _is_inferred=False, input_shape=None)
        self._runtime.forget()

    def _draw(self, first: Symbol, layers: Iterable[Layer], last: Any = None, is_inferred: bool = False) -> None:
        last = first if last is None else last
        for layer in layers:
            last = layer(last)
            if len(tree.leaves(last)) > 1:
                raise ArgumentError(f"{layer._title} has several outputs, so it needs a functional gg.Model.")
        self._connect(first, last)
        self._is_inferred |= is_inferred
        if self._is_inferred:
            self._accepted_shapes = [(None,) * (first.ndim - 1) + first.shape[-1:] if first.ndim > 2 else first.shape]

    def __rshift__(self, layer: Any) -> "Sequential":
        longer = Sequential()
        longer._chain += self._chain
        longer._encoding = self._encoding
        if self._topology:
            longer._draw(self.input, [], self.output, self._is_inferred)
        longer.add(layer)
        return longer

    def _describe(self) -> dict[str, Any]:
        first = self._topology.input_layers[0] if self._topology else None
        return {
            "name": self.name,
            "trainable": self.trainable,
            "input": first,
            "is_inferred": self._is_inferred,
            "layers": self.layers,
        }

    @classmethod
    def _rebuild(cls, description: dict[str, Any]) -> Self:
        model = cls(name=description["name"])
        model.__dict__["trainable"] = bool(description["trainable"])
        model._chain += description["layers"]
        if description["input"]:
            model._draw(description["input"].output, model._chain, is_inferred=description["is_inferred"])
        return model
