"""A functional model that is drawn for you, one layer after another."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from ggnet.base import checks, tree
from ggnet.errors import ArgumentError, ArgumentTypeError, StateError
from ggnet.graph.dtypes import EXACT, FLOAT, INT
from ggnet.layers.embedding import Embedding
from ggnet.layers.input import InputLayer
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import open_shape
from ggnet.layers.structure import host_types_of, title_of, walk
from ggnet.layers.symbolic import Spec, Symbol
from ggnet.models import pipes
from ggnet.models.functional import Functional
from ggnet.models.model import Model
from ggnet.networks.preprocessor import preprocessor_of, set_preprocessor
from ggnet.networks.topology import Topology, input_like, require_distinct_names


def _type_for(first: Layer) -> str | None:
    """That of the input, where floats will not do."""
    if types := host_types_of(first):
        return types[0]
    return INT if isinstance(first, Embedding) and first.input_dim > EXACT else None


class Sequential(Functional):
    """A chain of layers, each with one input and one output.

    `model >> layer` is a new Sequential that shares the layers. A pipe of several steps counts as one model, and has
    the name of the Sequential that starts it.

    Args:
        layers: The layers in order. Without a `gg.Input` first, the model is built when it first sees data.
        trainable: False freezes all of them.
        name: None gives an automatic one.

    Example:
        >>> model = gg.Sequential([gg.Input((4,)), L.Dense(8, "relu")]) >> L.Dense(1)
        >>> model.predict(np.ones((5, 4))).shape
        (5, 1)
    """

    _takes_list = False
    name: Any = pipes.NameOnFirstUse()

    def __init__(self, layers: Iterable[Any] | None = None, trainable: bool = True, name: str | None = None) -> None:
        if not isinstance(layers, Iterable | None) or isinstance(layers, Symbol | str | np.ndarray):
            raise ArgumentTypeError(f"Sequential: `layers` must be a list of layers, got {layers!r:.100}.")
        super().__init__(trainable=trainable, name=name)
        self._chain: list[Layer] = []
        #: Those that its layers have had, so that `add` need not look at each layer.
        self._layer_names: set[str] = set()
        #: The input's shape came from data, so only the layers can say what other lengths they take.
        self._is_inferred = False
        for layer in layers or ():
            self.add(layer)
        if type(self) is Sequential:
            pipes.start(self)

    def _connect(self, inputs: Any, outputs: Any) -> None:
        """`add` does that."""

    @property
    def _io_signature(self) -> Topology | None:
        """Found on first use, and not for each layer that is added."""
        if self._topology is None and self._symbols:
            self._topology = Topology(*self._symbols)
            self._open_lengths()
        return self._topology

    def _open_lengths(self) -> None:
        if self._topology and self._is_inferred and len(shape := self.input.shape) > 2:
            self._topology.accepted = [(None,) * (len(shape) - 1) + shape[-1:]]

    def _sublayers(self) -> list[Layer]:
        return self._with_attribute_layers(self._chain)

    @property
    def layers(self) -> list[Layer]:
        """The layers, without the input."""
        return list(self._chain)

    def add(self, layer: Any) -> None:
        """Appends `layer`. The first may be a `gg.Input`."""
        if isinstance(layer, Symbol) and isinstance(layer.call.layer, InputLayer):
            layer = layer.call.layer
        if not isinstance(layer, Layer):
            hint = " Call the class to make one." if isinstance(layer, type) else ""
            raise ArgumentTypeError(f"Sequential takes layers, got {layer!r:.100}.{hint}")
        if isinstance(layer, InputLayer):
            if self._chain or self.built:
                raise ArgumentError(f"{title_of(self)}: an Input can only come first.")
            return self._draw(layer.output, [])
        if self in walk(layer):
            raise ArgumentError(f"{title_of(self)} cannot contain itself.")
        if layer.name in self._layer_names:
            require_distinct_names([*([self.input.call.layer] if self.built else []), *self._chain, layer])
        if self.built:
            self._draw(self.input, [layer], self.output)
        elif not self._chain and isinstance(layer, Functional) and layer.built and len(layer.inputs) == 1:
            self._draw(input_like(layer.inputs[0]).output, [layer], is_inferred=True)
        elif not self._chain and layer.input_shape is not None and not isinstance(layer, Model):
            self._draw(InputLayer(layer.input_shape, dtype=_type_for(layer)).output, [layer])
        # A first model's weights mean nothing without the preprocessor that they were trained under.
        source = layer if not self._chain and isinstance(layer, Model) else self
        self._chain.append(layer)
        self._layer_names.add(layer.name)
        self._keep_preprocessor_of(source)
        if not self.trainable:
            layer.trainable = False

    def pop(self) -> Layer:
        """Remove the last layer, and return it."""
        if not self._chain:
            raise StateError(f"{title_of(self)} has no layer to remove.")
        layer = self._chain.pop()
        self._keep_preprocessor_of(self)
        if self.built:
            self._draw(self.input, self._chain)
        return layer

    def _keep_preprocessor_of(self, model: Model) -> None:
        """For the inputs only, because the last layer changes."""
        set_preprocessor(self, (known := preprocessor_of(model)) and known.for_inputs_only())

    def build(self, input_shape: Any) -> None:
        """Makes the weights for inputs of `input_shape`, which includes the batch."""
        shape = checks.checked(title_of(self), "input_shape", input_shape, open_shape)
        if not self.built:
            if not self._chain:
                raise StateError(f"{title_of(self)} has no layers.")
            self._build_for(Spec(shape, None, _type_for(self._chain[0]) or FLOAT))

    def _build_for(self, shapes: Any) -> None:
        if not isinstance(shapes, Spec):
            return self.build(shapes)
        first = InputLayer(shapes.shape[1:], dtype=None if shapes.dtype == FLOAT else shapes.dtype)
        self._draw(first.output, self._chain, is_inferred=True)

    def _unbuild(self) -> None:
        super()._unbuild()
        self.__dict__.update(_topology=None, _symbols=None, _is_inferred=False, input_shape=None)

    def _draw(self, first: Symbol, layers: Iterable[Layer], last: Any = None, is_inferred: bool = False) -> None:
        last = first if last is None else last
        for layer in layers:
            last = layer(last)
            if len(tree.leaves(last)) > 1:
                raise ArgumentError(f"{title_of(layer)} has several outputs, so it needs a functional gg.Model.")
        self._set_ends(first, last)
        self._is_inferred |= is_inferred
        self._layer_names.add(first.name)

    def __rshift__(self, layer: Any) -> "Sequential":
        longer = pipes.next_model(self, Sequential)
        longer._chain += self._chain
        longer._layer_names |= self._layer_names
        set_preprocessor(longer, preprocessor_of(self))
        if self.built:
            longer._draw(self.input, [], self.output, self._is_inferred)
        longer.add(layer)
        return longer

    def _drawing(self) -> dict[str, Any]:
        first = self.input.call.layer if self.built else None
        return {
            "name": self.name,
            "trainable": self.trainable,
            "input": first,
            "is_inferred": self._is_inferred,
            "layers": self.layers,
        } | self._other_arguments()

    @classmethod
    def _redraw(cls, description: dict[str, Any]) -> Self:
        model = pipes.settled(cls(name=description["name"], **description.get("arguments", {})))
        model.__dict__["trainable"] = bool(description["trainable"])
        model._chain += description["layers"]
        model._layer_names |= {layer.name for layer in model._chain}
        if description["input"]:
            model._draw(description["input"].output, model._chain, is_inferred=description["is_inferred"])
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name} | super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._layer_names = {layer.name for layer in self._chain}
        self._open_lengths()
