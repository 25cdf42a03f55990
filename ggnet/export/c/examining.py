"""What in a model's graph has no C form."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.errors import GgnetError
from ggnet.export.c.interface import Ends
from ggnet.export.subject import Subject
from ggnet.graph import functions as f
from ggnet.graph.axes import Follower, Mixed, Place
from ggnet.graph.control import in_brief
from ggnet.graph.dtypes import EXACT
from ggnet.graph.noise import FEED
from ggnet.graph.tensor import Shape, Tensor, ancestors, placeholder
from ggnet.tracing.function import evaluate

_ROWS, _TRIED_ROWS = 1009, 3


class _Rows(Follower):
    """It notes each layer that may mix the rows, and goes on."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__(_ROWS, in_brief)
        self.places |= dict.fromkeys(inputs, Place(0))
        self.suspects: list[str] = []

    def follow(self, y: Tensor) -> Place | None:
        try:
            return super().follow(y)
        except Mixed:
            self.suspects.append(y.scope)
            return Place(y.shape.index(_ROWS)) if _ROWS in y.shape else None


def _rows_agree(ends: Ends, shapes: Sequence[Shape]) -> bool:
    """No axis rule shows that a row indexes only into itself, as in `take_along_axis`. Made-up rows do."""

    def outputs(x: Sequence[Any], rows: Any) -> Any:
        return evaluate(lambda: ends.run([f.cast(one[rows], dtype) for one, dtype in zip(x, ends.dtypes, strict=True)]))

    numbers = [np.random.default_rng(0).normal(size=(_TRIED_ROWS, *shape)) for shape in shapes]
    # If those are no valid ids, 0 and 1 are.
    for x in (numbers, [(one > 0) * 1.0 for one in numbers]):
        with contextlib.suppress(GgnetError, ValueError):
            alone = map(np.concatenate, zip(*(outputs(x, [row]) for row in range(_TRIED_ROWS)), strict=True))
            pairs = [np.nan_to_num([a, b]) for a, b in zip(alone, outputs(x, ...), strict=True)]
            return all(np.abs(a - b).max() <= 1e-4 * np.abs(b).max() for a, b in pairs)
    return False


def examine(subject: Subject, ends: Ends, length: int) -> set[Tensor]:
    """Notes the refusals. Gives the tensors that a prediction needs."""
    shapes = [tuple(size or length for size in shape) for shape in ends.shapes]

    def traced(rows: int) -> tuple[list[Tensor], list[Tensor], list[Any]]:
        inputs = [placeholder((rows, *shape), dtype) for shape, dtype in zip(shapes, ends.dtypes, strict=True)]
        with subject.tracing().active() as current:
            return inputs, ends.run(inputs), current.checks

    try:
        _, outputs, checks = traced(1)
    except Exception:
        # It has been refused already, or will be for its free length.
        if subject.refusals or any(None in shape for shape in ends.shapes):
            return set()
        raise
    used = ancestors(outputs)
    for noise in (x for x in used if x.op is FEED):
        subject.refuse(noise.scope, "draws random numbers. The C code only predicts, and has none.")
    for check in (one for one in checks if one.limit > EXACT):
        subject.refusals.append(f"The {check.what} go past {EXACT:,}, and the C code holds an id in a float.")
    # A model that takes only one row cannot mix several.
    with contextlib.suppress(Exception):
        inputs, many, _ = traced(_ROWS)
        rows = _Rows(inputs)
        for y in many:
            rows.reach(y)
        for scope in () if not rows.suspects or _rows_agree(ends, shapes) else rows.suspects:
            subject.refuse(scope, "works across the rows of a batch, and the C code runs one row.")
    return set(used)
