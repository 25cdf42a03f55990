"""A checkpoint's tensors as a model's weights: checked against it, and read one by one."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ggnet import initializers
from ggnet.backend import devices
from ggnet.backend.memory import place
from ggnet.backend.packed import PACKED_TYPES, Packed, TensorType, types
from ggnet.base import names
from ggnet.base.machine import format_bytes, free_memory, has_room_for
from ggnet.errors import FileFormatError, OutOfMemoryError
from ggnet.formats.gguf.container import PIECE
from ggnet.graph.matrices import Matrix
from ggnet.graph.tensor import Array, Shape
from ggnet.graph.variable import Variable
from ggnet.layers.structure import quantizable, weights_by_name
from ggnet.networks import packing
from ggnet.pretrained.blueprints import Blueprint, Stored
from ggnet.pretrained.checkpoints import Checkpoint
from ggnet.pretrained.kinds import Pretrained
from ggnet.quant.quantizing import pack_rows, type_for

_LEAVES = {
    **dict.fromkeys(("kernel", "embeddings", "gamma", "scale"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
#: Weights move into the device's memory in groups of so many bytes, so that they never exist twice.
_GROUP = 1 << 25
#: So many rows tell a head of its own from a copy of the embedding.
_COMPARED = 256


def stored_as(table: Mapping[str, Any], path: str) -> Stored | None:
    """Where a checkpoint has the weight of this name."""
    pattern = re.sub(r"\d+", "{}", path)
    layer, _, leaf = pattern.rpartition("/")
    if (found := table.get(pattern) or table.get(layer)) is None:
        return None
    stored = found if isinstance(found, Stored) else Stored(found)
    name = stored.name.format(*re.findall(r"\d+", path))
    return stored._replace(name=name if pattern in table else f"{name}.{_LEAVES[leaf]}")


def _wanted(asked: str | None, own: TensorType | None) -> TensorType:
    """None keeps the type of a tensor that comes quantized, or takes q8_0 for one that ggnet cannot hold."""
    kept = "f32" if own is None else own.name if own.name in PACKED_TYPES else "q8_0"
    return types()[asked or kept]


class _Source(NamedTuple):
    checkpoint: Checkpoint
    stored: Stored
    weight: Variable
    matrix: Matrix | None

    def shape(self) -> Shape:
        """The one that the checkpoint must have."""
        shape, parts = self.weight.shape, self.stored.parts
        if not (self.matrix and self.matrix.transposed):
            return shape[0] * parts, *shape[1:]
        return (
            (shape[0], shape[1] * parts)
            if self.stored.has_inputs_first
            else (shape[-1] * parts, shape[-2], *shape[:-2])
        )

    def rows(self, part: slice) -> Array:
        """Of its matrix."""
        assert self.matrix
        first, axis = self.stored.part * self.matrix.rows, int(self.stored.has_inputs_first)
        values = self.checkpoint.read(self.stored.name, slice(first + part.start, first + part.stop), axis)
        return values.T if axis else np.moveaxis(values, 1, -1).reshape(len(values), -1)

    def values(self) -> Array:
        if self.matrix is None:
            return np.split(self.checkpoint.read(self.stored.name), self.stored.parts)[self.stored.part]
        rows = self.rows(slice(0, self.matrix.rows))
        return rows.T if self.matrix.transposed else rows

    def held(self, asked: str | None) -> packing.Held:
        weight, matrix, name = self.weight, self.matrix, self.stored.name
        own = self.checkpoint.quantized_as(name) if matrix else None
        wanted = _wanted(asked, own)
        if matrix is None or wanted.name == "f32":
            return weight.convert(self.values().reshape(weight.shape), name)
        if own and own.name == wanted.name:
            blocks, step = self.checkpoint.blocks(name), own.nbytes(PIECE)
            if not all(np.isfinite(own.values(blocks[at : at + step])).all() for at in range(0, len(blocks), step)):
                raise FileFormatError(f"{self.checkpoint.name} is damaged: {name!r} holds NaN or infinity.")
            return Packed.of(own, matrix, weight.shape, blocks)
        kind, reason = type_for(wanted, matrix.columns)
        reason = reason if asked or not own else f"ggnet cannot hold {own.name}"
        return pack_rows(self.rows, matrix, weight.shape, kind, None, reason)


def sources_in(model: Pretrained, plan: Blueprint, checkpoint: Checkpoint) -> dict[str, _Source]:
    """For each weight but those of a new head. It raises unless the checkpoint has just these tensors."""
    shapes, matrices, sources = checkpoint.shapes(), quantizable(model), {}
    known = {
        name.removeprefix(plan.prefix).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): name
        for name in shapes
    }
    for path, weight in weights_by_name(model).items():
        if (stored := stored_as(plan.names, path)) is None:
            continue
        if stored.name not in known:
            raise FileFormatError(
                f"{checkpoint.name} lacks the tensor {stored.name!r}. {names.suggest(stored.name, known)}"
            )
        sources[path] = source = _Source(
            checkpoint, stored._replace(name=known[stored.name]), weight, matrices.get(weight)
        )
        theirs, ours = shapes[source.stored.name], source.shape()
        if theirs != ours and (source.matrix or theirs != (1,) * (len(theirs) - len(ours)) + ours):
            raise FileFormatError(
                f"{checkpoint.name} has {stored.name!r} in the shape {theirs}, but its config needs {ours}."
            )
    used = {source.stored.name for source in sources.values()}
    for name in (known[short] for pattern in plan.tied for short in fnmatch.filter(known, pattern)):
        first = slice(0, min(shapes[name][0], _COMPARED))
        if not np.array_equal(checkpoint.read(name, first), sources["embedding/embeddings"].rows(first)):
            raise checkpoint.config.refusal("tie_word_embeddings", f"Its {name!r} is no copy of the embedding.")
        used.add(name)
    needed = (name for short, name in known.items() if not any(fnmatch.fnmatch(short, x) for x in plan.spare))
    if unused := [name for name in needed if name not in used]:
        raise FileFormatError(
            f"{checkpoint.name} has {len(unused)} tensors that its config gives no use, such as {unused[0]!r:.200}."
        )
    return sources


def require_room(model: Pretrained, plan: Blueprint, checkpoint: Checkpoint, kinds: Mapping[str, str]) -> None:
    matrices, sizes = quantizable(model), []
    for path, weight in weights_by_name(model).items():
        stored, matrix = stored_as(plan.names, path), matrices.get(weight)
        own = checkpoint.quantized_as(stored.name) if stored else None
        kind = _wanted(kinds.get(path), own)
        sizes.append(matrix.rows * kind.nbytes(matrix.columns) if matrix else 4 * weight.size)
    # While it is read, the largest is there three times.
    if not has_room_for(size := sum(sizes) + 2 * max(sizes)):
        advice = "Use a smaller model." if kinds else 'With quantize="q4_0" it needs about a seventh of that.'
        raise OutOfMemoryError(
            f"{checkpoint.name} needs {format_bytes(size)} of memory, "
            f"but {format_bytes(free_memory())} is free. {advice}"
        )


def fill(model: Pretrained, sources: Mapping[str, _Source], kinds: Mapping[str, str]) -> None:
    group: list[Variable] = []
    for path, weight in weights_by_name(model).items():
        if path in sources:
            packing.hold(weight, sources[path].held(kinds.get(path)))
        elif weight.name == "kernel":
            weight.assign(initializers.GlorotUniform()(weight.shape))
        group.append(weight)
        if sum(x.nbytes for x in group) >= _GROUP:
            place(group, devices.CPU)
            group = []
    packing.freeze_quantized(model)
