"""Models: `Sequential`, the functional `Model`, and `load_model`."""

from ggnet.models.model import Model, clone_model, load_model
from ggnet.models.sequential import Sequential

__all__ = ["Model", "Sequential", "clone_model", "load_model"]
