"""The compile settings and optimizer's state of an .h5 file or of Keras 2, as today's `.keras` file would have them."""

from typing import Any

import numpy as np

from ggnet import optimizers
from ggnet.formats.keras.objects import is_object
from ggnet.graph.tensor import Array

#: What users write for a metric that Keras 2 then names by its function.
_SHORT_NAMES = {"acc", "accuracy", "bce", "ce", "crossentropy", "mae", "mape", "mse", "msle"}
#: Keras 3 lets the first two slots of these alternate.
_PAIRED = {"Adadelta", "Adam", "Adamax", "Ftrl", "Nadam"}
_IDLE = {"adaptive_epsilon", "decay", "is_legacy_optimizer", "jit_compile", "schedule_decay"}


def _scores(data: Any, outputs: list[str]) -> Any:
    """Losses or metrics. Keras 2 saves them as it runs them: wrapped, and named after their outputs."""
    if not is_object(data):
        if isinstance(data, dict):
            return {key: _scores(item, outputs) for key, item in data.items()}
        return [_scores(item, outputs) for item in data] if isinstance(data, list) else data
    if not isinstance(data["config"], dict) or "name" not in data["config"]:
        return data
    config = dict(data["config"])
    prefixes = [f"{name}_" for name in outputs if outputs[1:] and str(config["name"]).startswith(f"{name}_")]
    config["name"] = config["name"] and config["name"].removeprefix(max(prefixes, key=len, default=""))
    function = config.pop("fn", None)
    if data["class_name"] in ("MeanMetricWrapper", "LossFunctionWrapper"):
        return config["name"] if str(config["name"]).lower() in _SHORT_NAMES else function
    if config.get("reduction") == "auto":
        del config["reduction"]
    return data | {"config": config}


def _metrics(data: Any, outputs: list[str]) -> Any:
    data = _scores(data, outputs)
    if not isinstance(data, list) or not data:
        return data or None
    if len(outputs) < 2:
        return [x for x in (data[0] if isinstance(data[0], list) else data) if x is not None]
    # A flat list is for each of the outputs.
    return data if any(isinstance(x, list) or x is None for x in data) else [data] * len(outputs)


def _optimizer(data: Any) -> dict[str, Any]:
    if isinstance(data, str):
        default = optimizers.get(data)
        config = {"learning_rate": float(default.learning_rate), "is_legacy_optimizer": False}
        data = {"module": "keras.optimizers", "class_name": type(default).__name__, "config": config}
    given = data["config"]
    config = {key: x for key, x in given.items() if x is not None and (key not in _IDLE or (key[0] == "a" and x))}
    rate: Any = config.pop("lr", config.get("learning_rate"))
    # Nadam's `decay` is that of its momentum.
    if given.get("decay") and data["class_name"] != "Nadam" and not is_object(rate):
        decay = {"initial_learning_rate": rate, "decay_steps": 1, "decay_rate": given["decay"]}
        rate = {"module": "keras.optimizers.schedules", "class_name": "InverseTimeDecay", "config": decay}
    return {**data, "config": config | {"learning_rate": rate}, "is_legacy": given.get("is_legacy_optimizer", True)}


def _state(optimizer: dict[str, Any], arrays: list[Array]) -> list[Array]:
    name, config = optimizer["class_name"], optimizer["config"]
    # The earliest RMSprop, Adagrad and Adadelta count no steps.
    steps = arrays[0].astype(int) if arrays and not arrays[0].ndim else np.array(0)
    slots = arrays[next((n for n, x in enumerate(arrays) if x.ndim), len(arrays)) :]
    if name == "SGD" and not config.get("momentum"):
        slots = []
    if optimizer["is_legacy"] and name in _PAIRED:
        third = len(slots) // 3
        # Standalone Keras fills AMSGrad's place even when that is off.
        has_third = config.get("amsgrad") or (third and all(x.shape == (1,) for x in slots[-third:]))
        count = third if has_third else len(slots) // 2
        paired = [x for pair in zip(slots[:count], slots[count : 2 * count], strict=True) for x in pair]
        slots = paired + (slots[2 * count :] if config.get("amsgrad") else [])
    # Keras 3 also lists the rate, and Nadam's product of momenta. Both follow from the rest.
    rate = [] if is_object(config["learning_rate"]) else [np.array(0.0)]
    return [steps, *rate, *slots, *[np.array(0.0)] * (name == "Nadam" and bool(slots))]


def of_keras_2(settings: dict[str, Any], outputs: list[str], state: list[Array]) -> tuple[dict[str, Any], list[Array]]:
    optimizer = _optimizer(settings["optimizer"])
    changed = {key: _metrics(settings.get(key), outputs) for key in ("metrics", "weighted_metrics")}
    changed |= {"optimizer": optimizer, "loss": _scores(settings.get("loss"), outputs)}
    return settings | changed, _state(optimizer, state)
