"""The parts of networks as functions: norms, cross-entropies, attention and blocks of pixels."""

import math
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import nn
from ggnet.graph import primitives as p
from ggnet.graph.dtypes import INT
from ggnet.graph.indexing import places_in
from ggnet.graph.library.arranging import rearrange
from ggnet.graph.library.making import tri
from ggnet.graph.library.ordering import argsort
from ggnet.graph.library.picking import along_rows
from ggnet.graph.library.pointwise import floats
from ggnet.graph.library.transcendental import log10
from ggnet.graph.nonlinear import logits_behind
from ggnet.graph.shaping import Axes, axes_of
from ggnet.graph.tensor import Shape, Tensor, as_tensor

__all__ = [
    "batch_normalization", "binary_crossentropy", "categorical_crossentropy", "ctc_decode", "depth_to_space",
    "dot_product_attention", "fold", "layer_normalization", "moments", "multi_hot", "psnr", "rms_normalization",
    "space_to_depth", "sparse_categorical_crossentropy", "unfold",
]  # fmt: skip

_EPSILON = 1e-7


def moments(x: Any, axes: Axes, keepdims: bool = False, synchronized: bool = False) -> tuple[Tensor, Tensor]:
    """The pair of `mean(x, axes, keepdims)` and `var(x, axes, keepdims)`. `synchronized` must be False."""
    checks.checked("moments", "synchronized", synchronized, checks.one_of(False))
    return f.mean(x, axes, keepdims), f.var(x, axes, keepdims)


def _on_axes(values: Any, x: Tensor, axis: Axes) -> Any:
    """`values` for these axes of `x`, so that they broadcast."""
    if values is None or (values := floats(values)).ndim in (0, x.ndim):
        return values
    axes = axes_of(axis, x.ndim)
    return p.reshape(values, [size if one in axes else 1 for one, size in enumerate(x.shape)])


def _epsilon(owner: str, epsilon: Any) -> float:
    return _EPSILON if epsilon is None else checks.checked(owner, "epsilon", epsilon, checks.non_negative)


