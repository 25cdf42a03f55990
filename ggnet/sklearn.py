"""Estimators for scikit-learn's pipelines and searches."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from ggnet import layers, losses, optimizers
from ggnet.base import checks, docstrings, seeds
from ggnet.callbacks import EarlyStopping
from ggnet.data.arrays import as_array, as_pandas, column_names, is_frame
from ggnet.data.order import stratified
from ggnet.errors import ArgumentError, DataError, MissingExtraError, ShapeError
from ggnet.fits.fit import dnn
from ggnet.graph.tensor import Array
from ggnet.models import Model, Sequential
from ggnet.networks.prediction import build_for
from ggnet.networks.runtime import runtime_of
from ggnet.tabular.columns import plain_level
from ggnet.tabular.encoding import Scaling, probabilities
from ggnet.tabular.responses import is_indifferent, limits_its_output

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import assert_all_finite, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data
except ImportError:
    raise MissingExtraError(
        "ggnet.sklearn needs scikit-learn 1.6 or newer. Install it: pip install scikit-learn"
    ) from None

__all__ = ["Classifier", "DNNClassifier", "DNNRegressor", "Regressor"]
_DEFAULT_BATCH, _PREDICTION_BATCH = 200, 64
_LEAST_ROWS_TO_HOLD_OUT = 200
_RESPONSE = "(response)"


class _Base(BaseEstimator):  # type: ignore[misc]
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains a new model on the rows `X` and the targets `y`, and returns the estimator.

        With `warm_start`, it goes on with the last one. `sample_weight` has a weight per row, and only their ratios
        count.
        """
        before = dict(vars(self))
        try:
            self._fit(X, y, sample_weight)
        except BaseException:
            # Validation has already noted the new features, which the old model does not take.
            self.__dict__ = before
            raise
        return self

    def _seed(self) -> int | None:
        return None if self.random_state is None else int(check_random_state(self.random_state).randint(2**31 - 1))

    def _weights(self, sample_weight: Any, x: Any) -> Any:
        """With mean 1, so that a weight of 2 counts as a repeated row."""
        if sample_weight is None:
            return None
        weights = as_array(sample_weight, "sample_weight").astype(float)
        if weights.shape != (len(x),):
            raise ShapeError(f"`sample_weight` must have the shape {(len(x),)}, got {weights.shape}.")
        if weights.min() < 0 or not weights.any():
            raise DataError("`sample_weight` cannot be negative, and needs at least one weight that is not zero.")
        return weights / weights.mean()


