"""A model as one flat list of layer calls, and the reasons why some cannot be exported."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from ggnet import layers as L
from ggnet.base import tree
from ggnet.base.configurable import overridden
from ggnet.base.tree import Slot
from ggnet.base.watching import is_built_in
from ggnet.data.arrays import match
from ggnet.errors import ArgumentError
from ggnet.export.c.constants import WITH_MATRICES
from ggnet.export.c.loops import can_lower
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.axes import keeps_apart
from ggnet.graph.dtypes import EXACT, FLOAT, INT
from ggnet.graph.primitives import with_mask
from ggnet.graph.rewrites import Rewriter
from ggnet.graph.tensor import Tensor, ancestors, as_tensor, placeholder
from ggnet.layers.activation import activation_function
from ggnet.layers.recurrent import Looping, Recurrent
from ggnet.layers.remat import Remat
from ggnet.layers.structure import sublayers_of, title_of, walk
from ggnet.layers.symbolic import OpenShape, Spec, infer, symbol_of
from ggnet.models import Model
from ggnet.networks.runtime import is_drawn, wiring_of
from ggnet.networks.topology import slots_in

WINDOW_POOLING = L.MaxPooling1D, L.MaxPooling2D, L.AveragePooling1D, L.AveragePooling2D
GLOBAL_POOLING = (
    L.GlobalMaxPooling1D, L.GlobalMaxPooling2D, L.GlobalAveragePooling1D, L.GlobalAveragePooling2D, L.SequencePooling,
)  # fmt: skip


class Refusal(Exception):
    """A sentence about a layer."""


def refusal_error(model: Model, refusals: Sequence[str]) -> ArgumentError:
    lines = "".join(f"\n- {refusal}" for refusal in dict.fromkeys(refusals))
    return ArgumentError(f"{title_of(model)} cannot be exported as C, so no file was written.{lines}")


class End(NamedTuple):
    """An input or an output."""

    name: str
    slot: Slot
    #: An input's, without the batch.
    shape: OpenShape = ()
    #: What each number means, for a model that was fitted on a data frame.
    columns: Sequence[str] = ()


class Step(NamedTuple):
    """A call of a layer, or of a function of graph tensors. Its tensors are slots."""

    layer: Any
    path: str
    args: Any
    kwargs: Any
    outputs: list[Slot]

    @property
    def title(self) -> str:
        return f"{type(self.layer).__name__} {self.path!r}" if isinstance(self.layer, L.Layer) else self.path

    @property
    def inputs(self) -> list[Slot]:
        return list(dict.fromkeys(x for x in tree.leaves((self.args, self.kwargs)) if isinstance(x, Slot)))

    def argument(self, name: str) -> Any:
        """By its name in the layer's `call`."""
        if not isinstance(self.layer, L.Layer):
            return None
        return (dict(zip(inspect.signature(self.layer.call).parameters, self.args, strict=False)) | self.kwargs).get(
            name
        )

    def call(self, function: Callable[..., Any], tensors: dict[Slot, Tensor]) -> list[Tensor]:
        args, kwargs = tree.transform(lambda x: tensors[x] if isinstance(x, Slot) else x, (self.args, self.kwargs))
        return tree.leaves(function(*args, **kwargs))


