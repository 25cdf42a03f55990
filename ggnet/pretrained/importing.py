"""From a checkpoint to a model: draw it, check its tensors against the drawing, and read them one by one."""

import contextlib
import fnmatch
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggnet import initializers
from ggnet.backend import devices
from ggnet.backend.memory import place
from ggnet.backend.packed import PACKED_TYPES, Packed, types
from ggnet.base import checks, names, seeds
from ggnet.base.machine import format_bytes, free_memory, has_room_for
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError, FileFormatError, MissingFileError, OutOfMemoryError
from ggnet.formats.gguf import container
from ggnet.graph.matrices import Matrix
from ggnet.graph.tensor import Array, Shape
from ggnet.graph.variable import Variable
from ggnet.layers.structure import quantizable, weights_by_name
from ggnet.networks import packing
from ggnet.networks.preprocessor import set_preprocessor
from ggnet.networks.runtime import runtime_of
from ggnet.pretrained import bert, gpt2, llama, resnet, vit
from ggnet.pretrained.blueprints import Blueprint, Request, Stored
from ggnet.pretrained.checkpoints import Checkpoint, Folder, OnHub, downloaded
from ggnet.pretrained.kinds import LanguageModel, Pretrained
from ggnet.pretrained.llama_file import LlamaFile
from ggnet.pretrained.tokenizer_files import token_settings
from ggnet.pretrained.tokens import Labels, Tokens
from ggnet.quant.quantizing import chosen_types, pack_rows, type_for

__all__ = ["load"]

