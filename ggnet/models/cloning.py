"""New models from the architecture of others."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from ggnet.base import checks, tree
from ggnet.base.codec import Decoder, Encoder
from ggnet.base.custom_objects import known_objects
from ggnet.errors import ArgumentError, FileFormatError
from ggnet.layers.adapters import copy_adapters
from ggnet.layers.layer import Layer
from ggnet.layers.operation import Operation
from ggnet.layers.structure import title_of
from ggnet.models import pipes
from ggnet.models.model import Model
from ggnet.models.sequential import Sequential
from ggnet.networks.network import a_model
from ggnet.networks.preprocessor import preprocessor_of, set_preprocessor
from ggnet.networks.runtime import is_drawn, wiring_of
from ggnet.networks.topology import run_steps

__all__ = ["clone_model", "model_from_json"]


def _anew(value: Any) -> Any:
    description = (encode := Encoder())(value)
    return Decoder(encode.custom_objects)(description)


def _whole_clone(model: Model) -> Model:
    clone: Model = _anew(model)
    if any(weight.adapter for weight in model.weights):
        copy_adapters(model, clone)
        for ours, theirs in zip(clone.weights, model.weights, strict=True):
            ours.trainable = theirs.trainable
    # A tokenizer belongs to the architecture, where a frame's encoding is learnt.
    if hasattr(preprocessor := preprocessor_of(model), "labels"):
        set_preprocessor(clone, preprocessor)
    return clone


def clone_model(
    model: Model,
    input_tensors: Any = None,
    clone_function: Callable[[Layer], Layer] | None = None,
    call_function: Callable[..., Any] | None = None,
    recursive: bool = False,
) -> Model:
    """A model with the same architecture and new weights.

    Args:
        model: Any model. The other arguments need a functional or Sequential one.
        input_tensors: Symbolic inputs to draw it from, in place of new ones.
        clone_function: Takes a layer, and gives the layer that takes its place.
        call_function: `call_function(layer, *args, **kwargs)` calls that new layer.
        recursive: Whether those two also get the layers of nested models.
    """
    checks.checked("clone_model", "model", model, a_model)
    if input_tensors is clone_function is call_function is None:
        return _whole_clone(model)
    if not is_drawn(model):
        raise ArgumentError(f"{title_of(model)} is no graph of layers, so clone_model takes no other arguments for it.")

    @functools.cache
    def twin(layer: Layer) -> Any:
        if recursive and isinstance(layer, Model) and is_drawn(layer):
            return clone_model(layer, None, clone_function, call_function, True)
        return (clone_function if clone_function and not isinstance(layer, Operation) else _anew)(layer)

    if isinstance(model, Sequential) and call_function is None:
        given = tree.leaves(input_tensors) if input_tensors is not None else []
        first = given or ([_anew(model.input.call.layer)] if model.built else [])
        return pipes.settled(Sequential([*first, *map(twin, model.layers)], name=model.name))
    wiring = wiring_of(model)
    inputs = [_anew(x).output for x in wiring.input_layers]
    if input_tensors is not None:
        inputs = tree.leaves(tree.with_sorted_keys(input_tensors))
        if len(inputs) != len(wiring.input_layers):
            raise ArgumentError(f"{title_of(model)} has {len(wiring.input_layers)} inputs, got {len(inputs)}.")
    callers: Any = (
        functools.partial(call_function, twin(x.layer)) if call_function else twin(x.layer) for x in wiring.steps
    )
    steps = [step._replace(layer=caller) for step, caller in zip(wiring.steps, callers, strict=True)]
    return Model(tree.refill(wiring.inputs, inputs), run_steps(steps, inputs, wiring.outputs), name=model.name)


def model_from_json(json_string: str | bytes, custom_objects: Mapping[str, Any] | None = None) -> Model:
    """A model with new weights, from the `json_string` that `to_json` gave in ggnet or in Keras.

    No code from it runs: `custom_objects` has your own classes and functions by name.
    """
    try:
        config = json.loads(json_string)
    except (ValueError, TypeError, RecursionError) as error:
        raise FileFormatError(f"model_from_json needs the text of a model's `to_json`: {error}.") from None
    if isinstance(config, dict) and config.keys() & {"class", "custom_class"}:
        return Model.from_config(config, custom_objects)
    from ggnet.formats.keras import reading

    return reading.model_from_config(config, known_objects(custom_objects))  # type: ignore[return-value]
