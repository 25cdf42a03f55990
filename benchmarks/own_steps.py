"""Steps that a user writes: against the built-in step, and a WGAN with gradient penalty against PyTorch."""

import functools

import numpy as np

from benchmarks.frameworks import Ggnet
from benchmarks.report import race, row, table, timed, verdict
from benchmarks.workloads import SMALL

#: By name: the shape of a sample, the batch size, the width, and the steps in one timed epoch.
GANS = {"points": ((2,), 128, 64, 100), "mlp": ((784,), 64, 256, 20), "cnn": ((28, 28, 1), 64, 32, 3)}
LATENT, CRITIC_STEPS = 32, 3


def by_hand(model, backend):
    import ggnet as gg

    class ByHand(gg.Model):
        def train_step(self, data):
            x, y = data
            with gg.GradientTape() as tape:
                loss = self.compute_loss(y=y, y_pred=self(x, training=True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            self.metrics[0].update_state(loss)
            return {"loss": self.metrics[0].result()}

    twin = gg.models.clone_model(model)
    twin = ByHand(twin.input, twin.output)
    twin.compile("adam", model.loss, backend=backend)
    return twin


def ggnet_gan(shape, batch, width, backend):
    import ggnet as gg
    from examples.wgan import WGAN, network
    from ggnet import layers as L

    if len(shape) == 1:
        generator, critic = network(LATENT, width, *shape), network(*shape, width, 1)
    else:
        halving = {"kernel_size": 4, "strides": 2, "padding": "same"}
        generator = gg.Sequential([gg.Input((LATENT,)), L.Dense(98 * width, "relu"), L.Reshape((7, 7, -1))])
        generator = (
            generator >> L.Conv2DTranspose(width, activation="relu", **halving) >> L.Conv2DTranspose(1, **halving)
        )
        convolutions = [L.Conv2D(filters, activation="leaky_relu", **halving) for filters in (width, 2 * width)]
        critic = gg.Sequential([gg.Input(shape), *convolutions, L.Flatten(), L.Dense(1)])
    model = WGAN(generator, critic, CRITIC_STEPS)
    model.compile(*(gg.optimizers.Adam(1e-4, 0.5, 0.9) for _ in range(2)), backend=backend)
    return lambda x: model.fit(x, batch_size=batch, verbose=0), model.count_params()


def pytorch_gan(shape, batch, width):
    """Eager, since torch.compile takes no second derivative. With fused Adam and channels-last images."""
    import torch
    from torch import nn

    def network(inputs, outputs):
        relu = nn.ReLU(inplace=True)
        return nn.Sequential(nn.Linear(inputs, width), relu, nn.Linear(width, width), relu, nn.Linear(width, outputs))

    if len(shape) == 1:
        generator, critic = network(LATENT, *shape), network(*shape, 1)
    else:
        generator = nn.Sequential(
            *(nn.Linear(LATENT, 98 * width), nn.ReLU(inplace=True), nn.Unflatten(1, (2 * width, 7, 7))),
            *(
                nn.ConvTranspose2d(2 * width, width, 4, 2, 1),
                nn.ReLU(inplace=True),
                nn.ConvTranspose2d(width, 1, 4, 2, 1),
            ),
        ).to(memory_format=torch.channels_last)
        critic = nn.Sequential(
            *(nn.Conv2d(1, width, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True), nn.Conv2d(width, 2 * width, 4, 2, 1)),
            *(nn.LeakyReLU(0.2, inplace=True), nn.Flatten(), nn.Linear(98 * width, 1)),
        ).to(memory_format=torch.channels_last)
    optimizers = {x: torch.optim.Adam(x.parameters(), 1e-4, (0.5, 0.9), fused=True) for x in (generator, critic)}

    def descend(module, loss):
        optimizers[module].zero_grad()
        loss.backward(inputs=list(module.parameters()))
        optimizers[module].step()

    def epoch(x):
        x = torch.from_numpy(x).movedim(-1, 1)
        for rows in torch.randperm(len(x)).split(batch):
            real = x[rows]
            for _ in range(CRITIC_STEPS):
                with torch.no_grad():
                    fake = generator(torch.randn(batch, LATENT))
                mixed = torch.lerp(real, fake, torch.rand(batch, *[1] * len(shape))).requires_grad_()
                (slopes,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
                penalty = ((slopes.flatten(1).norm(dim=1) - 1) ** 2).mean()
                descend(critic, (critic(fake) - critic(real)).mean() + penalty)
            descend(generator, -critic(generator(torch.randn(batch, LATENT))).mean())

    return epoch, sum(weight.numel() for module in optimizers for weight in module.parameters())


def own_steps(options):
    """The goal is finer than the machine's drift, so a ratio is taken within each round. A twin shows what is left."""
    table("hand-written `train_step`", "built-in ms/step", "by hand ms/step", "ratio", "goal", "built-in twin's ratio")
    for name, workload in options.workloads.items():
        if name not in SMALL:
            continue
        built_in, twin = (Ggnet(workload, options.threads, options.backend).model for _ in range(2))
        models, data = (built_in, by_hand(built_in, options.backend), twin), workload.data()
        seconds, rng = np.zeros((1 + 5 * options.rounds, len(models))), np.random.default_rng(0)
        for times in seconds:
            for number in rng.permutation(len(models)):
                times[number] = timed(functools.partial(models[number].fit, *data, workload.batch, verbose=0))
        warm = seconds[1:]
        theirs, ours, _ = np.median(warm, 0) * 1000 / workload.steps
        _, ratio, control = np.median(warm / warm[:, :1], 0)
        row(name, theirs, ours, *verdict(ratio, 1.1, at_most=True), f"{control:.2f}")


def wgan(options):
    import torch

    import ggnet as gg

    gg.configure(threads=options.threads)
    torch.set_num_threads(options.threads)
    table("WGAN-GP", "parameters", "ggnet ms/step", "pytorch ms/step", "speed-up", "goal")
    for name, (shape, batch, width, steps) in GANS.items():
        x = np.random.default_rng(0).standard_normal((batch * steps, *shape), np.float32)
        epochs, counts = zip(
            ggnet_gan(shape, batch, width, options.backend), pytorch_gan(shape, batch, width), strict=True
        )
        assert counts[0] == counts[1], f"The models differ in size: {counts}"
        seconds = race({epoch: lambda epoch=epoch, x=x: epoch(x) for epoch in epochs}, options.rounds)
        ours, theirs = (1000 * value / steps for value in seconds.values())
        row(name, f"{counts[0]:,}", ours, theirs, *verdict(theirs / ours, 1.3))
