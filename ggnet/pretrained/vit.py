"""The vision transformer, and DINOv2."""

from typing import Annotated, Any

from ggnet import layers as L
from ggnet.base import checks
from ggnet.graph import functions as f
from ggnet.graph import resampling
from ggnet.graph.tensor import Tensor
from ggnet.graph.trace import is_compared
from ggnet.pretrained.blocks import Block, FeedForward, Pool, SelfAttention
from ggnet.pretrained.blueprints import Blueprint, Request, Stored, pixels
from ggnet.pretrained.configs import activation, layer_count

_pair = checks.per_axis(2, checks.count)
_ENDS = {
    "patches": "embeddings.patch_embeddings.projection",
    "tokens/cls": "embeddings.cls_token",
    "tokens/positions": "embeddings.position_embeddings",
    "norm": "layernorm",
}
_ATTENTION = {
    **{f"attention/{name[0]}_proj": f"attention.attention.{name}" for name in ("query", "key", "value")},
    "attention/o_proj": "attention.output.dense",
}
_VIT = {
    "attention_norm": "layernorm_before", "mlp_norm": "layernorm_after",
    "mlp/up_proj": "intermediate.dense", "mlp/down_proj": "output.dense",
}  # fmt: skip
_DINO = {
    "attention_norm": "norm1", "mlp_norm": "norm2", "mlp/up_proj": "mlp.fc1", "mlp/down_proj": "mlp.fc2",
    "attention_scale": "layer_scale1.lambda1", "mlp_scale": "layer_scale2.lambda1",
}  # fmt: skip
_GATED = {
    **{
        f"block_{{}}/mlp/{x}_proj": Stored("encoder.layer.{}.mlp.weights_in", n, 2)
        for n, x in enumerate(("gate", "up"))
    },
    "block_{}/mlp/down_proj": "encoder.layer.{}.mlp.weights_out",
}


class PatchTokens(L.Layer):
    """A class token and then the patches, each with its position. Those of another `grid` are interpolated."""

    grid: Annotated[tuple[int, int], _pair]

    def build(self, input_shape: Any) -> None:
        self.cls = self.add_weight(input_shape[-1:], "zeros", name="cls")
        self.positions = self.add_weight((1 + self.grid[0] * self.grid[1], input_shape[-1]), "zeros", name="positions")

    def call(self, inputs: Tensor) -> Tensor:
        (batch, rows, columns, width), places = inputs.shape, self.positions[1:]
        if (rows, columns) != self.grid or is_compared():
            places = f.reshape(places, (*self.grid, width))
            for axis, count in enumerate((rows, columns)):
                places = resampling.resized(places, axis, count, resampling.TORCH_CUBIC, False)
        patches = f.reshape(inputs, (batch, -1, width)) + f.reshape(places, (-1, width))
        return f.concatenate([f.broadcast_to(self.cls + self.positions[0], (batch, 1, width)), patches], 1)


def draw(request: Request) -> Blueprint:
    config, kind = request.config, request.config.values["model_type"]
    is_dino, width, rate = kind == "dinov2", config("hidden_size"), config.rate("hidden_dropout_prob", 0)
    is_gated = is_dino and config.flag("use_swiglu_ffn", False)
    parts = _ATTENTION | (_DINO if is_dino else _VIT)
    names: dict[str, Any] = _ENDS | {f"block_{{}}/{ours}": f"encoder.layer.{{}}.{x}" for ours, x in parts.items()}
    patch, image = config("patch_size", 14 if is_dino else 16, _pair), config("image_size", 224, _pair)
    units = int(width * config.number("mlp_ratio", 4)) if is_dino else config("intermediate_size")
    units, function = (
        (-(-(units * 2 // 3) // 8) * 8, "silu") if is_gated else (units, config("hidden_act", "gelu", activation))
    )

    def norm(name: str) -> L.Layer:
        return L.LayerNormalization(epsilon=config.number("layer_norm_eps", 1e-6 if is_dino else 1e-12), name=name)

    images, x = pixels(request.checkpoint)
    x = L.Conv2D(width, patch, patch, name="patches")(x)
    x = L.Dropout(rate, name="dropout")(PatchTokens((image[0] // patch[0], image[1] // patch[1]), name="tokens")(x))
    for number in range(config("num_hidden_layers", check=layer_count)):
        attention = SelfAttention(
            config("num_attention_heads"), config.head_width("hidden_size", "num_attention_heads"), name="attention",
            use_bias=config.flag("qkv_bias", True), dropout=config.rate("attention_probs_dropout_prob", 0),
        )  # fmt: skip
        mlp = FeedForward(units, function, gated=is_gated, name="mlp")
        x = Block(
            norm("attention_norm"), attention, norm("mlp_norm"), mlp,
            dropouts=(rate, rate * (not is_dino)), drop_path=config.rate("drop_path_rate", 0) * is_dino,
            layer_scale=is_dino, remat=request.remat, name=f"block_{number}",
        )(x)  # fmt: skip
    spare = ["embeddings.mask_token", "pooler.dense.*"]
    plan = Blueprint(images, norm("norm")(x), names | (_GATED if is_gated else {}), f"{kind}.", spare)
    if not request.task("ImageClassification") and request.head is None:
        return plan
    plan.outputs = Pool(["cls", "patches"] if is_dino and request.head != 0 else ["cls"], name="pool")(plan.outputs)
    if request.head is None:
        return plan.with_head(request.label_count(), "classifier")
    plan.spare.append("classifier.*")
    return plan.with_head(request.head, None)
