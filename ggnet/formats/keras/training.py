"""What Keras's `compile` was given, and its optimizer's state. What cannot be honoured stops only training."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ggnet import losses, metrics, optimizers
from ggnet.base.codec import Encoder
from ggnet.errors import ArgumentError, GgnetError
from ggnet.formats.blame import MALFORMED
from ggnet.formats.keras import hdf5
from ggnet.formats.keras.objects import Objects, Unsupported, explain, is_from_keras, is_object, name_of
from ggnet.graph.tensor import Array
from ggnet.graph.variable import Variable
from ggnet.layers.structure import weights_by_name
from ggnet.networks.network import Network
from ggnet.networks.objective import MissingObjective, Objective
from ggnet.networks.runtime import runtime_of
from ggnet.optimizers import Optimizer, listing
from ggnet.optimizers.optimizer import optimizer_state
from ggnet.optimizers.slots import OptimizerState

_ERRORS = GgnetError, *MALFORMED
_SHORT_NAMES = {"bce": "binary_crossentropy", "cce": "categorical_crossentropy"}


class _Absent:
    """Stands for something that is not at hand, so that a GGUF file can go on asking for it."""

    def __init__(self, name: str, config: dict[str, Any] | None = None) -> None:
        self.name, self.config = name, config


class _Encoder(Encoder):
    def __call__(self, value: Any) -> Any:
        if not isinstance(value, _Absent):
            return super().__call__(value)
        if value.config is None:
            return {"custom_function": value.name}
        return {"custom_class": value.name, "id": -1, "config": {key: self(x) for key, x in value.config.items()}}


class _Settings(Objects):
    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        super().__init__(custom_objects)
        self.problems: list[str] = []

    def function(self, name: str) -> Any:
        if self.supplied(name) is None and name in losses.__all__ and name.islower() and name != "get":
            return getattr(losses, name)
        return super().function(name)

    def attempt(self, what: str, data: Any, make: Callable[[Any], Any]) -> Any:
        try:
            return make(data)
        except _ERRORS as error:
            name = (name_of(data) if is_object(data) else str(data))[:100]
            self.problems.append(f"Its {what} {name!r} is not available. {explain(error)}")
        try:
            if is_object(data) and isinstance(data["config"], dict) and not is_from_keras(data):
                return _Absent(name, self(data["config"]))
        except _ERRORS:
            pass
        return _Absent(name)

    def each(self, what: str, data: Any, get: Callable[[Any], Any]) -> Any:
        """Losses or metrics, in the nesting that they were given in."""

        def make(data: Any) -> Any:
            name = data["config"] if is_object(data) and data["class_name"] == "function" else data
            # As a metric, the function is the loss, and the string of that name has the other sign.
            is_twin = name is not data and name == "cosine_similarity"
            if isinstance(name, str) and self.supplied(name) is None and not is_twin:
                try:
                    get(known := _SHORT_NAMES.get(name.lower(), name))
                    return known
                except ArgumentError:
                    pass
            get(value := self.function(name) if isinstance(name, str) else self(data))
            return value

        match data:
            case list(items) | {"class_name": "__tuple__", "config": {"value": list(items)}}:
                return [self.each(what, item, get) for item in items]
            case dict() if not is_object(data):
                return {key: self.each(what, item, get) for key, item in data.items()}
        return None if data is None else self.attempt(what, data, make)

    def optimizer(self, data: Any, stored_rate: Array | None) -> tuple[Any, _Absent | None]:
        """The optimizer, and the stand-in for its schedule if that alone is missing."""
        schedule = None

        def make(data: Any) -> Optimizer:
            nonlocal schedule
            if isinstance(data, str):
                # Keras 3.0 writes compile("adam") so, and its current rate only in the state.
                optimizer = optimizers.get(data)
                if stored_rate is not None:
                    optimizer.learning_rate = stored_rate.item()
                return optimizer
            config = dict(data["config"])
            rate = self.attempt("schedule", config.pop("learning_rate"), self)
            optimizer = self(data | {"config": config})
            if not isinstance(optimizer, Optimizer):
                raise Unsupported("It is not an optimizer.")
            if isinstance(rate, _Absent):
                schedule = rate
            else:
                optimizer.learning_rate = rate
            return optimizer

        return self.attempt("optimizer", data, make), schedule


def _take_state(optimizer: Optimizer, has_schedule: bool, weights: list[Variable], stored: hdf5.Contents) -> bool:
    """False if the file's state does not fit."""
    arrays: list[Array] = []
    while (array := stored.arrays.get(f"optimizer/vars/{len(arrays)}")) is not None:
        arrays.append(array)
    # Layers may have been frozen since the optimizer was built. One that never took a step has no slots.
    is_new = bool(arrays) and not arrays[0].any()
    for trained in ([x for x in weights if x.trainable], [x for x in weights if x.learned], *[[]] * is_new):
        with contextlib.suppress(GgnetError):
            listing.take(optimizer, trained, arrays, not has_schedule)
            return True
    return False


def restore(
    model: Network, config: Any, custom_objects: Mapping[str, Any], weights: list[Variable], stored: hdf5.Contents
) -> list[str]:
    """Compile `model` as Keras had. `weights` are in Keras's order. It returns what to warn of."""
    decode = _Settings(custom_objects)
    config = config if isinstance(config, dict) else {}
    optimizer, schedule = decode.optimizer(described := config.get("optimizer"), stored.arrays.get("optimizer/vars/1"))
    settings = {
        "loss": decode.each("loss", config.get("loss"), losses.get),
        "loss_weights": decode.attempt("loss_weights", config.get("loss_weights"), decode),
        **{key: decode.each("metric", config.get(key), metrics.get) for key in ("metrics", "weighted_metrics")},
    }
    state = optimizer_state(optimizer) if isinstance(optimizer, Optimizer) else OptimizerState()
    if isinstance(optimizer, Optimizer):
        has_schedule = is_object(described) and isinstance(described["config"]["learning_rate"], dict)
        if not _take_state(optimizer, has_schedule, weights, stored):
            decode.warnings.append("The optimizer's state does not fit the trainable weights, so it starts anew.")
        if schedule is None:
            model.optimizer = optimizer

    if not decode.problems:
        try:
            runtime_of(model).objective = objective = Objective(settings)
            if model.built:
                objective.heads(model)
            return decode.warnings
        except _ERRORS as error:
            decode.problems.append(explain(error))

    encode = _Encoder()
    encoded = {"optimizer": encode(optimizer), "undecayed": {"weights": [], "patterns": []}}
    encoded["settings"] = encode(settings)
    slots = {}
    if schedule is not None:
        encoded["optimizer"]["config"]["learning_rate"] = encode(schedule)
        titles = {weight: name for name, weight in weights_by_name(model).items()}
        slots = {f"{titles[x]}/{kind}": slot.numpy() for x, own in state.slots.items() for kind, slot in own.items()}
    runtime_of(model).objective = MissingObjective(" ".join(decode.problems[:20]), encoded, state.steps, slots)
    return decode.warnings
