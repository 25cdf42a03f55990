"""Loops and branches. Their functions are traced once. A program holds every step of a loop, and both branches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggnet.base import checks, tree
from ggnet.base.warning import users_line
from ggnet.errors import ArgumentTypeError, ShapeError
from ggnet.graph import composites
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.bodies import Body, Traced, nested_as, tensors_in
from ggnet.graph.custom import with_gradient
from ggnet.graph.dtypes import BOOL, INT, common
from ggnet.graph.tensor import Op, Tensor, ancestors, as_tensor, constant, exact, placeholder
from ggnet.graph.variable import Variable

__all__ = ["cond", "fori_loop", "scan"]

#: A longer loop would take minutes, and gigabytes, to compile.
_MOST_OPS = 500_000


def _unrolled(
    body: Body, steps: range, carries: list[Tensor], sequences: list[Tensor], captured: list[Tensor]
) -> list[Tensor]:
    if len(steps) * (len(body.nodes) + len(body.outputs)) > _MOST_OPS:
        raise ShapeError(
            f"A loop of {len(steps):,} steps with {len(body.nodes):,} ops each is past the limit of {_MOST_OPS:,} ops. "
            "Run it in shorter pieces, and carry the state from call to call."
        )
    rows, results = [f.unstack(x) for x in sequences], {}
    for step in steps:
        outputs = body([*carries, *(row[step] for row in rows)], captured)
        carries, results[step] = outputs[: len(carries)], outputs[len(carries) :]
    return [*carries, *map(f.stack, zip(*(results[step] for step in sorted(steps)), strict=True))]


SCAN = Op("scan", definition=_unrolled)


def in_brief(node: Tensor) -> Any:
    """As `composites.expanded`, for a graph that is only followed: two steps of a loop show where its axes go."""
    if node.op is not SCAN or len((given := composites.arguments(node))[1]) <= 2:
        return composites.expanded(node)
    body, steps, carries, sequences, captured = given
    results = _unrolled(body, range(2), carries, [x[:2] for x in sequences], captured)
    rests = (f.broadcast_to(y[1:], (len(steps) - 1, *y.shape[1:])) for y in results[len(carries) :])
    stacked = [f.concatenate([y[:1], rest]) for y, rest in zip(results[len(carries) :], rests, strict=True)]
    return [*results[: len(carries)], *stacked]


def _in_order_of(model: Any, value: Any, what: str) -> Any:
    """`value`, with its dicts in the order of those in `model`."""
    if tree.outline(model) != tree.outline(value):
        raise ShapeError(
            f"{what} must have the same shapes, got {tree.outline(model)} and {tree.outline(value)}.{users_line()}"
        )
    return tree.aligned(model, value)


def _length(sequences: Sequence[Tensor], length: Any) -> int:
    given = checks.checked("scan", "length", length, checks.optional(checks.count))
    lengths = {x.shape[0] if x.ndim else None for x in sequences} | ({given} if given else set())
    if len(lengths) != 1 or None in lengths:
        shapes = [x.shape for x in sequences]
        raise ShapeError(
            f"scan needs `xs` with one length on the first axis, or a `length`. Got {shapes} and {length}."
        )
    return int(lengths.pop() or 0)


def _carried(new: Tensor, old: Tensor) -> Tensor:
    if old.dtype in (INT, BOOL) and common(exact(new).dtype, old.dtype) != old.dtype:
        raise ArgumentTypeError(
            f"A loop's carry starts as {old.dtype} and becomes {new.dtype}. Cast one to the other.{users_line()}"
        )
    return f.cast(new, old.dtype)


def _batch_first(steps: Tensor) -> Tensor:
    return f.swapaxes(steps, 0, 1) if steps.ndim > 1 else steps


def _loop(step: Callable[[Any, Any], Any], init: Any, xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    firsts, sequences = tensors_in(init), list(map(exact, tensors_in(xs)))
    count = _length(sequences, length)
    carries = [placeholder(x.shape, x.dtype) for x in firsts]
    rows = [placeholder(x.shape[1:], x.dtype) for x in sequences]

    def once() -> tuple[list[Tensor], Any]:
        result = step(nested_as(init, carries), nested_as(xs, rows))
        if not isinstance(result, list | tuple) or len(result) != 2:
            raise ArgumentTypeError(f"scan: `f` must return (carry, y), got {result!r:.100}.{users_line()}")
        new = tensors_in(_in_order_of(init, result[0], "A loop's first carry and its next"))
        return list(map(_carried, new, firsts)), result[1]

    traced = Traced(once, count)
    # The variables that the body assigns are carried too, and its noise is drawn for each step.
    olds, noise, kept = [as_tensor(x) for x in traced.assigned], traced.noise(count), len(firsts)
    results = [*traced.assigned.values(), *traced.outputs, *traced.notes]
    body = Body([*olds, *carries, *rows, *noise], results, traced.before)
    shapes = [y.shape if index < len(olds) + kept else (count, *y.shape) for index, y in enumerate(results)]
    arguments = [body, range(count)[:: -1 if reverse else 1], [*olds, *firsts], [*sequences, *noise.values()]]
    ends = iter(composites.node_of(SCAN, [*arguments, body.captured], shapes, [y.dtype for y in results]))
    for variable in traced.assigned:
        variable.assign(next(ends))
    carry, ys = nested_as(init, ends), nested_as(traced.result[1], ends)
    traced.pass_on(ends, f.sum, _batch_first)
    return carry, ys


def scan(
    f: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> tuple[Any, Any]:
    """A loop with a state: `carry, y = f(carry, x)` for each `x` along the first axis of `xs`.

    `f` is traced once, whatever the length. It may call layers, draw noise, assign variables, update metrics and apply
    an optimizer. But the program holds every step, so the time to build it grows with the length, and a loop of over
    500,000 ops is refused.

    Args:
        f: The step. Its new carry must have the shapes of the old one.
        init: The first carry. It may be nested, as may `xs` and `y`.
        xs: What to loop over. With None, each `x` is None.
        length: The number of steps. It is needed only without `xs`.
        reverse: Whether to go from the last `x` to the first. Each `y` still stands at the place of its `x`.
        unroll: Changes nothing.

    Returns:
        The last carry, and all `y` stacked on a new first axis.

    Example:
        >>> last, powers = ops.scan(lambda carry, factor: (carry * factor, carry), 1.0, np.full(4, 2.0))
        >>> float(last), powers.tolist()
        (16.0, [1.0, 2.0, 4.0, 8.0])
    """
    checks.checked("scan", "f", f, checks.function)
    return _loop(f, init, tree.arrays_in(xs), length, checks.checked("scan", "reverse", reverse, checks.flag))


def fori_loop(lower: int, upper: int, body_fun: Callable[[Any, Any], Any], init_val: Any) -> Any:
    """`value = body_fun(i, value)` for each `i` from `lower` up to, but without, `upper`. Gives the last value.

    The bounds are Python integers, and `i` is an int32 tensor. `init_val` is the first value, and may be nested. The
    body is traced once, and has the limits of `scan`.

    Example:
        >>> float(ops.fori_loop(1, 5, lambda i, total: total + i, 0.0))
        10.0
    """
    if isinstance(lower, Tensor) or isinstance(upper, Tensor):
        raise ArgumentTypeError(
            "fori_loop needs Python integers for its bounds. Loop to the largest, and skip the steps after the last "
            f"with gg.ops.cond.{users_line()}"
        )
    bound = checks.integer(-(2**31), 2**31 - 1)
    first, end = checks.checked("fori_loop", "lower", lower, bound), checks.checked("fori_loop", "upper", upper, bound)
    checks.checked("fori_loop", "body_fun", body_fun, checks.function)
    if end <= first:
        return nested_as(init_val, tensors_in(init_val))

    def step(carry: Any, _: None) -> tuple[Any, None]:
        return (carry[0] + 1, body_fun(*carry)), None

    return _loop(step, (np.int32(first), init_val), None, end - first, False)[0][1]


def _gated(branch: Traced, is_taken: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs. The branch that is not taken may be NaN, so its gradients are dropped where they leave it."""
    used = [x for node in ancestors(outputs, branch.before) for x in node.inputs if x in branch.before]
    outside = [x for x in dict.fromkeys(used) if x.dtype not in (INT, BOOL)]
    body = Body(outside, outputs, branch.before)

    def gate(x: Tensor) -> Tensor:
        return with_gradient([p.stop_gradient(x)], [x], lambda g: [p.select(is_taken, g, constant(0))])[0]

    return body(list(map(gate, outside)), body.captured)


