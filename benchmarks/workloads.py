"""The models that are timed, described once for all frameworks."""

from typing import NamedTuple

import numpy as np

CLASSES = 10


class Workload(NamedTuple):
    kind: str
    shape: tuple
    batch: int
    sizes: tuple
    #: Steps in one timed epoch.
    steps: int
    #: The least speed-up over the faster peer that ggnet aims for.
    goal: float = 1.3
    padding: str = "valid"

    def data(self, steps=None):
        """Random inputs whose class shifts their mean, so that a model has something to learn."""
        generator, rows = np.random.default_rng(0), self.batch * (steps or self.steps)
        y = generator.integers(CLASSES, size=rows)
        x = generator.standard_normal((rows, *self.shape), np.float32)
        shifts = generator.standard_normal((CLASSES, *self.shape), np.float32) * 0.3
        shifts += (
            generator.standard_normal((CLASSES, self.shape[-1]), np.float32).reshape(CLASSES, *[1] * (x.ndim - 2), -1)
            * 0.3
        )
        for row, label in zip(x, y, strict=True):
            row += shifts[label]
        return x, y


STANDARD = {
    "tiny": Workload("mlp", (32,), 32, (64, 64), 2000, goal=8),
    "mlp": Workload("mlp", (784,), 128, (256, 128), 60),
    "cnn": Workload("cnn", (28, 28, 1), 64, (32, 64), 20),
    "lstm": Workload("lstm", (64, 32), 64, (128,), 12),
    "gru": Workload("gru", (64, 32), 64, (128,), 12),
    "transformer": Workload("transformer", (64, 64), 32, (4, 256), 12),
}

#: Sizes that suit no vector width or tile.
ODD = {
    "tiny-50": Workload("mlp", (30,), 25, (50, 50), 2000, goal=8),
    "mlp-300": Workload("mlp", (500,), 100, (300, 100), 60),
    "cnn-rgb-same": Workload("cnn", (30, 30, 3), 50, (20, 50), 20, padding="same"),
    "lstm-100": Workload("lstm", (50, 30), 50, (100,), 12),
    "gru-300": Workload("gru", (30, 50), 50, (300,), 8),
    "transformer-100": Workload("transformer", (50, 100), 25, (5, 300), 12),
}

ALL = STANDARD | ODD
