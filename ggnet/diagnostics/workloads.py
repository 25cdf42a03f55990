"""The models that are timed, described once for all frameworks.

It imports nothing of ggnet's, so that the benchmarks against other frameworks can read it without loading ggnet.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

CLASSES = 10


def _block(layers: Any, x: Any, heads: int, width: int) -> Any:
    return layers.TransformerBlock(heads, width, "relu", "layer")(x)


class Workload(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    batch: int
    sizes: tuple[int, ...]
    #: Steps in one timed epoch.
    steps: int
    #: The least speed-up over the faster peer that ggnet aims for.
    goal: float = 1.3
    padding: str = "valid"

    def data(self, steps: int | None = None) -> tuple[Any, Any]:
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

    def model(self, framework: Any, block: Callable[..., Any] = _block, **options: Any) -> Any:
        """Compiled with these options, in ggnet or in Keras, which needs a transformer `block` of its own."""
        L = framework.layers
        x = h = framework.Input(self.shape)
        if self.kind == "mlp":
            for units in self.sizes:
                h = L.Dense(units, "relu")(h)
        elif self.kind == "cnn":
            for filters in self.sizes:
                h = L.MaxPooling2D()(L.Conv2D(filters, 3, padding=self.padding, activation="relu")(h))
            h = L.Flatten()(h)
        elif self.kind == "transformer":
            h = L.GlobalAveragePooling1D()(block(L, block(L, h, *self.sizes), *self.sizes))
        else:
            h = getattr(L, self.kind.upper())(*self.sizes)(h)
        model = framework.Model(x, L.Dense(CLASSES)(h))
        model.compile("adam", framework.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
        return model


STANDARD = {
    "tiny": Workload("mlp", (32,), 32, (64, 64), 2000),
    "mlp": Workload("mlp", (784,), 128, (256, 128), 60),
    "cnn": Workload("cnn", (28, 28, 1), 64, (32, 64), 20),
    "lstm": Workload("lstm", (64, 32), 64, (128,), 12),
    "gru": Workload("gru", (64, 32), 64, (128,), 12),
    "transformer": Workload("transformer", (64, 64), 32, (4, 256), 12),
}
