"""The models of `ggnet benchmark`, and more of the same kinds."""

import importlib.util
import runpy
from pathlib import Path

import numpy as np

from benchmarks import networks

# Read as a file: importing ggnet would count towards the peers' start-up time and memory.
_shared = runpy.run_path(str(Path(importlib.util.find_spec("ggnet").origin).parent / "diagnostics" / "workloads.py"))
CLASSES, STANDARD, Workload = _shared["CLASSES"], _shared["STANDARD"], _shared["Workload"]


class Large(Workload):
    """Its `kind` names a function in `networks.py`. For token ids, the first of its sizes is the vocabulary."""

    def data(self, steps=None):
        generator, rows = np.random.default_rng(0), self.batch * (steps or self.steps)
        if self.kind in ("gpt", "text", "embedding"):
            # Some words are far more common than others.
            ids = (self.sizes[0] * generator.random((rows, self.shape[0] + 1)) ** 4).astype(np.int32)
            y = ids[:, 1:] if self.kind == "gpt" else np.minimum(ids[:, -2], CLASSES - 1)
            return ids[:, :-1].copy(), y.astype(np.int64)
        x, y = super().data(steps)
        return x, np.digitize(x[..., 0], np.linspace(-1, 1, CLASSES - 1)) if self.kind == "unet" else y

    def model(self, framework, block=None, **options):
        x = framework.Input(self.shape, dtype=self.data(1)[0].dtype.name)
        model = framework.Model(x, getattr(networks, self.kind)(framework, x, classes_of(self), *self.sizes))
        model.compile("adam", framework.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
        return model


def classes_of(workload):
    return workload.sizes[0] if workload.kind == "gpt" else CLASSES


LARGE = {
    "resnet": Large("resnet", (32, 32, 3), 64, (48, 96, 192), 2, goal=1.5),
    "mobilenet": Large("mobilenet", (64, 64, 3), 32, (16, 24, 24, 32, 32, 64, 64), 3),
    "unet": Large("unet", (64, 64, 3), 8, (8, 32, 64, 128), 2, goal=1.5),
    "gpt": Large("gpt", (256,), 8, (4096, 256, 4, 4), 1),
    "attention": Large("attention", (2048, 128), 2, (4, 2), 1),
    "wide-mlp": Workload("mlp", (1024,), 256, (2048, 2048, 1024), 4),
    "text-lstm": Large("text", (128,), 64, (20_000, 128, 256), 2),
    "embedding": Large("embedding", (16,), 256, (1_000_000, 32, 128), 4),
    "tabular": Large("tabular", (64,), 256, (256, 256, 128), 100),
}

#: Sizes that suit no vector width or tile.
SMALL_ODD = {
    "tiny-50": Workload("mlp", (30,), 25, (50, 50), 2000),
    "mlp-300": Workload("mlp", (500,), 100, (300, 100), 60),
    "cnn-rgb-same": Workload("cnn", (30, 30, 3), 50, (20, 50), 20, padding="same"),
    "lstm-100": Workload("lstm", (50, 30), 50, (100,), 12),
    "gru-300": Workload("gru", (30, 50), 50, (300,), 8),
    "transformer-100": Workload("transformer", (50, 100), 25, (5, 300), 12),
}
LARGE_ODD = {
    "resnet-200": Large("resnet", (30, 30, 3), 50, (50, 100, 200), 2, goal=1.5),
    "mobilenet-70": Large("mobilenet", (75, 75, 3), 25, (14, 22, 22, 35, 35, 70, 70), 3),
    "unet-100": Large("unet", (60, 84, 3), 7, (5, 25, 50, 100), 2, goal=1.5),
    "gpt-210": Large("gpt", (150,), 10, (10_001, 210, 6, 3), 1),
    "attention-1100": Large("attention", (1100, 100), 5, (5, 2), 1),
    "wide-mlp-1500": Workload("mlp", (1100,), 150, (1500, 1500, 1100), 6),
    "text-lstm-150": Large("text", (110,), 50, (30_001, 100, 150), 4),
    "embedding-50": Large("embedding", (13,), 250, (700_001, 50, 100), 4),
    "tabular-150": Large("tabular", (37,), 100, (150, 150, 75), 300),
}

SMALL, ODD = STANDARD | SMALL_ODD, SMALL_ODD | LARGE_ODD
ALL = STANDARD | LARGE | ODD
