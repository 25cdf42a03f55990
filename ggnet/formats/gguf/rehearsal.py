"""What saves, loads: a model is built from its description before that is written, and compared with the original.

A description holds constructors' arguments. Attributes that were changed since are found here and saved beside it.
"""

import contextlib
import functools
import json
import math
import numbers
import random
import threading
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from ggnet.base import seeds, tree
from ggnet.base.codec import Decoder, Encoder, set_attributes
from ggnet.base.configurable import Configurable, fields_of, overridden, saved_class
from ggnet.base.warning import warn
from ggnet.base.watching import MOST_HOPS, attributes_of, is_read, runs_users_code, state_of
from ggnet.errors import ArgumentTypeError, StateError
from ggnet.graph.variable import Variable
from ggnet.layers.adapters import copy_adapters
from ggnet.layers.layer import Layer
from ggnet.layers.structure import host_types_of, own_weights, sublayers_of, title_of, walk, weights_by_name
from ggnet.networks.network import Network
from ggnet.networks.runtime import is_drawn
from ggnet.networks.topology import require_distinct_names
from ggnet.optimizers.optimizer import Optimizer

_MISSING = object()
#: In one attribute. They are written as text.
_MOST_VALUES = 100_000
_VALUES = numbers.Number | np.generic | np.ndarray | str | bytes | None
_KERAS_HOOKS = "save_own_variables", "load_own_variables", "save_assets", "load_assets"
_Twins = Mapping[Any, Any]


class Changes(NamedTuple):
    """Encoded attributes: for each layer in the order of a walk, and for other objects by their number."""

    layers: list[dict[str, Any]]
    others: dict[int, dict[str, Any]]


def _is_same(ours: Any, theirs: Any, twins: _Twins, hops: int = 0) -> bool:
    if ours is theirs:
        return True
    if isinstance(ours, Layer | Variable):
        return twins.get(ours, theirs) is theirs and isinstance(ours, type(theirs))
    if isinstance(ours, _VALUES) and isinstance(theirs, _VALUES):
        return bool(np.array_equal(ours, theirs) or repr(ours) == repr(theirs) == "nan")  # type: ignore[arg-type]
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(_is_same(*pair, twins, hops) for pair in pairs)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return _is_same(list(ours.items()), list(theirs.items()), twins, hops)
    if type(ours) is not type(theirs) or isinstance(ours, set | CodeType):
        return isinstance(ours, set | CodeType) and ours == theirs
    return hops == MOST_HOPS or _is_same(_makeup(ours), _makeup(theirs), twins, hops + 1)


def _makeup(value: Any) -> Any:
    if isinstance(value, Configurable):
        return attributes_of(value)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return getattr(value, "__code__", None), getattr(value, "__name__", None), state_of(value)


def _encoded(value: Any, is_needed: bool) -> Any:
    """Raises unless a file gives it back as it is. Loading must not ask for a function that nothing needs."""

    def size(value: Any) -> float:
        if type(value) in (list, tuple, dict):
            return sum(map(size, value.items() if isinstance(value, dict) else value))
        if isinstance(value, _VALUES):
            return getattr(value, "size", 1)
        return 1 if is_needed and callable(value) else math.inf

    if size(value) > _MOST_VALUES:
        raise ArgumentTypeError
    return Encoder()(value)


def _changed(ours: Configurable, twin: Configurable, twins: _Twins) -> dict[str, Any]:
    """What `call` has not been seen to read may matter in another mode, so it is kept where that costs little."""
    title, changed = title_of(ours) if isinstance(ours, Layer) else type(ours).__name__, {}
    for name, value in attributes_of(ours, twin).items():
        theirs = vars(twin).get(name, getattr(type(twin), name, _MISSING))
        is_note = theirs is _MISSING and not runs_users_code(ours)
        # A loaded optimizer's `build` makes its variables again.
        is_built = isinstance(ours, Optimizer) and any(isinstance(leaf, Variable) for leaf in tree.leaves(value))
        if is_note or is_built or _is_same(value, theirs, twins):
            continue
        is_needed = is_read(ours, name) or is_read(twin, name)
        if is_needed and any(isinstance(leaf, Layer | Variable) for leaf in tree.leaves(value)):
            raise StateError(f"{title} was given the layer or weight `{name}` after it was made")
        try:
            is_vocabulary = isinstance(ours, Layer) and host_types_of(ours) and name in fields_of(type(ours))
            changed[name] = Encoder()(value) if is_vocabulary else _encoded(value, is_needed)
            set_attributes(twin, {name: value})
        except ArgumentTypeError:
            if is_needed:
                _warn_of_loss(f"`{name}` of {title}")
    return changed


