"""Mixed policies are accepted, with a warning. ggnet still computes in float32, so no loss needs scaling."""

from ggnet.base.policies import DTypePolicy
from ggnet.config import dtype_policy, set_dtype_policy

__all__ = ["DTypePolicy", "Policy", "dtype_policy", "global_policy", "set_dtype_policy", "set_global_policy"]

Policy, global_policy, set_global_policy = DTypePolicy, dtype_policy, set_dtype_policy
