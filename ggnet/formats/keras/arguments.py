"""Keras's arguments that ggnet lacks, and the values at which each changes nothing."""

from typing import Any

_ANY_VALUE = {
    # They choose a code path.
    "autocast", "flash_attention", "synchronized", "use_cudnn",
    # They are read only if `renorm` is set, which is refused.
    "renorm_clipping", "renorm_momentum",
}  # fmt: skip
_OFF = {
    "from_sorted_ids", "initial", "input_axes", "label_weights", "multi_label",
    "num_labels", "optional", "output_axes", "quantization_config", "ragged", "renorm", "rms_scaling",
    "sliding_window", "sparse", "use_gate",
}  # fmt: skip
_NEUTRAL: dict[str, list[Any]] = {"attention_axes": [None, [1], [-2]], "dtype": [None, "float32"]}


def changes_nothing(name: str, value: Any) -> bool:
    if name in _OFF:
        return value is None or value is False
    return name in _ANY_VALUE or any(repr(value) == repr(neutral) for neutral in _NEUTRAL.get(name, ()))


def unsupported(name: str, value: Any, hint: str = "") -> str:
    shown = value.get("class_name", value) if isinstance(value, dict) else value
    return f"`{name:.60}={shown!r:.60}` is not supported. {hint}".strip()
