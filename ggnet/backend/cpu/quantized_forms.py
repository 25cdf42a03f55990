"""Products with a quantized matrix.

ggml's own round their inputs to 8 bits and have no transpose, so a gradient can use neither. For that, the float32
product unpacks the matrix block by block as it goes.
"""

from ggnet.backend import expansions
from ggnet.backend.cpu.fusion import PRODUCT_ONTO
from ggnet.backend.cpu.kernel_calls import form
from ggnet.backend.expansions import packed_matrix, present
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.tensor import Op, Tensor


def _rows(x: Tensor) -> Tensor:
    return f.reshape(x, (-1, x.shape[-1]))


@form
def dense(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor | None:
    if x.size > x.shape[-1] or (found := packed_matrix(kernel)) is None or not found[1]:
        return expansions.dense(x, kernel, bias)
    weight = found[0]
    y = Tensor(Op("quantized_row"), [x, weight.packed.words], (*x.shape[:-1], kernel.shape[1]), weight=weight)
    return nn.biased(y, bias)


def exact_dense(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor | None:
    if (found := packed_matrix(kernel)) is None:
        return None
    weight, is_transposed = found
    shape = x.size // x.shape[-1], kernel.shape[1]
    y = Tensor(PRODUCT_ONTO, [_rows(x), weight.packed.words], shape, weight=weight, is_transposed=is_transposed)
    return f.reshape(nn.biased(y, bias), (*x.shape[:-1], -1))


@form
def dense_gradient(g: Tensor, x: Tensor, kernel: Tensor, bias: Tensor | None) -> list[Tensor] | None:
    if (by_input := exact_dense(g, f.transpose(kernel), None)) is None:
        return None
    return present([by_input, f.transpose(_rows(x)) @ _rows(g), f.sum(_rows(g), 0)], [x, kernel, bias])
