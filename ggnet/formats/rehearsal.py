"""What saves, loads: a model is built from its description before that is written, and compared with the original.

A description holds constructors' arguments. Attributes that were changed since are found here and saved beside it.
"""

import contextlib
import dataclasses
import json
import numbers
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ggnet.base import names, seeds, tree
from ggnet.base.codec import Decoder, Encoder, set_attributes
from ggnet.base.configurable import Configurable
from ggnet.base.warning import warn
from ggnet.errors import ArgumentTypeError, StateError
from ggnet.graph.tensor import Tensor
from ggnet.graph.variable import Variable
from ggnet.layers.layer import Layer
from ggnet.models.model import Model
from ggnet.models.topology import require_distinct_names

_MISSING = object()
_VALUES = numbers.Number | np.generic | np.ndarray | str | bytes | None
_Twins = Mapping[Any, Any]


class Changes(NamedTuple):
    """Encoded attributes: for each layer in the order of a walk, and for other objects by their number."""

    layers: list[dict[str, Any]]
    others: dict[int, dict[str, Any]]


def _is_same(ours: Any, theirs: Any, twins: _Twins) -> bool:
    """Things that a file cannot hold, such as a logger, count as the same if they are of one type."""
    if isinstance(ours, Layer | Variable):
        return twins.get(ours, theirs) is theirs and isinstance(ours, type(theirs))
    if isinstance(ours, _VALUES) and isinstance(theirs, _VALUES):
        return bool(np.array_equal(ours, theirs) or repr(ours) == repr(theirs) == "nan")  # type: ignore[arg-type]
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(_is_same(*pair, twins) for pair in zip(ours, theirs, strict=True))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return _is_same(list(ours.items()), list(theirs.items()), twins)
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, Configurable):
        return _is_same(ours._attributes(), theirs._attributes(), twins)
    if isinstance(ours, types.SimpleNamespace) or dataclasses.is_dataclass(ours):
        return _is_same(getattr(ours, "__dict__", None), getattr(theirs, "__dict__", None), twins)
    marks = "__code__", "__name__"
    return ours == theirs if isinstance(ours, set) else all(getattr(ours, x, 0) == getattr(theirs, x, 0) for x in marks)


def _changed(ours: Configurable, twin: Configurable, twins: _Twins) -> dict[str, Any]:
    title, changed = getattr(ours, "_title", type(ours).__name__), {}
    for name, value in ours._attributes().items():
        if _is_same(value, theirs := vars(twin).get(name, getattr(type(twin), name, _MISSING)), twins):
            continue
        leaves = tree.leaves(value)
        if any(isinstance(leaf, Layer | Variable) for leaf in leaves):
            raise StateError(f"{title} was given the layer or weight `{name}` after it was made")
        is_note = theirs is _MISSING and not (ours._is_traced and all(isinstance(leaf, _VALUES) for leaf in leaves))
        if is_note or any(isinstance(leaf, Tensor) for leaf in leaves):
            continue
        try:
            changed[name] = Encoder()(value)
        except ArgumentTypeError:
            warn(f"`{name}` of {title} has changed since it was made, but a file cannot hold it. Set it after loading.")
            continue
        set_attributes(twin, {name: value})
    return changed


def _layer_changes(model: Model, twin: Model) -> list[dict[str, Any]]:
    layers, others = list(model._walk()), list(twin._walk())
    for layer, other in zip(layers, others, strict=False):
        if isinstance(layer, Model):
            require_distinct_names(layer.layers)
        outlines = [
            (x._saved_class(), [one._saved_class() for one in x._sublayers()], [weight.shape for weight in x._weights])
            for x in (layer, other)
        ]
        if outlines[0] != outlines[1]:
            raise StateError(f"{layer._title} has other sublayers or weights than its arguments make")
    twins: _Twins = dict(zip([*layers, *model.weights], [*others, *twin.weights], strict=True))
    return [_changed(layer, twins[layer], twins) for layer in layers]


@contextlib.contextmanager
def _leaving_no_trace(runs_own_code: bool) -> Iterator[None]:
    """A save must not change the names or the random numbers that come after it."""
    with contextlib.ExitStack() as stack, names.kept(), seeds.restoring():
        if runs_own_code:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
        yield


def changes_in(model: Model, document: Mapping[str, Any], encode: Encoder) -> Changes:
    """`encode` has made the document's "model" and "compile". Raises if the model would not load as it is."""
    decode, settings = Decoder(encode.custom_objects), document.get("compile", {})

    def rebuilt(encoded: Any) -> Any:
        return decode(json.loads(json.dumps(encoded)))

    with _leaving_no_trace(bool(encode.custom_objects)):
        try:
            layers = _layer_changes(model, rebuilt(document["model"]))
        except MemoryError:
            raise
        except Exception as error:
            why = error if isinstance(error, StateError) else f"building it again raises {error!r}"
            raise StateError(
                f"{model._title} is not saved, because it would not load: {why}. A layer must follow from the "
                "arguments that its `get_config` gives. `save_weights` needs none of them."
            ) from error
        others = {}
        try:
            rebuilt([settings.get("optimizer"), settings.get("settings")])
            for value, number in encode.numbers.items():
                if value._is_traced and not isinstance(value, Layer):
                    others[number] = _changed(value, decode.objects[number], {})
        except Exception as error:
            warn(f"{model._title} will load only with compile=False: making its settings again raises {error!r}.")
    return Changes(layers, others)
