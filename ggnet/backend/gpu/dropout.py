"""Dropout masks and uniform values, from a few keys. Every step is exact, so they equal the host's."""

import math

import numpy as np

from ggnet.backend.gpu.routines import Gpu, form, is_from, routine
from ggnet.backend.views import View
from ggnet.graph import noise
from ggnet.graph.noise import CHUNK, PAGE, TERMS, Mask, Position
from ggnet.graph.tensor import Array, Shape, Tensor


def _fraction(gpu: Gpu, x: View) -> View:
    return gpu._combine("subtract", x, gpu._map("floor", x))


def _draws(gpu: Gpu, keys: View, start: int, size: int) -> View:
    """Each value's 16 bits as a fraction of 1, (draws, size)."""
    (_, draws, pages, _), first, end = keys.shape, start // CHUNK, -(-(start + size) // CHUNK)
    rows, own = PAGE if pages > 1 else end, range(first // PAGE, -(-end // PAGE))
    table = gpu.shared_constant(("chunks", rows), lambda: noise.chunk_table(np.arange(rows)))
    factors, shifts = (
        keys.slice((1, draws, len(own), TERMS), (side, 0, own.start, 0), (1,) * 4).reshaped(draws, len(own), 1, TERMS)
        for side in range(2)
    )
    terms = _fraction(gpu, gpu._combine("add", gpu.dense(gpu._combine("multiply", table, factors)), shifts))
    terms = terms.reshaped(draws, len(own) * rows, TERMS).slice(
        (draws, end - first, TERMS), (0, first % PAGE, 0), (1,) * 3
    )
    width = min(CHUNK, start + size)
    places = gpu.shared_constant(("places", width), lambda: noise.place_table().T[:width] / 64)
    sums = gpu.product(gpu.reshape(terms, draws * (end - first), TERMS), places)
    return _fraction(gpu, sums).reshaped(draws, sums.size // draws).slice((draws, size), (0, start % CHUNK), (1, 1))


def _noise(gpu: Gpu, keys: View, mask: Mask, start: int, shape: Shape) -> View:
    size = math.prod(shape)
    draws = _draws(gpu, keys, start, size)
    first, last = (draws.slice((1, size), (row, 0), (1, 1)).reshaped(*shape) for row in (0, mask.draws - 1))
    if mask.rate is None:
        fine = gpu._map("floor", gpu._map("scale_bias", last, 128.0, 0.0))
        return gpu._combine("add", first, gpu._map("scale_bias", fine, 2.0**-23, 2.0**-24))
    # At least the mask's scale from the threshold on, and at most 0 below it.
    steep = 2.0 ** math.ceil(math.log2(mask.scale))
    return gpu._clamped(gpu._map("scale_bias", first, 2**16 * steep, (1 - mask.threshold) * steep), 0, mask.scale)


@form
def feed(shape: Shape, mask: Mask | None) -> Tensor | None:
    # A process of an MPI job numbers its values from a row that only the host knows.
    if mask is None or mask.layout or mask.edition == 1:
        return None
    pages = np.arange(-(-math.prod(shape) // (PAGE * CHUNK)))

    def fill(out: Array, position: Position) -> None:
        out[...] = mask.page_keys(pages, position) / 1024

    values: Tensor = routine(_noise, [noise.feed((2, mask.draws, len(pages), TERMS), fill)], shape, mask, 0, shape)
    return values


def part_of(values: Tensor, shift: int, shape: Shape) -> Tensor | None:
    """So many values from the `shift`-th on, made afresh with none of the others. None unless they are noise."""
    if not is_from(values, _noise):
        return None
    mask, start, _ = values.attrs["parameters"]
    return routine(_noise, values.inputs, shape, mask, start + shift, shape).on(values.inputs, once=object())  # type: ignore[no-any-return]
