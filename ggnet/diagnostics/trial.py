"""The child process in which a Vulkan device is tried before its first use, and timed for "auto"."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from ggnet import layers, ops, optimizers, utils
from ggnet.backend import devices
from ggnet.backend.gpu import vulkan
from ggnet.backend.process import Process, configure
from ggnet.base import children
from ggnet.diagnostics.steps import VULKAN_TOLERANCE, difference
from ggnet.diagnostics.stopwatch import step_times
from ggnet.errors import BackendError, NonFiniteError
from ggnet.models import Model, Sequential

#: With a `matmul_precision` that rounds, on either side.
_ROUNDED_TOLERANCE = 1e-2
_BATCH, _WIDTH = 16, 512
#: The rows and columns of products that take each of ggml's shaders: for a few rows, and by small to large tiles.
_PRODUCTS = (3, 70), (2048, 3), (300, 60), (300, 130)
#: For each timing. A device that takes half of it for one step is not given the larger model.
_SECONDS = 0.5


def _check(backend: str) -> Iterator[dict[str, Any]]:
    """Look-ups, a convolution, products, sums, noise and elementwise ops, both ways. None has a kink to fall on."""
    generator = np.random.default_rng(0)
    x, y = generator.integers(20, size=(2 * _BATCH, 5)), generator.integers(10, size=2 * _BATCH)
    hidden = layers.Embedding(20, 12), layers.Conv1D(24, 2, activation="tanh"), layers.LayerNormalization()
    model = Sequential(
        [layers.Input((5,)), *hidden, layers.Flatten(), layers.Dropout(0.2), layers.Dense(10, "softmax")]
    )
    model.compile(optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy", backend="cpu")
    factors = [
        (Sequential([layers.Input((70,)), layers.Dense(columns)]), generator.standard_normal((rows, 70)))
        for rows, columns in _PRODUCTS
    ]

    def results(one: Model) -> dict[str, Any]:
        predictions = one.predict(x, _BATCH, verbose=0)
        loss = one.fit(x, y, _BATCH, verbose=0).history["loss"]
        products = [dense.to(one.backend).predict(rows, len(rows), verbose=0) for dense, rows in factors]
        return {"predictions": predictions, "losses": loss, "trained weights": one.get_weights(), "products": products}

    ours, theirs = results(copy.deepcopy(model).to(backend)), results(model)
    tolerance = VULKAN_TOLERANCE if Process.matmul_precision == "f32" else _ROUNDED_TOLERANCE
    for what in ours:
        if not (error := difference(ours[what], theirs[what])) <= tolerance:
            yield {"failure": f"its {what} differ from the CPU's by {error:.2g} (limit {tolerance:g})"}
            return
    if not _refuses_nan(backend):
        yield {"failure": "a gradient of NaN reaches the weights"}


def _refuses_nan(backend: str) -> bool:
    """The device decides on each step, and Vulkan leaves it to the driver what its ops make of NaN."""
    model = Sequential([layers.Input((1,)), layers.Dense(1, kernel_initializer="ones", use_bias=False)])
    model.compile("adam", lambda y_true, y_pred: ops.sqrt(y_true * y_pred), backend=backend)
    try:
        model.fit(np.ones(1), np.zeros(1), verbose=0)
    except NonFiniteError:
        return [x.numpy().item() for x in (*model.weights, *model.optimizer.variables) if x.ndim] == [1, 0, 0]
    return False


def _step_time(backend: str, work: int) -> float:
    shape = work // (2 * _WIDTH**2), _WIDTH
    hidden = layers.Dense(_WIDTH, "relu"), layers.Dense(_WIDTH, "relu"), layers.GlobalAveragePooling1D()
    model = Sequential([layers.Input(shape), *hidden, layers.Dense(1)])
    model.compile("adam", "mse", backend=backend)
    x = np.random.default_rng(0).standard_normal((8 * _BATCH, *shape), np.float32)
    return [*step_times(model, x, x[:, 0, 0], _BATCH, _SECONDS)][-1]


def _race(backend: str) -> Iterator[dict[str, Any]]:
    """The device's time over the CPU's, by the multiply-adds per row. Launches weigh less on the larger model."""
    ratios = []
    for work in (devices.GPU_WORTHY_WORK, 10 * devices.GPU_WORTHY_WORK):
        seconds = _step_time(backend, work)
        ratios.append([work, seconds / _step_time("cpu", work)])
        if seconds > _SECONDS / 2:
            break
    yield {"ratios": ratios}


def run(task: str, index: int, name: str, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    configure(**settings)
    utils.set_random_seed(0)
    if [adapter.description for adapter in vulkan.survey().adapters[index:][:1]] != [name]:
        raise BackendError("a new process does not find this device")
    return {"check": _check, "race": _race}[task](f"vulkan:{index}")


def main() -> None:
    children.answer(run)
