"""Takes one script through fit, save, load and predict on one of ggnet's paths."""

from typing import NamedTuple

import numpy as np

import ggnet as gg
from ggnet.base import tree
from ggnet.layers.structure import walk
from ggnet.networks.runtime import signature_of
from tests.fuzz import subclasses
from tests.fuzz.networks import new_scope
from tests.fuzz.results import logs_of, numbered, weights_in


class Run(NamedTuple):
    arrays: dict = {}  # noqa: RUF012
    error: str = ""
    message: str = ""
    layers: tuple = ()
    #: The weights before the fit, if the model was built by then.
    start: list | None = None

    @property
    def end(self):
        return [x for name, x in self.arrays.items() if name.startswith("weight ")]


def _weights(scope):
    return [weight.numpy() for weight in weights_in(scope, gg.Layer)]


def _is_built(scope):
    return "model" not in scope or scope["model"].built


def _set_up(script, path, must_build):
    gg.configure(cpu_kernels=path == "tuned")
    gg.utils.clear_session()
    gg.utils.set_random_seed(0)
    exec(script.setup, scope := new_scope("vulkan" if path == "vulkan" else "cpu"))
    if must_build and not _is_built(scope):
        scope["model"].predict(scope["x"], verbose=0)
    return scope


def starting_weights(script):
    return _weights(_set_up(script, "tuned", True))


def _reloaded(model, file, backend):
    try:
        model.save(file)
        loaded = gg.load_model(file, custom_objects=subclasses.BY_NAME, backend=backend)
    except gg.errors.FileFormatError as error:
        raise AssertionError("ggnet cannot read the file that it wrote.") from error
    assert loaded.backend == model.backend
    np.testing.assert_equal(loaded.get_weights(), model.get_weights(), "Loading changed the weights.")
    return loaded


def _of_model(scope, file):
    model, weights = scope["model"], _weights(scope)
    assert model.backend.startswith(scope["backend"])
    assert all(np.isfinite(x).all() for x in weights), "A weight is not finite."
    # First, since a part that was drawn with `training=True` moves its random state on.
    loaded = file and _reloaded(model, file, scope["backend"])
    outputs = tree.leaves(model.predict(scope["x"], verbose=0))
    if file:
        again = tree.leaves(loaded.predict(scope["x"], verbose=0))
        np.testing.assert_equal(again, outputs, "Loading changed the predictions.")
    logs = logs_of(scope["history"], signature_of(model).output_names)
    return numbered("weight", weights) | logs | numbered("output", outputs)


def run(script, path, file=None, nudge=None):
    """With a `file`, the model is saved and loaded. `nudge` changes the scope before the fit."""
    start = None
    try:
        scope = _set_up(script, path, nudge is not None)
        if nudge is not None:
            for weight in weights_in(scope, gg.Layer):
                weight.assign(nudge(weight.numpy(), is_weight=True))
            scope |= tree.transform(nudge, {name: scope[name] for name in "xw" if name in scope})
        start = _weights(scope) if _is_built(scope) else None
        exec(script.fit, scope)
        if "model" not in scope:
            return Run(numbered("result", map(np.asarray, tree.leaves(scope["results"]))), start=start)
        layers = tuple({type(layer).__name__ for layer in walk(scope["model"])})
        return Run(_of_model(scope, file), layers=layers, start=start)
    except gg.GgnetError as error:
        return Run(error=type(error).__name__, message=str(error), start=start)
