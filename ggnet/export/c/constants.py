"""The constant arrays of an export, with their names, their layers' macros and the report."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ggnet import layers as L
from ggnet.callbacks.pruning import matrices_of
from ggnet.export.c import text
from ggnet.export.c.opus_layout import Layout, lay_out
from ggnet.graph.tensor import Array, Op, Tensor
from ggnet.layers.recurrent import Recurrent, state_count

#: A tensor that is one of the arrays.
STORED = Op("stored")
_ARRAY_ENDS = "bias subias scale matrix weight_float weights_float weights_int8 weights_idx weights_diag".split()
MACRO_ENDS = "IN_SIZE OUT_SIZE STATE_SIZE DELAY KERNEL_SIZE STRIDE IN_CHANNELS OUT_CHANNELS".split()
WITH_MATRICES = L.Dense, L.Conv1D, L.Conv1DTranspose, L.Conv2D, L.GRU, L.LSTM, L.Embedding


class Entry(NamedTuple):
    """A row of the report."""

    layer: str
    matrix: str
    inputs: int
    outputs: int
    form: str
    bytes: int
    density: float
    reason: str


class Matrix(NamedTuple):
    name: str
    inputs: int
    outputs: int
    #: The arrays that it has, by the end of their names.
    parts: dict[str, Array]

    def tensor(self, end: str) -> Tensor:
        return Tensor(STORED, (), self.parts[end].shape, name=f"{self.name}_{end}")


class Weights:
    def __init__(self, quantize: bool, sparse: bool, reserved: Iterable[str]) -> None:
        self.quantize, self.sparse = quantize, sparse
        self.names = text.Names(reserved)
        self.arrays: dict[str, Array] = {}
        #: Per layer: its path, its identifier and its macros.
        self.macros: list[tuple[str, str, dict[str, int]]] = []
        self.report: list[Entry] = []
        self.matrices: dict[L.Layer, list[Matrix]] = {}
        #: A layer's first matrix, by the weight that it holds.
        self.by_weight: dict[Tensor, Matrix] = {}
        self._constants: dict[Any, str] = {}

    def add_layers(self, paths: dict[L.Layer, str], model: str) -> None:
        """Store each layer's matrices once, however often it is called."""
        for layer, path in paths.items():
            if isinstance(layer, WITH_MATRICES):
                sides = ["_input", "_recurrent"] if isinstance(layer, Recurrent) else [""]
                forms = [f"{{}}{side}_{end}" for side in sides for end in _ARRAY_ENDS]
                forms += [f"{prefix}{{}}_{end}" for prefix in ("", f"{model}_") for end in MACRO_ENDS]
                stem = self.names.claim(text.identifier(path, "layer"), forms)
                self.macros.append((path, stem, _macros(layer)))
                self.matrices[layer] = [
                    self._add_matrix(path, stem + side, *laid_out)
                    for side, laid_out in zip(sides, self._layouts(layer), strict=True)
                ]
                self.by_weight[layer.weights[0]] = self.matrices[layer][0]

    def constant(self, path: str, name: str, values: Array) -> str:
        """The identifier of any other array of a layer."""
        key = path, name, values.tobytes()
        if key not in self._constants:
            stem = f"{text.identifier(path, 'layer')}_{text.identifier(name, 'weight')[:20].rstrip('_')}"
            self._constants[key] = self.names.claim(stem)
            self.arrays[self._constants[key]] = values
        return self._constants[key]

    def _add_matrix(self, path: str, name: str, shape: tuple[int, ...], layout: Layout) -> Matrix:
        arrays = layout.arrays
        self.arrays |= {f"{name}_{end}": values for end, values in arrays.items()}
        form = ("sparse " if "weights_idx" in arrays else "") + ("int8" if "weights_int8" in arrays else "float")
        size = sum(values.nbytes for values in arrays.values())
        # pandas cannot hold a lone surrogate.
        layer = path.encode(errors="backslashreplace").decode()
        self.report.append(Entry(layer, name, shape[0], shape[1], form, size, layout.density, layout.reason))
        return Matrix(name, shape[0], shape[1], arrays)

    def _layouts(self, layer: Any) -> list[tuple[tuple[int, ...], Layout]]:
        bias = None if getattr(layer, "bias", None) is None else layer.bias.numpy()
        if found := matrices_of(layer):
            if bias is not None and isinstance(layer, L.Conv1DTranspose):
                bias = np.tile(bias, layer.kernel_size[0])
            # Only a GRU with `reset_after` has a second row, for its recurrent matrix.
            biases = [*([] if bias is None else np.atleast_2d(bias)), None, None]
            return [
                (one.shape, lay_out(one.read(), row, one.is_recurrent, self.quantize, self.sparse))
                for one, row in zip(found, biases, strict=False)
            ]
        values = (layer.embeddings if isinstance(layer, L.Embedding) else layer.kernel).numpy()
        matrix = values.reshape(-1, values.shape[-1])
        arrays = {} if bias is None else {"bias": bias}
        if isinstance(layer, L.Conv2D):
            arrays["weight_float"] = values.transpose(3, 2, 0, 1)
        else:
            arrays["weights_float"] = matrix
        kind = "a grouped Conv1D" if isinstance(layer, L.Conv1D) else type(layer).__name__
        reason = f"{kind} is never stored in blocks" if self.quantize or self.sparse else ""
        return [(matrix.shape, Layout(arrays, reason=reason))]


def _macros(layer: Any) -> dict[str, int]:
    if isinstance(layer, L.Conv1D):
        taps, inputs = layer.kernel_size[0], layer.kernel.shape[1] * layer.groups
        history = inputs * layer.dilation_rate[0] * (taps - 1)
        return {"IN_SIZE": inputs, "OUT_SIZE": layer.filters, "STATE_SIZE": history, "DELAY": (taps - 1) // 2}
    if isinstance(layer, L.Conv1DTranspose):
        taps, outputs, inputs = layer.kernel.shape
        return {"KERNEL_SIZE": taps, "STRIDE": layer.strides[0], "IN_CHANNELS": inputs, "OUT_CHANNELS": outputs}
    if isinstance(layer, Recurrent):
        return {"OUT_SIZE": layer.units, "STATE_SIZE": layer.units * state_count(layer)}
    if isinstance(layer, L.Conv2D):
        return {}
    return {"OUT_SIZE": layer.output_dim if isinstance(layer, L.Embedding) else layer.units}
