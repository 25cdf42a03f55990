"""A model that is drawn as a graph of layers."""

import inspect
from collections.abc import Iterable
from typing import Any, Self

from ggnet.base import seeds, tree
from ggnet.base.configurable import Computed, Configurable, overridden
from ggnet.base.watching import is_built_in
from ggnet.data.arrays import match
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph.dtypes import INT, STRING
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Tensor, as_tensor, exact
from ggnet.layers.input import InputLayer
from ggnet.layers.layer import Layer
from ggnet.layers.symbolic import OpenShape, Spec, Symbol, symbols_in
from ggnet.models.model import HOOKS, Model
from ggnet.networks.preprocessor import preprocessor_of, set_preprocessor
from ggnet.networks.runtime import signature_of, wiring_of
from ggnet.networks.topology import Step, Topology, normal_form, run_steps, slots_in


def _converted(x: Tensor, spec: Spec) -> Tensor:
    """Integers that int32 cannot hold stay floats, as in `predict`."""
    if spec.dtype == STRING:
        return x
    return exact(x) if spec.dtype == INT and "whole" in x.attrs else f.cast(x, spec.dtype)


def _of_rank(x: Tensor, shape: OpenShape) -> Tensor:
    """As in `predict`, a last axis of size 1 may be added or dropped."""
    if x.ndim == len(shape) - 1 and shape[-1] == 1:
        return f.expand_dims(x, -1)
    return f.squeeze(x, -1) if x.ndim == len(shape) + 1 and x.shape[-1] == 1 else x


