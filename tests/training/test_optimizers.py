"""The update rules beyond the first four, constraints and the moving average: against Keras, and resumed."""

import contextlib
import copy
import functools
import pickle

import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet import optimizers as O
from tests.helpers import assert_close, assert_same, integers, mlp, normal
from tests.oracle import twins

pytestmark = pytest.mark.slow
TOKENS, TARGETS = integers(9, 24, 3), normal(24, 2, seed=1)
X, Y = normal(12, 6), normal(12, 3, seed=1)


def network(K, limited=False):
    """Weights of ranks 1 to 3, and a row of the table that no batch uses."""
    L, C = K.layers, K.constraints
    limits = [C.UnitNorm(1), C.MaxNorm(0.7, [0, 1]), C.MinMaxNorm(0.8, 0.9, 0.5), "non_neg"] if limited else [None] * 4
    return K.Sequential(
        [
            K.Input((3,), dtype="int32"),
            L.Embedding(10, 4, embeddings_constraint=limits[0]),
            L.Conv1D(3, 2, activation="tanh", kernel_constraint=limits[1]),
            L.Flatten(),
            L.Dense(7, "tanh", kernel_constraint=limits[2], name="wide"),
            L.Dense(2, bias_constraint=limits[3], name="head"),
        ]
    )


CASES = {
    "adagrad": lambda M: M.Adagrad(0.1, 0.3, weight_decay=0.1),
    "adadelta": lambda M: M.Adadelta(1.0, 0.8, 1e-3),
    "adamax": lambda M: M.Adamax(0.02, 0.8, 0.9),
    "nadam": lambda M: M.Nadam(M.schedules.PolynomialDecay(0.03, 4, 0.01), gradient_accumulation_steps=2),
    "adafactor": lambda M: M.Adafactor(0.5, clip_threshold=0.5),
    "ftrl": lambda M: M.Ftrl(0.3, -0.5, 0.2, 0.02, 0.1, 0.05, 0.1),
    "ftrl of another power": lambda M: M.Ftrl(0.3, -0.3),
    "lamb": lambda M: M.Lamb(0.02, weight_decay=0.1),
    "lion": lambda M: M.Lion(0.01, global_clipnorm=0.1),
    "muon": lambda M: M.Muon(0.02, adam_weight_decay=0.3, weight_decay=0.1, exclude_layers=["head"], adam_lr_ratio=0.5),
    "schedule-free": lambda M: M.ScheduleFreeAdamW(0.05, warmup_steps=3, weight_decay=0.1),
    "loss scale": lambda M: M.SGD(0.1, loss_scale_factor=8.0, use_ema=True, ema_momentum=0.7),
    "limited adam": lambda M: M.AdamW(0.05, amsgrad=True),
    "limited accumulation": lambda M: M.RMSprop(0.02, momentum=0.5, gradient_accumulation_steps=2),
    "limited average": lambda M: M.Adam(
        0.05, use_ema=True, ema_momentum=0.6, ema_overwrite_frequency=2, gradient_accumulation_steps=2
    ),
}


def trained(K, model, name, **options):
    model.compile(CASES[name](K.optimizers), "mse", **options)
    model.fit(TOKENS, TARGETS, 8, epochs=2, shuffle=False, verbose=0)
    return model.get_weights()


@functools.cache
def in_keras(name):
    _, theirs = twins(lambda K: network(K, "limited" in name))
    return theirs.get_weights(), trained(keras, theirs, name), [x.numpy() for x in theirs.optimizer.variables]


@pytest.mark.parametrize("name", CASES)
def test_six_steps(name, backend):
    start, expected, state = in_keras(name)
    model = network(gg, "limited" in name)
    model.set_weights(start)
    weights = trained(gg, model, name, backend=backend)
    assert_close(weights, expected, 1e-4)
    assert_close(*([new - old for new, old in zip(side, start, strict=True)] for side in (weights, expected)), 1e-3)
    for ours, theirs in zip(model.optimizer.get_weights(), state, strict=True):
        # Keras's Adafactor also stores the product of a matrix's two factors, and never reads it.
        assert_close(ours, theirs * (name != "adafactor" or ours.any()), 1e-3)


