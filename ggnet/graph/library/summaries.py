"""Products, averages and quantiles along axes, and the reductions that skip NaN."""

import math
from typing import Any

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.arithmetic import accumulated, mirrored
from ggnet.graph.dtypes import BOOL, INT
from ggnet.graph.functions import max as amax
from ggnet.graph.functions import min as amin
from ggnet.graph.library.arranging import along, part_of, ravel
from ggnet.graph.library.making import linspace
from ggnet.graph.library.ordering import searchsorted, sort
from ggnet.graph.library.picking import along_rows
from ggnet.graph.library.pointwise import ceil, floats, isnan
from ggnet.graph.library.scattering import segment_sum
from ggnet.graph.shaping import Axes, axes_of
from ggnet.graph.tensor import Shape, Tensor, as_tensor

__all__ = [
    "amax", "amin", "average", "corrcoef", "count_nonzero", "cumprod", "diff", "histogram", "median", "nanargmax",
    "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmedian", "nanmin", "nanpercentile", "nanprod",
    "nanquantile", "nanstd", "nansum", "nanvar", "percentile", "prod", "ptp", "quantile", "trapezoid",
]  # fmt: skip


def _rows(x: Tensor, axis: Axes, keepdims: bool) -> tuple[Tensor, Shape]:
    """`x` with these axes as one last axis, and the shape that a reduction of them has."""
    axes = axes_of(axis, x.ndim)
    others = [one for one in range(x.ndim) if one not in axes]
    rows = f.reshape(p.transpose(x, [*others, *axes]), (*(x.shape[one] for one in others), -1))
    kept = tuple(1 if one in axes else size for one, size in enumerate(x.shape))
    return rows, kept if checks.checked("ops", "keepdims", keepdims, checks.flag) else rows.shape[:-1]


def _counted(x: Any, dtype: Any) -> Tensor:
    x = as_tensor(x)
    return f.cast(x, dtype or (INT if x.dtype == BOOL else x.dtype))


def prod(x: Any, axis: Axes = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    """The product of `x`, which is first cast to `dtype` if that is given. `axis` and `keepdims` are as in `sum`."""
    rows, shape = _rows(_counted(x, dtype), axis, keepdims)
    while (size := rows.shape[-1]) > 1:
        even = f.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, size % 2)], constant_values=1)
        rows = f.multiply(*f.split(even, 2, -1))
    return p.reshape(rows, shape)


def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running products of `x`. `axis` and `dtype` are as in `cumsum`."""
    return accumulated(*along(_counted(x, dtype), axis), "multiply")


def count_nonzero(x: Any, axis: Axes = None) -> Tensor:
    """How many values of `x` are not 0, as int32, over `axis`: one axis, several, or None for all."""
    return f.sum(f.cast(f.not_equal(x, 0), INT), axis)


def ptp(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The maximum of `x` less its minimum. `axis` and `keepdims` are as in `sum`."""
    return f.subtract(f.max(x, axis, keepdims), f.min(x, axis, keepdims))


def average(x: Any, axis: Axes = None, weights: Any = None) -> Tensor:
    """The weighted mean of `x` over `axis`: one axis, several, or None for all.

    `weights` has the shape of `x`, or the sizes of those axes. With None, all values weigh the same.
    """
    if weights is None:
        return f.mean(x, axis)
    x, weights = floats(x), floats(weights)
    if weights.shape != x.shape and (axis is None or weights.shape != tuple(x.shape[n] for n in axes_of(axis, x.ndim))):
        raise ShapeError(f"average: weights of shape {weights.shape} fit neither {x.shape} nor its axis {axis}.")
    rows = _rows(x, axis, False)[0]
    weights = _rows(weights, axis, False)[0] if weights.shape == x.shape else ravel(weights)
    return f.divide(f.sum(rows * weights, -1), f.sum(weights, -1))


