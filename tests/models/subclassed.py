"""Models with code of their own, for tests that need them in another process too."""

import numpy as np

import ggnet as gg
from examples import distiller, pinn, vae, wgan
from ggnet import layers as L
from ggnet import ops
from tests.helpers import integers, normal

X, Y = normal(37, 6), normal(37, 3, seed=1)


def sgd(rate=0.02, **options):
    return gg.optimizers.SGD(rate, momentum=0.9, **options)


class Net(gg.Model):
    def __init__(self, rate=0.2, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.norm = L.Dense(32, "tanh", name="hidden", kernel_regularizer="l2"), L.BatchNormalization()
        self.dropout = L.Dropout(rate)

    def build(self, input_shape):
        self.head = L.Dense(3, name="head", activity_regularizer="l1")
        self.gain = self.add_weight(input_shape[-1:], "ones", name="gain")

    def call(self, x, training=False):
        return self.head(self.dropout(self.norm(self.hidden(x * self.gain))))


class Guide:
    """The step of Keras's guide, which must do just what the built-in one does."""

    def train_step(self, data):
        x, y, weight = gg.utils.unpack_x_y_sample_weight(data)
        with gg.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=y_pred, sample_weight=weight)
        weights = self.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        for metric in self.metrics:
            if metric.name == "loss":
                metric.update_state(loss, x.shape[0])
            else:
                metric.update_state(y, y_pred, sample_weight=weight)
        return {metric.name: metric.result() for metric in self.metrics}


class Stepping(Guide, Net):
    pass


class Drawn(Guide, gg.Model):
    pass


class Chain(Guide, gg.Sequential):
    pass


class SelfDrawn(Guide, gg.Model):
    def __init__(self, units):
        x = gg.Input((6,))
        super().__init__(x, L.Dense(3)(L.Dense(units, "tanh")(x)))


