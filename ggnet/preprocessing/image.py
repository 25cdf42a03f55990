"""Image files, as in `gg.utils`, and batches of randomly changed images."""

from ggnet.base import later
from ggnet.data.image_files import array_to_img, img_to_array, load_img, save_img, smart_resize
from ggnet.preprocessing.flows import ImageDataGenerator

__all__ = ["ImageDataGenerator", "array_to_img", "img_to_array", "load_img", "save_img", "smart_resize"]

later.serve(globals())
