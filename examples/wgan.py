"""A Wasserstein GAN with a gradient penalty draws points on a ring: two optimizers, and a second derivative."""

import numpy as np

import ggnet as gg
from ggnet import layers as L
from ggnet import ops


def network(inputs, width, outputs):
    return gg.Sequential([gg.Input((inputs,)), L.Dense(width, "relu"), L.Dense(width, "relu"), L.Dense(outputs)])


class WGAN(gg.Model):
    def __init__(self, generator, critic, critic_steps=3, penalty=1.0, **kwargs):
        super().__init__(**kwargs)
        self.generator, self.critic, self.critic_steps, self.penalty = generator, critic, critic_steps, penalty
        self.noise = gg.random.SeedGenerator(0)

    def compile(self, generator_optimizer, critic_optimizer, **options):
        super().compile(**options)
        self.generator_optimizer, self.critic_optimizer = generator_optimizer, critic_optimizer

    def fakes(self, count):
        return self.generator(gg.random.normal((count, self.generator.input_shape[1]), seed=self.noise))

    def critic_loss(self, real, fake):
        share = gg.random.uniform((real.shape[0], *[1] * (real.ndim - 1)), seed=self.noise)
        slopes = gg.grad(lambda x: ops.sum(self.critic(x)))(real + share * (fake - real))
        steepness = ops.sqrt(ops.sum(slopes**2, axis=tuple(range(1, real.ndim))) + 1e-12)
        return ops.mean(self.critic(fake) - self.critic(real)) + self.penalty * ops.mean((steepness - 1) ** 2)

    def train_step(self, real):
        count, weights = real.shape[0], self.critic.trainable_weights
        for _ in range(self.critic_steps):
            critic_loss, gradients = gg.value_and_grad(self.critic_loss, wrt=weights)(real, self.fakes(count))
            self.critic_optimizer.apply(gradients, weights)
        weights = self.generator.trainable_weights
        loss, gradients = gg.value_and_grad(lambda: -ops.mean(self.critic(self.fakes(count))), wrt=weights)()
        self.generator_optimizer.apply(gradients, weights)
        return {"critic_loss": critic_loss, "generator_loss": loss}


def distance(a, b):
    """From each point to the nearest of the other set, both ways: it is small only if the fakes cover the ring."""
    gaps = np.linalg.norm(a[:, None] - b, axis=-1)
    return (gaps.min(0).mean() + gaps.min(1).mean()) / 2


if __name__ == "__main__":
    gg.utils.set_random_seed(0)
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 4096)
    ring = 2 * np.stack([np.cos(angles), np.sin(angles)], 1)
    wgan = WGAN(network(8, 64, 2), network(2, 64, 1))
    wgan.compile(*(gg.optimizers.Adam(1e-3, beta_1=0.5, beta_2=0.9) for _ in range(2)))
    wgan.fit(ring, batch_size=128, epochs=100, verbose=0)

    blob = np.random.default_rng(1).normal(0, ring.std(), (1000, 2))
    print(f"Baseline, a normal distribution, distance to the ring: {distance(blob, ring):.3f}")
    print(f"WGAN: {distance(wgan.fakes(1000), ring):.3f}")
