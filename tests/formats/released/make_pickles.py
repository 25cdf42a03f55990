"""Writes the pickles of a release, with that release installed: python -m tests.formats.released.make_pickles

It needs a version of its own. The files of one that is released are never written again.
"""

import json
import pickle
from pathlib import Path

import numpy as np

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.sklearn import Classifier, Regressor
from tests.formats.released import make, uses
from tests.formats.released.uses import PENGUINS
from tests.helpers import normal


def sequential():
    return make.with_optimizer()[0]


def branching():
    words, extra = gg.Input((None,), name="words"), gg.Input((2, 4), name="extra")
    shared, inner = L.Dense(4, "tanh", name="shared"), gg.Sequential([gg.Input((4,)), L.Dense(4)], name="inner")
    text = words >> L.Embedding(6, 3, mask_zero=True) >> L.Bidirectional(L.GRU(2, dropout=0.2))
    first, second = ops.unstack(ops.normalize(extra, epsilon=2.0), axis=1)
    both = [shared(text), inner(shared(first)) * 2 + second] >> L.Concatenate() >> uses.Gate(2.0)
    model = gg.Model([words, extra], [L.Dense(3, name="topic")(both), L.Dense(1, name="score")(both)])
    losses = [gg.losses.SparseCategoricalCrossentropy(from_logits=True), uses.pinball]
    model.compile(gg.optimizers.SGD(0.05, 0.9), losses, [1, 0.5], {"topic": "accuracy", "score": gg.metrics.R2Score()})
    uses.train_branching(model)
    return model.freeze("inner")


def on_a_frame(loss):
    model = gg.Sequential([L.Dense(4, "tanh"), L.Dense(1)])
    model.compile(gg.optimizers.SGD(0.05, 0.9), loss, metrics=["mae"])
    model.fit("body_mass_g ~ species * log(flipper_length_mm) + C(year)", data=PENGUINS, verbose=0)
    return model


def quantized():
    model, x = make.to_quantize()
    model.compile(gg.optimizers.SGD(0.05, 0.9), "mse")
    return gg.quantize(model, "q4_0", gg.importance(model, x, verbose=0), {"head": "f32", "ids": "q8_0"})


def estimator(cls, response):
    options = {"hidden_layer_sizes": 5, "epochs": 3, "warm_start": True, "random_state": 0}
    return cls(**options).fit(uses.MEASURES, PENGUINS[response])


def layer():
    lstm = L.LSTM(3, return_sequences=True)
    lstm(uses.STEPS)
    return lstm


def stream():
    model = gg.Sequential([gg.Input((None, 2)), L.Conv1D(4, 2, padding="causal"), L.TransformerBlock(2, causal=True)])
    opened = model.stream(len(uses.STEPS))
    opened.feed(normal(*uses.STEPS.shape, seed=1))
    return opened


def midway(path):
    """A checkpoint from inside the second epoch."""
    model = gg.Sequential([gg.Input((None, 2)), L.Masking(), L.Dropout(0.2), L.Dense(1)])
    model.compile(gg.optimizers.SGD(0.05, 0.9), "mse", metrics=["mae"])
    model.fit(*uses.PADDED, 2, 2, 0, [gg.callbacks.ModelCheckpoint(path, save_freq=5)])
    return gg.load_model(path)


def main():
    folder = Path(__file__).with_name(f"release_{gg.__version__}")
    folder.mkdir()
    gg.utils.set_random_seed(0)
    made = {
        "sequential": sequential(),
        "branching": branching(),
        "frame": on_a_frame("mse"),
        "frame_own_loss": on_a_frame(uses.pinball),
        "quantized": quantized(),
        "classifier": estimator(Classifier, "species"),
        "regressor": estimator(Regressor, "body_mass_g"),
        "layer": layer(),
        "every_layer": make.plain()[0],
        "stream": stream(),
        "midway": midway(folder / "midway.gguf"),
    }
    made["branching"].save(folder / "branching.gguf")
    expected = {}
    for name, value in made.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
        expected[name] = [np.asarray(x) for x in uses.results(name, value)]
    (folder / "expected.json").write_text(json.dumps(make.listed(expected)) + "\n")


if __name__ == "__main__":
    main()
