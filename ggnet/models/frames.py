"""Predictions for the rows of a data frame."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ggnet.data import columns
from ggnet.data.feeds import batch_size_for
from ggnet.errors import ArgumentError
from ggnet.graph.tensor import Array
from ggnet.models import prediction

if TYPE_CHECKING:
    from ggnet.models.model import Model


def complete_inputs(model: "Model", frame: pd.DataFrame) -> tuple[Array, Array]:
    """The places of the rows with no missing predictor, and those rows encoded."""
    places = np.flatnonzero(~columns.is_missing(frame, model._encoding.predictors).any(1))
    return places, model._encoding.inputs(frame.iloc[places]) if places.size else np.zeros(0)


def head(frame: pd.DataFrame, batch_size: Any, steps: Any) -> pd.DataFrame:
    """The rows that `steps` batches cover."""
    if (steps := prediction.optional_count("predict", "steps", steps)) is None:
        return frame
    size = prediction.optional_count("predict", "batch_size", batch_size)
    return frame.iloc[: steps * batch_size_for(len(frame), size, steps)]


def _outputs(model: "Model", frame: pd.DataFrame, batch_size: Any, verbose: Any) -> tuple[Array, pd.DataFrame]:
    places, x = complete_inputs(model, frame)
    nothing = np.zeros((0, *model.outputs[0].shape[1:]), np.float32)
    y = prediction.predict_arrays(model, x, batch_size, verbose) if places.size else nothing
    return places, model._encoding.outputs(y)


def _in_place(values: Any, places: Array, frame: pd.DataFrame) -> Any:
    """By position, because an index may repeat."""
    return values.set_axis(places).reindex(range(len(frame))).set_axis(frame.index)


def predict(model: "Model", frame: pd.DataFrame, batch_size: Any, verbose: Any) -> Any:
    places, outputs = _outputs(model, frame, batch_size, verbose)
    return _in_place(outputs, places, frame)


def predict_classes(model: "Model", x: Any, batch_size: Any, verbose: Any) -> Any:
    """`x` is a frame, or a source of batches."""
    encoding = model._encoding
    if encoding.response_scaling is not None:
        raise ArgumentError(f"The model predicts {str(encoding.responses[0])!r} as a number. Use `predict`.")
    name = str(encoding.responses[0]) if len(encoding.responses) == 1 else None
    frame = prediction.predict(model, x, batch_size, verbose)
    if not isinstance(frame, pd.DataFrame):
        return prediction.classes_of(frame)
    places = np.flatnonzero(frame.notna().any(axis=1))
    outputs = frame.iloc[places]
    chosen = prediction.classes_of(outputs.to_numpy())
    labels = pd.Series(outputs.columns[chosen] if outputs.shape[1] > 1 else chosen, name=name)
    # Integers and booleans need a nullable type to stay what they are beside a missing label.
    return _in_place(
        labels.convert_dtypes() if len(places) < len(frame) and labels.dtype.kind in "bi" else labels, places, frame
    )
