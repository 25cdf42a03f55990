"""Code that runs at set points of `fit`, `evaluate` and `predict`."""

from typing import TYPE_CHECKING

from ggnet.base import later
from ggnet.callbacks.callback import Callback, LambdaCallback, LearningRateScheduler
from ggnet.callbacks.monitoring import EarlyStopping, ReduceLROnPlateau
from ggnet.callbacks.pruning import BlockPruning
from ggnet.callbacks.swapping import SwapEMAWeights
from ggnet.callbacks.writers import CSVLogger, ModelCheckpoint

if TYPE_CHECKING:
    from ggnet.callbacks.boards import *  # noqa: F403
    from ggnet.callbacks.recovery import *  # noqa: F403
    from ggnet.callbacks.reporting import *  # noqa: F403

__all__ = [
    "BlockPruning", "CSVLogger", "Callback", "EarlyStopping", "LambdaCallback", "LearningRateScheduler",
    "ModelCheckpoint", "ReduceLROnPlateau", "SwapEMAWeights",
]  # fmt: skip

later.serve(globals(), "ggnet.callbacks.boards", "ggnet.callbacks.recovery", "ggnet.callbacks.reporting")
