"""Llama, Mistral, Qwen2 and Qwen3."""

from typing import Any

from ggnet import layers as L
from ggnet.base import checks
from ggnet.pretrained.blocks import Block, FeedForward, SelfAttention
from ggnet.pretrained.blueprints import Blueprint, Request, token_ids, with_decoder_head
from ggnet.pretrained.configs import Config, activation, layer_count
from ggnet.pretrained.rope import rope_of

NAMES: dict[str, Any] = {
    "embedding": "embed_tokens",
    "block_{}/attention_norm": "layers.{}.input_layernorm",
    **{f"block_{{}}/attention/{x}_proj": f"layers.{{}}.self_attn.{x}_proj" for x in "qkvo"},
    **{f"block_{{}}/attention/{x}_norm": f"layers.{{}}.self_attn.{x}_norm" for x in "qk"},
    "block_{}/mlp_norm": "layers.{}.post_attention_layernorm",
    **{f"block_{{}}/mlp/{x}_proj": f"layers.{{}}.mlp.{x}_proj" for x in ("gate", "up", "down")},
    "norm": "norm",
}
_CONTEXTS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}


def _windows(config: Config, kind: str, count: int) -> list[int | None]:
    is_on = kind == "mistral" or (kind != "llama" and config.flag("use_sliding_window", False))
    window = config("sliding_window", None if "sliding_window" in config.values else 4096) if is_on else None
    first = 0 if kind == "mistral" else config("max_window_layers", 28, checks.natural)
    usual = ["sliding_attention" if number >= first else "full_attention" for number in range(count)]
    types = config("layer_types", usual, checks.per_axis(count, checks.one_of("full_attention", "sliding_attention")))
    return [window if one == "sliding_attention" else None for one in types]


def draw(request: Request) -> Blueprint:
    config, kind = request.config, request.config.values["model_type"]
    heads, epsilon = config("num_attention_heads"), config.number("rms_norm_eps", 1e-6)
    if heads % (key_heads := config("num_key_value_heads", heads)):
        raise config.refusal("num_key_value_heads", f"It must divide the {heads} heads of queries.")
    width = config("head_dim", 128 if kind == "qwen3" else None) or config.head_width(
        "hidden_size", "num_attention_heads"
    )
    if width % 2:
        raise config.refusal("head_dim", f"RoPE turns pairs of features, and a head has {width}.")
    context = config("max_position_embeddings", _CONTEXTS[kind])
    has_bias = kind in ("llama", "qwen3") and config.flag("attention_bias", False)
    rope = rope_of(config, context, width)

    embedding = L.ReversibleEmbedding(config("vocab_size"), config("hidden_size"), name="embedding")
    x = embedding(ids := token_ids())
    for number, window in enumerate(_windows(config, kind, config("num_hidden_layers", check=layer_count))):
        attention = SelfAttention(
            heads, width, key_heads=key_heads, causal=True, use_bias=has_bias or kind == "qwen2", output_bias=has_bias,
            rope=rope, norm_epsilon=epsilon if kind == "qwen3" else None, window=window,
            dropout=config.rate("attention_dropout", 0), name="attention",
        )  # fmt: skip
        mlp = FeedForward(
            config("intermediate_size"), config("hidden_act", "silu", activation), gated=True,
            use_bias=kind == "llama" and config.flag("mlp_bias", False), name="mlp",
        )  # fmt: skip
        first, second = (L.RMSNormalization(epsilon=epsilon, name=f"{name}_norm") for name in ("attention", "mlp"))
        x = Block(first, attention, second, mlp, remat=request.remat, name=f"block_{number}")(x)
    x = L.RMSNormalization(epsilon=epsilon, name="norm")(x)
    plan = Blueprint(ids, x, NAMES, "model.", ["*.rotary_emb.inv_freq"], context=context)
    return with_decoder_head(plan, request, embedding, config.flag("tie_word_embeddings", False))
