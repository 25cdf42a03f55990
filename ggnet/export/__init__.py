"""Models as ONNX files and as plain C."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ggnet.errors import MissingExtraError

if TYPE_CHECKING:
    import pandas as pd

    from ggnet.fits.fit import Fit
    from ggnet.models import Model

__all__ = ["export_c", "export_onnx"]


def export_onnx(
    model: "Model | Fit",
    filepath: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    opset_version: int | None = None,
) -> None:
    """Write an ONNX file that gives what `predict` does. The batch and any free length stay free.

    A model that was fitted on a table takes one input per raw column. Weights past 2 GB go in `<filepath>.data`.
    `input_signature` has an `InputSpec` for each input, with other sizes than the model's own. `opset_version` is by
    default the lowest from 18 on that the ops need.

    One error names all that has no ONNX form, before a file is written.
    """
    try:
        from ggnet.export.onnx.onnx_file import export
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"export_onnx needs {error.name}. Install it: pip install onnx") from None
    export(model, filepath, input_signature, opset_version)


def export_c(
    model: "Model | Fit",
    folder: str | os.PathLike[str],
    name: str | None = None,
    quantize: bool | Sequence[str] = False,
    sparse: bool | Sequence[str] = False,
    *,
    style: str = "standalone",
    struct: str | None = None,
    window: int | None = None,
) -> "pd.DataFrame":
    """Write `<name>.h` and `<name>.c` into `folder`: C99 that runs the model with no allocation and only libm.

    `name` is a C identifier, and defaults to the model's name. `quantize` stores matrices as int8, and `sparse` leaves
    out their zero blocks (see `callbacks.BlockPruning`), in all layers or in the named ones. With a `window`, causal
    attention sees only so many of the latest frames.

    `style="opus"` writes the weights alone, for the builds of Opus and RNNoise: `<name>_data.h`, `<name>_data.c` and
    `<name>_blob.bin`. `struct` is their name for the model's type: by default `name`, or RNNoise for "rnnoise".

    The report has a row per matrix: its form, bytes and density, and the reason where it stays float or dense. One
    error names all that has no C form, before a file is written.
    """
    from ggnet.export.c.exporting import export

    report: pd.DataFrame = export(model, folder, name, quantize, sparse, style, struct, window)
    return report
