"""The file's inputs, and the ops that turn each into the floats or integers of the graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet.export.onnx.builder import Builder, text
from ggnet.export.onnx.translating import held
from ggnet.graph.dtypes import BOOL, FLOAT, INT, STRING
from ggnet.layers.symbolic import OpenShape
from ggnet.tabular.columns import label_of
from ggnet.tabular.in_ops import Column
from ggnet.tabular.readers import key_of

#: The first that has RegexFullMatch.
REGEX_OPSET = 20
#: Past this many, a pattern of levels outgrows what run times compile.
_MOST_FOLDED = 2000


class Input(NamedTuple):
    name: str
    shape: OpenShape
    #: The file's.
    dtype: Any
    #: Those of its placeholders, and the ops from the file's input to them.
    parts: Sequence[str]
    convert: Callable[[Builder, str], Sequence[str]] = lambda op, name: [name]


def array_input(name: str, shape: OpenShape, dtype: str) -> Input:
    if dtype == BOOL:
        return Input(name, shape, bool, [FLOAT], lambda op, name: [op.cast(name, np.float32)])
    return Input(name, shape, held(dtype), [dtype if dtype in (INT, STRING) else FLOAT])


def _folded(op: Builder, name: str, column: Column) -> str:
    """A level's code, whatever its case and the spaces around it. One pattern finds each bit of the code plus 2."""
    spelt = {key_of(level): (code + 2, str(label_of(level)).strip()) for code, level in enumerate(column.levels)}
    spelt |= {"": (1, "")}
    total: Any = -2
    for bit in (1 << n for n in range((len(column.levels) + 1).bit_length())):
        texts = ("".join(f"\\x{{{ord(x):x}}}" for x in text(level)) for code, level in spelt.values() if code & bit)
        if choices := [f"(?:{one})" for one in texts]:
            found = op("RegexFullMatch", name, pattern=rf"(?i)[\s\pZ]*(?:{'|'.join(choices)})[\s\pZ]*")
            total = op("Add", op("Where", found, bit, 0), total)
    return str(total)


def column_input(column: Column, opset: int) -> Input:
    def codes(op: Builder, name: str) -> list[str]:
        table = {"": -1} | {text(label_of(level)): code for code, level in enumerate(column.levels)}
        pairs = {"keys_strings": list(table), "values_int64s": list(table.values())}
        exact = op.cast(op("LabelEncoder", name, domain="ai.onnx.ml", **pairs, default_int64=-2), np.float32)
        if not column.folds or opset < REGEX_OPSET or len(table) > _MOST_FOLDED:
            return [exact]
        return [op("Where", op("Equal", exact, -2), _folded(op, name, column), exact)]

    def halves(op: Builder, name: str) -> list[str]:
        near = op.cast(name, np.float32)
        return [near, op.cast(op("Sub", name, op.cast(near, float)), np.float32)]

    if column.kind == "text":
        return Input(column.name, (None,), object, [FLOAT], codes)
    return Input(column.name, (None,), float, [FLOAT, FLOAT], halves)
