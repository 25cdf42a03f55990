"""Loading a model or its weights from a file that Keras saved."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ggnet.backend import devices
from ggnet.base import seeds
from ggnet.base.warning import warn
from ggnet.base.watching import Edits
from ggnet.errors import FileFormatError, GgnetError, OutOfMemoryError, ShapeError
from ggnet.formats.keras import differences, networks, training, weights, zipped
from ggnet.formats.keras.objects import MALFORMED, explain
from ggnet.networks.network import Network
from ggnet.networks.preprocessor import set_preprocessor
from ggnet.networks.runtime import RandomState, runtime_of, signature_of


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except GgnetError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"There is too little memory to read {path}.") from error
    except MALFORMED as error:
        raise FileFormatError(f"{path} cannot be loaded. {explain(error)}") from error


def load_model(path: str, custom_objects: Any, compile: bool, backend: str) -> Network:
    devices.check_name(backend)
    builder = networks.Builder(custom_objects)
    with _explained(path):
        with zipped.opened(path) as file:
            config = file.config() if file.has_model else None
            stored = file.weights()
        if config is None:
            raise FileFormatError(f"{path} holds only weights. Build the model, then use model.load_weights.")
        with seeds.restoring():
            model = builder.model(config, stored, path)
        try:
            values = weights.matched(model, builder.layout, stored, path)
        except ShapeError as error:
            raise FileFormatError(str(error)) from None
        model.set_weights(values)
        runtime_of(model).random, runtime_of(model).was_loaded = RandomState(seeds.draw()), True
        warnings = builder.warnings + differences.found_in(model)
        if compile and (settings := config.get("compile_config")):
            warnings += training.restore(model, settings, builder.custom, builder.layout.weights(model), stored)
    if warnings:
        warn("\n- ".join([f"{path} is loaded, with differences from Keras:", *dict.fromkeys(warnings)]))
    return model.to(backend)


def load_weights(model: Network, path: str) -> None:
    signature_of(model)
    with _explained(path), zipped.opened(path) as file:
        stored = file.weights()
    layout = weights.Layout()
    values = weights.matched(model, layout, stored, path)
    if names := weights.misplaced(model, layout, stored):
        warn(f"{path} has the layers {', '.join(names)} in another order. As in Keras, weights go by order, not name.")
    model.set_weights(values)
    set_preprocessor(model, None)
    runtime_of(model).was_loaded = True
    Edits.total += 1
