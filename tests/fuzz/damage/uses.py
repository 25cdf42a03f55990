"""What a program does with each kind of file: open it, ask it for numbers, and sometimes work on with it."""

import contextlib
import functools
import io
from typing import Any, NamedTuple

import numpy as np

import ggnet as gg
from ggnet.base import tree
from ggnet.cli import main as command
from ggnet.formats.gguf import backups
from tests.formats.released import kinds
from tests.fuzz.damage import checkpoints, from_keras, originals
from tests.helpers import normal

_FRAME = kinds.FRAME.dropna()[::12]
#: By original: the arguments of `fit`.
_DATA = {
    "branching": originals.BRANCHING,
    **dict.fromkeys(("quantized", "lora", "weights", "backup", "adapter"), (kinds.ROWS, kinds.TARGETS)),
    **dict.fromkeys(("formula", "regression"), (_FRAME,)),
    "subclassed": (kinds.ROWS,),
    "stateful": (kinds.STEPS,),
    "text": (kinds.TEXTS,),
    "text.keras": (np.array([[checkpoints.TEXT]]),),
    "functional.keras": (from_keras.ROWS, {"a": normal(2, 4), "b": normal(2, 1)}),
    "3.h5": (from_keras.ROWS, {"a": normal(2, 4), "b": normal(2, 1)}),
    **dict.fromkeys(("resnet", "vit"), (normal(1, 8, 8, 3),)),
    **dict.fromkeys(
        ("pretrained", "llama", "gpt2", "bert", "byte-level", "sentence-piece", "llama-quantize"), ([checkpoints.TEXT],)
    ),
}


class Opened(NamedTuple):
    #: What must have come from the file's tensors.
    weights: list
    #: A function that gives predictions.
    answers: Any
    #: Functions of a path to write to. Each works, or raises one of ggnet's errors.
    later: list


def _quietly(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        command(list(map(str, arguments)))


def _as_model(model, name):
    data = _DATA.get(name, (from_keras.ROWS, from_keras.ROWS[:, 0]))
    stopping = gg.callbacks.EarlyStopping("loss")
    later = [
        lambda _: (model.summary(print_fn=len), model.history and (repr(model.history), model.history.to_frame())),
        model.save,
        lambda _: model.fit(*data, verbose=0, callbacks=[stopping], epochs=2, initial_epoch=1),
    ]
    if hasattr(model, "generate"):
        later[2:] = [
            lambda _: model.generate([{"role": "user", "content": checkpoints.TEXT}], 2, seed=0),
            lambda out: gg.pretrained.export_gguf(model, out, "q8_0"),
        ]
    # A type that ggnet cannot hold is quantized again.
    weights = [x.numpy() for x in model.weights if not (x.packed and "cannot hold" in x.packed.reason)]
    return Opened(weights, lambda: tree.leaves(model.predict(data[0], verbose=0)), later)


def model(path, name, original):
    opened = _as_model(gg.load_model(path, kinds.CUSTOM_OBJECTS, backend="cpu"), name)
    commands = [lambda _: _quietly("inspect", path), lambda out: _quietly("mix", original, path, out, "kernel")]
    return opened._replace(later=opened.later + commands * ("." not in name))


def pretrained(path, name, original):
    return _as_model(gg.pretrained.load(path, backend="cpu"), name)


def fit(path, name, original):
    found = gg.load_model(path, backend="cpu")
    if isinstance(found, gg.Model):
        return _as_model(found, "formula")
    later = [
        lambda _: (repr(found), found._repr_html_(), found.residuals()),
        lambda _: found.predict(_FRAME, 0.5),
        lambda _: found.predict_classes(),
        lambda _: found.importance(1),
        lambda _: found.partial("bill_length_mm", 2),
        found.save,
    ]
    if name not in ("network", "ensemble"):
        later += [lambda _: found.summary(print_fn=len), lambda _: found.effects(), lambda _: found.update()]
    return Opened(found.model.get_weights(), lambda: [found.predict(_FRAME)], later)


@functools.cache
def _target(make):
    """One model takes all files, so that its programs are made once."""
    return (made := make()), made.get_weights()


def _twin():
    return from_keras.sequential(gg)


def _loading_into(target, name, load):
    model, before = target
    model.set_weights(zeros := [0 * x + 0.125 for x in before])
    try:
        load(model)
    except gg.GgnetError:
        np.testing.assert_equal(model.get_weights(), zeros, "A file that was refused has changed the weights.")
        raise
    return _as_model(model, name)._replace(later=[])


def weights(path, name, original):
    if name == "backup":
        backup, model = backups.read(str(path)), kinds.base()
        model.compile("adam", "mse", metrics=["mae"])
        backups.restore(model, backup)
        return _as_model(model, name)
    target = _target(kinds.base if name == "weights" else _twin)
    return _loading_into(
        target, name, lambda model: model.load_weights(path / "m.weights.json" if path.is_dir() else path)
    )


def adapter(path, name, original):
    model = gg.load_lora(kinds.base(), path)
    later = [lambda out: gg.save_lora(model, out), model.save, lambda _: gg.merge_lora(model)]
    # The others are the base's.
    return _as_model(model, name)._replace(weights=[x.numpy() for x in model.trainable_weights], later=later)


def importance(path, name, original):
    found = gg.Importance.load(path)

    def quantize(_):
        assert all(np.isfinite(x).all() for x in gg.quantize(kinds.base(), "q4_1", found).get_weights())

    return Opened([*found.values()], lambda: [*found.values()], [found.save, quantize, lambda _: found + found])
