"""A file of llama.cpp's, as the checkpoint that it was made from."""

import json
import re
from typing import Any

import numpy as np

from ggnet.backend.packed import TensorType
from ggnet.base import checks
from ggnet.errors import FileFormatError
from ggnet.formats.gguf import archive, container
from ggnet.graph.tensor import Array, Shape
from ggnet.pretrained import llama, llama_vocabulary
from ggnet.pretrained.checkpoints import Checkpoint
from ggnet.pretrained.configs import Config
from ggnet.pretrained.llama_names import ARCHITECTURES, DIVISORS, KEYS, NAMES, row_order
from ggnet.pretrained.rope import Rope, a_base

_TO_HUB = {NAMES[path]: name for path, name in (llama.NAMES | {"head": "lm_head"}).items()}


def _hub_name(name: str) -> str:
    layer, _, leaf = name.rpartition(".")
    found = _TO_HUB.get(re.sub(r"\d+", "{}", layer))
    return f"{found.format(*re.findall(r'[0-9]+', layer))}.{leaf}" if found and "{" not in name else name


class LlamaFile(Checkpoint):
    def __init__(self, reader: container.Reader) -> None:
        self._reader, self.name, tensors = reader, reader.path, reader.tensors
        self._kind = kind = str(reader.metadata.get("general.architecture"))
        if archive.is_archive(reader):
            raise FileFormatError(f"{self.name} is a file of ggnet's own. Open it with gg.load_model.")
        if str(reader.metadata.get("general.type")) == "adapter":
            raise FileFormatError(f"{self.name} holds only an adapter. Merge it into its base: llama-export-lora")
        if kind not in ARCHITECTURES:
            raise FileFormatError(
                f"{self.name} has the architecture {kind!r:.100}. From GGUF, ggnet reads {', '.join(ARCHITECTURES)}."
            )
        reader.require_whole()
        own = Config({key.removeprefix(f"{kind}."): x for key, x in reader.metadata.items()}, self.name)
        own.require(**{"expert_count": 0, "rope.scaling.attn_factor": 1})
        self._width = own("attention.key_length", None) or own.head_width("embedding_length", "attention.head_count")
        own.require(**dict.fromkeys(("rope.dimension_count", "attention.value_length"), self._width))
        self._names = {_hub_name(name): name for name in tensors if name != DIVISORS}
        values = {key: own.values.get(name) for key, name in KEYS.items()} | {
            "model_type": kind,
            "architectures": ["ForCausalLM"],
            "head_dim": self._width,
            "vocab_size": (reader.info("token_embd.weight").shape or (0,))[0],
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in tensors,
            "rope_parameters": self._rope(own),
        }
        self._files = llama_vocabulary.as_files(own)
        self.config = Config(values, self.name)

    def _rope(self, own: Config) -> Rope:
        kind = own("rope.scaling.type", "linear", checks.one_of("none", "linear", "yarn"))
        factor = own("rope.scaling.factor", own.values.get("rope.scale_linear", 1), checks.non_negative)
        rope = Rope(own("rope.freq_base", 10000, a_base), factor if factor and kind != "none" else 1)
        if DIVISORS in self._reader.tensors:
            divisors = self._values(DIVISORS, self._reader.read(DIVISORS))
            if divisors.shape != (self._width // 2,) or not (divisors > 0).all():
                raise self._reader.damaged(f"{DIVISORS} does not fit its RoPE")
            rope = rope._replace(divisors=tuple(divisors.tolist()))
        if kind != "yarn":
            return rope
        own.require(
            **{f"rope.scaling.yarn_{name}": x for name, x in (("beta_fast", 32), ("beta_slow", 1), ("attn_factor", 1))}
        )
        return rope.as_yarn(own("rope.scaling.original_context_length", own("context_length")))

    def json(self, name: str) -> Any:
        return json.loads(self._files.get(name, "null"))

    def text(self, name: str) -> str | None:
        return self._files.get(name)

    def shapes(self) -> dict[str, Shape]:
        return {name: self._reader.info(own).shape for name, own in self._names.items()}

    def quantized_as(self, name: str) -> TensorType | None:
        kind = self._reader.info(self._names[name]).type if name in self._names else None
        return kind if kind and kind.block > 1 else None

    def blocks(self, name: str, rows: slice = slice(None)) -> Array:
        info = self._reader.info(name := self._names[name])
        order = np.argsort(row_order(self._kind, name, info.shape[0], self._width))[rows]
        first, size = int(order.min()), info.nbytes // info.shape[0]
        data = self._reader.read(name, first * size, (int(order.max()) + 1 - first) * size)
        return np.asarray(data.reshape(-1, size)[order - first].ravel())

    def _values(self, name: str, data: Array) -> Array:
        if not (kind := self._reader.info(name).type).is_readable:
            raise FileFormatError(f"{self.name} holds {name!r} as {kind.name}, which ggml cannot unpack.")
        return np.asarray(kind.values(data), np.float32)

    def read(self, name: str, rows: slice = slice(None), axis: int = 0) -> Array:
        info = self._reader.info(own := self._names[name])
        if len(info.shape) == 1 and info.type.block > 1:
            raise self._reader.damaged(f"the vector {own!r} is quantized")
        return self._values(own, self.blocks(name, rows)).reshape(-1, *info.shape[1:])
