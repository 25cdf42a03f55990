"""Image files, as in `gg.utils`."""

from ggnet.base import later
from ggnet.data.image_files import array_to_img, img_to_array, load_img, save_img, smart_resize

__all__ = ["array_to_img", "img_to_array", "load_img", "save_img", "smart_resize"]

later.serve(globals())
