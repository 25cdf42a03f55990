"""The rows of a model that takes a data frame: made up, and in the forms that its exports take."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ggnet.data.arrays import as_pandas
from ggnet.errors import DataError
from ggnet.graph.tensor import Array
from ggnet.tabular import columns, readers
from ggnet.tabular.design import Design, packed
from ggnet.tabular.encoding import Encoding
from ggnet.tabular.families import Targets
from ggnet.tabular.features import DAYS_IN_YEAR
from ggnet.tabular.in_ops import Column, DesignTable, EncodedTable
from ggnet.tabular.notes import Notes

Reading = Design | Encoding


def takes_frame(preprocessor: Any) -> bool:
    return isinstance(preprocessor, Design) or (isinstance(preprocessor, Encoding) and not preprocessor.takes_arrays)


def _columns(reading: Reading) -> list[Column]:
    return (DesignTable(reading) if isinstance(reading, Design) else EncodedTable(reading)).columns


def _made_up_column(reading: Reading, column: Column, count: int, generator: np.random.Generator) -> Any:
    """Levels that the model knows, and numbers and dates near those that it was fitted on. None if it cannot tell."""
    name, middle = column.name, 0.0
    if isinstance(reading, Design):
        own = [x for x in reading.features if list(reading.variables[x.variable].columns) == [name]]
        known = [x.levels for x in own if x.levels and x.part != "weekday" and not isinstance(x.levels[0], tuple)]
        middle, inputs = next((x.fill * DAYS_IN_YEAR for x in own if x.part == "trend"), 0), reading.names
    else:
        known = [levels for factor, levels in reading.levels.items() if factor.column == name]
        inputs = EncodedTable(reading).input_names()
    if levels := column.levels or (known[0] if known else ()):
        return pd.Series([columns.label_of(levels[n]) for n in generator.integers(len(levels), size=count)])
    if column.kind == "date":
        return pd.Series(pd.to_datetime(np.round(middle + generator.uniform(-200, 200, count)), unit="D"))
    if name in inputs and reading.scaling:
        centre, scale = (np.broadcast_to(part, len(inputs))[inputs.index(name)] for part in reading.scaling)
        # Not across 0, since another term may take its logarithm.
        return pd.Series(centre + min(scale, abs(centre) / 2 or scale) * generator.uniform(-1, 1, count))
    return None


def _likeliest(reading: Reading, frame: pd.DataFrame, name: str) -> float:
    """For a column that comes only inside a term, such as log(mass): the value whose inputs are the most usual."""
    tried = np.geomspace(1e-3, 1e9, 500)
    try:
        with warnings.catch_warnings(action="ignore"):
            inputs = reading.encode(frame.iloc[[0] * len(tried)].assign(**{name: tried}))
    except DataError:
        return 1
    return float(tried[np.abs(inputs).sum(1).argmin()])


def made_up_frame(reading: Reading, count: int, generator: np.random.Generator) -> pd.DataFrame:
    """With a gap in each column, if the model fills those in."""
    known = {x.name: _made_up_column(reading, x, count, generator) for x in _columns(reading)}
    frame = pd.DataFrame({name: np.ones(count) if values is None else values for name, values in known.items()})
    for name in (name for name, values in known.items() if values is None):
        frame[name] = _likeliest(reading, frame, name) * generator.uniform(0.9, 1.1, count)
    if isinstance(reading, Design) and reading.na_action == "impute" and not reading.strict:
        frame = frame.mask(np.equal.outer(np.arange(count), np.arange(frame.shape[1]) % (count // 2)))
    return frame


def made_up_responses(family: str, count: int, generator: np.random.Generator) -> Array:
    """As a fit's loss takes them: 0 and 1 for classes or shares, and otherwise 1 and 2, which every family allows."""
    y = generator.integers(0, 2, (count, 1)) + (family not in ("binomial", "multinomial", "ordinal"))
    return packed(Targets(y, np.ones_like(y), np.ones_like(y), np.zeros_like(y)))


def answerable(reading: Reading, data: Any) -> pd.DataFrame:
    """The rows that get a prediction, and the columns that it needs."""
    frame = as_pandas(data)
    if isinstance(reading, Design):
        is_left_out = np.isnan(reading.read(frame)[1][:, 0])
    else:
        is_left_out = np.asarray(columns.is_missing(frame, reading.predictors).any(1))
    return pd.DataFrame({x: columns.column(frame, x) for x in reading.predictors}, frame.index)[~is_left_out]


def _values(reading: Reading, frame: pd.DataFrame, column: Column) -> Any:
    """A Categorical for text, and otherwise doubles. The exports parse nothing, so the model's readers do."""
    if column.name not in reading.predictors:
        return np.zeros(len(frame))
    values: Any = columns.column(frame, column.name)
    if isinstance(reading, Design):
        values = reading.readers[column.name].read(column.name, values, Notes(()))
    return pd.Categorical(values) if column.kind == "text" else np.asarray(values, float)


def for_c(reading: Reading, frame: pd.DataFrame) -> list[Array]:
    """The one input that the header describes."""
    if isinstance(reading, Encoding):
        return [replace(reading, scaling=None).inputs(frame)]
    parts: list[Array] = []
    for column in _columns(reading):
        values = _values(reading, frame, column)
        if column.kind == "text":
            places = readers.places_in(list(column.levels), values)
            values = np.select([places == -1, places == -2], [np.nan, len(column.levels)], places)
        parts += np.divmod(values, 1) if column.kind == "date" else [values]
    return [np.column_stack(parts)]


def for_onnx(reading: Reading, frame: pd.DataFrame) -> list[Array]:
    """A vector for each column."""
    values = (_values(reading, frame, column) for column in _columns(reading))
    return [np.array([*map(str, x.categories), ""], object)[x.codes] if readers.is_levels(x) else x for x in values]
