"""The diagnostic runner: takes models through fit, save, load and the rest, and reports each step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ggnet.models import Model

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
