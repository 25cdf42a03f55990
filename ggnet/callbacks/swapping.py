"""Scoring and saving the moving average of the weights while training goes on."""

from typing import Any

from ggnet.base.checks import Flag
from ggnet.callbacks.callback import Callback
from ggnet.errors import ArgumentError
from ggnet.optimizers import averages
from ggnet.optimizers.optimizer import optimizer_state

__all__ = ["SwapEMAWeights"]


class SwapEMAWeights(Callback):
    """Puts the optimizer's averages in place of the weights for each validation. It needs `use_ema=True`."""

    swap_on_epoch: Flag = False
    """Whether the callbacks after it, such as a `ModelCheckpoint`, also see the averages at the end of each epoch."""

    def _show(self, averaged: bool) -> None:
        if not getattr(self.model.optimizer, "use_ema", False):
            raise ArgumentError("SwapEMAWeights needs a model whose optimizer has use_ema=True.")
        averages.show(self.model.optimizer, averaged)
        if self._kept_counts is not None:
            self._kept_counts["SwapEMAWeights"] = {"is_swapped": int(averaged)}

    def _resume(self, logs: dict[str, Any]) -> None:
        # A checkpoint may hold the averages as its weights, and the weights as its averages.
        state = optimizer_state(self.model.optimizer)
        if self._kept_counts.get("SwapEMAWeights", {}).get("is_swapped") and not state.swapped:
            state.swapped = self.model.trainable_weights

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._show(False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._show(self.swap_on_epoch)

    def on_test_begin(self, logs: Any = None) -> None:
        self._show(True)

    def on_test_end(self, logs: Any = None) -> None:
        self._show(False)

    on_predict_begin, on_predict_end, on_train_end = on_test_begin, on_test_end, on_test_end
