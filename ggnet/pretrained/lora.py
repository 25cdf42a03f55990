"""Low-rank adapters for whole models."""

import math
import os
from typing import Any, TypeVar

import numpy as np

from ggnet import initializers
from ggnet.backend.process import LOCK
from ggnet.base import checks, names, seeds
from ggnet.base.machine import require_memory
from ggnet.base.watching import runs_users_code
from ggnet.errors import ArgumentError, ShapeError, StateError
from ggnet.formats.blame import making_sense_of
from ggnet.formats.gguf import archive
from ggnet.formats.gguf.model_file import checked_target
from ggnet.graph.variable import Variable, set_trainable
from ggnet.layers import adapters
from ggnet.layers.layer import Layer
from ggnet.layers.structure import quantizable, title_of, walk, weights_by_name
from ggnet.networks import packing
from ggnet.networks.preprocessor import preprocessor_of, set_preprocessor
from ggnet.pretrained.kinds import LanguageModel, Pretrained
from ggnet.pretrained.labels import Labels
from ggnet.quant.comparing import matches

M = TypeVar("M", bound=Layer)
PathLike = str | os.PathLike[str]


def _built(owner: str, model: Any) -> None:
    checks.checked(owner, "model", model, checks.instance_of(Layer, "a model or a layer"))
    if not model.weights:
        raise StateError(f"{owner}: {title_of(model)} has no weights yet. Build it first.")


def _is_matrix(layer: Layer, weight: Variable) -> bool:
    is_named_so = runs_users_code(layer) or weight.name.endswith(("kernel", "embeddings"))
    return weight.learned and weight.ndim > 1 and is_named_so


def _split(weight: Variable, matrix: Any) -> int:
    """The number of axes that are its inputs."""
    if not (matrix and matrix.transposed):
        return weight.ndim - 1
    return max(count for count in range(weight.ndim) if math.prod(weight.shape[:count]) == matrix.columns)


def _heads(model: Layer) -> dict[Layer, Pretrained]:
    """Those of the pretrained models in it."""
    return {
        x: outer for outer in walk(model) if isinstance(outer, Pretrained) for x in outer.layers if x.name == "head"
    }


def _classifiers(model: Layer) -> dict[Layer, Pretrained]:
    return {head: outer for head, outer in _heads(model).items() if not isinstance(outer, LanguageModel)}


def lora(model: M, rank: int = 8, alpha: float = 16, targets: Any = None) -> M:
    """Freezes a model in place, and gives its matrices adapters that train instead: `w + alpha / rank * a @ b`.

    `b` starts at zero, so the model starts as it was. A pretrained classifier's head goes on training as it is, unless
    it is quantized.

    Args:
        model: A built model or layer, which may be quantized.
        rank: The inner size of `a @ b`.
        alpha: Scales the adapters, as above.
        targets: A regular expression such as "q_proj|v_proj", or a list of them, that is searched for in the layers'
            paths. None takes all matrices but embeddings and the head of a pretrained model.

    Returns:
        The same model.

    Example:
        >>> model = gg.lora(gg.Sequential([gg.Input((64,)), L.Dense(32)]), rank=4)
        >>> [weight.shape for weight in model.trainable_weights]
        [(64, 4), (4, 32)]
    """
    _built("lora", model)
    rank = checks.checked("lora", "rank", rank, checks.count)
    alpha = checks.checked("lora", "alpha", alpha, checks.positive)
    layers, paths, matrices = adapters.owners(model), walk(model), quantizable(model)
    if any(weight.adapter for weight in layers):
        raise StateError(f"{title_of(model)} has LoRA adapters already. Fold them in with gg.merge_lora first.")
    found = {x: paths[layers[x]].removesuffix("/") or model.name for x in model.weights if _is_matrix(layers[x], x)}
    whole = [head for head in _classifiers(model) if not head.weights[0].packed]
    if targets is None:
        spared = [*whole, *(_heads(model).keys() - _classifiers(model).keys())]
        chosen = [x for x in found if not (x.name.endswith("embeddings") or layers[x] in spared)]
    else:
        patterns = targets if isinstance(targets, list | tuple) else [targets]
        wanted = {path for one in patterns for path in matches("lora", one, found.values(), "layer with a matrix")}
        chosen = [x for x in found if found[x] in wanted]
    if not chosen:
        raise ArgumentError(
            f"lora: {title_of(model)} has no matrix to adapt{' among `targets`' * (targets is not None)}."
        )
    for weight in chosen:
        adapters.require_adaptable(layers[weight], weight)
    splits = {x: _split(x, matrices.get(x)) for x in chosen}
    require_memory(
        4 * rank * sum(math.prod(x.shape[:n]) + math.prod(x.shape[n:]) for x, n in splits.items()), "The adapters"
    )
    with LOCK:
        model.trainable = False
        for head in whole:
            head.trainable = True
        for weight, split in splits.items():
            # As in peft, so that its learning rates carry over.
            limit = math.prod(weight.shape[:split]) ** -0.5 if not weight.name.endswith("embeddings") else 1
            adapters.attach(
                layers[weight], weight, rank, alpha, split, initializers.RandomUniform(-limit, limit), "zeros"
            )
            for factor in weight.adapter[:2]:  # type: ignore[index]
                factor.trainable = True
    return model


