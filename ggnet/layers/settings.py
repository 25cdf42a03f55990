"""Setting an attribute of a layer takes effect, or says why it cannot."""

from typing import TYPE_CHECKING, Any

from ggnet.base import names, tree
from ggnet.base.policies import policy_of
from ggnet.base.warning import warn
from ggnet.base.watching import runs_users_code
from ggnet.errors import ArgumentError, StateError
from ggnet.graph.variable import Variable
from ggnet.layers.structure import title_of

if TYPE_CHECKING:
    from ggnet.layers.layer import Layer

#: The arguments that no weight depends on, which may change after `build`.
_READ_BY_CALL = (
    "activation", "recurrent_activation", "dropout", "recurrent_dropout", "seed", "momentum", "epsilon",
    "zero_output_for_mask",
)  # fmt: skip
#: Keras's attributes that ggnet lacks, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("compute_dtype", "variable_dtype"), (None, "float32")),
    "quantization_mode": (None, False),
}
_SET_BY_COMPILE = "loss", "loss_weights", "metrics", "weighted_metrics", "learning_rate", "lr"


def _refuse_pattern(layer: "Layer", name: str) -> None:
    if "_is_pattern" in vars(layer):
        raise StateError(
            f"{title_of(layer)} is only the pattern of a Bidirectional. "
            f"Set `{name}` on its `forward_layer` and `backward_layer`."
        )


def check_argument(layer: "Layer", name: str, value: Any) -> None:
    """For one of the constructor's arguments."""
    _refuse_pattern(layer, name)
    if name in ("name", "trainable", "activity_regularizer"):
        return
    is_free = name in _READ_BY_CALL and not layer._sublayers()
    is_used_up = layer.built and (name == "input_shape" or (bool(layer.weights) and not is_free))
    if (is_used_up or name in layer._fixed) and repr(value) != repr(getattr(layer, name)):
        why = "is built" if is_used_up else "used it when it was made"
        raise StateError(f"{title_of(layer)} {why}, so `{name}` cannot change. Make a new layer.")


def check_attribute(layer: "Layer", name: str, value: Any) -> None:
    """For any other public attribute."""
    if name == "dtype_policy":
        policy_of(title_of(layer), value)
    elif name in ("lora_enabled", "lora_rank") and value and not runs_users_code(layer):
        raise ArgumentError(f"{title_of(layer)} cannot honour {name}={value!r:.100}. Use `enable_lora` or gg.lora.")
    elif name in _NEUTRAL and not runs_users_code(layer):
        if getattr(value, "name", value) not in _NEUTRAL[name]:
            raise ArgumentError(
                f"{title_of(layer)} cannot honour {name}={value!r:.100}. Layers compute in float32; see gg.quantize."
            )
    elif runs_users_code(layer) or value is None:
        return
    elif isinstance(vars(layer).get(name), Variable) and not isinstance(value, Variable):
        raise ArgumentError(f"`{name}` of {title_of(layer)} is a weight. To change its value, call its `assign`.")
    elif hasattr(type(layer), "layers"):
        if name in _SET_BY_COMPILE:
            warn(f"Setting `{name}` on {title_of(layer)} does not change its training. Use `compile` or `optimizer`.")
    elif not (
        hasattr(layer, name) or any(isinstance(x, Variable) or hasattr(x, "_sublayers") for x in tree.leaves(value))
    ):
        hint = names.suggest(name, layer.get_config())
        warn(f"{title_of(layer)} has no setting `{name}`, so setting it changes nothing. {hint}")
