"""The files that the builds of Opus and RNNoise take: the arrays, a struct of layers, and its init function."""

import struct as binary

from ggnet.base.warning import warn
from ggnet.export.c import source, text
from ggnet.export.c.constants import Choice, Matrix, Weights
from ggnet.export.subject import Subject
from ggnet.graph.tensor import Array
from ggnet.layers.layer import Layer
from ggnet.layers.linears import linears_of
from ggnet.layers.structure import own_weights, title_of
from ggnet.version import __version__

#: A layer's name becomes a member's.
_RESERVED = (
    "auto break case char const continue default do double else enum extern float for goto if inline int long register "
    "restrict return short signed sizeof static struct switch typedef union unsigned void volatile while "
    "bool true false linux unix linear_init conv2d_init parse_weights"
).split()
_LINEAR_ENDS = "bias subias weights_int8 weights_float weights_idx weights_diag scale".split()
#: In the blob: a record's header, and the multiple that its data is padded to.
_HEAD, _BLOCK, _LONGEST_NAME = binary.Struct("<4s4i44s"), 64, 43


def _member(matrix: Matrix) -> tuple[str, str]:
    """Its declaration, and the call that fills it."""
    (name, linear, parts), kind, function = matrix, "LinearLayer", "linear_init"
    ends, sizes = _LINEAR_ENDS, linear.shape
    if "weight_float" in parts:
        kind, function, ends = "Conv2dLayer", "conv2d_init", ["bias", "weight_float"]
        sizes = *linear.weight.shape[2:], *linear.weight.shape[:2]
    arguments = [*(f'"{name}_{end}"' if end in parts else "NULL" for end in ends), *map(str, sizes)]
    return f"    {kind} {name};", f"if ({function}(&model->{name}, arrays, {', '.join(arguments)})) return 1;"


def _record(name: str, values: Array) -> bytes:
    data = values.astype(values.dtype.newbyteorder("<")).tobytes()
    padded = data + bytes(-len(data) % _BLOCK)
    return _HEAD.pack(b"DNNw", 0, source.TYPES[values.dtype.name][1], len(data), len(padded), name.encode()) + padded


def _require_matrices(subject: Subject, paths: dict[Layer, str]) -> None:
    if getattr(subject.preprocessor, "changes_values", False):
        subject.refusals.append("It encodes its input on the host, which Opus's run time would not do.")
    for layer, path in paths.items():
        matrices, _, unusual = linears_of(layer)
        stored = {x for one in matrices for x in (one.weight, one.bias)}
        if others := [x.name for x in own_weights(layer) if x not in stored]:
            advice = " Merge its adapter first, with gg.merge_lora." * any(x.adapter for x in own_weights(layer))
            subject.refusals.append(
                f"{type(layer).__name__} {path!r} has {others[0]!r}, which no layer of Opus's holds.{advice}"
            )
        elif unusual:
            warn(f"{title_of(layer)} has {unusual}, which the usual functions of Opus and RNNoise do not honour.")


def write(
    subject: Subject, paths: dict[Layer, str], choice: Choice, name: str, struct: str | None
) -> tuple[dict[str, bytes], Weights]:
    struct = struct or {"rnnoise": "RNNoise"}.get(name, name)
    _require_matrices(subject, paths)
    (weights := Weights(paths, choice, _RESERVED)).add_layers(name)
    if not weights.arrays:
        subject.refusals.append("It has no weights.")
    for entry, matrix in zip(weights.report, weights.matrices.values(), strict=True):
        if len(longest := max((f"{matrix.name}_{end}" for end in matrix.parts), key=len)) > _LONGEST_NAME:
            subject.refusals.append(
                f"{entry.layer!r} needs a shorter name: {longest} has over {_LONGEST_NAME} letters."
            )
    subject.require_no_refusal("C for Opus")

    members, calls = zip(*map(_member, weights.matrices.values()), strict=True)
    init, guard = f"int init_{struct.lower()}({struct} *model, const WeightArray *arrays)", f"{name.upper()}_DATA_H"
    table = f"const WeightArray {struct.lower()}_arrays[]"
    about = text.comment(f"The model {subject.model.name!r}, exported by ggnet {__version__}.")
    macros = [f"#define {stem.upper()}_{end} {n}" for _, stem, sizes in weights.macros for end, n in sizes.items()]
    declarations = [
        about, f'#ifndef {guard}\n#define {guard}\n\n#include "nnet.h"', "\n".join(macros),
        "\n".join([f"typedef struct {struct} {{", *members, f"}} {struct};"]), f"{init};", "#endif\n",
    ]  # fmt: skip
    definitions = [
        about, f'#ifdef HAVE_CONFIG_H\n#include "config.h"\n#endif\n\n#include "{name}_data.h"',
        "#ifndef USE_WEIGHTS_FILE", *source.arrays(weights, table, "opus_int8"), "#endif",
        "#ifndef DUMP_BINARY_WEIGHTS", source.function(init, *calls, "return 0;"), "#endif\n",
    ]  # fmt: skip
    contents = {f"{name}_data.{end}": "\n\n".join(x).encode() for end, x in (("h", declarations), ("c", definitions))}
    return contents | {f"{name}_blob.bin": b"".join(_record(*item) for item in weights.arrays.items())}, weights
