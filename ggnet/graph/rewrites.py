"""Copies of a graph with some nodes replaced: how a backend or an exporter chooses forms, and fuses ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ggnet.graph import composites, trace
from ggnet.graph.primitives import BINARY, UNARY
from ggnet.graph.tensor import OUTPUT, Tensor, ancestors

#: By the name of an op, or of an elementwise function: from its arguments to an equal, or to None to decline.
Forms = Mapping[str, Callable[..., Any]]


class Rewriter:
    """`rule` gets each node on its new inputs, and gives what takes its place or None. That is rewritten in turn.

    Every node is copied, so the order of creation stays the order to compute in.
    """

    def __init__(self, rule: Callable[[Tensor], Any] = composites.expanded) -> None:
        self._rule = rule
        #: What each tensor has become.
        self.new: dict[Tensor, Any] = {}

    def __call__(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        # In a trace of its own, where no variable reads as the value that it was assigned.
        with trace.Trace().active():
            return self._rewritten(outputs)

    def _rewritten(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        for node in ancestors(outputs, self.new):
            self.visit(node)
        return [self.new[y] for y in outputs]

    def visit(self, node: Tensor) -> None:
        new = self.new
        inputs = [new[x] for x in node.inputs]
        if node.op is OUTPUT and isinstance(inputs[0], list):
            new[node] = inputs[0][node.attrs["index"]]
            return
        made = node.on(inputs) if inputs else node
        result = trace.in_scope(node.scope, self._rule, made)
        new[made] = made
        if isinstance(result, list):
            new[node] = self._rewritten(result)
        else:
            new[node] = made if result is None else self._rewritten([result])[0]


def in_forms(forms: Forms, otherwise: Callable[[Tensor], Any]) -> Rewriter:
    """Leaves no composite: each node takes its form, or else its definition. `otherwise` is the rule for the rest."""

    def rule(node: Tensor) -> Any:
        op = node.op
        form = forms.get(node.attrs["function"] if op is UNARY or op is BINARY else op.name)
        if form and (result := form(*composites.arguments(node))) is not None:
            return result
        return composites.expanded(node) if op.definition else otherwise(node)

    return Rewriter(rule)
