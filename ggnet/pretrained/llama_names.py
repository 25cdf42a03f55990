"""llama.cpp's names and layouts for the Llama family, for reading and writing alike."""

from typing import Any

import numpy as np

from ggnet.graph.tensor import Array

ARCHITECTURES = "llama", "qwen2", "qwen3"
NAMES: dict[str, Any] = {
    "embedding": "token_embd",
    "block_{}/attention_norm": "blk.{}.attn_norm",
    **{f"block_{{}}/attention/{x}_proj": f"blk.{{}}.attn_{x}" for x in "qkv"},
    "block_{}/attention/o_proj": "blk.{}.attn_output",
    **{f"block_{{}}/attention/{x}_norm": f"blk.{{}}.attn_{x}_norm" for x in "qk"},
    "block_{}/mlp_norm": "blk.{}.ffn_norm",
    **{f"block_{{}}/mlp/{x}_proj": f"blk.{{}}.ffn_{x}" for x in ("gate", "up", "down")},
    "norm": "output_norm",
    "head": "output",
}
#: By the key in config.json: its own, after the architecture's name.
KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "vocab_size": "vocab_size",
}
DIVISORS = "rope_freqs.weight"


def row_order(architecture: str, name: str, count: int, head_width: int) -> Array:
    """For each row in the file, the hub's. For "llama", RoPE pairs neighbours, and not the two halves of a head."""
    rows = np.arange(count)
    is_turned = architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k")
    return rows.reshape(-1, 2, head_width // 2).swapaxes(1, 2).ravel() if is_turned else rows
