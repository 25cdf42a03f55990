"""The graph of an update: accumulation, clipping and weight decay around an optimizer's own rule."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ggnet.base.configurable import overridden
from ggnet.base.machine import require_memory
from ggnet.base.warning import users_line, warn
from ggnet.base.watching import Watched, is_built_in
from ggnet.errors import ArgumentTypeError, ShapeError, StateError
from ggnet.graph import functions as f
from ggnet.graph import nn, trace
from ggnet.graph import primitives as p
from ggnet.graph.control import cond
from ggnet.graph.dtypes import FLOAT
from ggnet.graph.tensor import Before, Tensor, as_tensor
from ggnet.graph.variable import Variable
from ggnet.optimizers import averages, rates

if TYPE_CHECKING:
    from ggnet.optimizers.optimizer import Optimizer


class Rule(NamedTuple):
    """What a trainer needs to know of an optimizer's `_update`."""

    step_size: Callable[[float, int], float]
    largest_gain: float


def rule_of(optimizer: "Optimizer") -> Rule:
    return Rule(optimizer._step_size, optimizer._largest_gain())


def slot_of(optimizer: "Optimizer", weight: Variable, name: str) -> Variable:
    """Made on first use."""
    slots = optimizer._state.slots.setdefault(weight, {})
    if name not in slots:
        require_memory(weight.nbytes, f"A tensor of shape {weight.shape}")
        slots[name] = Variable.of(optimizer._slot_start(weight, name), f"{weight.name}_{name}")
    return slots[name]


def start_again(optimizer: "Optimizer", weight: Variable, name: str) -> None:
    slot_of(optimizer, weight, name).write(optimizer._slot_start(weight, name))


def common_slots(optimizer: "Optimizer") -> list[str]:
    """Those that the settings ask for, under any rule."""
    return [averages.AVERAGE] * optimizer.use_ema + ["accumulator"] * bool(optimizer.gradient_accumulation_steps)


def _decay(optimizer: "Optimizer", weight: Variable) -> float:
    state = optimizer._state
    spared = weight in state.undecayed or any(re.search(pattern, weight.name) for pattern in state.undecayed_names)
    return 0.0 if spared else optimizer._decay_of(weight) or 0.0


def _clip(optimizer: "Optimizer", gs: list[Tensor]) -> list[Tensor]:
    def shrink(squares: Tensor, limit: float) -> Tensor:
        return f.divide(limit, f.maximum(f.sqrt(squares), limit))

    if optimizer.clipnorm:
        return [g * shrink(nn.sum_of_squares(g), optimizer.clipnorm) for g in gs]
    if optimizer.global_clipnorm and gs:
        factor = shrink(f.sum(f.stack([nn.sum_of_squares(g) for g in gs])), optimizer.global_clipnorm)
        return [g * factor for g in gs]
    return [f.clip(g, -optimizer.clipvalue, optimizer.clipvalue) for g in gs] if optimizer.clipvalue else gs


def has_own_rule(optimizer: "Optimizer") -> bool:
    return bool(overridden(type(optimizer), "update_step", "apply", "apply_gradients"))


def is_plain(optimizer: "Optimizer") -> bool:
    """Whether its update needs only the two rates from the host, and is known to stay finite."""
    is_simple = optimizer._is_bounded and not (optimizer.use_ema or has_own_rule(optimizer))
    return is_simple and rates.traced_schedule(optimizer) is None


def are_bounded(weights: Iterable[Variable]) -> bool:
    """Whether their constraints are known to keep them finite."""
    return all(x.constraint is None or is_built_in(type(x.constraint)) for x in weights)


class Trainee(NamedTuple):
    """A weight, or several as one, with what its update needs."""

    weight: Variable
    g: Any
    slots: dict[str, Variable]
    decay: float


def _slots(optimizer: "Optimizer", weight: Variable, names: Sequence[str]) -> dict[str, Variable]:
    return {name: slot_of(optimizer, weight, name) for name in names}


def trainees_of(optimizer: "Optimizer", gradients: Mapping[Variable, Tensor]) -> list[Trainee]:
    def names(weight: Variable) -> list[str]:
        own = () if overridden(type(optimizer), "update_step") else optimizer._slot_names(weight)
        return [*common_slots(optimizer), *own]

    return [Trainee(x, g, _slots(optimizer, x, names(x)), _decay(optimizer, x)) for x, g in gradients.items()]


def _step(optimizer: "Optimizer", one: Trainee, step_size: Tensor, go: Tensor | None) -> None:
    value, new_slots = optimizer._update(one.weight, one.g, one.slots, step_size)
    for variable, new in ((one.weight, value), *((one.slots[name], new) for name, new in new_slots.items())):
        variable.assign(new if go is None else nn.committed(go, new, variable))


def step_by_rule(optimizer: "Optimizer", g: Tensor, weight: Variable, step_size: Tensor) -> None:
    _step(optimizer, Trainee(weight, g, _slots(optimizer, weight, optimizer._slot_names(weight)), 0), step_size, None)


def update(optimizer: "Optimizer", gradients: Mapping[Variable, Tensor], both: Sequence[Tensor], applies: bool) -> None:
    """Assigns, in a trace. `both` are the learning rate and the step size. Unless it `applies`, it only accumulates."""
    update_all(optimizer, trainees_of(optimizer, gradients), optimizer._state.idle_totals(gradients), both, applies)


