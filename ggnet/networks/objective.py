"""What `compile` chose."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ggnet import losses, metrics, optimizers
from ggnet.base import tree
from ggnet.base.watching import Edits, Watched
from ggnet.errors import GgnetError, StateError
from ggnet.graph.nonlinear import ending_of
from ggnet.graph.tensor import Tensor, placeholder
from ggnet.graph.trace import Trace
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import infer, symbol_of
from ggnet.losses import Loss
from ggnet.networks.heads import Head, Scorer, heads_for, refuse_constant
from ggnet.networks.network import Network
from ggnet.networks.parts import own_metrics
from ggnet.networks.prediction import forward
from ggnet.networks.runtime import has_own_steps, signature_of
from ggnet.networks.topology import Signature


class Objective(Watched):
    """`settings` holds `compile`'s arguments as they were given, because a model may not be built yet."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = tree.transform(lambda leaf: leaf, dict(settings))
        for name, get in {"loss": losses.get, "metrics": metrics.get, "weighted_metrics": metrics.get}.items():
            for leaf in tree.leaves(settings[name]):
                if leaf is not None:
                    get(leaf)
        self._leaves = tuple(tree.leaves(self.settings))
        self._heads: list[Head] = []
        self._io_signature: Signature | None = None
        self._cutoffs: tuple[Any, list[float]] = None, []
        self.warnings: set[str] = set()
        #: For a table's standardised response: what `responses.divisor_of` found, once it has been asked.
        self.divisors: dict[Any, float | None] = {}
        #: The names that a `test_step` gave when it was last traced.
        self.test_logs: list[str] = []
        #: What a `compile` of the user's own was called with.
        self.arguments: tuple[Any, Any] | None = None

    @functools.cached_property
    def trackers(self) -> tuple[metrics.Mean, Scorer]:
        """For a model with steps of its own."""
        return metrics.Mean("loss"), Scorer(self.settings)

    def _attributes(self) -> dict[str, Any]:
        """The lists and dicts are its own copies, so only the objects in them can change."""
        return {"_leaves": self._leaves}

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            Objective,
            (self.settings,),
            {x: vars(self).get(x) for x in ("arguments", "trackers") if vars(self).get(x)},
        )

    def heads(self, model: Network) -> list[Head]:
        if self._io_signature is not signature_of(model):
            self._heads = heads_for(self.settings, signature_of(model).output_names)
            endings_of(model, [head.name for head in self._heads if head.loss is not None])
            self._io_signature = signature_of(model)
        return self._heads

    def cutoffs(self, model: Network) -> list[float]:
        """For each output, the value at which a single unit stands for a probability of a half."""
        if self._cutoffs[0] != (variant := model._runtime.variant(model)):
            pairs = zip(self.heads(model), signature_of(model).output_specs, endings_of(model), strict=True)
            are_logits = (end != "sigmoid" and _takes_logits(head.loss, len(y.shape)) for head, y, end in pairs)
            self._cutoffs = variant, [0 if is_logit else 0.5 for is_logit in are_logits]
        return self._cutoffs[1]

    def log_names(self, model: Network) -> list[str]:
        heads = self.heads(model)
        by_output = [f"{head.name}_loss" for head in heads if head.loss is not None and len(heads) > 1]
        return ["loss", *by_output, *(one.name for head in heads for one in head.tracked)]


class MissingObjective(NamedTuple):
    """Stands in for the settings of a loaded model that name something the user did not supply."""

    why: str
    #: As the file had them, so that saving again loses nothing.
    encoded: Any
    #: The optimizer's state, if it is the optimizer or its schedule that is missing.
    steps: int = 0
    slots: Mapping[str, Any] = {}


def _takes_logits(loss: Loss | None, rank: int) -> bool:
    """For a single unit. The loss is traced, because a user's own may call a cross-entropy inside."""
    with Trace(is_dry=True).active() as trace, contextlib.suppress(GgnetError):
        y_true, y_pred = placeholder((1,) * rank), placeholder((1,) * rank)
        if loss is not None:
            loss.call(y_true, y_pred)
    return y_pred in trace.logits


def endings_of(model: Network, with_losses: Sequence[str] = ()) -> list[str | None]:
    """It refuses a constant output among those that are named in `with_losses`."""
    endings: list[str | None] = []

    def check(*inputs: Tensor) -> list[Tensor]:
        outputs = forward(model, list(inputs))
        for name, y in zip(signature_of(model).output_names, outputs, strict=True):
            if name in with_losses:
                refuse_constant(name, y)
        endings[:] = map(ending_of, outputs)
        return outputs

    infer(check, [symbol_of(spec, model) for spec in signature_of(model).input_specs], {})
    return endings


def objective_of(model: Network) -> Objective:
    if model._runtime.objective is None:
        raise StateError(f"{title_of(model)} is not compiled. Call model.compile(optimizer, loss) first.")
    if isinstance(model._runtime.objective, MissingObjective):
        raise StateError(
            f"{title_of(model)} can only predict. {model._runtime.objective.why} Or call model.compile again."
        )
    objective: Objective = model._runtime.objective
    return objective


def compile_model(
    model: Network, optimizer: Any, loss: Any, loss_weights: Any, plain: Any, weighted: Any, backend: str | None
) -> None:
    optimizer = optimizers.get(optimizer)
    objective = Objective({"loss": loss, "loss_weights": loss_weights, "metrics": plain, "weighted_metrics": weighted})
    if model._io_signature and not has_own_steps(model):
        objective.heads(model)
    if backend is not None:
        model.to(backend)
    model._runtime.forget()
    model._runtime.unclaimed = {}
    model.optimizer, model._runtime.objective = optimizer, objective
    Edits.total += 1


def logged_metrics(model: Network) -> dict[str, metrics.Metric]:
    """By the names of their logs."""
    own = {str(metric.name): metric for metric in own_metrics(model)}
    if has_own_steps(model):
        return own | objective_of(model).trackers[1].members()
    return own | {one.name: one.metric for head in objective_of(model).heads(model) for one in head.tracked}
