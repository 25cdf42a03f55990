"""Derivatives and `vmap` of any function. Inside a trace they add to its graph, so they nest in any order."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

from ggnet.base import checks, tree
from ggnet.base.warning import users_line
from ggnet.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from ggnet.graph import autodiff, trace
from ggnet.graph import functions as f
from ggnet.graph.batching import Batcher
from ggnet.graph.bodies import Traced, nested_as, tensors_in
from ggnet.graph.dtypes import FLOAT
from ggnet.graph.tensor import Before, Tensor, as_tensor, copy, exact, placeholder
from ggnet.graph.variable import Variable
from ggnet.tracing.function import run_or_trace


class _Ends:
    """No gradient passes an assignment."""

    def __init__(self, unrecorded: Container[Tensor]) -> None:
        self._unrecorded, self._assigned = unrecorded, trace.current().versions

    def __contains__(self, x: Any) -> bool:
        return x in self._unrecorded or x in self._assigned


def pulled(
    targets: Sequence[Tensor], cotangents: Sequence[Tensor], sources: Sequence[Tensor], unrecorded: Container[Tensor]
) -> list[Tensor | None]:
    """A variable's gradient is the sum of those of all the values that it has had in this trace."""
    current, values = trace.current(), {x: [x] for x in sources}
    weights = [x for x in sources if isinstance(x, Variable)]
    if current.may_restart and (weights or not sources) and any(x.trainable and x not in values for x in current.made):
        raise trace.Restart
    for value, variable in current.versions.items():
        values.get(variable, []).append(value)
    read = [value for group in values.values() for value in group]
    parts = dict(zip(read, autodiff.pull(targets, cotangents, read, _Ends(unrecorded)), strict=True))
    terms = {x: [g for value in group if (g := parts[value]) is not None] for x, group in values.items()}
    found = {x: functools.reduce(f.add, gs) for x, gs in terms.items() if gs}
    if by_weight := {x: found[x] for x in weights if x in found}:
        loss = functools.reduce(f.add, (f.sum(y * g) for y, g in zip(targets, cotangents, strict=True)))
        if current.sharing:
            loss, *pooled = current.sharing.gradients(loss, list(by_weight.values()))
            by_weight = dict(zip(by_weight, pooled, strict=True))
        current.objectives.append((loss, by_weight))
        found.update(by_weight.items())
    return [found.get(x) for x in sources]


def require_scalar(value: Any, owner: str, other_way: str) -> Tensor:
    if isinstance(value, list | tuple | dict | None) or as_tensor(value).ndim:
        what = f"the shape {value.shape}" if hasattr(value, "shape") else f"{value!r:.100}"
        raise ShapeError(
            f"{owner} needs a scalar, got {what}. Reduce it with gg.ops.sum or gg.ops.mean, or {other_way}."
            + users_line()
        )
    return as_tensor(value)


def alike(given: Any, model: Any, what: str) -> list[Tensor]:
    """The tangents or cotangents for the tensors in `model`."""
    if (
        tree.outline(given) != (theirs := tree.outline(model))
        and (ours := tree.outline(given := tree.arrays_in(given))) != theirs
    ):
        raise ShapeError(f"{what} must have the shapes {theirs}, got {ours}.{users_line()}")
    return [f.cast(x, FLOAT) for x in tensors_in(tree.aligned(model, given))]


def _source(value: Any) -> Tensor:
    """A tensor of its own: the same one may be another argument too, or be used by the function directly."""
    source = copy(x := as_tensor(value), FLOAT)
    source.mask = x.mask
    return source


def _sources(value: Any) -> Any:
    return tree.transform(lambda x: x if x is None else _source(x), tree.arrays_in(value))


def _by_arguments(wrt: Any, owner: str) -> bool:
    leaves = tree.leaves(wrt)
    if all(isinstance(x, Variable) for x in leaves):
        return False
    checks.checked(owner, "wrt", wrt, checks.one_or_many(checks.integer()))
    return True


