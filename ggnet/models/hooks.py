"""The steps that a subclass of `Model` may write for itself, as they are by default."""

import functools
from collections.abc import Sequence
from typing import Any

from ggnet import losses
from ggnet.base import tree
from ggnet.base.configurable import Computed
from ggnet.errors import StateError
from ggnet.graph import functions as f
from ggnet.graph.bodies import tensors_in
from ggnet.graph.tensor import Tensor
from ggnet.layers.structure import parameters_of, title_of
from ggnet.metrics import Metric
from ggnet.networks import parts
from ggnet.networks.network import Network
from ggnet.networks.objective import objective_of
from ggnet.networks.prediction import has_heads
from ggnet.networks.runtime import has_own_steps, runtime_of
from ggnet.optimizers.updates import build_for_training
from ggnet.tracing.function import run_or_trace
from ggnet.tracing.tape import GradientTape
from ggnet.utils import unpack_x_y_sample_weight


class Steps(Network):
    """Each step is traced once per batch shape, so a Python side effect in it runs once, and not at every batch."""

    def train_step(self, data: Any) -> dict[str, Any]:
        """Train on one batch, and return the logs by name. `data` is `x`, `(x, y)` or `(x, y, sample_weight)`.

        Define your own to change how `fit` trains: take gradients with `gg.GradientTape`, and pass them to
        `self.optimizer.apply`. It is traced once per batch shape, so keep what changes in a `gg.Variable` or a metric.
        A log that is a metric's `result()` covers the epoch, and any other is the last batch's value.
        """
        with GradientTape() as tape:
            loss, scored = self._scored(data, True)
            loss = self.optimizer.scale_loss(loss)
        weights = self.trainable_weights
        build_for_training(self.optimizer, self.weights)
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return self.compute_metrics(*scored)

    def test_step(self, data: Any) -> dict[str, Any]:
        """The logs by name for one batch of `evaluate` or of validation. `data` is as in `train_step`."""
        return self.compute_metrics(*self._scored(data, False)[1])

    def predict_step(self, data: Any) -> Any:
        """What `predict` gives for `data`, one batch of inputs."""
        return self(data)

    def _scored(self, data: Any, training: bool) -> tuple[Tensor, tuple[Any, ...]]:
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        scored = x, y, self(x, training=training), sample_weight
        named = dict(zip(("x", "y", "y_pred", "sample_weight"), scored, strict=True))
        takes_training = "training" in parameters_of(type(self).compute_loss)
        loss = f.sum(self.compute_loss(**named, **{"training": training} if takes_training else {}))
        objective_of(self).trackers[0].update_state(loss, tree.leaves(x)[0].shape[0])
        return loss, scored

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        """The sum of the compiled losses and of `losses`. Define your own to change what a step minimises.

        Args:
            x: The batch's inputs, for your own version to use.
            y: Its targets.
            y_pred: The model's outputs.
            sample_weight: Its weights, or None.
            training: Whether the step trains, for your own version to use.
        """

        scorer = objective_of(self).trackers[1]
        return run_or_trace(lambda: self._total([*scorer.losses(y, y_pred, sample_weight), *self.losses]))

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Any]:
        """Updates the compiled metrics, and returns `get_metrics_result()`.

        `x`, `y`, `y_pred` and `sample_weight` are as in `compute_loss`.
        """
        if _has_metrics(self):
            objective_of(self).trackers[1].update_state(y, y_pred, sample_weight)
        return self.get_metrics_result()

    def get_metrics_result(self) -> dict[str, Any]:
        """The result of each of `metrics`, by name."""
        return tree.flat_dict({metric.name: metric.result() for metric in self.metrics})

    @Computed
    def metrics(self) -> list[Metric]:
        """Those that each epoch and each evaluation resets: the compiled ones, and those in its layers' attributes.

        With steps of its own, the first two are "loss" and "compile_metrics", which stands for all the compiled ones.
        """
        compiled: list[Metric] = []
        if has_own_steps(self) and hasattr(runtime_of(self).objective, "trackers"):
            compiled += objective_of(self).trackers[: 2 if _has_metrics(self) or _has_several_losses(self) else 1]
        elif has_heads(self):
            compiled += (one.metric for head in objective_of(self).heads(self) for one in head.tracked)
        return list(dict.fromkeys([*compiled, *parts.attribute_metrics(self)]))

    def reset_metrics(self) -> None:
        """Reset each of `metrics`."""
        for metric in self.metrics:
            metric.reset_state()

    @Computed
    def loss(self) -> Any:
        """The loss that `compile` was given."""
        if not hasattr(objective := runtime_of(self).objective, "settings"):
            raise AttributeError(f"{title_of(self)} is not compiled, so it has no `loss`.")
        return tree.transform(lambda x: losses.get(x) if isinstance(x, str) else x, objective.settings["loss"])

    def compiled_loss(self, y: Any, y_pred: Any, sample_weight: Any = None, regularization_losses: Any = None) -> Any:
        """As in Keras 2: the compiled losses of `y` and `y_pred` under `sample_weight`, plus `regularization_losses`.

        It counts that sum in the metric "loss".
        """
        tracker, scorer = objective_of(self).trackers

        def total() -> Tensor:
            loss = self._total([*scorer.losses(y, y_pred, sample_weight), *(regularization_losses or ())])
            tracker.update_state(loss, tensors_in(y_pred)[0].shape[0])
            return loss

        return run_or_trace(total)

    @Computed
    def compiled_metrics(self) -> Metric:
        """As in Keras 2: its `update_state` updates all the compiled metrics."""
        return objective_of(self).trackers[1]

    def _total(self, terms: Sequence[Tensor]) -> Tensor:
        if not terms:
            raise StateError(f"{title_of(self)} was compiled without a loss. Give `compile` one.")
        return functools.reduce(f.add, terms)


def _has_metrics(model: Network) -> bool:
    settings = objective_of(model).settings
    return any(x is not None for x in tree.leaves([settings["metrics"], settings["weighted_metrics"]]))


def _has_several_losses(model: Network) -> bool:
    return bool(objective_of(model).trackers[1].members())
