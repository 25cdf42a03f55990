"""How a form asks for a kernel.

Each form stands in for the composite of its name, and must give the same values. A gradient that needs what the
forward kernel left behind asks for that kernel again, and lowering runs it once.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from ggnet.backend.cpu import kernels
from ggnet.backend.process import thread_count
from ggnet.graph.tensor import OUTPUT, Op, Shape, Tensor, several

FORMS: dict[str, Callable[..., Any]] = {}
KERNEL = Op("kernel")
#: A thread needs about this many floats to add, or handing it a part costs more than it saves.
_LEAST_WORK = 12_000
F = TypeVar("F", bound=Callable[..., Any])


def form(function: F) -> F:
    FORMS[function.__name__] = function
    return function


#: Finding the count reads files, so each program asks once.
program_threads = functools.cache(thread_count)


def threads_for(work: int) -> int:
    """All of them, or else a power of two, which is easy to cut a matrix into."""
    worth = max(work // max(_LEAST_WORK, 1), 1)
    return min(program_threads(), worth if worth >= program_threads() else 1 << worth.bit_length() - 1)


def loaded() -> kernels.Library:
    library = kernels.library()
    assert library is not None
    return library


def lanes() -> int:
    return loaded().lanes


def rounded_up(count: int, group: int) -> int:
    return -(-count // group) * group


class Call(NamedTuple):
    """One run of a kernel. The names are fields of its struct in kernels.h."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    parameters: tuple[tuple[str, Any], ...]
    #: (output, input): the pairs that the kernel allows to be the same memory.
    overwrites: tuple[tuple[str, str], ...]
    threads: int


def kernel(
    name: str,
    inputs: Mapping[str, Tensor | None],
    outputs: Mapping[str, Shape],
    overwrites: Mapping[str, str] = {},
    effort: int = 2,
    threads: int = 0,
    **parameters: Any,
) -> list[Tensor]:
    """`effort` is the cost per input float, relative to an addition.

    An input with a field for its strides may have any. A parameter that is a `Table` becomes a constant.
    """
    given = {field: x for field, x in inputs.items() if x is not None}
    threads = threads or threads_for(effort * sum(x.size for x in given.values()))
    call = Call(name, tuple(given), tuple(outputs), tuple(parameters.items()), tuple(overwrites.items()), threads)
    return several(KERNEL, list(given.values()), list(outputs.values()), call=call, function=name)


class Table(tuple[int, ...]):
    """Integers that a kernel reads."""


def call_behind(x: Tensor) -> Tensor | None:
    """The kernel's node, if `x` is its first result."""
    return x.inputs[0] if x.op is OUTPUT and x.inputs[0].op is KERNEL and not x.attrs["index"] else None
