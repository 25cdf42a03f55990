"""The one way in which steps pass from one `Time` to another: each new step reads a window of the old ones.

That serves convolution and pooling, padding and cropping, and branches that wait for each other.
"""

import math
from typing import NamedTuple

import numpy as np

from ggnet.graph import functions as f
from ggnet.graph.axes import Place
from ggnet.graph.tensor import Shape, Tensor
from ggnet.streaming.clocks import Time, ticks


class Reach(NamedTuple):
    """Step n reads `extent` positions from `n * stride - lead` on, or of those every `gap`-th."""

    extent: int = 1
    stride: int = 1
    lead: int = 0
    gap: int = 1
    #: What lies before the first position and after the last.
    fill: float = 0.0


class Read(NamedTuple):
    """The placeholder `window` stands for the positions of `source` that some steps of `time` read."""

    window: Tensor
    time: Time
    source: Tensor
    origin: Time
    place: Place
    #: The positions in a step of the `origin`.
    times: int
    reach: Reach

    @property
    def unit(self) -> Shape:
        """The shape of one position: all that lies before the time axis, and all that lies after it."""
        shape, (axis, span) = self.source.shape, self.place
        inner = span // self.times * math.prod(shape[axis + 1 :])
        return self.source.size // (inner * self.times * self.origin.steps), 1, inner

    def by_position(self, x: Tensor) -> Tensor:
        return f.reshape(x, (self.unit[0], -1, self.unit[2]))

    def kept(self, ahead: int = 0) -> int:
        """The most positions that have come and are yet to be read, once `ahead` more steps are fed."""
        fed, (extent, stride, lead, *_) = ticks(self.origin.ready, self.time.ready), self.reach
        first = np.maximum(self.time.ready(fed) * stride - lead, 0)
        return max(int((self.times * self.origin.ready(fed + ahead) - first).max()), extent - 1 + ahead)
