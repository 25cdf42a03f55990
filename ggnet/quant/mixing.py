"""Taking some weights from another model, to see which of them carry a loss."""

import copy
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ggnet.base import checks, tree
from ggnet.base.progress import Progress, verbosity
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph.tensor import Array, Shape
from ggnet.graph.variable import Variable
from ggnet.layers.adapters import adapters_of, plain_names, require_same_scales
from ggnet.layers.structure import quantizable, weights_by_name
from ggnet.models.model import Model
from ggnet.networks import packing, prediction
from ggnet.networks.network import a_model
from ggnet.networks.preprocessor import complete_inputs
from ggnet.networks.runtime import require_ready, runtime_of
from ggnet.quant.comparing import distance, matches
from ggnet.quant.quantizing import detached_copy

if TYPE_CHECKING:
    import pandas as pd


class Swap(NamedTuple):
    """One row of a mix's report."""

    name: str
    type: str
    cosine: float
    error: float


def swapped_names(owner: str, pattern: Any, ours: Mapping[str, Shape], theirs: Mapping[str, Shape]) -> list[str]:
    """The tensors of both that the pattern finds, which must have equal shapes."""
    if not (common := [name for name in ours if name in theirs]):
        raise ArgumentError(
            f"{owner}: the two have no tensor's name in common. "
            f"The first has {', '.join([*ours][:3])}, and the second {', '.join([*theirs][:3])}."
        )
    chosen = matches(owner, pattern, common, "tensor that both have")
    for name in chosen:
        if ours[name] != theirs[name]:
            raise ShapeError(
                f"{owner}: {name!r} has the shape {ours[name]} in the first and {theirs[name]} in the second."
            )
    return chosen


def _pairs(owner: str, a: Any, b: Any, pattern: Any) -> tuple[Model, dict[str, tuple[Variable, Variable]]]:
    """A copy of `a`, and its chosen weights beside those of `b`."""
    mixed = detached_copy(checks.checked(owner, "a", a, a_model))
    require_ready(checks.checked(owner, "b", b, a_model))
    ours, theirs, matrices = weights_by_name(mixed), weights_by_name(b), quantizable(mixed)
    shapes = ({name: weight.shape for name, weight in side.items()} for side in (ours, theirs))
    pairs = {name: (ours[name], theirs[name]) for name in swapped_names(owner, pattern, *shapes)}
    for name, (own, other) in pairs.items():
        if other.packed and other.packed.matrix != matrices.get(own):
            raise ShapeError(f"{owner}: {name!r} belongs to different kinds of layer in the two models.")
    if pairs.keys() - plain_names(mixed):
        require_same_scales(mixed, adapters_of(b), "the second model")
    return mixed, pairs


def _copied(weight: Variable) -> packing.Held:
    return copy.deepcopy(weight.packed) or weight.numpy()


def mix(a: Model, b: Model, regex: str) -> tuple[Model, "pd.DataFrame"]:
    """A copy of the model `a` with those weights of `b`, in their type, whose names `regex` finds.

    A layer that becomes quantized is frozen, and one that returns to float32 is unfrozen.

    Returns:
        The new model, and a DataFrame with a row per swapped weight: its `name`, its new `type`, and the `cosine` and
        the relative RMS `error` from `a` to `b`.
    """
    import pandas as pd

    mixed, pairs = _pairs("mix", a, b, regex)
    report = [
        Swap(name, packing.type_of(other.packed), *distance([(own.numpy(), other.numpy())]))
        for name, (own, other) in pairs.items()
    ]
    packing.replace(mixed, ((own, _copied(other)) for own, other in pairs.values()))
    return mixed, pd.DataFrame(report)


def sensitivity(
    a: Model, b: Model, x: Any, batch_size: int | None = None, verbose: int | str = "auto"
) -> "pd.DataFrame":
    """Ranks the layers by how much the outputs change when each alone gets the weights of another model.

    Args:
        a: The model to start from, such as the float32 one. It does not change.
        b: The model whose weights are tried, such as the quantized one.
        x: Inputs, as arrays or a data frame.
        batch_size: As in `predict`.
        verbose: As in `predict`.

    Returns:
        A DataFrame of `layer`, `type`, `error` and `largest_change`, the largest error first. `error` is the relative
        RMS change, and `largest_change` that of the one output that moved most.
    """
    import pandas as pd

    level = verbosity("sensitivity", verbose)
    mixed, pairs = _pairs("sensitivity", a, b, "")
    x, layers = complete_inputs(mixed, x), dict[str, list[tuple[Variable, Variable]]]()
    for name, pair in pairs.items():
        layers.setdefault(name.rpartition("/")[0], []).append(pair)

    def outputs() -> list[Array]:
        # The same noise every time, for a model that draws some.
        runtime_of(mixed).random = copy.copy(runtime_of(a).random)
        return tree.leaves(prediction.predict_arrays(mixed, x, batch_size, 0))

    expected, rows = outputs(), []
    with Progress(level, len(layers), "sensitivity") as progress:
        for layer, weights in layers.items():
            before = [packing.held_by(own) for own, _ in weights]
            for own, other in weights:
                packing.hold(own, _copied(other))
            both = list(zip(expected, outputs(), strict=True))
            kinds = dict.fromkeys(other.packed.type.name for _, other in weights if other.packed)
            largest = max(float(np.abs(old - new).max()) for old, new in both)
            rows.append((layer, ", ".join(kinds) or "f32", distance(both).error, largest))
            for (own, _), held in zip(weights, before, strict=True):
                packing.hold(own, held)
            if time.monotonic() >= progress.due:
                progress.show(len(rows))
        progress.finish({})
    table = pd.DataFrame(rows, columns=["layer", "type", "error", "largest_change"])
    return table.sort_values("error", ascending=False, kind="stable", ignore_index=True, na_position="first")
