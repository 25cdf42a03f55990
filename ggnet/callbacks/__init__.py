"""Code that runs at set points of `fit`."""

from ggnet.callbacks.callback import Callback, LambdaCallback, LearningRateScheduler
from ggnet.callbacks.files import CSVLogger, ModelCheckpoint
from ggnet.callbacks.monitoring import EarlyStopping, ReduceLROnPlateau

__all__ = [
    "CSVLogger", "Callback", "EarlyStopping", "LambdaCallback", "LearningRateScheduler", "ModelCheckpoint",
    "ReduceLROnPlateau",
]  # fmt: skip