class Interrupt(gg.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.get_weights()[0] == 4:
            raise KeyboardInterrupt


@pytest.mark.parametrize("name", CASES)
def test_resuming_is_exact(name, tmp_path):
    model = network(gg, "limited" in name)
    model.compile(CASES[name](O), "mse")
    whole, options = copy.deepcopy(model), {"x": TOKENS, "y": TARGETS, "batch_size": 8, "epochs": 2, "verbose": 0}
    whole.fit(**options)
    with contextlib.suppress(KeyboardInterrupt):
        model.fit(**options, callbacks=[Interrupt()])
    model.save(tmp_path / "m.gguf")
    for twin in gg.load_model(tmp_path / "m.gguf"), pickle.loads(pickle.dumps(model)):
        twin.fit(**options, initial_epoch=1)
        assert_same(twin.get_weights(), whole.get_weights())


@pytest.mark.parametrize("name", ["adafactor", "nadam", "limited average", "limited adam"])
def test_a_loop_of_ones_own_equals_fit(name, backend):
    start, expected, _ = in_keras(name)
    model, optimizer = network(gg, "limited" in name), O.LossScaleOptimizer(CASES[name](O))
    model.set_weights(start)
    optimizer.loss_scale_factor = 4

    @gg.function(backend=backend)
    def step(x, y):
        with gg.GradientTape() as tape:
            loss = optimizer.scale_loss(gg.ops.mean((model(x) - y) ** 2))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for first in (0, 8, 16) * 2:
        step(TOKENS[first : first + 8], TARGETS[first : first + 8])
    optimizer.finalize_variable_values(model.trainable_weights)
    assert_close(model.get_weights(), expected, 1e-4)


SCHEDULES = [
    ("PolynomialDecay", (0.1, 7.5, 0.01, 0.5)),
    ("PolynomialDecay", (0.1, 6, 0.01, 2.0, True)),
    ("InverseTimeDecay", (0.1, 4, 0.5)),
    ("InverseTimeDecay", (0.1, 4, 0.5, True)),
    ("CosineDecayRestarts", (0.1, 4, 2.0, 0.8, 0.1)),
    ("CosineDecayRestarts", (0.1, 4, 1.0)),
    ("CosineDecayRestarts", (0.1, 5, 1.7)),
]


@pytest.mark.parametrize(("name", "arguments"), SCHEDULES)
def test_schedules(name, arguments):
    ours, theirs = (getattr(K.optimizers.schedules, name)(*arguments) for K in (gg, keras))
    assert_close(*(np.array([float(schedule(step)) for step in range(27)]) for schedule in (ours, theirs)))


@pytest.mark.parametrize("name", ["MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm"])
def test_constraints_on_arrays(name):
    weight = normal(4, 5) * np.arange(5, dtype="f4")
    assert_close(gg.constraints.get(name)(weight), np.asarray(keras.constraints.get(name)(weight)))


class Within(gg.constraints.Constraint):
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, w):
        return gg.ops.clip(w, -self.limit, self.limit)


def test_a_constraint_follows_edits_and_spares_what_is_frozen(backend, tmp_path):
    model = mlp(L.Dense(4, kernel_constraint=(own := Within(0.2)), name="limited"), backend=backend)
    layer, head = model.get_layer("limited"), model.get_layer("head")

    def largest(weight):
        model.fit(X, Y, verbose=0)
        return np.abs(weight.numpy()).max()

    layer.trainable = False
    assert largest(layer.kernel) > 0.3
    layer.trainable = True
    assert largest(layer.kernel) == np.float32(0.2)
    own.limit = 0.1
    assert largest(layer.kernel) == np.float32(0.1)
    own.limit = 0.2
    head.kernel.constraint = lambda w: w * 0
    assert largest(head.kernel) == 0
    with pytest.warns(UserWarning, match="constraint of 'head/kernel'"):
        model.save(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("constraint", "message"),
    [(lambda w: w / 0 * 0, "not finite"), (lambda w: w[0], "head/kernel"), (gg.constraints.MaxNorm(axis=2), "head/k")],
)
def test_a_bad_constraint_changes_nothing(constraint, message, backend):
    model = mlp(backend=backend)
    model.get_layer("head").kernel.constraint, before = constraint, model.get_weights()
    with pytest.raises(gg.GgnetError, match=message):
        model.fit(X, Y, verbose=0)
    assert_same(model.get_weights(), before)