def largest_error(K):
    class LargestError(K.metrics.Metric):
        def __init__(self, name="largest_error", **kwargs):
            super().__init__(name=name, **kwargs)
            self.total = self.add_variable(shape=(), initializer="zeros", name="total")
            self.rows = self.add_weight(name="rows", initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.total.assign_add(K.ops.sum(K.ops.max(K.ops.abs(y_true - y_pred), axis=1)))
            self.rows.assign(self.rows + y_true.shape[0])

        def result(self):
            return self.total / self.rows

    return LargestError


def averaged(K):
    class Averaged(K.optimizers.Optimizer):
        """Steps along the mean of all gradients so far, with a rate that a variable of its own damps."""

        def __init__(self, learning_rate=0.05, damping=0.95, **kwargs):
            super().__init__(learning_rate=learning_rate, **kwargs)
            self.damping = damping

        def build(self, variables):
            if self.built:
                return
            super().build(variables)
            self.sums = [self.add_variable_from_reference(x, "sum") for x in variables]
            self.scales = [self.add_variable((), "ones") for _ in variables]

        def update_step(self, gradient, variable, learning_rate):
            total, scale = (x[self._get_variable_index(variable)] for x in (self.sums, self.scales))
            self.assign_add(total, gradient)
            self.assign(scale, scale * self.damping)
            self.assign_sub(variable, learning_rate * scale * total / K.ops.cast(self.iterations + 1, "float32"))

    return Averaged


def warm_up(K):
    class WarmUp(K.optimizers.schedules.LearningRateSchedule):
        def __init__(self, steps):
            self.steps = steps

        def __call__(self, step):
            step = K.ops.cast(step + 1, "float32")
            return 0.05 * K.ops.minimum(K.ops.rsqrt(step), step * self.steps**-1.5)

    return WarmUp


def leaky_cell(K):
    class LeakyCell(K.layers.Layer):
        def __init__(self, units, **kwargs):
            super().__init__(**kwargs)
            self.state_size, self.output_size, self.mix = [units, 2], units, K.layers.Dense(units)

        def build(self, input_shape):
            self.kernel = self.add_weight(shape=(input_shape[-1], self.output_size), name="kernel")
            self.mix.build((None, self.output_size))

        def call(self, inputs, states):
            h = K.ops.tanh(inputs @ self.kernel + self.mix(states[0]) + states[1][:, :1])
            return h, [h, 0.5 * states[1] + h[:, :2]]

    return LeakyCell


LargestError, Averaged, WarmUp, LeakyCell = (make(gg) for make in (largest_error, averaged, warm_up, leaky_cell))
for _cls in (LargestError, Averaged, WarmUp, LeakyCell):
    _cls.__qualname__ = _cls.__name__


class Halving(gg.optimizers.schedules.LearningRateSchedule):
    def __init__(self):
        self.rate = gg.Variable(0.05, trainable=False)

    def __call__(self, step):
        self.rate.assign(self.rate * 0.9)
        return self.rate


class Noisy(L.Layer):
    """With a generator and a metric of its own."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.noise, self.size = gg.random.SeedGenerator(), gg.metrics.Mean(name="size")

    def call(self, x, training=False):
        self.size.update_state(ops.abs(x))
        return x + 0.1 * gg.random.normal(x.shape, seed=self.noise) if training else x


def compiled(model, optimizer=None, loss="mse", **options):
    model.compile(optimizer or sgd(), loss, **options)
    return model


def chain(*layers, shape=(6,)):
    return gg.Sequential([gg.Input(shape), L.Dense(32, "tanh"), *layers, L.Dense(3)])


def drawn():
    x = gg.Input((6,))
    return Drawn(x, L.Dense(3)(L.Dense(32, "tanh")(x)))


def a_wgan():
    model = wgan.WGAN(wgan.network(4, 32, 6), wgan.network(6, 32, 1), 2)
    model.compile(sgd(0.005), sgd(0.01))
    return model


#: By name: what makes the compiled model, and its data.
KINDS = {
    "call": (lambda: compiled(Net(), metrics=["mae"]), (X, Y)),
    "step": (lambda: compiled(Stepping(), metrics=["mae", LargestError()]), (X, Y)),
    "drawn": (lambda: compiled(drawn(), sgd(gradient_accumulation_steps=3)), (X, Y)),
    "chain": (lambda: compiled(Chain([L.Dense(32, "tanh"), L.Dense(3)]), Averaged()), (X, Y)),
    "self-drawn": (lambda: compiled(SelfDrawn(32), sgd(Halving())), (X, Y)),
    "parts": (lambda: compiled(chain(Noisy()), Averaged(WarmUp(4)), metrics=[LargestError()]), (X, Y)),
    "schedule": (lambda: compiled(chain(), gg.optimizers.Adam(Halving())), (X, Y)),
    "cell": (lambda: compiled(chain(L.RNN(LeakyCell(4)), shape=(3, 2))), (X.reshape(-1, 3, 2), Y)),
    "stateful": (
        lambda: compiled(chain(L.GRU(4, stateful=True), shape=(3, 2))),
        (X[:32].reshape(-1, 3, 2), Y[:32]),
    ),
    "vae": (lambda: compiled(vae.VAE(), sgd(0.005), None), (integers(2, 37, 64),)),
    "wgan": (a_wgan, (X,)),
    "distiller": (
        lambda: compiled(distiller.Distiller(distiller.network(32), distiller.network(40)), loss=None),
        (normal(37, 64),),
    ),
    "pinn": (lambda: compiled(pinn.Oscillator(), sgd(1e-4), None), (np.linspace(0, 5, 37),)),
}
_OWN = Net, Stepping, Drawn, Chain, SelfDrawn, LargestError, Averaged, WarmUp, LeakyCell, Halving, Noisy
CUSTOM = {cls.__name__: cls for cls in (*_OWN, vae.VAE, wgan.WGAN, distiller.Distiller, pinn.Oscillator)}


def made(kind, backend="cpu"):
    gg.utils.set_random_seed(0)
    return KINDS[kind][0]().to(backend)


def fit(model, kind, epochs, first=0, **options):
    return model.fit(*KINDS[kind][1], batch_size=8, epochs=epochs, initial_epoch=first, verbose=0, **options)
