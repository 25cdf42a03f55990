"""Ids without a vocabulary, by TensorFlow's hash functions."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np

from ggnet.base import checks
from ggnet.base.checks import Count
from ggnet.data.prepared import Prepared
from ggnet.data.strings import as_integers, as_strings, is_text, to_bytes, to_str
from ggnet.errors import ArgumentError, ArgumentTypeError, MissingExtraError, ShapeError
from ggnet.graph.tensor import Array
from ggnet.layers.host import DenseOnly, HostLayer, output_modes
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape

__all__ = ["HashedCrossing", "Hashing"]

Salt = Annotated[tuple[int, int] | None, checks.optional(checks.per_axis(2, checks.integer(-(2**63), 2**63 - 1)))]
#: What `tf.sparse.cross_hashed` starts from, and the multiplier of its FingerprintCat64.
_CROSS_KEY, _MIXER = np.uint64(0xDECAFCAFFE), np.uint64(0xC6A4A7935BD1E995)


def _hasher(salt: tuple[int, int] | None) -> Callable[[bytes], int]:
    try:
        if salt is None:
            from farmhash import fingerprint64

            return fingerprint64  # type: ignore[no-any-return]
        from siphashc import siphash
    except ImportError:
        raise MissingExtraError(
            "Hashing needs FarmHash and SipHash. Install them: pip install pyfarmhash siphashc"
        ) from None
    return functools.partial(siphash, struct.pack("<2q", *salt))


def hashes(values: Array, salt: tuple[int, int] | None = None) -> Array:
    """FarmHash's Fingerprint64 or, with a salt, SipHash-2-4. An integer is hashed as its digits."""
    items = values.reshape(-1).tolist()
    strings = items if values.dtype == object else (b"%d" % item for item in items)
    return np.fromiter(map(_hasher(salt), strings), np.uint64, values.size).reshape(values.shape)


def _joined(first: Array, second: Array) -> Array:
    """TensorFlow's FingerprintCat64."""

    def mixed(x: Array) -> Array:
        return np.asarray(x ^ (x >> 47))

    return mixed(mixed((first ^ _MIXER ^ mixed(second * _MIXER) * _MIXER) * _MIXER) * _MIXER)


def _mask_value(value: Any) -> str | int:
    return to_str(to_bytes(value)) if isinstance(value, str | bytes) else int(checks.integer()(value))


class _Hashed(HostLayer):
    num_bins: Count
    """The number of different ids."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype == "string" or (self.output_mode == "int" and self.dtype not in (None, "int32", "int64")):
            raise ArgumentError(f"{title_of(self)} cannot give {self.output_mode!r} as the dtype {self.dtype!r}.")

    def _depth(self) -> int:
        return self.num_bins

    def _read(self, value: Any) -> Array:
        return (as_strings if is_text(value) else as_integers)(value, self._input_title)


class Hashing(_Hashed):
    """Puts each string or integer into one of `num_bins` bins, without a vocabulary.

    It gives the ids of Keras on TensorFlow, and runs on the host.

    Shapes:
        input: (batch, values), of strings or integers
        output: for "int", the same shape; for "one_hot", one more axis of num_bins, which replaces a last one of size
            1; else (batch, num_bins)
    """

    mask_value: Annotated[str | int | None, checks.optional(_mask_value)] = None
    """A value that gets bin 0 to itself. None keeps no bin free."""
    salt: Salt = None
    """An integer, or two, as the key of SipHash. None hashes by FarmHash, which needs `pyfarmhash`."""
    output_mode: Annotated[str, output_modes("int", "one_hot", "multi_hot", "count")] = "int"
    """"int" for ids, "one_hot" for a vector for each value, or "multi_hot" or "count" for whether or how often each bin
    is in a row."""
    sparse: DenseOnly = False
    """Must be False: ggnet's tensors are dense."""

    def _prepare(self, *inputs: Any) -> Prepared:
        values = self._read(inputs[0])
        masks = self.mask_value is not None and self.num_bins > 1
        ids = np.asarray(hashes(values, self.salt) % (self.num_bins - masks)).astype(np.int64)
        if masks:
            if isinstance(self.mask_value, str) != (values.dtype == object):
                raise ArgumentTypeError(f"{title_of(self)}: mask_value={self.mask_value!r} is not of its input's type.")
            mask = np.array(to_bytes(self.mask_value), object) if isinstance(self.mask_value, str) else self.mask_value
            ids = np.where(values == mask, 0, ids + 1)
        return self._encoded(ids)


class HashedCrossing(_Hashed):
    """One of `num_bins` bins for each combination of several features.

    It gives the ids of Keras on TensorFlow, and runs on the host.

    Shapes:
        input: a list of two or more features, of strings or integers, all (batch,) or all (batch, 1)
        output: the shape of one feature, or (batch, num_bins) for "one_hot"
    """

    output_mode: Annotated[str, output_modes("int", "one_hot")] = "int"
    """"int" for ids, or "one_hot"."""
    sparse: DenseOnly = False
    """Must be False: ggnet's tensors are dense."""

    def _arguments(self, inputs: Any) -> Sequence[Any]:
        if not isinstance(inputs, list | tuple) or len(inputs) < 2:
            raise ArgumentTypeError(f"{title_of(self)} takes a list of at least two features, got {inputs!r:.100}.")
        self._require_columns([x.shape for x in inputs if hasattr(x, "shape")])
        return inputs

    def _require_columns(self, shapes: Sequence[OpenShape]) -> None:
        if len({*map(tuple, shapes)}) > 1 or any(tuple(shape[1:]) not in ((), (1,)) for shape in shapes):
            raise ShapeError(f"{title_of(self)} takes features of one shape, (batch,) or (batch, 1), got {shapes}.")

    def _prepare(self, *inputs: Any) -> Prepared:
        features = list(map(self._read, inputs))
        self._require_columns([x.shape for x in features])
        codes = ((hashes(x) if x.dtype == object else x.astype(np.uint64)).reshape(-1) for x in features)
        crossed = functools.reduce(_joined, codes, np.array([_CROSS_KEY]))
        return self._encoded((crossed % self.num_bins).astype(np.int64).reshape(features[0].shape))
