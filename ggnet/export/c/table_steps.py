"""A data frame's encoding as the first and the last step of a model, so that C gives what `predict(frame)` does."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from ggnet.export.c.definitions import named
from ggnet.export.c.flattening import Flat, Step
from ggnet.graph import functions as f
from ggnet.graph.tensor import Tensor
from ggnet.models import Model
from ggnet.networks.preprocessor import preprocessor_of


def encoded(flat: Flat, model: Model) -> Flat:
    if hasattr(encoding := preprocessor_of(model), "outcome"):
        flat.refusals.append("It is from `gg.dnn`, whose handling of raw columns has no C form.")
        return flat
    if encoding is None or encoding.takes_arrays:
        return flat
    first, last, width = flat.inputs[0], flat.outputs[0], model.outputs[0].shape[1:]
    takes_row = None not in first.shape + width and math.prod(first.shape) == encoding.width  # type: ignore[arg-type]
    if len(flat.inputs + flat.outputs) > 2 or not takes_row:
        flat.refusals.append(f"It was fitted on a data frame, so it needs one input of shape ({encoding.width},).")
        return flat
    raw, result = flat.new_slot(), flat.new_slot()
    flat.steps.insert(0, Step(functools.partial(_scaled, encoding), "columns", (raw,), {}, [first.slot]))
    flat.steps.append(Step(functools.partial(_responses, encoding), "responses", (last.slot,), {}, [result]))
    names = encoding.outputs(np.full((1, math.prod(width)), 0.5)).columns
    meaning = "the probability of {!r}" if encoding.classes is not None else "{}"
    outputs = [meaning.format(name) for name in names] if encoding.describes_output and encoding.responses else []
    flat.inputs = [first._replace(slot=raw, columns=_input_columns(encoding))]
    flat.outputs = [last._replace(slot=result, columns=outputs)]
    return flat


def _input_columns(encoding: Any) -> list[str]:
    def choices(factor: Any) -> list[str]:
        if factor not in encoding.levels:
            return [str(factor)]
        return [f"({factor} == {level!r})" for level in encoding.levels[factor]]

    return [" * ".join(parts) for term in encoding.terms for parts in itertools.product(*map(choices, term))]


def _scaled(encoding: Any, x: Tensor) -> Tensor:
    if encoding.scaling is None:
        return x
    centre, scale = (np.reshape(part, x.shape) for part in encoding.scaling)
    # A column such as a year is far from 0 for its spread, so one float is too coarse for its centre.
    rest = centre - centre.astype(np.float32)
    return f.divide(x - named("centre", centre) - named("centre_rest", rest), named("spread", scale))


def _responses(encoding: Any, y: Tensor) -> Tensor:
    y = f.reshape(y, (1, -1))
    if encoding.classes is None:
        scaling = encoding.response_scaling
        return y if scaling is None else f.add(y * named("spread", scaling.scale), named("centre", scaling.centre))
    if y.size == 1:
        y = f.concatenate([0 * y if encoding.from_logits else 1 - y, y], 1)
    return f.softmax(y) if encoding.from_logits else y
