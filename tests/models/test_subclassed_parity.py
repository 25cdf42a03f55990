"""Own code against others: the examples' steps in JAX, and the same subclasses in Keras."""

import functools

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

import ggnet as gg
from tests.helpers import assert_close, integers
from tests.models import subclassed as own
from tests.models.subclassed import KINDS, X, Y, made
from tests.oracle import twins

pytestmark = pytest.mark.slow


def mlp(weights, x, activation=jax.nn.relu):
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = activation(x @ kernel + bias)
    return x @ weights[-2] + weights[-1]


class Momentum:
    def __init__(self, weights, rate):
        self.weights, self.rate, self.velocities = list(weights), rate, [0 * w for w in weights]

    def step(self, loss, *arguments):
        value, gradients = jax.value_and_grad(loss)(self.weights, *arguments)
        self.velocities = [0.9 * v - self.rate * g for v, g in zip(self.velocities, gradients, strict=True)]
        self.weights = [w + v for w, v in zip(self.weights, self.velocities, strict=True)]
        return value


def vae(weights, batches, noise):
    def loss(weights, images, epsilon):
        mean, log_variance = jnp.split(mlp(weights[:4], images), 2, 1)
        logits = mlp(weights[4:], mean + jnp.exp(log_variance / 2) * epsilon)
        mismatch = jnp.sum(jax.nn.softplus(logits) - images * logits, 1)
        return jnp.mean(mismatch + jnp.sum(mean**2 + jnp.exp(log_variance) - log_variance - 1, 1) / 2)

    sgd = Momentum(weights, 0.005)
    return [sgd.step(loss, np.float32(x), gg.random.normal((len(x), 4), seed=noise)) for x in batches], sgd.weights


def wgan(weights, batches, noise):
    def critic_loss(weights, real, fake, share):
        slopes = jax.vmap(jax.grad(lambda row: mlp(weights, row)[0]))(real + share * (fake - real))
        steepness = jnp.sqrt(jnp.sum(slopes**2, 1) + 1e-12)
        return jnp.mean(mlp(weights, fake) - mlp(weights, real)) + jnp.mean((steepness - 1) ** 2)

    generator, critic, losses = Momentum(weights[:6], 0.005), Momentum(weights[6:], 0.01), []
    for real in batches:
        for _ in range(2):
            fake = mlp(generator.weights, gg.random.normal((len(real), 4), seed=noise))
            value = critic.step(critic_loss, real, fake, gg.random.uniform((len(real), 1), seed=noise))
        codes = gg.random.normal((len(real), 4), seed=noise)
        generator.step(lambda weights, codes: -jnp.mean(mlp(critic.weights, mlp(weights, codes))), codes)
        losses.append(value)
    return losses, generator.weights + critic.weights


def distiller(weights, batches, _):
    def loss(student, x):
        ours, theirs = jax.nn.softmax(mlp(student, x) / 4), jax.nn.softmax(mlp(weights[4:], x) / 4)
        return 16 * jnp.mean(jnp.sum(jax.scipy.special.rel_entr(theirs, ours), 1))

    sgd = Momentum(weights[:4], 0.02)
    return [sgd.step(loss, x) for x in batches], sgd.weights + weights[4:]


def pinn(weights, batches, _):
    def loss(weights, times):
        def u(t):
            return mlp(weights, t[None] - 2.5, jnp.tanh)[0]

        residuals = jax.vmap(lambda t: jax.hessian(u)(t) + jax.grad(u)(t) / 2 + 4 * u(t))(times)
        return jnp.mean(residuals**2) + (u(jnp.zeros(())) - 1) ** 2 + jax.grad(u)(jnp.zeros(())) ** 2

    sgd = Momentum(weights, 1e-4)
    return [sgd.step(loss, np.float32(x)) for x in batches], sgd.weights


@pytest.mark.parametrize("in_jax", [vae, wgan, distiller, pinn])
def test_the_steps_of_the_examples(in_jax, backend):
    trainer, (x,) = gg.Trainer(model := made(in_jax.__name__, backend)), KINDS[in_jax.__name__][1]
    batches = np.split(x[:32], 4)
    trainer.gradients(batches[0])
    start = model.get_weights()
    losses, weights = in_jax(start, batches, gg.random.SeedGenerator(0))
    assert_close(np.array([trainer.step(batch) for batch in batches]), np.array(losses), 1e-4)
    # The changes, which are far smaller than the weights.
    assert_close(*([b - a for a, b in zip(start, end, strict=True)] for end in (model.get_weights(), weights)), 1e-3)
    assert_close(model.get_weights(), weights)


