"""Pretrained models from the Hugging Face hub, a folder or a file of llama.cpp's."""

from typing import TYPE_CHECKING

from ggnet.base import later

__all__: list[str] = []

if TYPE_CHECKING:
    from ggnet.pretrained.importing import *
    from ggnet.pretrained.kinds import *
    from ggnet.pretrained.llama_export import *

later.serve(globals(), "ggnet.pretrained.importing", "ggnet.pretrained.kinds", "ggnet.pretrained.llama_export")
