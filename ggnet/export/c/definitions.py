"""The forms that ops take in C, where weights are stored in Opus's layouts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.backend import integers
from ggnet.export.c.constants import Matrix, Weights
from ggnet.export.c.loops import linear
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph import primitives as p
from ggnet.graph.primitives import Window
from ggnet.graph.rewrites import in_forms
from ggnet.graph.tensor import Array, Tensor, constant
from ggnet.graph.variable import Variable
from ggnet.layers.activation import activation_function


def named(name: str, values: Array) -> Tensor:
    """A constant whose array gets this name."""
    tensor = constant(values)
    tensor.attrs["name"] = name
    return tensor


def _biased(matrix: Matrix, y: Tensor) -> Tensor:
    return f.add(y, matrix.tensor("bias")[: y.shape[-1]]) if "bias" in matrix.parts else y


class _Forms:
    def __init__(self, weights: Weights) -> None:
        self._stored = weights.by_weight

    def dense(self, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor | None:
        return (matrix := self._stored.get(kernel)) and _biased(matrix, linear(matrix, x))

    def gather(self, table: Tensor, indices: Tensor) -> Tensor | None:
        return (matrix := self._stored.get(table)) and p.gather(matrix.tensor("weights_float"), indices)

    def convolve(self, x: Tensor, kernel: Tensor, bias: Any, window: Window, padding: nn.Padding) -> Tensor | None:
        if (matrix := self._stored.get(weight := p.unreshaped(kernel))) is None:
            return None
        patches, groups = nn.patches_of(x, window, padding), x.shape[-1] // kernel.shape[2]
        if weight.ndim == 3 and groups == 1:
            return _biased(matrix, linear(matrix, patches, 3))
        stored = (
            matrix.tensor("weights_float")
            if weight.ndim == 3
            else f.transpose(matrix.tensor("weight_float"), (2, 3, 1, 0))
        )
        grouped = f.swapaxes(f.reshape(patches, (*patches.shape[:5], groups, -1)), 5, 6)
        terms = f.expand_dims(grouped, -1) * f.reshape(stored, (*kernel.shape[:3], groups, -1))
        return _biased(matrix, f.reshape(f.sum(terms, (3, 4, 5)), (*patches.shape[:3], -1)))

    def convolve_transposed(self, x: Tensor, kernel: Tensor, bias: Any, window: Window, crop: nn.Padding) -> Any:
        if (matrix := self._stored.get(p.unreshaped(kernel))) is None:
            return None
        # The bias comes after the sum, where the patches overlap or leave gaps.
        return _biased(matrix, nn.folded(f.reshape(linear(matrix, x), x.shape[:3] + kernel.shape[:3]), window, crop))

    def max_pool(self, x: Tensor, window: Window, padding: nn.Padding) -> Tensor:
        return f.max(nn.patches_of(x, window, padding, nn.LOWEST), (3, 4))

    def standardize(self, centred: Tensor, variance: Any, scale: Any, offset: Any, epsilon: float) -> Tensor | None:
        if not (isinstance(variance, Variable) and isinstance(scale, Variable | None)):
            return None
        with np.errstate(all="ignore"):
            factor = (1 if scale is None else scale.numpy()) / np.sqrt(variance.numpy().astype(float) + epsilon)
        return nn.biased(centred * named("factor", factor), offset)


def in_c_forms(outputs: Sequence[Tensor], weights: Weights) -> list[Tensor]:
    """The graph that `loops` writes. An integer is the nearest float."""
    forms = _Forms(weights)
    by_name = {name: getattr(forms, name) for name in vars(_Forms) if name[0] != "_"}
    return [integers.parts(y)[0] for y in in_forms(by_name, integers.in_floats)(outputs)]


def cell(layer: Any, matrices: Sequence[Matrix], x: Tensor, h: Tensor, c: Tensor | None = None) -> list[Tensor]:
    """The states of a GRU or an LSTM after one step."""
    (entry, recurrent), units = matrices, layer.units
    activate, gate = map(activation_function, (layer.activation, layer.recurrent_activation))
    x = _biased(entry, linear(entry, x))
    if c is not None:
        write, forget, candidate, show = f.split(x + linear(recurrent, h), 4, 1)
        new = gate(forget) * c + gate(write) * activate(candidate)
        return [gate(show) * activate(new), new]
    x_gates, x_new = f.split(x, [2 * units], 1)
    if layer.reset_after:
        h_gates, h_new = f.split(_biased(recurrent, linear(recurrent, h)), [2 * units], 1)
        update, reset = map(gate, f.split(x_gates + h_gates, 2, 1))
        candidate = activate(x_new + reset * h_new)
    else:
        update, reset = map(gate, f.split(x_gates + linear(recurrent, h, outputs=range(2 * units)), 2, 1))
        candidate = activate(x_new + linear(recurrent, reset * h, outputs=range(2 * units, 3 * units)))
    return [candidate + update * (h - candidate)]
