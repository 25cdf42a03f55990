"""GPT-2."""

from typing import Any

from ggnet import layers as L
from ggnet.pretrained.blocks import Block, FeedForward, SelfAttention
from ggnet.pretrained.blueprints import Blueprint, Request, Stored, token_ids, with_decoder_head
from ggnet.pretrained.configs import activation, layer_count

NAMES: dict[str, Any] = {
    "embedding": "wte",
    "positions": "wpe",
    "block_{}/attention_norm": "h.{}.ln_1",
    **{f"block_{{}}/attention/{x}_proj": Stored("h.{}.attn.c_attn", n, 3, True) for n, x in enumerate("qkv")},
    "block_{}/attention/o_proj": Stored("h.{}.attn.c_proj", has_inputs_first=True),
    "block_{}/mlp_norm": "h.{}.ln_2",
    "block_{}/mlp/up_proj": Stored("h.{}.mlp.c_fc", has_inputs_first=True),
    "block_{}/mlp/down_proj": Stored("h.{}.mlp.c_proj", has_inputs_first=True),
    "norm": "ln_f",
}


def draw(request: Request) -> Blueprint:
    config = request.config
    config.require(add_cross_attention=False)
    width, context = config.head_width("n_embd", "n_head"), config("n_positions", 1024)
    scale = width**-0.5 if config.flag("scale_attn_weights", True) else 1

    def norm(name: str) -> L.Layer:
        return L.LayerNormalization(epsilon=config.number("layer_norm_epsilon", 1e-5), name=name)

    embedding = L.ReversibleEmbedding(config("vocab_size"), config("n_embd"), name="embedding")
    x = L.PositionalEmbedding(context, name="positions")(embedding(ids := token_ids()))
    x = L.Dropout(config.rate("embd_pdrop", 0.1), name="dropout")(x)
    for number in range(config("n_layer", check=layer_count)):
        attention = SelfAttention(
            config("n_head"), width, causal=True, dropout=config.rate("attn_pdrop", 0.1), name="attention",
            scale=scale / (number + 1) if config.flag("scale_attn_by_inverse_layer_idx", False) else scale,
        )  # fmt: skip
        function = config("activation_function", "gelu_new", activation)
        mlp = FeedForward(config("n_inner", 4 * config("n_embd")), function, name="mlp")
        options = {"dropouts": config.rate("resid_pdrop", 0.1), "remat": request.remat, "name": f"block_{number}"}
        x = Block(norm("attention_norm"), attention, norm("mlp_norm"), mlp, **options)(x)
    spare = ["h.*.attn.bias", "h.*.attn.masked_bias"]
    plan = Blueprint(ids, norm("norm")(x), NAMES, "transformer.", spare, context=context)
    return with_decoder_head(plan, request, embedding, config.flag("tie_word_embeddings", True))
