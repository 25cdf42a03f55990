"""A layer that can train."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

from ggnet.base import checks, tree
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

    `Model(inputs, outputs)` has the layers between symbolic tensors, which come alone or in a list or dict.
    A subclass makes its layers in `__init__` and defines `call`, or a `train_step`, or both.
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
        """Print each layer's output shape, parameter count and frozen mark, and the backend.

        Columns are as wide as their text, whatever `line_length` and `positions` say.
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
        """Choose the optimizer, the loss and the metrics; each of the last two may be a list or dict by output.

        `backend` is as in `to`. By default the model stays where it was put, and otherwise "auto" decides.
        The four arguments before it are Keras's, and change nothing: every step is compiled.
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
        """Train from epoch `initial_epoch` up to `epochs`. The arguments are Keras's.

        `x` may also be a formula such as "species ~ . - year", with a DataFrame as `data`. Rows with
        missing values are then dropped, or refused with `na_action="raise"`.
        Or it is a source of (x, y) batches: a generator function, an iterable, or an object with a length and items.

        `distribute="mpi"` shares each batch among the ranks of an MPI job.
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
        """The loss; with metrics or several outputs, a list that starts with it, or a dict by name."""
        checks.reject_unknown(self.evaluate, unknown)
        given = Given(x, y, sample_weight, data)
        return trainer.evaluate(self, given, batch_size, steps, verbose, return_dict, callbacks)

    def _watching(self, callbacks: Any) -> Predicting:
        return Predicting(self, callbacks)

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, class_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """One step. It returns that batch's loss and metrics, as `evaluate` does."""
        return trainer.train_on_batch(self, Given(x, y, sample_weight), class_weight, return_dict)

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False) -> Any:
        """As `evaluate`, with all rows in one batch."""
        return trainer.evaluate(self, Given(x, y, sample_weight), sys.maxsize, None, 0, return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        """As `predict`, with all rows in one batch."""
        return self.predict(x, sys.maxsize, 0)

    def stream(self, batch_size: int = 1, window: int | None = None) -> "Stream":
        """Run a sequence model chunk by chunk, carrying its state from one chunk to the next.

        With a `window`, causal attention sees only so many of the latest steps, and its memory does not grow.
        """
        from ggnet.streaming.stream import Stream

        return Stream(self, batch_size, window)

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

    def export(self, filepath: PathLike, format: str | None = None, verbose: Any = None, **unknown: Any) -> None:
        """Write a file for Keras 3 to open and train on, or one for ONNX's run times, as `gg.export_onnx` does.

        `format` is "keras" or "onnx", and by default the ending of the name.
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
        """Take the weights from a file of a model with the same structure, whatever its layers' names.

        With `by_name`, only layers of the same names get weights. `skip_mismatch` warns of what does not fit.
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
        """A model with this architecture and new weights."""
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
    """Open a model that `Model.save` or Keras wrote, or a fit of `gg.dnn`. No code from the file runs.

    That holds whatever `safe_mode` says. `custom_objects` supplies your own classes and functions, by name.
    """
    from ggnet.formats import loading

    checks.reject_unknown(load_model, unknown)
    return loading.load_model(filepath, known_objects(custom_objects), compile, backend, AROUND_MODEL)


def save_model(model: Model, filepath: PathLike, overwrite: bool = True, *, include_optimizer: bool = True) -> None:
    """As `Model.save`."""
    checks.checked("save_model", "model", model, a_model).save(filepath, overwrite, include_optimizer=include_optimizer)