@dataclass
class Flat:
    inputs: list[End] = field(default_factory=list)
    outputs: list[End] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    #: Each layer once, with its path.
    paths: dict[L.Layer, str] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)
    _slots: int = 0

    @classmethod
    def of(cls, model: Model) -> Self:
        self, wiring = cls(), wiring_of(model)
        for name, spec in zip(wiring.input_names, wiring.specs, strict=False):
            self.inputs.append(End(name, self.new_slot(), spec.shape[1:]))
            if None in spec.shape[2:]:
                self.refusals.append(f"Input {name!r} has the shape {spec.shape}, but only its length may be None.")
        outputs = self._inline(model, "", [end.slot for end in self.inputs], False)
        self.outputs = [End(name, slot) for name, slot in zip(wiring.output_names, outputs, strict=True)]
        self._drop_unused_steps()
        # The arrays and the report follow the order of the weights, and not that of the calls.
        self.paths = {layer: self.paths[layer] for layer in walk(model) if layer in self.paths} | self.paths
        for layer, path in self.paths.items():
            for name, values in layer.named_weights().items():
                if not np.isfinite(values).all():
                    self.refusals.append(f"The weight {f'{path}/{name}'!r} holds NaN or infinity.")
        return self

    def new_slot(self) -> Slot:
        self._slots += 1
        return Slot(self._slots)

    def _inline(self, model: Model, prefix: str, inputs: list[Slot], training: Any) -> list[Slot]:
        wiring, slots = wiring_of(model), list(inputs)
        for name in overridden(type(model), "call", *["predict_step"] * (not prefix)):
            self.refusals.append(f"{title_of(model)} has a `{name}` of its own, which has no C form.")
        specs: dict[Slot, Spec] = {}
        for number, (name, spec) in enumerate(zip(wiring.input_names, wiring.input_specs, strict=True)):
            # An id that is not whole is an error, as in `predict`.
            users = [step.layer for step in wiring.steps if number in slots_in(step)]
            is_id = spec.dtype == INT and any(isinstance(x, L.Embedding | Model) for x in users)
            if spec.dtype != FLOAT and not is_id:
                slots[number] = self.new_slot()
                self.steps.append(Step(f.cast, prefix + name, (inputs[number], spec.dtype), {}, [slots[number]]))

        def renamed(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            specs[slots[leaf.number]] = wiring.specs[leaf.number]
            return slots[leaf.number]

        for layer, args, kwargs, count in wiring.steps:
            while isinstance(layer, Remat):
                layer = layer.layer
            args, kwargs = tree.transform(renamed, (args, kwargs))
            step = Step(layer, prefix + layer.name, args, kwargs, [self.new_slot() for _ in range(count)])
            in_training = training if step.argument("training") is None else step.argument("training")
            if isinstance(layer, Model) and is_drawn(layer):
                slots += self._inline(layer, f"{step.path}/", self._nested_inputs(step), in_training)
                continue
            step = step._replace(path=self.paths.setdefault(layer, step.path))
            specs.update(zip(step.outputs, wiring.specs[len(slots) :], strict=False))
            if why := _why_refused(step, specs, in_training):
                self.refusals.append(f"{step.title} {why}")
            self.steps.append(step)
            slots += step.outputs
        return [slots[slot.number] for slot in tree.leaves(wiring.outputs)]

    def _nested_inputs(self, step: Step) -> list[Slot]:
        names, mask = wiring_of(step.layer).input_names, step.argument("mask")
        inputs = tree.leaves(match(step.args[0], names, "inputs", "input"))
        if mask is None:
            return inputs
        masks = tree.leaves(match(mask, names, "mask", "input"))
        outputs = [self.new_slot() for _ in inputs]
        self.steps.append(Step(_with_masks, f"the mask of {step.title}", (inputs, masks), {}, outputs))
        return outputs

    def _drop_unused_steps(self) -> None:
        """Those behind an output of a nested model that nothing reads."""
        needed, kept = {end.slot for end in self.outputs}, []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                kept.append(step)
        self.steps = kept[::-1]
        self.paths = {step.layer: step.path for step in self.steps if isinstance(step.layer, L.Layer)}


def _with_masks(inputs: Sequence[Tensor], masks: Sequence[Any]) -> list[Tensor]:
    return [with_mask(x, None if mask is None else as_tensor(mask)) for x, mask in zip(inputs, masks, strict=True)]


def _why_refused(step: Step, specs: dict[Slot, Spec], training: Any) -> str | None:
    layer = step.layer
    # Of ggnet's own layers, the graph alone decides. It would unroll a recurrence that `calls` has no loop for.
    activations = [getattr(layer, name, None) for name in ("activation", "recurrent_activation")]
    lacks_loop = isinstance(layer, Looping) and not isinstance(layer, WITH_MATRICES)
    if not is_built_in(type(layer)) or lacks_loop or any(x not in activations for x in sublayers_of(layer)):
        return "is not among the layers that have a C form."
    if getattr(layer, "stateful", False):
        return "is stateful. Export it without: the frame function carries the state."
    if isinstance(layer, L.Embedding) and layer.input_dim > EXACT:
        return f"has more than {EXACT:,} ids, and the C code holds an id in a float."
    is_random = any(getattr(layer, rate, 0) for rate in ("rate", "stddev", "dropout", "recurrent_dropout"))
    if training and (is_random or (isinstance(layer, L.BatchNormalization) and layer.trainable)):
        return "is called with training=True, and the C code only predicts."

    def probe(*tensors: Tensor) -> list[Tensor]:
        trace.current().training = False
        inputs = [*tensors, *(x.mask for x in tensors if x.mask is not None)]
        outputs = results = step.call(layer, dict(zip(step.inputs, tensors, strict=True)))
        if isinstance(layer, WITH_MATRICES):
            # These have graphs of their own, in which only the activations can be a user's.
            shape = outputs[0].shape
            inputs = [placeholder((shape[0], shape[-1]) if isinstance(layer, Recurrent) else shape)]
            outputs = [activation_function(one)(inputs[0]) for one in activations]
        given = set(inputs)
        if not all(can_lower(x.op) or x in given for x in ancestors(Rewriter()(outputs))):
            raise Refusal("uses random numbers or another op that has no C form.")
        if not (inputs[0].ndim and keeps_apart(inputs, outputs, 0)):
            raise Refusal("works across the rows of a batch, and the C code runs one row.")
        return results

    try:
        found = infer(probe, [symbol_of(specs[slot], layer) for slot in step.inputs], {})
    except Refusal as refusal:
        return str(refusal)
    if any(specs[slot].shape[1:] != y.shape[1:] for slot, y in zip(step.outputs, found, strict=False)):
        return "gives other shapes in prediction than the model was drawn with."
    return None
