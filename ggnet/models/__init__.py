"""Models: `Sequential`, the functional `Model`, and `load_model`."""

from ggnet.models.model import Model, clone_model, load_model
from ggnet.models.sequential import Sequential
from ggnet.streaming.stream import Stream, StreamSnapshot

__all__ = ["Model", "Sequential", "Stream", "StreamSnapshot", "clone_model", "load_model"]
