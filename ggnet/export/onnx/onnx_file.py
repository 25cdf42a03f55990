"""From a model to its ONNX file: the inputs and outputs, and the weights beside it if they are large."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ggnet.backend.process import LOCK
from ggnet.base import checks, files, names, tree
from ggnet.base.warning import warn
from ggnet.errors import ShapeError
from ggnet.export.onnx import composite_forms, growing, loop_forms  # noqa: F401
from ggnet.export.onnx.builder import Builder, text, type_of
from ggnet.export.onnx.ports import REGEX_OPSET, array_input, column_input
from ggnet.export.onnx.probing import Probes, Traced
from ggnet.export.onnx.translating import Translator
from ggnet.export.onnx.zipping import Free, Node
from ggnet.export.subject import Subject
from ggnet.graph import primitives as p
from ggnet.graph import trace
from ggnet.graph.dtypes import handed_out
from ggnet.graph.tensor import Array, Shape, placeholder
from ggnet.layers.symbolic import OpenShape
from ggnet.networks.runtime import is_drawn
from ggnet.tabular.in_ops import table_of
from ggnet.version import __version__

_OPSET, _NEWER = 18, {"RMSNormalization": composite_forms.RMS_OPSET, "RegexFullMatch": REGEX_OPSET}
#: Protobuf holds 2 GB, and the nodes need some of that.
MOST_INSIDE = 2**31 - 2**26
_LEAST_OUTSIDE, _PAGE = 1024, 4096


def _shapes(subject: Subject, given: Any) -> list[OpenShape]:
    own = [spec.shape for spec in subject.signature.input_specs]
    if given is None:
        return own
    shapes = [tuple(getattr(spec, "shape", None) or ()) for spec in tree.leaves(tree.with_sorted_keys(given))]
    if list(map(len, shapes)) != list(map(len, own)):
        raise ShapeError(f"export_onnx: `input_signature` must have InputSpecs with shapes like {own}, got {shapes}.")
    return shapes


class _Export:
    def __init__(self, subject: Subject, signature: Any, opset: int) -> None:
        self.subject, self.opset = subject, opset
        #: A refusal that only inputs of a few steps brought about.
        self.on_short_inputs: list[str] = []
        self.table = table_of(subject.preprocessor, subject.refusals, has_doubles=True)
        ends = zip(
            subject.signature.input_names, _shapes(subject, signature), subject.signature.input_specs, strict=True
        )
        self.inputs = [array_input(name, shape, spec.dtype) for name, shape, spec in ends]
        if self.table:
            self.inputs = [column_input(column, opset) for column in self.table.columns]

    def _trace(self, shapes: list[Shape]) -> Traced:
        inputs = [[placeholder(shape, x) for x in one.parts] for one, shape in zip(self.inputs, shapes, strict=True)]
        with self.subject.tracing().active() as current:
            predicted = self.subject.predicted
            outputs = [self.table.answer(inputs, predicted)] if self.table else predicted([x for (x,) in inputs])
        return Traced(inputs, outputs, [p.unmoved(check.values) for check in current.checks])

    def best_graph(self, is_open: bool) -> tuple[onnx.GraphProto, Translator]:
        """A subclass `is_open`: it has only the sizes of its first data, and those that it does not need are free."""
        refusals, shapes = self.subject.refusals, [one.shape for one in self.inputs]
        given = [(n, axis) for n, shape in enumerate(shapes) for axis, size in enumerate(shape) if axis and size]
        for tried in [given, []] if is_open else [[]]:
            probes = Probes(self._trace, shapes, tried)
            for short in [probes.short, []] if probes.short else [[]]:
                earlier, refusals[:] = refusals[:1], []
                graph, t = self._graph([*probes.traces, *short])
                if t.limits and not refusals:
                    probes.stretch()
                    graph, t = self._graph([*probes.traces, *short])
                if not refusals:
                    self.on_short_inputs = earlier if probes.short and not short else []
                    return graph, t
        return graph, t

    def _graph(self, traces: Sequence[Traced]) -> tuple[onnx.GraphProto, Translator]:
        subject = self.subject
        own = [self.table.name] if self.table else subject.output_names
        labels = names.distinct(map(text, [*(one.name for one in self.inputs), *own]))
        t = Translator(subject, op := Builder(labels), self.opset)
        t.checked.update(traces[0].checked)
        sizes: dict[Free, str] = {}

        def described(name: str, dtype: Any, node: Node) -> onnx.ValueInfoProto:
            for axis, size in enumerate(node.shape):
                if isinstance(size, Free):
                    sizes.setdefault(size, f"{name}_{axis}" if sizes else "batch")
            return helper.make_tensor_value_info(name, type_of(dtype), [sizes.get(size, size) for size in node.shape])

        inputs, outputs = [], []
        for number, (one, name) in enumerate(zip(self.inputs, labels, strict=False)):
            parts = zip(*(x.inputs[number] for x in traces), strict=True)
            for tensors, part in zip(parts, one.convert(op, name), strict=True):
                t.given(tensors, part)
            inputs.append(described(name, one.dtype, Node(tensors)))
        for name, y in zip(labels[len(inputs) :], t.all(x.outputs for x in traces), strict=False):
            op.ops("Identity", [t.typed(y, np.dtype(handed_out(y.dtype)))], [name])
            outputs.append(described(name, handed_out(y.dtype), y))
        nodes = _needed(op.nodes, set(labels))
        return helper.make_graph(nodes, text(subject.model.name), inputs, outputs), t


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)


def _needed(nodes: Sequence[onnx.NodeProto], wanted: set[str]) -> list[onnx.NodeProto]:
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(_read_by(node))
            kept.append(node)
    return kept[::-1]


def _store(graph: onnx.GraphProto, arrays: dict[str, Array], side: str) -> list[Any]:
    """Gives the pieces of the side file, if one is needed."""
    used = {name for node in graph.node for name in _read_by(node)}
    arrays = {name: values for name, values in arrays.items() if name in used}
    is_large, pieces, offset = sum(values.nbytes for values in arrays.values()) > MOST_INSIDE, list[Any](), 0
    for name, values in arrays.items():
        if not is_large or values.nbytes < _LEAST_OUTSIDE:
            graph.initializer.append(numpy_helper.from_array(values, name))
            continue
        tensor = graph.initializer.add(name=name, dims=values.shape, data_type=type_of(values.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": side, "offset": offset, "length": values.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        # On a page of its own, so that a run time can map it.
        pieces += [np.ascontiguousarray(values).data.cast("B"), bytes(-values.nbytes % _PAGE)]
        offset += values.nbytes + len(pieces[-1])
    return pieces


def export(model: Any, filepath: Any, input_signature: Any, opset_version: Any) -> None:
    subject = Subject("export_onnx", model)
    path = checks.checked("export_onnx", "filepath", filepath, checks.file_path)
    known = checks.optional(checks.integer(_OPSET, onnx.defs.onnx_opset_version()))
    opset = checks.checked("export_onnx", "opset_version", opset_version, known)
    files.require_writable(path)
    # Under the lock, so that a training step in another thread cannot fall between two weights.
    with LOCK, trace.comparing(set()):
        work = _Export(subject, input_signature, opset or max(_NEWER.values()))
        subject.require_no_refusal("ONNX")
        graph, t = work.best_graph(not (is_drawn(subject.model) or work.table or input_signature))
    subject.require_no_refusal("ONNX")
    kinds = {(node.domain, node.op_type) for node in graph.node}
    opsets = [helper.make_opsetid("", opset or _opset_of(graph))]
    opsets += [helper.make_opsetid("ai.onnx.ml", 2)] * (("ai.onnx.ml", "LabelEncoder") in kinds)
    about = {"producer_name": "ggnet", "producer_version": __version__, "opset_imports": opsets}
    file = helper.make_model(graph, ir_version=helper.find_min_ir_version_for(opsets), **about)
    if work.table:
        helper.set_model_props(file, {"columns": json.dumps(work.table.outputs)})
    pieces = _store(file.graph, t.op.arrays, f"{os.path.basename(path)}.data")
    files.write(({f"{path}.data": pieces} if pieces else {}) | {path: [file.SerializeToString()]})
    subject.warn_of_state()
    for refusal in work.on_short_inputs:
        warn(f"On inputs of a few steps the file may fail or differ from `predict`. There, {refusal}")
    for scope, shape in dict(t.limits).items():
        warn(
            f"{subject.title(scope)} makes a table that grows with a free size. The file holds it up to the shape "
            f"{shape}, and a run on a larger input fails. To lift that, compute it from gg.ops.arange."
        )


def _opset_of(graph: onnx.GraphProto) -> int:
    inner = (_opset_of(one.g) for node in graph.node for one in node.attribute if one.g.node)
    return max([_OPSET, *inner, *(_NEWER.get(node.op_type, 0) for node in graph.node)])
