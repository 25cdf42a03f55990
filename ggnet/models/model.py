"""A layer that can train."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

from ggnet.base import checks, docstrings, tree
from ggnet.base.codec import Decoder, Encoder
from ggnet.base.configurable import BUILT_IN
from ggnet.base.custom_objects import known_objects
from ggnet.base.watching import is_built_in
from ggnet.callbacks.calling import Predicting
from ggnet.graph.dtypes import input_held_as
from ggnet.layers.shapes import open_shape
from ggnet.layers.structure import build_by, build_records, title_of
from ggnet.layers.symbolic import Spec
from ggnet.models import summary
from ggnet.models.building import SelfBuilding
from ggnet.networks.history import History
from ggnet.networks.network import a_model
from ggnet.networks.objective import compile_model, objective_of
from ggnet.networks.prediction import has_heads
from ggnet.networks.runtime import has_own_steps, is_ready, runtime_of, signature_of
from ggnet.tabular.routing import Given
from ggnet.training import fitting, trainer

if TYPE_CHECKING:
    import pandas as pd

    from ggnet.streaming.stream import Stream

PathLike = str | os.PathLike[str]


#: A class with one of these is more than a way of drawing layers.
HOOKS = "call", "train_step", "test_step", "predict_step", "compute_loss", "compute_metrics"
#: The keys of a description that are no arguments.
_BUILT, _INPUTS = "(built)", "(inputs)"
#: What a file may hold around its model, and the function that makes it from the model and its state.
AROUND_MODEL: dict[str, Callable[[Any, Any], Any]] = {}


def _make_functional(cls: Any) -> Any:
    """As in Keras, a subclass that is given inputs and outputs becomes a functional model."""
    functional = BUILT_IN["layer.Model"]
    if not issubclass(cls, functional):
        bases = [functional if base is Model else base for base in cls.__bases__]
        cls.__bases__ = tuple(dict.fromkeys([*bases, functional]))
    return cls


def _recorded(compile: Callable[..., Any]) -> Callable[..., Any]:
    """A file holds the arguments of a user's `compile`, and loading calls it again."""

    @functools.wraps(compile)
    def compile_and_record(self: "Model", *args: Any, **kwargs: Any) -> Any:
        result = compile(self, *args, **kwargs)
        if runtime_of(self).objective is None:
            Model.compile(self)
        if not is_built_in(self._saved_class()):
            objective_of(self).arguments = args, {name: x for name, x in kwargs.items() if name != "backend"}
        return result

    return compile_and_record


