"""The diagnostic runner: takes models through fit, save, load and the rest, and reports each step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ggnet.models import Model
from ggnet.tabular.routing import Given

if TYPE_CHECKING:
    import pandas as pd


def diagnose(
    model: Model | None = None,
    x: Any = None,
    y: Any = None,
    *,
    arch: str | Sequence[str] | None = None,
    backend: str = "auto",
    require_vulkan: bool = False,
    timeout: float = 600,
    verbose: bool = True,
) -> "pd.DataFrame":
    """Check this installation on the built-in architectures, or on a copy of your own model.

    Returns one row per step: architecture, step, status, value, detail. The steps run in another
    process, each for at most `timeout` seconds, so a crashing driver cannot take this one down.
    """
    import pandas as pd

    from ggnet.diagnostics import runner

    results = runner.run(model, x, y, arch, backend, require_vulkan, timeout, print if verbose else None)
    return pd.DataFrame(results).astype({"value": float})


def parity(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    data: Any = None,
    backend: str | None = None,
    batch_size: int | None = None,
) -> "pd.DataFrame":
    """Compare a copy of the model on Vulkan and on the CPU, layer by layer, on the first batch of `x` and `y`.

    Returns one row per output and gradient: layer, quantity, error, status. Each layer gets the CPU's inputs and
    incoming gradient on both, so a fault shows only where it is. `attrs["first"]` is the first layer that diverges,
    or None. Without targets, only outputs are compared. `backend="cpu"` compares ggnet's kernels with stock ggml ops.
    """
    import pandas as pd

    from ggnet.diagnostics import comparison

    rows = comparison.compare(model, Given(x, y, data=data), backend, batch_size)
    table = pd.DataFrame(rows, columns=list(comparison.Row._fields))
    table.attrs["first"] = first = comparison.first_to_diverge(rows)
    # The corner of the printed table.
    table.columns.name = first and f"first to diverge: {first}"
    return table
