"""What lowering produces: ggml calls on views, with every read and write declared."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ggnet.backend import ggml
from ggnet.backend.views import Block, View
from ggnet.graph.tensor import Shape

#: The name of an instruction whose one argument is a Python function that changes its block, if any, in place.
ON_HOST = "host"


class Operand(NamedTuple):
    """A ggml tensor: up to four axes in NumPy's order. Without strides it is contiguous."""

    block: Block
    offset: int
    shape: Shape
    strides: Shape | None = None
    type: int = ggml.F32

    @classmethod
    def of(cls, view: View, *shape: int, shift: int = 0, type: int = ggml.F32) -> "Operand":
        """A contiguous one that starts where the view does."""
        return cls(view.block, view.offset + shift, shape, None, type)


@dataclass(slots=True, eq=False)
class Instruction:
    """`ggml_<name>(*arguments)` into `result`; or, with `fields`, the CPU kernel `name`."""

    name: str
    reads: Sequence[Block]
    writes: Sequence[Block]
    arguments: Sequence[Any] = ()
    #: None where ggml itself makes the result a view of an argument.
    result: Operand | None = None
    fields: dict[str, Any] | None = None
    #: (written, read): the pairs that may be the same memory.
    overwrites: Sequence[tuple[Block, Block]] = field(default=())
    scope: str = ""
    label: str = ""
    #: The threads that share it, on the tuned path.
    parts: int = 1
