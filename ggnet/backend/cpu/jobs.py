"""From planned instructions to a list of jobs that ggnet's own threads run."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ggnet.backend import ggml
from ggnet.backend.cpu import kernels
from ggnet.backend.cpu.kernel_calls import loaded
from ggnet.backend.devices import CPU
from ggnet.backend.emit import Graph, Locate
from ggnet.backend.instructions import Instruction, Operand
from ggnet.backend.process import Process
from ggnet.backend.views import View

#: A part of a quantized matrix starts at a multiple of this many rows, which is also a whole number of floats.
_ROW_GROUP = 16


def _by_columns(product: Instruction) -> list[Instruction]:
    """ggml's product with a quantized matrix, in parts of its rows."""
    matrix, x = product.arguments
    result, (rows, width), traits = product.result, matrix.shape, ggml.get_type_traits(matrix.type).contents
    assert result
    step, parts = -(-rows // (_ROW_GROUP * product.parts)) * _ROW_GROUP, []
    for first in range(0, rows, step):
        count, start = min(step, rows - first), first * (width // traits.block) * traits.block_bytes // 4
        own = matrix._replace(offset=matrix.offset + start, shape=(count, width))
        out = Operand(result.block, result.offset + first, (result.shape[-2], count), (rows, 1))
        parts.append(replace(product, arguments=(own, x), result=out))
    return parts


class Jobs:
    """`launch()` runs the instructions. Those of ggml's own become ggml graphs, of one thread each."""

    def __init__(self, instructions: Sequence[Instruction], locate: Locate) -> None:
        library, self._locate, self._kept = loaded(), locate, list[Any]()
        jobs: list[int] = []
        # Neighbours of ggml's own share one graph, unless they are cut into parts.
        for _, group in itertools.groupby(instructions, lambda one: one if one.fields or one.parts > 1 else None):
            one, *rest = group
            if one.fields:
                jobs += self._job(one.name, one.fields, one.parts)
            else:
                jobs += self._stock([[part] for part in _by_columns(one)] if one.parts > 1 else [[one, *rest]])
        library.start_threads(max(jobs[2::3], default=1), Process.forks)
        #: Of the `sequence` in threads.c.
        self.address = self._words([self._words(jobs), len(jobs) // 3])
        del self._locate
        # No Python runs inside `launch`, so Ctrl-C cannot come between it and the statement before.
        self.launch = functools.partial(library.code.ggnet_run, ctypes.c_void_p(self.address))

    def _stock(self, parts: list[list[Instruction]]) -> tuple[int, int, int]:
        graphs = [Graph(part, self._locate, CPU, 1, seat) for seat, part in enumerate(parts)]
        self._kept += graphs
        compute = ctypes.cast(ggml.backend_graph_plan_compute, ctypes.c_void_p).value
        return self._job("stock", {"compute": compute, "plans": [x for one in graphs for x in one.plan]}, len(parts))

    def _job(self, name: str, fields: dict[str, Any], parts: int) -> tuple[int, int, int]:
        packed = kernels.pack(name, {field: self._resolved(value) for field, value in fields.items()})
        return loaded().address(name), self._stored(packed), parts

    def _resolved(self, value: Any) -> Any:
        """A view becomes its address: alone, or as the table of an `axis`. A list becomes that of its words."""
        if type(value) is View:
            buffer, offset = self._locate(value.block)
            return buffer.base + 4 * (offset + value.offset)
        if type(value) is tuple and type(value[0]) is View:
            return self._resolved(value[0]), *value[1:]
        return self._words(value) if type(value) is list else value

    def _words(self, values: list[Any]) -> int:
        layout = "".join(["d" if type(x) is float else "q" for x in values])
        return self._stored(struct.pack(layout, *[self._resolved(x) if type(x) is View else x for x in values]))

    def _stored(self, data: bytes) -> int:
        self._kept.append(words := (ctypes.c_int64 * (len(data) // 8)).from_buffer_copy(data))
        return ctypes.addressof(words)