_OF_TEXT = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), llama.draw),
    "gpt2": gpt2.draw,
    **dict.fromkeys(("bert", "distilbert", "roberta", "xlm-roberta"), bert.draw),
}
_ARCHITECTURES = _OF_TEXT | {"resnet": resnet.draw, "vit": vit.draw, "dinov2": vit.draw}
_LEAVES = {
    **dict.fromkeys(("kernel", "embeddings", "gamma", "scale"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
#: Weights move into the device's memory in groups of so many bytes, so that they never exist twice.
_GROUP = 1 << 25


def stored_as(table: Mapping[str, Any], path: str) -> Stored | None:
    """Where a checkpoint has the weight of this name."""
    pattern = re.sub(r"\d+", "{}", path)
    layer, _, leaf = pattern.rpartition("/")
    if (found := table.get(pattern) or table.get(layer)) is None:
        return None
    stored = found if isinstance(found, Stored) else Stored(found)
    name = stored.name.format(*re.findall(r"\d+", path))
    return stored._replace(name=name if pattern in table else f"{name}.{_LEAVES[leaf]}")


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
        return (shape[0], shape[1] * parts) if self.stored.has_inputs_first else (shape[-1] * parts, shape[-2], *shape[:-2])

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
        """None keeps the type of a tensor that comes quantized."""
        weight, matrix, name = self.weight, self.matrix, self.stored.name
        own = self.checkpoint.quantized_as(name) if matrix else None
        if matrix and own and own.name in PACKED_TYPES and asked in (None, own.name):
            return Packed.of(own, matrix, weight.shape, self.checkpoint.blocks(name))
        if matrix is None or (asked or own or "f32") == "f32":
            return weight.convert(self.values().reshape(weight.shape), name)
        kind, reason = type_for(types()[asked or "q8_0"], matrix.columns)
        reason = reason if asked or not own else f"ggnet cannot hold {own.name}"
        return pack_rows(self.rows, matrix, weight.shape, kind, None, reason)


def _sources(model: Pretrained, plan: Blueprint, checkpoint: Checkpoint) -> dict[str, _Source]:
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
            raise FileFormatError(f"{checkpoint.name} lacks the tensor {stored.name!r}. {names.suggest(stored.name, known)}")
        sources[path] = source = _Source(checkpoint, stored._replace(name=known[stored.name]), weight, matrices.get(weight))
        theirs, ours = shapes[source.stored.name], source.shape()
        if theirs != ours and (source.matrix or theirs != (1,) * (len(theirs) - len(ours)) + ours):
            raise FileFormatError(f"{checkpoint.name} has {stored.name!r} in the shape {theirs}, but its config needs {ours}.")
    used = {source.stored.name for source in sources.values()}
    needed = (name for short, name in known.items() if not any(fnmatch.fnmatch(short, x) for x in plan.spare))
    if unused := [name for name in needed if name not in used]:
        raise FileFormatError(
            f"{checkpoint.name} has {len(unused)} tensors that its config gives no use, such as {unused[0]!r:.200}."
        )
    return sources


def _require_room(model: Pretrained, plan: Blueprint, checkpoint: Checkpoint, kinds: Mapping[str, str]) -> None:
    matrices, sizes = quantizable(model), []
    for path, weight in weights_by_name(model).items():
        stored, matrix = stored_as(plan.names, path), matrices.get(weight)
        own = checkpoint.quantized_as(stored.name) if stored else None
        kind = types()[kinds.get(path) or (own.name if own and own.name in PACKED_TYPES else "q8_0" if own else "f32")]
        sizes.append(matrix.rows * kind.nbytes(matrix.columns) if matrix else 4 * weight.size)
    # While it is read, the largest is there three times.
    if not has_room_for(size := sum(sizes) + 2 * max(sizes)):
        advice = "Use a smaller model." if kinds else 'With quantize="q4_0" it needs about a seventh of that.'
        raise OutOfMemoryError(
            f"{checkpoint.name} needs {format_bytes(size)} of memory, but {format_bytes(free_memory())} is free. {advice}"
        )


def _fill(model: Pretrained, sources: Mapping[str, _Source], kinds: Mapping[str, str]) -> None:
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


@contextlib.contextmanager
def _opened(source: str, revision: str | None) -> Iterator[Checkpoint]:
    path, parts = Path(source), source.split("/")
    if path.exists() and revision:
        raise ArgumentError(f"load: `revision` is for a model on the hub, but {source} is here.")
    if not path.exists():
        is_file = source.lower().endswith(".gguf")
        if os.path.isabs(source) or source[0] == "." or (len(parts) > 2) != is_file:
            raise MissingFileError(f'{source} does not exist. On the hub, a model is "owner/name" or "owner/name/file.gguf".')
        if not is_file:
            yield OnHub(source, revision)
            return
        if (found := downloaded("/".join(parts[:2]), "/".join(parts[2:]), revision)) is None:
            raise MissingFileError(f"{'/'.join(parts[:2])} has no file {'/'.join(parts[2:])}.")
        path = found
    if path.is_dir():
        yield Folder(path, source)
    elif path.suffix in (".safetensors", ".json", ".bin"):
        raise ArgumentError(f"load: {source} is one file of a model. Give the folder that has its config.json.")
    else:
        with container.opened(str(path)) as reader:
            yield LlamaFile(reader)


def _head(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        labels = checks.sequence(checks.text)(value)
        if len(set(labels)) < max(len(labels), 2):
            raise checks.Expected("a number, or two or more different names of classes")
        return labels
    return checks.optional(checks.natural)(value)


def _own_labels(checkpoint: Checkpoint) -> list[str]:
    given = checkpoint.config.values.get("id2label") or {}
    return [str(given.get(str(number), number)) or str(number) for number in range(len(given))]


def load(
    source: str | os.PathLike[str],
    *,
    head: int | Sequence[str] | None = None,
    quantize: str | None = None,
    overrides: Mapping[str, str] | None = None,
    remat: bool = True,
    truncate: bool = False,
    revision: str | None = None,
    backend: str = "auto",
) -> Any:
    """A model from the hub, a folder or a GGUF file of llama.cpp's. No code from it runs.

    `head` asks for a new head with so many logits, or with classes of these names; 0 gives the features before it.
    `quantize` and `overrides` are as in `gg.quantize`. With `remat`, training keeps only each block's input.
    With `truncate`, a text past the context length is cut, and not refused.
    """
    check = functools.partial(checks.checked, "load")
    source, head = check("source", source, checks.file_path), check("head", head, _head)
    remat, truncate = check("remat", remat, checks.flag), check("truncate", truncate, checks.flag)
    quantize = check("quantize", quantize, checks.one_of(None, *PACKED_TYPES, "f32"))
    devices.check_name(backend)
    with _opened(source, check("revision", revision, checks.optional(checks.text))) as checkpoint:
        config = checkpoint.config
        if (kind := config("model_type", check=checks.text)) not in _ARCHITECTURES:
            raise FileFormatError(f"{source} has the architecture {kind!r:.100}. ggnet has {', '.join(_ARCHITECTURES)}.")
        if config.values.get("quantization_config"):
            raise config.refusal("quantization_config", "Use the model's float weights, or a GGUF file.")
        if config.values.get("auto_map"):
            warn(f"{source} comes with code, which does not run. It is read as a plain {kind}.")
        text = token_settings(checkpoint) if kind in _OF_TEXT else {}
        units = len(head) if isinstance(head, tuple) else head
        with seeds.restoring():
            plan = _ARCHITECTURES[kind](Request(checkpoint, units, remat, text.get("pad"), text.pop("separator", None)))
            is_multilabel = head is None and config.values.get("problem_type") == "multi_label_classification"
            is_number = plan.outputs.shape[-1] == 1 or (head is None and config.values.get("problem_type") == "regression")
            task = ("tags" if is_multilabel else "numbers" if is_number else plan.task) if plan.task == "classes" else plan.task
            model = (LanguageModel if task == "language" else Pretrained)(plan.inputs, plan.outputs, task=task, name=kind)
        runtime_of(model).random.seed = seeds.draw()
        labels = head if isinstance(head, tuple) else _own_labels(checkpoint) if head is None and task else []
        labels = labels if len(labels) == plan.outputs.shape[-1] else []
        set_preprocessor(model, Tokens(labels, context=plan.context, truncate=truncate, **text) if text else Labels(labels))

        kinds = chosen_types("load", model, quantize or "f32", overrides) if quantize or overrides else {}
        kinds = {path: one for path, one in kinds.items() if quantize or any(re.search(x, path) for x in overrides or ())}
        _require_room(model, plan, checkpoint, kinds)
        _fill(model, _sources(model, plan, checkpoint), kinds)
    return model.to(backend)
