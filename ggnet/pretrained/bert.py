"""BERT, DistilBERT and RoBERTa."""

from typing import Annotated, Any

from ggnet import layers as L
from ggnet.base import checks
from ggnet.base.checks import Count, Natural, Text
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph.tensor import Tensor
from ggnet.pretrained import sentences
from ggnet.pretrained.blocks import Block, FeedForward, Padding, Pool, SelfAttention, activated
from ggnet.pretrained.blueprints import Blueprint, Request, token_ids
from ggnet.pretrained.configs import Config, activation, layer_count

_EMBEDDINGS = {
    "embedding": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "positions/table": "embeddings.position_embeddings",
    "segments/table": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
}
_PARTS = *(f"attention/{x}_proj" for x in "qkvo"), "attention_norm", "mlp/up_proj", "mlp/down_proj", "mlp_norm"
_HEAD = "pooler", "transform", "transform_norm", "word_bias"
#: The path to a block, the names of its `_PARTS`, and those of the layers of `_HEAD`.
_BERT = (
    "encoder.layer",
    "attention.self.query attention.self.key attention.self.value attention.output.dense attention.output.LayerNorm "
    "intermediate.dense output.dense output.LayerNorm",
    "pooler.dense cls.predictions.transform.dense cls.predictions.transform.LayerNorm cls.predictions",
)
_ROBERTA = *_BERT[:2], "classifier.dense lm_head.dense lm_head.layer_norm lm_head"
_DISTILBERT = (
    "transformer.layer",
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.lin2 output_layer_norm",
    "pre_classifier vocab_transform vocab_layer_norm vocab_projector",
)
_DISTILBERT_KEYS = {
    "dim": "hidden_size", "n_heads": "num_attention_heads", "n_layers": "num_hidden_layers",
    "hidden_dim": "intermediate_size", "activation": "hidden_act", "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}  # fmt: skip
_TIED = ["*.decoder.weight", "vocab_projector.weight"]
_ANY_HEAD = ["cls.*", "lm_head.*", "vocab_*", "classifier.*", "pre_classifier.*", "qa_outputs.*"]


class CountedPositions(L.Layer):
    """RoBERTa numbers the real tokens, from `first` on."""

    count: Count
    first: Count
    supports_masking = True

    def build(self, input_shape: Any) -> None:
        self.table = L.Embedding(self.count, input_shape[-1], name="table")
        self.table.build()

    def call(self, inputs: Tensor, mask: Any = None) -> Any:
        if inputs.shape[1] > self.count - self.first:
            raise ShapeError(f"It has only {self.count - self.first} positions.")
        real = f.ones(inputs.shape[:2]) if mask is None else f.cast(mask, "float32")
        return inputs + self.table(f.cumsum(real, 1) * real + (self.first - 1))


class Segments(L.Layer):
    """Adds the first vector up to the first `separator` among the ids, and the second vector after it."""

    count: Count
    separator: Annotated[Natural | None, checks.optional(checks.natural)] = None
    supports_masking = True
    _takes_list = True

    def build(self, input_shape: Any) -> None:
        self.table = L.Embedding(self.count, input_shape[0][-1], name="table")
        self.table.build()

    def call(self, inputs: list[Tensor]) -> Any:
        x, ids = inputs
        if self.separator is None or self.count == 1:
            return x + self.table(f.zeros((1, 1)))
        ends = f.cast(f.equal(ids, self.separator), "float32")
        return x + self.table(f.greater(f.cumsum(ends, 1) - ends, 0) * (1.0 if x.mask is None else x.mask))


class Activated(L.Layer):
    activation: Text
    supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        return activated(self.activation, inputs)


class Bias(L.Layer):
    supports_masking = True

    def build(self, input_shape: Any) -> None:
        self.bias = self.add_weight(input_shape[-1:], "zeros", name="bias")

    def call(self, inputs: Tensor) -> Tensor:
        return f.add(inputs, self.bias)


def draw(request: Request) -> Blueprint:
    config, kind = request.config, request.config.values["model_type"].removeprefix("xlm-")
    if is_distilled := kind == "distilbert":
        config = Config({_DISTILBERT_KEYS.get(key, key): x for key, x in config.values.items()}, config.where)
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    path, parts, heads = {"bert": _BERT, "roberta": _ROBERTA, "distilbert": _DISTILBERT}[kind]
    names: dict[str, Any] = _EMBEDDINGS | dict(zip(_HEAD, heads.split(), strict=True))
    names |= {f"block_{{}}/{a}": f"{path}.{{}}.{b}" for a, b in zip(_PARTS, parts.split(), strict=True)}
    width, context = config("hidden_size"), config("max_position_embeddings", 512)
    rate, function = config.rate("hidden_dropout_prob", 0.1), config("hidden_act", "gelu", activation)

    def norm(name: str) -> L.Layer:
        return L.LayerNormalization(epsilon=config.number("layer_norm_eps", 1e-12), name=name)

    def masked(x: Any) -> Any:
        return x if request.pad is None else Padding(request.pad, name=f"{x.name}_padding")([x, ids])

    embedding = L.ReversibleEmbedding(config("vocab_size"), width, name="embedding")
    x = masked(embedding(ids := token_ids()))
    first = config("pad_token_id", 1, checks.integer(0, context - 2)) + 1 if kind == "roberta" else 0
    x = (
        CountedPositions(context, first, name="positions")
        if first
        else L.PositionalEmbedding(context, name="positions")
    )(x)
    if not is_distilled:
        x = Segments(config("type_vocab_size", 2), request.separator if kind == "bert" else None, name="segments")(
            [x, ids]
        )
    x = L.Dropout(rate, name="dropout")(norm("embedding_norm")(x))
    for number in range(config("num_hidden_layers", check=layer_count)):
        sizes = config("num_attention_heads"), config.head_width("hidden_size", "num_attention_heads")
        attention = SelfAttention(*sizes, dropout=config.rate("attention_probs_dropout_prob", 0.1), name="attention")
        mlp = FeedForward(config("intermediate_size"), function, name="mlp")
        x = Block(
            norm("attention_norm"), attention, norm("mlp_norm"), mlp, norm_first=False,
            dropouts=(rate * (not is_distilled), rate), remat=request.remat, name=f"block_{number}",
        )(x)  # fmt: skip
    spare = ["embeddings.position_ids", "embeddings.token_type_ids", "pooler.dense.*", "cls.seq_relationship.*"]
    plan = Blueprint(ids, x, names, f"{kind}.", spare, context=context - first)

    task = request.task("MaskedLM", "PreTraining", "SequenceClassification", "TokenClassification", "QuestionAnswering")
    if sentences.add_pooling(plan, request) or request.head is not None:
        plan.outputs = Pool(["cls"], name="pool")(x) if plan.outputs is x else plan.outputs
        plan.spare += _ANY_HEAD
        return plan.with_head(request.head or 0, None, rate)
    if task == "SequenceClassification":
        x, rate = Pool(["cls"], name="pool")(x), config.rate("classifier_dropout", rate)
        x = L.Dropout(rate, name="pool_dropout")(x) if kind == "roberta" else x
        plan.outputs = L.Dense(width, "relu" if is_distilled else "tanh", name="pooler")(x)
        stored = "classifier.out_proj" if kind == "roberta" else "classifier"
        return plan.with_head(
            request.label_count(), stored, config.rate("seq_classif_dropout", 0.2) if is_distilled else rate
        )
    if task == "QuestionAnswering":
        plan.with_head(2, "qa_outputs").task = None
    elif task == "TokenClassification":
        plan.with_head(request.label_count(), "classifier", config.rate("classifier_dropout", rate)).task = "steps"
    elif task:
        config.require(tie_word_embeddings=True)
        x = Activated("gelu" if kind == "roberta" else function, name="activation")(L.Dense(width, name="transform")(x))
        plan.outputs = masked(Bias(name="word_bias")(embedding(norm("transform_norm")(x), reverse=True)))
        plan.spare, plan.tied, plan.task = [*plan.spare, "*.decoder.bias"], _TIED, "steps"
    return plan
