"""A dataset calls layers on the arrays of each batch, so such calls keep their programs where that is safe."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ggnet.base import tree
from ggnet.base.configurable import BUILT_IN
from ggnet.base.watching import is_built_in
from ggnet.layers.images.augmentation import ImageLayer
from ggnet.layers.images.recipes import Pipeline
from ggnet.layers.input import InputLayer
from ggnet.layers.layer import Layer
from ggnet.layers.preprocessing import Normalization, Rescaling
from ggnet.tracing.compiled import Compiled
from ggnet.tracing.results import Result


def _only_prepares(layer: Layer) -> bool:
    """Whether it runs no code of the user's, which must run at each call, and adds no loss."""
    known = ImageLayer, Pipeline, Rescaling, Normalization, InputLayer, BUILT_IN["layer.Model"]
    return isinstance(layer, known) and is_built_in(type(layer)) and not layer.activity_regularizer


def kept_call(layer: Layer, inside: Iterable[Layer], args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """What stands in for a call on these arrays, or None if that must be traced anew."""
    are_arrays = all(isinstance(x, np.ndarray) and x.dtype.kind in "iuf" for x in tree.leaves(args))
    if not (are_arrays and kwargs.keys() <= {"training"} and all(map(_only_prepares, inside))):
        return None
    parts = [weakref.ref(x) for x in inside]
    if layer._kept_call is None or layer._kept_call[0] != parts:
        proxy = weakref.proxy(layer)
        function = Compiled(lambda *args, **kwargs: proxy._call_on_tensors(*args, **kwargs), warns=False)
        layer._kept_call = parts, function
    function = layer._kept_call[1]
    return lambda *args, **kwargs: tree.transform(lambda y: y.view(Result), function(*args, **kwargs))
