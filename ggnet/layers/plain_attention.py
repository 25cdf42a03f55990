"""Attention without projections or heads, on a list of tensors."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Flag, Rate, Seed
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph.library.making import tri
from ggnet.graph.noise import dropout_mask
from ggnet.graph.tensor import Tensor
from ggnet.layers.layer import Layer
from ggnet.layers.shapes import feature_count, require_features
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape

__all__ = ["AdditiveAttention", "Attention"]

#: What Keras takes from the score of a hidden key. A query with no other key gets the mean of the values.
_HIDDEN = 1e9


def _pair_sums(query: Tensor, key: Tensor) -> Tensor:
    return f.add(f.expand_dims(query, -2), f.expand_dims(key, -3))


class _Attending(Layer):
    _: KW_ONLY
    use_scale: Flag = False
    """Whether the scores have a learned `scale`."""
    score_mode: Annotated[str, checks.one_of("dot", "concat")] = "dot"
    """"dot" scores by `scale * query · key`, and "concat" by the sum of `tanh(scale * (query + key))`, times a learned
    number."""
    dropout: Rate = 0.0
    """In training, the fraction of the attention weights that is dropped."""
    seed: Seed = None
    """Fixes its random draws, which still differ from step to step. None uses the model's seed."""
    _takes_list = True
    _fixed = "use_scale", "score_mode"

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        raise NotImplementedError

    def _require_two_or_three(self, inputs: Sequence[Any]) -> None:
        if len(inputs) not in (2, 3):
            raise ArgumentError(
                f"{title_of(self)} takes [query, value] or [query, value, key], got a list of {len(inputs)}."
            )

    def call(
        self,
        inputs: Sequence[Tensor],
        mask: Any = None,
        training: bool = False,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> Any:
        self._require_two_or_three(inputs)
        for name, flag in (("use_causal_mask", use_causal_mask), ("return_attention_scores", return_attention_scores)):
            checks.checked(title_of(self), name, flag, checks.flag)
        query, value, key = *inputs[:2], inputs[-1]
        if min(x.ndim for x in inputs) < 2 or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
            raise ShapeError("The key needs the query's width, and the value's length.")
        real_queries, real_keys, *_ = mask or (None, None)
        scores = self._scores(query, key)
        allowed: Any = tri(*scores.shape[-2:]) if use_causal_mask else None
        if real_keys is not None:
            real_keys = f.expand_dims(f.not_equal(real_keys, 0), -2)
            allowed = real_keys if allowed is None else real_keys * allowed
        weights = f.softmax(scores if allowed is None else scores - (1 - allowed) * _HIDDEN)
        if training and self.dropout:
            weights = weights * dropout_mask(weights.shape, self.dropout, self.seed)
        output = f.matmul(weights, value)
        if real_queries is not None:
            output = output * f.expand_dims(f.not_equal(real_queries, 0), -1)
        return (output, weights) if return_attention_scores else output

    def _checked_mask(self, inputs: Any, mask: Any) -> Any:
        # The key's may be left out.
        is_short = isinstance(mask, list | tuple) and len(mask) == 2 < len(inputs)
        return super()._checked_mask(inputs[:2] if is_short else inputs, mask)

    def compute_mask(self, inputs: Sequence[Tensor], mask: Any) -> Any:
        return None if mask is None else mask[0]


class Attention(_Attending):
    """Luong's attention, without projections or heads: `layer([query, value])` or `layer([query, value, key])`.

    A call also takes `use_causal_mask=True`, and `return_attention_scores=True` for `(output, scores)`. Padded values
    are left out, and a padded query gives zeros.

    Shapes:
        input: query (batch, queries, width), value (batch, keys, value width) and key (batch, keys, width)
        output: (batch, queries, value width)
        scores: (batch, queries, keys)
        weights: the scalars `scale`, with `use_scale`, and `concat_score_weight`, with "concat"
    """

    use_scale: Flag = False
    score_mode: Annotated[str, checks.one_of("dot", "concat")] = "dot"
    dropout: Rate = 0.0
    seed: Seed = None

    def build(self, input_shape: Any) -> None:
        self.scale = self.add_weight((), "ones", name="scale") if self.use_scale else None
        is_concat = self.score_mode == "concat"
        self.concat_score_weight = self.add_weight((), "ones", name="concat_score_weight") if is_concat else None

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        is_dot = self.concat_score_weight is None
        x = f.matmul(query, f.swapaxes(key, -1, -2)) if is_dot else _pair_sums(query, key)
        x = x if self.scale is None else x * self.scale
        return x if is_dot else f.multiply(f.sum(f.tanh(x), -1), self.concat_score_weight)


class AdditiveAttention(_Attending):
    """Bahdanau's attention, called like `Attention`. A score is the sum of `scale * tanh(query + key)`.

    Args:
        score_mode: It changes nothing in this layer.

    Shapes:
        input: query (batch, queries, width), value (batch, keys, value width) and key (batch, keys, width)
        output: (batch, queries, value width)
        weights: `scale` (width,), with `use_scale`
    """

    use_scale: Flag = True
    dropout: Rate = 0.0

    def build(self, input_shape: Sequence[OpenShape]) -> None:
        self._require_two_or_three(input_shape)
        self.scale = self.add_weight((feature_count(input_shape[0]),), name="scale") if self.use_scale else None

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        terms = f.tanh(_pair_sums(query, key))
        if self.scale is None:
            return f.sum(terms, -1)
        require_features(query, self.scale.size)
        return f.sum(terms * self.scale, -1)
