"""A model, with the data and the frozen part to diagnose it on."""

import copy
from typing import Any, NamedTuple

import numpy as np

from ggnet import losses
from ggnet.backend.process import LOCK
from ggnet.base import tree
from ggnet.errors import ArgumentError, GgnetError
from ggnet.graph.tensor import Array, Shape
from ggnet.layers.recurrent import Looping
from ggnet.models import Model
from ggnet.networks import parts, prediction
from ggnet.networks.objective import Objective, objective_of
from ggnet.networks.preprocessor import preprocessor_of, refuse_host_layers, set_preprocessor
from ggnet.networks.runtime import has_own_steps, runtime_of, signature_of
from ggnet.tabular.routing import Given
from ggnet.training import examples
from ggnet.training.trainer import Trainer
from ggnet.utils import unpack_x_y_sample_weight

ROWS, BATCH_SIZE = 32, 16
_FREE_LENGTH = 32


class Case(NamedTuple):
    model: Model
    x: Any
    y: Any
    #: The layer to freeze: its name, or a prefix that ends in "/". None if nothing trains.
    frozen: str | None
    #: False for a model whose steps take data that its `call` does not.
    predicts: bool = True


def made_up_inputs(model: Model, generator: np.random.Generator) -> list[Array]:
    """Normal values, or ids where the model looks them up."""
    shapes = tuple(tuple(size or _FREE_LENGTH for size in x.shape[1:]) for x in signature_of(model).input_specs)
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
    if losses.takes_labels(loss) or isinstance(loss, losses.CategoricalCrossentropy):
        labels = generator.integers(0, shape[-1], shape[:-1])
        return labels if losses.takes_labels(loss) else np.eye(shape[-1])[labels]
    return generator.integers(0, 2, shape)


def _some(count: int) -> Array:
    return np.unique(np.linspace(0, count - 1, ROWS).astype(int))


def _first_layer(model: Model) -> str | None:
    return next((layer.name for layer in model.layers if layer.trainable_weights), None)


def _with_own_steps(model: Model, x: Any, y: Any) -> Case:
    if x is None:
        raise ArgumentError("diagnose: only a model's own steps know what data they take. Give it `x`, and any `y`.")
    data = examples.gather(model, Given(x, y))
    set_preprocessor(model, None)
    batch = tree.transform(lambda slot: data.arrays[slot.number][_some(len(data))], data.nesting)
    x, y, _ = unpack_x_y_sample_weight(batch)
    # The first trace builds what is not built.
    Trainer(model).gradients(*tree.transform(lambda array: array if array is None else array[:BATCH_SIZE], (x, y)))
    try:
        copy.deepcopy(model).predict(x, BATCH_SIZE, verbose=0)
    except (GgnetError, TypeError):
        return Case(model, x, y, _first_layer(model), False)
    return Case(model, x, y, _first_layer(model))


def from_user(original: Model, x: Any, y: Any) -> Case:
    """A copy of the model on the CPU, and some of the rows. What is missing is made up."""
    if x is None and y is not None:
        raise ArgumentError("diagnose: `y` needs `x`.")
    refuse_host_layers(original, "diagnose")
    model, generator = copy.deepcopy(original).to("cpu"), np.random.default_rng(0)
    # Rounded inputs would fail the comparisons that hold for float32. The quantize step covers them.
    model.dequantize()
    # Stateful layers start again, with batches of the size that the steps use.
    parts.set_states(model, {path: {"count": 0} for path in parts.states_of(model, Looping)})
    if has_own_steps(model):
        return _with_own_steps(model, x, y)
    if x is not None and preprocessor_of(model) is not None and isinstance(runtime_of(model).objective, Objective):
        x, *rest = examples.gather(model, Given(x, y)).arrays
        y = rest[0] if rest else None
    # The steps work on arrays.
    set_preprocessor(model, None)
    inputs = made_up_inputs(model, generator) if x is None else prediction.input_arrays(model, x).values()
    if not isinstance(runtime_of(model).objective, Objective):
        model.compile("adam", "mse")
    heads = objective_of(model).heads(model)
    rows = _some(len(next(iter(inputs))))
    chosen = {name: array[rows] for name, array in zip(signature_of(model).input_names, inputs, strict=True)}
    if y is None:
        shapes = [(len(rows), *out.shape[1:]) for out in tree.leaves(model.predict(chosen, BATCH_SIZE, verbose=0))]
        targets = [
            _made_up_targets(head.loss, shape, generator)
            for head, shape in zip(heads, shapes, strict=True)
            if head.needs_targets
        ]
    else:
        targets = [array[rows] for array in examples.gather(model, Given(x, y)).arrays[len(chosen) :]]
    names = [head.name for head in heads if head.needs_targets]
    return Case(model, chosen, dict(zip(names, targets, strict=True)) or None, _first_layer(model))
