"""Copying a large batch's rows on all threads, each of which then has its part in its own cache."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ggnet.backend.cpu.jobs import Jobs
from ggnet.backend.cpu.kernel_calls import threads_for
from ggnet.backend.instructions import Instruction
from ggnet.backend.process import LOCK, kernels_in_use
from ggnet.graph.tensor import Array

_LEAST_FLOATS = 1 << 15


def row_copier(source: Array, target: Array) -> Callable[[slice | Array], None] | None:
    """For contiguous arrays of one type, with rows alike. None where NumPy alone is as fast."""
    if target.size < _LEAST_FLOATS or not (target.flags.carray and kernels_in_use()):
        return None
    if source.shape[1:] != target.shape[1:] or (threads := threads_for(2 * target.size)) == 1:
        return None
    numbers = np.zeros(len(target), np.int64)
    fields: Any = {name: x.ctypes.data for name, x in {"source": source, "numbers": numbers, "target": target}.items()}
    fields |= {"rows": len(source), "count": len(target), "bytes": target[:1].nbytes}
    with LOCK:
        jobs = Jobs([Instruction("copy_rows", (), (), fields=fields, parts=threads)], None)  # type: ignore[arg-type]

    def copy(rows: slice | Array, _alive: Any = (source, target)) -> None:
        with LOCK:
            numbers[:] = np.arange(*rows.indices(len(source))) if isinstance(rows, slice) else rows
            jobs.launch()

    return copy
