"""What `compile` chose, sorted out by output."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet import losses, metrics
from ggnet.base import checks, names, tree
from ggnet.base.warning import warn
from ggnet.data.arrays import match
from ggnet.errors import ArgumentError, ArgumentTypeError
from ggnet.graph import targets
from ggnet.graph.nonlinear import logits_behind
from ggnet.graph.state import State
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.losses import Loss
from ggnet.metrics import scoring
from ggnet.metrics.scoring import Tracked
from ggnet.networks.topology import names_of
from ggnet.tracing.function import run_or_trace


class Head(NamedTuple):
    """One output and what is asked of it."""

    name: str
    loss: Loss | None
    weight: float
    tracked: list[Tracked]

    @property
    def needs_targets(self) -> bool:
        return self.loss is not None or bool(self.tracked)


def _by_output(settings: Mapping[str, Any], name: str, keys: Sequence[str], default: Any = None) -> list[Any]:
    """One loss or weight serves all outputs. A dict may leave some out."""
    value = settings[name]
    if not isinstance(value, Mapping | list | tuple):
        return [default if value is None else value] * len(keys)
    if len(keys) == 1 and not isinstance(value, Mapping) and not name.endswith("metrics"):
        if len(value) != 1:
            raise ArgumentError(f"The model has one output, but `{name}` has {len(value)} items.")
        value = value[0]
    items = match(value, keys, name, "output", keys)
    unset = (key for key, item in zip(keys, items, strict=True) if item is None)
    if name == "loss" and isinstance(value, Mapping) and (missing := [key for key in unset if key not in value]):
        warn(f"compile: `loss` lacks the key {missing[0]!r}, so that output has no loss. Give it None to say so.")
    return [default if item is None else item for item in items]


def heads_for(settings: Mapping[str, Any], keys: Sequence[str]) -> list[Head]:
    heads, taken = [], ["loss", *(f"{key}_loss" for key in keys)]
    columns = (_by_output(settings, name, keys) for name in ("loss", "metrics", "weighted_metrics"))
    for key, weight, loss, plain, weighted in zip(
        keys, _by_output(settings, "loss_weights", keys, 1.0), *columns, strict=True
    ):
        tracked = []
        for group, is_weighted in ((plain, False), (weighted, True)):
            for item in (item for item in tree.leaves(group) if item is not None):
                metric, stem = metrics.get(item), f"{key}_" if len(keys) > 1 else ""
                stem += "weighted_" if is_weighted and f"{stem}{metric.name}" in taken else ""
                taken = names.distinct([*taken, f"{stem}{metric.name}"])
                tracked.append(Tracked(taken[-1], metric, is_weighted, isinstance(item, str)))
        loss = None if loss is None else losses.get(loss)
        if loss is not None and loss.reduction in ("none", None):
            raise ArgumentError(f"compile: the loss {loss.name!r} needs a `reduction` that gives one number.")
        heads.append(Head(key, loss, checks.checked("compile", "loss_weights", weight, checks.number()), tracked))
    return heads


def refuse_constant(name: str, y: Tensor) -> None:
    if y.shape[-1:] == (1,) and logits_behind(y, "softmax") is not None:
        raise ArgumentError(
            f"The output {name!r} is a softmax over one unit, which is always 1. "
            "Use a sigmoid with binary_crossentropy, or two units."
        )


class Scorer(metrics.Metric):
    """The losses and metrics of `compile`, for a step that the user wrote. Its result is a dict of logs."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(name="compile_metrics")
        self._settings = settings
        #: The outputs' names, if the model has some.
        self.output_names: Sequence[str] = ()
        self._keys: list[str] = []
        self._heads: list[Head] = []
        self._losses: dict[str, metrics.Mean] = {}

    @property
    def heads(self) -> list[Head]:
        """Those that it has last scored."""
        return self._heads

    def _use(self, keys: Sequence[str]) -> None:
        if list(keys) != self._keys:
            self._keys, self._heads = list(keys), heads_for(self._settings, keys) if keys else []
            named = [head.name for head in self._heads if head.loss is not None and len(keys) > 1]
            self._losses = {name: metrics.Mean(f"{name}_loss") for name in named}

    def _scored(self, y: Any, y_pred: Any, sample_weight: Any) -> Iterator[tuple[Head, Tensor, Tensor, Any]]:
        outputs = tree.leaves(y_pred)
        keys = self.output_names if len(self.output_names) == len(outputs) else names_of(y_pred, "output")
        self._use(keys := list(y_pred) if isinstance(y_pred, dict) and len(y_pred) == len(outputs) else keys)
        spare = [head.name for head in self._heads if not head.needs_targets]
        if len(spare) == len(keys):
            return
        if y is None:
            raise ArgumentTypeError("`y`, the targets, is missing.")
        is_nested = isinstance(sample_weight, Mapping | list | tuple)
        weights = (
            match(sample_weight, keys, "sample_weight", "output", keys) if is_nested else [sample_weight] * len(keys)
        )
        for head, *ends, weight in zip(
            self._heads, match(y, keys, "y", "output", spare), outputs, weights, strict=True
        ):
            if head.needs_targets:
                y_true, output = targets.floats(*(tree.leaves(end)[0] for end in ends))
                yield head, y_true, output, weight

    def losses(self, y: Any, y_pred: Any, sample_weight: Any) -> list[Tensor]:
        """Each output's, times its weight."""
        values = []
        for head, y_true, output, weight in self._scored(y, y_pred, sample_weight):
            if head.loss is not None:
                refuse_constant(head.name, output)
                values.append((value := head.loss(y_true, output, weight)) * head.weight)
                link = scoring.Reading.of(y_true, output).link
                scoring.warn_of_mistakes(head.name, head.loss, head.tracked, link, output, np.zeros(0))
                if head.name in self._losses:
                    self._losses[head.name].update_state(value, output.shape[0])
        return values

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        def count() -> None:
            for head, y, output, weight in self._scored(y_true, y_pred, sample_weight):
                reading = scoring.Reading.of(y, output)
                for one in head.tracked:
                    scoring.update(
                        one.metric, y, reading.for_metric(one, y, output), weight if one.is_weighted else None
                    )

        run_or_trace(count)

    def members(self) -> dict[str, metrics.Metric]:
        tracked = {one.name: one.metric for head in self._heads for one in head.tracked}
        return {str(x.name): x for x in self._losses.values()} | tracked

    def result(self) -> dict[str, Any]:
        return {name: metric.result() for name, metric in self.members().items()}

    def _get_state(self, weights: Sequence[Variable]) -> State:
        return {"outputs": list(self._keys)}

    def _set_state(self, state: State, weights: Sequence[Variable]) -> None:
        self._use(state["outputs"])
