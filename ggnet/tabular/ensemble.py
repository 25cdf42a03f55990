"""The network and the loss of `gg.dnn`."""

import itertools
from typing import Annotated, Any

import numpy as np

from ggnet import initializers
from ggnet.base import checks
from ggnet.base.checks import Count, Number, Rate
from ggnet.graph import functions as f
from ggnet.graph.noise import dropout_mask
from ggnet.graph.nonlinear import logits_behind
from ggnet.graph.tensor import Array, Tensor
from ggnet.graph.variable import Variable
from ggnet.layers.layer import Layer
from ggnet.layers.symbolic import OpenShape
from ggnet.losses import Loss
from ggnet.tabular.families import FAMILIES, GRAPH, Targets

#: A column with more levels than this gets an embedding, and one with fewer a unit per level.
MOST_ONE_HOT = 100
_EMBEDDING, _GATE_PACE, _CLIP = 4, 5, 3
_Sizes = Annotated[tuple[int, ...], checks.sequence(checks.natural)]
_Numbers = Annotated[Any, checks.numbers_array]


class TableEnsemble(Layer):
    """Small networks that train as one, each beside a linear path. It gives (rows, members, units).

    A row holds numbers, and then the codes of categories. Each number is clipped smoothly, and also cut into `ramps`
    that rise from 0 to 1 between two knots. A learned gate weighs each column.
    """

    units: Count
    members: Count
    hidden: _Sizes
    ramps: _Sizes
    levels: _Sizes
    dropout: Rate = 0.0

    def _fixed_weight(self, name: str, *shape: int) -> Variable:
        return self.add_weight([max(size, 1) for size in shape], "zeros", trainable=False, name=name)

    def _kernel(self, shape: tuple[int, ...], inputs: int, name: str) -> Variable:
        return self.add_weight(shape, initializers.RandomNormal(stddev=inputs**-0.5), name=name)

    def build(self, input_shape: OpenShape) -> None:
        count, members, first = len(self.ramps), self.members, self.hidden[0]
        sizes = [*self.ramps, *(size * (size <= MOST_ONE_HOT) for size in self.levels)]
        #: The column of each feature: the numbers, their ramps, and the levels.
        self._sources = np.append(np.arange(count), np.repeat(np.arange(len(sizes)), sizes)).astype(int)
        self._codes = np.concatenate([[], *map(np.arange, sizes[count:])])
        self._embedded = [(count + place, size) for place, size in enumerate(self.levels) if size > MOST_ONE_HOT]
        width = len(self._sources)
        self.limits, self.knots = (
            self._fixed_weight("limits", 2, count),
            self._fixed_weight("knots", 2, sum(self.ramps)),
        )
        self.scaling = self._fixed_weight("scaling", 2, width)
        self.linear = self._fixed_weight("linear", count + width, members * self.units)
        self.linear_bias = self._fixed_weight("linear_bias", members, self.units)
        self.gate = self.add_weight((len(sizes), members), "zeros", name="gate")
        self.first = self._kernel((max(width, 1), members * first), len(sizes), "first")
        self.first_bias = self.add_weight((members * first,), initializers.RandomNormal(stddev=0.3), name="first_bias")
        if inputs := len(self._embedded) * _EMBEDDING:
            rows = sum(size for _, size in self._embedded)
            self.embeddings = self.add_weight((rows, members * _EMBEDDING), "zeros", name="embeddings")
            self.mixer = self._kernel((members, inputs, first), _EMBEDDING, "mixer")
        pairs = list(itertools.pairwise(self.hidden))
        self._kernels = [self._kernel((members, *pair), pair[0], "kernel") for pair in pairs]
        self._kernels.append(self.add_weight((members, self.hidden[-1], self.units), "zeros", name="kernel"))
        self._biases = [self.add_weight((members, 1, x.shape[-1]), "zeros", name="bias") for x in self._kernels]

    def features(self, x: Tensor) -> Tensor:
        """What the first layer sees."""
        count, end = len(self.ramps), len(self.ramps) + sum(self.ramps)
        parts = [x[:, :count] * f.rsqrt(1 + f.square(x[:, :count] / _CLIP))] if count else []
        if end > count:
            parts.append(f.clip((f.take(x, self._sources[count:end], 1) - self.knots[0]) * self.knots[1], 0, 1))
        if len(self._codes):
            parts.append(f.equal(f.take(x, self._sources[end:], 1), self._codes) * 1.0)
        return f.multiply(f.concatenate(parts or [0 * x[:, :1]], 1) - self.scaling[0], self.scaling[1])

    def linear_features(self, x: Tensor) -> Tensor:
        """The numbers within their limits, and then the features."""
        numbers = [f.clip(x[:, : len(self.ramps)], self.limits[0], self.limits[1])] if self.ramps else []
        return f.concatenate([*numbers, self.features(x)], 1)

    def blend(self, share: float, weights: Array) -> None:
        """Gives the networks this share, and the rest to a linear path whose `weights` start with its biases."""
        for last in (self._kernels[-1], self._biases[-1]):
            last.assign(share * last.numpy())
        self.linear.assign((1 - share) * weights[1:].reshape(self.linear.shape))
        self.linear_bias.assign((1 - share) * weights[0])

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        rows, members = inputs.shape[0], self.members
        gates = 1 + _GATE_PACE * f.take(self.gate, self._sources if len(self._sources) else [0], 0)
        kernel = f.reshape(f.reshape(self.first, (*gates.shape, -1)) * gates[..., None], self.first.shape)
        h = f.swapaxes(f.reshape(self.features(inputs) @ kernel + self.first_bias, (rows, members, -1)), 0, 1)
        if self._embedded:
            places, sizes = np.transpose(self._embedded)
            vectors = f.take(self.embeddings, f.take(inputs, places, 1) + (np.cumsum(sizes) - sizes), 0)
            by_member = f.moveaxis(f.reshape(vectors, (rows, -1, members, _EMBEDDING)), 2, 0)
            h = h + f.reshape(by_member, (members, rows, -1)) @ self.mixer
        for weights, bias in zip(self._kernels, self._biases, strict=True):
            h = f.silu(h)
            h = (h * dropout_mask(h.shape, self.dropout, None) if training and self.dropout else h) @ weights + bias
        linear = f.reshape(self.linear_features(inputs) @ self.linear, (rows, members, -1)) + self.linear_bias
        return f.add(f.swapaxes(h, 0, 1), linear)