def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """`true_fn()` if the single value `pred` holds, else `false_fn()`. Both must give the same shapes.

    If `pred` is a tensor, the program computes both branches. Only the chosen one's result, assignments and gradient
    count, so NaN in the other does no harm. To choose at each place of a tensor, use `where`.

    Example:
        >>> magnitude = gg.function(lambda x: ops.cond(x > 0, lambda: x, lambda: -x))
        >>> float(magnitude(-3.0))
        3.0
    """
    for name, function in {"true_fn": true_fn, "false_fn": false_fn}.items():
        checks.checked("cond", name, function, checks.function)
    if (condition := as_tensor(pred)).size != 1:
        raise ShapeError(f"cond: `pred` must be one value, got the shape {condition.shape}. Use gg.ops.where.")
    if not isinstance(pred, Tensor):
        return (true_fn if condition.attrs["value"].item() else false_fn)()
    holds = f.reshape(f.cast(condition, BOOL), ())
    first = Traced(true_fn)
    second = Traced(lambda: _in_order_of(first.result, false_fn(), "The results of the two branches of cond"))
    variables: list[Variable] = list(first.assigned | second.assigned)
    sides = []
    for branch, is_taken in ((first, holds), (second, ~holds)):
        values = [*(branch.assigned.get(x, as_tensor(x)) for x in variables), *branch.outputs]
        gated = _gated(branch, is_taken, [*values, *branch.notes])
        sides.append(gated[: len(values)])
        branch.pass_on((p.select(is_taken, x, constant(0)) for x in gated[len(values) :]), f.sum, as_tensor)
    chosen = iter([p.select(holds, a, b) for a, b in zip(*sides, strict=True)])
    for variable in variables:
        variable.assign(next(chosen))
    return nested_as(first.result, chosen)