def diff(a: Any, n: int = 1, axis: int = -1) -> Tensor:
    """Each value of `a` less the one before it along `axis`, `n` times over. The axis gets shorter by `n`."""
    x, axis = along(a, axis)
    for _ in range(checks.checked("diff", "n", n, checks.integer(0, 128))):
        x = (f.not_equal if x.dtype == BOOL else f.subtract)(part_of(x, axis, 1), part_of(x, axis, 0, -1))
    return x


def trapezoid(y: Any, x: Any = None, dx: float = 1.0, axis: int = -1) -> Tensor:
    """The area under the straight lines through the values `y` along `axis`: at the places `x`, or `dx` apart."""
    y = f.moveaxis(floats(y), axis, -1)
    widths = dx if x is None else diff(x if as_tensor(x).ndim == 1 else f.moveaxis(x, axis, -1))
    return f.sum((y[..., 1:] + y[..., :-1]) * widths * 0.5, -1)


def corrcoef(x: Any) -> Tensor:
    """The matrix of Pearson's correlations between the rows of `x`."""
    centred = f.subtract(x, f.mean(x, -1, True))
    units = centred / f.sqrt(f.sum(centred * centred, -1, True))
    products = units @ f.transpose(units)
    return f.squeeze(f.where(f.abs(products) > 1, f.sign(products), products))


def histogram(x: Any, bins: Any = 10, range: Any = None) -> tuple[Tensor, Tensor]:
    """The pair of the count in each bin, for all values of `x`, and the bins' edges.

    `bins` is those edges, or a number of equal bins that cover `range`: (low, high), or None for the ends of `x`. A bin
    includes its lower edge, and the last its upper one too.
    """
    x = ravel(floats(x))
    if as_tensor(bins).ndim:
        edges = floats(bins)
    else:
        ends = checks.checked("histogram", "range", range, checks.optional(checks.per_axis(2, floats)))
        low, high = ends or (f.min(x), f.max(x))
        margin = 0.5 * f.equal(low, high)
        edges = linspace(low - margin, high + margin, checks.checked("histogram", "bins", bins, checks.count) + 1)
    ids = searchsorted(edges, x, "right") - 1 - f.equal(x, edges[-1])
    return segment_sum(f.ones_like(x), ids, edges.size - 1), edges


def _quantiles(x: Any, q: Any, axis: Axes, method: str, keepdims: bool, skips_nan: bool) -> Tensor:
    method = checks.checked("ops", "method", method, checks.one_of("linear", "lower", "higher", "midpoint", "nearest"))
    if not isinstance(q, Tensor):
        checks.checked(
            "quantile", "q", checks.checked("ops", "q", q, checks.numbers_array), checks.one_or_many(checks.fraction)
        )
    (rows, shape), q = _rows(floats(x), axis, keepdims), floats(q)
    count = f.sum(~isnan(rows), -1, True)
    place = f.clip(ravel(q), 0, 1) * f.relu(count - 1)
    rising, share = sort(rows), place - f.floor(place)
    low, high = along_rows(rising, f.floor(place)), along_rows(rising, ceil(place))
    shares = {"lower": 0.0, "higher": 1.0, "midpoint": 0.5, "nearest": share > 0.5}
    share = as_tensor(shares.get(method, share))
    # An infinite neighbour that does not count must not give NaN.
    result = f.where(share < 1, low, 0.0) * (1 - share) + f.where(share > 0, high, 0.0) * share
    result = result if skips_nan else f.where(count < rows.shape[-1], math.nan, result)
    return p.reshape(f.moveaxis(result, -1, 0), q.shape + shape)


def _of_hundred(q: Any) -> Any:
    return q / 100 if isinstance(q, Tensor) else as_tensor(q).attrs["value"].astype(float) / 100


