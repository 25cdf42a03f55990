"""A matrix of shape (inputs, outputs) as the arrays of Opus's `LinearLayer`."""

from typing import NamedTuple

import numpy as np

from ggnet.callbacks.pruning import BLOCK_INPUTS, BLOCK_OUTPUTS, blocks_of, diagonal_of, fits_blocks
from ggnet.graph.tensor import Array
from ggnet.layers.linears import Linear

_UNEVEN = f"does not divide into blocks of {BLOCK_INPUTS} inputs by {BLOCK_OUTPUTS} outputs"


class Layout(NamedTuple):
    #: By the end of their names.
    arrays: dict[str, Array]
    #: The share of the blocks that is stored.
    density: float = 1.0
    #: Why it is not in the form that was asked for.
    reason: str = ""


class Wish(NamedTuple):
    quantize: bool
    sparse: bool
    #: Opus's loader wants an index wherever a layer is declared sparse, no empty array, and a diagonal only in a GRU.
    for_opus: bool


def why_not_in_blocks(linear: Linear) -> str:
    return (
        f"is {linear.kind}, and is never stored in blocks" if linear.kind else _UNEVEN * (not fits_blocks(linear.shape))
    )


def lay_out(matrix: Array, bias: Array | None, is_recurrent: bool, wish: Wish) -> Layout:
    arrays, (quantize, sparse, for_opus) = {} if bias is None else {"bias": bias}, wish
    is_recurrent &= not for_opus or matrix.shape[1] == 3 * matrix.shape[0]
    if not (quantize or sparse):
        return Layout(arrays | {"weights_float": matrix})
    if not fits_blocks(matrix.shape):
        return Layout(arrays | {"weights_float": matrix}, reason=_UNEVEN)

    diagonal = diagonal_of(matrix.shape) & is_recurrent
    rest = np.where(diagonal, np.float32(0), matrix)
    kept = np.asarray(blocks_of(rest).any((2, 3)))
    reason = ""
    kept[0, 0] |= for_opus and not kept.any()
    if sparse and (for_opus or not kept.all()):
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
        arrays["weights_float"] = blocks_of(matrix)[kept] if "weights_idx" in arrays else matrix
    return Layout(arrays, float(kept.mean()), reason)


def _quantized(matrix: Array) -> tuple[Array, Array]:
    """The second limit keeps the sum of two neighbouring 8-bit products inside 16 bits."""
    step = np.maximum(np.abs(matrix).max(0) / 127, np.abs(matrix[0::2] + matrix[1::2]).max(0) / 129)
    return np.round(matrix / np.where(step > 0, step, 1)), step