class Functional(Model):
    """What `Model(inputs, outputs)` makes."""

    _known_as = "Model"
    _is_drawn = True
    #: The symbolic inputs and outputs, and the steps between them.
    _symbols: Any = None
    _topology: Topology | None = None

    def _connect(self, inputs: Any, outputs: Any) -> None:
        ends = normal_form(inputs, "inputs"), normal_form(outputs, "outputs")
        self._set_ends(*ends, Topology(*ends))
        set_preprocessor(self, self._inherited_preprocessor())
        if not self.trainable:
            self.trainable = False

    def _set_ends(self, inputs: Any, outputs: Any, topology: Topology | None = None) -> None:
        shape = tree.transform(lambda symbol: symbol.shape, inputs)
        vars(self).update(_symbols=(inputs, outputs), _topology=topology, input_shape=shape, built=True)
        if isinstance(inputs, Symbol) and isinstance(inputs.call.layer, InputLayer):
            inputs.call.models[id(self)] = self
        self._count_edit()

    def _inherited_preprocessor(self) -> Any:
        """That of a model that this new one is cut from or drawn around. Its weights mean nothing without it."""
        if len(inputs := self.inputs) > 1 or inputs[0].ndim != 2:
            return None
        for other in list(inputs[0].call.models.values()):
            if (theirs := preprocessor_of(other)) and not set(other.weights).isdisjoint(self.weights):
                return theirs.lent([x.key for x in other.outputs] == [x.key for x in self.outputs])
        steps = wiring_of(self).steps
        first = [step.layer for step in steps if 0 in slots_in(step)]
        theirs = preprocessor_of(first[0]) if len(first) == 1 and isinstance(first[0], Model) else None
        return theirs and theirs.lent(len(steps) == len(self.outputs) == 1)

    @property
    def _io_signature(self) -> Topology | None:
        return self._topology

    def _sublayers(self) -> list[Layer]:
        return self._with_attribute_layers(wiring_of(self).layers)

    def _with_attribute_layers(self, drawn: Iterable[Layer]) -> list[Layer]:
        """A subclass's own steps may use layers that are no part of its graph."""
        return list(dict.fromkeys([*drawn, *(() if is_built_in(self._saved_class()) else Layer._sublayers(self))]))

    def build(self, input_shape: Any) -> None:
        """Makes the weights for inputs of `input_shape`, which includes the batch.

        A functional model has them already, since it is built as it is drawn.
        """

    def _build_for(self, shapes: Any) -> None:
        self.build(shapes)

    def _end(self, side: int) -> Any:
        return self._symbols[side] if self._symbols else signature_of(self)  # which raises

    @property
    def input(self) -> Any:
        """The symbolic input, or the list or dict of them."""
        return self._end(0)

    @property
    def output(self) -> Any:
        """The symbolic output, or the list or dict of them."""
        return self._end(1)

    @Computed
    def output_names(self) -> list[str]:
        """The names by which `compile` and `fit` know the outputs."""
        return list(signature_of(self).output_names)

    def call(self, inputs: Any, mask: Any = None) -> Any:
        """Computes the outputs for `inputs`, nested as the model's are. A subclass may define its own.

        `mask` has a padding mask for each input, in place of those that they carry.
        """
        wiring = wiring_of(self)
        values = tree.leaves(match(inputs, wiring.input_names, "inputs", "input"))
        masks, values = [x.mask for x in values], list(map(_of_rank, values, wiring.accepted))
        if [x.ndim for x in values] != [len(shape) for shape in wiring.accepted]:
            raise ShapeError(f"Its inputs have the shapes {', '.join(map(str, wiring.accepted))}.")
        if mask is not None:
            masks = [
                x if x is None else as_tensor(x) for x in tree.leaves(match(mask, wiring.input_names, "mask", "input"))
            ]
        return wiring.run(list(map(with_mask, map(_converted, values, wiring.input_specs), masks)))

    def _saved_class(self) -> type[Configurable]:
        """A file needs nothing of a subclass that is only a way of drawing the layers."""
        if is_built_in(type(self)) or overridden(type(self), *HOOKS):
            return type(self)
        return next(cls for cls in type(self).__mro__ if is_built_in(cls))

    def _is_saved_as_graph(self) -> bool:
        """False for a subclass with code of its own whose `__init__` does the drawing."""
        if is_built_in(self._saved_class()) or not overridden(type(self), "__init__"):
            return True
        parameters = inspect.signature(type(self).__init__).parameters
        return "inputs" in parameters or any(x.kind is x.VAR_POSITIONAL for x in parameters.values())

    def _describe(self) -> dict[str, Any]:
        return self._drawing() if self._is_saved_as_graph() else super()._describe()

    def _drawing(self) -> dict[str, Any]:
        wiring = wiring_of(self)
        inputs, steps = tree.refill(wiring.inputs, wiring.input_layers), [list(step[:3]) for step in wiring.steps]
        return {
            "name": self.name,
            "trainable": self.trainable,
            "inputs": inputs,
            "steps": steps,
            "outputs": wiring.outputs,
        } | self._other_arguments()

    def _other_arguments(self) -> dict[str, Any]:
        """Those of a subclass with code of its own, beside what it is drawn from."""
        given = {} if is_built_in(self._saved_class()) else vars(self)["_own_arguments"]
        others = {
            name: x for name, x in given.items() if name not in ("inputs", "outputs", "layers", "name", "trainable")
        }
        return {"arguments": others} if others else {}

    @classmethod
    def _redraw(cls, description: dict[str, Any]) -> Self:
        inputs = tree.transform(lambda layer: layer.output, description["inputs"])
        outputs = run_steps([Step(*step) for step in description["steps"]], tree.leaves(inputs), description["outputs"])
        model = cls(inputs, outputs, name=description["name"], **description.get("arguments", {}))
        # Not through the setter, which would reach the layers: each has its own mark.
        model.__dict__["trainable"] = bool(description["trainable"])
        return model

    def __getstate__(self) -> dict[str, Any]:
        # The symbols form a chain too deep to pickle; running the steps makes them again.
        given = {name: x for name, x in vars(self)["_own_arguments"].items() if not symbols_in(x)}
        return super().__getstate__() | {"_symbols": None, "_topology": self._io_signature, "_own_arguments": given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if wiring := self._topology:
            inputs = [layer.output for layer in wiring.input_layers]
            with seeds.restoring():
                self._set_ends(tree.refill(wiring.inputs, inputs), wiring.run(inputs), wiring)
            wiring.set_specs(*self._symbols)
