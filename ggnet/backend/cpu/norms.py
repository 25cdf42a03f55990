"""The forms of norms. Those over columns are written as elementwise steps, which chain with their neighbours."""

from typing import Any, NamedTuple

from ggnet.backend.cpu.kernel_calls import form, kernel, threads_for
from ggnet.backend.expansions import present
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph import primitives as p
from ggnet.graph.tensor import Tensor


def rows_of(x: Tensor) -> dict[str, Any]:
    return {"rows": x.size // x.shape[-1], "width": x.shape[-1]}


def _or_full(weight: Tensor | None, x: Tensor, value: float) -> Tensor:
    return p.full(x.shape[-1:], value) if weight is None else weight


def _normalize(x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, centre: bool) -> list[Tensor]:
    inputs = {"x": x, "scale": _or_full(scale, x, 1), "offset": _or_full(offset, x, 0)}
    outputs = {"y": x.shape, "statistics": (rows_of(x)["rows"], 2)}
    return kernel("normalize", inputs, outputs, effort=3, epsilon=epsilon, centre=centre, **rows_of(x))


@form
def normalize_rows(*arguments: Any) -> Tensor:
    return _normalize(*arguments)[0]


@form
def normalize_rows_gradient(
    g: Tensor, x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, centre: bool
) -> list[Tensor]:
    statistics = _normalize(x, scale, offset, epsilon, centre)[1]
    parts = min(-(-rows_of(x)["rows"] // 32), max(64, threads_for(x.size)))
    inputs = {"x": x, "scale": _or_full(scale, x, 1), "statistics": statistics, "g": g}
    outputs = {"dx": x.shape, "sums": (parts, 2, x.shape[-1])}
    dx, sums = kernel("normalize_gradient", inputs, outputs, parts=parts, centre=centre, **rows_of(x))
    return present([dx, *f.unstack(f.sum(sums, 0))], [x, scale, offset])


class _Moments(NamedTuple):
    """Of (items, places, channels), over the places and each group of channels.

    They take one pass, about a guess at the mean. The guess is the mean of an eighth of the places, so it is within
    three deviations of the true one, and the variance loses few digits.
    """

    groups: int
    guess: Tensor
    shifted: Tensor
    #: The mean of `shifted`.
    miss: Tensor
    variance: Tensor
    inverse: Tensor
    slope: Tensor

    @classmethod
    def of(cls, x: Tensor, groups: int, scale: Tensor | None, epsilon: float) -> "_Moments":
        places = x.shape[1]
        sample = x[:, : -(-places // 8)]
        shifted = x - (guess := _by_group(f.mean(sample, 1, True), groups))
        sums = f.sum(shifted, 1, True), f.sum(shifted * shifted, 1, True)
        miss, squares = (_by_group(total * (1 / places), groups) for total in sums)
        # Squares that overflow give an infinite variance, as in the definition, and not NaN.
        variance = f.relu(squares - f.minimum(miss * miss, 3e38))
        inverse = f.rsqrt(variance + epsilon)
        return cls(groups, guess, shifted, miss, variance, inverse, inverse if scale is None else inverse * scale)

    def normalized(self, offset: Tensor | None) -> Tensor:
        shift = nn.biased(-self.miss * self.slope, offset)
        return f.add(self.shifted * self.slope, shift)

    def gradients(self, g: Tensor) -> list[Tensor]:
        """By the inputs, the scale and the offset."""
        total, along = f.sum(g, 1, True), f.sum(g * self.shifted, 1, True)
        along = (along - self.miss * total) * self.inverse
        level, tilt = (_by_group(x * self.slope * (-1 / g.shape[1]), self.groups) for x in (total, along))
        tilt *= self.inverse
        level -= self.miss * tilt
        return [g * self.slope + (self.shifted * tilt + level), f.sum(along, (0, 1)), f.sum(total, (0, 1))]


def _by_group(x: Tensor, groups: int) -> Tensor:
    """Each channel gets its group's mean."""
    grouped = f.reshape(x, (x.shape[0], groups, -1))
    return x if groups == x.shape[2] else f.reshape(f.broadcast_to(f.mean(grouped, 2, True), grouped.shape), x.shape)


@form
def normalize_columns(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, mask: Tensor | None
) -> list[Tensor] | None:
    if mask is not None:
        return None
    moments = _Moments.of(f.expand_dims(x, 0), x.shape[1], scale, epsilon)
    mean, variance = (f.reshape(one, -1) for one in (moments.guess + moments.miss, moments.variance))
    return [f.reshape(moments.normalized(offset), x.shape), mean, variance]


@form
def normalize_columns_gradient(
    gs: list[Tensor], x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, mask: Tensor | None
) -> list[Tensor] | None:
    if mask is not None or (g := gs[0]) is None:
        return None
    dx, *others = _Moments.of(f.expand_dims(x, 0), x.shape[1], scale, epsilon).gradients(f.expand_dims(g, 0))
    return present([f.reshape(dx, x.shape), *others], [x, scale, offset])


@form
def normalize_groups(x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, groups: int) -> Tensor:
    return _Moments.of(x, groups, scale, epsilon).normalized(offset)


@form
def normalize_groups_gradient(
    g: Tensor, x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, groups: int
) -> list[Tensor]:
    return present(_Moments.of(x, groups, scale, epsilon).gradients(g), [x, scale, offset])
