"""A physics-informed network solves u'' + u' / 2 + 4 u = 0 with u(0) = 1 and u'(0) = 0, and never sees a solution."""

import numpy as np

import ggnet as gg
from ggnet import layers as L
from ggnet import ops


class Oscillator(gg.Model):
    def __init__(self, width=32, **kwargs):
        super().__init__(**kwargs)
        self.network = gg.Sequential([gg.Input((1,)), L.Dense(width, "tanh"), L.Dense(width, "tanh"), L.Dense(1)])

    def call(self, times):
        return self.network(times[:, None] - 2.5)[:, 0]

    def violation(self, times):
        def position(t):
            return self(t[None])[0]

        speed = gg.grad(position)
        residuals = gg.vmap(lambda t: gg.grad(speed)(t) + speed(t) / 2 + 4 * position(t))(times)
        start = ops.zeros(())
        return ops.mean(residuals**2) + (position(start) - 1) ** 2 + speed(start) ** 2

    def train_step(self, times):
        loss, gradients = gg.value_and_grad(self.violation, wrt=self.trainable_weights)(times)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"loss": loss}


if __name__ == "__main__":
    gg.utils.set_random_seed(0)
    times = np.linspace(0, 5, 128)
    model = Oscillator()
    model.compile(gg.optimizers.Adam(gg.optimizers.schedules.CosineDecay(1e-2, 6000)))
    model.fit(times, batch_size=128, epochs=6000, verbose=0)

    frequency = np.sqrt(4 - 1 / 16)
    exact = np.exp(-times / 4) * (np.cos(frequency * times) + np.sin(frequency * times) / (4 * frequency))
    print(f"Largest error against the exact solution: {np.abs(model.predict(times) - exact).max():.4f}")
