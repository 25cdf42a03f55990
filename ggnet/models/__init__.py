"""Models: `Sequential`, the functional `Model`, and `load_model`."""

from typing import TYPE_CHECKING

from ggnet.base import later
from ggnet.models.model import Model, load_model, save_model
from ggnet.models.sequential import Sequential

if TYPE_CHECKING:
    from ggnet.models.cloning import *  # noqa: F403
    from ggnet.streaming.stream import *  # noqa: F403

__all__ = ["Model", "Sequential", "load_model", "save_model"]

later.serve(globals(), "ggnet.models.cloning", "ggnet.streaming.stream")
