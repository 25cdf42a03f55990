"""Writing a model of the Llama family, or its adapters, for llama.cpp."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ggnet.backend.packed import PACKED_TYPES, TensorType, quantize_rows, types
from ggnet.backend.process import LOCK
from ggnet.base import checks, files
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError, DataError
from ggnet.formats.gguf import container
from ggnet.formats.gguf.container import Stored
from ggnet.graph.matrices import Matrix
from ggnet.graph.tensor import Array
from ggnet.graph.variable import Variable
from ggnet.layers import adapters
from ggnet.layers.structure import quantizable, title_of, weights_by_name
from ggnet.pretrained import llama_vocabulary
from ggnet.pretrained.blocks import Block
from ggnet.pretrained.kinds import LanguageModel
from ggnet.pretrained.llama_names import DIVISORS, KEYS, NAMES, row_order
from ggnet.pretrained.rope import Rope
from ggnet.pretrained.tensors import stored_as
from ggnet.pretrained.tokens import tokens_of
from ggnet.quant.quantizing import SMALLER_BLOCK

#: The values of `general.file_type`.
_FILE_TYPES = {
    "f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10, "q3_k": 11, "q4_k": 14,
    "q5_k": 16, "q6_k": 18, "iq4_nl": 25, "bf16": 32,
}  # fmt: skip


def _blocks(model: Any) -> list[Any]:
    return [layer for layer in model.layers if isinstance(layer, Block)] if isinstance(model, LanguageModel) else []


def is_llama(model: Any) -> bool:
    return bool(_blocks(model) and _blocks(model)[0].attention.rope)


def architecture_of(model: Any) -> str:
    """It raises for a model that llama.cpp would not run as it is."""
    if not is_llama(model):
        raise ArgumentError(
            "export_gguf takes a language model of the Llama family from gg.pretrained.load. Use model.save."
        )
    block = _blocks(model)[0]
    attention, rope = block.attention, block.attention.rope
    kind = (
        "qwen3" if attention.norm_epsilon else "qwen2" if attention.use_bias and not attention.output_bias else "llama"
    )
    lacks = {
        f"the activation {block.mlp.activation!r}": block.mlp.activation not in ("silu", "swish"),
        "biases in attention": kind == "qwen3" and attention.use_bias,
        "Llama 3's scaling of RoPE": kind != "llama" and rope.divisors,
        "these settings of YaRN": rope.trained and rope != Rope(*rope[:2]).as_yarn(rope.trained),
    }
    for what in filter(lacks.get, lacks):
        raise ArgumentError(f"export_gguf: {title_of(model)} has {what}, which llama.cpp's {kind} lacks.")
    return kind


def _metadata(model: Any, kind: str) -> dict[str, Any]:
    blocks, tokens, embedding = _blocks(model), tokens_of(model), model.get_layer("embedding")
    attention, rope = blocks[0].attention, blocks[0].attention.rope
    # llama.cpp has no sliding window in these architectures, and within one it changes nothing.
    if (context := min(tokens.context, *(x.attention.window or tokens.context for x in blocks))) < tokens.context:
        warn(f"llama.cpp has no sliding window for {kind}, so the file has a context length of {context:,}.")
    sizes = (
        context, embedding.output_dim, len(blocks), blocks[0].mlp.units, attention.heads, attention.key_heads,
        attention.head_width, blocks[0].mlp_norm.epsilon, embedding.input_dim,
    )  # fmt: skip
    own = dict(zip(KEYS.values(), sizes, strict=True)) | {"rope.freq_base": float(rope.theta)}
    own |= dict.fromkeys(("attention.value_length", "rope.dimension_count"), attention.head_width)
    if rope.factor != 1:
        own |= {"rope.scaling.type": "yarn" if rope.trained else "linear", "rope.scaling.factor": float(rope.factor)}
        own |= {"rope.scaling.original_context_length": rope.trained} if rope.trained else {}
    return {f"{kind}.{key}": x for key, x in own.items()} | llama_vocabulary.metadata_of(tokens, embedding.input_dim)


def _named(model: Any) -> dict[str, Variable]:
    weights, named = weights_by_name(model), {}
    for name in adapters.plain_names(model):
        if (stored := stored_as(NAMES, name)) is None:
            raise ArgumentError(f"export_gguf: llama.cpp has no name for {name!r}. Keep the names of the layers.")
        named[stored.name] = weights[name]
    return named


def metadata_for(model: Any, adapter: bool) -> dict[str, Any]:
    """It raises for what cannot be exported."""
    kind = architecture_of(model)
    return _adapter_metadata(model, _named(model)) if adapter else _metadata(model, kind)


def _fitting(wanted: str, columns: int) -> TensorType:
    """llama.cpp's rows are whole blocks."""
    candidates = (types()[name] for name in (wanted, SMALLER_BLOCK.get(wanted, wanted), "f16"))
    return next(kind for kind in candidates if columns % kind.block == 0)


