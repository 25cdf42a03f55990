"""The constant arrays of an export, with their names, their layers' macros and the report."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from ggnet.export.c import text
from ggnet.export.c.code import View
from ggnet.export.c.opus_layout import Layout, Wish, lay_out
from ggnet.graph.tensor import Array, Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.linears import Linear, linears_of
from ggnet.layers.structure import own_weights

_ARRAY_ENDS = "bias subias scale matrix weight_float weights_float weights_int8 weights_idx weights_diag".split()
MACRO_ENDS = "IN_SIZE OUT_SIZE STATE_SIZE DELAY KERNEL_SIZE STRIDE IN_CHANNELS OUT_CHANNELS".split()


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
    linear: Linear
    #: The arrays that it has, by the end of their names.
    parts: dict[str, Array]

    @property
    def is_in_blocks(self) -> bool:
        return bool({"weights_int8", "weights_idx"} & set(self.parts))


class Choice(NamedTuple):
    """The layers whose matrices are to be int8, and those that are to be sparse."""

    quantize: Container[Layer]
    sparse: Container[Layer]
    for_opus: bool


class Weights:
    def __init__(self, paths: dict[Layer, str], choice: Choice, reserved: Iterable[str]) -> None:
        self.paths, self._choice, self.names = paths, choice, text.Names(reserved)
        self.arrays: dict[str, Array] = {}
        #: Per layer: its path, its identifier and its macros.
        self.macros: list[tuple[str, str, dict[str, int]]] = []
        self.report: list[Entry] = []
        self.matrices: dict[Tensor, Matrix] = {}
        #: Where a weight lies among those arrays, or a row of it.
        self.views: dict[Any, View] = {}
        self._owners = {weight: path for layer, path in reversed(paths.items()) for weight in own_weights(layer)}
        self._constants: dict[Any, str] = {}

    def add_layers(self, model: str) -> None:
        """Store each layer's matrices once, however often it is called."""
        for layer, path in self.paths.items():
            if matrices := (linears := linears_of(layer)).matrices:
                ends = [f"_{end}" for end in _ARRAY_ENDS] + [""] * self._choice.for_opus
                forms = [f"{{}}{one.side}{end}" for one in matrices for end in ends]
                forms += [f"{prefix}{{}}_{end}" for prefix in ("", f"{model}_") for end in MACRO_ENDS]
                stem = self.names.claim(text.identifier(path, "layer"), forms)
                self.macros.append((path, stem, dict(linears.sizes)))
                wish = Wish(layer in self._choice.quantize, layer in self._choice.sparse, self._choice.for_opus)
                for linear in matrices:
                    self._add_matrix(path, stem + linear.side, linear, wish)

    def constant(self, path: str, name: str, values: Array) -> View:
        """Any other array."""
        key = path, name, values.tobytes()
        if key not in self._constants:
            stem = f"{text.identifier(path, 'layer')}_{text.identifier(name, 'weight')[:20].rstrip('_')}"
            self._constants[key] = self.names.claim(stem)
            self.arrays[self._constants[key]] = values
        return View.of(self._constants[key], values.shape)

    def view(self, weight: Any) -> View:
        if weight not in self.views:
            values = weight.numpy().astype(np.float32, copy=False)
            self.views[weight] = self.constant(self._owners.get(weight, "variable"), weight.name, values)
        return self.views[weight]

    def _bias(self, name: str, linear: Linear) -> Array | None:
        if (weight := linear.bias) is None:
            return None
        values, row = weight.numpy(), int(linear.is_recurrent)
        if linear.side and values.ndim == 2:
            self.views[weight, row] = View.of(f"{name}_bias", (1, values.shape[1]))
            return np.asarray(values[row])
        self.views[weight] = View.of(f"{name}_bias", values.shape)
        return np.resize(values, linear.shape[1])

    def _add_matrix(self, path: str, name: str, linear: Linear, wish: Wish) -> None:
        weight, bias = linear.weight, self._bias(name, linear)
        if not linear.kind:
            layout = lay_out(linear.read(), bias, linear.is_recurrent, wish)
        else:
            arrays = {} if bias is None else {"bias": bias}
            values, is_image = weight.numpy(), weight.ndim == 4
            arrays |= {"weight_float": values.transpose(3, 2, 0, 1)} if is_image else {"weights_float": values}
            layout = Layout(arrays, reason=f"{linear.kind} is never stored in blocks" * (wish.quantize or wish.sparse))
        self.matrices[weight] = matrix = Matrix(name, linear, arrays := layout.arrays)
        if "weight_float" in arrays:
            strides = View.of("", arrays["weight_float"].shape).strides
            self.views[weight] = View(f"{name}_weight_float", weight.shape, tuple(strides[n] for n in (2, 3, 1, 0)))
        elif not (matrix.is_in_blocks or linear.is_transposed):
            self.views[weight] = View.of(f"{name}_weights_float", weight.shape)
        self.arrays |= {f"{name}_{end}": values for end, values in arrays.items()}
        form = ("sparse " if "weights_idx" in arrays else "") + ("int8" if "weights_int8" in arrays else "float")
        size = sum(values.nbytes for values in arrays.values())
        # pandas cannot hold a lone surrogate.
        layer = path.encode(errors="backslashreplace").decode()
        self.report.append(
            Entry(layer, name, linear.shape[0], linear.shape[1], form, size, layout.density, layout.reason)
        )
