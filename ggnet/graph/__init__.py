"""Tensors in NumPy axis order, the ops on them, and autodiff. Nothing here computes."""

from ggnet.graph import functions
from ggnet.graph.tensor import Tensor

# Operators call functions, which are written on tensors; this closes the circle.
Tensor.functions = functions
