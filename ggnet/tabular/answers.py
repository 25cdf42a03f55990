"""Predictions for the rows of a data frame."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ggnet.data.arrays import as_pandas
from ggnet.data.feeds import batch_size_for
from ggnet.graph.tensor import Array
from ggnet.networks import prediction
from ggnet.tabular import columns

if TYPE_CHECKING:
    from ggnet.models.model import Model


def complete_inputs(model: "Model", frame: Any) -> tuple[Array, Array]:
    """The places of the rows with no missing predictor, and those rows encoded."""
    frame = as_pandas(frame)
    places = np.flatnonzero(~columns.is_missing(frame, model._encoding.predictors).any(1))
    return places, model._encoding.inputs(frame.iloc[places]) if places.size else np.zeros(0)


def head(frame: pd.DataFrame, batch_size: Any, steps: Any) -> pd.DataFrame:
    """The rows that `steps` batches cover."""
    if (steps := prediction.optional_count("predict", "steps", steps)) is None:
        return frame
    size = prediction.optional_count("predict", "batch_size", batch_size)
    return frame.iloc[: steps * batch_size_for(len(frame), size, steps)]


def _in_place(values: Any, places: Array, frame: pd.DataFrame) -> Any:
    """By position, because an index may repeat."""
    return values.set_axis(places).reindex(range(len(frame))).set_axis(frame.index)


def predict(model: "Model", frame: pd.DataFrame, run: Callable[[Array], Array]) -> Any:
    places, x = complete_inputs(model, frame)
    y = run(x) if places.size else np.zeros((0, *model.outputs[0].shape[1:]), np.float32)
    return _in_place(model._encoding.outputs(y), places, frame)


def labels(model: "Model", frame: pd.DataFrame, choose: Callable[[Array], Array]) -> Any:
    """The class for each row of what `predict` gave."""
    responses = model._encoding.responses
    places = np.flatnonzero(frame.notna().any(axis=1))
    outputs = frame.iloc[places]
    chosen = choose(outputs.to_numpy())
    name = str(responses[0]) if len(responses) == 1 else None
    labels = pd.Series(outputs.columns[chosen] if outputs.shape[1] > 1 else chosen, name=name)
    # Integers and booleans need a nullable type to stay what they are beside a missing label.
    return _in_place(
        labels.convert_dtypes() if len(places) < len(frame) and labels.dtype.kind in "bi" else labels, places, frame
    )
