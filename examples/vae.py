"""A variational autoencoder of handwritten digits: a model with its own `train_step`."""

import numpy as np
from sklearn.datasets import load_digits

import ggnet as gg
from ggnet import layers as L
from ggnet import ops


class VAE(gg.Model):
    def __init__(self, latent=4, **kwargs):
        super().__init__(**kwargs)
        self.encoder = gg.Sequential([L.Dense(64, "relu"), L.Dense(2 * latent)])
        self.decoder = gg.Sequential([L.Dense(64, "relu"), L.Dense(64)])
        self.noise = gg.random.SeedGenerator(0)
        self.tracker = gg.metrics.Mean(name="loss")

    def negative_bound(self, images):
        mean, log_variance = ops.split(self.encoder(images), 2, axis=1)
        code = mean + ops.exp(log_variance / 2) * gg.random.normal(mean.shape, seed=self.noise)
        mismatch = 64 * gg.losses.binary_crossentropy(images, self.decoder(code), from_logits=True)
        divergence = ops.sum(mean**2 + ops.exp(log_variance) - log_variance - 1, axis=1) / 2
        loss = ops.mean(mismatch + divergence)
        self.tracker.update_state(loss)
        return loss

    def train_step(self, images):
        with gg.GradientTape() as tape:
            loss = self.negative_bound(images)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": self.tracker.result()}

    def test_step(self, images):
        self.negative_bound(images)
        return {"loss": self.tracker.result()}


if __name__ == "__main__":
    gg.utils.set_random_seed(0)
    train, test = np.split(np.random.default_rng(0).permutation(load_digits().data > 7), [1500])
    vae = VAE()
    vae.compile(gg.optimizers.Adam(3e-3))
    vae.fit(train, epochs=60, verbose=0)

    ink = np.clip(train.mean(0), 1e-3, 1)
    print(f"Baseline, independent pixels, nats per image: {-np.log(np.where(test, ink, 1 - ink)).sum(1).mean():.2f}")
    print(f"VAE, at most: {vae.evaluate(test, verbose=0):.2f}")