def test_a_refused_step_applies_no_constraint(backend):
    model = mlp(L.Dense(4, kernel_constraint="unit_norm"), backend=backend)
    before = model.get_weights()
    with pytest.raises(gg.errors.NonFiniteError):
        model.fit(X, Y * 1e30, verbose=0)
    assert_same(model.get_weights(), before)


@pytest.mark.parametrize("on_epoch", [False, True])
def test_swapping_validates_the_average_and_resumes(on_epoch, tmp_path):
    def run(model, *others, **options):
        callbacks = [gg.callbacks.SwapEMAWeights(on_epoch), *others]
        return model.fit(X, Y, 4, 3, 0, callbacks, validation_data=(X, Y), **options).history

    model = mlp(optimizer=O.SGD(0.1, use_ema=True, ema_momentum=0.8))
    plain = copy.deepcopy(model)
    history = run(model, gg.callbacks.ModelCheckpoint(tmp_path / "{epoch}.gguf"))
    assert plain.fit(X, Y, 4, 3, 0).history["loss"] == history["loss"]
    assert_same(model.get_weights(), plain.get_weights())
    assert history["val_loss"][-1] == pytest.approx(plain.evaluate(X, Y, 4, 0))
    loaded = gg.load_model(tmp_path / "2.gguf")
    assert (history["val_loss"][1] == pytest.approx(loaded.evaluate(X, Y, 4, 0))) == on_epoch
    run(loaded, initial_epoch=2)
    assert_same(loaded.get_weights(), model.get_weights())
    with pytest.raises(gg.errors.ArgumentError, match="use_ema"):
        run(mlp())


def test_the_rate_and_the_count_have_the_habits_of_variables():
    model = mlp(optimizer=O.LossScaleOptimizer(O.Adam(0.5)))
    optimizer = model.optimizer
    optimizer.learning_rate.assign(optimizer.learning_rate.numpy() / 2)
    history = model.fit(X, Y, 4, verbose=0, callbacks=[gg.callbacks.LearningRateScheduler(lambda _, rate: rate)])
    assert (optimizer.learning_rate, optimizer.iterations.numpy()) == (0.25, 3)
    assert type(history.history["learning_rate"][0]) is type(copy.copy(optimizer.learning_rate)) is float
    optimizer.iterations.assign(0)
    assert optimizer.iterations == 0


def test_the_old_decay_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="`decay` is ignored"):
        assert O.SGD(0.1, decay=1e-6).get_config() == O.SGD(0.1).get_config()


@pytest.mark.parametrize("name", ["adam", "adafactor", "Nadam"])
def test_set_weights_carries_the_state_over(name):
    first, second = mlp(optimizer=name), mlp(optimizer=name)
    first.optimizer.learning_rate = 0.25
    first.fit(X, Y, 4, verbose=0)
    second.set_weights(first.get_weights())
    with pytest.raises(gg.errors.ShapeError, match="built"):
        second.optimizer.set_weights(first.optimizer.get_weights())
    second.optimizer.build(second.trainable_weights)
    second.optimizer.set_weights(first.optimizer.get_weights())
    first.optimizer.set_weights([x.numpy() for x in first.optimizer.variables])
    for model in first, second:
        model.fit(X, Y, 4, verbose=0, shuffle=False)
    assert_same(second.get_weights(), first.get_weights())


def test_a_subclass_gets_the_average_and_lists_its_state_as_keras_does():
    def train(K, model):
        class Own(K.optimizers.Optimizer):
            def build(self, variables):
                super().build(variables)
                self.sums, self.lasts = self.add_optimizer_variables(variables, ["accumulator", "last"])

            def update_step(self, gradient, variable, learning_rate):
                index = self._get_variable_index(variable)
                self.assign_add(self.sums[index], gradient)
                self.assign_sub(variable, learning_rate * (self.sums[index] - self.lasts[index]))
                self.assign(self.lasts[index], gradient)

        model.compile(Own(0.05, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=2), "mse")
        model.fit(TOKENS, TARGETS, 4, shuffle=False, verbose=0)

    ours, theirs = twins(network)
    train(gg, ours)
    train(keras, theirs)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert_close(ours.optimizer.get_weights(), [x.numpy() for x in theirs.optimizer.variables], 1e-4)