class Model(SelfBuilding):
    """A layer that can be compiled, fitted and saved.

    `Model(inputs, outputs)` has the layers between symbolic tensors. A subclass instead makes its layers in `__init__`
    and defines `call`, or a `train_step`, or both; the first data builds it. Those methods are traced once for each
    batch shape, so a Python side effect in them does not happen at every batch.

    Args:
        inputs: What `gg.Input` gave: one tensor, or a list or dict of them.
        outputs: The tensors that layers made of those, likewise.
        **kwargs: The arguments of any layer, such as `name` and `trainable`.

    Attributes:
        optimizer: The optimizer that `compile` set.
        history: The `History` of the latest `fit`, even an interrupted one.
        stop_training: A callback sets it to end `fit`.

    Example:
        >>> x = gg.Input((4,))
        >>> model = gg.Model(x, x >> L.Dense(8, "relu") >> L.Dense(2))
        >>> model.output_shape, model.count_params()
        ((None, 2), 58)
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        kind: Any = BUILT_IN["layer.Model"] if cls is Model else cls
        return cast(Self, super().__new__(kind, *args, **kwargs))

    def __init__(self, inputs: Any = None, outputs: Any = None, **kwargs: Any) -> None:
        if inputs is not None or outputs is not None:
            _make_functional(type(self))
        super().__init__(**kwargs)
        self._connect(inputs, outputs)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "compile" in vars(cls):
            cls.compile = _recorded(cls.compile)  # type: ignore[method-assign]

    def _connect(self, inputs: Any, outputs: Any) -> None:
        """For a kind of model that is drawn between two ends."""

    # Structure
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
        ends = signature_of(self)
        return tree.refill(ends.outputs, (spec.shape for spec in ends.output_specs))

    def __rshift__(self, layer: Any) -> Any:
        """A new Sequential of this model and then `layer`."""
        return BUILT_IN["layer.Sequential"]([self, layer])

    def summary(
        self,
        line_length: int | None = None,
        positions: Sequence[float] | None = None,
        print_fn: Callable[[str], Any] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = True,
        layer_range: Sequence[str] | None = None,
        **unknown: Any,
    ) -> None:
        """Prints each layer's output shape, parameter count and frozen mark, and the backend. A notebook gets a table.

        Args:
            line_length: Ignored: columns are as wide as their text.
            positions: Ignored likewise.
            print_fn: A function that takes the text in place of `print`.
            expand_nested: Whether to list the layers inside nested models too.
            show_trainable: Whether to show the column of frozen marks.
            layer_range: Two regular expressions for the starts of the names of the first and the last layer to list.
        """
        checks.reject_unknown(self.summary, unknown)
        checks.checked("summary", "line_length", line_length, checks.optional(checks.count))
        summary.Summary(self, expand_nested, show_trainable, layer_range).show(print_fn)

    def plot(self) -> Any:
        """A matplotlib figure of the layer graph, with output shapes. Frozen layers are grey."""
        from ggnet import plots
        from ggnet.models.diagrams import boxes

        return plots.graph(boxes(self))

    def _repr_html_(self) -> str:
        return summary.Summary(self, False, True).html()

    def __repr__(self) -> str:
        size = f"{self.count_params():,} parameters, on {self.backend}" if is_ready(self) else "not built"
        return f"<{title_of(self)}: {len(self.layers)} layers, {size}>"

    # Training

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
        *,
        backend: str | None = None,
        **unknown: Any,
    ) -> None:
        """Chooses the optimizer, the loss and the metrics for `fit` and `evaluate`.

        A combination that is almost surely a mistake, such as a cross-entropy of probabilities on a last layer with no
        activation, warns and names the mend.

        Args:
            optimizer: One from `gg.optimizers`, or its name, such as "adam".
            loss: A name such as "mse", one from `gg.losses`, or a function `(y_true, y_pred)`. With several outputs, it
                may be a list of them, or a dict by the outputs' names.
            loss_weights: Each output's factor in the total loss, as a list or dict.
            metrics: A list of names, objects from `gg.metrics` or functions; with several outputs, a list or dict by
                output. They ignore sample weights. One that is named by a string follows the loss: under
                `from_logits=True` it gets probabilities.
            weighted_metrics: As `metrics`, but these use the sample weights.
            run_eagerly: Ignored: every step is compiled.
            steps_per_execution: Ignored.
            jit_compile: Ignored.
            auto_scale_loss: Ignored.
            backend: The device, as in `to`. With None the model stays where it was put, and otherwise "auto" decides.

        Example:
            >>> model = gg.Sequential([gg.Input((4,)), L.Dense(3, "softmax")])
            >>> model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
            >>> model.metrics_names
            ['loss', 'accuracy']
        """
        checks.reject_unknown(self.compile, unknown)
        compile_model(self, optimizer, loss, loss_weights, metrics, weighted_metrics, backend)

    @property
    def metrics_names(self) -> list[str]:
        """The names of what `evaluate` returns, in its order. There are none until the model is built and compiled."""
        if has_own_steps(self):
            return list(getattr(runtime_of(self).objective, "test_logs", ()) or self.get_metrics_result())
        return objective_of(self).log_names(self) if has_heads(self) else []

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
    ) -> History:
        """Trains the model, which must be compiled. Another call goes on from the weights that it has.

        After Ctrl-C or an error, the weights stand at the end of a step. With `initial_epoch=model.history.next_epoch`,
        the run then ends as an undisturbed one would, also after `save` and `load_model`.

        Args:
            x: The inputs: an array with a row for each example, which may be memory-mapped; a list or dict of those for
                several inputs; or a data frame. Or a formula such as "species ~ . - year", with the frame as `data`. Or
                a source of `(x, y)` or `(x, y, sample_weight)` batches: a generator function, an iterable such as a
                `gg.utils.Dataset`, or an object with a length and items.
            y: The targets, nested as the outputs are. None with a formula or a source.
            batch_size: The rows in each step. None is 32. A source has its own.
            epochs: The epoch to stop at, so `epochs - initial_epoch` of them run.
            verbose: 0 for silence, 1 for a bar, 2 for a line per epoch. "auto" gives the bar in a terminal or notebook,
                and prints only about ten of the lines of a run past 20 epochs.
            callbacks: A list of objects from `gg.callbacks`.
            validation_split: The share of the rows to validate on, and not train on: the last ones, or with a formula a
                seeded, stratified sample. Not for a source.
            validation_data: `(x, y)`, `(x, y, sample_weight)`, a source of batches, or a frame that holds the response.
                Its logs start with `val_`.
            shuffle: Whether each epoch takes the rows in a new order. Of sources, it affects only the batches of one
                that is read by index.
            class_weight: A dict from classes to their weights in the training loss. With a formula, the keys are the
                original labels. It cannot go with `sample_weight` or several outputs.
            sample_weight: A weight for each row, each step of a sequence, or each output element. With a formula, it
                may name a column.
            initial_epoch: The first epoch, counting from 0.
            steps_per_epoch: The batches in an epoch; the next epoch goes on where the last ended. None is one pass over
                the data. An endless source needs it.
            validation_steps: Validate on only so many batches, the first ones.
            data: The frame for a formula, from pandas, polars, pyarrow or the like. The first `fit` learns how to
                encode its columns, and the model keeps that.
            na_action: For a frame's rows with missing values: "drop", which warns, or "raise".
            validation_batch_size: None is `batch_size`.
            validation_freq: Validate after every so many epochs, or after those in a list, counting from 1.
            distribute: "mpi" shares each batch among the ranks of an MPI job, which all make this call with all the
                data.

        Returns:
            A `History` with each epoch's logs. It is also `model.history`.

        Raises:
            DataError: The data has NaN, infinity, or a label or token id out of range. The message names the row.
            NonFiniteError: A loss or gradient is not finite. That step was not applied.

        Example:
            >>> x = np.linspace(0, 1, 40).reshape(20, 2)
            >>> model = gg.Sequential([gg.Input((2,)), L.Dense(1)])
            >>> model.compile("adam", "mse")
            >>> history = model.fit(x, x.sum(1), epochs=3, validation_split=0.2, verbose=0)
            >>> history.epoch, list(history.history)
            ([0, 1, 2], ['loss', 'val_loss'])
        """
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
        given = Given(x, y, sample_weight, data, na_action)
        return fitting.fit(self, plan, given, class_weight, validation_data, callbacks, distribute)

    @docstrings.borrowing(fit)
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Sequence[Any] | None = None,
        return_dict: bool = False,
        *,
        data: Any = None,
        **unknown: Any,
    ) -> Any:
        """The loss and the metrics on some data, without training.

        They are what one batch of all the rows would give, unless one is no mean or sum over rows.

        Args:
            x: Inputs or a source of batches, as in `fit`, or a frame that also holds the response.
            verbose: 0 for silence, 1 for a bar, 2 for one line, or "auto".
            steps: Use only so many batches, the first ones.
            return_dict: Whether to give the results as a dict by name.
            data: The frame, if `x` is a formula.

        Returns:
            The loss. With metrics or several outputs, a list in the order of `metrics_names`.
        """
        checks.reject_unknown(self.evaluate, unknown)
        given = Given(x, y, sample_weight, data)
        return trainer.evaluate(self, given, batch_size, steps, verbose, return_dict, callbacks)

    def _watching(self, callbacks: Any) -> Predicting:
        return Predicting(self, callbacks)

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, class_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """Takes one step on all the rows of `x` and `y`, and returns that batch's loss and metrics.

        `sample_weight` and `class_weight` are as in `fit`. The result and `return_dict` are as in `evaluate`.
        """
        return trainer.train_on_batch(self, Given(x, y, sample_weight), class_weight, return_dict)

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False) -> Any:
        """`evaluate` with all the rows of `x`, `y` and `sample_weight` in one batch. `return_dict` is as there."""
        return trainer.evaluate(self, Given(x, y, sample_weight), sys.maxsize, None, 0, return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        """`predict` with all the rows of `x` in one batch."""
        return self.predict(x, sys.maxsize, 0)

    def stream(self, batch_size: int = 1, window: int | None = None) -> "Stream":
        """Runs a sequence model chunk by chunk, carrying its state from one chunk to the next.

        A layer that needs the whole sequence, such as `Bidirectional` or attention that is not causal, is refused.

        Args:
            batch_size: The number of sequences that run side by side.
            window: Causal attention sees only so many of the latest steps, so its memory does not grow. With None it
                forgets nothing.

        Returns:
            A `Stream`.

        Example:
            >>> model = gg.Sequential([gg.Input((None, 3)), L.Conv1D(2, 3, padding="causal")])
            >>> stream = model.stream()
            >>> stream.feed(np.ones((1, 5, 3))).shape, stream.position
            ((1, 5, 2), 5)
        """
        from ggnet.streaming.stream import Stream

        return Stream(self, batch_size, window)

    def profile(self, x: Any, y: Any = None, batch_size: int | None = None, repeats: int = 20) -> "pd.DataFrame":
        """Measures where one training step's time goes, per layer and op. The model does not change.

        Args:
            x: Inputs, of which the first batch is used.
            y: Their targets. With None, a prediction is measured, unless the model has steps of its own.
            batch_size: None is 32.
            repeats: How often each op is timed.

        Returns:
            A DataFrame of `layer`, `phase`, `op`, `calls`, `ms` and `share`, the slowest first.
        """
        from ggnet.training.profiling import profile

        return profile(self, x, y, batch_size, repeats)

    # Saving

    def save(self, filepath: PathLike, overwrite: bool = True, *, include_optimizer: bool = True) -> None:
        """Writes one GGUF file for `gg.load_model`, from which training resumes exactly.

        It holds the architecture, the weights, frozen marks, what `compile` was given, the random state, a data frame's
        encoding and the latest history. A failed save leaves an earlier file whole.

        Args:
            filepath: The file, best named ".gguf". For a file that Keras opens, use `export`.
            overwrite: With False, a file that exists raises `FileAccessError`.
            include_optimizer: False leaves out the states of optimizers, metrics and stateful layers.

        Example:
            >>> gg.Sequential([gg.Input((4,)), L.Dense(2)]).save("model.gguf")
            >>> gg.load_model("model.gguf").output_shape
            (None, 2)
        """
        from ggnet.formats.gguf.model_file import save_model

        save_model(self, filepath, overwrite, include_optimizer)

    @docstrings.borrowing(save)
    def save_weights(self, filepath: PathLike, overwrite: bool = True) -> None:
        """Writes the weights, the running statistics and any data frame's encoding, for `load_weights`.

        Unlike in Keras, the optimizer's state is left out.
        """
        from ggnet.formats.gguf.model_file import save_weights

        save_weights(self, filepath, overwrite)

    def export(self, filepath: PathLike, format: str | None = None, verbose: Any = None, **unknown: Any) -> None:
        """Writes a file for Keras 3 to open and train on, or one for ONNX's run times.

        Args:
            filepath: The file to write.
            format: "keras" or "onnx". None goes by the ending of the name. For ONNX, it also takes the
                `input_signature` and `opset_version` of `gg.export_onnx`.
            verbose: Whether to print the path afterwards.
        """
        from ggnet.formats.keras.writing import export

        path = checks.checked("export", "filepath", filepath, checks.file_path)
        is_onnx = format == "onnx" or (format is None and path.lower().endswith(".onnx"))
        options = {
            name: unknown.pop(name) for name in ("input_signature", "opset_version") if is_onnx and name in unknown
        }
        checks.reject_unknown(self.export, unknown)
        if is_onnx:
            # By its name, since that package lies above this one.
            importlib.import_module("ggnet.export").export_onnx(self, path, **options)
        else:
            export(self, path, format)
        if verbose:
            print(f"Saved {path}")

    def load_weights(
        self, filepath: PathLike, skip_mismatch: bool = False, *, by_name: bool = False, **unknown: Any
    ) -> None:
        """Takes the weights from a file of a model with the same structure, whatever its layers' names.

        On a mismatch it names the weight, and changes nothing.

        Args:
            filepath: A file from `save` or `save_weights`, ggnet's or Keras's.
            skip_mismatch: Whether to take what fits, and only warn of the rest.
            by_name: Whether only layers with the same names get weights.
        """
        from ggnet.formats.loading import load_weights

        checks.reject_unknown(self.load_weights, unknown)
        load_weights(self, filepath, skip_mismatch, by_name)

    def to_json(self, **options: Any) -> str:
        """The architecture as text, for `models.model_from_json`. `options` are those of `json.dumps`."""
        import json

        return json.dumps(Encoder()(self), **options)

    def get_config(self) -> dict[str, Any]:
        """The architecture, as JSON can hold it. For a subclass that is not drawn, the arguments that make it."""
        config: dict[str, Any] = Encoder()(self) if self._is_saved_as_graph() else super().get_config()
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        """A model with new weights, from the `config` that `get_config` gave.

        `custom_objects` has your own classes and functions by name.
        """
        if not is_built_in(cls) and not (config.keys() & {"class", "custom_class"}):
            return cls(**config)
        model: Self = Decoder({cls.__name__: cls, **(custom_objects or {})})(dict(config))
        return model

    def _is_saved_as_graph(self) -> bool:
        return False

    def _describe(self) -> dict[str, Any]:
        ends = None if self._is_drawn else self._signature
        shapes = ends and [ends.inputs, [[spec.shape, spec.dtype] for spec in ends.input_specs]]
        return {**self.get_config(), _BUILT: build_records(self), _INPUTS: shapes}

    @classmethod
    def _rebuild(cls, description: dict[str, Any]) -> Self:
        if _BUILT not in description:
            return cast(Self, _make_functional(cls)._redraw(description))
        records, inputs = description.pop(_BUILT), description.pop(_INPUTS)
        model = cls.from_config(description)
        build_by(model, records)
        if inputs:
            specs = (
                Spec(checks.checked("load", "shape", x, open_shape), None, input_held_as(kind)) for x, kind in inputs[1]
            )
            model._build_for(tree.refill(inputs[0], specs))
        return model

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_topology" in state and not self._is_drawn:
            _make_functional(type(self)).__setstate__(self, state)
        else:
            super().__setstate__(state)


def load_model(
    filepath: PathLike,
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
    *,
    backend: str = "auto",
    **unknown: Any,
) -> Model | Any:
    """Opens a saved model. No code from the file runs.

    Args:
        filepath: A GGUF file that ggnet saved, or Keras's ".keras" or ".h5".
        custom_objects: Your own classes and functions by name, unless they are registered. Without a custom loss or
            metric, the model still predicts.
        compile: False leaves the model uncompiled, without its optimizer.
        safe_mode: Ignored: loading is always safe.
        backend: The device, as in `Model.to`. A file names none.

    Returns:
        The `Model`; or the `Fit` or `FeatureSpace`, if one of those wrote the file.

    Raises:
        FileFormatError: The file is damaged, foreign or too new.
        MissingFileError: There is no such file.
    """
    from ggnet.formats import loading

    checks.reject_unknown(load_model, unknown)
    return loading.load_model(filepath, known_objects(custom_objects), compile, backend, AROUND_MODEL)


@docstrings.borrowing(Model.save)
def save_model(model: Model, filepath: PathLike, overwrite: bool = True, *, include_optimizer: bool = True) -> None:
    """Writes `model` to one GGUF file, as `Model.save` does."""
    checks.checked("save_model", "model", model, a_model).save(filepath, overwrite, include_optimizer=include_optimizer)
