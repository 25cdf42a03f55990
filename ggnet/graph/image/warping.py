"""Reading images between their pixels, and the transforms that say where."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ggnet.base import checks
from ggnet.errors import ShapeError
from ggnet.graph import functions as f
from ggnet.graph import primitives as p
from ggnet.graph.draws import Draws
from ggnet.graph.dtypes import EXACT, INT
from ggnet.graph.image.filtering import bell, blurred
from ggnet.graph.image.pictures import Pictures, rounded, typed_like
from ggnet.graph.tensor import Shape, Tensor, as_tensor

__all__ = ["affine_transform", "elastic_transform", "map_coordinates", "perspective_transform"]


def _wrapped(index: Tensor, size: int) -> Tensor:
    # The half keeps the quotient away from whole numbers, where its rounding would matter.
    return f.subtract(index, size * f.floor(p.affine(index, 1 / size, 0.5 / size)))


#: They bring a whole number into the range of an axis.
_EDGES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "nearest": lambda index, size: size - 1 - f.relu(size - 1 - f.relu(index)),
    "wrap": _wrapped,
    "reflect": lambda index, size: size - 0.5 - f.abs(_wrapped(index, 2 * size) - (size - 0.5)),
    "mirror": lambda index, size: size - 1 - f.abs(_wrapped(index, max(2 * size - 2, 1)) - (size - 1)),
}
fill_modes = checks.one_of("constant", *_EDGES)
interpolations = checks.one_of("bilinear", "nearest")


class Sampling(NamedTuple):
    """How to read between the pixels, and beyond them."""

    interpolation: str = "nearest"
    fill_mode: str = "nearest"
    fill_value: float = 0.0

    @classmethod
    def of(cls, owner: str, interpolation: Any, fill_mode: Any, fill_value: Any) -> "Sampling":
        return cls(
            checks.checked(owner, "interpolation", interpolation, interpolations),
            checks.checked(owner, "fill_mode", fill_mode, fill_modes),
            fill_value,
        )


def sampled(x: Tensor, places: Sequence[Tensor], how: Sampling) -> Tensor:
    """(batch, *axes, channels) to (batch, ..., channels). The places on each axis broadcast to (batch, ...)."""
    has_border = how.fill_mode == "constant"
    if has_border:
        x = f.pad(x, [(0, 0), *[(1, 1)] * len(places), (0, 0)], constant_values=how.fill_value)
    table, inside = f.reshape(x, (-1, x.shape[-1])), _EDGES["nearest" if has_border else how.fill_mode]
    dtype = INT if table.shape[0] > EXACT else None

    def rows_at(index: Tensor, axis: int) -> Tensor:
        return f.multiply(f.cast(inside(index + has_border, x.shape[axis]), dtype), math.prod(x.shape[axis + 1 : -1]))

    #: For each axis: the rows of the pixels on either side, and how far it is to the second.
    sides: list[tuple[Tensor, Tensor | None, Tensor]] = []
    for axis, place in enumerate(places, 1):
        is_linear = how.interpolation == "bilinear"
        lower = f.floor(place) if is_linear else rounded(place)
        sides.append((rows_at(lower, axis), rows_at(lower + 1, axis) if is_linear else None, place - lower))

    def read(rows: Tensor, axis: int) -> Tensor:
        if axis == len(sides):
            return f.reshape(p.gather(table, f.reshape(rows, -1)), (*rows.shape, -1))
        lower, upper, share = sides[axis]
        y = read(rows + lower, axis + 1)
        return y if upper is None else y + (read(rows + upper, axis + 1) - y) * share[..., None]

    firsts = f.arange(x.shape[0], dtype=dtype or "float32") * (table.shape[0] // x.shape[0])
    return read(f.reshape(firsts, (-1, *[1] * (places[0].ndim - 1))), 0)


def sampled_along(x: Tensor, axis: int, places: Tensor, how: Sampling) -> Tensor:
    """Whole rows or columns of each image, which is much quicker than single pixels. `places` is (batch, count)."""
    x = f.moveaxis(x, axis, 1)
    y = sampled(f.reshape(x, (*x.shape[:2], -1)), [places], how)
    return f.moveaxis(f.reshape(y, (*y.shape[:2], *x.shape[2:])), 1, axis)


def grid_of(shape: Shape) -> tuple[Tensor, Tensor]:
    """The row and the column of each pixel of a batch, as they broadcast to (batch, height, width)."""
    rows, columns = (f.arange(size, dtype="float32") for size in shape[1:3])
    return rows[None, :, None], columns[None, None]


def projected(x: Tensor, matrix: Sequence[Any], how: Sampling) -> Tensor:
    """Each pixel (column, row, 1), times the matrix, says where to read. Its 6 or 9 entries are numbers or (batch,)."""
    rows, columns = grid_of(x.shape)
    entries = [f.reshape(one, (-1, 1, 1)) for one in matrix]
    across, down, *depth = (
        a * columns + (b * rows + c) for a, b, c in zip(entries[::3], entries[1::3], entries[2::3], strict=True)
    )
    return sampled(x, [down / depth[0], across / depth[0]] if depth else [down, across], how)


def map_coordinates(
    inputs: Any, coordinates: Any, order: int, fill_mode: str = "constant", fill_value: float = 0
) -> Tensor:
    """A tensor read at places that may lie between its entries.

    Args:
        inputs: A tensor of any rank.
        coordinates: (rank of `inputs`, ...), with the places on each axis. The result has its shape without the first
            axis.
        order: 0 for the nearest value, or 1 to interpolate linearly.
        fill_mode: What lies beyond the edges: "constant"; "nearest" for the outer value; "wrap" to go on from the other
            end; "reflect" to mirror with the outer value, and "mirror" without it.
        fill_value: The value for "constant".

    Example:
        >>> ops.image.map_coordinates([0.0, 10.0, 20.0], [[0.5, 2.0]], order=1).tolist()
        [5.0, 20.0]
    """
    x, places = as_tensor(inputs), p.as_float(as_tensor(coordinates))
    is_linear = checks.checked("map_coordinates", "order", order, checks.one_of(0, 1))
    how = Sampling.of("map_coordinates", "bilinear" if is_linear else "nearest", fill_mode, fill_value)
    if places.ndim < 2 or places.shape[0] != x.ndim:
        raise ShapeError(f"map_coordinates: `coordinates` must have the shape ({x.ndim}, ...), got {places.shape}.")
    return typed_like(sampled(p.as_float(x)[None, ..., None], f.split(places, x.ndim), how)[0, ..., 0], x)


def _for_each_image(call: Pictures, argument: str, value: Any, shape: Shape) -> Tensor:
    x = p.as_float(as_tensor(value))
    if x.shape not in (shape, (1, *shape), (call.x.shape[0], *shape)):
        raise ShapeError(
            f"{call.owner}: `{argument}` must have the shape {shape}, or that for each of the {call.x.shape[0]} "
            f"images, got {x.shape}."
        )
    return f.reshape(x, (-1, *shape))


def affine_transform(
    images: Any,
    transform: Any,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    """Images that are moved, turned, scaled or sheared. They keep their shape.

    Args:
        images: One image of (height, width, channels), or a batch of them.
        transform: `[a0, a1, a2, b0, b1, b2, c0, c1]`, once or for each image. The pixel in column x and row y comes
            from `((a0 x + a1 y + a2) / k, (b0 x + b1 y + b2) / k)`, where `k = c0 x + c1 y + 1`.
        interpolation: "bilinear" or "nearest".
        fill_mode: What lies beyond the edges: "constant", "nearest", "wrap", "reflect" or "mirror". See
            `map_coordinates`.
        fill_value: The value for "constant".
        data_format: "channels_last", which None also means, or "channels_first".
    """
    call = Pictures("affine_transform", images, data_format)
    how = Sampling.of(call.owner, interpolation, fill_mode, fill_value)
    matrix = f.unstack(_for_each_image(call, "transform", transform, (8,)), 1)
    return call.restored_with_type(projected(call.x, [*matrix, 1.0], how))


def _cross(a: Tensor, b: Tensor) -> Tensor:
    a, b = (f.concatenate([x, x], -1) for x in (a, b))
    return f.subtract(a[..., 1:4] * b[..., 2:5], a[..., 2:5] * b[..., 1:4])


def homography(start: Tensor, end: Tensor) -> list[Tensor]:
    """The nine entries of the matrix that takes four `end` points, as (batch, 4, 2), to the `start` points."""

    def frame(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first three points, their adjugate, and the weights that make the fourth of them."""
        points = f.pad(points, [(0, 0), (0, 0), (0, 1)], constant_values=1.0)
        adjugate = _cross(f.take(points, [1, 2, 0], 1), f.take(points, [2, 0, 1], 1))
        return points[:, :3], adjugate, f.sum(adjugate * points[:, 3:], -1, True)

    (corners, _, wanted), (_, adjugate, given) = frame(start), frame(end)
    matrix = f.matmul(f.swapaxes(corners, 1, 2), adjugate * (wanted / given))
    return f.unstack(f.reshape(matrix, (-1, 9)), 1)


