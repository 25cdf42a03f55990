"""The functional model. Training and saving are thin doors onto `training` and `formats`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ggnet.backend.memory import place
from ggnet.base import checks, seeds, tree
from ggnet.base.codec import Decoder, Encoder
from ggnet.base.configurable import Configurable
from ggnet.base.watching import Edits
from ggnet.data.arrays import match
from ggnet.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from ggnet.graph import trace
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import as_tensor
from ggnet.layers import settings
from ggnet.layers.input import InputLayer
from ggnet.layers.layer import Layer
from ggnet.layers.symbolic import OpenShape, Symbol, symbols_in
from ggnet.models import summary
from ggnet.networks import prediction, preprocessor, selection
from ggnet.networks.runtime import RandomState, Runtime
from ggnet.networks.topology import Step, Topology, normal_form, run_steps

if TYPE_CHECKING:
    import pandas as pd

    from ggnet.streaming.stream import Stream
    from ggnet.training.history import History

PathLike = str | os.PathLike[str]


class Model(Layer):
    """The layers between `inputs` and `outputs`: symbolic tensors, alone or in a list or dict."""

    _takes_list: ClassVar[bool | None] = None
    _lists_inputs: ClassVar[bool] = True
    #: How data frames become inputs, once the model has been fitted on one.
    _encoding: Any

    def __init__(self, inputs: Any = None, outputs: Any = None, **kwargs: Any) -> None:
        self._start(kwargs)
        inputs, outputs = normal_form(inputs, "inputs"), normal_form(outputs, "outputs")
        self._connect(inputs, outputs)
        self._encoding = preprocessor.inherited_by(self)
        if not self.trainable:
            self.trainable = False

    def _start(self, kwargs: Mapping[str, Any]) -> None:
        for method in self._overridden(
            "call", "train_step", "test_step", "predict_step", "compute_loss", "compute_metrics"
        ):
            raise ArgumentTypeError(
                f"A model subclass with its own `{method}` is not supported. Put the computation and any "
                "`add_loss` in a subclass of gg.layers.Layer, and write your own loop with gg.Trainer."
            )
        Configurable.__init__(self, **kwargs)
        self._topology: Topology | None = None
        self._runtime = Runtime()
        self._random = RandomState(seeds.draw())
        self._objective: Any = None
        self._was_loaded = False
        self._encoding = None
        #: The optimizer that `compile` set.
        self.optimizer: Any = None
        #: The `History` of the latest `fit`, even an interrupted one.
        self.history: History | None = None
        #: A callback sets this to end `fit`.
        self.stop_training = False

    def _connect(self, inputs: Any, outputs: Any) -> None:
        self._topology = Topology(inputs, outputs)
        self._set_ends(inputs, outputs)
        self._accepted_shapes: list[OpenShape] = [(None, *symbol.shape[1:]) for symbol in tree.leaves(inputs)]
        self.__dict__["input_shape"] = tree.transform(lambda symbol: symbol.shape, inputs)
        self.built = True
        self._count_edit()

    def _set_ends(self, inputs: Any, outputs: Any) -> None:
        self._symbols = inputs, outputs
        if isinstance(inputs, Symbol) and isinstance(inputs.call.layer, InputLayer):
            inputs.call.models[id(self)] = self

    def _require_built(self) -> Topology:
        if self._topology is None:
            raise StateError(f"{self._title} is not built yet. Start it with gg.Input(shape), or give it data.")
        return self._topology

    @property
    def _wiring(self) -> Topology:
        return self._require_built()

    # Structure

    @property
    def layers(self) -> list[Layer]:
        """The layers, in Keras's order. A functional model's include its inputs."""
        return list(self._wiring.layers)

    def _sublayers(self) -> list[Layer]:
        return list(dict.fromkeys(self.layers))

    def _attributes(self) -> dict[str, Any]:
        return {"activity_regularizer": self.activity_regularizer}

    def _assigned(self, name: str, value: Any) -> None:
        settings.check_attribute(self, name, value)
        Edits.total += name == "optimizer"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_encoding":
            preprocessor.mark_layers(self)

    def _symbolic_ends(self) -> tuple[Any, Any]:
        self._require_built()
        return self._symbols

    @property
    def input(self) -> Any:
        """The symbolic input, or the list or dict of them."""
        return self._symbolic_ends()[0]

    @property
    def output(self) -> Any:
        """The symbolic output, or the list or dict of them."""
        return self._symbolic_ends()[1]

    @property
    def inputs(self) -> list[Any]:
        """The symbolic inputs, as a list."""
        return tree.leaves(self.input)

    @property
    def outputs(self) -> list[Any]:
        """The symbolic outputs, as a list."""
        return tree.leaves(self.output)

    @property
    def output_shape(self) -> Any:
        """The shape of `output`."""
        return tree.transform(lambda symbol: symbol.shape, self.output)

    def get_layer(self, name: str | None = None, index: int | None = None) -> Layer:
        """A layer by its index in `layers`, its name, or a path such as "blk1/attention"."""
        if (name is None) == (index is None):
            raise ArgumentError("get_layer takes either `name` or `index`.")
        if name is not None:
            return selection.by_name(self, checks.checked("get_layer", "name", name, checks.text))
        return selection.by_position(self, checks.checked("get_layer", "index", index, checks.integer()))[0]

    def call(self, inputs: Any, mask: Any = None) -> Any:
        wiring = self._wiring
        values = tree.leaves(match(inputs, wiring.input_names, "inputs", "input"))
        if [x.ndim for x in values] != [len(shape) for shape in self._accepted_shapes]:
            raise ShapeError(f"Its inputs have the shapes {', '.join(map(str, self._accepted_shapes))}.")
        if mask is not None:
            masks = tree.leaves(match(mask, wiring.input_names, "mask", "input"))
            values = [
                with_mask(x, None if one is None else as_tensor(one)) for x, one in zip(values, masks, strict=True)
            ]
        return wiring.run(values)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if trace.is_active() or symbols_in((args, kwargs)) or not (args or "inputs" in kwargs):
            return super().__call__(*args, **kwargs)
        x, *rest = args or [kwargs.pop("inputs")]
        return prediction.call(self, x, lambda encoded: Layer.__call__(self, encoded, *rest, **kwargs))

    def __rshift__(self, layer: Any) -> Any:
        """A new Sequential of this model and then `layer`."""
        from ggnet.models.sequential import Sequential

        return Sequential([self, layer])

    def freeze(self, *layers: Any, prefix: str | None = None) -> Self:
        """Stop training some layers, from the next step on; all of them if none is given.

        Choose them by name, by index or slice of `layers`, or by the `prefix` of their weights' names.
        """
        for layer in selection.select(self, layers, prefix):
            layer.trainable = False
        return self

    def unfreeze(self, *layers: Any, prefix: str | None = None) -> Self:
        """The reverse of `freeze`."""
        for layer in selection.select(self, layers, prefix):
            layer.trainable = True
        return self

    def summary(
        self,
        *,
        print_fn: Callable[[str], Any] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = True,
        **unknown: Any,
    ) -> None:
        """Print each layer's output shape, parameter count and frozen mark, and the backend."""
        checks.reject_unknown(self.summary, unknown)
        summary.Summary(self, expand_nested, show_trainable).show(print_fn)

    def plot(self) -> Any:
        """A matplotlib figure of the layer graph, with output shapes. Frozen layers are grey."""
        from ggnet import plots

        return plots.graph(summary.boxes(self))

    def _repr_html_(self) -> str:
        return summary.Summary(self, False, True).html()

    def __repr__(self) -> str:
        size = f"{self.count_params():,} parameters, on {self.backend}" if self.built else "not built"
        return f"<{type(self).__name__} {self.name!r}: {len(self.layers)} layers, {size}>"

    # Devices

    @property
    def backend(self) -> str:
        """Where the model runs: "cpu" or "vulkan:N"."""
        return self._runtime.device(self).name

    def to(self, backend: str) -> Self:
        """Move the weights and the optimizer's state to "cpu", "vulkan", "vulkan:N" or "auto"."""
        runtime = Runtime()
        runtime.select(backend)
        slots = self.optimizer.variables if self.optimizer else []
        place([*self.weights, *slots], runtime.device(self))
        self._runtime = runtime
        Edits.total += 1
        return self

    # Training and prediction

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        *,
        backend: str | None = None,
        **unknown: Any,
    ) -> None:
        """Choose the optimizer, the loss and the metrics; each of the last two may be a list or dict by output.

        `backend` is as in `to`. By default the model stays where it was put, and otherwise "auto" decides.
        """
        from ggnet.networks.objective import compile_model

        checks.reject_unknown(self.compile, unknown)
        compile_model(self, optimizer, loss, loss_weights, metrics, weighted_metrics, backend)

    @property
    def metrics_names(self) -> list[str]:
        """The names of what `evaluate` returns, in its order. There are none until the model is built and compiled."""
        names: list[str] = self._objective.log_names(self) if self._has_heads else []
        return names

    @property
    def _has_heads(self) -> bool:
        return self.built and hasattr(self._objective, "heads")

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Sequence[Any] | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        *,
        data: Any = None,
        na_action: str = "drop",
        validation_batch_size: int | None = None,
        validation_freq: int | Sequence[int] = 1,
        distribute: str | None = None,
        **unknown: Any,
    ) -> "History":
        """Train from epoch `initial_epoch` up to `epochs`. The arguments are Keras's.

        `x` may also be a formula such as "species ~ . - year", with a DataFrame as `data`. Rows with
        missing values are then dropped, or refused with `na_action="raise"`.
        Or it is a source of (x, y) batches: a generator function, an iterable, or an object with a length and items.

        `distribute="mpi"` shares each batch among the ranks of an MPI job.
        """
        from ggnet.training import examples, fitting

        checks.reject_unknown(self.fit, unknown)
        plan = fitting.Schedule(
            batch_size,
            epochs,
            initial_epoch,
            verbose,
            shuffle,
            validation_split,
            validation_batch_size,
            validation_freq,
            steps_per_epoch,
            validation_steps,
        )
        given = examples.Given(x, y, sample_weight, data, na_action)
        return fitting.fit(self, plan, given, class_weight, validation_data, callbacks, distribute)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        *,
        return_dict: bool = False,
        data: Any = None,
        **unknown: Any,
    ) -> Any:
        """The loss; with metrics or several outputs, a list that starts with it, or a dict by name."""
        from ggnet.training import examples, trainer

        checks.reject_unknown(self.evaluate, unknown)
        given = examples.Given(x, y, sample_weight, data)
        return trainer.evaluate(self, given, batch_size, steps, verbose, return_dict)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        **unknown: Any,
    ) -> Any:
        """The outputs for `x`, as float32 arrays. By default a bar appears only if it takes over a second.

        A model that was fitted on a DataFrame returns one for one, with a column per class or response.
        """
        if unknown:
            checks.reject_unknown(self.predict, unknown)
        return prediction.predict(self, x, batch_size, verbose, steps)

    def predict_classes(self, x: Any, batch_size: int | None = None, verbose: int | str = "auto") -> Any:
        """The index of each row's highest output; for a single unit, 1 where its probability exceeds 0.5.

        A model that was fitted on a DataFrame returns a Series of the original labels.
        """
        return prediction.predict_classes(self, x, batch_size, verbose)

    def stream(self, batch_size: int = 1) -> "Stream":
        """Run a sequence model chunk by chunk, carrying its state from one chunk to the next."""
        from ggnet.streaming.stream import Stream

        return Stream(self, batch_size)

    def dequantize(self) -> Self:
        """Hold the quantized weights as float32 again, and unfreeze their layers."""
        from ggnet.networks.packing import dequantize

        dequantize(self)
        return self

    def profile(self, x: Any, y: Any = None, batch_size: int | None = None, repeats: int = 20) -> "pd.DataFrame":
        """Where one training step's time goes, per layer and op. Without `y`, one prediction's. Changes nothing."""
        from ggnet.training.profiling import profile

        return profile(self, x, y, batch_size, repeats)

    # Saving

    def save(self, filepath: PathLike, overwrite: bool = True, *, include_optimizer: bool = True) -> None:
        """Write one GGUF file that resumes training exactly. A failed save leaves an earlier file whole."""
        from ggnet.formats.gguf.model_file import save_model

        save_model(self, filepath, overwrite, include_optimizer)

    def save_weights(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Write the weights, the running statistics and any data frame's encoding."""
        from ggnet.formats.gguf.model_file import save_weights

        save_weights(self, filepath, overwrite)

    def load_weights(self, filepath: PathLike, **unknown: Any) -> None:
        """Take the weights from a file of a model with the same structure, whatever its layers' names."""
        from ggnet.formats.loading import load_weights

        checks.reject_unknown(self.load_weights, unknown)
        load_weights(self, filepath)

    def get_config(self) -> dict[str, Any]:
        """The architecture, as JSON can hold it."""
        config: dict[str, Any] = Encoder()(self)
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        """A model with this architecture and new weights."""
        model: Self = Decoder(custom_objects)(dict(config))
        return model

    def _saved_class(self) -> type[Configurable]:
        """A subclass can only be a way of drawing the layers, so a file needs nothing of it."""
        return next(cls for cls in type(self).__mro__ if cls.__module__.startswith("ggnet."))

    def _describe(self) -> dict[str, Any]:
        wiring = self._wiring
        inputs, steps = tree.refill(wiring.inputs, wiring.input_layers), [list(step[:3]) for step in wiring.steps]
        return {
            "name": self.name,
            "trainable": self.trainable,
            "inputs": inputs,
            "steps": steps,
            "outputs": wiring.outputs,
        }

    @classmethod
    def _rebuild(cls, description: dict[str, Any]) -> Self:
        inputs = tree.transform(InputLayer._symbol, description["inputs"])
        outputs = run_steps([Step(*step) for step in description["steps"]], tree.leaves(inputs), description["outputs"])
        model = cls(inputs, outputs, name=description["name"])
        # Not through the setter, which would reach the layers: each has its own mark.
        model.__dict__["trainable"] = bool(description["trainable"])
        return model

    def __getstate__(self) -> dict[str, Any]:
        # The symbols form a chain too deep to pickle; running the steps makes them again.
        return super().__getstate__() | {"_symbols": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if wiring := self._topology:
            inputs = [layer.output for layer in wiring.input_layers]
            with seeds.restoring():
                self._set_ends(tree.refill(wiring.inputs, inputs), wiring.run(inputs))


#: The check for an argument that is a model.
a_model = checks.instance_of(Model, "a model")


def load_model(
    filepath: PathLike,
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
    *,
    backend: str = "auto",
    **unknown: Any,
) -> Model:
    """Open a file that `Model.save` or Keras 3 wrote. No code from the file runs.

    `custom_objects` supplies your own layers, losses and other classes or functions, by name.
    """
    from ggnet.formats import loading

    checks.reject_unknown(load_model, unknown)
    return loading.load_model(filepath, custom_objects, compile, backend)


def clone_model(model: Model) -> Model:
    """A model with the same architecture and new weights."""
    encode = Encoder()
    config = encode(checks.checked("clone_model", "model", model, a_model))
    return Model.from_config(config, encode.custom_objects)
