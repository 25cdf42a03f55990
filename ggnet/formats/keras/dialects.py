"""A description from any version of Keras, rewritten as today's `.keras` file would have it."""

from collections.abc import Callable
from typing import Any

from ggnet.formats.keras import nodes, operations
from ggnet.formats.keras.objects import is_object
from ggnet.layers.applied import hard_sigmoid_of_keras_2

_PACKAGES = {"keras", "keras_core", "tensorflow", "tf_keras"}
_FAMILIES = "ops applications schedules layers losses metrics optimizers initializers regularizers constraints".split()
#: An .h5 file names no modules, so the end of an object's key tells its family. Any other is a layer.
_BY_KEY = {
    "initializer": "initializers", "regularizer": "regularizers", "constraint": "constraints", "loss": "losses",
    "metrics": "metrics", "optimizer": "optimizers", "learning_rate": "schedules",
}  # fmt: skip
#: Keras has none of these, so in its files they are a user's own.
_ONLY_OURS = {"GatedDeltaNet", "PositionalEmbedding", "SequencePooling", "TransformerBlock"}
_MODELS = {"Functional", "Model", "Sequential"}
_OTHER_FLOATS = "bfloat16", "float16", "float64", "mixed_bfloat16", "mixed_float16"
_ACTIVATIONS = {"softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}

#: Keras 2's arguments that cannot change a result; those that do not while they are off; and the same by class.
_IDLE = {"fused", "implementation", "input_length", "key_shape", "query_shape", "rng_type", "value_shape"}
_OFF = {"causal", "dynamic", "noise_shape", "num_constants", "robust_masking", "softmax_robust_masking", "time_major"}
_IDLE_IN = dict.fromkeys(
    ("Separable", "Depthwise"), ("groups", "kernel_constraint", "kernel_initializer", "kernel_regularizer")
)


def _family(module: Any) -> str | None:
    """None if the module is not Keras's."""
    parts = str(module).split(".")
    return next((name for name in _FAMILIES if name in parts), "") if parts[0] in _PACKAGES else None


def _module(family: str) -> str:
    return f"keras.{'optimizers.' * (family == 'schedules')}{family}".rstrip(".")


def _number(value: Any) -> Any:
    return value["value"] if isinstance(value, dict) and value.get("type") == "ndarray" else value


def _layer_of_keras_2(name: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    idle = [*_IDLE, *(key for start, keys in _IDLE_IN.items() if name.startswith(start) for key in keys)]
    idle += [key for key in _OFF if not config.get(key)] + ["groups"] * (config.get("groups") == 1)
    config = {key: _number(value) for key, value in config.items() if key not in idle}
    match name, config:
        case "LeakyReLU", {"alpha": slope, **rest}:
            return name, rest | {"negative_slope": slope}
        case "ThresholdedReLU", {"theta": threshold, **rest}:
            return "ReLU", rest | {"threshold": threshold}
        case "BatchNormalization" | "BatchNormalizationV1", _:
            axis = config.get("axis", -1)
            return "BatchNormalization", config | {"axis": axis[0] if isinstance(axis, list) and not axis[1:] else axis}
        case "GRU" | "GRUCell", _:
            return name, {"reset_after": False} | config
        case "CuDNNGRU" | "CuDNNLSTM", _:
            return name.removeprefix("CuDNN"), config
        case "RandomCrop", _:
            return name, config | {"resizes_at_inference": True}
        case "RandomContrast", {"factor": int(factor) | float(factor)}:
            return name, config | {"factor": [factor, factor]}
        case "RandomHeight" | "RandomWidth", _:
            return "Identity", {"name": config["name"]}
        case "Attention" | "AdditiveAttention", _:
            config.pop("causal", None)  # `nodes` moves it to the calls
    return name, config


class Translator:
    """`is_supplied` says whether the user gave a class of this name. `width_of` gives a layer's first weight's size."""

    def __init__(self, is_keras_2: bool, is_supplied: Callable[[str], bool], width_of: Callable[[str], Any]) -> None:
        self._is_keras_2, self._is_supplied, self._width_of = is_keras_2, is_supplied, width_of
        self.warnings: list[str] = []

    def __call__(self, data: Any, family: str = "layers") -> Any:
        match data:
            case list():
                return [self(item, family) for item in data]
            case {"class_name": "__tuple__" | "TensorShape", "items": list(items)}:
                return self(items, family)
            case {"class_name": "Policy" | "DTypePolicy" | "FloatDTypePolicy", "config": {"name": str(name)}}:
                return name
            case {"class_name": str(name), "config": dict() | list()} if not name.startswith("__"):
                return self._object(data, family)
            case dict():
                return {key: self._argument(key, item, family) for key, item in data.items()}
        return data

    def _argument(self, key: str, data: Any, family: str) -> Any:
        if key in ("inbound_nodes", "vocabulary", "node_def"):
            return data
        if key.endswith("activation"):
            if is_object(data) and data["class_name"] == "function" and _family(data.get("module")) is not None:
                data = data["config"]
            if isinstance(data, str) and not self._is_supplied(data):
                is_old = data == "hard_sigmoid" and self._is_keras_2
                return hard_sigmoid_of_keras_2 if is_old else _ACTIVATIONS.get(data, data)
        return self(data, next((new for end, new in _BY_KEY.items() if key.endswith(end)), family))

    def _object(self, entry: dict[str, Any], expected: str) -> dict[str, Any]:
        name, config, family = entry["class_name"], entry["config"], _family(entry.get("module"))
        if "module" not in entry:
            # Keras 2 registers some of its own classes as it does a user's.
            if expected == "optimizers" or name == "Custom>CustomScaleLayer":
                name = name.removeprefix("Custom>")
            is_own = ">" in name or name in _ONLY_OURS or self._is_supplied(name)
            family = None if is_own else expected
            # `Add` may be a layer or an op, but only a layer can be frozen.
            may_be_an_op = "inbound_nodes" in entry and not (is_own or self._is_keras_2 or "trainable" in config)
            if may_be_an_op and (module := operations.module_of(name)):
                entry, family = entry | {"module": module}, "ops"
        if family == "ops" and not self._is_keras_2:
            # Keras 3.0 spells `reshape`'s argument so.
            return entry | {"config": {key.replace("new_shape", "newshape"): x for key, x in config.items()}}
        # Keras 2.0 to 2.2.2 describe a Sequential by its layers alone.
        config = self({"layers": config} if isinstance(config, list) else config, expected)
        entry = entry | {"class_name": name, "config": config}
        if family is not None:
            entry["module"] = _module(family or "layers" * (name not in _MODELS))
        if expected == "layers" and family in (None, "", "applications", "layers"):
            self._layer(entry, is_own=family is None)
        return entry

    def _layer(self, entry: dict[str, Any], is_own: bool) -> None:
        name, config = entry["class_name"], entry["config"]
        for owner in entry, config:
            if isinstance(owner.get("name"), str):
                owner["name"] = nodes.safe_name(owner["name"])
        if name == "InputLayer":
            if "batch_input_shape" in config:
                config["batch_shape"] = config.pop("batch_input_shape")
            return
        if name == "Sequential":
            self._give_an_input(config, entry.get("build_config"))
        if "input_layers" in config:
            entry["class_name"] = "Functional" if name == "Model" else name
            nodes.rewrite(config, self._is_keras_2)
        # A Sequential around it may want these.
        entry["input"] = {"batch_shape": config.pop("batch_input_shape", None), "dtype": config.get("dtype")}
        if config.get("dtype") in _OTHER_FLOATS:
            self.warnings.append(f"Its layers of the type {config['dtype']} compute in float32.")
        if self._is_keras_2 or config.get("dtype") in _OTHER_FLOATS:
            config.pop("dtype", None)
        if self._is_keras_2 and not is_own:
            if name in ("RandomHeight", "RandomWidth"):
                self.warnings.append(f"{name} {config['name']!r} leaves images as they are, in training too.")
            entry["is_causal"] = config.get("causal")
            entry["class_name"], entry["config"] = _layer_of_keras_2(entry["class_name"], config)

    def _give_an_input(self, config: dict[str, Any], built: Any) -> None:
        chain = config["layers"]
        if not chain:
            return
        if chain[0]["class_name"] != "InputLayer":
            given = dict(chain[0].get("input") or {})
            shape = given.get("batch_shape") or config.get("build_input_shape") or (built or {}).get("input_shape")
            if not self._is_keras_2 or not isinstance(shape, list):
                return
            dtype = given.get("dtype") if given.get("dtype") in ("int32", "int64", "string") else None
            first = {"batch_shape": shape, "dtype": dtype, "name": f"{chain[0]['config']['name']}_input"}
            chain.insert(0, {"module": "keras.layers", "class_name": "InputLayer", "config": first})
        match chain:
            # Keras 2 forgets the number of features when `adapt` builds this layer.
            case [{"config": {"batch_shape": [_, *_, None] as shape}}, {"class_name": "Normalization"} as norm, *_]:
                if norm["config"].get("axis") in (-1, [-1]):
                    built_for = norm.get("build_config", {}).get("input_shape", [None])
                    shape[-1] = built_for[-1] or self._width_of(norm["config"]["name"])
