"""A model that needs all of its input at once, and the steps that the frame function shares with it."""

from collections.abc import Mapping, Sequence

from ggnet.export.c.code import Code, View
from ggnet.export.c.constants import Weights
from ggnet.export.c.definitions import given, in_c_forms
from ggnet.export.c.interface import Ends, Interface, Port
from ggnet.export.c.loops import Lowering
from ggnet.export.subject import Subject
from ggnet.graph import primitives as p
from ggnet.graph.tensor import Tensor
from ggnet.graph.trace import RangeCheck


class Writer:
    def __init__(self, subject: Subject, weights: Weights) -> None:
        self.subject, self.weights, self.code = subject, weights, Code()

    def require_finite(self, view: View) -> None:
        self.code.require(f"gg_are_finite({view.array}, {view.size})", "gg_not_finite")

    def computed(
        self, outputs: Sequence[Tensor], checks: Sequence[RangeCheck], views: Mapping[Tensor, View]
    ) -> list[View]:
        """Packed views. An id that came as an input is checked before its fraction is dropped."""
        checks = [check for check in checks if check.whole and check.ignore is None]  # the others are a loss's
        sources = [p.unmoved(check.values) for check in checks]
        ids = [x.inputs[0] if x.kind == "trunc" and x.inputs[0] in views else x for x in sources]
        graph = in_c_forms([*ids, *outputs], self.weights)
        results = Lowering(self.code, self.weights, self.subject).run(graph, views)
        for check, view in zip(checks, results, strict=False):
            with self.code.over(view.shape, [view]) as (one,):
                self.code.require(f"gg_is_id({self.code.element(one)}, {check.limit})", "gg_bad_id")
        return results[len(checks) :]


def compile_whole(subject: Subject, ends: Ends, weights: Weights, why_no_frames: str) -> Interface:
    writer, views, inputs = Writer(subject, weights), {}, []
    with subject.tracing().active() as current:
        for number, (shape, dtype) in enumerate(zip(ends.shapes, ends.dtypes, strict=True)):
            floats, x = given((1, *shape), dtype)  # type: ignore[arg-type]
            views[floats] = View.of(f"in{number}", floats.shape)
            inputs.append(x)
        outputs = ends.run(inputs)
    for view in () if ends.takes_gaps else views.values():
        writer.require_finite(view)
    for number, view in enumerate(writer.computed(outputs, current.checks, views)):
        writer.code.copy(View.of(f"out{number}", ()), view)
    ins, outs = ([Port(x.shape[1:]) for x in side] for side in (inputs, outputs))
    return Interface(ends, ins, outs, *writer.code.finish(), None, why_no_frames)
