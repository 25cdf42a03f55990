"""What all optimizers share: their settings, the learning rate and their state."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, cast

import numpy as np

from ggnet.base import checks, names
from ggnet.base.checks import Flag, Fraction, OptionalCount, OptionalPositive, OptionalText
from ggnet.base.configurable import Configurable, fields_of
from ggnet.base.warning import users_line, warn
from ggnet.base.watching import runs_users_code
from ggnet.errors import ArgumentError, ArgumentTypeError, StateError
from ggnet.graph import trace
from ggnet.graph.state import State, Stateful, restore
from ggnet.graph.tensor import Array, Tensor
from ggnet.graph.variable import Variable
from ggnet.optimizers import averages, listing, rates, updates
from ggnet.optimizers.readings import CountReading, RateReading
from ggnet.optimizers.schedules import LearningRateSchedule
from ggnet.optimizers.slots import OptimizerState

Slots = Mapping[str, Tensor]


def _rate_or_schedule(value: Any) -> Any:
    return value if isinstance(value, LearningRateSchedule) else checks.non_negative(value)


def regular_expression(value: Any) -> str:
    try:
        return re.compile(checks.text(value)).pattern
    except re.error as error:
        raise checks.Expected(f"a regular expression ({error})", wrong_type=True) from None


def _set_rate(optimizer: "Optimizer", value: Any) -> None:
    optimizer.learning_rate = value


def _set_count(optimizer: "Optimizer", value: Any) -> None:
    count = checks.checked(type(optimizer).__name__, "iterations", value, checks.natural)
    optimizer._state.steps = count * (optimizer.gradient_accumulation_steps or 1)


LearningRate = Annotated[Any, _rate_or_schedule]
Decay = Annotated[float | None, checks.optional(checks.non_negative)]


class CurrentRate:
    """A field that holds a number or a schedule, and reads as the next step's rate: in a trace, as a tensor."""

    def __init__(self, default: float) -> None:
        self.default = default

    def __get__(self, optimizer: "Optimizer | None", owner: type) -> float:
        if optimizer is None:
            return self.default
        if trace.active() is not None:
            return cast(float, rates.rate_in_trace(optimizer))
        return RateReading.of(rates.rate_at(optimizer, optimizer._state.steps), optimizer, _set_rate)

    def __set__(self, optimizer: "Optimizer", value: Any) -> None:
        optimizer.__dict__["learning_rate"] = value


