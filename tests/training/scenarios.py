"""Runs that must end alike in one process and on several ranks. Each takes `distribute`, and returns its results."""

import contextlib
import functools
import pickle
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.distributed import exchange
from tests.helpers import classifier, integers, mlp, normal
from tests.models import subclassed

# In batches of 11, the last has one row, which leaves ranks without any.
ROWS, BATCH = 23, 11
X, Y, LABELS, WEIGHTS = normal(ROWS, 6), normal(ROWS, 3, seed=1), integers(3, ROWS), 0.1 + integers(5, ROWS, seed=2)
ALL = {}


def scenario(function):
    ALL[function.__name__] = function
    return function


def sgd(**options):
    return gg.optimizers.SGD(0.05, momentum=0.9, **options)


def fitted(model, distribute, *data, **options):
    options = {"batch_size": BATCH, "epochs": 2, "verbose": 0} | options
    history = model.fit(*data, distribute=distribute, **options).history
    return {"weights": model.get_weights(), "steps": model.optimizer.iterations, **history}


def padded(length, seed):
    """Token ids. Later rows have more padding, so the ranks' counts differ."""
    ids = 1 + integers(8, ROWS, length, seed=seed)
    ids[np.arange(length) > length - np.arange(ROWS)[:, None] % BATCH // 2] = 0
    return ids


@scenario
def dropout_metrics_and_validation(distribute):
    metrics = ["accuracy", gg.metrics.F1Score("macro")]
    model = classifier(L.Dropout(0.3), optimizer=sgd(), metrics=metrics, weighted_metrics=["accuracy"])
    return fitted(model, distribute, X, LABELS, class_weight={1: 3.0}, validation_split=0.2, batch_size=17)


@scenario
def metrics_that_do_not_add_up(distribute):
    model = mlp(optimizer=sgd(), metrics=["rmse", gg.metrics.R2Score(None)], weighted_metrics=[gg.metrics.R2Score()])
    return fitted(model, distribute, X, Y + 3, sample_weight=WEIGHTS, validation_data=(X[:12], Y[:12]))


@scenario
def every_reduction(distribute):
    reductions = "sum_over_batch_size", "mean", "mean_with_sample_weight", "sum"
    x = gg.Input((6,))
    hidden = L.Dense(5, "tanh")(x)
    model = gg.Model(x, [L.Dense(3, name=name)(hidden) for name in reductions])
    model.compile(sgd(), [gg.losses.Huber(reduction=name) for name in reductions], [1, 0.5, 2, 0.02])
    return fitted(model, distribute, X, [Y] * 4, sample_weight=WEIGHTS)


@scenario
def heads_with_different_masks(distribute):
    a, b = gg.Input((6,)), gg.Input((5,))
    embedding, gru = L.Embedding(9, 4, mask_zero=True), L.GRU(4, return_sequences=True)
    model = gg.Model([a, b], [L.Dense(3, name="a")(gru(embedding(a))), L.Dense(2, name="b")(gru(embedding(b)))])
    losses = [gg.losses.SparseCategoricalCrossentropy(True, ignore_class=2), "mse"]
    model.compile(sgd(), losses, metrics=[["accuracy"], ["mae"]])
    second = padded(5, 1)[::-1].copy()
    # All of the first rank's rows are padding.
    second[:6] = 0
    return fitted(model, distribute, [padded(6, 0), second], [integers(3, ROWS, 6), normal(ROWS, 5, 2)], shuffle=False)


@scenario
def a_mask_that_the_model_computes(distribute):
    model = gg.Sequential([gg.Input((6, 1)), L.Dropout(0.4), L.Masking(), L.Dense(2)])
    model.compile(sgd(), "mse")
    return fitted(model, distribute, X, normal(ROWS, 6, 2))


class Jitter(L.Layer):
    """Noise by row, noise that all rows share, and both kinds with the batch on the second axis."""

    def __init__(self):
        super().__init__()
        self.dropout = L.Dropout(0.3)

    def call(self, x, training=False):
        x = x + 0.1 * gg.random.normal(x.shape) + gg.random.uniform(x.shape[1:]) * gg.random.uniform(())
        x = ops.swapaxes(x, 0, 1)
        return ops.swapaxes(self.dropout(x + gg.random.uniform(x.shape)), 0, 1)


@scenario
def every_kind_of_noise(distribute):
    layers = [
        L.TimeDistributed(gg.Sequential([L.Dense(4), L.Dropout(0.3)])),
        L.Dropout(0.2, noise_shape=(1, None, 4)),
        L.Dropout(0.2, noise_shape=(None, 1, None), seed=3),
        Jitter(),
        L.TransformerBlock(2, 8, dropout=0.2),
        L.Bidirectional(L.LSTM(3, dropout=0.2, recurrent_dropout=0.3)),
    ]
    model = gg.Sequential([gg.Input((3, 2)), *layers, L.Dense(3)])
    model.compile(sgd(), "mse")
    return fitted(model, distribute, X.reshape(ROWS, 3, 2), Y)


@scenario
def noise_and_masks_on_the_portable_path(distribute):
    gg.configure(cpu_kernels=False)
    try:
        layers = [L.Embedding(9, 4, mask_zero=True), L.TimeDistributed(L.Dropout(0.3)), L.Dense(2)]
        model = gg.Sequential([gg.Input((6,)), *layers])
        model.compile(sgd(), "mse")
        return fitted(model, distribute, padded(6, 0), normal(ROWS, 6, 2))
    finally:
        gg.configure(cpu_kernels=True)


class Penalties(L.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape[1:], "ones")

    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)) + 0.01 * ops.sum(ops.square(self.scale)))
        self.add_loss(0.01 * ops.sum(ops.abs(x)))
        self.add_loss(0.02 * ops.sum(ops.square(x), -1))
        self.add_loss(0.05 * ops.sum(ops.exp(x / 4) / x.shape[0]))
        self.add_loss(0.03 * ops.sum(self.scale) / x.shape[0])
        return x * self.scale


