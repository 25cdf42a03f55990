"""Plain values whose large arrays go into tensors, and not into the document."""

from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.base.codec import Decoder, Encoder
from ggnet.graph.tensor import Array

_MOST_IN_DOCUMENT = 64


def shelved(value: Any) -> tuple[Any, dict[str, Any]]:
    """Each tensor has an array's bytes, filled up with zeros to whole 64-bit integers."""
    tensors = dict[str, Array]()

    class Shelving(Encoder):
        def __call__(self, value: Any) -> Any:
            if not isinstance(value, np.ndarray) or value.size <= _MOST_IN_DOCUMENT:
                return super().__call__(value)
            raw = value.ravel().view(np.uint8)
            tensors[name := str(len(tensors))] = np.pad(raw, (0, -len(raw) % 8)).view(np.int64)
            return {"tensor": name, "dtype": value.dtype.name, "shape": value.shape}

    return Shelving()(value), tensors


def unshelved(data: Any, tensors: dict[str, Array]) -> Any:
    class Unshelving(Decoder):
        def __call__(self, data: Any) -> Any:
            if not (isinstance(data, dict) and "tensor" in data):
                return super().__call__(data)
            values = tensors[data["tensor"]].view(checks.checked("load", "dtype", data["dtype"], checks.numeric_type))
            return values[: np.prod(data["shape"])].reshape(data["shape"])

    return Unshelving()(data)
