"""Python functions of tensors as programs on arrays. Whatever ggnet computes, it computes through a `Function`."""

import contextlib
import itertools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from ggnet.backend.devices import CPU, Device
from ggnet.backend.memory import device_of
from ggnet.backend.process import LOCK
from ggnet.backend.program import Program
from ggnet.base import seeds, tree
from ggnet.base.watching import Opaque
from ggnet.errors import DataError, NonFiniteError
from ggnet.graph import functions as f
from ggnet.graph.dtypes import BOOL, INT, handed_out
from ggnet.graph.noise import START, Position
from ggnet.graph.primitives import as_float, unreshaped
from ggnet.graph.tensor import Array, Before, Shape, Tensor, ancestors, as_tensor, placeholder, remember_mask
from ggnet.graph.trace import RangeCheck, Restart, Trace, is_active
from ggnet.graph.variable import Action, Variable
from ggnet.tracing.results import Result

#: An input's shape and type, and any key of its `placeholder`.
InputSpec = tuple[Shape, str] | tuple[Shape, str, Any]
F = TypeVar("F", bound="Function")
_MOST_RESTARTS = 4
#: About what an instruction takes in Python's objects, with its part of the graph.
_INSTRUCTION_BYTES = 4096


def require_in_range(values: Array, check: RangeCheck, row_of: Callable[[int], int] = int) -> None:
    """Raise for the first bad value. `row_of` turns its place on the first axis into a row of the data."""
    values = values if check.values.dtype == INT else np.asarray(values, np.float32)
    good = (values >= 0) & (
        (values < check.limit) & (values == np.floor(values)) if check.whole else values <= check.limit
    )
    if check.ignore is not None:
        good |= values == check.ignore
    if not good.all():
        index = np.unravel_index(np.argmin(good), good.shape)
        allowed = f"whole numbers from 0 to {check.limit - 1}" if check.whole else f"from 0 to {check.limit}"
        row = f"row {row_of(int(index[0]))} has" if index else "got"
        raise DataError(f"The {check.what} must be {allowed}, but {row} {float(values[index]):.9g}.")


def _violations(check: RangeCheck) -> Tensor:
    x = f.stop_gradient(check.values)
    if x.dtype == INT:
        return f.sum((x < 0) + (x > check.limit - 1))
    bad = f.less(x, 0) + f.greater(x, check.limit - check.whole)
    if check.whole:
        bad += f.not_equal(x, f.floor(x))
    if check.ignore is not None:
        bad *= f.not_equal(x, check.ignore)
    return f.sum(bad + 0 * x)


def _home(tensors: Sequence[Tensor]) -> Device:
    variables = (x for x in ancestors(tensors) if isinstance(x, Variable))
    return next(filter(None, map(device_of, variables)), CPU)


def not_finite(what: str) -> NonFiniteError:
    """A trainer says `what` again, with the step's number."""
    error = NonFiniteError(f"The {what}, so nothing was changed.")
    vars(error)["what"] = what
    return error


