"""Code that runs at set points of `fit`."""

from ggnet.callbacks.callback import Callback, LambdaCallback, LearningRateScheduler
from ggnet.callbacks.monitoring import EarlyStopping, ReduceLROnPlateau
from ggnet.callbacks.pruning import BlockPruning
from ggnet.callbacks.swapping import SwapEMAWeights
from ggnet.callbacks.writers import CSVLogger, ModelCheckpoint

__all__ = [
    "BlockPruning", "CSVLogger", "Callback", "EarlyStopping", "LambdaCallback", "LearningRateScheduler",
    "ModelCheckpoint", "ReduceLROnPlateau", "SwapEMAWeights",
]  # fmt: skip
