"""A matrix of shape (inputs, outputs) as the arrays of Opus's `LinearLayer`."""

from typing import NamedTuple

import numpy as np

from ggnet.callbacks.pruning import BLOCK_INPUTS, BLOCK_OUTPUTS, blocks_of, diagonal_of, fits_blocks
from ggnet.graph.tensor import Array


class Layout(NamedTuple):
    #: By the end of their names.
    arrays: dict[str, Array]
    #: The share of the blocks that is stored.
    density: float = 1.0
    #: Why it is not in the form that was asked for.
    reason: str = ""


def lay_out(matrix: Array, bias: Array | None, is_recurrent: bool, quantize: bool, sparse: bool) -> Layout:
    arrays = {} if bias is None else {"bias": bias}
    if not (quantize or sparse):
        return Layout(arrays | {"weights_float": matrix})
    if not fits_blocks(matrix.shape):
        reason = f"does not divide into blocks of {BLOCK_INPUTS} inputs by {BLOCK_OUTPUTS} outputs"
        return Layout(arrays | {"weights_float": matrix}, reason=reason)

    diagonal = diagonal_of(matrix.shape) & is_recurrent
    rest = np.where(diagonal, np.float32(0), matrix)
    kept = np.asarray(blocks_of(rest).any((2, 3)))
    reason = ""
    if sparse and not kept.all():
        index = [[row.sum(), *(BLOCK_INPUTS * np.flatnonzero(row))] for row in kept]
        arrays["weights_idx"] = np.concatenate(index).astype(np.int32)
        if is_recurrent:
            arrays["weights_diag"] = matrix.T[diagonal.T]
        matrix = rest
    else:
        kept[:], reason = True, "has no zero block; see callbacks.BlockPruning" if sparse else ""

    if quantize:
        levels, step = _quantized(matrix.astype(float))
        arrays["weights_int8"] = blocks_of(levels)[kept].swapaxes(1, 2).astype(np.int8)
        arrays["scale"] = (step / 127).astype(np.float32)
        arrays["subias"] = ((0 if bias is None else bias) - levels.sum(0) * step).astype(np.float32)
    else:
        arrays["weights_float"] = matrix if kept.all() else blocks_of(matrix)[kept]
    return Layout(arrays, float(kept.mean()), reason)


def _quantized(matrix: Array) -> tuple[Array, Array]:
    """The second limit keeps the sum of two neighbouring 8-bit products inside 16 bits."""
    step = np.maximum(np.abs(matrix).max(0) / 127, np.abs(matrix[0::2] + matrix[1::2]).max(0) / 129)
    return np.round(matrix / np.where(step > 0, step, 1)), step
