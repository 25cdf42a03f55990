"""A model, with the data and the frozen part to diagnose it on."""

import copy
from typing import Any, NamedTuple

import numpy as np

from ggnet import losses
from ggnet.backend.process import LOCK
from ggnet.base import tree
from ggnet.errors import ArgumentError, GgnetError
from ggnet.graph.dtypes import STRING
from ggnet.graph.tensor import Array, Shape
from ggnet.layers.recurrent import Looping
from ggnet.layers.structure import walk
from ggnet.models import Model
from ggnet.networks import parts, prediction
from ggnet.networks.host_steps import HostSteps
from ggnet.networks.objective import Objective, objective_of
from ggnet.networks.preprocessor import complete_inputs, frame_in, preprocessor_for, preprocessor_of, set_preprocessor
from ggnet.networks.runtime import has_own_steps, runtime_of, signature_of
from ggnet.tabular.routing import Given
from ggnet.training import examples
from ggnet.training.trainer import Trainer
from ggnet.utils import unpack_x_y_sample_weight

ROWS, BATCH_SIZE = 32, 16
_FREE_LENGTH = 32


class Table(NamedTuple):
    """For a model that takes a data frame. Its case has the network alone, and encoded rows."""

    #: The model's preprocessor.
    reading: Any
    #: One batch of raw rows.
    frame: Any


class Case(NamedTuple):
    model: Model
    x: Any
    y: Any
    #: The layer to freeze: its name, or a prefix that ends in "/". None if nothing trains.
    frozen: str | None
    #: False for a model whose steps take data that its `call` does not.
    predicts: bool = True
    table: Table | None = None
    #: The steps that are known to apply, so that a refusal is a fault.
    must_run: tuple[str, ...] = ()


def restart_states(model: Model) -> None:
    """Stateful layers start again, and take batches of any size."""
    parts.set_states(model, {path: {"count": 0} for path in parts.states_of(model, Looping)})


def _row_shapes(model: Model) -> tuple[Shape, ...]:
    return tuple(tuple(size or _FREE_LENGTH for size in x.shape[1:]) for x in signature_of(model).input_specs)


def _made_up_for_host(model: Model, generator: np.random.Generator) -> list[Array]:
    """Words that its layers know, and the numbers 0 and 1."""
    vocabularies = (layer.get_vocabulary(False) for layer in walk(model) if hasattr(layer, "get_vocabulary"))
    words = np.array([x for known in vocabularies for x in known[:ROWS] if isinstance(x, str)] or ["a", "b"], object)
    return [
        generator.choice(words if spec.dtype == STRING else np.arange(2), (ROWS, *shape))
        for spec, shape in zip(signature_of(model).input_specs, _row_shapes(model), strict=True)
    ]


def made_up_inputs(model: Model, generator: np.random.Generator) -> list[Array]:
    """Normal values, or ids where the model looks them up."""
    if isinstance(preprocessor_for(model, None), HostSteps):
        return _made_up_for_host(model, generator)
    shapes = _row_shapes(model)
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
    if family := getattr(loss, "family", None):
        from ggnet.diagnostics import raw_rows

        return raw_rows.made_up_responses(family, shape[0], generator)
    if losses.takes_labels(loss) or isinstance(loss, losses.CategoricalCrossentropy):
        labels = generator.integers(0, shape[-1], shape[:-1])
        return labels if losses.takes_labels(loss) else np.eye(shape[-1])[labels]
    return generator.integers(0, 2, shape)


def _some(count: int, most: int = ROWS) -> Array:
    return np.unique(np.linspace(0, count - 1, most).astype(int))


def _raw(array: Any) -> Any:
    """Strings in place of what stands for them."""
    return getattr(array, "strings", array)


def _table_of(model: Model, x: Any, generator: np.random.Generator) -> Table | None:
    """With made-up rows, unless `x` is a frame."""
    if not hasattr(reading := preprocessor_of(model), "predictors"):
        return None
    from ggnet.diagnostics import raw_rows

    if not raw_rows.takes_frame(reading):
        return None
    frame = frame_in(model, x)
    frame = raw_rows.answerable(reading, raw_rows.made_up_frame(reading, ROWS, generator) if frame is None else frame)
    return Table(reading, frame) if len(frame) else None


def _first_layer(model: Model) -> str | None:
    return next((layer.name for layer in model.layers if layer.trainable_weights), None)


def _with_own_steps(model: Model, x: Any, y: Any) -> Case:
    if x is None:
        raise ArgumentError("diagnose: only a model's own steps know what data they take. Give it `x`, and any `y`.")
    data = examples.gather(model, Given(x, y))
    set_preprocessor(model, None)
    batch = tree.transform(lambda slot: _raw(data.arrays[slot.number])[_some(len(data))], data.nesting)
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
    model, generator = copy.deepcopy(original).to("cpu"), np.random.default_rng(0)
    # Rounded inputs would fail the comparisons that hold for float32. The quantize step covers them.
    model.dequantize()
    restart_states(model)
    table = _table_of(model, x, generator)
    if table and x is None:
        x = table.reading.encode(table.frame)
        set_preprocessor(model, None)
    case = _with_own_steps(model, x, y) if has_own_steps(model) else _with_usual_steps(model, x, y, generator)
    return case._replace(table=table and table._replace(frame=table.frame.iloc[_some(len(table.frame), BATCH_SIZE)]))


def _with_usual_steps(model: Model, x: Any, y: Any, generator: np.random.Generator) -> Case:
    is_hosted = isinstance(preprocessor_for(model, x), HostSteps)
    if (
        x is not None
        and preprocessor_of(model)
        and not is_hosted
        and isinstance(runtime_of(model).objective, Objective)
    ):
        x, *rest = examples.gather(model, Given(x, y)).arrays
        y = rest[0] if rest else None
    # The steps work on arrays. Layers that run on the host get their preprocessor again.
    set_preprocessor(model, None)
    if x is None:
        inputs = made_up_inputs(model, generator)
    else:
        arrays = prediction.input_arrays(model, complete_inputs(model, x) if is_hosted else x)
        inputs = list(map(_raw, arrays.values()))[: len(signature_of(model).input_names)]
    if not isinstance(runtime_of(model).objective, Objective):
        model.compile("adam", "mse")
    heads = objective_of(model).heads(model)
    rows = _some(len(inputs[0]))
    chosen = {name: array[rows] for name, array in zip(signature_of(model).input_names, inputs, strict=True)}
    if y is None:
        shapes = [(len(rows), *out.shape[1:]) for out in tree.leaves(model.predict(chosen, BATCH_SIZE, verbose=0))]
        targets = [
            _made_up_targets(head.loss, shape, generator)
            for head, shape in zip(heads, shapes, strict=True)
            if head.needs_targets
        ]
    else:
        data = examples.gather(model, Given(x, y))
        labels = (examples.label_of("y", head, heads) for head in heads if head.needs_targets)
        targets = [data.arrays[data.names.index(label)][rows] for label in labels]
    names = [head.name for head in heads if head.needs_targets]
    return Case(model, chosen, dict(zip(names, targets, strict=True)) or None, _first_layer(model))