class Function:
    """`body`, traced for inputs of these `specs` and compiled for a device. A run commits what the body has assigned.

    Fill `inputs`, `draw` if it `is_random`, `run`, and read `outputs`, all under `LOCK`. With no device, it runs where
    its variables are. If it is `guarded`, it refuses to assign what is not finite. If it `stages`, its variables are
    only a place for results, and are written even by a run that fails.
    """

    def __init__(
        self,
        device: Device | None,
        specs: Sequence[InputSpec],
        body: Callable[..., Any],
        training: bool = False,
        guarded: bool = False,
        stages: bool = False,
    ) -> None:
        trace, results = self._traced(specs, body, training)
        numbers = {x: number for number, x in enumerate(self._placeholders)}
        sources = [(numbers.get(unreshaped(check.values)), check) for check in trace.checks]
        #: Checks on whole inputs, by input number. The caller makes them, on all its data, beforehand.
        self.input_checks = [(number, check) for number, check in sources if number is not None]
        self.device_checks = [check for number, check in sources if number is None]
        ledgers, updates = list(trace.ledgers.values()), trace.updates
        entries = [updates.pop(ledger, ledger) for ledger in ledgers]
        risky = [y for x, y in updates.items() if guarded and not (x.is_state or y in trace.vouched)]
        losses = [0 * loss for loss, _ in trace.objectives if guarded and updates]
        flags = list(map(_violations, self.device_checks)), losses, [0 * f.sum(as_float(y)) for y in risky]
        books = [*(f.sum(one)[None] for one in flags if one), *entries]
        outputs = [*results, *books]
        self.program = Program(
            device or _home([*outputs, *updates, *updates.values()]),
            self._placeholders,
            outputs,
            updates,
            bool(books) and not stages,
        )
        self.inputs, self.outputs = self.program.inputs, self.program.outputs[: len(results)]
        #: The count of values that fail the `device_checks`.
        self.violations = self.program.outputs[len(results)] if self.device_checks else None
        # Memory views, which are quicker to read than arrays.
        views = (array.data for array in self.program.outputs[len(results) :])
        self._flags = [next(views) if one else (0,) for one in flags]
        self._ledgers = [(x.book, view) for x, view in zip(ledgers, views, strict=True)]
        self._has_books = bool(books)
        #: Whether a run changes something on the host.
        self.has_ledgers = bool(ledgers)
        #: The objects whose settings the graph has used. Weakly, since a model holds its functions.
        self.owners = weakref.WeakValueDictionary(trace.watched | trace.met)
        self.dtypes = [np.dtype(handed_out(y.dtype)) for y in results]
        self.has_noise, self._position = bool(trace.noise), START
        self.is_random = self.has_noise or bool(ledgers and self.program.feeds)

    def _traced(
        self, specs: Sequence[InputSpec], body: Callable[..., Any], training: bool
    ) -> tuple[Trace, list[Tensor]]:
        restarts = 0
        while True:
            trace = Trace(training, first=Before().serial, may_restart=restarts < _MOST_RESTARTS)
            self._placeholders = [placeholder(*spec) for spec in specs]
            with contextlib.suppress(Restart), trace.active():
                return trace, [as_tensor(y) for y in tree.leaves(body(*self._placeholders))]
            restarts += 1

    def draw(self, position: Position) -> None:
        """Fill in the noise, and whatever else follows from the place in a run."""
        self._position = position
        self.program.fill_feeds(position)

    def run(self, rows: Any = None) -> None:
        """`rows` says which rows of the data the batch holds, for messages."""
        if self._has_books:
            self.commit(self.measure(rows))
        else:
            self.program.run()

    def measure(self, rows: Any = None) -> list[Action]:
        """The first half of a run, which raises for a bad one and changes nothing. Gives what `commit` takes."""
        self.program.run()
        if not self._has_books:
            return []
        bad_index, bad_loss, bad_value = self._flags
        if bad_index[0]:
            self._explain(rows)
            self.program.run()  # since its probe has used the scratch memory
        if bad_loss[0]:
            raise not_finite("loss is not finite")
        # A comprehension would cost a tiny model's step one more call.
        actions = []
        for book, numbers in self._ledgers:
            actions.append(book(numbers))
        if bad_value[0]:
            raise not_finite("new value of a variable is not finite")
        return actions

    def commit(self, actions: list[Action]) -> None:
        """No Python runs between the actions and the assignments, so Ctrl-C cannot part them."""
        actions.append((self.program.commit,))
        if status := [*itertools.starmap(operator.call, actions)][-1]:
            self.program.check(status)

    def results(self) -> list[Array]:
        """Copies of the outputs."""
        return list(map(np.ndarray.astype, self.outputs, self.dtypes))

    def probe(self, tensors: Sequence[Tensor]) -> Callable[["Function"], list[Array]]:
        """A function that computes other tensors of this graph, on the inputs that this one has when it is called."""
        program = Program(self.program.device, self._placeholders, tensors)

        def run(function: Function) -> list[Array]:
            for target, source in zip(program.inputs, function.inputs, strict=True):
                target[...] = source
            program.fill_feeds(function._position)
            program.run()
            return program.outputs

        return run

    def _explain(self, rows: Any) -> None:
        """The device only flags a bad index. Fetch the indices to name it."""
        found = self.probe([check.values for check in self.device_checks])(self)
        count = self.inputs[0].shape[0] if self.inputs and self.inputs[0].ndim else 1
        numbers = range(rows.start, rows.stop) if isinstance(rows, slice) else range(count) if rows is None else rows
        for values, check in zip(found, self.device_checks, strict=True):
            by_row = values.reshape(count, -1) if values.ndim and len(values) % count == 0 else values
            require_in_range(by_row, check, lambda index: int(numbers[index]) if index < count else index)


