"""What all optimizers share: their settings, the learning rate and their state."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any

from ggnet.base import checks, names
from ggnet.base.checks import OptionalPositive, OptionalText
from ggnet.base.configurable import Configurable
from ggnet.errors import ArgumentError, ArgumentTypeError, StateError
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.optimizers.schedules import LearningRateSchedule

Slots = Mapping[str, Tensor]


def _rate_or_schedule(value: Any) -> Any:
    return value if isinstance(value, LearningRateSchedule) else checks.non_negative(value)


LearningRate = Annotated[Any, _rate_or_schedule]


class CurrentRate:
    """A field that holds a number or a schedule, and reads as the next step's rate."""

    def __init__(self, default: float) -> None:
        self.default = default

    def __get__(self, optimizer: "Optimizer | None", owner: type) -> float:
        if optimizer is None:
            return self.default
        rate = optimizer.__dict__["learning_rate"]
        if type(rate) is not float:
            rate = checks.checked(type(rate).__name__, "its result", rate(optimizer._state.steps), checks.non_negative)
        return float(rate)

    def __set__(self, optimizer: "Optimizer", value: Any) -> None:
        optimizer.__dict__["learning_rate"] = value


@dataclass
class OptimizerState:
    #: Batches, which under accumulation are more than the updates.
    steps: int = 0
    slots: dict[Variable, dict[str, Variable]] = field(default_factory=dict)
    undecayed: list[Variable] = field(default_factory=list)
    undecayed_names: list[str] = field(default_factory=list)

    def slot(self, weight: Variable, name: str) -> Variable:
        slots = self.slots.setdefault(weight, {})
        if name not in slots:
            slots[name] = Variable.zeros(weight.shape, f"{weight.name}_{name}")
        return slots[name]

    def idle_totals(self, trained: Mapping[Variable, Any]) -> list[Variable]:
        """The accumulators of weights that are frozen now. They are cleared too, or unfreezing would apply them."""
        return [own["accumulator"] for x, own in self.slots.items() if "accumulator" in own and x not in trained]


class Optimizer(Configurable):
    """The base class. `weight_decay` is decoupled, and at most one kind of clipping may be set."""

    learning_rate: LearningRate = CurrentRate(0.001)
    _: KW_ONLY
    weight_decay: Annotated[float | None, checks.optional(checks.non_negative)] = None
    clipnorm: OptionalPositive = None
    clipvalue: OptionalPositive = None
    global_clipnorm: OptionalPositive = None
    gradient_accumulation_steps: Annotated[int | None, checks.optional(checks.integer(2))] = None
    name: OptionalText = None

    _family = "optimizer"

    def __post_init__(self) -> None:
        if sum(limit is not None for limit in (self.clipnorm, self.clipvalue, self.global_clipnorm)) > 1:
            raise ArgumentError(
                f"{type(self).__name__}: set only one of `clipnorm`, `clipvalue` and `global_clipnorm`."
            )
        self._state = OptimizerState()

    # What a subclass defines

    def _slot_names(self) -> Sequence[str]:
        return ()

    def _step_size(self, learning_rate: float, update: int) -> float:
        """The `rate` that `_update` gets. `update` counts from 1."""
        return learning_rate

    def _largest_gain(self) -> float:
        """The most by which an update can exceed the gradient times the learning rate."""
        return 1

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        """The new weight and the new slots."""
        raise StateError(f"{type(self).__name__} defines no update. Use SGD, Adam, AdamW or RMSprop.")

    # State

    @property
    def iterations(self) -> int:
        """The number of updates so far."""
        return self._state.steps // (self.gradient_accumulation_steps or 1)

    @property
    def variables(self) -> list[Variable]:
        """The moments and other state of the weights trained so far."""
        return [slot for slots in self._state.slots.values() for slot in slots.values()]

    def _changed(self, name: str, value: Any) -> None:
        if name != "learning_rate":
            return super()._changed(name, value)
        # The rate is data to the programs, so they stay valid.
        if not isinstance(value, LearningRateSchedule):
            require_settable_rate(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(self, name):
            raise ArgumentError(
                f"{type(self).__name__} has no setting `{name}`. {names.suggest(name, self.get_config())}"
            )
        super().__setattr__(name, value)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Spare these weights, and those whose short name (such as "bias") one of the regular expressions finds."""
        owner = "exclude_from_weight_decay"
        weights = checks.checked(
            owner, "var_list", var_list or (), checks.sequence(checks.instance_of(Variable, "a weight"))
        )
        patterns = checks.checked(owner, "var_names", var_names or (), checks.sequence(checks.text))
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ArgumentTypeError(f"{owner}: {pattern!r} is not a regular expression: {error}.") from None
        self._state.undecayed, self._state.undecayed_names = list(weights), list(patterns)
        super()._changed("weight_decay", None)

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)
        if "_state" not in values:  # version 0.1.0 has its fields on the optimizer itself
            self._state = OptimizerState(*(vars(self).pop(f"_{x.name}") for x in dataclasses.fields(OptimizerState)))


def optimizer_state(optimizer: Optimizer) -> OptimizerState:
    return optimizer._state


def require_settable_rate(optimizer: Optimizer) -> None:
    if isinstance(vars(optimizer).get("learning_rate"), LearningRateSchedule):
        raise StateError("The learning rate follows a schedule, so it cannot be set to a number.")