@scenario
def regularizers_and_added_losses(distribute):
    dense = L.Dense(8, kernel_regularizer=gg.regularizers.L1L2(0.01, 0.1), activity_regularizer=gg.regularizers.L2(0.1))
    return fitted(mlp(dense, Penalties(), optimizer=sgd()), distribute, X, Y, validation_data=(X, Y))


@scenario
def own_losses_and_metrics_that_give_one_number(distribute):
    def mean(y_true, y_pred):
        return ops.mean(ops.square(y_true - y_pred))

    def total(y_true, y_pred):
        return 0.02 * ops.sum(ops.abs(y_true - y_pred))

    def by_row(y_true, y_pred):
        return ops.max(ops.abs(y_true - y_pred), -1)

    x = gg.Input((6,))
    model = gg.Model(x, [L.Dense(3, name=name)(x) for name in "abc"])
    model.compile(sgd(), [mean, total, by_row], metrics=[[total], [by_row], [mean]])
    return fitted(model, distribute, X, [Y] * 3)


@scenario
def accumulation_and_clipping(distribute):
    schedule = gg.optimizers.schedules.CosineDecay(0.1, 8)
    optimizers = [
        sgd(gradient_accumulation_steps=2, global_clipnorm=0.3, weight_decay=0.1),
        sgd(clipnorm=0.2),
        gg.optimizers.SGD(schedule, clipvalue=0.05),
        gg.optimizers.AdamW(0.01),
    ]
    return {"weights": [fitted(mlp(optimizer=one), distribute, X, Y)["weights"] for one in optimizers]}


@scenario
def constraints_and_a_moving_average(distribute):
    optimizers = gg.optimizers.Adafactor(0.05, use_ema=True, ema_momentum=0.5), gg.optimizers.Adagrad(0.1)
    models = [mlp(L.Dense(4, kernel_constraint="unit_norm"), optimizer=one) for one in optimizers]
    return {"weights": [fitted(model, distribute, X, Y)["weights"] for model in models]}


