"""What the functions of `gg.random` share."""

from collections.abc import Callable
from typing import Any

from ggnet.base import checks
from ggnet.graph import functions as f
from ggnet.graph.draws import CountedDraws
from ggnet.graph.tensor import Shape, Tensor, settled
from ggnet.tracing.function import run_or_trace

#: None is the model's own seed.
AnySeed = int | CountedDraws | None


def drawn(shape: Any, dtype: Any, build: Callable[[Shape], Tensor]) -> Any:
    """What `build` gives for this shape, as a tensor or an array."""
    sizes = checks.checked("random", "shape", settled(shape), checks.sequence(checks.count))
    return run_or_trace(lambda: f.convert_to_tensor(build(sizes), dtype))
