"""Padding, as in `gg.utils`."""

from ggnet.base import later
from ggnet.data.preparing import pad_sequences

__all__ = ["pad_sequences"]

later.serve(globals())
