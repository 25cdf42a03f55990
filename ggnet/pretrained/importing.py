"""From a checkpoint to a model."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ggnet.backend import devices
from ggnet.backend.packed import PACKED_TYPES
from ggnet.base import checks, seeds
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError, FileFormatError, MissingFileError
from ggnet.formats.blame import making_sense_of
from ggnet.formats.gguf import container
from ggnet.networks.preprocessor import set_preprocessor
from ggnet.networks.runtime import runtime_of
from ggnet.pretrained import bert, gpt2, llama, resnet, tensors, vit
from ggnet.pretrained.blueprints import Blueprint, Request
from ggnet.pretrained.checkpoints import Checkpoint, Folder, OnHub, downloaded
from ggnet.pretrained.kinds import LanguageModel, Pretrained
from ggnet.pretrained.labels import Labels
from ggnet.pretrained.llama_file import LlamaFile
from ggnet.pretrained.tokenizer_files import token_settings
from ggnet.pretrained.tokens import Tokens
from ggnet.quant.quantizing import chosen_types

_OF_TEXT = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), llama.draw),
    "gpt2": gpt2.draw,
    **dict.fromkeys(("bert", "distilbert", "roberta", "xlm-roberta"), bert.draw),
}
_ARCHITECTURES = _OF_TEXT | {"resnet": resnet.draw, "vit": vit.draw, "dinov2": vit.draw}


@contextlib.contextmanager
def _opened(source: str, revision: str | None) -> Iterator[Checkpoint]:
    path, parts = Path(source), source.split("/")
    if path.exists() and revision:
        raise ArgumentError(f"load: `revision` is for a model on the hub, but {source} is here.")
    if not path.exists():
        is_file = source.lower().endswith(".gguf")
        if os.path.isabs(source) or source[0] == "." or (len(parts) > 2) != is_file:
            raise MissingFileError(
                f'{source} does not exist. On the hub, a model is "owner/name" or "owner/name/file.gguf".'
            )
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
            with making_sense_of(source):
                checkpoint = LlamaFile(reader)
            yield checkpoint


def _head(value: Any) -> Any:
    if isinstance(value := value.tolist() if hasattr(value, "tolist") else value, list | tuple):
        labels = checks.sequence(checks.text)(value)
        if len(set(labels)) < max(len(labels), 2):
            raise checks.Expected("a number, or two or more different names of classes")
        return labels
    return checks.optional(checks.natural)(value)


def _own_labels(checkpoint: Checkpoint) -> list[str]:
    given = checkpoint.config("id2label", {}, checks.instance_of(dict, "a dict"))
    return [str(given.get(str(number), number)) or str(number) for number in range(len(given))]


def _task(plan: Blueprint, problem: Any) -> str | None:
    """As in transformers, a single output is a regression."""
    if plan.task != "classes":
        return plan.task
    if problem == "multi_label_classification":
        return "tags"
    return "numbers" if problem == "regression" or plan.outputs.shape[-1] == 1 else "classes"


def _drawn(checkpoint: Checkpoint, head: Any, remat: bool, truncate: bool) -> tuple[Pretrained, Blueprint]:
    """The model, whose weights take no memory yet."""
    config, name = checkpoint.config, checkpoint.name
    # timm's checkpoints have the other key.
    if (kind := config("model_type", config.values.get("architecture", "none"), checks.text)) not in _ARCHITECTURES:
        raise FileFormatError(f"{name} has the architecture {kind!r:.100}. ggnet has {', '.join(_ARCHITECTURES)}.")
    if config.values.get("quantization_config"):
        raise config.refusal("quantization_config", "Use the model's float weights, or a GGUF file.")
    if config.values.get("auto_map"):
        warn(f"{name} comes with code, which does not run. It is read as a plain {kind}.")
    text = token_settings(checkpoint) if kind in _OF_TEXT else {}
    units = len(head) if isinstance(head, tuple) else head
    with seeds.restoring():
        plan = _ARCHITECTURES[kind](Request(checkpoint, units, remat, text.get("pad"), text.pop("separator", None)))
        task = _task(plan, config.values.get("problem_type") if head is None else None)
        model = (LanguageModel if task == "language" else Pretrained)(plan.inputs, plan.outputs, task=task, name=kind)
    runtime_of(model).random.seed = seeds.draw()
    labels = head if isinstance(head, tuple) else _own_labels(checkpoint) if head is None and task else []
    labels = labels if len(labels) == plan.outputs.shape[-1] else []
    preprocessor: Any = Tokens(labels, context=plan.context, truncate=truncate, **text) if text else Labels(labels)
    set_preprocessor(model, preprocessor)
    return model, plan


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
    """A pretrained model, as a functional model that brings its loss and its tokenizer. No code from it runs.

    It reads the model types llama, mistral, qwen2, qwen3, gpt2, bert, distilbert, roberta, xlm-roberta, resnet, vit and
    dinov2, and needs the `pretrained` extra.

    Args:
        source: "owner/name" on the Hugging Face hub; a folder with config.json and safetensors; or a GGUF file of
            llama.cpp's, here or as "owner/name/file.gguf".
        head: None keeps the checkpoint's own. A number asks for a new one with so many logits, and a list of names for
            one with those classes. 0 gives the features before it, one vector for each row.
        quantize: A type as in `gg.quantize`, applied a few rows at a time as they are read. A new head stays float32.
            With None, a GGUF file's quantized tensors keep their bytes, and all else becomes float32.
        overrides: Other types for some matrices, as in `gg.quantize`.
        remat: Whether training keeps only each block's input, and computes the rest again. That saves memory and costs
            time.
        truncate: Whether a text past the context length is cut, and not refused: a prompt at its start, and any other
            at its end.
        revision: A branch, tag or commit on the hub.
        backend: The device, as in `Model.to`.

    Returns:
        A `LanguageModel` if it predicts the next token, and otherwise a `Pretrained`.

    Raises:
        FileFormatError: The checkpoint has an architecture or an option that ggnet lacks.
    """
    check = functools.partial(checks.checked, "load")
    source, head = check("source", source, checks.file_path), check("head", head, _head)
    remat, truncate = check("remat", remat, checks.flag), check("truncate", truncate, checks.flag)
    quantize = check("quantize", quantize, checks.one_of(None, *PACKED_TYPES, "f32"))
    devices.check_name(backend)
    with _opened(source, check("revision", revision, checks.optional(checks.text))) as checkpoint:
        with making_sense_of(source):
            model, plan = _drawn(checkpoint, head, remat, truncate)
        kinds = chosen_types("load", model, quantize or "f32", overrides) if quantize or overrides else {}
        kinds = {
            path: one for path, one in kinds.items() if quantize or any(re.search(x, path) for x in overrides or ())
        }
        with making_sense_of(source):
            tensors.require_room(model, plan, checkpoint, kinds)
            tensors.fill(model, tensors.sources_in(model, plan, checkpoint), kinds)
    return model.to(backend)