class Optimizer(Configurable, Stateful):
    """The base class of optimizers.

    A subclass makes its state in `build` and defines `update_step`. Clipping, decay and accumulation come for free.
    """

    learning_rate: LearningRate = CurrentRate(0.001)
    """A number, or a schedule from `gg.optimizers.schedules`. The attribute reads as the next step's rate, and setting
    it rebuilds nothing."""
    _: KW_ONLY
    weight_decay: Decay = None
    """Each update shrinks a weight by this share times the rate, apart from the gradient."""
    clipnorm: OptionalPositive = None
    """The largest norm of each weight's gradient. Set at most one kind of clipping."""
    clipvalue: OptionalPositive = None
    """The largest size of each value of a gradient."""
    global_clipnorm: OptionalPositive = None
    """The largest norm of all gradients together."""
    use_ema: Flag = False
    """Whether to keep a moving average of each weight. When `fit` ends, the weights take their averages."""
    ema_momentum: Fraction = 0.99
    """The share of that average that each update keeps."""
    ema_overwrite_frequency: OptionalCount = None
    """The weights also take their averages every so many updates."""
    loss_scale_factor: OptionalPositive = None
    """`scale_loss` multiplies by it, and `apply` divides by it. It makes no difference to `fit`."""
    gradient_accumulation_steps: Annotated[int | None, checks.optional(checks.integer(2))] = None
    """Updates once in so many batches, by the mean of their gradients. At least 2."""
    name: OptionalText = None
    """A label, which changes nothing."""

    _family = "optimizer"
    _caches = frozenset(("_state", "learning_rate"))
    #: Whether `_update` treats each value by itself, reads only `rate`, and keeps to `_largest_gain`. Then its
    #: results need no check, and a GPU takes all weights as one.
    _is_bounded: ClassVar[bool] = True
    built = False

    def _as_fields(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if "decay" not in fields_of(type(self)) and arguments.pop("decay", None):
            warn("As in Keras 3, `decay` is ignored. Use `weight_decay`, or a schedule such as InverseTimeDecay.")
        return arguments

    def __post_init__(self) -> None:
        if sum(limit is not None for limit in (self.clipnorm, self.clipvalue, self.global_clipnorm)) > 1:
            raise ArgumentError(
                f"{type(self).__name__}: set only one of `clipnorm`, `clipvalue` and `global_clipnorm`."
            )
        self._state: OptimizerState
        vars(self)["_state"] = OptimizerState()

    def apply(self, grads: Iterable[Any], trainable_variables: Iterable[Variable] | None = None) -> None:
        """Takes one step, now or in a trace, by the list `grads` for the list `trainable_variables`.

        None stands for the variables that it was built with. Those that are frozen, or whose gradient is None, stay as
        they are.
        """
        variables = self._state.known if trainable_variables is None else trainable_variables
        if not (isinstance(grads, list | tuple | Iterator) and isinstance(variables, list | tuple | dict | Iterator)):
            raise ArgumentTypeError(f"apply takes a list of gradients and a list of variables.{users_line()}")
        self._state.apply(self, tuple(grads), tuple(variables))

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Variable]]) -> None:
        """As `apply`, for `grads_and_vars`: pairs of a gradient and its variable."""
        pairs = list(grads_and_vars)
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ArgumentTypeError(f"apply_gradients takes pairs, such as zip(grads, variables).{users_line()}")
        self.apply([g for g, _ in pairs], [x for _, x in pairs])

    def scale_loss(self, loss: Any) -> Any:
        """`loss` times `loss_scale_factor`, by which `apply` divides the gradients."""
        return loss * self.loss_scale_factor if self.loss_scale_factor else loss

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """With `use_ema`, gives the variables in `var_list` their moving averages. `fit` does so at its end."""
        averages.finalize(self, var_list)

    # What a user's subclass defines and uses

    def build(self, variables: Sequence[Variable]) -> None:
        """Makes the state for `variables`. The first step calls it."""
        known = self._state.known
        for variable in variables:
            known.setdefault(variable, len(known))
        vars(self)["built"] = True

    def update_step(self, gradient: Any, variable: Variable, learning_rate: Any) -> None:
        """A subclass's rule: assigns one `variable` and its state, from its `gradient` and the `learning_rate`.

        It is traced, so compute with `gg.ops`.
        """
        updates.step_by_rule(self, gradient, variable, learning_rate * rates.correction_in_trace(self))

    def add_variable(
        self, shape: Sequence[int], initializer: Any = "zeros", dtype: Any = None, *, name: str | None = None
    ) -> Variable:
        """A new variable of `shape` and `dtype`, called `name`, that starts as `initializer` says.

        Keep it in an attribute, and it is saved.
        """
        with trace.suspended():
            self._state.made.append(Variable(initializer, shape, dtype, False, name=name))
        return self._state.made[-1]

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> Variable:
        """A variable for the state called `name` of one weight, `reference_variable`.

        It has that weight's shape, and starts as `initializer` says.
        """
        state, kind = self._state, (name or "variable").replace("/", "_")
        taken = state.handed_out.setdefault(reference_variable, [])
        taken.append(kind := names.distinct([*updates.common_slots(self), *taken, kind])[-1])
        if kind not in state.slots.setdefault(reference_variable, {}):
            label = f"{reference_variable.name}_{kind}"
            state.slots[reference_variable][kind] = self.add_variable(reference_variable.shape, initializer, name=label)
        return state.slots[reference_variable][kind]

    def add_optimizer_variables(
        self, trainable_variables: Sequence[Variable], name: str | Sequence[str], initializer: Any = "zeros"
    ) -> Any:
        """A list with `add_variable_from_reference` for each of `trainable_variables`.

        If `name` is a list, it gives a tuple of such lists, and `initializer` may be a list too.
        """
        if isinstance(name, str):
            return [self.add_variable_from_reference(x, name, initializer) for x in trainable_variables]
        starts = initializer if isinstance(initializer, list | tuple) else [initializer] * len(name)
        pairs = list(zip(name, starts, strict=True))
        made = [[self.add_variable_from_reference(x, *pair) for pair in pairs] for x in trainable_variables]
        return tuple([row[number] for row in made] for number in range(len(pairs)))

    def _get_variable_index(self, variable: Variable) -> int:
        return self._state.known[variable]

    def assign(self, variable: Variable, value: Any) -> None:
        """`variable.assign(value)`."""
        variable.assign(value)

    def assign_add(self, variable: Variable, value: Any) -> None:
        """`variable.assign_add(value)`."""
        variable.assign_add(value)

    def assign_sub(self, variable: Variable, value: Any) -> None:
        """`variable.assign_sub(value)`."""
        variable.assign_sub(value)

    # What ggnet's own define
    def _slot_names(self, weight: Variable) -> Sequence[str]:
        return ()

    def _slot_start(self, weight: Variable, name: str) -> Array:
        return weight.numpy() if name == averages.AVERAGE else np.zeros(weight.shape, np.float32)

    def _stored_slots(self, weight: Variable) -> Sequence[Sequence[str]]:
        """As Keras lists them: the first group for one weight after another, then the next group."""
        return [self._slot_names(weight)]

    def _stored_totals(self) -> Sequence[float]:
        """What Keras lists after the slots."""
        return ()

    def _decay_of(self, weight: Variable) -> float | None:
        return self.weight_decay

    def _step_size(self, learning_rate: float, update: int) -> float:
        """The `rate` that `_update` gets. `update` counts from 1."""
        return learning_rate

    def _largest_gain(self) -> float:
        """The most by which an update can exceed the gradient times the learning rate."""
        return 1

    def _update(self, weight: Tensor, g: Tensor, slots: Slots, rate: Tensor) -> tuple[Tensor, Slots]:
        """The new weight and the new slots."""
        raise StateError(f"{type(self).__name__} defines no `update_step`.")

    # State

    @property
    def iterations(self) -> int:
        """The number of updates so far. In a trace, it is an int32 tensor."""
        period = self.gradient_accumulation_steps or 1
        if trace.is_active():
            return cast(int, rates.count_in_trace(self, period))
        return CountReading.of(self._state.steps // period, self, _set_count)

    @property
    def variables(self) -> list[Variable]:
        """The moments and other state of the weights trained so far."""
        slots = [slot for slots in self._state.slots.values() for slot in slots.values()]
        return slots + list(self._own_variables(()).values())

    def get_weights(self) -> list[Array]:
        """The whole state in Keras's order: the count of steps, the rate unless a schedule gives it, the moments."""
        return listing.listed(self, listing.trained_by(self))

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Takes `weights`: a list as `get_weights` gives, or values for `variables`.

        A new optimizer needs `build` first.
        """
        listing.set_weights(self, list(weights))

    def _own_variables(self, weights: Sequence[Variable]) -> dict[str, Variable]:
        slots = (slot for slots in self._state.slots.values() for slot in slots.values())
        return super()._own_variables([*weights, *self._state.known, *slots])

    def _get_state(self, weights: Sequence[Variable]) -> State:
        state, numbers, rate = self._state, {x: number for number, x in enumerate(weights)}, vars(self)["learning_rate"]
        slots = {
            f"{number}/{name}": slot.storage.read()
            for x, number in numbers.items()
            for name, slot in state.slots.get(x, {}).items()
        }
        return {
            **super()._get_state(weights),
            **slots,
            "steps": state.steps,
            "learning_rate": None if type(rate) is not float and runs_users_code(rate) else copy.deepcopy(rate),
            "swapped": [numbers[x] for x in state.swapped if x in numbers],
            "known": [numbers[x] for x in state.known if x in numbers],
            "undecayed": ([numbers[x] for x in state.undecayed if x in numbers], list(state.undecayed_names)),
        }

    def _set_state(self, state: State, weights: Sequence[Variable]) -> None:
        own = self._state
        if state["known"] and not self.built:
            updates.require_built(self, [weights[number] for number in state["known"]])
        for number, weight in enumerate(weights):
            for name in own.slots.get(weight, {}):
                if f"{number}/{name}" not in state:
                    updates.start_again(self, weight, name)
        for key, value in state.items():
            if (place := key.partition("/"))[1]:
                restore(updates.slot_of(self, weights[int(place[0])], place[2]), value)
        super()._set_state(state, weights)
        own.swapped = [weights[number] for number in state.get("swapped", ())]
        own.steps = checks.checked(type(self).__name__, "steps", state["steps"], checks.natural)
        if (rate := state["learning_rate"]) is not None:
            vars(self)["learning_rate"] = checks.checked(type(self).__name__, "learning_rate", rate, _rate_or_schedule)
        spared, patterns = [weights[number] for number in state["undecayed"][0]], state["undecayed"][1]
        if (spared, patterns) != (own.undecayed, own.undecayed_names):
            self.exclude_from_weight_decay(spared, patterns)

    def _changed(self, name: str, value: Any) -> None:
        if name != "learning_rate" or (isinstance(value, LearningRateSchedule) and runs_users_code(value)):
            return super()._changed(name, value)
        # The rate is data to the programs, so they stay valid.
        if not isinstance(value, LearningRateSchedule):
            require_settable_rate(self)
        elif "_state" in vars(self) and rates.traced_schedule(self) is not None:
            super()._changed(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("_") or runs_users_code(self) or hasattr(self, name)):
            raise ArgumentError(
                f"{type(self).__name__} has no setting `{name}`. {names.suggest(name, self.get_config())}"
            )
        super().__setattr__(name, value)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Spares some weights from decay, in place of any that were spared before.

        They are those in `var_list`, and those whose short name, such as "bias", a regular expression in `var_names`
        finds.
        """
        owner = "exclude_from_weight_decay"
        weights = checks.checked(
            owner, "var_list", var_list or (), checks.sequence(checks.instance_of(Variable, "a weight"))
        )
        patterns = checks.checked(owner, "var_names", var_names or (), checks.sequence(checks.text))
        for pattern in patterns:
            checks.checked(owner, "var_names", pattern, regular_expression)
        self._state.undecayed, self._state.undecayed_names = list(weights), list(patterns)
        super()._changed("weight_decay", None)

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)
        if "_state" not in values:  # version 0.1.0 has its fields on the optimizer itself
            vars(self)["_state"] = OptimizerState(
                *(vars(self).pop(f"_{x.name}") for x in dataclasses.fields(OptimizerState))
            )


def optimizer_state(optimizer: Optimizer) -> OptimizerState:
    return optimizer._state


def require_settable_rate(optimizer: Optimizer) -> None:
    if isinstance(vars(optimizer).get("learning_rate"), LearningRateSchedule):
        raise StateError("The learning rate follows a schedule, so it cannot be set to a number.")
