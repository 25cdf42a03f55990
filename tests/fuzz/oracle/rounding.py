"""Shows how far float32's rounding can move a result, whatever order a sound implementation computes in."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class RandomRounding(TorchDispatchMode):
    """Each result of each op that float32 cannot hold, gradients too, moves by about `size` and is then rounded."""

    def __init__(self, seed, size):
        super().__init__()
        self.generator, self.size = np.random.default_rng(seed), size
        #: The largest finite value that an op gave.
        self.peak = 0.0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        if not op.is_view and "empty" not in op.__name__:
            for x in results if isinstance(results, tuple | list) else [results]:
                if torch.is_tensor(x) and x.dtype == torch.float64 and not x.is_meta and not x._is_zerotensor():
                    self._round(x.detach().numpy())
        return results

    def _round(self, x):
        self.peak = max(self.peak, np.abs(x[np.isfinite(x)]).max(initial=0))
        with np.errstate(all="ignore"):
            moved = (x * (1 + self.size * self.generator.normal(size=x.shape))).astype(np.float32)
            np.copyto(x, moved, where=x.astype(np.float32) != x)
