"""Every function on tensors, under one name. `gg.ops` publishes these."""

from ggnet.graph.activations import *
from ggnet.graph.arithmetic import *
from ggnet.graph.shaping import *
