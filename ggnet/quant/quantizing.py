"""Choosing a type for each weight matrix, and packing it."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ggnet.backend.packed import PACKED_TYPES, Packed, TensorType, quantize_rows, types
from ggnet.backend.process import LOCK
from ggnet.base import checks, tree
from ggnet.errors import ArgumentError, DataError
from ggnet.graph.matrices import Matrix
from ggnet.graph.tensor import Array, Shape
from ggnet.layers.structure import quantizable, title_of, weights_by_name
from ggnet.models.model import Model, PathLike
from ggnet.networks import packing
from ggnet.networks.network import a_model
from ggnet.networks.objective import MissingObjective
from ggnet.networks.parts import parts_of
from ggnet.networks.runtime import require_ready, runtime_of
from ggnet.optimizers.optimizer import Optimizer, optimizer_state
from ggnet.optimizers.slots import OptimizerState
from ggnet.quant.comparing import distance, matches
from ggnet.quant.importance import Importance

if TYPE_CHECKING:
    import pandas as pd

_a_type = checks.one_of(*PACKED_TYPES, "f32")
#: For each type with blocks of 256, one with blocks of 32 that is about as precise, or more.
SMALLER_BLOCK = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q4_1", "q5_k": "q5_1", "q6_k": "q8_0"}
_IGNORE_IMPORTANCE = "f16", "bf16", "q8_0"
#: Of the mean. An input that calibration never saw would otherwise have its weights zeroed.
_LEAST_IMPORTANCE = 1e-4
#: Blocks have float16 scales, which may lose their digits in a matrix with no value above this.
_SMALL_PEAK = 0.01
_PIECE = 1 << 20


def type_for(wanted: TensorType, columns: int) -> tuple[TensorType, str]:
    """A more precise type takes over where padding makes it no larger."""
    if wanted.block == 1:
        return wanted, ""
    candidates = types()["f16"], types()[SMALLER_BLOCK.get(wanted.name, wanted.name)], wanted
    best = min(candidates, key=lambda kind: kind.nbytes(columns))
    why = f"rows of {columns} padded to {wanted.padded(columns)} would be no smaller in {wanted.name}"
    return best, "" if best is wanted else why


def _conditioned(importance: Array | None) -> Array | None:
    """Only ratios matter to the quantizer, so a power of two keeps its float32 sums in range."""
    if importance is None or not (mean := float(importance.mean())):
        return None
    return np.ldexp(np.maximum(importance, _LEAST_IMPORTANCE * mean), -math.frexp(mean)[1])


def pack(values: Array, matrix: Matrix, kind: TensorType, importance: Array | None, reason: str = "") -> Packed:
    return pack_rows(matrix.arrange(values).__getitem__, matrix, values.shape, kind, importance, reason)


def pack_rows(
    rows: Callable[[slice], Array], matrix: Matrix, shape: Shape, kind: TensorType, importance: Any, reason: str = ""
) -> Packed:
    """`rows` gives some of the matrix's rows, so that it need never be whole in float32."""
    step, size, peaks = max(_PIECE // matrix.columns, 1), kind.nbytes(matrix.columns), [0.0]
    packed = Packed.of(kind, matrix, shape, np.broadcast_to(np.uint8(0), matrix.rows * size))

    def pairs() -> Iterator[tuple[Array, Array]]:
        for first in range(0, matrix.rows, step):
            values = rows(slice(first, min(first + step, matrix.rows)))
            packed.data()[first * size :][: len(values) * size] = data = quantize_rows(values, kind, guide)
            peaks.append(float(np.abs(values).max()))
            yield values, kind.values(data).reshape(len(values), -1)[:, : matrix.columns]

    guide, bf16 = _conditioned(importance), types()["bf16"]
    packed.error, packed.reason = distance(pairs()).error, reason
    if not math.isfinite(packed.error):
        if kind is bf16:
            raise DataError(f"A weight of shape {shape} holds NaN, infinity or a value close to it.")
        return pack_rows(rows, matrix, shape, bf16, None, f"its values overflow {kind.name}")
    if 0 < (peak := max(peaks)) < _SMALL_PEAK:
        enlarged = pack_rows(lambda part: np.ldexp(rows(part), -math.frexp(peak)[1]), matrix, shape, kind, importance)
        if packed.error > 2 * enlarged.error and kind is not bf16:
            wide = pack_rows(rows, matrix, shape, bf16, None, f"its values underflow {kind.name}")
            return min(packed, wide, key=lambda one: one.error)
    return packed


def chosen_types(owner: str, model: Model, default: Any, overrides: Any) -> dict[str, str]:
    """For each matrix, by its name."""
    default = checks.checked(owner, "type" if owner == "quantize" else "quantize", default, _a_type)
    rules = checks.checked(owner, "overrides", overrides, checks.optional(checks.instance_of(Mapping, "a dict")))
    matrices, chosen = quantizable(model), dict[str, str]()
    if not (found := [name for name, weight in weights_by_name(model).items() if weight in matrices]):
        raise ArgumentError(f"{title_of(model)} has no weight matrix to quantize.")
    for pattern, name in (rules or {}).items():
        kind = checks.checked(owner, f"overrides[{pattern!r}]", name, _a_type)
        chosen = dict.fromkeys(matches(owner, pattern, found, "weight matrix"), kind) | chosen
    return dict.fromkeys(found, default) | chosen


def detached_copy(model: Model) -> Model:
    """A copy whose optimizers start afresh."""
    require_ready(model)

    def states(owner: Model) -> list[OptimizerState]:
        return [optimizer_state(x) for x in parts_of(owner).values() if isinstance(x, Optimizer)]

    with LOCK:
        # The memo stands in for the moments, which are then never copied. A user's optimizer holds its own.
        model = copy.deepcopy(model, {id(state.slots): {} for state in states(model) if not state.handed_out})
    for state in states(model):
        state.steps = 0
        for slot in tree.leaves(state.slots):
            slot.write(np.zeros(slot.shape, np.float32))
    if isinstance(runtime_of(model).objective, MissingObjective):
        runtime_of(model).objective = runtime_of(model).objective._replace(steps=0, slots={})
    return model


def quantize(
    model: Model,
    type: str,
    importance: Importance | PathLike | None = None,
    overrides: Mapping[str, str] | None = None,
) -> Model:
    """A new model whose weight matrices are held in fewer bits. Their layers are frozen.

    It covers the kernels of dense, attention, convolution and recurrent layers, and embedding tables. Biases, norms and
    the weights of your own layers stay float32. The optimizer starts afresh. A matrix gets a more precise type where
    padding makes that no larger; `quantization_report` tells.

    Args:
        model: A built model. It does not change.
        type: "f16" or "bf16"; in blocks of 32, "q8_0", "q5_1", "q5_0", "q4_1", "q4_0" or "iq4_nl"; in blocks of 256,
            "q6_k", "q5_k", "q4_k", "q3_k" or "q2_k"; or "f32".
        importance: From `gg.importance`, or the path of a saved one. "f16", "bf16" and "q8_0" make no use of it.
        overrides: Maps regular expressions on the weights' names to other types. The first that matches counts, and one
            that matches nothing raises.

    Example:
        >>> small = gg.quantize(gg.Sequential([gg.Input((64,)), L.Dense(8)]), "q4_0")
        >>> gg.quantization_report(small)[["type", "bytes"]].values.tolist()
        [['q4_0', 288], ['f32', 32]]
    """
    require_ready(checks.checked("quantize", "model", model, a_model))
    chosen = chosen_types("quantize", model, type, overrides)
    if isinstance(importance, str | os.PathLike):
        importance = Importance.load(importance)
    if importance is not None:
        wanted = checks.instance_of(Importance, "the result of gg.importance, or a path")
        checks.checked("quantize", "importance", importance, wanted)._require_from(model)

    result = detached_copy(model).dequantize()
    matrices = quantizable(result)
    for name, weight in weights_by_name(result).items():
        if (asked := chosen.get(name, "f32")) == "f32":
            continue
        kind, reason = type_for(types()[asked], matrices[weight].columns)
        guide = None if importance is None else importance.get(name)
        if importance is not None and guide is None and not reason and kind.name not in _IGNORE_IMPORTANCE:
            reason = "the importance matrix has no entry for it"
        packing.hold(weight, pack(weight.numpy(), matrices[weight], kind, guide, reason))
    packing.freeze_quantized(result)
    return result


def quantization_report(model: Model) -> "pd.DataFrame":
    """A DataFrame with a row for each weight of `model`.

    Its columns are `name`, `shape`, `type`, `bytes`, the relative RMS `error`, and the `reason` for any fallback.
    """
    import pandas as pd

    matrices, rows = quantizable(checks.checked("quantization_report", "model", model, a_model)), []
    for name, weight in weights_by_name(model).items():
        packed, kept = weight.packed, "" if weight in matrices else "only built-in layers' matrices are quantized"
        error, reason = (packed.error, packed.reason) if packed else (0.0, kept)
        rows.append((name, weight.shape, packing.type_of(packed), weight.nbytes, error, reason))
    return pd.DataFrame(rows, columns=["name", "shape", "type", "bytes", "error", "reason"])
