"""A `train_step` or `test_step` that the user wrote, as one function."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggnet.backend.devices import Device
from ggnet.base import tree
from ggnet.base.configurable import overridden
from ggnet.base.warning import once
from ggnet.data.dataset import Dataset
from ggnet.errors import ArgumentTypeError, StateError
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.dtypes import FLOAT, INT
from ggnet.graph.sharing import Sharing
from ggnet.graph.tensor import Array, Shape, Tensor, as_tensor
from ggnet.graph.variable import Variable
from ggnet.layers.structure import title_of
from ggnet.metrics.scoring import Finisher, reading_of
from ggnet.networks.network import Network
from ggnet.networks.objective import objective_of
from ggnet.networks.prediction import offered, spec_for
from ggnet.networks.runtime import is_drawn, known_signature
from ggnet.tracing.function import Function, InputSpec


def specs_for(data: Dataset, count: int) -> list[InputSpec]:
    parts = zip(data.layout[1], data.rows_of_each(count), data.arrays, strict=True)
    return [spec_for(shape, rows, INT if x.dtype == np.int32 else FLOAT) for shape, rows, x in parts]


def logs_of(model: Any, data: Dataset, inputs: Sequence[Tensor], training: bool) -> dict[str, Tensor]:
    """Traces the step."""
    name, current, objective = "train_step" if training else "test_step", trace.current(), objective_of(model)
    current.training = None
    inputs = offered(inputs)
    batch = tree.transform(lambda slot: slot and inputs[slot.number], data.nesting)
    if not (is_drawn(model) or overridden(type(model), "call")):
        if not overridden(type(model), name):
            raise StateError(f"{title_of(model)} has no `call`, so it needs a `{name}` of its own.")
        model.build(tree.transform(lambda x: x.shape, batch[0] if isinstance(batch, tuple) else batch))
    signature = known_signature(model)
    objective.trackers[1].output_names = signature.output_names if signature else ()
    current.is_sealed, current.watched[id(objective)] = True, objective
    with once(objective.warnings):
        logs = getattr(model, name)(batch)
    if not isinstance(logs, Mapping) or not all(isinstance(key, str) for key in logs):
        raise ArgumentTypeError(
            f'`{name}` of {title_of(model)} must return a dict of logs, such as {{"loss": loss}}, got {logs!r:.100}.'
        )
    model.built, logs = True, tree.flat_dict(logs)
    objective.test_logs = objective.test_logs if training else list(logs)
    return {key: as_tensor(value) for key, value in logs.items()}


def _shaped(shape: Shape, values: Array) -> Any:
    return values.reshape(shape).copy() if shape else float(values[0])


class OwnStep(Function):
    """To a `Trainer` it is a `Measurement` that commits itself.

    A log is a metric's result, which the host reads when it is wanted; or else, as in Keras, the last batch's value.
    """

    def __init__(
        self,
        device: Device,
        model: Network,
        data: Dataset,
        rows: int,
        training: bool,
        held: int = 0,
        sharing: Sharing | None = None,
    ) -> None:
        self.rows, self.keeps_metrics = rows, True
        self.entries: list[tuple[str, slice, Finisher | None]] = []

        def body(*inputs: Tensor) -> list[Tensor]:
            current, values = trace.current(), list[Tensor]()
            current.sharing, self.entries, start = sharing, [], 0
            for name, value in logs_of(model, data, inputs, training).items():
                if value in current.results:
                    self.entries.append((name, slice(0), reading_of(current.results[value])))
                else:
                    last = Finisher(functools.partial(_shaped, value.shape), lambda _, new: new)
                    self.entries.append((name, slice(start, start := start + value.size), last))
                    values.append(f.cast(value, FLOAT))
            if sharing:
                values = sharing.settle(list(current.updates), values)
            self._objectives = current.objectives
            return [f.concatenate([f.reshape(value, -1) for value in values])] if values else []

        super().__init__(device, specs_for(data, held or rows), body, guarded=True)
        self.report = self.outputs[0] if self.outputs else np.zeros(0)

    def objectives(self) -> list[tuple[float, dict[Variable, Array]]]:
        """For the batch that is filled in: each loss that the step differentiates, and its gradients."""
        tensors = [x for loss, gradients in self._objectives for x in (loss, *gradients.values())]
        values = iter(self.probe(tensors)(self) if tensors else ())
        return [(next(values).item(), {x: next(values).copy() for x in found}) for _, found in self._objectives]
