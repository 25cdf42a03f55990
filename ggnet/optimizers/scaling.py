"""Keras's wrapper for training in float16."""

from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Count, OptionalText, Positive
from ggnet.base.configurable import Configurable, fields_of
from ggnet.graph.state import Stateful
from ggnet.optimizers.optimizer import Optimizer


class LossScaleOptimizer(Configurable, Stateful):
    """Passes everything on to `inner_optimizer`, since gradients in float32 need no scaling.

    `compile` takes the inner one. A gradient that is not finite raises, where Keras would skip the step.
    """

    inner_optimizer: Annotated[Optimizer, checks.instance_of(Optimizer, "an optimizer such as Adam()")]
    """The optimizer that does the work."""
    initial_scale: Positive = 2.0**15
    """Ignored."""
    dynamic_growth_steps: Count = 2000
    """Ignored."""
    name: OptionalText = None
    """A label, which changes nothing."""

    _family = "optimizer"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner_optimizer":
            raise AttributeError(name)
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in fields_of(type(self)):
            super().__setattr__(name, value)
        else:
            setattr(self.inner_optimizer, name, value)
