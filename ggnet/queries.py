"""Keras's small questions about tensors and types, which `gg.backend` and `gg.utils` answer."""

from typing import Any

import numpy as np

from ggnet.errors import ArgumentError
from ggnet.layers.symbolic import Symbol
from ggnet.utils import clear_session

__all__ = ["clear_session", "is_float_dtype", "is_int_dtype", "is_keras_tensor", "standardize_dtype"]


def is_keras_tensor(x: Any) -> bool:
    """Whether `x` is a symbolic tensor of a functional model."""
    return isinstance(x, Symbol)


def standardize_dtype(dtype: Any) -> str:
    """The name of the type `dtype`. None and Python's float are "float32", and its int is "int32"."""
    for name, spellings in {"float32": (None, float), "int32": (int,), "string": (str,)}.items():
        if any(dtype is one for one in spellings):
            return name
    if isinstance(dtype, str) and dtype in ("bfloat16", "string"):
        return dtype
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        raise ArgumentError(f"{dtype!r:.100} is not a type.") from None


def is_float_dtype(dtype: Any) -> bool:
    """Whether `dtype` is a type of floats."""
    return "float" in standardize_dtype(dtype)


def is_int_dtype(dtype: Any) -> bool:
    """Whether `dtype` is a type of integers, with or without a sign."""
    return "int" in standardize_dtype(dtype)
