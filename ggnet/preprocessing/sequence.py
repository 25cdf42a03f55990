"""Padding, as in `gg.utils`, and windows of a series."""

from ggnet.base import later
from ggnet.data.preparing import pad_sequences
from ggnet.preprocessing.windowing import TimeseriesGenerator

__all__ = ["TimeseriesGenerator", "pad_sequences"]

later.serve(globals())
