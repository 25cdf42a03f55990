"""Estimators for scikit-learn's pipelines and searches."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ggnet import layers, losses, optimizers
from ggnet.base import checks, seeds
from ggnet.callbacks import EarlyStopping
from ggnet.data.arrays import as_array
from ggnet.errors import ArgumentError, DataError, MissingExtraError, ShapeError
from ggnet.graph.tensor import Array
from ggnet.models import Model, Sequential
from ggnet.networks.prediction import build_for
from ggnet.networks.runtime import runtime_of
from ggnet.tabular.encoding import Scaling, probabilities
from ggnet.tabular.responses import is_indifferent, limits_its_output

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError:
    raise MissingExtraError(
        "ggnet.sklearn needs scikit-learn 1.6 or newer. Install it: pip install scikit-learn"
    ) from None

__all__ = ["Classifier", "Regressor"]
_DEFAULT_BATCH, _PREDICTION_BATCH = 200, 64


class _Estimator(BaseEstimator):  # type: ignore[misc]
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

    @property
    def _continues(self) -> bool:
        return bool(self.warm_start) and hasattr(self, "model_")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model or, with `warm_start`, go on with the last one."""
        before = dict(vars(self))
        try:
            self._fit(X, y, sample_weight)
        except BaseException:
            # Validation has already noted the new features, which the old model does not take.
            self.__dict__ = before
            raise
        return self

    def _new_model(self, features: int, outputs: int, head: str | None, loss: str) -> Model:
        owner = type(self).__name__
        seed = None if self.random_state is None else int(check_random_state(self.random_state).randint(2**31 - 1))
        with seeds.using(seed):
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

    def _weights(self, sample_weight: Any, x: Array) -> Any:
        """With mean 1, so that a weight of 2 counts as a repeated row."""
        if sample_weight is None:
            return None
        weights = as_array(sample_weight, "sample_weight").astype(float)
        if weights.shape != (len(x),):
            raise ShapeError(f"`sample_weight` must have the shape {(len(x),)}, got {weights.shape}.")
        if weights.min() < 0 or not weights.any():
            raise DataError("`sample_weight` cannot be negative, and needs at least one weight that is not zero.")
        return weights / weights.mean()

    def _train(self, model: Model, x: Array, y: Array, weights: Any) -> None:
        scaling = self._x_scaling if self._continues else Scaling.of(x, bool(self.standardize), weights)
        if self._owns_optimizer:
            model.optimizer.learning_rate, model.optimizer.weight_decay = self.learning_rate, self.weight_decay
        patience = self.n_iter_no_change
        callbacks = [] if patience is None else [EarlyStopping("loss", self.tol, patience)]
        size = _DEFAULT_BATCH if self.batch_size is None else self.batch_size
        history = model.fit(scaling.apply(x), y, size, self.epochs, self.verbose, callbacks, sample_weight=weights)
        self.model_, self.n_iter_, self.loss_curve_ = model, len(history.epoch), history.history.get("loss", [])
        self._x_scaling: Scaling = scaling

    def _outputs(self, x: Any) -> Array:
        check_is_fitted(self, "model_")
        x = validate_data(self, x, reset=False)
        # Whole batches only, so that a row's result does not depend on how many come with it, even by rounding.
        padded = np.pad(self._x_scaling.apply(x), [(0, -len(x) % _PREDICTION_BATCH), (0, 0)], "edge")
        return np.asarray(self.model_.predict(padded, _PREDICTION_BATCH, 0)[: len(x)], float)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A neural-network classifier. By default: one hidden layer on standardised inputs, trained by AdamW.

    `model` may be a function `(n_features, n_classes)` that returns your own model, compiled or not, ending
    in a softmax. Training stops early once the loss has not fallen by `tol` for `n_iter_no_change` epochs.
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
        takes_codes = units == 1 or isinstance(_loss_of(model), losses.SparseCategoricalCrossentropy)
        self._train(model, x, codes if takes_codes else np.eye(units)[codes], self._weights(sample_weight, x))
        self.classes_: Array = classes

    def predict_proba(self, X: Any) -> Array:
        """Each row's probability of each of `classes_`."""
        chances = probabilities(self._outputs(X), getattr(_loss_of(self.model_), "from_logits", False))
        return np.asarray(chances / chances.sum(1, keepdims=True))

    def predict(self, X: Any) -> Array:
        """The likeliest of `classes_` for each row."""
        chosen = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[chosen])


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A neural-network regressor. By default: one hidden layer on standardised data, trained by AdamW.

    `model` may be a function `(n_features, n_targets)` that returns your own model, compiled or not.
    Training stops early once the loss has not fallen by `tol` for `n_iter_no_change` epochs.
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
        """The targets, in their own units."""
        outputs = self._outputs(X)
        values = np.asarray(self._y_scaling.undo(outputs))
        return values[:, 0] if values.shape[1] == 1 else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _loss_of(model: Model) -> Any:
    return runtime_of(model).objective.heads(model)[0].loss