def _value_and_grad(function: Callable[..., Any], wrt: Any, has_aux: bool, owner: str) -> Callable[..., Any]:
    checks.checked(owner, "f", function, checks.function)
    checks.checked(owner, "has_aux", has_aux, checks.flag)
    by_arguments = _by_arguments(wrt, owner)

    def build(args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        before, chosen = Before(), wrt
        if by_arguments:
            if not all(-len(args) <= place < len(args) for place in tree.leaves(wrt)):
                raise ArgumentError(f"{owner}: wrt={wrt}, but {len(args)} arguments came by position.{users_line()}")
            for place in {place % len(args) for place in tree.leaves(wrt)}:
                args[place] = _sources(args[place])
            chosen = tree.transform(args.__getitem__, wrt)
        result = function(*args, **kwargs)
        if has_aux and not (isinstance(result, list | tuple) and len(result) == 2):
            raise ArgumentTypeError(f"{owner}: with has_aux=True, `f` must return (value, aux).{users_line()}")
        value = require_scalar(result[0] if has_aux else result, owner, "use has_aux=True, gg.vmap or gg.vjp")
        sources = [x for x in tree.leaves(chosen) if x is not None]
        gradients = pulled([value], [f.ones(())], sources, before)
        return result, nested_as(chosen, autodiff.filled(gradients, sources))

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if not (tree.leaves(wrt) or trace.is_active()):
            raise StateError(f"{owner}: `wrt` is empty. Build the model first, by calling it on data.{users_line()}")
        return run_or_trace(lambda: build(list(args), kwargs))

    return differentiated


def value_and_grad(f: Callable[..., Any], wrt: Any = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that takes the arguments of `f`, and gives `(value, gradient)`.

    It works on arrays or in any trace, and nests with the other transforms. On arrays each call traces anew, so put a
    loop's body under `gg.function`.

    Args:
        f: A function that returns a scalar.
        wrt: An argument's position, a tuple of positions, or variables such as `model.trainable_weights`. The gradient
            is nested in the same way, and is zeros where the value does not depend on them.
        has_aux: Whether `f` returns `(value, aux)`. That pair then comes first.

    Example:
        >>> value, gradient = gg.value_and_grad(lambda x: ops.sum(x * x))([1.0, 2.0])
        >>> float(value), gradient.tolist()
        (5.0, [2.0, 4.0])
    """
    return _value_and_grad(f, wrt, has_aux, "value_and_grad")


def grad(f: Callable[..., Any], wrt: Any = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that takes the arguments of `f`, and gives the gradient of its scalar result.

    `wrt` is as in `value_and_grad`. With `has_aux`, `f` returns `(value, aux)`, and this gives `(gradient, aux)`.

    Example:
        >>> float(gg.grad(gg.grad(lambda x: x**3))(2.0))
        12.0
    """
    both = _value_and_grad(f, wrt, has_aux, "grad")

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


def _applied(owner: str, function: Callable[..., Any], primals: Any) -> tuple[Any, Any]:
    """The primals as sources, and the function's result."""
    checks.checked(owner, "f", function, checks.function)
    checks.checked(owner, "primals", primals, checks.instance_of(list | tuple, "a tuple of the arguments of `f`"))  # type: ignore[arg-type]
    sources = _sources(tuple(primals))
    return sources, function(*sources)


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """The pair of `f(*primals)` and its derivative in the direction of `tangents`.

    `primals` is a tuple of the arguments of `f`, and `tangents` has the same nesting and shapes.

    Example:
        >>> [float(y) for y in gg.jvp(lambda x: x * x, (3.0,), (1.0,))]
        [9.0, 6.0]
    """

    def build() -> tuple[Any, Any]:
        before, (sources, result) = Before(), _applied("jvp", f, primals)
        directions = alike(tuple(tangents) if isinstance(tangents, list) else tangents, sources, "jvp: `tangents`")
        ys = tensors_in(result)
        slopes = autodiff.push(ys, tensors_in(sources), directions, _Ends(before))
        return result, nested_as(result, autodiff.filled(slopes, ys))

    return run_or_trace(build)  # type: ignore[no-any-return]


def vjp(f: Callable[..., Any], primals: Sequence[Any], cotangent: Any) -> tuple[Any, Any]:
    """The pair of `f(*primals)` and a tuple with each primal's gradient of the sum of `f(*primals) * cotangent`.

    `primals` is a tuple of the arguments of `f`, and `cotangent` has the nesting and shapes of its result.

    Example:
        >>> y, (gradient,) = gg.vjp(lambda x: x * x, (np.array([1.0, 2.0]),), np.array([1.0, 10.0]))
        >>> gradient.tolist()
        [2.0, 40.0]
    """

    def build() -> tuple[Any, Any]:
        before, (sources, result) = Before(), _applied("vjp", f, primals)
        xs, cotangents = tensors_in(sources), alike(cotangent, result, "vjp: `cotangent`")
        return result, nested_as(sources, autodiff.filled(pulled(tensors_in(result), cotangents, xs, before), xs))

    return run_or_trace(build)  # type: ignore[no-any-return]


def _axis_of_each(axes: Any, value: Any, name: str) -> list[int | None]:
    """For each leaf of `value`. One axis may stand for a whole branch."""
    if not isinstance(axes, dict | list | tuple):
        return [checks.checked("vmap", name, axes, checks.optional(checks.integer()))] * len(tree.leaves(value))
    if isinstance(axes, dict) and isinstance(value, dict) and axes.keys() == value.keys():
        return [axis for key, branch in value.items() for axis in _axis_of_each(axes[key], branch, name)]
    if isinstance(axes, dict) or not isinstance(value, list | tuple) or len(axes) != len(value):
        raise ArgumentError(f"vmap: {name}={axes} is not nested like {tree.outline(value)}.{users_line()}")
    return [axis for pair in zip(axes, value, strict=True) for axis in _axis_of_each(*pair, name)]


def _mapped(function: Callable[..., Any], args: Any, in_axes: Any, out_axes: Any) -> Any:
    leaves, wholes = tree.leaves(args), dict[Tensor, Tensor]()
    for place, axis in enumerate(_axis_of_each(in_axes, args, "in_axes")):
        if axis is not None and leaves[place] is not None:
            whole = f.moveaxis(exact(as_tensor(leaves[place])), axis, 0)
            leaves[place] = placeholder(whole.shape[1:], whole.dtype)
            wholes[leaves[place]] = whole
    if len(sizes := sorted({x.shape[0] for x in wholes.values()})) != 1:
        raise ShapeError(f"vmap needs mapped axes of one size, got the sizes {sizes}.{users_line()}")
    traced = Traced(lambda: function(*tree.refill(args, leaves)), sharing=None)
    batcher = Batcher(wholes | traced.noise(sizes[0]), sizes[0])
    batched = iter(batcher([*traced.outputs, *traced.notes, *traced.assigned.values()], traced.before))
    axes = _axis_of_each(out_axes, traced.result, "out_axes")

    def placed(y: Any, axis: int | None) -> Any:
        if y is None:
            return None
        whole = next(batched)
        if axis is None and isinstance(y, Tensor) and y in batcher.new:
            raise ArgumentError(f"vmap: an output with out_axes=None differs from row to row.{users_line()}")
        return y if axis is None else f.moveaxis(whole, 0, axis)

    result = tree.refill(traced.result, list(map(placed, tree.leaves(traced.result), axes)))
    traced.pass_on(batched, f.sum, as_tensor)
    for variable, value in traced.assigned.items():
        if value in batcher.new:
            raise StateError(
                f"Inside vmap, each row would assign its own value to {variable.name!r}. Return the values and "
                f"assign outside; call BatchNormalization with training=False.{users_line()}"
            )
        variable.assign(value)
    return result


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `f` to each row of its arguments, computed for all rows at once.

    Each row gets noise of its own. Rows cannot assign their own values to a variable, so `BatchNormalization` must not
    be training. The arguments come without their padding masks.

    Args:
        f: A function of one row.
        in_axes: The mapped axis of all positional arguments, or of each. None is for one that all rows share, as all
            keyword arguments are.
        out_axes: Where the rows go in all results, or in each. None is for one that is the same for all rows.

    Example:
        >>> gg.vmap(ops.dot, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0])).tolist()
        [3.0, 4.0]
    """
    checks.checked("vmap", "f", f, checks.function)

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        return run_or_trace(lambda: _mapped(functools.partial(f, **kwargs), tree.arrays_in(args), in_axes, out_axes))

    return mapped
