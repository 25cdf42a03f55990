"""Each workload in each framework. A framework is imported only when its contender is made."""

import os

from benchmarks.workloads import CLASSES


class KerasLike:
    def __init__(self, K, workload, **options):
        self.model, self.batch = workload.model(K, **options), workload.batch
        self.parameters = self.model.count_params()

    def epoch(self, x, y):
        return self.model.fit(x, y, self.batch, verbose=0).history["loss"][0]

    def predict(self, x):
        return self.model.predict(x, self.batch, verbose=0)


class Ggnet(KerasLike):
    def __init__(self, workload, threads, backend="cpu"):
        import ggnet as gg

        gg.configure(threads=threads)
        gg.utils.set_random_seed(0)
        super().__init__(gg, workload, backend=backend)


class Keras(KerasLike):
    """JAX sizes its thread pool by the CPU affinity, which the benchmark sets."""

    def __init__(self, workload, threads, backend=None):
        os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu")
        import keras

        keras.utils.set_random_seed(0)
        super().__init__(keras, workload, block=self.block)

    @staticmethod
    def block(L, x, heads, width):
        h = L.LayerNormalization()(x)
        x = x + L.MultiHeadAttention(heads, x.shape[-1] // heads)(h, h)
        return x + L.Dense(x.shape[-1])(L.Dense(width, "relu")(L.LayerNormalization()(x)))


class PyTorch:
    """Eager, with fused Adam, channels-last images, and batches indexed straight from one tensor."""

    def __init__(self, workload, threads, backend=None):
        import torch
        from torch import nn

        class Apply(nn.Module):
            def __init__(self, function):
                super().__init__()
                self.forward = function

        torch.set_num_threads(threads)
        torch.manual_seed(0)
        self.torch, self.batch = torch, workload.batch
        layers, width, redundant = [], workload.shape[-1], 0
        if workload.kind == "mlp":
            for units in workload.sizes:
                layers, width = [*layers, nn.Linear(width, units), nn.ReLU(inplace=True)], units
        elif workload.kind == "cnn":
            layers = [Apply(lambda x: x.permute(0, 3, 1, 2))]
            for filters in workload.sizes:
                convolution = nn.Conv2d(width, filters, 3, padding=int(workload.padding == "same"))
                layers, width = [*layers, convolution, nn.ReLU(inplace=True), nn.MaxPool2d(2)], filters
            layers.append(Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1)))
            width = nn.Sequential(*layers)(torch.zeros(1, *workload.shape)).shape[1]
        elif workload.kind == "transformer":
            options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
            layers = [nn.TransformerEncoderLayer(width, *workload.sizes, **options) for _ in range(2)]
            layers.append(Apply(lambda x: x.mean(1)))
        else:
            recurrent = getattr(nn, workload.kind.upper())(width, *workload.sizes, batch_first=True)
            layers, (width,) = [recurrent, Apply(lambda result: result[0][:, -1])], workload.sizes
            # PyTorch's LSTM has two biases that are only ever added together.
            redundant = 4 * width * (workload.kind == "lstm")
        self.model = nn.Sequential(*layers, nn.Linear(width, CLASSES)).to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True)
        self.parameters = sum(weight.numel() for weight in self.model.parameters()) - redundant

    def epoch(self, x, y):
        torch, total = self.torch, 0.0
        x, y = torch.from_numpy(x), torch.from_numpy(y)
        self.model.train()
        for rows in torch.randperm(len(x)).split(self.batch):
            self.optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(self.model(x[rows]), y[rows])
            loss.backward()
            self.optimizer.step()
            total += loss.item() * len(rows)
        return total / len(x)

    def predict(self, x):
        self.model.eval()
        with self.torch.inference_mode():
            return self.torch.cat([self.model(rows) for rows in self.torch.from_numpy(x).split(self.batch)])


CONTENDERS = {"ggnet": Ggnet, "pytorch": PyTorch, "keras": Keras}