def _adapted(owner: str, model: Layer) -> list[Variable]:
    _built(owner, model)
    if not (found := [weight for weight in model.weights if weight.adapter]):
        raise StateError(f"{owner}: {title_of(model)} has no LoRA adapters.")
    return found


def merge_lora(model: M) -> M:
    """Adds the adapters of `model` into their matrices, in place, removes them, and returns it.

    A quantized matrix becomes float32. The model stays frozen.
    """
    weights, layers = _adapted("merge_lora", model), adapters.owners(model)
    require_memory(4 * (sum(x.size for x in weights if x.packed) + 2 * max(x.size for x in weights)), "Merging")
    with LOCK:
        for weight in weights:
            values = adapters.merged(weight)
            packing.hold(weight, values) if weight.packed else weight.write(values)
            adapters.detach(layers[weight], weight)
    return model


def save_lora(model: Layer, filepath: PathLike, overwrite: bool = True) -> None:
    """Writes the adapters of `model` alone to `filepath`, with a classifier's head and whatever else trains.

    With `overwrite=False`, a file that exists raises `FileAccessError`.
    """
    _adapted("save_lora", model)
    path, named, layers = checked_target(filepath, overwrite), weights_by_name(model), adapters.owners(model)
    plain, heads = set(adapters.plain_names(model)), _classifiers(model)

    def changes(x: Variable) -> bool:
        return x.trainable or layers[x] in heads or (layers[x].trainable and not x.learned)

    with LOCK:
        values = {name: x.numpy() for name, x in named.items() if name not in plain or changes(x)}
    records = adapters.adapters_of(model)
    shapes = {name: named[name].shape for name in plain if name in records or name in values}
    labels = [outer.labels for outer in heads.values()]
    document = {"adapters": records, "shapes": dict(sorted(shapes.items())), "labels": labels}
    archive.write(path, document, {"adapter": values})


def load_lora(model: M, filepath: PathLike) -> M:
    """Gives `model` the adapters that `save_lora` wrote to `filepath`, in place of any that it has, and returns it.

    The layers' names and shapes must match, but the base's type need not. Only what the file holds then trains.
    """
    _built("load_lora", model)
    with archive.opened(filepath, of_adapters=True) as file:
        records, values = file.document["adapters"], file.tensors("adapter")
        shapes = {name: tuple(shape) for name, shape in file.document["shapes"].items()}
        labels = [Labels(one).labels for one in file.document["labels"]]
    own, layers = weights_by_name(model), adapters.owners(model)
    for name, shape in shapes.items():
        if name not in own:
            raise ShapeError(f"{file.path} is for a model with the weight {name!r}. {names.suggest(name, own)}")
        if own[name].shape != shape:
            raise ShapeError(
                f"{file.path} is for a {name!r} of the shape {shape}, but the model's has {own[name].shape}."
            )
    with LOCK, making_sense_of(file.path, "adapter"):
        with seeds.restoring():
            adapters.set_adapters(model, records)
        own = weights_by_name(model)
        for name, array in values.items():
            if own[name].packed and not np.array_equal(array, own[name].numpy()):
                packing.hold(own[name], own[name].numpy())
        packing.assign({name: own[name] for name in values}, values.values())
        model.trainable = False
        for name in values:
            set_trainable(own[name], not own[name].adapter)
            if name in shapes and not own[name].packed:
                vars(layers[own[name]])["trainable"] = True
        for outer, classes in zip(_classifiers(model).values(), labels, strict=False):
            if classes and hasattr(known := preprocessor_of(outer), "labels"):
                set_preprocessor(outer, known.with_labels(classes))
    return model
