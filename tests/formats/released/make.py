"""Wrote the files of version 1 of the format: python -m tests.formats.released.make

Files of a version that is released are never written again.
"""

import json
from pathlib import Path

import numpy as np

import ggnet as gg
from ggnet import layers as L
from ggnet.base import tree
from ggnet.diagnostics import architectures
from tests.helpers import integers, normal


def plain():
    """Every layer, with weights off their defaults."""
    cases = [architectures.build(name) for name in architectures.OF_LAYERS]
    inputs, outputs = [], []
    for number, case in enumerate(cases):
        case.model.name = f"part{number}"
        own = [gg.Input(symbol.shape[1:], name=f"x{number}_{n}") for n, symbol in enumerate(case.model.inputs)]
        inputs, outputs = inputs + own, [*outputs, case.model(own if len(own) > 1 else own[0])]
    model = gg.Model(inputs, gg.ops.concatenate(outputs, -1)[:, ::-1] * 2)
    model.set_weights([w + 0.1 * np.abs(normal(*w.shape)) for w in model.get_weights()])
    return model.freeze("part1"), [np.float32(x[:2]) for case in cases for x in case.x]


def with_optimizer():
    layers = L.Dense(6, "tanh", kernel_regularizer="l2"), L.BatchNormalization(), L.Dropout(0.3), L.Dense(3, "softmax")
    model, rate = gg.Sequential([gg.Input((4,)), *layers]), gg.optimizers.schedules.CosineDecay(0.01, 20)
    optimizer = gg.optimizers.AdamW(rate, 0.1, clipnorm=1, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, gg.losses.SparseCategoricalCrossentropy(), metrics=["accuracy"])
    x, y = normal(12, 4), integers(3, 12)
    model.fit(x, y, 4, verbose=0, callbacks=[gg.callbacks.EarlyStopping("loss")])
    return model, [x], y


def with_formula():
    frame, model = gg.datasets.penguins().dropna(), gg.Sequential([L.Dense(3, "softmax")])
    model.compile("rmsprop", "sparse_categorical_crossentropy")
    model.fit("species ~ island * log(body_mass_g) + C(year) + bill_length_mm", data=frame, epochs=3, verbose=0)
    return model, frame[::100]


def to_quantize():
    layers = L.Embedding(5, 40, name="ids"), L.Conv1D(6, 2, name="conv"), L.Conv1DTranspose(50, 1, name="up")
    return gg.Sequential([gg.Input((6,)), *layers, L.Flatten(), L.Dense(4, name="head")]), [integers(5, 3, 6)]


def listed(arrays):
    # Through text, which keeps each float32 exactly and no more digits.
    return tree.transform(lambda x: np.float32(x).astype(str).astype(float).tolist(), arrays)


def main():
    folder = Path(__file__).with_name("version_1")
    folder.mkdir()
    gg.utils.set_random_seed(0)
    expected = {}

    model, x = plain()
    model.save(folder / "plain.gguf")
    expected["plain"] = {"x": x, "output": model.predict(x)}

    model, x, y = with_optimizer()
    model.save(folder / "optimizer.gguf")
    model.save_weights(folder / "weights.gguf")
    expected["optimizer"] = {"x": x, "y": y, "output": model.predict(x)}
    expected["optimizer"]["next_loss"] = model.fit(x, y, 4, verbose=0).history["loss"][0]
    expected["optimizer"]["next_weights"] = model.get_weights()

    model, rows = with_formula()
    model.save(folder / "formula.gguf")
    expected["formula"] = {"rows": rows.index.to_numpy(), "output": model.predict(rows).to_numpy()}

    model, x = to_quantize()
    model.save(folder / "float.gguf")
    importance = gg.importance(model, x, verbose=0)
    importance.save(folder / "importance.gguf")
    small = gg.quantize(model, "q4_0", importance, {"head": "q4_k", "ids": "q8_0"})
    small.save(folder / "quantized.gguf")
    expected["quantized"] = {"x": x, "output": small.dequantize().predict(x)}
    (folder / "expected.json").write_text(json.dumps(listed(expected)) + "\n")


if __name__ == "__main__":
    main()