class _Estimator(_Base):
    #: For pickles that do not have them.
    early_stopping: bool | str = False
    validation_fraction = 0.1

    def __init__(
        self,
        model: Callable[[int, int], Model] | None = None,
        *,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        learning_rate: float = 0.003,
        weight_decay: float = 0.01,
        epochs: int = 200,
        batch_size: int | None = None,
        tol: float = 1e-4,
        n_iter_no_change: int | None = 10,
        standardize: bool = True,
        warm_start: bool = False,
        random_state: Any = None,
        backend: str = "auto",
        verbose: int = 0,
        early_stopping: bool | str = "auto",
        validation_fraction: float = 0.1,
    ) -> None:
        self.model = model
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.epochs = epochs
        self.batch_size = batch_size
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.standardize = standardize
        self.warm_start = warm_start
        self.random_state = random_state
        self.backend = backend
        self.verbose = verbose
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction

    @property
    def _continues(self) -> bool:
        return bool(self.warm_start) and hasattr(self, "model_")

    def _new_model(self, features: int, outputs: int, head: str | None, loss: str) -> Model:
        owner = type(self).__name__
        with seeds.using(self._seed()):
            if self.model is None:
                sizes = checks.checked(
                    owner, "hidden_layer_sizes", self.hidden_layer_sizes, checks.one_or_many(checks.count)
                )
                hidden = [layers.Dense(size, self.activation) for size in np.atleast_1d(sizes)]
                model: Model = Sequential([*hidden, layers.Dense(outputs, head)])
            elif isinstance(self.model, Model):
                raise ArgumentError(
                    f"{owner}: `model` must be a function (n_features, n_outputs) that makes a new model."
                )
            else:
                made = checks.checked(owner, "model", self.model, checks.function)(features, outputs)
                model = checks.checked(
                    owner, "model(n_features, n_outputs)", made, checks.instance_of(Model, "a ggnet model")
                )
            build_for(model, (None, features))
        self._owns_optimizer = model.optimizer is None
        if self._owns_optimizer:
            model.compile(optimizers.AdamW(self.learning_rate, self.weight_decay), loss)
        return model.to(self.backend)

    def _held_out(self, model: Model, y: Array, weights: Any) -> Array:
        """Whether each row is, evenly over the sorted targets."""
        owner = type(self).__name__
        choice = checks.checked(owner, "early_stopping", self.early_stopping, checks.one_of("auto", True, False))
        fraction = checks.checked(owner, "validation_fraction", self.validation_fraction, checks.share)
        rows, is_held = np.arange(len(y)) if weights is None else np.flatnonzero(weights), np.zeros(len(y), bool)
        if choice == "auto":
            choice = len(rows) >= _LEAST_ROWS_TO_HOLD_OUT and self.n_iter_no_change is not None and not self.warm_start
        if choice:
            count = min(max(round(fraction * len(rows)), 1), len(rows) - 1)
            ranks = np.unique(y[rows], axis=0, return_inverse=True)[1]
            is_held[rows[stratified(ranks, count, np.random.default_rng(runtime_of(model).random.seed))]] = True
        return is_held

    def _train(self, model: Model, x: Array, y: Array, weights: Any) -> None:
        scaling = self._x_scaling if self._continues else Scaling.of(x, bool(self.standardize), weights)
        if self._owns_optimizer:
            model.optimizer.learning_rate, model.optimizer.weight_decay = self.learning_rate, self.weight_decay
        patience = self.n_iter_no_change
        callbacks = [] if patience is None else [EarlyStopping("loss", self.tol, patience)]
        size = _DEFAULT_BATCH if self.batch_size is None else self.batch_size
        x, held = scaling.apply(x), None
        if (is_held := self._held_out(model, y, weights)).any():
            wait = self.epochs if patience is None else patience
            callbacks = [EarlyStopping("val_loss", self.tol, wait, restore_best_weights=True)]
            held = tuple(part[is_held] for part in (x, y, weights) if part is not None)
            x, y, weights = x[~is_held], y[~is_held], None if weights is None else weights[~is_held]
        history = model.fit(
            x, y, size, self.epochs, self.verbose, callbacks, validation_data=held, sample_weight=weights
        )
        self.model_, self.n_iter_, self.loss_curve_ = model, len(history.epoch), history.history.get("loss", [])
        self._x_scaling: Scaling = scaling

    def _outputs(self, x: Any) -> Array:
        check_is_fitted(self, "model_")
        x = validate_data(self, x, reset=False)
        # Whole batches only, so that a row's result does not depend on how many come with it, even by rounding.
        padded = np.pad(self._x_scaling.apply(x), [(0, -len(x) % _PREDICTION_BATCH), (0, 0)], "edge")
        return np.asarray(self.model_.predict(padded, _PREDICTION_BATCH, 0)[: len(x)], float)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A neural-network classifier for dense numbers. By default: one hidden layer on standardised inputs, by AdamW.

    Args:
        model: A function `(n_features, n_classes)` that returns your own model, ending in a softmax. If that is
            compiled, its optimizer and loss are used.
        hidden_layer_sizes: The units of each hidden layer of the default network.
        activation: That of those layers.
        learning_rate: AdamW's rate.
        weight_decay: AdamW's decay.
        epochs: The most passes over the rows.
        batch_size: The rows in each step. None is 200.
        tol: The least fall of the loss that counts as one.
        n_iter_no_change: Training stops after so many epochs without such a fall. None never stops early.
        standardize: Whether to scale the features to mean 0 and variance 1.
        warm_start: Whether `fit` goes on training the last model.
        random_state: A number or a NumPy `RandomState` that fixes the first weights and the batches.
        backend: The device, as in `Model.to`.
        verbose: As in `Model.fit`.
        early_stopping: True watches the loss of held-out rows, and keeps the best epoch. False watches the training
            loss. "auto" is True from 200 rows, unless `n_iter_no_change` is None or `warm_start` is set.
        validation_fraction: The share of the rows that is then held out.

    Attributes:
        model_: The fitted network.
        classes_: The sorted labels.
        n_iter_: The number of epochs that ran.
        loss_curve_: The training loss of each.
    """

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        x, y = validate_data(self, X, y, reset=not self._continues)
        check_classification_targets(y)
        classes = self.classes_ if self._continues else np.unique(y)
        if len(classes) < 2:
            raise DataError(f"A classifier needs two or more classes, but `y` has only one class, {classes[0]!r}.")
        if new := np.setdiff1d(y, classes).tolist():
            raise DataError(f"With warm_start, `y` cannot have the new classes {new}.")
        loss = "sparse_categorical_crossentropy"
        model = self.model_ if self._continues else self._new_model(x.shape[1], len(classes), "softmax", loss)
        units = model.output_shape[-1]
        if max(units, 2) != len(classes):
            raise ShapeError(f"`y` has {len(classes)} classes, but the model has {units} outputs.")
        codes = np.searchsorted(classes, y)
        takes_codes = units == 1 or losses.takes_labels(_loss_of(model))
        self._train(model, x, codes if takes_codes else np.eye(units)[codes], self._weights(sample_weight, x))
        self.classes_: Array = classes

    def predict_proba(self, X: Any) -> Array:
        """For each row of `X`, the probability of each of `classes_`, as (rows, classes)."""
        chances = probabilities(self._outputs(X), getattr(_loss_of(self.model_), "from_logits", False))
        return np.asarray(chances / chances.sum(1, keepdims=True))

    def predict(self, X: Any) -> Array:
        """The likeliest of `classes_` for each row of `X`."""
        chosen = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[chosen])


@docstrings.borrowing(Classifier)
class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A neural-network regressor for dense numbers. By default: one hidden layer on standardised data, by AdamW.

    After `fit`, it has `model_`, `n_iter_` and `loss_curve_`, as a `Classifier` does.

    Args:
        model: A function `(n_features, n_targets)` that returns your own model. If that is compiled, its optimizer and
            loss are used.
        standardize: Whether to scale the features to mean 0 and variance 1. The targets are scaled too, unless the last
            layer has an activation or the loss depends on more than the errors.
    """

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        x, y = validate_data(self, X, y, reset=not self._continues, multi_output=True, y_numeric=True)
        table, weights = np.asarray(y, float).reshape(len(x), -1), self._weights(sample_weight, x)
        model = self.model_ if self._continues else self._new_model(x.shape[1], table.shape[1], None, "mse")
        may_scale = bool(self.standardize) and not limits_its_output(model)
        scales = may_scale and is_indifferent(_loss_of(model), table, scales=False)
        scaling = self._y_scaling if self._continues else Scaling.of(table, scales, weights)
        if table.shape[1] != len(scaling.centre):
            raise ShapeError(f"With warm_start, `y` must keep its {len(scaling.centre)} columns, got {table.shape[1]}.")
        self._train(model, x, scaling.apply(table), weights)
        self._y_scaling: Scaling = scaling

    def predict(self, X: Any) -> Array:
        """The targets for the rows `X`, in their own units: (rows,) for one target, and otherwise (rows, targets)."""
        outputs = self._outputs(X)
        values = np.asarray(self._y_scaling.undo(outputs))
        return values[:, 0] if values.shape[1] == 1 else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class _Dnn(_Base):
    def __init__(
        self,
        *,
        family: str = "auto",
        hidden: str | Sequence[int] = "auto",
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        quantile: float | None = None,
        power: float | None = None,
        na_action: str = "impute",
        strict: bool | Sequence[str] = False,
        random_state: Any = None,
        backend: str = "auto",
        verbose: int | str = 0,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def _frame(self, x: Any, reset: bool) -> pd.DataFrame:
        if is_frame(x):
            frame = as_pandas(validate_data(self, x, reset=reset, skip_check_array=True))
        else:
            checking = {"dtype": None, "ensure_all_finite": False, "ensure_min_samples": 2 if reset else 1}
            frame = pd.DataFrame(validate_data(self, x, reset=reset, **checking)).add_prefix("x")
        self._columns: list[str] = column_names(frame) if reset else self._columns
        return frame.set_axis(self._columns, axis=1)

    def _train(self, x: Any, y: Any, sample_weight: Any, usual_family: str) -> None:
        check_consistent_length(frame := self._frame(x, reset=True), y)
        options = self.get_params() | {"family": usual_family if self.family == "auto" else self.family}
        del options["random_state"]
        weights = self._weights(sample_weight, frame)
        self.fit_ = dnn(
            f"`{_RESPONSE}` ~ .", frame.assign(**{_RESPONSE: y}), seed=self._seed(), weights=weights, **options
        )

    def _predicted(self, x: Any) -> Any:
        check_is_fitted(self, "fit_")
        return self.fit_.predict(self._frame(x, reset=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags


@docstrings.borrowing(dnn)
class DNNClassifier(ClassifierMixin, _Dnn):  # type: ignore[misc]
    """`gg.dnn` as a classifier, for frames with text, dates and gaps. `fit_` is the fit, with all its verbs.

    Args:
        random_state: A number or a NumPy `RandomState` that fixes the folds, the first weights and the batches.
        family: "binomial", "multinomial" or "ordinal". "auto" goes by the labels.
    """

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        own, y = getattr(y, "dtype", None), column_or_1d(y, warn=True)
        if gaps := pd.isna(y).sum():
            raise DataError(f"`y` contains NaN or another gap in {gaps:,} rows. Drop them.")
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        labels = pd.Categorical(y, dtype=own if isinstance(own, pd.CategoricalDtype) else None)
        self._train(X, labels, sample_weight, "auto")

    def predict_proba(self, X: Any) -> Array:
        """For each row of `X`, the probability of each of `classes_`, as (rows, classes)."""
        return np.asarray(self._predicted(X).reindex(columns=map(plain_level, self.classes_), fill_value=0.0))

    def predict(self, X: Any) -> Array:
        """The likeliest of `classes_` for each row of `X`."""
        if np.isnan(chances := self.predict_proba(X)).any():
            raise DataError('With na_action="drop", a row with a gap has no class. Drop such rows, or use "impute".')
        return np.asarray(self.classes_[chances.argmax(1)])


@docstrings.borrowing(DNNClassifier)
class DNNRegressor(RegressorMixin, _Dnn):  # type: ignore[misc]
    """`gg.dnn` as a regressor, gaussian by default, for frames as they are. `fit_` is the fit, with all its verbs.

    Args:
        family: One of those that `gg.dnn` has for numbers, such as "poisson". "auto" is "gaussian".
    """

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        assert_all_finite(y := column_or_1d(y, warn=True, dtype=float), input_name="y")
        self._train(X, y, sample_weight, "gaussian")

    def predict(self, X: Any) -> Array:
        """The target of each row of `X`, in its own units."""
        return np.array(self._predicted(X))


def _loss_of(model: Model) -> Any:
    return runtime_of(model).objective.heads(model)[0].loss