def link_of(outputs: Any, start: Any, members: int) -> Any:
    """(rows, members, units) from a network's outputs, which are steps from `start`. It leaves absent units there."""
    reshape: Any = np.reshape if isinstance(outputs, np.ndarray) else f.reshape
    outputs = reshape(outputs, (outputs.shape[0], members, -1))
    if (given := outputs.shape[-1]) > len(start):
        return outputs[..., 1:] - outputs[..., :1] + start
    return (outputs if given == len(start) else outputs * np.eye(len(start))[0]) + start


class FamilyLoss(Loss):
    """A row of targets has the fields of `Targets`, and then the member that must not learn from it."""

    family: Annotated[str, checks.one_of(*FAMILIES)]
    parameter: Number
    start: _Numbers
    members: Count = 1
    ending: Annotated[str | None, checks.one_of(None, "softmax", "sigmoid")] = None

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y_true = f.reshape(y_true, (y_true.shape[0], -1))
        y, event, weight, offset, fold = (y_true[:, place : place + 1] for place in range(5))
        targets = Targets(y, event, weight * f.not_equal(fold, np.arange(self.members)), offset)
        outputs = logits_behind(y_pred, self.ending) if self.ending else y_pred
        link = link_of(outputs, np.array(self.start), self.members)
        values = FAMILIES[self.family].loss(GRAPH, targets, link[..., 0] + offset, link, self.parameter)
        return f.divide(f.sum(values * targets.weight, 1), max(self.members - 1, 1))
