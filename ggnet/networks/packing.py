"""Changing the type that a model's weights are held in."""

from collections.abc import Iterable

from ggnet.backend.packed import Packed
from ggnet.backend.process import LOCK, Process
from ggnet.graph.tensor import Array
from ggnet.graph.variable import HostStorage, Variable
from ggnet.layers.layer import Layer
from ggnet.layers.structure import walk

#: A weight's values, as it holds them.
Held = Array | Packed


def held_by(weight: Variable) -> Held:
    return weight.packed or weight.numpy()


def values_of(held: Held) -> Array:
    return held.read() if isinstance(held, Packed) else held


def type_of(held: Held | None) -> str:
    return held.type.name if isinstance(held, Packed) else "f32"


def hold(weight: Variable, held: Held) -> None:
    """The weight takes `held` over. Follow it with `freeze_quantized`."""
    with LOCK:
        weight.storage = held if isinstance(held, Packed) else HostStorage(held)
        Process.revision += 1


def _quantized_layers(model: Layer) -> list[Layer]:
    """A block counts as one layer, and a nested model does not."""
    layers = (layer for layer in walk(model) if not hasattr(layer, "_runtime"))
    return [layer for layer in layers if any(weight.packed for weight in layer.weights)]


def freeze_quantized(model: Layer) -> None:
    """A block that is frozen already keeps the parts that the user has unfrozen, such as its norms."""
    for layer in _quantized_layers(model):
        if layer.trainable:
            layer.trainable = False


def replace(model: Layer, values: Iterable[tuple[Variable, Held]]) -> None:
    """Layers that become quantized are frozen, and those that stop being so are unfrozen."""
    before = _quantized_layers(model)
    for weight, held in values:
        hold(weight, held)
    still = {part for layer in _quantized_layers(model) for part in walk(layer)}
    for layer in before:
        if layer not in still:
            layer.trainable = True
    freeze_quantized(model)
