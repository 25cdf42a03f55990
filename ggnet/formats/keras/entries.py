"""ggnet's objects as the entries of Keras's `config.json`: the inverse of `objects`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ggnet import activations, constraints, initializers, losses, metrics, regularizers
from ggnet import layers as L
from ggnet.base.codec import FUNCTIONS, Described
from ggnet.base.configurable import Configurable, fields_of, name_of
from ggnet.base.custom_objects import get_registered_name
from ggnet.base.watching import is_built_in
from ggnet.formats.keras.objects import _MODULES, Unsupported
from ggnet.formats.keras.stand_ins import LACKING

#: Arguments that Keras lacks. They must be off.
OWN_ARGUMENTS = {"resizes_at_inference", "rope"}
#: Keras needs none of these. The input's shape is written as an input layer.
LEFT_OUT = {"has_input_vocabulary", "input_shape"}
#: Keras would read their defaults from the reader's settings, or its `from_config` needs them.
_EVEN_IF_NONE = {"data_format", "ngrams"}
#: ggnet knows more spellings than Keras, so these are written as objects.
_BY_SUFFIX: dict[str, Callable[[Any], Any]] = {
    "constraint": constraints.get,
    "initializer": initializers.get,
    "regularizer": regularizers.get,
}
_OF_APPLICATIONS = {
    **dict.fromkeys(("LayerScale", "StochasticDepth"), "keras.src.applications.convnext"),
    "CustomScaleLayer": "keras.src.applications.inception_resnet_v2",
}
_SHARED_LOSS_NAMES = "bce", "kld", "mae", "mape", "mse", "msle"
#: What these mean depends on the output.
_METRICS_BY_SHAPE = "acc", "accuracy", "ce", "crossentropy"


def _tagged(tag: str, **config: Any) -> dict[str, Any]:
    return {"class_name": f"__{tag}__", "config": config}


def _is_needed(cls: type, name: str, value: Any) -> bool:
    if name in OWN_ARGUMENTS | LEFT_OUT or (name == "input_dim" and issubclass(cls, L.Dense)):
        return False
    if name.endswith("initializer"):
        # The weights are in the file, so Keras need not ask for the user's code.
        return is_built_in(type(initializers.get(value)))
    return value is not None or fields_of(cls)[name].default is not None or name in _EVEN_IF_NONE


def _module_of(cls: type) -> str | None:
    found = (key for key, module in _MODULES.items() if getattr(module, name_of(cls), None) is cls)
    return _OF_APPLICATIONS.get(name_of(cls)) or next(found, None)


def _own_name(function: Any) -> tuple[str, str]:
    """The module and the name of one of ggnet's functions."""
    key = next((key for key, known in FUNCTIONS.items() if known is function), "")
    return key.partition(".")[0], function.__name__ if key else ""


def _keras_reads_loss(name: str) -> bool:
    """Keras knows each function by its own name, but only a few by another."""
    is_function = name.islower() and name in losses.__all__
    return name in _SHARED_LOSS_NAMES or (is_function and getattr(losses, name).__name__ == name)


class Entries:
    def __init__(self) -> None:
        self.problems: dict[str, None] = {}

    @contextlib.contextmanager
    def reporting(self, title: str) -> Iterator[None]:
        """It goes on after a refusal, so that one error lists them all."""
        try:
            yield
        except Unsupported as error:
            self.problems[f"{title}: {error}"] = None

    def __call__(self, value: Any) -> Any:
        match value:
            case Described():
                return self(value.source)
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case list() | tuple():
                return [self(item) for item in value]
            case dict() if all(isinstance(key, str) for key in value):
                return {key: self(item) for key, item in value.items()}
            case np.ndarray() if value.dtype.kind in "biuf":
                dtype = {"b": "bool", "f": "float32"}.get(value.dtype.kind, "int32")
                return _tagged("numpy", value=value.tolist(), dtype=dtype)
            case np.ndarray():
                return self(value.tolist())
            case slice():
                return _tagged("slice", start=self(value.start), stop=self(value.stop), step=self(value.step))
            case Configurable():
                return self.object(value)
        if value is ...:
            return _tagged("ellipsis")
        if callable(value):
            return self._function(value)
        raise Unsupported(f"Keras's files cannot hold {value!r:.100}.")

    def _function(self, function: Any) -> dict[str, Any]:
        if not getattr(function, "__name__", "").isidentifier():
            raise Unsupported(f"A file holds only a function's name, and {function!r:.100} has none. Use `def`.")
        module, name = _own_name(function)
        if module == "ops":
            raise Unsupported(f"Keras's files cannot name ops.{name}. Wrap it in a function of your own.")
        name = name or get_registered_name(function)
        return {"module": "builtins", "class_name": "function", "config": name, "registered_name": "function"}

    def _activation(self, value: Any) -> Any:
        module, name = _own_name(value)
        if isinstance(value, str) or not name:
            return value.lower() if isinstance(value, str) else self(value)
        # `ops.gelu` is the approximate one, and the activation of that name is not.
        if name not in activations.__all__ or (module, name) == ("ops", "gelu"):
            raise Unsupported(f"Keras has no activation for {module}.{name}. Call that on the layer's output.")
        return name

    def _argument(self, name: str, value: Any) -> Any:
        if name.endswith("activation"):
            return self._activation(value)
        if name == "dtype" and "float" in str(getattr(value, "name", value)):
            return "float32"  # in which ggnet computes, whatever the policy
        if name == "data_format":
            return value or "channels_last"
        get = _BY_SUFFIX.get(name.rpartition("_")[2])
        return self(get(value) if get else value)

    def config(self, value: Configurable) -> dict[str, Any]:
        """The fields of ggnet's classes are Keras's arguments. The user's own arguments go as they are."""
        cls = type(value)
        base, given = next(filter(is_built_in, cls.__mro__)), value.get_config()
        if issubclass(base, LACKING):
            raise Unsupported(f"Keras has no {name_of(base)}.")
        if cls is L.Bidirectional:
            given |= {"layer": vars(value)["forward_layer"], "backward_layer": vars(value)["backward_layer"]}
        if cls is L.Pipeline:
            given = {name: given[name] for name in ("layers", "name")}
        elif isinstance(value, L.Layer) and cls is base and (value.trainable or not value.weights):
            del given["trainable"]  # some of Keras's that have no weights of their own do not take it
        own, config = () if cls is base else vars(value)["_own_arguments"], {}
        for name, item in given.items():
            if name in own or name not in fields_of(base):
                config[name] = self(item)
            elif name in OWN_ARGUMENTS and item:
                raise Unsupported(f"Keras has no `{name}`.")
            elif _is_needed(base, name, item):
                config[name] = self._argument(name, item)
        return config

    def object(self, value: Configurable) -> dict[str, Any]:
        cls = type(value)
        if not is_built_in(cls):
            head = {"module": None, "class_name": cls.__name__, "registered_name": get_registered_name(cls)}
        elif module := _module_of(cls):
            head = {"module": module, "class_name": name_of(cls), "registered_name": None}
        else:
            raise Unsupported(f"Keras's files cannot hold a {name_of(cls)}.")
        return head | {"config": self.config(value)}

    def loss(self, value: Any) -> Any:
        if isinstance(value, str) and _keras_reads_loss(value):
            return value
        return self(losses.get(value) if isinstance(value, str | type) else value)

    def metric(self, value: Any) -> Any:
        if isinstance(value, str) and value.lower() in _METRICS_BY_SHAPE:
            return value.lower()
        return self(metrics.get(value) if isinstance(value, str | type) else value)
