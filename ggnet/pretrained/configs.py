"""A checkpoint's settings, each checked as it is read."""

from collections.abc import Mapping
from typing import Any

from ggnet.base import checks
from ggnet.errors import FileFormatError

_NEEDED: Any = object()
#: Drawing more layers would take minutes, before any tensor shows that the number is wrong.
layer_count = checks.integer(1, 1000)
_ACTIVATIONS = {
    **{name: name for name in ("gelu", "relu", "silu", "swish", "tanh")},
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
}


def activation(value: Any) -> str:
    return _ACTIVATIONS[checks.one_of(*_ACTIVATIONS)(value)]


class Config:
    """As in transformers, a key that the architecture does not know is ignored."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, Mapping):
            raise FileFormatError(f"{where} must be a JSON object, got {values!r:.100}.")
        self.values, self.where = values, where

    def __call__(self, key: str, default: Any = _NEEDED, check: checks.Check = checks.count) -> Any:
        """null stands for the default."""
        if (value := self.values.get(key)) is None and (value := default) is None:
            return None
        if value is _NEEDED:
            raise FileFormatError(f"{self.where} lacks `{key}`.")
        try:
            return check(value)
        except checks.Expected as expected:
            raise self.refusal(key, f"It must be {expected}.") from None

    def flag(self, key: str, default: bool) -> bool:
        return bool(self(key, default, checks.flag))

    def rate(self, key: str, default: float) -> float:
        return float(self(key, default, checks.rate))

    def number(self, key: str, default: Any = _NEEDED) -> float:
        return float(self(key, default, checks.positive))

    def require(self, **values: Any) -> None:
        """For options that are honoured at one value alone."""
        for key, value in values.items():
            self(key, None, checks.one_of(value))

    def refusal(self, key: str, why: str) -> FileFormatError:
        return FileFormatError(
            f"{self.where} has {key}={self.values.get(key)!r:.200}, which ggnet cannot honour. {why}"
        )

    def head_width(self, width: str, heads: str) -> int:
        if self(width) % self(heads):
            raise self.refusal(heads, f"It must divide {width}={self(width)}.")
        return int(self(width) // self(heads))
