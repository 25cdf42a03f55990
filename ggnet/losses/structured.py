"""Losses that are no mean over an output's units: of overlaps, of pairs in a batch, and of alignments in time."""

from typing import Annotated, Any

from ggnet.base import checks
from ggnet.base.checks import Flag, NonNegative, Number, Positive
from ggnet.errors import ShapeError
from ggnet.graph import alignment, targets
from ggnet.graph import functions as f
from ggnet.graph.tensor import Tensor
from ggnet.losses.loss import EPSILON, Formula, as_function, publish
from ggnet.tracing.function import run_or_trace

__all__ = ["CTC", "Circle", "Dice", "Tversky", "circle", "ctc", "dice", "tversky"]


class _Overlap(Formula):
    axis: Annotated[int | tuple[int, ...] | None, checks.optional(checks.one_or_many(checks.integer()))] = None
    """The axes to sum over, such as (1, 2, 3) for a loss for each image. None gives one number for the whole batch,
    which depends on the batch size, and which sample weights can only scale."""

    _positions = "reduction name axis dtype"

    def _sizes(self, y_true: Tensor, y_pred: Tensor) -> list[Tensor]:
        """Of the intersection, the target and the output, without padding."""
        y, mask = self._aligned(y_true, y_pred), targets.mask_for(y_pred, y_pred)
        return [f.sum(x if mask is None else x * mask, self.axis) for x in (y * y_pred, y, y_pred)]


class Dice(_Overlap):
    """1 minus twice the intersection over the sum of both sizes, for masks and probabilities of one shape."""

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        both, wanted, given = self._sizes(y_true, y_pred)
        return f.subtract(1, 2 * both / (wanted + given + EPSILON))


class Tversky(_Overlap):
    """As `Dice`, with a weight for each kind of mistake. With both at 0.5, it is `Dice`."""

    alpha: NonNegative = 0.5
    """The weight of what was missed."""
    beta: NonNegative = 0.5
    """The weight of what was wrongly found."""

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        both, wanted, given = self._sizes(y_true, y_pred)
        return f.subtract(1, both / (both + self.alpha * (wanted - both) + self.beta * (given - both) + EPSILON))


class Circle(Formula):
    """For embeddings of length 1 and integer labels: draws a batch's rows of one class together, and others apart.

    A row counts only if the batch has both another row of its class and one of another class, so the value depends on
    the batch size.

    Shapes:
        y_true: (batch,)
        y_pred: (batch, features)
    """

    gamma: Positive = 80.0
    """The factor of each pair's term. The larger, the more the hardest pairs decide."""
    margin: Number = 0.4
    """The slack: cosines within a class should be above `1 - margin`, and those between classes below `margin`."""
    remove_diagonal: Flag = True
    """Whether a row's pair with itself is left out."""

    def _pairs(self, labels: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """Which are of one class, and which are not."""
        is_same = f.equal(f.reshape(labels, (-1, 1)), f.reshape(others, -1))
        is_apart = f.not_equal(f.arange(labels.size)[:, None], f.arange(others.size))
        return f.logical_and(is_same, is_apart) if self.remove_diagonal else is_same, f.logical_not(is_same)

    def _has_both(self, labels: Tensor, others: Tensor) -> Tensor:
        return f.cast(f.logical_and(*(f.any(side, 1) for side in self._pairs(labels, others))), "float32")

    def _against(self, labels: Tensor, points: Tensor, other_labels: Tensor, others: Tensor) -> Tensor:
        for y, x in ((labels, points), (other_labels, others)):
            if x.ndim != 2 or y.shape not in (x.shape[:1], (x.shape[0], 1)):
                raise ShapeError(
                    f"{self._kind} needs labels of shape (rows,) and embeddings of shape (rows, features), "
                    f"got {y.shape} and {x.shape}."
                )
        margin, distance = self.margin, f.maximum(1 - f.matmul(points, f.transpose(others)), 0)
        pulls = f.maximum(distance + margin, 0) * (distance - margin)
        pushes = f.maximum(1 + margin - distance, 0) * (1 - margin - distance)
        # Infinity in the place of -1e30 would give a row without pairs a gradient of NaN.
        sums = [
            f.logsumexp(f.where(side, self.gamma * terms, -1e30), 1)
            for side, terms in zip(self._pairs(labels, other_labels), (pulls, pushes), strict=True)
        ]
        return f.softplus(f.add(*sums))

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return self._against(y_true, y_pred, y_true, y_pred)

    def _counted(self, y_true: Tensor, y_pred: Tensor, values: Tensor) -> Tensor | None:
        return self._has_both(y_true, y_true)


def circle(
    y_true: Any,
    y_pred: Any,
    ref_labels: Any = None,
    ref_embeddings: Any = None,
    remove_diagonal: bool = True,
    gamma: float = 80,
    margin: float = 0.4,
) -> Any:
    """`Circle` for each row, not yet reduced: against the batch itself, or against references.

    `y_true` has the labels, and `y_pred` the embeddings. `ref_labels` and `ref_embeddings` are those of the references.
    `remove_diagonal`, `gamma` and `margin` are as in the class.
    """
    others = y_true if ref_labels is None else ref_labels, y_pred if ref_embeddings is None else ref_embeddings
    loss = Circle(gamma, margin, remove_diagonal)
    return run_or_trace(lambda: loss._against(*targets.floats(y_true, y_pred, *others)))


class CTC(Formula):
    """Connectionist temporal classification, for label sequences whose places in time are not known.

    The class 0 is the blank, and also pads the labels at their end. Masked steps do not count.

    Shapes:
        y_true: (batch, length), integer labels
        y_pred: (batch, steps, classes), logits
    """

    def _per_row(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        alignment.require_sequences(y_true, y_pred)
        counts = f.sum(f.cast(f.not_equal(y_true, 0), "float32"), -1, True)
        return alignment.aligned_loss(y_true, y_pred, counts, targets.mask_for(y_pred[..., 0], y_pred), 0)


publish(circle, Circle, "losses")
ctc, dice, tversky = map(as_function, (CTC, Dice, Tversky))