def subclass(K):
    class Regressor(K.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = K.layers.Dense(5, "tanh", activity_regularizer="l2"), K.layers.Dense(3)
            self.size = K.metrics.Mean(name="size")
            self.total = K.metrics.Sum(name="total")

        def call(self, x):
            return self.head(self.hidden(x))

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight) + 0.1 * K.ops.mean(y_pred**4)

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            self.size.update_state(K.ops.abs(y_pred), K.ops.abs(x[:, 0]))
            self.total.update_state(y_pred)
            return super().compute_metrics(x, y, y_pred, sample_weight)

    (model := Regressor())(X)
    return model


def recurrent(make, masks=False):
    def build(K):
        x = K.Input((3, 2), batch_size=8)
        return K.Model(x, K.layers.Dense(3)(K.layers.Flatten()(make(K)(K.layers.Masking()(x) if masks else x))))

    return build


def plain(K):
    return K.Sequential([K.Input((6,)), K.layers.Dense(5, "tanh"), K.layers.Dense(3)])


def momentum(K):
    return K.optimizers.SGD(0.05, momentum=0.9)


def centralized(K):
    class Centralized(K.optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient - 0.5 * K.ops.mean(gradient), variable, learning_rate / 2)

    return Centralized(0.01)


STEPS = X.reshape(-1, 3, 2) * (integers(3, 37, 3, 1) > 0)
SCRIPTS = {
    "subclass": (subclass, momentum, X),
    "optimizer": (plain, lambda K: own.averaged(K)(clipnorm=0.5, weight_decay=0.1), X),
    "optimizer that accumulates": (plain, lambda K: own.averaged(K)(gradient_accumulation_steps=3), X),
    "optimizer from Adam": (plain, centralized, X),
    "schedule": (plain, lambda K: K.optimizers.Adam(own.warm_up(K)(4)), X),
    "cell": (recurrent(lambda K: K.layers.RNN(own.leaky_cell(K)(4), True), True), momentum, STEPS),
    "cells": (recurrent(lambda K: K.layers.RNN([own.leaky_cell(K)(4), K.layers.GRUCell(2)])), momentum, STEPS),
}


def run(K, model, name):
    _, optimizer, x = SCRIPTS[name]
    model.compile(optimizer(K), "mse", metrics=[own.largest_error(K)(), "mae"])
    logs = model.fit(x[:24], Y[:24], 8, 3, 0, shuffle=False, validation_data=(x[24:32], Y[24:32])).history
    results = {key: np.array(values) for key, values in sorted(logs.items())}
    return results | {"predictions": model.predict(x[:32], 8, verbose=0), "weights": model.get_weights()}


@functools.cache
def in_keras(name):
    _, theirs = twins(SCRIPTS[name][0])
    return theirs.get_weights(), run(keras, theirs, name)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_same_script_in_keras(name, backend):
    (model := SCRIPTS[name][0](gg).to(backend)).set_weights(in_keras(name)[0])
    ours, theirs = run(gg, model, name), in_keras(name)[1]
    assert list(ours) == list(theirs)
    for key, expected in theirs.items():
        assert_close(ours[key], expected, 1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda L: L.RNN(L.LSTMCell(3)),
        lambda L: L.RNN([L.GRUCell(3), L.SimpleRNNCell(2), L.GRUCell(4)]),
        lambda L: L.Bidirectional(L.GRU(2, stateful=True)),
    ],
)
def test_keras_files_with_cells_and_states_open(make, tmp_path):
    theirs = keras.Sequential([keras.Input((3, 2), batch_size=8), make(keras.layers)])
    theirs.save(tmp_path / "m.keras")
    x = np.float32(STEPS[:16])
    assert_close(gg.load_model(tmp_path / "m.keras").predict(x, 8), np.concatenate([theirs(x[:8]), theirs(x[8:])]))


@pytest.mark.parametrize(
    "make",
    [
        lambda K, **options: K.layers.LSTM(2, **options),
        lambda K, **options: K.layers.RNN(own.leaky_cell(K)(2), **options),
    ],
)
def test_a_stateful_layer_trains_as_one_that_is_handed_its_states(make, backend):
    """On JAX, Keras's own `fit` and `predict` lose the states of a stateful layer."""
    inputs = [keras.Input(shape) for shape in [(3, 2), (2,), (2,)]]
    theirs = keras.Model(inputs, make(keras, return_state=True)(inputs[0], initial_state=inputs[1:]))
    theirs.compile(momentum(keras), ["mse", None, None])
    ours = own.compiled(gg.Sequential([gg.Input((3, 2)), make(gg, stateful=True)]), momentum(gg), backend=backend)
    ours.set_weights(theirs.get_weights())
    ours.fit(STEPS[:32], Y[:32, :2], 8, shuffle=False, verbose=0)
    states = [np.zeros((8, 2), "f4")] * 2
    for x, y in zip(np.split(STEPS[:32], 4), np.split(Y[:32, :2], 4), strict=True):
        given, states = [x, *states], theirs.predict_on_batch([x, *states])[1:]
        theirs.train_on_batch(given, [y, *states])
    assert_close([ours.get_weights(), ours.layers[0].states], [theirs.get_weights(), states])
