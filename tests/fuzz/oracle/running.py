"""A script's numbers, from Keras with ggnet's weights."""

import contextlib
import gc
import types
from collections import Counter

import keras
import numpy as np
import torch
from keras.src.backend import get_keras_mask
from keras.src.utils import naming

from tests.fuzz import data
from tests.fuzz.oracle import calculus, shims, twins
from tests.fuzz.oracle.backend import replaces
from tests.fuzz.results import logs_of, numbered, weights_in


class _Undecided(BaseException):
    """Keras has come to a point from where its numbers say nothing of ggnet's."""


_judging = types.SimpleNamespace(is_on=False, minds_noise=False)


def _draw(original, *args, **kwargs):
    if _judging.is_on and _judging.minds_noise:
        raise _Undecided
    return original(*args, **kwargs)


replaces(keras.random.SeedGenerator, "next")(_draw)
replaces(torch.nn.functional, "dropout")(_draw)


@replaces(keras.Operation, "__call__")
def _call(original, op, *args, **kwargs):
    """An op that drops masks may keep one if it has nothing to do. Which ops do so differs among Keras's backends."""
    y = original(op, *args, **kwargs)
    # Keras passes a mask of inner axes on unchanged, whatever the layer did to those axes.
    if _judging.is_on and isinstance(op, keras.layers.TimeDistributed) and getattr(kwargs.get("mask"), "ndim", 0) > 2:
        raise _Undecided
    drops_masks = _judging.is_on and not getattr(op, "supports_masking", False) and torch.is_tensor(y)
    if drops_masks and args and get_keras_mask(x := args[0]) is not None and x.dtype == y.dtype and torch.equal(x, y):
        raise _Undecided
    return y


def _namespace(module, *others, **names):
    own = {name: x for other in others for name, x in vars(other).items() if not name.startswith("_")}
    return types.SimpleNamespace(**vars(module) | own | names)


def _input(shape, dtype=None, **options):
    return keras.Input(shape, dtype="int32" if dtype == "string" else dtype, **options)


def _model(inputs, outputs):
    """Its outputs are a list, and each has a name of its own."""
    if not keras.tree.is_nested(outputs):
        return keras.Model(inputs, outputs)
    return keras.Model(
        inputs, [keras.layers.Identity(name=f"out{n}")(x) for n, x in enumerate(keras.tree.flatten(outputs))]
    )


def _with_step(make):
    def marked(*args):
        object.__setattr__(model := make(*args), "has_step", True)
        return model

    return marked


def _trains_otherwise(model, setup):
    """Keras's TimeDistributed calls its layer anew for each step, and past its regularizer.

    With masks, a shared BatchNormalization may take its updates in another order.
    """
    wrapped = [x.layer for x in model._flatten_layers() if isinstance(x, keras.layers.TimeDistributed)]
    inside = [x for layer in wrapped for x in layer._flatten_layers()]
    with_state = keras.layers.BatchNormalization | keras.layers.SpectralNormalization
    if any(x.activity_regularizer or isinstance(x, with_state | keras.layers.ActivityRegularization) for x in inside):
        return True
    calls = Counter(node.operation for nodes in getattr(model, "_nodes_by_depth", {}).values() for node in nodes)
    has_masks = "Masking" in setup or "mask_zero=True" in setup
    return has_masks and any(count > 1 and isinstance(op, with_state) for op, count in calls.items())


def _values(kind, shape, seed):
    return (data.token_numbers if kind in data.TOKENS else data.values)(kind, shape, seed)


def _outputs(model, x):
    if isinstance(model, keras.Sequential) and not model.built:
        model._maybe_rebuild()
    with torch.no_grad():
        return keras.tree.flatten(model(keras.tree.map_structure(keras.ops.convert_to_tensor, x), training=False))


_NAMES = {
    "gg": _namespace(keras, calculus, Input=_input, Model=_model),
    "L": _namespace(keras.layers, shims, twins),
    "ops": _namespace(keras.ops, cast=shims.cast, vectorized_map=calculus.vectorized_map),
    "np": np,
    "backend": None,
    "values": _values,
    "predicted_shape": lambda model, x, index: tuple(_outputs(model, x)[index].shape),
    "WithStep": _with_step(_model),
    "Chain": twins.Chain,
    "ChainWithStep": _with_step(twins.Chain),
}


@replaces(keras.Model, "compile")
def _compile(original, *args, backend=None, **options):
    return original(*args, jit_compile=False, **options)


def _arrays(tensors):
    return [x.detach().numpy().copy() for x in tensors]


class Twin:
    """A script's layers in Keras. Its methods give arrays by name, or as a judge None where noise decides them."""

    def __init__(self, script, is_judge=True):
        naming.reset_uids()
        keras.utils.set_random_seed(0)
        self.script, self.scope, self.is_judge = script, dict(_NAMES), is_judge
        exec(script.setup, self.scope)
        self.model = self.scope.get("model")
        if self.model is not None and not self.model.built:
            _outputs(self.model, self.scope["x"])
        self.weights = weights_in(self.scope, keras.Layer)

    @contextlib.contextmanager
    def _from(self, values, minds_noise):
        for weight, value in zip(self.weights, values, strict=True):
            weight.assign(value)
        for layer in self.model._flatten_layers() if self.model else ():
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()
            if not layer.trainable:
                # Keras's constructors leave the layers inside trainable.
                layer.trainable = False
        _judging.is_on, _judging.minds_noise = self.is_judge, minds_noise
        try:
            yield
        except _Undecided:
            pass
        finally:
            _judging.is_on = False

    def trained(self, values):
        """The logs and the weights after the fit; or a composition's results."""
        if self.is_judge and self.model and _trains_otherwise(self.model, self.script.setup):
            return None
        with self._from(values, True):
            exec(self.script.fit, self.scope)
            if self.model is None:
                return numbered("result", _arrays(keras.tree.flatten(self.scope["results"])))
            logs = logs_of(self.scope["history"], getattr(self.model, "output_names", ()))
            return numbered("weight", _arrays(x.value for x in self.weights)) | logs
        return None

    def predicted(self, values):
        # Many layers draw in inference too, and leave what they drew unused.
        with self._from(values, "training=True" in self.script.setup):
            return numbered("output", _arrays(_outputs(self.model, self.scope["x"])))
        return None


# Or each full collection would go through all of PyTorch and Keras.
gc.freeze()
