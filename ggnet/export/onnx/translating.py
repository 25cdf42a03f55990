"""From a graph to ONNX nodes. Each op takes its form, or else its definition."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from ggnet.export.onnx.builder import Builder
from ggnet.export.onnx.zipping import Node, Unlike, zipped
from ggnet.export.subject import Refusal, Subject
from ggnet.graph import composites, trace
from ggnet.graph.dtypes import INT, STRING
from ggnet.graph.tensor import Tensor

#: By an op's name: from the translator, the node and its arguments to the result's name, or to None to decline.
FORMS: dict[str, Callable[..., Any]] = {}
#: Their forms read from the node what may be free among their arguments.
_OPEN = "scan", "resized", "feed"
_UNLIKE = "has other ops at other sizes. Give the input a fixed size, or write a loop over steps with gg.ops.scan."


def form(function: Callable[..., Any]) -> Callable[..., Any]:
    return FORMS.setdefault(function.__name__.rstrip("_"), function)


def held(dtype: str) -> Any:
    """Truth and the halves are floats, as on every device."""
    return {INT: np.int32, STRING: object}.get(dtype, np.float32)


class Translator:
    def __init__(self, subject: Subject, builder: Builder, opset: int) -> None:
        self.subject, self.op, self.newest_opset = subject, builder, opset
        #: The indices that must be in range, where others are clamped.
        self.checked: set[Tensor] = set()
        #: For each table that stands for one of any size: its layer's scope, and its shape.
        self.limits: list[tuple[str, Any]] = []
        self._nodes: dict[Tensor, Node] = {}
        self._names: dict[Node, Any] = {}

    def inner(self) -> Self:
        inner = copy.copy(self)
        inner.op, inner._names = self.op.inner(), dict(self._names)
        return inner

    def given(self, tensors: Sequence[Tensor], name: str) -> None:
        (node,) = zipped([tuple(tensors)], self._nodes)
        self._names[node] = name
        self.op.note(name, node.shape)

    def nodes(self, traces: Iterable[Sequence[Tensor]]) -> list[Node]:
        """Translates what these outputs need."""
        outputs = list(zip(*traces, strict=True))
        for node in zipped(outputs, self._nodes):
            # The others wait for a user, which may take them in another layout, or bring the sizes that they need.
            if node.is_live:
                self.name(node)
        return [self._nodes[tensors[0]] for tensors in outputs]

    def name(self, node: Node) -> Any:
        """Of its result, or a list of them."""
        if node not in self._names:
            outer, self.op.scope = self.op.scope, self.subject.path(node.first.scope) or self.op.scope
            try:
                self._names[node] = name = self._translated(node)
                self.op.note(name, node.shape)
            except (Refusal, Unlike) as error:
                self.subject.refuse(node.first.scope, _UNLIKE if isinstance(error, Unlike) else error)
                count = len(node.attrs.get("shapes", ()))
                self._names[node] = ["refused"] * count if count else "refused"
                self.op.note("refused", node.shape)
            self.op.scope = outer
        return self._names[node]

    def all(self, traces: Iterable[Sequence[Tensor]]) -> list[Node]:
        try:
            return self.nodes(traces)
        except Unlike as error:
            self.subject.refuse(error.scope, _UNLIKE)
            return []

    def _translated(self, node: Node) -> Any:
        op = node.op
        is_alike = not op.definition or op.name in _OPEN or len(set(map(composites.settings, node.tensors))) == 1
        if is_alike and op.name in FORMS and (name := FORMS[op.name](self, node, *node.arguments())) is not None:
            return name
        if not op.definition:
            why = "runs on the host" if op.name == "host" else f"uses the op {op.name!r}"
            raise Refusal(f"{why}, which has no ONNX form. Export a model that starts behind it.")
        return self.written(node, composites.expanded)

    def written(self, node: Node, equal: Callable[[Tensor], Any]) -> Any:
        """The node as other ops."""
        with trace.Trace().active():
            results = [trace.in_scope(x.scope, equal, x) for x in node.tensors]
        if isinstance(results[0], list):
            return list(map(self.name, self.nodes(results)))
        return self.name(self.nodes([y] for y in results)[0])

    def typed(self, node: Node | None, dtype: Any = np.float32) -> Any:
        if node is None or held(node.dtype) == dtype:
            return node and self.name(node)
        if node.is_fixed and node.first.size < 16:
            return node.array().astype(dtype)
        return self.op.cast(self.name(node), dtype)

    def alike(self, y: Node, *inputs: Node) -> list[Any]:
        return list(map(functools.partial(self.typed, dtype=held(y.dtype)), inputs))

    def arranged(self, node: Node, order: Sequence[int]) -> str:
        """Transposed. A weight is stored that way."""
        if node.is_fixed:
            return self.op.stored(node.array().transpose(order), "kernel")
        return self.op("Transpose", self.typed(node), perm=order)
