"""The functions of `gg.random` that load on first use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ArgumentError, ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.draws import Draws
from ggnet.graph.dtypes import EXACT, INT
from ggnet.graph.library import sampling
from ggnet.graph.library.arranging import along
from ggnet.graph.library.ordering import argsort
from ggnet.graph.library.pointwise import floats
from ggnet.graph.tensor import Shape, Tensor, as_tensor, known
from ggnet.tracing.drawing import AnySeed, drawn

__all__ = ["beta", "binomial", "categorical", "dropout", "gamma", "randint", "shuffle", "truncated_normal"]


def _each(owner: str, name: str, value: Any, check: checks.Check) -> Any:
    """Checks the lowest and the highest of a parameter's values, unless they are computed from inputs."""
    if (values := known(as_tensor(value))) is not None:
        for end in (values.min(), values.max()):
            checks.checked(owner, name, end.item(), check)
    return value


def truncated_normal(
    shape: Sequence[int], mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: AnySeed = None
) -> Any:
    """As `normal(shape, mean, stddev, dtype, seed)`, but only values within two deviations of the mean."""
    return drawn(shape, dtype, lambda sizes: mean + stddev * sampling.truncated_normal(Draws(seed), sizes))


def randint(shape: Sequence[int], minval: Any, maxval: Any, dtype: Any = "int32", seed: AnySeed = None) -> Any:
    """Uniform integers in this `shape`, from `minval` up to, but without, `maxval`.

    int32 must hold both ends and their distance. `dtype` is the result's type, and `seed` is as in `uniform`.
    """
    low, high = (known(as_tensor(x)) for x in (minval, maxval))
    if low is not None and high is not None:
        ends = np.broadcast_arrays(low.astype(float), high.astype(float))
        if not ((ends[0] < ends[1]) & (np.abs([*ends, ends[1] - ends[0]]) < 2**31).all(0)).all():
            raise ArgumentError(
                f"randint: `minval` must be below `maxval`, and int32 must hold both and their distance. "
                f"Got {minval!r:.100} and {maxval!r:.100}."
            )
    return drawn(shape, dtype or INT, lambda sizes: sampling.integers(Draws(seed), sizes, minval, maxval))


def categorical(logits: Any, num_samples: int, dtype: Any = "int32", seed: AnySeed = None) -> Any:
    """For each row of `logits`, `num_samples` classes, each with the probability that `softmax` gives it.

    (batch, classes) gives (batch, num_samples), in the type `dtype`. `seed` is as in `uniform`.

    Example:
        >>> gg.random.categorical([[-np.inf, 0.0, -np.inf]], 3).tolist()
        [[1, 1, 1]]
    """
    count = checks.checked("categorical", "num_samples", num_samples, checks.count)

    def build(_: Shape) -> Tensor:
        if (rows := floats(logits)).ndim != 2:
            raise ShapeError(f"categorical needs `logits` of shape (batch, classes), got {rows.shape}.")
        return sampling.categories(Draws(seed), rows, count)

    return drawn((), dtype or INT, build)


def gamma(shape: Sequence[int], alpha: Any, dtype: Any = None, seed: AnySeed = None) -> Any:
    """Gamma values in this `shape`, with the scale 1 and the positive mean `alpha`, which broadcasts to it.

    `dtype` and `seed` are as in `uniform`. The gradient by `alpha` is that of the accepted try, which is slightly
    biased, where Keras on JAX has the exact one.
    """
    _each("gamma", "alpha", alpha, checks.positive)
    return drawn(shape, dtype, lambda sizes: f.exp(sampling.log_gamma(Draws(seed), sizes, alpha)))


def beta(shape: Sequence[int], alpha: Any, beta: Any, dtype: Any = None, seed: AnySeed = None) -> Any:
    """Beta values in this `shape`, whose mean is `alpha / (alpha + beta)`. Both are positive, and broadcast to it.

    `dtype` and `seed` are as in `uniform`. As in `gamma`, the gradient by the two is slightly biased.
    """
    parameters = _each("beta", "alpha", alpha, checks.positive), _each("beta", "beta", beta, checks.positive)
    return drawn(shape, dtype, lambda sizes: sampling.beta(Draws(seed), sizes, *parameters))


def binomial(shape: Sequence[int], counts: Any, probabilities: Any, dtype: Any = None, seed: AnySeed = None) -> Any:
    """The successes in `counts` trials, each with the chance `probabilities`. Both broadcast to `shape`.

    There may be up to `2**24` trials. `dtype` and `seed` are as in `uniform`.
    """
    _each("binomial", "counts", counts, checks.number(f"from 0 to {EXACT:,}", lambda count: 0 <= count <= EXACT))
    _each("binomial", "probabilities", probabilities, checks.fraction)
    most = EXACT if (values := known(as_tensor(counts))) is None else int(values.max())
    return drawn(
        shape, dtype, lambda sizes: sampling.successes(Draws(seed), sizes, floats(counts), floats(probabilities), most)
    )


def shuffle(x: Any, axis: int = 0, seed: AnySeed = None) -> Any:
    """The slices of `x` along `axis`, in a random order. `seed` is as in `uniform`.

    It moves whole slices, as Keras on TensorFlow does. Keras on JAX shuffles each column by itself.
    """

    def build(_: Shape) -> Tensor:
        values, one = along(x, checks.checked("shuffle", "axis", axis, checks.integer()))
        return f.take(values, argsort(Draws(seed).unit((values.shape[one],))), one)

    return drawn((), None, build)


def dropout(inputs: Any, rate: float, noise_shape: Sequence[int | None] | None = None, seed: AnySeed = None) -> Any:
    """`inputs` with the share `rate` set to 0, and the rest divided by `1 - rate`, also outside training.

    `noise_shape` is the shape of the mask, which broadcasts: a size of 1 drops a whole axis together, and None is the
    size that `inputs` has. `seed` is as in `uniform`.
    """
    sizes = checks.checked(
        "dropout", "noise_shape", noise_shape, checks.optional(checks.sequence(checks.optional(checks.count)))
    )
    _each("dropout", "rate", rate, checks.fraction)

    def build(_: Shape) -> Tensor:
        x = floats(inputs)
        shape = (
            x.shape
            if sizes is None
            else tuple(size or x.shape[axis % x.ndim] for axis, size in enumerate(sizes, -len(sizes)))
        )
        is_kept = p.broadcast(Draws(seed).unit(shape) > rate, x.shape)
        return f.where(is_kept, x * f.divide_no_nan(1, 1 - rate), 0.0)

    return drawn((), None, build)
