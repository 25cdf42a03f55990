"""Every function on tensors, under one name. `gg.ops` publishes these."""

from ggnet.graph.arithmetic import *
from ggnet.graph.casts import *
from ggnet.graph.nonlinear import *
from ggnet.graph.shaping import *
