"""The base of the layers that turn strings and large integers into ids, which they do on the host."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import numpy as np

from ggnet.base import checks, policies, tree
from ggnet.data.prepared import Prepared
from ggnet.errors import ArgumentError, ArgumentTypeError
from ggnet.graph import dtypes, trace
from ggnet.graph.operators import Operators
from ggnet.graph.tensor import Array, Tensor
from ggnet.layers import host_calls
from ggnet.layers.layer import Layer
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import OpenShape
from ggnet.tracing.results import Result

_OLD_NAMES = {"binary": "multi_hot", "tf-idf": "tf_idf"}


def output_modes(*choices: str) -> checks.Check:
    check = checks.one_of(*choices)
    return lambda value: check(_OLD_NAMES.get(value, value) if isinstance(value, str) else value)


def _dense_only(value: Any) -> bool:
    if checks.flag(value):
        raise checks.Expected("False, since ggnet's tensors are dense")
    return False


def _any_type(value: Any) -> str:
    name = getattr(value, "name", value)
    return policies.float32(name) if str(name).startswith("mixed") else dtypes.declared_or_string(name)


DenseOnly = Annotated[bool, _dense_only]
AnyType = Annotated[str | None, checks.optional(_any_type)]


def encoded_shape(shape: OpenShape, mode: str, depth: int) -> OpenShape:
    """For ids of this shape. As in Keras, counting goes along the second axis, or else the only one."""
    if mode == "int":
        return shape
    if mode == "one_hot":
        return (*(shape[:-1] if shape[1:][-1:] == (1,) else shape or (1,)), depth)
    return (*shape[: len(shape) > 1], *shape[2:], depth)


class HostLayer(Layer):
    """On data it runs at once, in any thread. In a model, it runs before the network does: see `host_calls`."""

    _: KW_ONLY
    dtype: AnyType = None
    """The type of what a hashing layer gives for a call on data. None is "int64" for ids, and else "float32". Layers
    with a vocabulary ignore it: on data they give "int64", or "float32" for "tf_idf"."""

    output_mode: str
    """"int" for ids, "one_hot" for a vector for each token, "multi_hot" or "count" for whether or how often each token
    is in a row, or "tf_idf" for the counts times `log(1 + documents / (1 + documents with the token))`."""
    _takes_list: ClassVar[bool | None] = None
    _host_types: ClassVar[tuple[str, ...]] = dtypes.STRING, "int64"

    def _prepare(self, *inputs: Any) -> Prepared:
        raise NotImplementedError

    def _depth(self) -> int:
        """The number of different ids."""
        raise NotImplementedError

    def _shape_for(self, shape: OpenShape) -> OpenShape:
        return encoded_shape(shape, self.output_mode, 0 if self.output_mode == "int" else self._depth())

    def compute_output_shape(self, input_shape: Any) -> Any:
        is_several = input_shape and isinstance(input_shape[0], list | tuple)
        return self._shape_for(tuple(input_shape[0] if is_several else input_shape))

    def _type_on_host(self) -> str:
        return self.dtype or ("int64" if self.output_mode == "int" else dtypes.FLOAT)

    @staticmethod
    def _as_tensors(args: tuple[Any, ...]) -> tuple[Any, ...]:
        return Layer._as_tensors((host_calls.as_constants(args[0]), *args[1:]))

    def _arguments(self, inputs: Any) -> Sequence[Any]:
        return [inputs]

    @property
    def _input_title(self) -> str:
        return f"the input of {title_of(self)}"

    def _encoded(self, ids: Array, weights: Any = None) -> Prepared:
        """In its output mode. An id of -1 is left out of the counts."""
        if (mode := self.output_mode) == "int":
            return Prepared(ids)
        shape: Any = encoded_shape(ids.shape, mode, self._depth())
        ids = ids[..., None] if mode == "one_hot" or not ids.ndim else np.moveaxis(ids, int(ids.ndim > 1), -1)
        return Prepared.counts(ids.reshape(-1), ids.shape[-1], shape, mode in ("one_hot", "multi_hot"), weights)

    def _for_graph(self, inputs: Sequence[Array]) -> Prepared:
        return self._prepare(*inputs)

    def _exported(self, x: Tensor) -> Tensor | None:
        """Its result in ops, if a table is all that it needs."""
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.name and not (trace.is_active() or _has_tensors((args, kwargs))) and (args or "inputs" in kwargs):
            kwargs.pop("training", None)
            return self.call(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def call(self, inputs: Any) -> Any:
        arguments = self._arguments(inputs)
        if not any(isinstance(x, Tensor) for x in arguments):
            return self._prepare(*arguments).dense().astype(self._type_on_host(), copy=False).view(Result)
        for x in arguments:
            if (dtypes.STRING if x.dtype == dtypes.STRING else "int64") not in self._host_types:
                wanted = 'strings, as from Input(dtype="string")' if x.dtype != dtypes.STRING else "integers"
                raise ArgumentTypeError(f"{title_of(self)} takes {wanted}, got a tensor of type {x.dtype}.")
        if self.output_mode == "int" and self._depth() > 2**31:
            raise ArgumentError(f"{title_of(self)} has {self._depth():,} ids, and a model's integers have 32 bits.")
        return host_calls.result_of(self, arguments, dtypes.INT if self.output_mode == "int" else dtypes.FLOAT)


def _has_tensors(values: Any) -> bool:
    return any(isinstance(leaf, Operators) for leaf in tree.leaves(values))
