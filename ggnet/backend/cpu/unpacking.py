"""Float32 products with a quantized matrix, which the kernel unpacks block by block as it goes.

ggml's own product rounds its inputs to 8 bits and has no transpose, so a gradient can use neither.
"""

from ggnet.backend.cpu.kernel_calls import form
from ggnet.backend.expansions import packed_matrix, present
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph.tensor import Op, Tensor

_PRODUCT = Op("unpacking_product")


def _rows(x: Tensor) -> Tensor:
    return f.reshape(x, (-1, x.shape[-1]))


def exact_dense(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor | None:
    if (found := packed_matrix(kernel)) is None:
        return None
    weight, is_transposed = found
    shape = x.size // x.shape[-1], kernel.shape[1]
    y = Tensor(_PRODUCT, [_rows(x), weight.packed.words], shape, weight=weight, is_transposed=is_transposed)
    return f.reshape(nn.biased(y, bias), (*x.shape[:-1], -1))


@form
def dense_gradient(g: Tensor, x: Tensor, kernel: Tensor, bias: Tensor | None) -> list[Tensor] | None:
    if (by_input := exact_dense(g, f.transpose(kernel), None)) is None:
        return None
    return present([by_input, f.transpose(_rows(x)) @ _rows(g), f.sum(_rows(g), 0)], [x, kernel, bias])
