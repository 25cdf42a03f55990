"""Finds where one of ggnet's deliberate differences from Keras could change a loaded model's predictions."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from ggnet import layers as L
from ggnet.base.tree import Slot
from ggnet.graph.dtypes import AS_IN_KERAS
from ggnet.graph.shaping import axes_of
from ggnet.layers.attending import Heads
from ggnet.layers.operation import Operation
from ggnet.layers.recurrent import Looping
from ggnet.layers.structure import sublayers_of, title_of
from ggnet.networks.network import Network
from ggnet.networks.runtime import is_drawn, wiring_of
from ggnet.networks.topology import Step, Topology, slots_in

_RECURRENT = Looping, L.Bidirectional
#: What holds at padded steps cannot reach other steps through the first, and ends at the second.
_STEPWISE = L.Activation, L.Add, L.Dense, L.Dropout, L.LayerNormalization, Heads, L.ReLU
_SKIPS_PADDING = L.GlobalAveragePooling1D, *_RECURRENT

_EMPTY_QUERY = "gives its output's bias for a query with nothing to attend to, where Keras's result varies by backend."
_INNER_AXIS = "scales along its `axis`, where Keras scales along the last axes."
_GIVEN_STATE = "skips padding, which Keras does not when given `initial_state`. Padded rows differ."


def _arguments(step: Step) -> dict[str, Any]:
    return dict(zip(inspect.signature(step.layer.call).parameters, step.args, strict=False), **step.kwargs)


def _is_masked(wiring: Topology, step: Step) -> bool:
    return any(wiring.specs[slot].mask_shape for slot in slots_in(step))


def _first_output(wiring: Topology, index: int) -> int:
    return len(wiring.input_layers) + sum(step.output_count for step in wiring.steps[:index])


def _padding_shows(wiring: Topology, start: int) -> bool:
    """Whether the values at padded steps of the output of step `start` can reach an output of the model."""
    touched: set[int] = set()
    slot = len(wiring.input_layers)
    for index, step in enumerate(wiring.steps):
        outputs = range(slot, slot := slot + step.output_count)
        met = touched.intersection(slots_in(step))
        if met and not (isinstance(step.layer, _STEPWISE + _SKIPS_PADDING) and wiring.specs[min(met)].mask_shape):
            return True
        if index == start or (met and isinstance(step.layer, _STEPWISE)):
            touched.update(outputs)
    return bool(touched.intersection(slots_in(Step(wiring.steps[start].layer, wiring.outputs, {}))))


def _of_step(wiring: Topology, index: int, is_masked: bool, is_nested: bool) -> str | None:
    step = wiring.steps[index]
    layer, given = step.layer, _arguments(step)
    if isinstance(layer, Heads):
        if layer.dropout or given.get("return_attention_scores"):
            return None  # Keras then computes as ggnet does
        explicit = given.get("attention_mask")
        if isinstance(explicit, Slot) or (isinstance(explicit, np.ndarray) and not np.all(explicit.any(-1))):
            return f"{_EMPTY_QUERY} Predictions differ if `attention_mask` hides every key from a query."
        if is_masked and (is_nested or _padding_shows(wiring, index)):
            return f"{_EMPTY_QUERY} Its outputs at padded steps differ."
    reads_backwards = getattr(getattr(layer, "forward_layer", layer), "go_backwards", False)
    if reads_backwards and wiring.specs[_first_output(wiring, index)].mask_shape:
        return "reverses the padding mask with its outputs, which Keras does not. Padded rows differ."
    if isinstance(layer, L.RMSNormalization):
        rank = len(wiring.specs[_first_output(wiring, index)].shape)
        if min(axes := axes_of(layer.axis, rank)) + len(axes) < rank:
            return f"{_INNER_AXIS} Predictions differ."
    if not is_masked or given.get("mask") is not None:
        return None
    if isinstance(layer, L.RMSNormalization):
        return "keeps the padding mask, which Keras drops. Later layers skip the padding that they saw in Keras."
    if isinstance(layer, L.Softmax):
        return "passes the padding mask on, where Keras applies it to the classes. Padded rows differ."
    if isinstance(layer, _RECURRENT) and given.get("initial_state") is not None:
        return _GIVEN_STATE
    return None


def _in_model(model: Network, gets_mask: bool, is_nested: bool) -> Iterator[str]:
    wiring = wiring_of(model)
    yield from _of_inputs(model)
    for index, step in enumerate(wiring.steps):
        is_masked = gets_mask or _is_masked(wiring, step)
        if why := _of_step(wiring, index, is_masked, is_nested):
            yield f"{title_of(step.layer)} {why}"
        yield from _inside(step.layer, is_masked)


def _counts_from_the_end(axis: Any) -> bool:
    return sorted(np.ravel(axis)) == list(range(-np.size(axis), 0))


def _inside(layer: L.Layer, gets_mask: bool, is_nested: bool = True) -> Iterator[str]:
    if isinstance(layer, Network) and is_drawn(layer):
        yield from _in_model(layer, gets_mask, is_nested) if layer.built else ()
        return
    # TimeDistributed keeps a mask of steps to itself.
    gets_mask = gets_mask and not isinstance(layer, L.TimeDistributed)
    for inner in sublayers_of(layer):
        if gets_mask and isinstance(inner, Heads | L.RMSNormalization | L.Softmax):
            yield f"{title_of(inner)} in {title_of(layer)} may treat padding otherwise than in Keras."
        if isinstance(inner, L.RMSNormalization) and not _counts_from_the_end(inner.axis):
            yield f"{title_of(inner)} in {title_of(layer)} {_INNER_AXIS} Predictions differ unless they are the same."
        yield from _inside(inner, gets_mask)


def _of_inputs(model: Network) -> Iterator[str]:
    wiring = wiring_of(model)

    def is_indifferent(layer: L.Layer) -> bool:
        """An Embedding raises for anything but whole numbers."""
        if isinstance(layer, Network) and is_drawn(layer):
            return all(is_indifferent(x.layer) for x in wiring_of(layer).steps if 0 in slots_in(x))
        return isinstance(layer, L.Embedding) or (isinstance(layer, Operation) and layer.function == "not_equal")

    for slot, layer in enumerate(wiring.input_layers):
        users = (step.layer for step in wiring.steps if slot in slots_in(step))
        if layer.dtype not in (*AS_IN_KERAS, "string") and not all(map(is_indifferent, users)):
            yield (
                f"The input {layer.name!r} is {layer.dtype} in Keras and int32 in ggnet. "
                f"Predictions differ where {layer.dtype} would wrap a value."
            )


def found_in(model: Network, is_keras_2: bool) -> list[str]:
    found = dict.fromkeys(_inside(model, False, is_nested=False))
    return [why for why in found if not (is_keras_2 and why.endswith(_GIVEN_STATE))]
