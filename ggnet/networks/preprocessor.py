"""Which data goes through a model's encoding, and which encoding a model has. `frames` does the work, with pandas."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ggnet.base.warning import warn
from ggnet.data.arrays import as_pandas, is_frame, select
from ggnet.errors import ArgumentTypeError
from ggnet.networks.topology import slots_in

if TYPE_CHECKING:
    from ggnet.models.model import Model

_MOST_INPUTS = 100


def lone(value: Any, names: Sequence[str]) -> Any:
    """For a model with one input or output: the table or array that a list or a dict holds for it."""
    items = list(value.values()) if isinstance(value, Mapping) and list(value) == list(names) else value
    return items[0] if isinstance(items, list | tuple) and len(items) == 1 and hasattr(items[0], "shape") else value


def frame_in(model: "Model", x: Any) -> Any:
    """The frame, of any library, that `x` is or holds for the model's one input; or None."""
    x = lone(x, model._wiring.input_names if model.built else ())
    return x if is_frame(x) else None


def inputs_from(encoding: Any, frame: Any) -> Any:
    """Every row of the frame, as the network takes it."""
    only_names = encoding.scaling is None and encoding.takes_arrays
    return select(frame, encoding.predictors) if only_names else encoding.inputs(as_pandas(frame))


def mark_layers(model: "Model") -> None:
    """So that another model that uses them can tell that raw columns will not do."""
    if model._encoding is not None and model._encoding.scaling is not None:
        for layer in model._walk():
            vars(layer)["_has_met_encoding"] = True


def frame_to_encode(model: "Model", x: Any, only_warns: bool = False) -> Any:
    """None for data that the model takes as it is. An array must not skip the encoding in silence."""
    if (encoding := model._encoding) is None:
        if type(x) is not np.ndarray and any(map(is_frame, x.values() if isinstance(x, Mapping) else _few(x))):
            _warn_of_raw_columns(model)
        return None
    if (frame := frame_in(model, x)) is None and encoding.scaling is not None and not encoding.takes_arrays:
        wanted = (
            f"{model._title} was fitted on a data frame, so it needs one with the columns "
            f"{', '.join(encoding.predictors)}. Got {type(x).__name__}"
        )
        if not only_warns:
            raise ArgumentTypeError(f"{wanted}.")
        warn(f"{wanted}, which is taken as encoded already, and gives the network's own output.")
    return frame


def _few(x: Any) -> Sequence[Any]:
    """The arrays of a list of inputs, but not all the rows of a long list."""
    return x[:_MOST_INPUTS] if isinstance(x, list | tuple) else [x]


def _warn_of_raw_columns(model: "Model") -> None:
    for layer in model._walk():
        if layer._weights and "_has_met_encoding" in vars(layer):
            return warn(
                f"{layer._title} was fitted on encoded columns, but {model._title} has no encoding and passes them on "
                "raw. After the fit, draw it from the fitted model's input: gg.Model(fitted.input, layer.output)."
            )


def inherited_by(model: "Model") -> Any:
    """The encoding of a model that this new one is cut from or drawn around. Its weights mean nothing without it."""
    if len(inputs := model.inputs) > 1 or inputs[0].ndim != 2:
        return None
    for other in list(inputs[0].call.models.values()):
        if other._encoding is not None and not set(other.weights).isdisjoint(model.weights):
            return _passed_on(other._encoding, [x.key for x in other.outputs] == [x.key for x in model.outputs])
    steps = model._wiring.steps
    first = [step.layer for step in steps if 0 in slots_in(step)]
    encoding = getattr(first[0], "_encoding", None) if len(first) == 1 else None
    return encoding and _passed_on(encoding, len(steps) == len(model.outputs) == 1)


def _passed_on(encoding: Any, has_same_output: bool) -> Any:
    is_whole = has_same_output and encoding.scaling is not None
    return dataclasses.replace(encoding if is_whole else encoding.for_inputs_only(), takes_arrays=True)
