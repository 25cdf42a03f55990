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
    """Writes an ONNX file that gives what `predict` does. It needs the `onnx` extra.

    The batch and any free length stay free. A model that was fitted on a table takes one vector per raw column. One
    error names all that has no ONNX form, before a file is written.

    Args:
        model: A built model, or a fit of `gg.dnn`. A quantized model is written with its dequantized weights.
        filepath: The file to write. Weights past 2 GB go in `<filepath>.data`, which must stay beside it.
        input_signature: A `gg.InputSpec` for each input, with other sizes than the model's own. None in a shape is a
            free size.
        opset_version: None is the lowest from 18 on that the ops need.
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
    """Writes `<name>.h` and `<name>.c`: C99 that runs the model with no allocation and only libm.

    `<name>_run` predicts one example, and for a model that can stream, `<name>_frame` takes one step at a time. One
    error names all that has no C form, before a file is written.

    Args:
        model: A built model, or a fit of `gg.dnn`.
        folder: Where the files go.
        name: A C identifier that starts the names of the files and functions. None is the model's name.
        quantize: True stores matrices as int8; a list of layers' names does so for those only. Their inputs must be a
            multiple of 4, and their outputs of 8.
        sparse: Likewise, to leave out the zero blocks that `callbacks.BlockPruning` makes.
        style: "opus" writes the weights alone, for the builds of Opus and RNNoise: `<name>_data.h`, `<name>_data.c` and
            `<name>_blob.bin`.
        struct: Their name for the model's type. None is `name`, or RNNoise for "rnnoise".
        window: Causal attention sees only so many of the latest frames.

    Returns:
        A DataFrame with a row per matrix: its `layer`, its C name `matrix`, `inputs`, `outputs`, `form`, `bytes`, the
        `density` of stored blocks, and the `reason` where it stays float or dense.
    """
    from ggnet.export.c.exporting import export

    report: pd.DataFrame = export(model, folder, name, quantize, sparse, style, struct, window)
    return report