@scenario
def freezing_from_a_callback(distribute):
    model = mlp(optimizer=sgd(weight_decay=0.1))
    toggle = gg.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: (model.unfreeze if step else model.freeze)("hidden")
    )
    return fitted(model, distribute, X, Y, callbacks=[toggle])


@scenario
def a_quantized_base(distribute):
    gg.utils.set_random_seed(0)
    base = gg.quantize(gg.Sequential([gg.Input((64,)), L.Dense(32, "tanh")]), "q8_0")
    model = gg.Sequential([gg.Input((64,)), base, L.Dropout(0.2), L.Dense(3)])
    model.compile(sgd(), "mse")
    assert base.weights[0].packed
    return fitted(model, distribute, normal(ROWS, 64), Y)


@scenario
def callbacks_that_decide(distribute):
    callbacks = [
        gg.callbacks.ReduceLROnPlateau(patience=1),
        gg.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
    ]
    return fitted(mlp(optimizer=sgd()), distribute, X, Y, epochs=30, validation_data=(X, -Y), callbacks=callbacks)


@scenario
def one_rank_stops_and_one_sets_the_rate(distribute):
    model = mlp(optimizer=sgd())

    def stop(step, logs):
        model.stop_training = model.optimizer.iterations == 5

    callbacks = [gg.callbacks.LambdaCallback(on_train_batch_end=stop)] if not distribute or rank() == 1 else []
    if not distribute or rank() == 0:
        callbacks.append(gg.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)))
    results = fitted(model, distribute, X, Y, epochs=4, callbacks=callbacks)
    return {key: results[key] for key in ("weights", "steps", "loss")}


@scenario
def a_formula(distribute):
    model = gg.Sequential() >> L.Dense(4, "tanh") >> L.Dense(1)
    model.compile(sgd(), "mse", metrics=["mae"])
    frame = gg.datasets.penguins().dropna().iloc[::7]
    return fitted(model, distribute, "body_mass_g ~ . - year", data=frame, validation_split=0.25)


@scenario
def a_generator(distribute):
    def batches():
        for first, last in ((0, 7), (7, 8), (8, 21), (21, 23)):
            yield X[first:last], Y[first:last], WEIGHTS[first:last]

    model = mlp(L.Dropout(0.2), optimizer=sgd())
    return fitted(model, distribute, batches, batch_size=None, validation_data=batches, validation_steps=3)


@scenario
def a_mapped_file(distribute):
    np.save(path := f"x{rank() if distribute else ''}.npy", X.astype(float))
    model = mlp(L.Dropout(0.2), optimizer=sgd())
    return fitted(model, distribute, np.load(path, "r"), Y, batch_size=4, steps_per_epoch=3, epochs=3)


@scenario
def a_trainer(distribute):
    model = mlp(L.Dropout(0.2), optimizer=sgd(), metrics=["mae"])
    model.fit(X, Y, verbose=0)
    with gg.Trainer(model, 5, distribute=distribute) as trainer:
        start = trainer.snapshot()
        losses = [trainer.step(X[:count], Y[:count]) for count in (7, 1, 2, 23)]
        results = {"losses": losses, "gradients": trainer.gradients(X, Y), "scores": trainer.evaluate(X, Y)}
    model.fit(X, Y, verbose=0)
    return results | {"weights": model.get_weights(), "snapshot": start.get_weights()}


@scenario
def a_loss_that_is_not_finite_on_one_rank(distribute):
    model, y = mlp(optimizer=sgd()), Y.copy()
    y[21] = 1e30
    try:
        fitted(model, distribute, X, y, shuffle=False)
    except gg.errors.NonFiniteError as error:
        assert "loss is inf at epoch 1, step 2" in str(error)
        return {"weights": model.get_weights(), "steps": model.optimizer.iterations}


