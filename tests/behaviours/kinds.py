"""Every kind of model, on the same layers and the same data, so that one test serves them all."""

import functools
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from tests.fuzz.subclasses import WrittenStep
from tests.helpers import integers, normal

#: Small whole numbers, which serve as features, as the counts of 32 words, and as token ids.
X, Y = integers(3, 33, 32).astype(np.float32), np.arange(33) % 3
ONE_HOT = np.eye(3)[Y]
WORDS = np.array([f"w{number}" for number in range(32)])
TOKENS = 8


def _dense(*middle):
    twice = L.Dense(32, "relu", name="middle")
    return [L.Dense(32, "tanh", name="first"), *middle, twice, twice]


def _on_ids(*layers):
    return [L.Embedding(TOKENS, 4, mask_zero=True, name="embedding"), *layers]


#: The layers before the head.
BODIES = {
    "plain": _dense,
    "noisy": lambda: _dense(L.BatchNormalization(name="norm"), L.Dropout(0.2, name="dropout")),
    "steps": _on_ids,
    "recurrent": lambda: _on_ids(
        L.LSTM(3, return_sequences=True), L.Bidirectional(L.GRU(2, return_sequences=True)), L.GlobalAveragePooling1D()
    ),
    "attention": lambda: _on_ids(L.TransformerBlock(2, causal=True, dropout=0.3)),
    "long": lambda: _on_ids(L.LSTM(3, return_sequences=True), L.LSTM(3)),
}
ON_FEATURES = "plain", "noisy"


class Subclass(gg.Model):
    def __init__(self, body, units=3, activation=None):
        super().__init__()
        self.stack = [*BODIES[body](), L.Dense(units, activation, name="head")]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


class OwnStep(WrittenStep, Subclass):
    pass


class Gan(Subclass):
    """It also learns to fool a critic, which has an optimizer of its own."""

    def __init__(self, body, units=3, activation=None):
        super().__init__(body, units, activation)
        self.critic = gg.Sequential([gg.Input((units,)), L.Dense(1)], name="critic")

    def compile(self, optimizer, loss, **options):
        super().compile(optimizer, loss, **options)
        self.critic_optimizer = type(optimizer).from_config(optimizer.get_config())

    def train_step(self, data):
        x, y, weight = gg.utils.unpack_x_y_sample_weight(data)
        with gg.GradientTape() as tape:
            outputs = self(x, training=True)
            loss, fakes = self.compute_loss(x, y, outputs, weight), ops.reshape(outputs, (-1, outputs.shape[-1]))
            verdicts = self.critic(ops.tanh(fakes)), self.critic(ops.ones_like(fakes))
            own_loss = loss + 0.1 * ops.mean(ops.softplus(-verdicts[0]))
            critic_loss = ops.mean(ops.softplus(verdicts[0]) + ops.softplus(-verdicts[1]))
        theirs = self.critic.trainable_weights
        ours = [weight for weight in self.trainable_weights if weight not in theirs]
        gradients = tape.gradient(critic_loss, theirs), tape.gradient(own_loss, ours)
        self.critic_optimizer.apply(gradients[0], theirs)
        self.optimizer.apply(gradients[1], ours)
        self.metrics[0].update_state(loss, x.shape[0])
        return self.compute_metrics(x, y, outputs, weight)


class Loop:
    """Trains a compiled model by hand, under `gg.function`. In all else it is that model."""

    def __init__(self, model):
        self.model, self.step = model, gg.function(functools.partial(_step, model))
        self.predict = gg.function(model)

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __reduce__(self):
        return Loop, (self.model,)

    def train_on_batch(self, x, y):
        return float(self.step(x, y))

    def fit(self, x, y, batch_size, epochs, initial_epoch, verbose):
        for epoch in range(initial_epoch, epochs):
            for rows in np.random.default_rng(epoch).permutation(len(x)).reshape(-1, batch_size):
                self.step(x[rows], y[rows])


def _step(model, x, y):
    weights = model.trainable_weights
    loss, gradients = gg.value_and_grad(lambda: model.loss(y, model(x, training=True)), wrt=weights)()
    model.optimizer.apply(gradients, weights)
    return loss


def _built(cls):
    def make(body, *head):
        (model := cls(body, *head)).build((None, 32 if body in ON_FEATURES else None))
        return model

    return make


def _drawn(body, units=3, activation=None, ends=None):
    x, y = ends or [gg.Input((32 if body in ON_FEATURES else None,))] * 2
    for layer in [*BODIES[body](), L.Dense(units, activation, name="head")]:
        y = layer(y)
    return gg.Model(x, y)


def _on_text(body, *head):
    if body in ON_FEATURES:
        x = gg.Input((1,), dtype="string")
        y = L.TextVectorization(vocabulary=WORDS[1:].tolist(), output_mode="count")(x)
    else:
        x = gg.Input((None,), dtype="string")
        y = L.StringLookup(vocabulary=WORDS[1:TOKENS].tolist(), mask_token="", num_oov_indices=0)(x)
    return _drawn(body, *head, ends=(x, y))


