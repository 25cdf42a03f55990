"""Low-rank adapters on the weights of layers: Keras's `enable_lora`, and what `gg.lora` and files need."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import OptionalCount, OptionalPositive
from ggnet.base.configurable import Computed
from ggnet.base.watching import Edits, count_edit
from ggnet.errors import ArgumentError, StateError
from ggnet.graph import trace
from ggnet.graph.low_rank import Adapter
from ggnet.graph.tensor import Array
from ggnet.graph.variable import Variable, set_trainable
from ggnet.layers.layer import Layer
from ggnet.layers.structure import own_weights, title_of, walk, weights_by_name


class Adaptable(Layer):
    """The base of the layers that have Keras's `enable_lora`."""

    _: KW_ONLY
    lora_rank: OptionalCount = None
    """If given, the layer is built with a low-rank adapter of this rank, as by `enable_lora`."""
    lora_alpha: OptionalPositive = None
    """The adapter is scaled by `lora_alpha / lora_rank`. None makes that 1."""
    _adapted: ClassVar[str] = "kernel"

    def enable_lora(
        self,
        rank: int,
        lora_alpha: float | None = None,
        a_initializer: Any = "he_uniform",
        b_initializer: Any = "zeros",
    ) -> None:
        """Freeze the kernel, and train `a` and `b` in `kernel + lora_alpha / rank * a @ b` instead.

        The layer must be built. An embedding adapts its table. Other weights train as before.

        Args:
            rank: The size of the axis that `a` and `b` share.
            lora_alpha: The adapter's scale, times `rank`. None is `rank`.
            a_initializer: Gives the first values of `a`.
            b_initializer: Gives those of `b`. With zeros, the layer's output is at first unchanged.
        """
        rank = checks.checked("enable_lora", "rank", rank, checks.count)
        alpha = checks.checked("enable_lora", "lora_alpha", lora_alpha, checks.optional(checks.positive))
        if self._adapted not in vars(self):
            raise StateError(f"{title_of(self)} is not built yet. Build it first, or make it with `lora_rank`.")
        attach(
            self,
            weight := vars(self)[self._adapted],
            rank,
            alpha or rank,
            weight.ndim - 1,
            a_initializer,
            b_initializer,
        )

    @Computed
    def lora_enabled(self) -> bool:
        """Whether it has an adapter."""
        return bool(self.lora_rank) and self._adapted in vars(self)

    def _add_lora(self) -> None:
        """The last step of `build`."""
        if self.lora_rank:
            self.enable_lora(self.lora_rank, self.lora_alpha)

    def get_config(self) -> dict[str, Any]:
        return {name: x for name, x in super().get_config().items() if x is not None or name[:5] != "lora_"}


def require_adaptable(layer: Layer, weight: Variable) -> None:
    if weight.adapter:
        raise StateError(f"{title_of(layer)} has a LoRA adapter already. Fold it in with gg.merge_lora first.")
    if weight.constraint is not None:
        raise ArgumentError(f"{title_of(layer)} has a constraint on {weight.name!r}, which an adapter would get round.")


def _note(layer: Layer, weight: Variable) -> None:
    """The layer's attributes follow the weight's adapter."""
    adapter, state = weight.adapter, vars(layer)
    if isinstance(layer, Adaptable) and weight.name == layer._adapted:
        state.update(lora_rank=adapter and adapter.rank, lora_alpha=adapter and adapter.alpha)
        for factor, name in enumerate((f"lora_{weight.name}_a", f"lora_{weight.name}_b")):
            state.update({name: adapter[factor]}) if adapter else state.pop(name)
    if Edits.traced() is None:
        count_edit(layer)


def attach(layer: Layer, weight: Variable, rank: int, alpha: float, split: int, a_start: Any, b_start: Any) -> None:
    """The first factor gets the first `split` axes of the weight."""
    require_adaptable(layer, weight)
    shapes, before = {"a": (*weight.shape[:split], rank), "b": (rank, *weight.shape[split:])}, len(layer._weights)
    try:
        with trace.building():
            a, b = (
                layer.add_weight(shape, start, regularizer=weight.regularizer, name=f"lora_{weight.name}_{name}")
                for (name, shape), start in zip(shapes.items(), (a_start, b_start), strict=True)
            )
    except BaseException:
        del layer._weights[before:]
        raise
    weight.adapter, weight.trainable = Adapter(a, b, float(alpha)), False
    _note(layer, weight)


def detach(layer: Layer, weight: Variable) -> None:
    assert weight.adapter
    layer._weights[:] = [x for x in layer._weights if x not in weight.adapter[:2]]
    weight.adapter = None
    set_trainable(weight, layer.trainable)
    _note(layer, weight)


def owners(model: Layer) -> dict[Variable, Layer]:
    return {weight: layer for layer in reversed(walk(model)) for weight in own_weights(layer)}


def merged(weight: Variable) -> Array:
    """Its values, with any adapter's."""
    values = weight.numpy()
    if adapter := weight.adapter:
        a, b = adapter.a.numpy().reshape(-1, adapter.rank), adapter.b.numpy().reshape(adapter.rank, -1)
        values += (a * np.float32(adapter.scale) @ b).reshape(weight.shape)
    return values


def plain_names(model: Layer) -> list[str]:
    """Those of the weights that are no part of an adapter."""
    weights = weights_by_name(model)
    factors = {x for weight in weights.values() if weight.adapter for x in weight.adapter[:2]}
    return [name for name, weight in weights.items() if weight not in factors]


def adapters_of(model: Layer) -> dict[str, list[Any]]:
    """What a file holds of each, by the name of its weight: the rank, alpha and the split."""
    found = ((name, weight.adapter) for name, weight in weights_by_name(model).items())
    return {name: [adapter.rank, adapter.alpha, adapter.a.ndim - 1] for name, adapter in found if adapter}


def require_same_scales(model: Layer, records: Mapping[str, Any], source: str) -> None:
    """Before it takes the factors of other adapters, in their order."""
    for (name, ours), theirs in zip(adapters_of(model).items(), records.values(), strict=False):
        if ours[1] != theirs[1]:
            raise ArgumentError(
                f"The adapter of {name!r} has alpha={ours[1]:g}, but that in {source} has {theirs[1]:g}."
            )


def set_adapters(model: Layer, records: Mapping[str, Any]) -> None:
    """The inverse of `adapters_of`. New adapters start as in `enable_lora`."""
    weights, layers, present = weights_by_name(model), owners(model), adapters_of(model)
    for name in present:
        if present[name] != records.get(name):
            detach(layers[weights[name]], weights[name])
    for name, (rank, alpha, split) in records.items():
        if not (weight := weights[name]).adapter:
            split = checks.checked("load", "split", split, checks.integer(1, weight.ndim - 1))
            alpha = checks.checked("load", "alpha", alpha, checks.positive)
            attach(layers[weight], weight, rank, alpha, split, "he_uniform", "zeros")


def copy_adapters(model: Layer, twin: Layer) -> None:
    """Give a model of the same structure, whose layers may have other names, new adapters in the same places."""
    theirs = dict(zip(plain_names(model), plain_names(twin), strict=False))
    set_adapters(twin, {theirs[name]: record for name, record in adapters_of(model).items()})