def perspective_transform(
    images: Any,
    start_points: Any,
    end_points: Any,
    interpolation: str = "bilinear",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    """Images in the perspective that moves four points to four others. They keep their shape.

    Args:
        images: One image of (height, width, channels), or a batch of them.
        start_points: Four (x, y) in pixels, as (4, 2), once or for each image.
        end_points: Where they come to lie.
        interpolation: "bilinear" or "nearest".
        fill_value: What lies beyond the edges.
        data_format: "channels_last", which None also means, or "channels_first".
    """
    call = Pictures("perspective_transform", images, data_format)
    how = Sampling.of(call.owner, interpolation, "constant", fill_value)
    start = _for_each_image(call, "start_points", start_points, (4, 2))
    matrix = homography(start, _for_each_image(call, "end_points", end_points, (4, 2)))
    return call.restored_with_type(projected(call.x, matrix, how))


def elastic_places(shape: Shape, alpha: Any, sigma: Any, most_sigma: float, draws: Draws) -> list[Tensor]:
    """The rows and columns of a batch's pixels, moved by smoothed noise."""
    weights = bell(int(6 * most_sigma) | 1, sigma, 3 * sigma)
    across, down = (blurred(draws.normal((*shape[:3], 1)), weights, weights)[..., 0] for _ in range(2))
    return [places + moves * (alpha * sigma) for places, moves in zip(grid_of(shape), (down, across), strict=True)]


def elastic_transform(
    images: Any,
    alpha: Any = 20.0,
    sigma: float = 5.0,
    interpolation: str = "bilinear",
    fill_mode: str = "reflect",
    fill_value: float = 0.0,
    seed: Any = None,
    data_format: str | None = None,
) -> Tensor:
    """Images whose pixels have moved at random, by smoothed noise.

    Args:
        images: One image of (height, width, channels), or a batch of them.
        alpha: The larger, the further they move.
        sigma: The width of the smoothing, in pixels. The larger, the more alike neighbours move.
        interpolation: "bilinear" or "nearest".
        fill_mode: What lies beyond the edges: "constant", "nearest", "wrap", "reflect" or "mirror". See
            `map_coordinates`.
        fill_value: The value for "constant".
        seed: None, an integer or a `SeedGenerator`, as in `gg.random`.
        data_format: "channels_last", which None also means, or "channels_first".
    """
    call = Pictures("elastic_transform", images, data_format)
    how = Sampling.of(call.owner, interpolation, fill_mode, fill_value)
    sigma = call.checked("sigma", sigma, checks.positive)
    places = elastic_places(call.x.shape, as_tensor(alpha), sigma, sigma, Draws(seed))
    return call.restored_with_type(sampled(call.x, places, how))
