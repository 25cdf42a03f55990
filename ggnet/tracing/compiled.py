"""`gg.function`."""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ggnet.backend import devices
from ggnet.backend.process import LOCK
from ggnet.base import checks, seeds, tree
from ggnet.base.warning import users_line, warn
from ggnet.base.watching import Edits, Opaque, notice_changes, runs_users_code, settings_mark
from ggnet.errors import ArgumentTypeError
from ggnet.graph import trace
from ggnet.graph.dtypes import BOOL, FLOAT, INT
from ggnet.graph.noise import START, Position
from ggnet.graph.tensor import Array, Tensor
from ggnet.tracing.function import Cache, Function, InputSpec, require_in_range

_TYPES = {"f": FLOAT, "i": INT, "u": INT, "b": BOOL}
_TRACES_BEFORE_WARNING = 50


def _as_data(leaf: Any) -> Array | None:
    """None for an argument that the trace sees as it is."""
    if type(leaf) is not np.ndarray:
        if isinstance(leaf, Opaque) or not (isinstance(leaf, float) or hasattr(leaf, "__array__")):
            return None
        leaf = np.asarray(leaf)
    if leaf.dtype.kind not in _TYPES:
        raise ArgumentTypeError(f"gg.function takes arrays of real numbers, got {leaf!r:.100}.{users_line()}")
    return np.asarray(leaf)


class _Variant(Function):
    """The function for one set of shapes and of other arguments."""

    def __init__(self, backend: str | None, specs: Sequence[InputSpec], call: Callable[..., Any]) -> None:
        def body(*inputs: Tensor) -> list[Tensor]:
            current = trace.current()
            current.is_sealed, current.training = True, None
            result = call(*inputs)
            tensors = [y for y in tree.leaves(result) if isinstance(y, Tensor) and y not in current.results]
            numbers = {y: tree.Slot(number) for number, y in enumerate(tensors)}
            #: With a `Slot` for each output, and a function for each result of a metric.
            self.nesting = tree.transform(
                lambda y: numbers.get(y) or _OnHost(current.results[y]) if isinstance(y, Tensor) else y, result
            )
            return tensors

        super().__init__(devices.choose(backend) if backend else None, specs, body, guarded=True)
        self._watched = [x for x in self.owners.values() if runs_users_code(x)]
        self._seen, self._marks = Edits.total, self._state()

    def _state(self) -> list[Any]:
        marks = [(x.trainable, x.constraint) for x in self.program.variables]
        return [*map(settings_mark, self.owners.values()), *marks]

    def is_outdated(self) -> bool:
        """After a layer was frozen, or a setting that it read has changed."""
        for owner in self._watched:
            notice_changes(owner)
        if self._seen != Edits.total and self._state() != self._marks:
            return True
        self._seen = Edits.total
        return False

    def nested_results(self) -> Any:
        arrays = self.results()
        return tree.transform(
            lambda y: arrays[y.number] if type(y) is tree.Slot else y.result() if type(y) is _OnHost else y,
            self.nesting,
        )


class _OnHost:
    def __init__(self, result: Callable[[], Any]) -> None:
        self.result = result


class Compiled(Opaque):
    _warns = True

    def __init__(self, python_function: Callable[..., Any], backend: str | None = None, warns: bool = True) -> None:
        functools.update_wrapper(self, python_function, updated=())
        self.python_function, self._backend, self._warns = python_function, backend, warns
        self._functions, self._traces, self._position = Cache(), 0, START

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if trace.is_active():
            return self.python_function(*args, **kwargs)
        given = tree.arrays_in((args, kwargs))
        leaves = tree.leaves(given)
        data = list(map(_as_data, leaves))
        specs = [None if x is None else (x.shape, _TYPES[x.dtype.kind]) for x in data]
        kinds = [spec or (type(leaf), leaf) for spec, leaf in zip(specs, leaves, strict=True)]
        if not all(isinstance(leaf, Hashable) for spec, leaf in zip(specs, leaves, strict=True) if spec is None):
            raise ArgumentTypeError(f"gg.function: an argument that is no array must be hashable.{users_line()}")

        def call(*inputs: Tensor) -> Any:
            tensors = iter(inputs)
            values = (leaf if spec is None else next(tensors) for spec, leaf in zip(specs, leaves, strict=True))
            args, kwargs = tree.refill(given, values)
            return self.python_function(*args, **kwargs)

        key: Any = (repr(tree.transform(lambda _: 0, given)), *kinds)
        with LOCK:
            if (function := self._functions.find(key)) is not None and function.is_outdated():
                self._functions.clear()
            function = self._functions.get(key, lambda: self._traced([spec for spec in specs if spec], call))
            for target, array in zip(function.inputs, (x for x in data if x is not None), strict=True):
                target[...] = array
            for number, check in function.input_checks:
                require_in_range(function.inputs[number], check)
            if function.is_random:
                seed, step, _ = self._position
                self._position = Position(seed if step else seeds.draw(), step + 1)
                function.draw(self._position)
            function.run()
            return function.nested_results()

    def _traced(self, specs: Sequence[InputSpec], call: Callable[..., Any]) -> _Variant:
        self._traces += 1
        if self._warns and self._traces == _TRACES_BEFORE_WARNING:
            warn(
                f"This gg.function has been traced {self._traces} times. Each new shape or Python integer costs a "
                "trace: pass a number that changes as a float or an array, and pad batches to a few lengths."
            )
        return _Variant(self._backend, specs, call)


def function(f: Callable[..., Any] | None = None, *, backend: str | None = None) -> Any:
    """`f` as one compiled program: arrays in, arrays out. It may read and assign variables. Also a decorator.

    `f` is traced once per set of shapes, so its Python side effects run only then, and global variables and closures
    are read once. Freezing, or a change to a layer, a loss or an optimizer, brings a new trace.

    Arrays, lists of numbers and floats are its data, and integer arrays are int32. Any other argument, a Python integer
    included, is part of the trace, so each new value costs one. Arguments and results may be nested. Arguments come
    without their padding masks.

    Args:
        f: A function written in `gg.ops`. With None, the result is a decorator.
        backend: Where it runs, such as "cpu" or "vulkan". None means where its variables are.

    Raises:
        NonFiniteError: From a call that would assign to variables, if a loss, a gradient or an assigned value is not
            finite. Nothing is changed then.

    Example:
        >>> total = gg.Variable(0.0)
        >>> @gg.function
        ... def count(x):
        ...     total.assign_add(ops.sum(x))
        ...     return total * 2
        >>> float(count([1.0, 2.0])), float(count([1.0, 2.0]))
        (6.0, 12.0)
    """
    if f is None:
        return functools.partial(function, backend=backend)
    return Compiled(checks.checked("function", "f", f, checks.function), backend and devices.check_name(backend))
