"""The graph functions that load on first use. Importing this module publishes them."""

from ggnet.graph import alignment, sliding
from ggnet.graph.image import colours, filtering, sizing, warping
from ggnet.graph.library import (
    arranging,
    bitwise,
    fourier,
    gating,
    linear_algebra,
    making,
    neural,
    ordering,
    picking,
    pointwise,
    products,
    scattering,
    summaries,
    transcendental,
)
from ggnet.layers.operation import enter
from ggnet.tracing import mapping

enter(pointwise, transcendental, bitwise, gating, making, arranging, picking, ordering, scattering, summaries, products)
enter(fourier, linear_algebra, neural, sliding, alignment, mapping)
enter(colours, filtering, sizing, warping, namespace="image")
