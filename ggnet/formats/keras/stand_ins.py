"""Layers that Keras lacks, drawn again with those that it has."""

import inspect
from collections.abc import Callable
from typing import Any

from ggnet import layers as L
from ggnet import ops
from ggnet.base import tree
from ggnet.base.configurable import BUILT_IN
from ggnet.errors import GgnetError
from ggnet.formats.blame import MALFORMED
from ggnet.formats.keras.objects import Unsupported
from ggnet.graph.variable import Variable
from ggnet.layers.symbolic import Spec
from ggnet.networks.topology import Step

#: The model's own weight for each of a stand-in's.
Originals = dict[Variable, Variable]


def _transformer(block: Any, x: Any, _: Originals) -> Any:
    h = block.attention_norm(x)
    x = x + block.residual_dropout(block.attention(h, h, use_causal_mask=block.causal))
    return x + block.residual_dropout(block.ff_out(block.ff_in(block.ff_norm(x))))


def _positions(layer: Any, x: Any, originals: Originals) -> Any:
    weight = layer.embeddings
    rules = {"embeddings_regularizer": weight.regularizer, "embeddings_constraint": weight.constraint}
    table = L.Embedding(*weight.shape, **rules, trainable=layer.trainable, name="table")
    rows = table(ops.cumsum(ops.ones_like(x[:, :, 0]), 1) - 1)
    originals[table.embeddings] = weight
    return x + rows


def _pooling(layer: Any, x: Any, _: Originals) -> Any:
    return ops.max(x, 1) if layer.mode == "max" else x[:, 0 if layer.mode == "first" else -1]


def _lambda(layer: Any, x: Any, _: Originals) -> Any:
    if layer.mask is not None or {"mask", "training"} & {*inspect.signature(layer.function).parameters}:
        raise Unsupported("A function that depends on the mask or on `training` cannot be drawn.")
    return layer.function(x, **layer.arguments or {})


_DRAWINGS: dict[type, Callable[[Any, Any, Originals], Any]] = {
    L.Lambda: _lambda,
    L.PositionalEmbedding: _positions,
    L.SequencePooling: _pooling,
    L.TransformerBlock: _transformer,
}
#: They cannot be written as they are.
LACKING = L.GatedDeltaNet, *_DRAWINGS


def stand_in(steps: list[Step], specs: list[Spec], originals: Originals) -> Any:
    """What Keras gets for the layer that these steps call. Mostly, that is the layer itself."""
    layer = steps[0].layer
    if type(layer) is L.Equalization:
        # Drawn by itself, Keras's gives back its input's own symbol, which makes a cycle.
        return L.Pipeline([layer], name=layer.name)
    if (draw := _DRAWINGS.get(type(layer))) is None:
        return layer
    common: dict[str, Any] = {"name": layer.name, "activity_regularizer": layer.activity_regularizer}
    if isinstance(layer, L.SequencePooling) and layer.mode == "mean":
        return L.GlobalAveragePooling1D(**common)
    given = [tree.transform(lambda x: specs[x.number] if isinstance(x, tree.Slot) else x, step.args) for step in steps]
    if any(step.kwargs for step in steps) or layer.activity_regularizer or any(x != given[0] for x in given):
        raise Unsupported("Keras lacks it. It can be drawn only for one plain input, with no activity regularizer.")
    if len(given[0]) > 1 or not all(isinstance(x, Spec) and not x.mask_shape for x in tree.leaves(given[0])):
        raise Unsupported("Keras lacks it, and its layers would treat the padding mask otherwise.")
    inputs = tree.transform(lambda x: L.Input(x.shape[1:], dtype=x.dtype), given[0][0])
    try:
        model = BUILT_IN["layer.Model"](inputs, draw(layer, inputs, originals), name=layer.name)
    except Unsupported:
        raise
    except (GgnetError, *MALFORMED) as error:
        raise Unsupported(f"Keras lacks it, and it cannot be drawn with symbolic tensors: {error!s:.200}") from None
    if not {originals.get(x, x) for x in model.weights} <= {*layer.weights}:  # type: ignore[attr-defined]
        raise Unsupported("Its function uses a layer that it does not hold.")
    return model
