"""A layer that runs on arrays: on a device, in batches, and behind a preprocessor."""

import copy
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self

from ggnet.backend.memory import place
from ggnet.base import checks, seeds
from ggnet.base.watching import Edits, is_built_in
from ggnet.errors import ArgumentError
from ggnet.graph import trace
from ggnet.layers import settings
from ggnet.layers.layer import Layer
from ggnet.layers.symbolic import symbols_in
from ggnet.networks import packing, parts, prediction, selection
from ggnet.networks.runtime import Runtime
from ggnet.networks.topology import Signature
from ggnet.optimizers import Optimizer

#: The parts of a `Runtime` that pickles and copies hold, by their names there.
_KEPT = {"_random": "random", "_objective": "objective", "_encoding": "preprocessor", "_was_loaded": "was_loaded"}
#: What ggnet keeps among a model's attributes.
_OURS = (
    "_runtime", "_signature", "_symbols", "_topology", "_chain", "_layer_names", "_is_inferred", "optimizer", "history",
    "stop_training", "stop_evaluating", "stop_predicting", "input_shape",
)  # fmt: skip


class Network(Layer):
    """The base of `Model`. It is built once it has a `_io_signature`, and need not be a graph of layers."""

    _takes_list: ClassVar[bool | None] = None
    _is_drawn: ClassVar[bool] = False

    _runtime: Runtime
    #: A callback sets one of these to end `evaluate` or a validation, or `predict`, after the batch.
    stop_evaluating: bool = False
    stop_predicting: bool = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that a subclass that forgets `super().__init__` gets as far as the message that says so.
        vars(self := super().__new__(cls, *args, **kwargs))["_runtime"] = Runtime()
        return self

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._runtime.random.seed = seeds.draw()
        #: The optimizer that `compile` set.
        self.optimizer: Any = None
        #: The `History` of the latest `fit`, even an interrupted one.
        self.history: Any = None
        #: A callback sets this to end `fit`.
        self.stop_training = False

    @property
    def _io_signature(self) -> Signature | None:
        return None

    def _build_for(self, shapes: Any) -> None:
        """Give it a signature, for inputs of these nested shapes."""
        self.build(shapes)

    @property
    def layers(self) -> list[Layer]:
        """The layers, in Keras's order. A functional model's include its inputs."""
        return self._sublayers()

    def get_layer(self, name: str | None = None, index: int | None = None) -> Layer:
        """A layer by its `index` in `layers`, or by its `name`, which may be a path such as "blk1/attention"."""
        if (name is None) == (index is None):
            raise ArgumentError("get_layer takes either `name` or `index`.")
        if name is not None:
            return selection.by_name(self, checks.checked("get_layer", "name", name, checks.text))
        return selection.by_position(self, checks.checked("get_layer", "index", index, checks.integer()))[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if trace.is_active() or symbols_in((args, kwargs)) or not (args or "inputs" in kwargs):
            return super().__call__(*args, **kwargs)
        x, *rest = args or [kwargs.pop("inputs")]
        return prediction.call(self, x, lambda encoded: Layer.__call__(self, encoded, *rest, **kwargs))

    def freeze(self, *layers: Any, prefix: str | None = None) -> Self:
        """Stops training some layers, or all if none is given, and returns the model.

        It holds from the next step, with no new `compile`, and is saved. Frozen weights keep their optimizer state. A
        frozen `BatchNormalization` uses its stored statistics.

        Args:
            *layers: Names, paths such as "blk1/attention", or indices or slices of `model.layers`.
            prefix: The start of the names of their weights.

        Example:
            >>> model = gg.Sequential([gg.Input((4,)), L.Dense(8, name="hidden"), L.Dense(1)])
            >>> len(model.freeze("hidden").trainable_weights)
            2
        """
        for layer in selection.select(self, layers, prefix):
            layer.trainable = False
        return self

    def unfreeze(self, *layers: Any, prefix: str | None = None) -> Self:
        """Lets layers train again, and returns the model. `layers` and `prefix` choose them as in `freeze`."""
        for layer in selection.select(self, layers, prefix):
            layer.trainable = True
        return self

    @property
    def backend(self) -> str:
        """Where the model runs: "cpu" or "vulkan:N"."""
        return self._runtime.device(self).name

    def to(self, backend: str) -> Self:
        """Moves the weights and the optimizer's state to a device, and returns the model.

        Args:
            backend: "cpu"; "vulkan" for the best Vulkan device; "vulkan:N" for one of `gg.devices()`; or "auto", which
                takes a real GPU if the model is large and the GPU was quicker, and otherwise the CPU. Only "auto" falls
                back to the CPU, with a warning, where the GPU cannot run the model.
        """
        runtime = Runtime()
        runtime.select(backend)
        vars(runtime).update({name: getattr(self._runtime, name) for name in _KEPT.values()})
        runtime.unclaimed = self._runtime.unclaimed
        slots = [x for part in parts.parts_of(self).values() if isinstance(part, Optimizer) for x in part.variables]
        runtime.on_device(self, lambda device: place([*self.weights, *slots], device))
        self._runtime = runtime
        Edits.total += 1
        return self

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
        **unknown: Any,
    ) -> Any:
        """The model's outputs for `x`, computed in batches and without training.

        Args:
            x: An array with a row for each example, a list or dict of those for several inputs, a data frame, or a
                source of batches.
            batch_size: The rows computed at once. None is 32.
            verbose: 0 for silence, 1 for a bar, 2 for one line. With "auto", a bar appears only if it takes over a
                second.
            steps: Use only so many batches, the first ones.
            callbacks: A list of objects from `gg.callbacks`.

        Returns:
            NumPy arrays, nested as the outputs are. A model that was fitted on a DataFrame returns one for one, on the
            same index, with a column per class or response.
        """
        if unknown:
            checks.reject_unknown(self.predict, unknown)
        if callbacks is None:
            return prediction.predict(self, x, batch_size, verbose, steps)
        with self._watching(callbacks) as watch:
            return prediction.predict(self, x, batch_size, verbose, steps, watch)

    def _watching(self, callbacks: Any) -> AbstractContextManager[prediction.Watch]:
        raise NotImplementedError

    def predict_classes(self, x: Any, batch_size: int | None = None, verbose: int | str = "auto") -> Any:
        """The index of each row's highest output; for a single unit, 1 where its probability exceeds 0.5.

        A model that was fitted on a DataFrame returns a Series of the original labels.

        `x`, `batch_size` and `verbose` are as in `predict`.
        """
        return prediction.predict_classes(self, x, batch_size, verbose)

    def dequantize(self) -> Self:
        """Hold the quantized weights as float32 again, and unfreeze their layers."""
        packing.replace(self, ((weight, weight.numpy()) for weight in self.weights if weight.packed))
        return self

    def _attributes(self) -> dict[str, Any]:
        if is_built_in(self._saved_class()):
            return {"activity_regularizer": self.activity_regularizer}
        return {name: value for name, value in super()._attributes().items() if name not in _OURS}

    def _assigned(self, name: str, value: Any) -> None:
        settings.check_attribute(self, name, value)
        Edits.total += name == "optimizer"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {key: getattr(self._runtime, name) for key, name in _KEPT.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _runtime=copy.copy(state["_runtime"]))
        vars(self._runtime).update({name: vars(self).pop(key) for key, name in _KEPT.items()})


#: The check for an argument that is a model.
a_model = checks.instance_of(Network, "a model")
