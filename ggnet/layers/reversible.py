"""An embedding that also gives logits for its ids."""

from dataclasses import KW_ONLY
from typing import Any

from ggnet.base import checks
from ggnet.base.checks import Flag, Float32, OptionalPositive
from ggnet.graph import functions as f
from ggnet.graph import low_rank
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Tensor
from ggnet.layers.embedding import Vocabulary
from ggnet.layers.shapes import require_features
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape

__all__ = ["ReversibleEmbedding"]


class ReversibleEmbedding(Vocabulary):
    """An `Embedding` which, called with `reverse=True`, turns vectors into a logit for each id.

    Shapes:
        input: ids of shape (batch, ...), or in reverse (batch, ..., output_dim)
        output: (batch, ..., output_dim), or in reverse (batch, ..., input_dim)
        weights: `embeddings` (input_dim, output_dim) and, if not tied, `reverse_embeddings` (output_dim, input_dim)

    Example:
        >>> layer = L.ReversibleEmbedding(100, 8)
        >>> layer(layer(np.array([[5, 9]])), reverse=True).shape
        (1, 2, 100)
    """

    tie_weights: Flag = True
    """Whether the reverse direction uses the same table, transposed."""
    _: KW_ONLY
    reverse_dtype: Float32 = None
    """None or "float32", which are the same."""
    logit_soft_cap: OptionalPositive = None
    """If given, the logits become `tanh(logits / cap) * cap`."""

    def build(self, input_shape: OpenShape | None = None) -> None:
        super().build(input_shape)
        if not self.tie_weights:
            shape = self.output_dim, self.input_dim
            self.reverse_embeddings = self.add_weight(shape, self.embeddings_initializer, name="reverse_embeddings")

    def call(self, inputs: Tensor, reverse: bool = False) -> Tensor:
        if not checks.checked(title_of(self), "reverse", reverse, checks.flag):
            return with_mask(super().call(inputs), super().compute_mask(inputs, None))
        require_features(inputs, self.output_dim)
        kernel = f.transpose(self.embeddings) if self.tie_weights else self.reverse_embeddings
        logits = low_rank.dense(inputs, kernel, None)
        return logits if (cap := self.logit_soft_cap) is None else f.multiply(f.tanh(logits / cap), cap)

    def compute_mask(self, inputs: Tensor, mask: Any = None) -> None:
        """`call` gives the mask, since only it knows the direction."""