def quantile(x: Any, q: Any, axis: Axes = None, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The value below which a share of the values lies. It has the limit of `sort`.

    Args:
        x: The values. NaN among them gives NaN.
        q: The share, from 0 to 1. Several shares give a new first axis.
        axis: One axis, several, or None for all.
        method: What to take between two values: "linear", "lower", "higher", "midpoint" or "nearest".
        keepdims: Whether those axes stay, with size 1.

    Example:
        >>> ops.quantile([1.0, 2.0, 3.0, 4.0, 5.0], [0.25, 0.5]).tolist()
        [2.0, 3.0]
    """
    return _quantiles(x, q, axis, method, keepdims, False)


def percentile(x: Any, q: Any, axis: Axes = None, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`quantile(x, q, axis, method, keepdims)`, with `q` from 0 to 100."""
    return quantile(x, _of_hundred(q), axis, method, keepdims)


def median(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The middle value of `x`, or the mean of the middle two. `axis` and `keepdims` are as in `sum`."""
    return quantile(x, 0.5, axis, keepdims=keepdims)


def nanquantile(x: Any, q: Any, axis: Axes = None, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`quantile(x, q, axis, method, keepdims)` of the values that are not NaN."""
    return _quantiles(x, q, axis, method, keepdims, True)


def nanpercentile(x: Any, q: Any, axis: Axes = None, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`percentile(x, q, axis, method, keepdims)` of the values that are not NaN."""
    return nanquantile(x, _of_hundred(q), axis, method, keepdims)


def nanmedian(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`median(x, axis, keepdims)` of the values that are not NaN."""
    return nanquantile(x, 0.5, axis, keepdims=keepdims)


def _filled(x: Any, value: Any) -> Tensor:
    x = as_tensor(x)
    return x if x.dtype in (INT, BOOL) else f.where(isnan(x), value, x)


def _unless_all_nan(result: Tensor, other: float, x: Any, axis: Axes, keepdims: bool) -> Tensor:
    return f.where(f.all(isnan(x), axis, keepdims), f.cast(other, result.dtype), result)


def nansum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`sum(x, axis, keepdims)`, where NaN counts as 0."""
    return f.sum(_filled(x, 0), axis, keepdims)


def nanprod(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`prod(x, axis, keepdims)`, where NaN counts as 1."""
    return prod(_filled(x, 1), axis, keepdims)


def nancumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumsum(x, axis, dtype)`, where NaN counts as 0."""
    return f.cumsum(_filled(x, 0), axis, dtype)


def nancumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumprod(x, axis, dtype)`, where NaN counts as 1."""
    return cumprod(_filled(x, 1), axis, dtype)


def nanmean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`mean(x, axis, keepdims)` of the values that are not NaN."""
    return f.divide(nansum(floats(x), axis, keepdims), f.sum(~isnan(x), axis, keepdims))


def nanvar(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`var(x, axis, keepdims)` of the values that are not NaN."""
    centred = f.where(isnan(x), 0.0, f.subtract(x, nanmean(x, axis, True)))
    return f.divide(f.sum(centred * centred, axis, keepdims), f.sum(~isnan(x), axis, keepdims))


def nanstd(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`std(x, axis, keepdims)` of the values that are not NaN."""
    return f.sqrt(nanvar(x, axis, keepdims))


def nanmax(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`max(x, axis, keepdims)` of the values that are not NaN; NaN if there is none."""
    return _unless_all_nan(f.max(_filled(x, -math.inf), axis, keepdims), math.nan, x, axis, keepdims)


def nanmin(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`min(x, axis, keepdims)` of the values that are not NaN; NaN if there is none."""
    return _unless_all_nan(f.min(_filled(x, math.inf), axis, keepdims), math.nan, x, axis, keepdims)


def nanargmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """`argmax(x, axis, keepdims)` of the values that are not NaN; -1 if there is none."""
    return _unless_all_nan(f.argmax(_filled(x, -math.inf), axis, keepdims), -1, x, axis, keepdims)


def nanargmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """`argmin(x, axis, keepdims)` of the values that are not NaN; -1 if there is none."""
    return nanargmax(mirrored(as_tensor(x)), axis, keepdims)
