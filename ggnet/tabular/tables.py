"""Formulas and data frames as training data. The model's encoding is learnt here, once."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd

from ggnet import losses
from ggnet.base import names, tree
from ggnet.base.machine import require_memory
from ggnet.base.warning import warn
from ggnet.data.arrays import as_pandas, is_frame
from ggnet.data.dataset import training_count
from ggnet.data.order import stratified
from ggnet.errors import ArgumentError, ArgumentTypeError, DataError, ShapeError, StateError
from ggnet.graph.tensor import Array, Shape
from ggnet.layers.structure import title_of
from ggnet.networks.network import Network
from ggnet.networks.objective import objective_of
from ggnet.networks.prediction import build_for, takes_rows
from ggnet.networks.preprocessor import preprocessor_of, set_preprocessor
from ggnet.networks.runtime import has_own_steps, runtime_of, signature_of
from ggnet.tabular import columns, formulas
from ggnet.tabular.encoding import Encoding, Scaling
from ggnet.tabular.formulas import Factor
from ggnet.tabular.responses import divisor_of, limits_its_output, predicts_the_response

#: A new network gives values near 1, and takes many steps to reach one of this size.
_LARGE_RESPONSE = 100


class Table:
    """The complete rows of what was passed. `responses` is a frame, unless `y` goes to the model as it is."""

    def __init__(self, model: Network, x: Any, y: Any, sample_weight: Any, data: Any, na_action: str) -> None:
        self.formula = x if isinstance(x, str) else None
        known = preprocessor_of(model)
        if known and known.takes_arrays and not known.describes_output and self.formula not in (None, known.formula):
            # It was not this model's own formula, so it binds nobody.
            set_preprocessor(model, known := None)
        self.model = model
        frame = data if x is None or isinstance(x, str) else x
        if not is_frame(frame) or (data is not None and frame is not data):
            raise ArgumentTypeError('Pass a formula with `data`, a DataFrame: fit("y ~ .", data=frame).')
        frame, y = as_pandas(frame), as_pandas(y) if is_frame(y) else y
        if isinstance(name := getattr(y, "name", None), str) and not isinstance(y, pd.Series | pd.DataFrame):
            y = pd.Series(np.asarray(y), name=name or None)
        if self.formula is not None and y is not None:
            raise ArgumentTypeError("A formula names the response, so there is no `y`. Pass the frame as data=frame.")
        if not takes_rows(model):
            raise ShapeError("A formula needs a model with one input and one output, each a row of numbers.")
        available, self._weight_column = columns.names_in(frame), None
        if isinstance(sample_weight, str):
            self._weight_column, sample_weight = sample_weight, None

        self.terms = known.terms if known else [(Factor(name),) for name in available if name != self._weight_column]
        self.response_names: list[Factor] = list(known.responses) if known else []
        if self.formula is not None and not (known and known.formula == self.formula):
            parsed = formulas.parse(self.formula, available, [self._weight_column])
            parsed = parsed._replace(terms=self._without_empty(parsed.terms, frame, known))
            if known and (parsed.responses, set(parsed.terms)) != (self.response_names, set(known.terms)):
                raise StateError(
                    f"{title_of(model)} keeps the encoding of its first fit, on {known.formula or known.predictors!r}. "
                    f"For {self.formula!r}, make a new model."
                )
            if not known:
                self.response_names, self.terms, _ = parsed

        self.frame, self.weights = frame, self._per_row(frame, sample_weight, "sample_weight")
        self.responses: Any = frame if y is None and self.response_names else self._as_responses(frame, y)
        if not self.terms:
            raise ShapeError("The data has no columns.")
        self._drop_missing(na_action)

    def _without_empty(self, terms: list[Any], frame: pd.DataFrame, known: Any) -> list[Any]:
        """Of the columns that `.` brings in, a spreadsheet leaves some empty, and a saved index is no predictor."""
        used = {x.column for term in known.terms for x in term} if known else set()
        found = [x for x in dict.fromkeys(x.column for term in terms for x in term) if x not in used]
        found = [name for name in found if not name or name not in str(self.formula)]
        empty = [name for name, gaps in zip(found, columns.is_missing(frame, found).T, strict=True) if gaps.all()]
        kept = [term for term in terms if not any(x.column in empty for x in term)]
        if kept and empty:
            warn(f"The empty columns {empty!r:.200} are left out.")
        for name in (name for name in found if columns.is_saved_index(name) and name not in empty):
            warn(f"{name!r} looks like a saved index, and is used as a predictor. Read the file with index_col=0.")
        return kept or terms

    @staticmethod
    def _per_row(frame: pd.DataFrame, values: Any, what: str) -> Any:
        if values is None:
            return None
        if isinstance(values, pd.Series | pd.DataFrame):
            if not values.index.equals(frame.index) and set(values.index) == set(frame.index):
                warn(
                    f"`{what}` has the frame's index in another order. Rows are paired by position; "
                    f"to pair them by index, pass {what}.loc[x.index]."
                )
        else:
            try:
                values = np.asarray(values)
            except ValueError:
                raise ShapeError(f"The rows of `{what}` differ in length.") from None
        if values.shape[:1] != (len(frame),):
            raise ShapeError(f"`x` has {len(frame)} rows, but `{what}` has the shape {values.shape}.")
        return values

    def _as_responses(self, frame: pd.DataFrame, y: Any) -> Any:
        y, known = self._per_row(frame, y, "y"), preprocessor_of(self.model)
        if y is None or (isinstance(y, np.ndarray) and y.ndim > 2):
            return y
        table = y.to_frame("y" if y.name is None else y.name) if isinstance(y, pd.Series) else pd.DataFrame(y)
        if not known:
            self.response_names = [Factor(name) for name in columns.names_in(table)]
        elif not isinstance(y, pd.DataFrame):
            # Only a frame has names to match; anything else is in the order of the first fit.
            if table.shape[1] != len(self.response_names):
                if known.scaling is None:
                    return y
                raise ShapeError(
                    f"The model has {len(self.response_names)} responses, but `y` has the shape {y.shape}."
                )
            table.columns = pd.Index([factor.column for factor in self.response_names])
        return table

    @property
    def _has_responses(self) -> bool:
        return isinstance(self.responses, pd.DataFrame)

    def _drop_missing(self, na_action: str) -> None:
        used = list(dict.fromkeys(factor.column for term in self.terms for factor in term))
        missing = columns.is_missing(self.frame, used)
        if self._has_responses:
            wanted = [factor.column for factor in self.response_names]
            used, missing = used + wanted, np.hstack([missing, columns.is_missing(self.responses, wanted)])
        self.rows = np.flatnonzero(~missing.any(1))
        if len(self.rows) < len(self.frame):
            counts = ", ".join(
                f"{name!r} in {count}" for name, count in zip(used, missing.sum(0), strict=True) if count
            )
            problem = f"{len(self.frame) - len(self.rows)} of {len(self.frame)} rows have missing values ({counts})"
            if na_action == "raise" or not self.rows.size:
                raise DataError(f"{problem}. Fill them in, or drop those rows or columns.")
            warn(f"{problem}, and are left out.{' gg.dnn fills gaps in.' * (len(self.rows) < len(self.frame) / 2)}")
        if not self.rows.size:
            raise ShapeError("The data has no rows.")

    # Learning the encoding

    def _is_plain_numbers(self) -> bool:
        if self.formula is not None:
            return False
        frames = [self.frame, *([self.responses] if self._has_responses else [])]
        return all(columns.is_plain_numbers(values) for frame in frames for _, values in frame.items())

    def learn(self, rows: Array) -> None:
        """From these rows alone. It builds a model that was waiting for its input's width."""
        model = self.model
        known = preprocessor_of(model)
        if known.scaling is None if known else self._is_plain_numbers():
            set_preprocessor(model, Encoding(None, self.terms, {}, responses=self.response_names))
            return
        if not known and (runtime_of(model).random.steps or runtime_of(model).was_loaded):
            warn(f"{title_of(model)} was trained on arrays. It must now relearn them encoded and scaled.")
        encoding = (
            replace(known, describes_output=True)
            if known
            else Encoding.learn(self.frame.iloc[rows], self.formula, self.terms)
        )
        width = encoding.width
        build_for(model, (None, width))
        if signature_of(model).input_specs[0].shape[1:] != (width,) or not takes_rows(model):
            raise ShapeError(
                f"The columns are encoded as {width} numbers per row, but the model maps "
                f"{signature_of(model).input_specs[0].shape} to {signature_of(model).output_specs[0].shape}. "
                f"It must start with no Input or gg.Input(({width},)), and give one row."
            )
        if self._has_responses:
            self._learn_responses(encoding, self.responses.iloc[rows])
        set_preprocessor(model, encoding)

    def _loss(self) -> Any:
        """Even before the model is built. It has one output, so one loss."""
        given = next(iter(tree.leaves(objective_of(self.model).settings["loss"])), None)
        return None if given is None else losses.get(given)

    def _classes(self, frame: pd.DataFrame) -> list[Any] | None:
        """Text and categories are classes; so are whole numbers under a cross-entropy."""
        for factor in self.response_names:
            values = columns.column(frame, factor.column)
            is_meant = isinstance(self._loss(), losses.Crossentropy) or losses.takes_labels(self._loss())
            is_label = not columns.is_plain_numbers(values) or "C" in factor.functions
            if len(self.response_names) > 1:
                if is_label:
                    raise DataError(f"Several responses must all be numbers, but {factor.column!r} holds classes.")
            elif is_label or (is_meant and not (columns.numbers_of(frame, factor) % 1).any()):
                return columns.levels_of(frame, factor, as_categories=is_meant and values.dtype.kind not in "mM")
        return None

    def _learn_responses(self, encoding: Encoding, frame: pd.DataFrame) -> None:
        loss, units = self._loss(), math.prod(cast(Shape, signature_of(self.model).output_specs[0].shape[1:]))
        encoding.responses, classes = self.response_names, self._classes(frame)
        title = " + ".join(map(str, self.response_names))
        if classes is not None:
            if len(classes) < units and all(type(label) is int and 0 <= label < units for label in classes):
                classes = list(range(units))
            if len(classes) == 1:
                raise DataError(f"The response {title!r} has only one class in the training rows, {classes[0]!r}.")
            if len(classes) != max(units, 2):
                raise ShapeError(
                    f"The response {title!r} has {len(classes)} classes in the training rows, {classes[:10]}, "
                    f'but the model has {units} outputs. End it with Dense({len(classes)}, "softmax").'
                )
            encoding.classes = classes
        elif units != len(self.response_names):
            raise ShapeError(
                f"The response {title!r} is {len(self.response_names)} numbers per row, "
                f"but the model has {units} outputs. If it is a class, write C(...) around it."
            )
        elif not (isinstance(loss, losses.Crossentropy) or has_own_steps(self.model)):
            values = encoding.targets(frame)
            if not (is_limited := limits_its_output(self.model)) and predicts_the_response(loss, values):
                # Zeros and ones stay as they are, for metrics that compare them.
                encoding.response_scaling = None if np.isin(values, (0, 1)).all() else Scaling.of(values)
            elif is_limited and np.abs(values).max() > _LARGE_RESPONSE:
                warn(
                    f"The response {title!r} runs from {values.min():g} to {values.max():g}, and is not standardised "
                    "because the last layer has an activation. Remove that, or scale the response."
                )

    # Rows

    def split(self, fraction: float) -> tuple[Array, Array]:
        """Training and validation rows: with a formula a seeded, stratified sample, and otherwise the tail."""
        count, known = training_count(len(self.rows), fraction), preprocessor_of(self.model)
        if not (self.formula or (known and known.formula)) or not self._has_responses:
            return self.rows[:count], self.rows[count:]
        generator = np.random.default_rng(runtime_of(self.model).random.seed)
        response = columns.column(self.responses, self.response_names[0].column).iloc[self.rows]
        ranks = (
            response.to_numpy(float)
            if columns.is_plain_numbers(response)
            else pd.factorize(response.astype(str), sort=True)[0]
        )
        is_held = np.zeros(len(self.frame), bool)
        is_held[self.rows[stratified(ranks, len(self.rows) - count, generator)]] = True
        # A category that only the held rows have could not be encoded, so those rows train.
        frame, responses = self.frame.iloc[self.rows], self.responses.iloc[self.rows]
        labelled = [
            (frame, x)
            for x in dict.fromkeys(sum(self.terms, ()))
            if (x in known.levels if known else columns.levels_of(frame, x))
        ]
        if known.classes if known else self._classes(responses):
            labelled.append((responses, self.response_names[0]))
        for source, factor in labelled:
            codes, _ = pd.factorize(columns.column(source, factor.column))
            is_held[self.rows[~np.isin(codes, codes[~is_held[self.rows]])]] = False
        if not is_held.any():
            raise ArgumentError(
                f"validation_split={fraction} finds no rows to hold out whose categories occur elsewhere."
            )
        return self.rows[~is_held[self.rows]], np.flatnonzero(is_held)

    def arrays(self, rows: Array, class_weight: Any = None) -> tuple[Array, Any, Any, Any]:
        """x, y, sample_weight and class_weight, as a model takes them."""
        encoding: Encoding = preprocessor_of(self.model)
        # The model may have been compiled anew.
        encoding.from_logits = getattr(self._loss(), "from_logits", False)
        if encoding.response_scaling and (class_weight is not None or isinstance(self._loss(), losses.Crossentropy)):
            raise ArgumentError(
                f"The first fit took {str(encoding.responses[0])!r} for a number, so `class_weight` and a "
                "cross-entropy do not apply. If it is a class, write C(...) around it, for a new model."
            )
        y = encoding.targets(self.responses.iloc[rows]) if self._has_responses else self.responses
        divisors = objective_of(self.model).divisors
        if self._has_responses and (scaling := encoding.response_scaling) and scaling.key not in divisors:
            divisors[scaling.key] = divisor_of(self._loss(), scaling.undo(y), scaling)
        if not self._has_responses and y is not None:
            y = np.asarray(y)[rows]
        if encoding.classes is not None and y is not None:
            if signature_of(self.model).output_specs[0].shape[1:] > (1,) and not losses.takes_labels(self._loss()):
                require_memory(len(y) * len(encoding.classes) * 5, "The one-hot labels")
                y = np.equal.outer(y, np.arange(len(encoding.classes)))
            if isinstance(class_weight, Mapping):
                for key in class_weight:
                    if key not in encoding.labels:
                        raise ArgumentError(
                            f"`class_weight` has the key {key!r}, which is no class. "
                            + names.suggest(key, map(str, encoding.labels))
                        )
                class_weight = {encoding.labels.index(key): weight for key, weight in class_weight.items()}
        weights = None if self.weights is None else np.asarray(self.weights)[rows]
        if self._weight_column is not None:
            weights = columns.numbers_of(self.frame.iloc[rows], Factor(self._weight_column))
        return encoding.inputs(self.frame.iloc[rows]), y, weights, class_weight
