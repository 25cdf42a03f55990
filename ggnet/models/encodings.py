"""Which data goes through a model's encoding, and which encoding a model has. `frames` does the work, with pandas."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ggnet.base import tree
from ggnet.base.warning import warn
from ggnet.data.arrays import as_pandas, is_frame
from ggnet.errors import ArgumentTypeError
from ggnet.models.topology import slots_in

if TYPE_CHECKING:
    import pandas as pd

    from ggnet.models.model import Model


def frame_in(model: "Model", x: Any) -> "pd.DataFrame | None":
    """`x` if it is a frame of any kind, or the frame that it holds for the model's one input."""
    if isinstance(x, Mapping) and model.built and list(x) == model._wiring.input_names:
        x = list(x.values())
    x = x[0] if isinstance(x, list | tuple) and len(x) == 1 else x
    return as_pandas(x) if is_frame(x) else None


def frame_to_encode(model: "Model", x: Any, only_warns: bool = False) -> "pd.DataFrame | None":
    """None for data that the model takes as it is. An array must not skip the encoding in silence."""
    if (encoding := model._encoding) is None:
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


def inherited_by(model: "Model") -> Any:
    """The encoding of a model that this new one is cut from or drawn around. Its weights mean nothing without it."""
    if len(inputs := model.inputs) > 1 or inputs[0].ndim != 2:
        return None
    outputs, wiring = [symbol.key for symbol in model.outputs], model._wiring
    for other in list(inputs[0].call.models.values()):
        if other._encoding is not None:
            return _passed_on(other._encoding, [symbol.key for symbol in other.outputs] == outputs)
    for step in wiring.steps:
        if 0 in slots_in(step) and (encoding := getattr(step.layer, "_encoding", None)) is not None:
            return _passed_on(encoding, len(wiring.steps) == len(tree.leaves(wiring.outputs)) == 1)
    return None


def _passed_on(encoding: Any, has_same_output: bool) -> Any:
    return dataclasses.replace(encoding if has_same_output else encoding.for_inputs_only(), takes_arrays=True)
