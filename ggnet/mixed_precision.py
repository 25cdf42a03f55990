"""Mixed policies are accepted, with a warning. ggnet still computes in float32, so no loss needs scaling."""

from ggnet.base import later
from ggnet.base.policies import DTypePolicy
from ggnet.config import dtype_policy, set_dtype_policy
from ggnet.optimizers import LossScaleOptimizer

__all__ = [
    "DTypePolicy", "LossScaleOptimizer", "Policy", "dtype_policy", "global_policy", "set_dtype_policy",
    "set_global_policy",
]  # fmt: skip

Policy, global_policy, set_global_policy = DTypePolicy, dtype_policy, set_dtype_policy


later.serve(globals())
