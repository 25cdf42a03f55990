"""Keras's older places for some functions of `gg.utils`."""

from ggnet.base import later
from ggnet.data.media import image_dataset_from_directory, text_dataset_from_directory
from ggnet.data.preparing import timeseries_dataset_from_array
from ggnet.preprocessing import image, sequence

__all__ = [
    "image", "image_dataset_from_directory", "sequence", "text_dataset_from_directory",
    "timeseries_dataset_from_array",
]  # fmt: skip

later.serve(globals())
