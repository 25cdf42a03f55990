"""Loading a model or its weights from a file that Keras saved."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from ggnet.backend import devices
from ggnet.base import seeds
from ggnet.base.warning import warn
from ggnet.base.watching import Edits, is_built_in
from ggnet.errors import ArgumentError, FileFormatError, GgnetError, ShapeError
from ggnet.formats.blame import MALFORMED, making_sense_of
from ggnet.formats.keras import dialects, differences, hdf5, listed, nested, networks, old_training, training, zipped
from ggnet.formats.keras.weights import Layout, Matches
from ggnet.layers.structure import walk
from ggnet.networks.network import Network
from ggnet.networks.preprocessor import set_preprocessor
from ggnet.networks.runtime import RandomState, known_signature, runtime_of, signature_of
from ggnet.optimizers import RMSprop, listing

_STATE = "optimizer/vars/"


def _warn(start: str, warnings: list[str]) -> None:
    if warnings:
        warn("\n- ".join([start, *networks.abridged(dict.fromkeys(warnings))]))


def _built(saved: zipped.Saved, builder: networks.Builder, path: str) -> tuple[Network, Any]:
    """The model, and its compile settings."""
    if saved.version.startswith(("0.", "1.")):
        raise FileFormatError(
            f"{path} is from Keras {saved.version:.20}. Build the model, then use model.load_weights."
        )

    def is_supplied(name: str) -> bool:
        return (own := builder.supplied(name)) is not None and not (isinstance(own, type) and is_built_in(own))

    builder.layout.is_keras_2 = saved.is_keras_2
    translate = dialects.Translator(saved.is_keras_2, is_supplied, functools.partial(listed.width_of, saved.stored))
    config = translate(saved.config)
    builder.warnings += translate.warnings
    model = builder.model(config, path)
    runtime_of(model).random = RandomState(seeds.draw())
    return model, translate(config.get("compile_config"), "")


def _match(model: Network, layout: Layout, saved: zipped.Saved, matches: Matches, by_name: bool = False) -> None:
    if listed.has_this_layout(saved.stored):
        listed.match(model, layout, saved.stored, matches, by_name)
    elif by_name:
        raise ArgumentError(f"As in Keras, `by_name` needs an .h5 file, and {matches.path} is of a newer format.")
    else:
        nested.match(model, layout, saved, matches)


def _compile(model: Network, settings: Any, builder: networks.Builder, saved: zipped.Saved) -> list[str]:
    state = listed.optimizer_state(saved.stored)
    while (array := saved.stored.arrays.get(f"{_STATE}{len(state)}")) is not None:
        state.append(array)
    warnings = []
    if isinstance(settings, dict) and "optimizer" not in settings:
        # Keras 3 loses it in writing an .h5 file, for each file that it writes afterwards.
        warnings.append("It names no optimizer, so it gets a new RMSprop.")
        settings, state = settings | {"optimizer": "rmsprop"}, listing.listed(RMSprop(), [])
    if saved.is_keras_2:
        signature = known_signature(model)
        # What is left as it was will stop only training.
        with contextlib.suppress(GgnetError, *MALFORMED):
            settings, state = old_training.of_keras_2(settings, signature.output_names if signature else [], state)
    stored = saved.stored._replace(arrays={f"{_STATE}{number}": array for number, array in enumerate(state)})
    return warnings + training.restore(model, settings, builder.custom, builder.layout.weights(model), stored)


def load_model(path: str, custom_objects: Any, compile: bool, backend: str) -> Network:
    devices.check_name(backend)
    builder = networks.Builder(custom_objects)
    with making_sense_of(path, keeps_own_errors=True):
        saved = zipped.read(path)
        if saved.config is None:
            raise FileFormatError(f"{path} holds only weights. Build the model, then use model.load_weights.")
        builder.limit_values_to(saved.stored)
        with seeds.restoring():
            model, settings = _built(saved, builder, path)
        try:
            _match(model, builder.layout, saved, matches := Matches(model, path))
        except ShapeError as error:
            hint = "" if model.built else " It does not say what shape the model takes: use model.load_weights."
            raise FileFormatError(f"{error}{hint}") from None
        matches.write()
        runtime_of(model).was_loaded = True
        warnings = builder.warnings + differences.found_in(model, saved.is_keras_2)
        if compile and settings:
            warnings += _compile(model, settings, builder, saved)
    _warn(f"{path} is loaded, with differences from Keras:", warnings)
    return model.to(backend)


def model_from_config(config: Mapping[str, Any], custom_objects: Any = None) -> Network:
    """A model with new weights, from what Keras's `to_json` wrote."""
    builder, what = networks.Builder(custom_objects), "The description"
    with making_sense_of(what, keeps_own_errors=True):
        saved = zipped.Saved(dict(config), str(config.get("keras_version", "")), hdf5.Contents({}, {}, {}, {}))
        model, _ = _built(saved, builder, what)
    _warn(f"{what} is loaded, with differences from Keras:", builder.warnings)
    return model


@contextlib.contextmanager
def taking_weights(model: Network, path: str, skip_mismatch: bool) -> Iterator[Matches]:
    """The model gets the values that are matched meanwhile, unless there is an error."""
    if not model.weights or not all(layer.built for layer in walk(model) if layer is not model):
        signature_of(model)
    yield (matches := Matches(model, path, skip_mismatch))
    matches.write()
    runtime_of(model).was_loaded = True
    Edits.total += 1
    _warn(f"The weights of {path} are loaded, but:", matches.warnings)


def load_weights(model: Network, path: str, skip_mismatch: bool, by_name: bool) -> None:
    with taking_weights(model, path, skip_mismatch) as matches, making_sense_of(path, keeps_own_errors=True):
        saved = zipped.read(path, with_config=False)
        _match(model, Layout(saved.is_keras_2), saved, matches, by_name)
    set_preprocessor(model, None)
