"""How much a file may declare. docs/keras-files.md lists these."""

import math
from collections.abc import Mapping
from typing import Any

from ggnet.base import tree
from ggnet.errors import FileFormatError
from ggnet.layers.symbolic import OpenShape

#: A compressed member may grow this many times, or to `ALWAYS_UNPACKED` bytes.
MOST_EXPANSION, ALWAYS_UNPACKED = 100, 16 << 20
MOST_JSON_BYTES, MOST_JSON_VALUES, MOST_JSON_CONTAINERS = 256 << 20, 16_000_000, 2_000_000
#: For both JSON and HDF5.
MOST_DEPTH = 100
MOST_HDF5_OBJECTS = 100_000
#: A nested model's calls count once for itself, and again at each use of it. Each further output is a call.
MOST_CALLS = 20_000
MOST_AXES, MOST_SIZE, MOST_ROW = 16, 1 << 24, 1 << 28
MOST_WINDOW = 1 << 14

#: The arguments that building a layer spends time or memory on.
_ARGUMENTS = {
    **dict.fromkeys("units filters input_dim output_dim num_heads key_dim value_dim num_classes".split(), MOST_SIZE),
    **dict.fromkeys("head_dim num_query_heads output_shape output_size projection_dim".split(), MOST_SIZE),
    **dict.fromkeys("max_tokens num_bins num_oov_indices num_tokens vocabulary_size".split(), MOST_SIZE),
    **dict.fromkeys("kernel_size pool_size size num_thresholds".split(), MOST_WINDOW),
}


def check_arguments(arguments: Mapping[str, Any]) -> None:
    for name, most in _ARGUMENTS.items():
        if math.prod(x for x in tree.leaves(arguments.get(name))[:MOST_AXES] if isinstance(x, int)) > most:
            raise FileFormatError(f"`{name}` is {arguments[name]!r:.60}, and the limit is {most:,}.")


def check_calls(count: int) -> None:
    if count > MOST_CALLS:
        raise FileFormatError(f"It has more calls of layers than the limit of {MOST_CALLS:,}.")


def check_shape(shape: OpenShape) -> None:
    sizes = [size or 1 for size in shape[1:]]
    if len(shape) > MOST_AXES:
        raise FileFormatError(f"A tensor has {len(shape)} axes, and the limit is {MOST_AXES}.")
    if max([math.prod(sizes[:-1]), *sizes[-1:]]) > MOST_SIZE or math.prod(sizes) > MOST_ROW:
        raise FileFormatError(
            f"The shape {shape!r:.100} is past the limit of {MOST_SIZE:,} positions or features, "
            f"or of {MOST_ROW:,} values in a row."
        )
