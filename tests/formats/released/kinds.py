"""A tiny example of each kind of model that version 2 of the format added. Kept files name these classes."""

import numpy as np
import pandas as pd

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from tests.helpers import normal

ROWS, TARGETS, STEPS = normal(8, 4), normal(8, 2, seed=1), normal(2, 3, 4)
TEXTS = {"review": np.array(["The cat sat.", "a dog, a cat", "birds"]), "shop": np.array(["x", "y", "z"])}
FRAME = gg.datasets.penguins()[::5].assign(day=lambda x: pd.Timestamp("2020") + pd.to_timedelta(x.index, "D"))


class Denoiser(gg.Model):
    """Its parts are a seed generator, a metric and a second optimizer."""

    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.head = L.Dense(width, "tanh"), L.Dense(4)
        self.noise, self.error = gg.random.SeedGenerator(0), gg.metrics.Mean(name="loss")

    def compile(self, optimizer, head_optimizer):
        super().compile(optimizer)
        self.head_optimizer = head_optimizer

    def call(self, x):
        return self.head(self.hidden(x))

    def train_step(self, clean):
        with gg.GradientTape() as tape:
            loss = ops.mean((self(clean + gg.random.normal(clean.shape, stddev=0.1, seed=self.noise)) - clean) ** 2)
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply(gradients[:2], self.hidden.trainable_weights)
        self.head_optimizer.apply(gradients[2:], self.head.trainable_weights)
        self.error.update_state(loss)
        return {"loss": self.error.result()}


CUSTOM_OBJECTS = {"Denoiser": Denoiser}


def subclassed():
    model = Denoiser(3)
    model.compile(gg.optimizers.SGD(0.1, 0.9), gg.optimizers.SGD(0.05, 0.5))
    model.fit(ROWS, batch_size=4, verbose=0)
    return model


def stateful():
    model = gg.Sequential([gg.Input(STEPS.shape[1:], batch_size=len(STEPS)), L.GRU(2, stateful=True)])
    model.predict(STEPS)
    return model


def text():
    review, shop = (gg.Input((), dtype="string", name=name) for name in TEXTS)
    words = L.TextVectorization(output_mode="tf_idf")
    words.adapt(TEXTS["review"])
    both = [words(review), L.StringLookup(vocabulary=["x", "y"], output_mode="one_hot")(shop)]
    return gg.Model({"review": review, "shop": shop}, both >> L.Concatenate() >> L.Dense(2))


def base():
    """What the adapters are for."""
    model = gg.Sequential([gg.Input((4,)), L.Dense(3, "tanh", name="hidden"), L.Dense(2, name="head")])
    model.set_weights([normal(*weight.shape, seed=number) for number, weight in enumerate(model.weights)])
    return model


def quantized():
    """Version 2 notes its types."""
    return gg.quantize(base(), "bf16")


def lora():
    model = gg.lora(base(), 2, 3)
    model.compile(gg.optimizers.SGD(0.1, 0.9), "mse")
    model.fit(ROWS, TARGETS, 4, verbose=0)
    return model


def fit(formula, **options):
    return gg.dnn(formula, FRAME, seed=0, verbose=0, **options)


def network():
    return fit("species ~ bill_length_mm + sex", hidden=3, epochs=2)


def glm():
    return fit("body_mass_g ~ species + log(flipper_length_mm)", hidden=())


def _columns():
    return {name: FRAME[name].to_numpy() for name in ("island", "year")}


def feature_space():
    (space := gg.utils.FeatureSpace({"island": "string_categorical", "year": "float_normalized"})).adapt(_columns())
    return space


# What a program does with each. These give lists of arrays.


def _trained_on(model, *data):
    before, history = model.predict(ROWS), model.fit(*data, batch_size=4, verbose=0)
    return [before, history.history["loss"], *model.get_weights()]


def _of_a_fit(fit):
    return [fit.predict(FRAME[::20]), fit.residuals()[::20], [*fit.scores.values()], fit.importance(1).iloc[:, 0]]


def _of_a_language_model(model):
    chat = [{"role": "user", "content": "the cat"}]
    return [model.predict(["the cat"])[0, -1], model.predict([chat])[0, -1], model.generate([1, 4], 4, temperature=0)]


USES = {
    "subclassed": lambda model: _trained_on(model, ROWS),
    "stateful": lambda model: [model.predict(STEPS)],
    "text": lambda model: [model.predict(TEXTS)],
    "quantized": lambda model: [model.dequantize().predict(ROWS)],
    "lora": lambda model: _trained_on(model, ROWS, TARGETS),
    "adapter": lambda model: [model.predict(ROWS), *(x.numpy() for x in model.trainable_weights)],
    "network": _of_a_fit,
    "glm": lambda fit: [*_of_a_fit(fit), fit.predict(FRAME[::20], 0.8), *fit.coef().to_numpy().T[:2]],
    "feature_space": lambda space: [space(_columns())[::20]],
    "pretrained": _of_a_language_model,
}
