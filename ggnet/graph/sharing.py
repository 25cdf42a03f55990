"""What a graph needs when other processes hold the rest of its batch."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.dtypes import FLOAT
from ggnet.graph.tensor import PLACEHOLDER, Array, Op, Tensor, ancestors, placeholder
from ggnet.graph.variable import TOTAL, Ledger, Variable

#: The run stops here, and `call` changes the values in place. It is its own transpose.
EXCHANGE = Op("exchange", lambda y, g: [y.on([g])])


class Sharing:
    """This process has a `share` of the rows. `add_up` sums an array over all processes, in place.

    Without it, the graph is only surveyed. `degrees` has, for each loss that is differentiated, 0 for a mean over the
    rows and 1 for a sum.
    """

    def __init__(
        self, share: float = 1, add_up: Callable[[Array], None] | None = None, degrees: Iterable[int] = ()
    ) -> None:
        self.share, self._add_up = share, add_up
        self._degrees: Iterator[int] = itertools.chain(degrees, itertools.repeat(0))
        self.losses: list[Tensor] = []

    def pooled(self, values: Sequence[Tensor], degrees: Sequence[int]) -> list[Tensor]:
        """Each one's mean over the processes for the degree 0, and its sum for 1."""
        if (add_up := self._add_up) is None or not values:
            return [placeholder(x.shape) for x in values]
        sizes = [x.size for x in values]
        weights = [self.share and self.share ** (1 - degree) for degree in degrees]
        ends = list(itertools.accumulate(sizes, initial=0))

        def call(flat: Array) -> None:
            for weight, (start, stop) in zip(weights, itertools.pairwise(ends), strict=True):
                # A process with no rows has run one that is not its own.
                flat[start:stop] = weight and flat[start:stop] * weight
            add_up(flat)

        flat = Tensor(EXCHANGE, [f.concatenate([f.reshape(p.as_float(x), -1) for x in values])], ends[-1:], call=call)
        return [p.reshape(part, x.shape) for part, x in zip(p.split(flat, sizes, 0), values, strict=True)]

    def gradients(self, loss: Tensor, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The loss and the gradients that one process would find on the whole batch."""
        self.losses.append(loss)
        return self.pooled([loss, *gradients], [next(self._degrees)] * (1 + len(gradients)))

    @staticmethod
    def own(values: Sequence[Tensor]) -> set[Tensor]:
        """The tensors behind `values` that may differ from process to process."""
        found = set(trace.current().noise)
        for x in ancestors(values):
            if x.op is PLACEHOLDER or (x.op is not EXCHANGE and not found.isdisjoint(x.inputs)):
                found.add(x)
        return found

    def agreed(self, values: Sequence[Tensor]) -> list[Tensor]:
        """The values, with the mean in place of each that may differ."""
        own = self.own(values)
        differing = [x for x in values if x in own]
        means = dict(zip(differing, self.pooled(differing, [0] * len(differing)), strict=True))
        return [means.get(x, x) for x in values]

    def settle(self, variables: Sequence[Variable], means: Sequence[Tensor] = ()) -> list[Tensor]:
        """At the end of a trace, gives these variables the same value everywhere. Returns the pooled `means`."""
        updates = trace.current().updates
        own = self.own([updates[x] for x in variables])
        moved = [x for x in variables if x.role == TOTAL or (updates[x] in own and not isinstance(x, Ledger))]
        # The changes are pooled, not the values: the shares add up to 1 only within rounding.
        # Unlike other ops, a primitive reads the variable's old value.
        changes = [p.binary("subtract", p.as_float(updates[x]), p.as_float(x)) for x in moved]
        pooled = self.pooled([*changes, *means], [int(x.role == TOTAL) for x in moved] + [0] * len(means))
        for variable, change in zip(moved, pooled, strict=False):
            value = p.binary("add", p.as_float(variable), change)
            variable.assign(value if variable.dtype == FLOAT else f.floor(value + 0.5))
        return pooled[len(moved) :]
