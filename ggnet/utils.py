"""Seeds and one-hot labels."""

import random
from typing import TYPE_CHECKING, Any

import numpy as np

from ggnet.base import checks, later, names, seeds
from ggnet.base.machine import require_memory
from ggnet.data.arrays import as_array
from ggnet.errors import ArgumentError
from ggnet.graph.tensor import Array, placeholder
from ggnet.graph.trace import RangeCheck
from ggnet.tracing.function import require_in_range

if TYPE_CHECKING:
    from ggnet.base.custom_objects import *  # noqa: F403
    from ggnet.base.progbar import *  # noqa: F403
    from ggnet.base.serializing import *  # noqa: F403
    from ggnet.data.image_files import *  # noqa: F403
    from ggnet.data.indexed import *  # noqa: F403
    from ggnet.data.media import *  # noqa: F403
    from ggnet.data.pipeline import *  # noqa: F403
    from ggnet.data.preparing import *  # noqa: F403
    from ggnet.datasets.downloads import *  # noqa: F403
    from ggnet.models.diagrams import *  # noqa: F403
    from ggnet.models.feature_space import *  # noqa: F403

__all__ = ["clear_session", "set_random_seed", "to_categorical", "unpack_x_y_sample_weight"]


def set_random_seed(seed: int) -> None:
    """Fixes the initial weights, dropout masks and shuffles of the models made from now on.

    `seed` is a whole number from 0. One seed, thread count and machine give one result, in any process. As in Keras,
    Python's and NumPy's global generators are seeded too; ggnet draws from neither.
    """
    seed = checks.checked("set_random_seed", "seed", seed, checks.natural)
    seeds.reseed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def to_categorical(x: Any, num_classes: int | None = None) -> Array:
    """The integer labels `x` as one-hot float32 rows, along a new last axis.

    That axis has the size `num_classes`, by default the largest label plus 1. A last axis of size 1 in `x` is dropped.

    Example:
        >>> gg.utils.to_categorical([0, 2]).tolist()
        [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    """
    given = np.atleast_1d(x)
    # Some data sets give their labels as strings of digits.
    is_digits = given.dtype.kind in "OU" and all(isinstance(one, str) and one.isdecimal() for one in given.flat)
    labels = as_array(given.astype(float) if is_digits else given, "x")
    labels = labels[..., 0] if labels.ndim > 1 and labels.shape[-1] == 1 else labels
    count = checks.checked("to_categorical", "num_classes", num_classes, checks.optional(checks.count))
    count = count or max(int(labels.max()) + 1, 1)
    require_in_range(labels, RangeCheck(placeholder(()), count, "labels"))
    require_memory(5 * labels.size * count, "The one-hot labels")
    return np.equal(labels.reshape(labels.shape if np.ndim(x) else ())[..., None], np.arange(count)).astype(np.float32)


def clear_session() -> None:
    """Start automatic layer names afresh. Memory needs no such call."""
    names.reset()


def unpack_x_y_sample_weight(data: Any) -> tuple[Any, Any, Any]:
    """The `data` of a `train_step` as `(x, y, sample_weight)`, with None for what it lacks."""
    parts = data if isinstance(data, tuple) else (data,)
    if not 0 < len(parts) <= 3:
        raise ArgumentError(f"`data` must be x, (x,), (x, y) or (x, y, sample_weight), got {len(parts)} items.")
    x, y, sample_weight, *_ = *parts, None, None
    return x, y, sample_weight


later.serve(
    globals(),
    "ggnet.base.custom_objects",
    "ggnet.base.serializing",
    "ggnet.queries",
    "ggnet.base.progbar",
    "ggnet.models.diagrams",
    "ggnet.data.image_files",
    "ggnet.data.indexed",
    "ggnet.data.pipeline",
    "ggnet.data.preparing",
    "ggnet.data.media",
    "ggnet.datasets.downloads",
    "ggnet.models.feature_space",
)
