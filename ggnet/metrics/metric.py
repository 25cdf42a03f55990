"""The base of metrics: each batch gives a few sums on the device, and the host finishes them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import numpy as np

from ggnet.base import checks, names, tree
from ggnet.base.checks import OptionalText
from ggnet.base.configurable import Configurable, overridden
from ggnet.base.warning import users_line
from ggnet.errors import ArgumentTypeError, StateError
from ggnet.graph import functions as f
from ggnet.graph import targets, trace
from ggnet.graph.composites import node_of
from ggnet.graph.state import State, Stateful, variables_in
from ggnet.graph.tensor import Array, Op, Tensor, as_tensor
from ggnet.graph.variable import LOOSE, STATE, TOTAL, Action, Ledger, Variable
from ggnet.tracing.function import run_or_trace


def ratio(numerator: Any, denominator: Any) -> Array:
    """0 where the denominator is 0."""
    result = np.zeros(np.shape(denominator))
    np.divide(numerator, denominator, out=result, where=np.not_equal(denominator, 0))
    return result


def _no_result(name: str) -> Tensor:
    raise StateError(
        f"The host computes the result of the metric {name!r}, so a traced function can only return it as it is."
    )


_HOST_RESULT = Op("result", definition=_no_result)
_MOST_PENDING = 256


def _precision(value: Any) -> str | None:
    """Totals are kept in float64, so either will do."""
    if value is not None and checks.numeric_type(value) not in ("float32", "float64"):
        raise checks.Expected('None, "float32" or "float64"')
    return None if value is None else checks.numeric_type(value)


def _plain(value: Any) -> Any:
    return value.item() if not (value := np.asarray(value)).ndim else value


def _reporting(result: Callable[["Metric"], Any]) -> Callable[["Metric"], Any]:
    """`result` gives plain numbers. In a trace it gives tensors that are known for what they are, so that a log of one
    costs a step nothing."""

    @functools.wraps(result)
    def reporting(self: "Metric") -> Any:
        if (current := trace.active()) is None:
            return tree.transform(_plain, result(self))
        tensors = tree.transform(f.copy, result(self))
        for number, y in enumerate(tree.leaves(tensors)):
            current.results[y] = functools.partial(lambda number: tree.leaves(reporting(self))[number], number)
        return tensors

    return reporting


class Metric(Configurable, Stateful):
    """The base class of metrics. A subclass keeps its state in `add_variable`, and defines `update_state` and `result`.

    For the mean of a value per row, a function `(y_true, y_pred)` in `gg.ops` will do. Give a metric to `compile`, or
    feed it yourself. Calling it does `update_state`, and then gives `result()`.

    Example:
        >>> class Positives(gg.metrics.Metric):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.count = self.add_variable((), "zeros")
        ...     def update_state(self, y_true, y_pred, sample_weight=None):
        ...         self.count.assign_add(ops.sum(y_true))
        ...     def result(self):
        ...         return self.count
        >>> Positives()([1.0, 0.0, 1.0], [0.9, 0.2, 0.4])
        2.0
    """

    _: KW_ONLY
    name: OptionalText = None
    """Its key in the logs. None means the class's name in snake case."""
    dtype: Annotated[str | None, _precision] = None
    """None, "float32" or "float64". It changes nothing: the built-in metrics keep their totals in float64."""

    _family = "metric"
    #: "min" or "max": which way is better.
    _direction: ClassVar[str | None] = None
    #: Whether the statistics of batches simply add up. If not, `_merge` joins them.
    _is_additive: ClassVar[bool] = True
    #: The counts behind what `fit` or `evaluate` reported last, until `update_state` goes on with its own.
    _reported: Array | None = None
    _total: Array | None = None
    _caches = frozenset(("_pending", "_reported", "_total"))

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "result" in vars(cls):
            cls.result = _reporting(cls.result)  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        if type(self)._result is Metric._result and type(self).result is Metric.result:
            raise ArgumentTypeError(
                f"{type(self).__name__}: a subclass of Metric must define `update_state` and `result`."
            )
        self.__dict__["name"] = self.name or self._kind

    def __setattr__(self, name: str, value: Any) -> None:
        for leaf in tree.leaves(value):
            if isinstance(leaf, Variable) and leaf.role == LOOSE and not leaf.learned:
                leaf.role = TOTAL
        super().__setattr__(name, value)

    def add_variable(
        self,
        shape: Sequence[int],
        initializer: Any,
        dtype: Any = None,
        aggregation: str = "sum",
        name: str | None = None,
    ) -> Variable:
        """A new variable for a part of the state. Keep it in an attribute.

        Args:
            shape: Its shape, which is () for a number.
            initializer: An initializer or its name, such as "zeros".
            dtype: As for a `Variable`.
            aggregation: How the ranks' changes to it are joined under MPI: "sum" or "mean".
            name: What messages call it.
        """
        with trace.suspended():
            variable = Variable(initializer, shape, dtype, False, name=name)
        adds = checks.checked("add_variable", "aggregation", aggregation, checks.one_of("sum", "mean")) == "sum"
        variable.role = TOTAL if adds else STATE
        return variable

    def add_weight(
        self, shape: Sequence[int] = (), initializer: Any = "zeros", dtype: Any = None, name: str | None = None
    ) -> Variable:
        """`add_variable(shape, initializer, dtype, name=name)`, which gives a scalar 0 by default."""
        return self.add_variable(shape, initializer, dtype, name=name)

    @property
    def variables(self) -> list[Variable]:
        """The state of a subclass. The built-in metrics have none: they count on the host, in float64."""
        return [x for x in variables_in(self).values() if x.is_state]

    @property
    def _kind(self) -> str:
        return names.snake_case(type(self).__name__)

    def _statistics(self, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> list[Tensor]:
        raise StateError(f"{type(self).__name__} cannot be updated with targets and predictions.")

    def _expects(self, y_pred: Tensor) -> str | None:
        """Of a classifier: "probabilities" or "logits", or None if either will do."""
        return "probabilities"

    def _mistake(self, y_pred: Tensor) -> str | None:
        """The end of a warning, if it is almost surely not meant for such an output."""
        return None

    def _merge(self, total: Array, batch: Array) -> Array:
        return np.asarray(total + batch)

    def _result(self, total: Array) -> Any:
        raise NotImplementedError

    def _weights(self, values: Tensor, y_pred: Tensor, weight: Tensor | None) -> Tensor | None:
        """Each value's weight, with padding at 0."""
        if weight is not None and values.ndim < y_pred.ndim and targets.is_per_element(weight, y_pred):
            weight = f.mean(weight, -1)
        spread = None if weight is None else targets.spread(weight, values, self._kind)
        return targets.combined(spread, targets.mask_for(values, y_pred))

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count the targets `y_true` and the outputs `y_pred` too, now or in a trace.

        `sample_weight` has a weight for each row, step or output element. For compiled metrics, `fit` and `evaluate`
        keep their own counts.
        """
        weight = None if sample_weight is None else as_tensor(sample_weight)
        self._count(lambda: self._statistics(*targets.floats(y_true, y_pred), weight))  # type: ignore[call-arg]

    def _count(self, statistics: Callable[[], list[Tensor]]) -> None:
        def enter() -> None:
            current, batch = trace.current(), f.concatenate([f.reshape(part, -1) for part in statistics()])
            ledger = self._ledger(batch.size)
            ledger.uses += current.repeats
            if not self._is_additive and (ledger.uses > 1 or current.sharing):
                raise StateError(f"{type(self).__name__} takes one batch per step of your own, in one process.")
            ledger.assign_add(batch)

        run_or_trace(enter)

    def _ledger(self, size: int) -> Ledger:
        pending = vars(self).setdefault("_pending", [])

        def book(numbers: memoryview) -> Action:
            if len(pending) >= _MOST_PENDING:
                self._settled()
            return pending.append, numbers.tobytes()

        trace.current().met[id(self)] = self
        ledger = Ledger.for_owner(self, size, book)
        ledger.role = TOTAL
        return ledger

    def _settled(self) -> Array | None:
        """The total, with the batches that were waiting. Adding many at a time costs a step less."""
        if pending := vars(self).get("_pending"):
            fresh = np.frombuffer(b"".join(pending), np.float32).reshape(len(pending), len(pending[0]) // 4)
            batches = np.vstack([fresh] if self._total is None else [self._total, fresh], dtype=float)
            self._reset_to(batches.sum(0) if self._is_additive else functools.reduce(self._merge, batches))
        return self._total

    def _reset_to(self, total: Array | None) -> None:
        own, pending = vars(self), vars(self).get("_pending", [])
        # With no call between them, so that Ctrl-C cannot count a batch twice.
        own["_total"], own["_reported"], pending[:] = total, None, ()

    def _traced_result(self) -> Tensor:
        return node_of(_HOST_RESULT, [self.name], ())  # type: ignore[no-any-return]

    @_reporting
    def result(self) -> Any:
        """The value over all that `update_state` saw or, if that came later, what `fit` or `evaluate` reported."""
        if trace.is_active():
            return self._traced_result()
        total = self._settled()
        total = total if self._reported is None else self._reported
        return 0.0 if total is None else self._result(total)

    def reset_state(self) -> None:
        """Forget what was counted. Variables become zeros, and metrics in its attributes are reset too."""
        if trace.is_active() and type(self)._result is not Metric._result:
            raise StateError(f"{type(self).__name__} counts on the host. Reset it outside the trace.{users_line()}")
        self._reset_to(None)
        for variable in self.variables:
            variable.assign(np.zeros(variable.shape))
        for inner in tree.leaves(list(vars(self).values())):
            if isinstance(inner, Metric):
                inner.reset_state()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.update_state(*args, **kwargs)
        return self.result()

    def _get_state(self, weights: Sequence[Variable]) -> State:
        total = self._settled()
        return {**super()._get_state(weights), "total": None if total is None else total.tolist()}

    def _set_state(self, state: State, weights: Sequence[Variable]) -> None:
        super()._set_state(state, weights)
        self._reset_to(None if state["total"] is None else np.array(state["total"], float))


def has_own_state(metric: Any) -> bool:
    """Whether only its `update_state` and `result` can tell its value."""
    return isinstance(metric, Metric) and bool(overridden(type(metric), "update_state", "result"))
