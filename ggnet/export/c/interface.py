"""What a compiled model offers to the C program around it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ggnet.export.c import text
from ggnet.export.subject import Subject
from ggnet.graph import functions as f
from ggnet.graph.dtypes import FLOAT, INT
from ggnet.graph.tensor import Shape, Tensor
from ggnet.layers.symbolic import OpenShape
from ggnet.tabular import columns
from ggnet.tabular.in_ops import Column, EncodedTable, Table, table_of

_OWN = "state array arrays reset run frame flush ok not_finite bad_id bad_length has_frame latency h".split()
_PORT_MACROS = "SIZE LENGTH FRAME_SIZE MAX_FRAMES FLUSH_FRAMES".split()
_DATE = "its whole days since 1970", "the share of that day that has passed"


class Ends:
    """A model's inputs and outputs. That of a table has one of each, whose columns the header lists."""

    def __init__(self, subject: Subject, name: str) -> None:
        self.name, self._subject, specs = name, subject, subject.signature.input_specs
        self.shapes: list[OpenShape] = [spec.shape[1:] for spec in specs]
        self.dtypes = [INT if spec.dtype == INT else FLOAT for spec in specs]
        self.table, self.takes_gaps = table_of(subject.preprocessor, subject.refusals, has_doubles=False), False
        #: What the header says of the input, and of the output.
        self.notes: tuple[list[str], list[str]] = [], []
        if isinstance(self.table, EncodedTable):
            names, width = self.table.input_names(), self.table.encoding.width
            if len(specs) + len(subject.output_names) > 2 or math.prod(filter(None, self.shapes[0])) != width:
                subject.refusals.append(f"It was fitted on a data frame, so it needs one input of shape ({width},).")
            self._describe(self.table, names, "These are its columns, unscaled; true is 1 and false is 0.")
        elif self.table:
            names = [line for column in self.table.columns for line in _meanings(column)]
            self.shapes, self.takes_gaps = [(len(names),)], True
            self._describe(self.table, names, "These are its raw columns. NAN is a gap; true is 1 and false is 0.")

    def _describe(self, table: Table, names: Sequence[str], how: str) -> None:
        start = f"The model was fitted on a data frame. {how}"
        meanings = [f"the probability of {x!r}" for x in table.classes] or table.outputs
        for notes, port, lines in zip(self.notes, ("input", "output"), (names, meanings), strict=True):
            notes += [start] * (port == "input") + [f"{port}[{number}]: {line}" for number, line in enumerate(lines)]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self.table is None:
            return self._subject.predicted(inputs)
        if isinstance(self.table, EncodedTable):
            return [self.table.on_encoded(inputs[0], self._subject.predicted)]
        vectors = iter(f.unstack(inputs[0], 1))
        raw = [[next(vectors) for _ in _meanings(column)] for column in self.table.columns]
        return [self.table.answer(raw, self._subject.predicted)]

    def claim(self, names: text.Names) -> None:
        """Sets `labels`: the names of the inputs' parameters and the outputs', and in upper case of their macros."""
        for end in _OWN:
            names.claim(f"{self.name}_{end}")
        claim = functools.partial(names.claim, forms=[f"{self.name}_{{}}_{end}" for end in _PORT_MACROS])
        self.titles = self._subject.signature.input_names, self._subject.output_names
        self.labels = [
            [claim(f"{kind}_{text.identifier(title, 'x').lower()}" if len(titles) > 1 else kind) for title in titles]
            for kind, titles in zip(("input", "output"), self.titles, strict=True)
        ]


def _meanings(column: Column) -> list[str]:
    if column.kind == "date":
        return [f"{column.name}: {part}" for part in _DATE]
    codes = ", ".join(f"{code} for {columns.label_of(level)!r}" for code, level in enumerate(column.levels))
    return [f"{column.name}: {codes}, and {len(column.levels)} for any other" if codes else column.name]


class Port(NamedTuple):
    """An input or an output."""

    #: Without the batch. For a sequence that goes frame by frame, also without the time.
    shape: Shape
    is_sequence: bool = False
    #: A sequence's frames in all, where that is fixed.
    length: int | None = None
    #: The most frames that a sequence gives in one call, and at its end.
    most: int = 1
    held_back: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Frames(NamedTuple):
    #: The statements that fill `counts` from `fed`.
    clocks: list[str]
    delay: int
    #: The condition that the counts at the end must meet, if any.
    ending: str
    #: The floats that last from one frame to the next.
    memory: int
    #: Whether a frame that is refused may have changed them.
    fails_late: bool


class Interface(NamedTuple):
    ends: Ends
    inputs: list[Port]
    outputs: list[Port]
    #: The statements that run the model: on one frame, if there are `frames`.
    body: str
    scratch: int
    frames: Frames | None = None
    why_no_frames: str = ""

    @property
    def takes_length(self) -> bool:
        return any(port.is_sequence and port.length is None for port in self.inputs)

    def parameters(self, names: Sequence[Sequence[str]] = (), length: bool = False, is_flush: bool = False) -> str:
        inputs, outputs = names or self.ends.labels
        taken = [
            f"const float *{x}"
            for x, port in zip(inputs, self.inputs, strict=True)
            if not (is_flush and port.is_sequence)
        ]
        return ", ".join(
            [f"{self.ends.name}_state *state", *taken, *["int length"] * length, *(f"float *{x}" for x in outputs)]
        )