@scenario
def sums_beside_the_backward_pass(distribute):
    """With a step that one rank refuses in between, while the others' sums are under way."""
    with mock.patch.object(exchange, "_BUCKET", 100):
        model = mlp(L.Dense(20, "tanh"), L.Dropout(0.2), L.Dense(30, "tanh"), optimizer=sgd(global_clipnorm=0.5))
        first, trainer = fitted(model, distribute, X, Y), gg.Trainer(model, distribute=distribute)
        trainer.step(X, Y)
        if distribute:
            program = trainer._measurement.program
            told = [time for time, one in enumerate(program._instructions) if not one.writes]
            assert len(trainer._measurement._buckets) == 3 and len(told) > 2
            assert "product" in {one.name for one in program._instructions[told[2] :]}
            failing = mock.patch.object(program, "launch", lambda: 1) if rank() == 1 else contextlib.nullcontext()
            with failing, pytest.raises(gg.errors.BackendError, match="status 1"):
                trainer.step(X, Y)
        # Only the gradients' norm shows that this step would overflow.
        trainer.learning_rate = 1e34
        with pytest.raises(gg.errors.NonFiniteError, match="gradient"):
            trainer.step(X, Y * 1e4)
        trainer.learning_rate = 0.05
        return first | {"loss afterwards": trainer.step(X, Y), "weights afterwards": model.get_weights()}


def on_vulkan(distribute):
    layers = [L.Embedding(9, 4, mask_zero=True), L.Dropout(0.3), L.Dense(2)]
    model = gg.Sequential([gg.Input((6,)), *layers])
    # The other ranks stay on the CPU.
    model.compile(sgd(), "mse", backend="vulkan" if distribute and not rank() else "cpu")
    return fitted(model, distribute, padded(6, 0), normal(ROWS, 6, 2), epochs=1, validation_split=0.5, batch_size=11)


def rank():
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank


def run(name, distribute=None):
    """Only rank 0 has the seed of the single process."""
    gg.utils.set_random_seed(rank() if distribute else 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return (ALL.get(name) or globals()[name])(distribute)


def with_own_code(kind, distribute):
    data = tuple(x[:ROWS] for x in subclassed.KINDS[kind][1])
    return fitted(subclassed.made(kind), distribute, *data, validation_data=None if kind in ("wgan", "pinn") else data)


for _kind in ("drawn", "chain", "self-drawn", "parts", "cell", "vae", "wgan", "distiller", "pinn"):
    ALL[f"own code: {_kind}"] = functools.partial(with_own_code, _kind)


@scenario
def a_step_of_its_own_with_a_sum_a_loop_and_gradients_by_row(distribute):
    class Own(gg.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.seen = L.Dense(3), L.Dense(3), gg.metrics.Sum(name="seen")
            self.calls = gg.Variable(0, dtype="int32")

        def call(self, x):
            return self.first(x) + self.second(x)

        def train_step(self, data):
            def summed():
                return ops.sum((self(data[0] + gg.random.uniform(data[0].shape)) - data[1]) ** 2) / 50

            def of_row(x, y):
                return ops.sum((self(x[None]) - y) ** 2) / 5

            def descend(*_):
                self.optimizer.apply(gg.grad(summed, wrt=self.first.weights)(), self.first.weights)

            self(data[0])
            ops.fori_loop(0, 2, descend, None)
            by_row = gg.vmap(gg.grad(of_row, wrt=self.second.weights))(*data)
            self.optimizer.apply([ops.mean(ops.clip(g, -0.3, 0.3), 0) for g in by_row], self.second.weights)
            self.calls.assign_add(1), self.seen.update_state(data[1])
            return {"seen": self.seen.result(), "last": ops.mean(data[0])}

    (model := Own()).compile(sgd())
    return fitted(model, distribute, X, Y)


if __name__ == "__main__":
    Path(f"rank{rank()}.pickle").write_bytes(pickle.dumps({name: run(name, "mpi") for name in sys.argv[1:]}))
