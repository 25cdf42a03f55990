"""The graph functions that load on first use. Importing this module publishes them."""

from ggnet.graph.image import colours, filtering, sizing, warping
from ggnet.graph.library import gating, ordering
from ggnet.layers.operation import enter

enter(gating, ordering)
enter(colours, filtering, sizing, warping, namespace="image")
