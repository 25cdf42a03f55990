"""Keras's older places for some functions of `gg.utils`, and the older tools that `tensorflow.keras` still has."""

from ggnet.base import later
from ggnet.data.media import image_dataset_from_directory, text_dataset_from_directory
from ggnet.data.preparing import timeseries_dataset_from_array
from ggnet.preprocessing import image, sequence, text

__all__ = [
    "image", "image_dataset_from_directory", "sequence", "text", "text_dataset_from_directory",
    "timeseries_dataset_from_array",
]  # fmt: skip

later.serve(globals())