def _bytes(name: str, rows: Array, kind: TensorType) -> Array:
    data = np.ascontiguousarray(rows, np.float32) if kind.name == "f32" else quantize_rows(rows, kind, None)
    if not np.isfinite(kind.values(data)).all():
        raise DataError(f'export_gguf: {name!r} has values that {kind.name} cannot hold. Use type="bf16".')
    return data


def _tensor(name: str, weight: Variable, matrix: Matrix | None, wanted: str, order: Array) -> Stored:
    kind = _fitting(wanted, matrix.columns) if matrix else types()["f32"]

    def pieces() -> Iterator[Array]:
        if weight.packed and weight.packed.type == kind and not weight.adapter:
            yield weight.packed.data().reshape(len(order), -1)[order]
        else:
            values = adapters.merged(weight)
            yield _bytes(name, (matrix.arrange(values) if matrix else values)[order], kind)

    return Stored(matrix[:2] if matrix else weight.shape, kind, pieces())


def _factors(name: str, weight: Any, wanted: str, order: Array) -> dict[str, Stored]:
    kind, (a, b) = types()[wanted if wanted in ("f32", "bf16") else "f16"], (x.numpy() for x in weight.adapter[:2])
    factors = {"a": a, "b": b.T} if name == "token_embd.weight" else {"a": a.T, "b": b.T[order]}
    return {f"{name}.lora_{x}": Stored(rows.shape, kind, [_bytes(name, rows, kind)]) for x, rows in factors.items()}


def _adapter_metadata(model: Any, named: dict[str, Variable]) -> dict[str, Any]:
    found = [weight.adapter for weight in named.values() if weight.adapter]
    if len(alphas := {one.alpha for one in found}) != 1:
        raise ArgumentError(
            f"export_gguf: {title_of(model)} has {'adapters with several alphas' if found else 'no adapters'}."
        )
    if named["token_embd.weight"].adapter and "output.weight" not in named:
        raise ArgumentError("export_gguf: llama.cpp cannot adapt an embedding that is also the head. Export it merged.")
    if others := [name for name, weight in named.items() if weight.trainable]:
        warn(f"An adapter's file leaves out the other weights that train, such as {others[0]!r}.")
    return {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alphas.pop()}


def export_gguf(model: Any, filepath: str | os.PathLike[str], type: str = "f16", adapter: bool = False) -> None:
    """Writes a file for llama.cpp, with the tokenizer, the chat template and any adapters added in.

    Args:
        model: A language model of the Llama family, from `pretrained.load`. It does not change.
        filepath: The file to write.
        type: "f32" or a type of `gg.quantize`, for all matrices. Rows that are no whole blocks get a type with smaller
            ones.
        adapter: Whether to write the adapters alone, for llama.cpp's `--lora`. They need one alpha.
    """
    check = functools.partial(checks.checked, "export_gguf")
    path, wanted = (
        check("filepath", filepath, checks.file_path),
        check("type", type, checks.one_of(*PACKED_TYPES, "f32")),
    )
    metadata = metadata_for(model, is_alone := check("adapter", adapter, checks.flag))
    metadata |= {} if is_alone else {"general.file_type": _FILE_TYPES[wanted]}
    kind, matrices, attention, tensors = architecture_of(model), quantizable(model), _blocks(model)[0].attention, {}
    files.require_writable(path)
    with LOCK:
        for name, weight in _named(model).items():
            matrix = matrices.get(weight)
            order = row_order(kind, name, matrix.rows if matrix else weight.size, attention.head_width)
            if not is_alone:
                tensors[name] = _tensor(name, weight, matrix, wanted, order)
            elif weight.adapter:
                tensors |= _factors(name, weight, wanted, order)
        if attention.rope.divisors and not is_alone:
            divisors = np.array(attention.rope.divisors, np.float32)
            tensors[DIVISORS] = Stored(divisors.shape, types()["f32"], [divisors])
        container.write(path, kind, {"general.name": model.name} | metadata, tensors)
