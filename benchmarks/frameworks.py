"""Each workload in each framework. A framework is imported only when its contender is made."""

import contextlib
import io
import os
import warnings

import numpy as np

from benchmarks.workloads import classes_of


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

    rounds_to_bf16 = False

    def __init__(self, workload, threads, backend=None):
        import torch

        from benchmarks import torch_networks

        # As ggnet and JAX do. Otherwise a model that has learnt its data is up to ten times slower.
        torch.set_flush_denormal(True)
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        self.torch, self.batch = torch, workload.batch
        options = {"padding": workload.padding} if workload.kind == "cnn" else {}
        layers = getattr(torch_networks, workload.kind)(
            workload.shape, classes_of(workload), *workload.sizes, **options
        )
        self.model = torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True)
        # PyTorch's LSTM has two biases that are only ever added together. Keras counts the running statistics.
        redundant = sum(4 * x.hidden_size for x in self.model.modules() if isinstance(x, torch.nn.LSTM))
        self.parameters = sum(x.numel() for x in self.model.state_dict().values() if x.ndim) - redundant

    def loss(self, x, y):
        with self.torch.autocast("cpu") if self.rounds_to_bf16 else contextlib.nullcontext():
            logits = self.model(x)
            return self.torch.nn.functional.cross_entropy(
                *((logits.flatten(0, -2), y.flatten()) if y.ndim > 1 else (logits, y))
            )

    def epoch(self, x, y):
        torch, total = self.torch, 0.0
        x, y = torch.from_numpy(x), torch.from_numpy(y)
        self.model.train()
        for rows in torch.randperm(len(x)).split(self.batch):
            self.optimizer.zero_grad()
            loss = self.loss(x[rows], y[rows])
            loss.backward()
            self.optimizer.step()
            total += loss.item() * len(rows)
        return total / len(x)

    def predict(self, x):
        self.model.eval()
        with self.torch.inference_mode():
            return self.torch.cat([self.model(rows) for rows in self.torch.from_numpy(x).split(self.batch)])


class Compiled(PyTorch):
    """The model and the loss under `torch.compile`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        # After a few models it would give up on this code, and run it eagerly.
        self.torch.compiler.reset()
        self.loss = self.torch.compile(self.loss, dynamic=False)


class Autocast(PyTorch):
    rounds_to_bf16 = True


class OnnxRuntime(PyTorch):
    """PyTorch's model, exported for one batch size. It only predicts."""

    def __init__(self, workload, threads, backend=None):
        import onnxruntime

        super().__init__(workload, threads)
        file, example = io.BytesIO(), self.torch.from_numpy(workload.data(1)[0])
        with warnings.catch_warnings(action="ignore"):
            self.torch.onnx.export(self.model.eval(), (example,), file, input_names=["x"], dynamo=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])

    def predict(self, x):
        batches = (x[first : first + self.batch] for first in range(0, len(x), self.batch))
        return np.concatenate([self.session.run(None, {"x": rows})[0] for rows in batches])


CONTENDERS = {
    "ggnet": Ggnet, "pytorch": PyTorch, "compile": Compiled, "keras": Keras, "autocast": Autocast,
    "onnxruntime": OnnxRuntime,
}  # fmt: skip
