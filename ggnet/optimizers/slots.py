"""What an optimizer has counted and gathered."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ggnet.graph.variable import Variable
from ggnet.optimizers import rates, updates
from ggnet.tracing.compiled import Compiled


@dataclass
class OptimizerState:
    #: Batches, which under accumulation are more than the updates.
    steps: int = 0
    slots: dict[Variable, dict[str, Variable]] = field(default_factory=dict)
    undecayed: list[Variable] = field(default_factory=list)
    undecayed_names: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        #: The variables that it was built for, with their places; and the slots that a subclass has asked for.
        self.known: dict[Variable, int] = {}
        self.handed_out: dict[Variable, list[str]] = {}
        #: All the variables that a subclass has made, in order.
        self.made: list[Variable] = []
        #: The weights that have traded places with their moving averages.
        self.swapped: list[Variable] = []
        #: The largest rate of the run that is under way.
        self.fed_rate = 0.0
        #: A user's schedule, and whether it can be traced.
        self.verdict: tuple[Any, bool] = None, False

    @functools.cached_property
    def peek(self) -> Compiled:
        return Compiled(rates.peek)

    @functools.cached_property
    def apply(self) -> Compiled:
        return Compiled(updates.apply)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, Compiled)}

    def __setstate__(self, values: dict[str, Any]) -> None:
        self.__post_init__()
        vars(self).update(values)

    def idle_totals(self, trained: Mapping[Variable, Any]) -> list[Variable]:
        """The accumulators of weights that are frozen now. They are cleared too, or unfreezing would apply them."""
        return [own["accumulator"] for x, own in self.slots.items() if "accumulator" in own and x not in trained]
