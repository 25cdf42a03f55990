"""Code that runs at set points of `fit`, `evaluate` and `predict`."""

from typing import TYPE_CHECKING

from ggnet.base import later
from ggnet.callbacks.callback import Callback, LambdaCallback, LearningRateScheduler
from ggnet.callbacks.monitoring import EarlyStopping, ReduceLROnPlateau

if TYPE_CHECKING:
    from ggnet.callbacks.boards import *  # noqa: F403
    from ggnet.callbacks.pruning import *  # noqa: F403
    from ggnet.callbacks.recovery import *  # noqa: F403
    from ggnet.callbacks.reporting import *  # noqa: F403
    from ggnet.callbacks.swapping import *  # noqa: F403
    from ggnet.callbacks.writers import *  # noqa: F403

__all__ = ["Callback", "EarlyStopping", "LambdaCallback", "LearningRateScheduler", "ReduceLROnPlateau"]

later.serve(globals(), *(f"ggnet.callbacks.{x}" for x in "writers pruning swapping boards recovery reporting".split()))
