"""The order in which Keras would list a model's layers, and so number their weights.

It is ggnet's order, except that Keras also draws the ops that compute padding masks, and these can put
a layer farther from the outputs.
"""

import functools
import inspect
from typing import Any

from ggnet import layers as L
from ggnet.base import tree
from ggnet.base.configurable import BUILT_IN
from ggnet.base.tree import Slot
from ggnet.graph.dtypes import FLOAT
from ggnet.layers.merging import Merge
from ggnet.layers.operation import Operation
from ggnet.layers.symbolic import Call, Spec, Symbol, symbols_in
from ggnet.networks.network import Network
from ggnet.networks.runtime import wiring_of
from ggnet.networks.topology import Topology


def _op(*inputs: Any) -> Any:
    """Only its place in the graph matters."""
    return Call(Operation("abs", name="mask"), inputs, {}, Spec(())).outputs


def _output_mask(layer: L.Layer, inputs: list[Symbol], masks: list[Any]) -> Any:
    if isinstance(layer, L.Embedding):
        return _op(*inputs)
    if isinstance(layer, L.Masking):
        return _op(_op(*inputs))
    if isinstance(layer, Network | L.RMSNormalization) or all(mask is None for mask in masks):
        return None
    if isinstance(layer, L.Concatenate):
        pairs = zip(inputs, masks, strict=True)
        return _op(_op(*(_op(x) if mask is None else _op(_op(mask), _op(x)) for x, mask in pairs)))
    if isinstance(layer, Merge):
        return None if any(mask is None for mask in masks) else functools.reduce(_op, masks)
    return masks[0]


def layers_of(model: Network) -> list[L.Layer]:
    wiring = wiring_of(model)
    if isinstance(model, BUILT_IN["layer.Sequential"]) or not any(spec.mask_shape for spec in wiring.specs):
        return model.layers
    values = [Call(layer, (), {}, Spec(())).outputs for layer in wiring.input_layers]
    masks: dict[Symbol, Any] = {}

    def fetch(leaf: Any) -> Any:
        return values[leaf.number] if isinstance(leaf, Slot) else leaf

    for layer, *arguments, count in wiring.steps:
        args, kwargs = tree.transform(fetch, arguments)
        inputs = symbols_in(args[:1])
        given: list[Any] = symbols_in(kwargs.get("mask")) or [masks.get(x) for x in inputs]
        takes_mask = "mask" in inspect.signature(layer.call).parameters and not isinstance(layer, Merge)
        # Keras notes the mask only where it has not copied the arguments, which it does for all but the plainest call.
        first = arguments[0][0] if args else None
        is_plain = (
            not kwargs and len(args) == 1 and isinstance(first, Slot) and wiring.specs[first.number].dtype == FLOAT
        )
        if takes_mask and (is_plain or (isinstance(layer, Network) and len(inputs) == len(symbols_in((args, kwargs))))):
            kwargs["mask"] = given
        for output in Call(layer, args, kwargs, [Spec(())] * count).outputs:
            if wiring.specs[len(values)].mask_shape:
                masks[output] = _output_mask(layer, inputs, given)
            values.append(output)
    return Topology(*tree.transform(fetch, (wiring.inputs, wiring.outputs))).layers
