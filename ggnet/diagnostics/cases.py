"""A model, with the data and the frozen part to diagnose it on."""

import copy
from typing import Any, NamedTuple

import numpy as np

from ggnet import losses
from ggnet.backend.process import LOCK
from ggnet.base import tree
from ggnet.errors import ArgumentError
from ggnet.graph.tensor import Array, Shape
from ggnet.models import Model
from ggnet.networks import prediction
from ggnet.networks.objective import Objective, objective_of
from ggnet.networks.preprocessor import preprocessor_of, set_preprocessor
from ggnet.networks.runtime import runtime_of, signature_of
from ggnet.tabular.routing import Given
from ggnet.training import examples

ROWS, BATCH_SIZE = 32, 16
_FREE_LENGTH = 32


class Case(NamedTuple):
    model: Model
    x: Any
    y: Any
    #: The layer to freeze: its name, or a prefix that ends in "/". None if nothing trains.
    frozen: str | None


def made_up_inputs(model: Model, generator: np.random.Generator) -> list[Array]:
    """Normal values, or ids where the model looks them up."""
    shapes = tuple(tuple(size or _FREE_LENGTH for size in symbol.shape[1:]) for symbol in model.inputs)
    with LOCK:
        function = prediction.predictor(model, shapes, BATCH_SIZE)
    limits = {number: check.limit for number, check in function.input_checks}
    if function.device_checks:
        # Which columns hold the ids is unknown, and 0 and 1 are valid anywhere.
        limits = dict.fromkeys(range(len(shapes)), 2) | limits
    return [
        generator.integers(0, limits[number], (ROWS, *shape))
        if number in limits
        else generator.normal(size=(ROWS, *shape))
        for number, shape in enumerate(shapes)
    ]


def _made_up_targets(loss: losses.Loss | None, shape: Shape, generator: np.random.Generator) -> Array:
    if isinstance(loss, losses.SparseCategoricalCrossentropy | losses.CategoricalCrossentropy):
        labels = generator.integers(0, shape[-1], shape[:-1])
        return labels if isinstance(loss, losses.SparseCategoricalCrossentropy) else np.eye(shape[-1])[labels]
    return generator.integers(0, 2, shape)


def from_user(original: Model, x: Any, y: Any) -> Case:
    """A copy of the model on the CPU, and some of the rows. What is missing is made up."""
    if x is None and y is not None:
        raise ArgumentError("diagnose: `y` needs `x`.")
    model, generator = copy.deepcopy(original).to("cpu"), np.random.default_rng(0)
    # Rounded inputs would fail the comparisons that hold for float32. The quantize step covers them.
    model.dequantize()
    if x is not None and preprocessor_of(model) is not None and isinstance(runtime_of(model).objective, Objective):
        x, *rest = examples.gather(model, Given(x, y)).arrays
        y = rest[0] if rest else None
    # The steps work on arrays.
    set_preprocessor(model, None)
    inputs = made_up_inputs(model, generator) if x is None else prediction.input_arrays(model, x).values()
    if not isinstance(runtime_of(model).objective, Objective):
        model.compile("adam", "mse")
    heads = objective_of(model).heads(model)
    rows = np.unique(np.linspace(0, len(next(iter(inputs))) - 1, ROWS).astype(int))
    chosen = {name: array[rows] for name, array in zip(signature_of(model).input_names, inputs, strict=True)}
    if y is None:
        shapes = [(len(rows), *out.shape[1:]) for out in tree.leaves(model.predict(chosen, verbose=0))]
        targets = [
            _made_up_targets(head.loss, shape, generator)
            for head, shape in zip(heads, shapes, strict=True)
            if head.needs_targets
        ]
    else:
        targets = [array[rows] for array in examples.gather(model, Given(x, y)).arrays[len(chosen) :]]
    names = [head.name for head in heads if head.needs_targets]
    first = next((layer.name for layer in model.layers if layer.trainable_weights), None)
    return Case(model, chosen, dict(zip(names, targets, strict=True)) or None, first)
