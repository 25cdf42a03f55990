"""How a term of the loss depends on the number of rows, found by following the batch's axis through its graph.

A sum over the batch doubles when each row is repeated, and a mean does not. The ranks' values must be joined
accordingly, and for a user's own loss or `add_loss` only the graph can tell which it is. A mean divides by a
number that Python has computed, so the graph for a second batch size shows which numbers follow the rows.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ggnet.errors import StateError
from ggnet.graph.axes import Follower, Mixed, Place
from ggnet.graph.rewrites import Rewriter
from ggnet.graph.tensor import CONSTANT, Tensor, ancestors

_LINEAR = "add subtract sum affine reshape transpose broadcast slice embed concat split output".split()


class Growth(NamedTuple):
    #: With every row repeated k times, the value is k**degree times as large.
    degree: int = 0
    #: Whether rows have been added up.
    is_pooled: bool = False
    #: Whether the values for the parts of a batch determine the value for the whole.
    is_separable: bool = True


def depends_on_rows() -> StateError:
    return StateError(
        "A batch cannot be shared among ranks, because a layer or loss needs a fixed number of rows or loops over "
        "them. Use None for the batch in `noise_shape`, and ops on whole tensors."
    )


def _size(x: Tensor) -> int:
    return math.prod(x.attrs["shapes"][0]) if "shapes" in x.attrs else x.size


def _degree(small: float, large: float, ratio: float) -> int | None:
    """None unless `large` is `small` times a whole power of `ratio`."""
    if small == large:
        return 0
    if not small * large > 0:
        return None
    degree = round(math.log(large / small, ratio))
    return degree if math.isclose(large, small * ratio**degree, rel_tol=1e-5) else None


def _step(x: Tensor, twin: Tensor, inputs: Sequence[Growth], ratio: float, is_mixed: bool) -> Growth:
    """The growth of one node, from that of its inputs."""
    name, degrees = x.kind, [one.degree for one in inputs]
    batch_axes = _degree(_size(x), _size(twin), ratio)
    pooled = [one.is_pooled for one in inputs]
    pools = not batch_axes and any(_size(a) != _size(b) for a, b in zip(x.inputs, twin.inputs, strict=True))
    degree: int | None
    if x.op is CONSTANT:
        degree, is_linear = _degree(x.attrs["value"].item(0), twin.attrs["value"].item(0), ratio), True
    elif name == "affine":
        scale, offset = (_degree(x.attrs[key], twin.attrs[key], ratio) for key in ("scale", "offset"))
        degree = None if scale is None else degrees[0] + scale
        is_linear = not x.attrs["offset"] or offset == degree
    elif name in ("multiply", "matmul"):
        degree, is_linear = sum(degrees), not all(pooled)
    elif name == "divide":
        degree, is_linear = degrees[0] - degrees[1], not pooled[1]
    elif name in _LINEAR:
        degree, is_linear = max(degrees), len(set(degrees)) == 1
    else:
        degree, is_linear = 0, not any(pooled) and not any(degrees)
    adds_rows = pools and name in ("sum", "matmul")
    mixes_rows = (is_mixed and not adds_rows) or (batch_axes and any(pooled))
    return Growth(
        (degree or 0) + adds_rows,
        not batch_axes and (pools or any(pooled)),
        degree is not None and is_linear and not mixes_rows and all(one.is_separable for one in inputs),
    )


def of_terms(
    terms: Sequence[Tensor], twins: Sequence[Tensor], rows: int, more: int, statistics: Collection[Tensor]
) -> list[Growth]:
    """`twins` are `terms` for `more` rows. Running `statistics` are each rank's own by design."""
    in_primitives, follower = Rewriter(), Follower(rows)
    nodes, others, local = (ancestors(in_primitives(list(ends))) for ends in (terms, twins, statistics))
    if [x.op.name for x in nodes] != [x.op.name for x in others]:
        raise depends_on_rows()
    found, is_local = dict[Tensor, Growth](), set(local)
    for x, twin in zip(nodes, others, strict=True):
        grown = (Place(axis, a // rows) for axis, (a, b) in enumerate(zip(x.shape, twin.shape, strict=False)) if a != b)
        try:
            follower.places[x], is_mixed = follower.follow(x) if x.inputs else next(grown, None), False
        except Mixed:
            follower.places[x], is_mixed = None, True
        own = _step(x, twin, [found[one] for one in x.inputs], more / rows, is_mixed)
        found[x] = Growth(own.degree) if x in is_local else own
    return [found[term] for term in in_primitives(terms)]
