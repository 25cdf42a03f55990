"""The types of tensors' values. Arithmetic is in float32 or int32: a bool counts as 0 or 1, and a half is widened."""

from typing import Any

import numpy as np

from ggnet.base import checks

FLOAT, INT, BOOL = "float32", "int32", "bool"
#: Only a model's inputs have it, and only layers on the host read it.
STRING = "string"
#: float32 holds every whole number up to this one.
EXACT = 2**24
#: Narrower and unsigned integers are held as int32, and so wrap later than in Keras.
AS_IN_KERAS = None, FLOAT, INT, BOOL, "float16", "bfloat16", "float64", "int64"


def declared(value: Any) -> str:
    """The check for a `dtype` argument."""
    return "bfloat16" if str(value) == "bfloat16" else checks.numeric_type(value)


def held_as(dtype: Any, owner: str = "ops") -> str:
    """The tensor type for any of NumPy's."""
    name: str = checks.checked(owner, "dtype", dtype or FLOAT, declared)
    return name if name in (BOOL, "float16", "bfloat16") else FLOAT if np.dtype(name).kind == "f" else INT


def declared_or_string(value: Any) -> str:
    """The check for the `dtype` of an input. TensorFlow's types are known by their names."""
    value = value.name if hasattr(value, "as_numpy_dtype") else value
    is_text = value in (STRING, "str") if isinstance(value, str) else value is str
    return STRING if is_text else declared(value)


def input_held_as(dtype: Any) -> str:
    return STRING if dtype == STRING else held_as(dtype)


def common(*dtypes: str) -> str:
    """The type that holds values of all these."""
    return dtypes[0] if len(set(dtypes)) == 1 else INT if {*dtypes} == {INT, BOOL} else FLOAT


def of_arithmetic(*dtypes: str) -> str:
    return INT if common(*dtypes) == INT else FLOAT


def handed_out(dtype: str) -> str:
    """The type of a tensor's array. Truth is 1.0, and NumPy has no bfloat16."""
    return dtype if dtype in (INT, "float16") else FLOAT
