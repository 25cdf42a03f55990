"""Models as plain C."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from ggnet.models import Model

__all__ = ["export_c"]


def export_c(
    model: "Model",
    folder: str | os.PathLike[str],
    name: str | None = None,
    quantize: bool = False,
    sparse: bool = False,
) -> "pd.DataFrame":
    """Write `<name>.h` and `<name>.c` into `folder`: C99 that runs the model with no allocation and only libm.

    `name` is a C identifier, and defaults to the model's name. `quantize` stores matrices as int8, and `sparse`
    leaves out their zero blocks (see `callbacks.BlockPruning`). The report has a row per matrix: its form, bytes
    and density, and the reason where it stays float or dense. A layer that has no C form is refused by name
    before a file is written.
    """
    from ggnet.export.c.exporting import export

    return export(model, folder, name, quantize, sparse)