def _as_text(x, body):
    counts = np.asarray(x, int)
    if body in ON_FEATURES:
        return np.array([" ".join(WORDS.repeat(row)) for row in counts])
    return np.where(counts, WORDS[counts], "")


def _adapted(model):
    # A new adapter is zero, and half of it has no gradient.
    for seed, weight in enumerate(gg.lora(model, 2, 2).trainable_weights):
        weight.assign(0.2 * normal(*weight.shape, seed=seed))
    return model


def _pretrained(body, units=3):
    """A Llama of one block under a new head. Written by hand, since transformers takes seconds to import."""
    from safetensors.numpy import save_file

    from tests.pretrained import tiny

    matrices = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
    weights = {f"layers.0.{name}": 0.3 * normal(8, 8, seed=seed) for seed, name in enumerate(matrices)}
    norms = "layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"
    weights |= dict.fromkeys(norms, np.ones(8, np.float32)) | {"embed_tokens": normal(TOKENS, 8)}
    config = {"model_type": "llama", "vocab_size": TOKENS, "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "attention_dropout": 0.2 * (body == "noisy")}
    with tempfile.TemporaryDirectory() as folder:
        tiny.write(Path(folder), "config.json", config)
        save_file({f"model.{name}.weight": x for name, x in weights.items()}, Path(folder, "model.safetensors"))
        return gg.pretrained.load(folder, head=units)


@functools.cache
def _opened(*arguments):
    """Once, since each opening of such a file starts a process."""
    with tempfile.TemporaryDirectory() as folder:
        _drawn(*arguments).export(path := Path(folder, "model.keras"))
        return pickle.dumps(gg.load_model(path))


class Kind(NamedTuple):
    make: Callable
    #: What it takes in place of numbers.
    inputs: Callable = lambda x, body: x
    #: What trains it, if it does not train itself.
    driver: Callable = lambda model: model
    #: A layer with trained ones on both sides.
    middle: str = "middle"


KINDS = {
    "subclass": Kind(_built(Subclass)),
    "step": Kind(_built(OwnStep)),
    "gan": Kind(_built(Gan)),
    "text": Kind(_on_text, _as_text),
    "lora": Kind(lambda *arguments: _adapted(_drawn(*arguments))),
    "qlora": Kind(lambda *arguments: _adapted(gg.quantize(_drawn(*arguments), "q8_0"))),
    "pretrained": Kind(_pretrained, middle="block_0"),
    "keras": Kind(lambda *arguments: pickle.loads(_opened(*arguments))),
    "loop": Kind(_drawn, driver=Loop),
}
#: The options of `gg.dnn`.
FITS = {"dnn": {"epochs": 2}, "glm": {"hidden": ()}}
CUSTOM = {cls.__name__: cls for cls in (Subclass, OwnStep, Gan)}


def each(*kinds, but=()):
    """Runs a test for these kinds; by default for all but the fits."""
    marks = {"keras": pytest.mark.slow}
    chosen = [pytest.param(kind, marks=marks.get(kind, ())) for kind in kinds or KINDS if kind not in but]
    return pytest.mark.parametrize("kind", chosen)


def made(kind, body="plain", *head, optimizer=None, loss=None, **options):
    """A compiled model, the same each time."""
    gg.utils.set_random_seed(0)
    model = KINDS[kind].make(body, *head)
    loss = loss or gg.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or gg.optimizers.SGD(0.1), loss, **options)
    return KINDS[kind].driver(model)


def inputs(kind, x=X, body="plain"):
    return KINDS[kind].inputs(x, body)


def fit(kind, model, epochs=1, first=0, y=Y, **options):
    """Three steps an epoch."""
    return model.fit(inputs(kind), y, batch_size=11, epochs=epochs, initial_epoch=first, verbose=0, **options)


def table(rows=60):
    import pandas as pd

    a, b, noise = normal(3, rows).astype(float)
    return pd.DataFrame({"y": a - b + 0.3 * noise, "a": a, "b": b, "group": np.resize(["u", "v", "w"], rows)})


def fitted(kind, data=None, **options):
    return gg.dnn("y ~ .", table() if data is None else data, seed=0, verbose=0, **FITS[kind] | options)


def trained(kind, epochs=2):
    """With all that has a state: statistics, dropout, shuffling, moments and a schedule."""
    if kind in FITS:
        return fitted(kind)
    optimizer = gg.optimizers.Adam(gg.optimizers.schedules.ExponentialDecay(0.01, 2, 0.5))
    fit(kind, model := made(kind, "noisy", optimizer=optimizer, metrics=["accuracy"]), epochs)
    return model


def predictions(kind, model):
    return np.asarray(model.predict(table() if kind in FITS else inputs(kind)))


def loaded(kind, path):
    model = gg.load_model(path, CUSTOM)
    return model if kind in FITS else KINDS[kind].driver(model)


def learning(model):
    """The trainable weights, less a critic's."""
    theirs = model.critic.weights if hasattr(model, "critic") else []
    return [weight for weight in model.trainable_weights if weight not in theirs]


def values(weights):
    return np.concatenate([weight.numpy().ravel() for weight in weights]).astype(float)
