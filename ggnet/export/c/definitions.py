"""The graphs of layers whose weights are stored in another form. Any other layer's graph is its own `call`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggnet import layers as L
from ggnet.export.c.constants import Matrix, Weights
from ggnet.export.c.loops import linear
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph import primitives as p
from ggnet.graph.primitives import Window
from ggnet.graph.tensor import Array, Tensor, constant
from ggnet.graph.trace import Trace
from ggnet.layers.activation import activation_function
from ggnet.layers.spatial import on_image, window_of


def new_trace() -> Trace:
    return Trace({"max_pool": _max_pool}, is_sealed=True)


def definition(layer: Any, weights: Weights) -> Callable[..., Any]:
    own = _DEFINITIONS.get(type(layer))
    return functools.partial(own, layer, *weights.matrices.get(layer, ())) if own else layer


def named(name: str, values: Array) -> Tensor:
    """A constant whose array gets this name."""
    tensor = constant(values)
    tensor.attrs["name"] = name
    return tensor


def _max_pool(x: Tensor, window: Window, padding: nn.Padding) -> Tensor:
    return f.max(nn.patches_of(x, window, padding, nn.LOWEST), (3, 4))


def _biased(matrix: Matrix, y: Tensor) -> Tensor:
    return f.add(y, matrix.tensor("bias")[: y.shape[-1]]) if "bias" in matrix.parts else y


def _dense(layer: L.Dense, matrix: Matrix, inputs: Tensor, training: Any = None) -> Tensor:
    return p.with_mask(activation_function(layer.activation)(_biased(matrix, linear(matrix, inputs))), inputs.mask)


def _embedding(layer: L.Embedding, matrix: Matrix, inputs: Tensor, training: Any = None) -> Tensor:
    rows = p.gather(matrix.tensor("weights_float"), f.reshape(inputs, -1))
    return p.with_mask(f.reshape(rows, (*inputs.shape, -1)), layer.compute_mask(inputs, None))


def convolution(layer: Any, matrix: Matrix, inputs: Tensor, training: Any = None, on_taps: bool = False) -> Tensor:
    """With `on_taps`, axis 1 holds just the frames that one output frame reads."""
    dilation = (1, *layer.dilation_rate[1:]) if on_taps else layer.dilation_rate
    window = window_of(layer.kernel_size, layer.strides, dilation)
    padding = "valid" if on_taps and layer.padding == "causal" else layer.padding

    def convolve(x: Tensor) -> Tensor:
        patches = nn.patches_of(x, window, nn.window_padding(padding, x.shape[1:3], window))
        if isinstance(layer, L.Conv1D) and layer.groups == 1:
            return linear(matrix, patches, 3)
        if isinstance(layer, L.Conv1D):
            kernel = f.reshape(matrix.tensor("weights_float"), (*window.size, -1, layer.filters))
        else:
            kernel = f.transpose(matrix.tensor("weight_float"), (2, 3, 1, 0))
        grouped = f.reshape(patches, (*patches.shape[:5], layer.groups, -1))
        terms = f.expand_dims(f.swapaxes(grouped, 5, 6), -1) * f.reshape(kernel, (*kernel.shape[:3], layer.groups, -1))
        return f.reshape(f.sum(terms, (3, 4, 5)), (*patches.shape[:3], -1))

    return activation_function(layer.activation)(_biased(matrix, on_image(inputs, convolve)))


def _transposed(layer: L.Conv1DTranspose, matrix: Matrix, inputs: Tensor, training: Any = None) -> Tensor:
    window, (batch, length, _) = window_of(layer.kernel_size, layer.strides, layer.dilation_rate), inputs.shape
    size = (length - 1) * window.strides[1] + window.extent[1]
    patches = f.reshape(linear(matrix, inputs), (batch, 1, length, *window.size, layer.filters))
    y = f.squeeze(p.fold(patches, (batch, 1, size, layer.filters), window), 1)
    before, after = layer._margins((1, length), window)[1]
    y = f.pad(y, [(0, 0), (0, max(-after, 0)), (0, 0)])[:, before : size - after]
    # The bias comes after the sum, where the patches overlap or leave gaps.
    return activation_function(layer.activation)(_biased(matrix, y))


def _batch_normalization(layer: L.BatchNormalization, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
    gamma = 1 if layer.gamma is None else layer.gamma.numpy()
    with np.errstate(all="ignore"):
        factor = gamma / np.sqrt(layer.moving_variance.numpy().astype(float) + layer.epsilon)
    y = (f.moveaxis(inputs, layer.axis, -1) - layer.moving_mean) * named("factor", factor)
    y = f.moveaxis(y if layer.beta is None else y + layer.beta, -1, layer.axis)
    return p.with_mask(y, inputs.mask if mask is None else mask)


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


_DEFINITIONS: dict[type, Callable[..., Tensor]] = {
    L.Dense: _dense,
    L.Embedding: _embedding,
    L.Conv1D: convolution,
    L.Conv2D: convolution,
    L.Conv1DTranspose: _transposed,
    L.BatchNormalization: _batch_normalization,
}