def batch_normalization(
    x: Any, mean: Any, variance: Any, axis: int, offset: Any = None, scale: Any = None, epsilon: float = 1e-3
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`.

    `mean`, `variance`, `scale` and `offset` have a value for each place on `axis`. The last two may be None.
    """
    x = floats(x)
    mean, variance, scale, offset = (_on_axes(one, x, axis) for one in (floats(mean), floats(variance), scale, offset))
    return _standardized(x - mean, variance, scale, offset, _epsilon("batch_normalization", epsilon))


def _standardized(x: Tensor, variance: Tensor, scale: Any, offset: Tensor | None, epsilon: float) -> Tensor:
    y = f.multiply(x, f.rsqrt(variance + epsilon))
    return nn.biased(y if scale is None else y * scale, offset)


def layer_normalization(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    axis: Axes = -1,
    epsilon: float | None = None,
    *,
    rms_scaling: bool = False,
) -> Tensor:
    """`x` with the mean 0 and the variance 1 over some axes, then scaled and moved.

    Args:
        x: The values.
        gamma: The factors, with the sizes of those axes, or None.
        beta: What is added, likewise.
        axis: One axis or several.
        epsilon: Added to the variance. None means 1e-7.
        rms_scaling: Whether only to scale: the mean stays in, and `beta` is not used.
    """
    x = floats(x)
    (mean, variance), gamma, beta = moments(x, axis, True), _on_axes(gamma, x, axis), _on_axes(beta, x, axis)
    x, beta = (x, None) if rms_scaling else (x - mean, beta)
    return _standardized(x, variance, gamma, beta, _epsilon("layer_normalization", epsilon))


def rms_normalization(x: Any, scale: Any = None, axis: Axes = -1, epsilon: float | None = None) -> Tensor:
    """`x` over its root mean square on `axis`, times `scale` if that is given.

    `scale` must broadcast against `x`. `epsilon` is added to the mean square, and None means 1e-7.
    """
    x = floats(x)
    return _standardized(x, f.mean(x * x, axis, True), scale, None, _epsilon("rms_normalization", epsilon))


def _alike(owner: str, first: Any, second: Any) -> tuple[Tensor, Tensor]:
    a, b = floats(first), floats(second)
    if a.shape != b.shape:
        raise ShapeError(f"{owner} needs two tensors of one shape, got {a.shape} and {b.shape}.")
    return a, b


def binary_crossentropy(target: Any, output: Any, from_logits: bool = False) -> Tensor:
    """The cross-entropy at each place of `output`, against a `target` of the same shape from 0 to 1.

    `output` holds probabilities or, with `from_logits`, logits. Behind a sigmoid its logits are used, where Keras on
    JAX clips the probabilities.
    """
    target, output = _alike("binary_crossentropy", target, output)
    if (logits := output if from_logits else logits_behind(output, "sigmoid")) is not None:
        return f.add(target * f.softplus(-logits), (1 - target) * f.softplus(logits))
    output = f.clip(output, _EPSILON, 1 - _EPSILON)
    return f.negative(target * f.log(output) + (1 - target) * f.log(1 - output))


def categorical_crossentropy(target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Tensor:
    """The cross-entropy of `output` against a one-hot `target` of the same shape.

    The classes lie on `axis`, which the result lacks. `output` holds probabilities or, with `from_logits`, logits.
    Behind a softmax its logits are used, where Keras on JAX clips the probabilities.
    """
    target, output = (f.moveaxis(x, axis, -1) for x in _alike("categorical_crossentropy", target, output))
    if (logits := output if from_logits else logits_behind(output, "softmax")) is not None:
        # A class may be ruled out with a logit of minus infinity.
        return f.negative(f.sum(target * p.unary("finite", f.log_softmax(logits)), -1))
    return f.negative(f.sum(target * f.log(f.clip(output / f.sum(output, -1, True), _EPSILON, 1 - _EPSILON)), -1))


def sparse_categorical_crossentropy(target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Tensor:
    """As `categorical_crossentropy(target, output, from_logits, axis)`, for integer labels as the target.

    They have the shape of `output` without the classes. One that is out of range gives 0.
    """
    labels, output = f.cast(target, INT), f.moveaxis(output, axis, -1)
    if labels.shape not in (output.shape[:-1], (*output.shape[:-1], 1)):
        raise ShapeError(f"Labels of shape {labels.shape} do not fit {output.shape}, which has its classes last.")
    return categorical_crossentropy(
        f.one_hot(p.reshape(labels, output.shape[:-1]), output.shape[-1]), output, from_logits
    )


def multi_hot(
    inputs: Any,
    num_classes: int | None = None,
    axis: int = -1,
    dtype: Any = None,
    sparse: bool = False,
    *,
    num_tokens: int | None = None,
) -> Tensor:
    """For each row of indices, a 1 at each of them, and zeros elsewhere.

    Args:
        inputs: (batch, indices), or one vector of them. One that is out of range is left out.
        num_classes: The size of the classes' axis.
        axis: Where `one_hot` puts that axis, before the indices are joined.
        dtype: The result's type. None means float32.
        sparse: Must be False.
        num_tokens: Another name for `num_classes`.

    Example:
        >>> ops.multi_hot([[0, 2], [1, 1]], 3).tolist()
        [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """
    ids = f.cast(inputs, INT)
    count = checks.checked("multi_hot", "num_classes", num_classes or num_tokens, checks.count)
    return f.max(f.one_hot(ids, count, axis, dtype, sparse), int(ids.ndim > 1))


def psnr(x1: Any, x2: Any, max_val: float) -> Tensor:
    """The peak signal-to-noise ratio of `x1` and `x2` over all values, in decibels. `max_val` is the peak."""
    return f.subtract(20 * log10(max_val), 10 * log10(f.mean(f.square(f.subtract(*_alike("psnr", x1, x2))))))


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: float | None = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """For each query, the mean of the values, weighted by the softmax of its products with the keys.

    A query with nothing to attend to gives zeros, where Keras on JAX gives the mean of the values.

    Args:
        query: (batch, queries, heads, width).
        key: (batch, keys, heads, width). It may have fewer heads, each for a group of the query's.
        value: As `key`, with any width.
        bias: Added to the scores. It broadcasts to (batch, heads, queries, keys).
        mask: True where a query may see a key. It broadcasts as `bias` does.
        scale: The factor of the products. None means `1 / sqrt(width)`.
        is_causal: Whether query i sees only the keys up to i.
        flash_attention: Changes nothing.
        attn_logits_soft_cap: If given, the scores become `cap * tanh(scores / cap)`.

    Returns:
        (batch, queries, heads, width of `value`)
    """
    q, k, v = map(floats, (query, key, value))
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]
    if not fits or q.shape[2] % k.shape[2]:
        raise ShapeError(
            f"dot_product_attention needs (batch, time, heads, width) three times, with the queries' heads a multiple "
            f"of the keys'. Got {q.shape}, {k.shape} and {v.shape}."
        )
    q, k, v = (f.repeat(f.swapaxes(x, 1, 2), q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    owner, shape = "dot_product_attention", (*q.shape[:3], k.shape[2])
    scale = checks.checked(owner, "scale", q.shape[3] ** -0.5 if scale is None else scale, checks.number())
    cap = checks.checked(owner, "attn_logits_soft_cap", attn_logits_soft_cap, checks.optional(checks.positive))
    masks = [] if mask is None else [_for_scores(f.not_equal(mask, 0), shape)]
    if bias is None and cap is None:
        return f.swapaxes(nn.attend(q, k, v, scale, masks, f.arange(shape[2]) if is_causal else None, None), 1, 2)
    scores = q @ f.swapaxes(k, 2, 3) * scale + (0 if bias is None else _for_scores(floats(bias), shape))
    scores = p.unary("finite", scores) if cap is None else cap * f.tanh(scores / cap)
    allowed = math.prod(masks, start=tri(*shape[2:]) if is_causal else f.ones(shape[2:]))
    return f.swapaxes(nn.attention_weights(scores, 1.0, allowed) @ v, 1, 2)


def _for_scores(x: Tensor, shape: Shape) -> Tensor:
    p.broadcast(x, shape)  # raises unless it fits
    return p.reshape(x, (1,) * (4 - x.ndim) + x.shape)


def ctc_decode(
    inputs: Any,
    sequence_lengths: Any,
    strategy: str = "greedy",
    beam_width: int = 100,
    top_paths: int = 1,
    merge_repeated: bool = True,
    mask_index: int | None = 0,
) -> tuple[Tensor, Tensor]:
    """The labels of a model that was trained with `ctc_loss`: the likeliest class at each step, without blanks.

    Args:
        inputs: Scores of (batch, steps, classes).
        sequence_lengths: How many steps count in each row.
        strategy: Must be "greedy".
        beam_width: Changes nothing.
        top_paths: Changes nothing.
        merge_repeated: Whether a class counts once for neighbouring steps.
        mask_index: The blank's class. None means the last.

    Returns:
        The labels as (1, batch, steps), padded with -1; and as (batch, 1), minus the sum of each row's best scores.
    """
    checks.checked("ctc_decode", "strategy", strategy, checks.one_of("greedy"))
    x, lengths = floats(inputs), as_tensor(sequence_lengths)
    if x.ndim != 3 or lengths.shape != x.shape[:1]:
        raise ShapeError(f"ctc_decode needs (batch, time, classes) and (batch,), got {x.shape} and {lengths.shape}.")
    blank = places_in(-1 if mask_index is None else mask_index, x.shape[2], "`mask_index`")
    best, is_real = f.argmax(x, -1), lengths[:, None] > np.arange(x.shape[1])
    is_kept = is_real & f.not_equal(best, blank)
    if merge_repeated:
        is_kept &= f.not_equal(best, f.pad(best, [(0, 0), (1, 0)], constant_values=-1)[:, :-1])
    labels = along_rows(f.where(is_kept, best, -1), argsort(~is_kept))
    return labels[None], -f.sum(f.where(is_real, f.max(x, -1), 0.0), 1, True)


def _blocks(owner: str, x: Any, block_size: Any, data_format: Any, direction: int) -> Tensor:
    sides = {
        "channels_last": ["n (h i) (w j) c", "n h w (i j c)"],
        "channels_first": ["n c (h i) (w j)", "n (c i j) h w"],
    }
    chosen = sides[checks.checked(owner, "data_format", data_format or "channels_last", checks.one_of(*sides))]
    size = checks.checked(owner, "block_size", block_size, checks.count)
    return rearrange(x, " -> ".join(chosen[::direction]), i=size, j=size)


def space_to_depth(x: Any, block_size: int, data_format: str = "channels_last") -> Tensor:
    """The batch of images `x`, with each square of `block_size` pixels a side as the channels of one pixel.

    `data_format` is "channels_last" or "channels_first".
    """
    return _blocks("space_to_depth", x, block_size, data_format, 1)


def depth_to_space(x: Any, block_size: int, data_format: str = "channels_last") -> Tensor:
    """The inverse of `space_to_depth(x, block_size, data_format)`: channels become squares of pixels."""
    return _blocks("depth_to_space", x, block_size, data_format, -1)


def _window(owner: str, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> tuple[p.Window, nn.Padding]:
    given = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    window = p.Window(*(checks.checked(owner, name, x, checks.per_axis(2, checks.count)) for name, x in given.items()))
    return window, [(n, n) for n in checks.checked(owner, "padding", padding, checks.per_axis(2, checks.natural))]


def unfold(x: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    """The patches of images that have their channels first. Each size is one number, or (down, across).

    Args:
        x: (batch, channels, height, width).
        kernel_size: A patch's size.
        dilation: The distance between its pixels.
        padding: How many zeros to add at each side.
        stride: The step between patches.

    Returns:
        (batch, values of a patch, patches)
    """
    images = rearrange(floats(x), "n c h w -> n h w c")
    patches = nn.patches_of(images, *_window("unfold", kernel_size, dilation, padding, stride))
    return rearrange(patches, "n h w i j c -> n (c i j) (h w)")


def fold(x: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    """The patches `x`, as `unfold` gives them, added back into images of `output_size`: (height, width).

    Give `kernel_size`, `dilation`, `padding` and `stride` as `unfold` had them. The result has its channels first.
    """
    window, margins = _window("fold", kernel_size, dilation, padding, stride)
    size = checks.checked("fold", "output_size", output_size, checks.per_axis(2, checks.count))
    padded = tuple(n + sum(margin) for n, margin in zip(size, margins, strict=True))
    lengths = dict(zip("hwij", (*window.positions(padded), *window.size), strict=True))
    patches = rearrange(floats(x), "n (c i j) (h w) -> n h w i j c", **lengths)
    images = p.fold(patches, (patches.shape[0], *padded, patches.shape[5]), window)
    return f.moveaxis(nn.cropped(images, margins), -1, 1)