class Cache(Opaque):
    """The most recently used functions of one owner."""

    #: Batches of text may have this many lengths.
    MOST_FUNCTIONS = 256
    #: More than so many are kept only while their batches are small together, as those of token ids are.
    MOST_LARGE, SMALL_BYTES = 24, 1 << 23
    MOST_BYTES = 1 << 27
    #: Training and validation have two batch sizes each, and there may be two updates.
    ALWAYS_KEPT = 6

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()

    def find(self, key: Hashable) -> Any:
        entry = self._entries.get(key)
        if entry is None or not entry.program.is_current():
            return None
        self._entries.move_to_end(key)
        return entry

    def get(self, key: Hashable, build: Callable[[], F], key_after: Callable[[], Hashable] | None = None) -> F:
        """`key_after` is for a key that tracing may change, as it does when it builds layers."""
        entry: F | None = self.find(key)
        if entry is not None:
            return entry
        self._entries = OrderedDict((name, x) for name, x in self._entries.items() if x.program.is_current())
        entry = build()
        self._entries[key_after() if key_after else key] = entry
        while self._is_overfull():
            self._entries.popitem(last=False)
        return entry

    def _is_overfull(self) -> bool:
        programs = [x.program for x in self._entries.values()]
        count, buffers = len(programs), sum(x.nbytes for x in programs)
        whole = buffers + _INSTRUCTION_BYTES * sum(x.length for x in programs)
        return (
            count > self.MOST_FUNCTIONS
            or (count > self.MOST_LARGE and buffers > self.SMALL_BYTES)
            or (count > self.ALWAYS_KEPT and whole > self.MOST_BYTES)
        )

    def clear(self) -> None:
        self._entries.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()


def evaluate(build: Callable[[], Any], device: Device | None = None, guarded: bool = False) -> Any:
    """Compute a tree of tensors now, where its variables already live. The arrays keep their masks."""
    result: Any = None

    def body() -> list[Tensor]:
        nonlocal result
        result = tree.transform(lambda y: y if isinstance(y, str | None) else as_tensor(y), build())
        return [part for y in tree.leaves(result) if isinstance(y, Tensor) for part in (y, y.mask) if part is not None]

    def array(y: Tensor) -> Array:
        values = next(arrays).view(Result)
        values.stands_for = BOOL if y.dtype == BOOL else None
        if y.mask is not None:
            remember_mask(values, next(arrays))
        return values

    with LOCK:
        function = Function(device, [], body, guarded=guarded)
        if function.is_random:
            function.draw(Position(seeds.draw(), 0))
        function.run()
        arrays = iter(function.results())
    return tree.transform(lambda y: array(y) if isinstance(y, Tensor) else y, result)


Tensor.computed = staticmethod(lambda x: evaluate(lambda: x))


def run_or_trace(build: Callable[[], Any]) -> Any:
    """Inside a trace, the tensors that `build` gives; outside one, their values."""
    return build() if is_active() else evaluate(build)