def _warn_of_loss(what: str) -> None:
    warn(f"{what} is not what its arguments make, and a file cannot hold it. Set it again after loading.")


def _layer_changes(model: Network, twin: Network) -> list[dict[str, Any]]:
    layers, others = list(walk(model)), list(walk(twin))
    for layer, other in zip(layers, others, strict=False):
        if isinstance(layer, Network) and is_drawn(layer):
            require_distinct_names(layer.layers)
        if hooks := overridden(type(layer), *_KERAS_HOOKS):
            warn(f"Saving does not call `{hooks[0]}` of {title_of(layer)}. It stores weights and attributes by itself.")
        outlines = [
            (saved_class(x), [saved_class(one) for one in sublayers_of(x)], [weight.shape for weight in own_weights(x)])
            for x in (layer, other)
        ]
        if outlines[0] != outlines[1]:
            raise StateError(f"{title_of(layer)} has other sublayers or weights than its arguments make")
    twins: _Twins = dict(zip([*layers, *model.weights], [*others, *twin.weights], strict=True))
    changes = [_changed(layer, twins[layer], twins) for layer in layers]
    for name, weight in weights_by_name(model).items():
        for rule in ("regularizer", "constraint"):
            if not _is_same(getattr(weight, rule), getattr(twins[weight], rule), twins):
                _warn_of_loss(f"The {rule} of {name!r}")
    return changes


@contextlib.contextmanager
def _leaving_no_trace(model: Network, runs_own_code: bool) -> Iterator[None]:
    """A user's `__init__` may draw random numbers, or freeze a layer that it shares with the real model."""
    layers = {layer: dict(vars(layer)) for layer in walk(model)} if runs_own_code else {}
    marks = {weight: weight.trainable for layer in layers for weight in own_weights(layer)}
    with contextlib.ExitStack() as stack, seeds.restoring(rehearsal=True):
        # Another thread would get the same numbers twice.
        if runs_own_code and threading.active_count() == 1:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
        try:
            yield
        finally:
            for layer, attributes in layers.items():
                vars(layer).update(attributes)
            for weight, mark in marks.items():
                weight.trainable = mark


def changes_in(model: Network, document: Mapping[str, Any], encode: Encoder) -> Changes:
    """`encode` has made the document's "model" and "compile". Raises if the model would not load as it is."""
    decode, settings = Decoder(encode.custom_objects), document.get("compile", {})

    def rebuilt(encoded: Any) -> Any:
        return decode(json.loads(json.dumps(encoded)))

    with _leaving_no_trace(model, bool(encode.custom_objects)):
        try:
            twin = rebuilt(document["model"])
            if "arguments" in settings:
                args, kwargs = rebuilt(settings["arguments"])
                twin.compile(*args, **kwargs)
            copy_adapters(model, twin)
            layers = _layer_changes(model, twin)
        except MemoryError:
            raise
        except Exception as error:
            why = error if isinstance(error, StateError) else f"building it again raises {error!r}"
            raise StateError(
                f"{title_of(model)} is not saved, because it would not load: {why}. A layer must follow from the "
                "arguments that its `get_config` gives. `save_weights` needs none of them."
            ) from error
        others = {}
        try:
            rebuilt([settings.get("optimizer"), settings.get("settings"), settings.get("inner_optimizers")])
            for value, number in encode.numbers.items():
                if runs_users_code(value) and not isinstance(value, Layer):
                    others[number] = _changed(value, decode.objects[number], {})
        except Exception as error:
            warn(f"{title_of(model)} will load only with compile=False: making its settings again raises {error!r}.")
    return Changes(layers, others)
