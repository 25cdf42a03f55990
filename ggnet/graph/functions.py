"""Every function on tensors, under one name. `gg.ops` publishes these."""

from ggnet.graph.arithmetic import *
from ggnet.graph.arithmetic import floor_divide as floor_divide
from ggnet.graph.arithmetic import mod as mod
from ggnet.graph.casts import *
from ggnet.graph.indexing import *
from ggnet.graph.nonlinear import *
from ggnet.graph.shaping import *