def update_all(
    optimizer: "Optimizer",
    trainees: Sequence[Trainee],
    idle: Sequence[Variable],
    both: Sequence[Tensor],
    applies: bool,
    go: Tensor | None = None,
) -> None:
    """If `go` is 0, and the gradients and both rates are too, nothing changes."""
    _descend(optimizer, trainees, idle, both, applies, go)
    if optimizer.use_ema:
        averages.follow(optimizer, [(x.weight, x.slots[averages.AVERAGE]) for x in trainees])
    for one in trainees:
        _constrain(one.weight, go)


def _constrain(weight: Variable, go: Tensor | None) -> None:
    if (constraint := weight.constraint) is None:
        return
    if isinstance(constraint, Watched):
        trace.current().met[id(constraint)] = constraint
    try:
        new = as_tensor(constraint(weight.value))
        if new.shape != weight.shape:
            raise ShapeError(f"It gave the shape {new.shape}.")
    except ShapeError as error:
        raise ShapeError(f"The constraint of {weight.path!r} does not fit its shape {weight.shape}. {error}") from None
    weight.assign(new if go is None else p.select(go, new, weight.value))


def _descend(
    optimizer: "Optimizer",
    trainees: Sequence[Trainee],
    idle: Sequence[Variable],
    both: Sequence[Tensor],
    applies: bool,
    go: Tensor | None,
) -> None:
    gs, (learning_rate, step_size) = [x.g for x in trainees], both
    if count := optimizer.gradient_accumulation_steps:
        totals = [x.slots["accumulator"] for x in trainees]
        for total, g in zip(totals, gs, strict=True):
            total.assign_add(g)
        if not applies:
            return
        gs = [total / count for total in totals]
        for total in (*totals, *idle):
            total.assign(f.zeros_like(total) if go is None else total * (1 - go))
    is_own = overridden(type(optimizer), "update_step")
    for one, g in zip(trainees, _clip(optimizer, gs), strict=True):
        if one.decay:
            one.weight.assign_sub(one.weight * (learning_rate * one.decay))
        if is_own:
            optimizer.update_step(g, one.weight, learning_rate)
        else:
            _step(optimizer, one._replace(g=g), step_size, go)


def require_built(optimizer: "Optimizer", variables: Sequence[Variable]) -> None:
    known = optimizer._state.known
    if not (optimizer.built and overridden(type(optimizer), "build")):
        for variable in variables:
            known.setdefault(variable, len(known))
        with trace.suspended():
            optimizer.build(list(known))
        vars(optimizer)["built"] = True
    elif unknown := [x for x in variables if x not in known]:
        raise StateError(
            f"{type(optimizer).__name__} was built without the variable {unknown[0].name!r}. Before its first step, "
            f"call its `build` with all the variables that it will train.{users_line()}"
        )


def build_for_training(optimizer: "Optimizer", variables: Sequence[Variable]) -> None:
    """Frozen ones count too, since they may be trained later."""
    require_built(optimizer, [x for x in variables if x.learned and not x.packed])


def _paired(grads: Sequence[Any], variables: Sequence[Variable]) -> dict[Variable, Tensor]:
    """Without those that are frozen or have no gradient."""
    if len(grads) != len(variables) or not all(isinstance(x, Variable) for x in variables):
        raise ArgumentTypeError(
            f"An optimizer takes a list of gradients and a list of as many variables, got {len(grads)} and "
            f"{variables!r:.200}.{users_line()}"
        )
    pairs = [(x, g) for x, g in zip(variables, grads, strict=True) if x.trainable]
    missing = [x.name for x, g in pairs if g is None]
    if not pairs:
        warn("The optimizer got no trainable variable, so this step changes no weight.")
    elif len(missing) == len(pairs):
        raise StateError(
            "The loss has no gradient for any of the variables. Look for argmax, a comparison, a cast to integers or "
            f"stop_gradient on the way to it, and for work done before the tape began.{users_line()}"
        )
    elif missing:
        warn(f"The variables {missing[:5]} have no gradient, so they stay as they are.")
    gradients: dict[Variable, Tensor] = {}
    for x, g in ((x, f.cast(g, FLOAT)) for x, g in pairs if g is not None):
        if g.shape != x.shape:
            raise ShapeError(
                f"The variable {x.name!r} has the shape {x.shape}, and its gradient {g.shape}.{users_line()}"
            )
        # A weight that two models share may be listed twice, with its whole gradient each time.
        gradients.setdefault(x, g)
    return gradients


def apply(optimizer: "Optimizer", grads: Sequence[Any], variables: Sequence[Variable]) -> None:
    """One step, in a trace."""
    current, gradients = trace.current(), _paired(grads, variables)
    build_for_training(optimizer, variables)
    if current.sharing:
        gradients = dict(zip(gradients, current.sharing.agreed(list(gradients.values())), strict=True))
    if optimizer.loss_scale_factor:
        gradients = {x: g / optimizer.loss_scale_factor for x, g in gradients.items()}
    ledger, before = rates.ledger_of(optimizer), Before()
    ledger.uses += current.repeats
    with trace.scoped("(optimizer)"):
        take = functools.partial(update, optimizer, gradients, rates.rates_in_trace(optimizer))
        if period := optimizer.gradient_accumulation_steps:
            (applies,) = rates.by_steps(optimizer, "applies", lambda steps: (steps + 1) % period == 0)
            cond(applies, lambda: take(True), lambda: take(False))
        else:
            # The check on the gradients answers for the new values, if the old ones were sound.
            olds = {current.updates[x] for x in gradients if x in current.updates}
            is_sound = is_plain(optimizer) and are_bounded(gradients) and current.vouched >= olds
            take(True)
            current.vouched |= {y for y in current.updates.values() if is_sound and y not in before}
        ledger.assign_add(f.stack([1, f.sum(list(map(nn.sum_of_squares, gradients.values())))]))
