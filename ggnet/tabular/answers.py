"""Predictions for a frame of plain numbers, where a program written for Keras expects an array."""

from typing import Any

import pandas as pd

from ggnet.base.warning import warn


def _of_array(name: str) -> Any:
    return property(lambda frame: getattr(frame.to_numpy(), name))


class Answer(pd.DataFrame):
    """A DataFrame that also does those things of an array that a DataFrame would refuse."""

    @property
    def _constructor(self) -> type["Answer"]:
        return Answer

    argmax, argmin, flatten, ravel, reshape, tolist = map(
        _of_array, ["argmax", "argmin", "flatten", "ravel", "reshape", "tolist"]
    )

    def __getitem__(self, key: Any) -> Any:
        is_number = pd.api.types.is_integer(key)
        if (is_number or isinstance(key, tuple)) and not (pd.api.types.is_hashable(key) and key in self.columns):
            return self.to_numpy()[key]
        if is_number and self.shape[1] > 1:
            warn(
                f"Predictions for a DataFrame are a DataFrame, so [{key}] is a column, where in Keras it is a row. "
                f"Write .iloc[{key}] for the row, or .loc[:, {key}] for the column."
            )
        return super().__getitem__(key)
