"""What `parity` compares: a model's graph for one batch, with the CPU's values wherever a layer hands one on."""

from collections.abc import Sequence
from typing import Any

from ggnet.backend.devices import CPU
from ggnet.base import tree
from ggnet.base.configurable import overridden
from ggnet.data.dataset import Dataset
from ggnet.diagnostics import sections
from ggnet.errors import GgnetError, StateError
from ggnet.graph import autodiff, trace
from ggnet.graph import functions as f
from ggnet.graph.noise import Position
from ggnet.graph.primitives import as_float
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.layers.layer import Layer
from ggnet.layers.structure import title_of
from ggnet.models import Model
from ggnet.networks import prediction
from ggnet.networks.objective import objective_of
from ggnet.networks.preprocessor import complete_inputs
from ggnet.networks.runtime import has_own_steps, is_drawn, runtime_of
from ggnet.tabular.routing import Given
from ggnet.tracing.function import Function
from ggnet.training import examples, own_step

LOSS = "(loss)"


def _loss(model: Model, data: Dataset, inputs: Sequence[Tensor]) -> Tensor:
    outputs = prediction.forward(model, inputs)
    feeds, heads = dict(zip(data.names, inputs, strict=True)), objective_of(model).heads(model)
    with trace.scoped(LOSS):
        terms = list(model.losses)
        for head, y_pred in zip(heads, outputs, strict=True):
            if head.loss is not None:
                y_true, weight = (feeds.get(examples.label_of(kind, head, heads)) for kind in ("y", "sample_weight"))
                terms.append(head.loss(y_true, as_float(y_pred), weight) * head.weight)
        if not terms:
            raise StateError(f"{title_of(model)} was compiled without a loss. Give `compile` one, or leave out `y`.")
        return f.sum(f.stack(terms))


class Recording:
    """It changes no weight or state, but tracing may build the model."""

    def __init__(self, model: Model, data: Dataset, batch_size: int, training: bool) -> None:
        self.model, self._data, self._training = model, data, training
        self.position = Position(runtime_of(model).random.seed, runtime_of(model).random.steps)
        rows, count = next(data.batches(batch_size))
        is_own = training and has_own_steps(model)
        specs = own_step.specs_for(data, count) if is_own else prediction.batch_specs(model, data, count)
        function = Function(CPU, specs, self._trace, training and not is_own)
        data.check(function)
        data.filler(function.inputs)(rows)
        function.draw(self.position)
        function.run(rows)
        self.values = dict(zip(self._tensors, function.results(), strict=True))

    @classmethod
    def of(cls, model: Model, given: Given, batch_size: int) -> "Recording":
        """A training step if `fit` could take the data, and otherwise a prediction."""
        predicts = is_drawn(model) or overridden(type(model), "call")
        # A step of the user's own fails in its own way when it lacks `y`.
        refusal = Exception if has_own_steps(model) else GgnetError
        try:
            with prediction.undoing_build(model):
                return cls(model, examples.gather(model, given, may_learn=True), batch_size, True)
        except refusal:
            if given.y is not None or given.data is not None or isinstance(given.x, str) or not predicts:
                raise
        return cls(model, Dataset(prediction.input_arrays(model, complete_inputs(model, given.x))), batch_size, False)

    def _call(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outputs, current = layer.call(*args, **kwargs), trace.current()
        # Inside a loop or a branch, a layer is part of the one around it.
        if not (current.is_nested or current.is_dry):
            self.calls.setdefault(trace.scope(), layer)
            self._outputs += [y for y in tree.leaves(outputs) if isinstance(y, Tensor)]
        return outputs

    def _trace(self, *inputs: Tensor) -> list[Tensor]:
        #: By scope, in the order in which they end.
        self.calls: dict[str, Layer] = {}
        self._outputs: list[Tensor] = []
        model, current = self.model, trace.current()
        current.call_layer = self._call
        if not self._training:
            prediction.forward(model, inputs)
        elif has_own_steps(model):
            own_step.logs_of(model, self._data, inputs, True)
        else:
            loss, weights = _loss(model, self._data, inputs), model.trainable_weights
            pairs = zip(weights, autodiff.gradients(loss, weights), strict=True)
            current.objectives.append((loss, {weight: g for weight, g in pairs if g is not None}))
        #: Each weight with a gradient of it, or with its new value if it is a running statistic.
        self.by_weight: list[tuple[Variable, Tensor]] = [
            *(pair for _, gradients in current.objectives for pair in gradients.items()),
            *((x, current.updates[x]) for x in model.weights if not x.learned and x in current.updates),
        ]
        ends = [*self._outputs, *(loss for loss, _ in current.objectives), *(y for _, y in self.by_weight)]
        self.sections = sections.cut(ends, inputs)
        self._tensors = list(dict.fromkeys(x for one in self.sections.values() for x in one.given))
        current.updates, current.ledgers = {}, {}
        return self._tensors
