"""What a compiled model offers to the C program around it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ggnet.export.c import text
from ggnet.export.c.constants import Weights
from ggnet.export.c.flattening import End, Flat
from ggnet.graph.tensor import Shape

_OWN = "state array arrays reset run frame ok not_finite bad_id bad_length has_frame h".split()
_PORT_MACROS = "SIZE LENGTH FRAME_SIZE MAX_FRAMES".split()


class Port(NamedTuple):
    """An input or an output."""

    end: End
    #: Of the parameter, and in upper case of its macros.
    name: str
    #: Without the batch. For a sequence that goes frame by frame, also without the time.
    shape: Shape
    is_sequence: bool = False
    #: A sequence's frames in all, where that is fixed.
    length: int | None = None
    #: The most frames that a sequence gives in one call.
    most: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Interface(NamedTuple):
    name: str
    inputs: list[Port]
    outputs: list[Port]
    #: The statements that run the model: on one frame, unless there is a `why_no_frames`.
    body: str
    #: The lengths of the state's arrays.
    scratch: int
    memory: int = 0
    counters: int = 0
    #: Whether a frame that is refused may have changed the state.
    fails_late: bool = False
    why_no_frames: str = ""

    @property
    def takes_length(self) -> bool:
        return any(port.is_sequence and port.length is None for port in self.inputs)

    def parameters(self, names: Sequence[str] | None = None, length: bool = False) -> str:
        names = names or [port.name for port in (*self.inputs, *self.outputs)]
        inputs = [f"const float *{name}" for name in names[: len(self.inputs)]]
        outputs = [f"float *{name}" for name in names[len(self.inputs) :]]
        return ", ".join([f"{self.name}_state *state", *inputs, *["int length"] * length, *outputs])


def claim_names(flat: Flat, name: str, weights: Weights) -> tuple[list[str], list[str]]:
    """Store the layers' matrices, and give the names of the inputs and of the outputs."""
    for end in _OWN:
        weights.names.claim(f"{name}_{end}")

    def names_of(ends: Sequence[End], kind: str) -> list[str]:
        stems = [f"{kind}_{text.identifier(end.name, 'x').lower()}" for end in ends] if len(ends) > 1 else [kind]
        return [weights.names.claim(stem, [f"{name}_{{}}_{end}" for end in _PORT_MACROS]) for stem in stems]

    inputs, outputs = names_of(flat.inputs, "input"), names_of(flat.outputs, "output")
    weights.add_layers(flat.paths, name)
    return inputs, outputs
