"""A weight plus a product of two thin matrices, and the ops that use it without forming that sum."""

from typing import Any, NamedTuple

from ggnet.graph import composites, nn
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.tensor import Op, Tensor, as_tensor, copy


def _factors(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return p.reshape(a, (a.size // a.shape[-1], a.shape[-1])), p.reshape(b, (b.shape[0], b.size // b.shape[0]))


def _sum(base: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return f.add(base, p.reshape(p.matmul(*_factors(a * scale, b)), base.shape))


_ADAPTED = Op("adapted", definition=_sum)


class Adapter(NamedTuple):
    """`a` has the weight's first axes and the rank. `b` has the rank and the weight's other axes."""

    a: Any
    b: Any
    alpha: float

    @property
    def rank(self) -> int:
        return int(self.b.shape[0])

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def added_to(self, base: Tensor) -> Tensor:
        # The copy is no variable, so nothing adds the adapter to it again.
        arguments = [copy(base), as_tensor(self.a), as_tensor(self.b), self.scale]
        result: Tensor = composites.node_of(_ADAPTED, arguments, base.shape)
        return result


def _parts(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, float] | None:
    """The base, the factors and their scale, if `matrix` is an adapted weight and the factors span its two axes."""
    if matrix.op is p.TRANSPOSE and (found := _parts(matrix.inputs[0])):
        base, a, b, scale = found
        return p.swap_last(base), p.swap_last(b), p.swap_last(a), scale
    if (node := p.unreshaped(matrix)).op is not _ADAPTED:
        return None
    base, *factors, scale = composites.arguments(node)
    a, b = _factors(*factors)
    return (p.reshape(base, matrix.shape), a, b, scale) if (a.shape[0], b.shape[1]) == matrix.shape else None


def dense(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    if (found := _parts(as_tensor(kernel))) is None:
        return nn.dense(x, kernel, bias)
    base, a, b, scale = found
    return f.add(nn.dense(x, base, bias), nn.dense(nn.dense(x, a, None) * scale, b, None))


def gather(table: Tensor, indices: Tensor) -> Tensor:
    if (found := _parts(table := as_tensor(table))) is None:
        return p.gather(table, indices)
    base, a, b, scale = found
    return f.add(p.gather(base, indices), nn.dense(p.gather(a, indices) * scale, b, None))


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, *where: Any) -> Tensor:
    """As `nn.convolve`. Each group of filters would need a thin convolution of its own."""
    if x.shape[-1] != kernel.shape[2] or (found := _parts(f.reshape(kernel, (-1, kernel.shape[3])))) is None:
        return nn.convolve(x, kernel, bias, *where)
    base, a, b, scale = found
    thin = nn.convolve(x, f.reshape(a, (*kernel.shape[:3], -1)), None, *where)
    return f.add(nn.convolve(x, f.reshape(base, kernel.shape), bias, *where), nn.dense(thin * scale, b, None))
