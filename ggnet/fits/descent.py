"""Trains a network of `gg.dnn`, and keeps the weights of its best epoch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ggnet import optimizers
from ggnet.base.progress import Progress
from ggnet.errors import NonFiniteError
from ggnet.fits.judging import Judge
from ggnet.fits.options import Settings
from ggnet.graph.tensor import Array
from ggnet.models import Model
from ggnet.networks.history import History, record
from ggnet.networks.prediction import predict_arrays
from ggnet.networks.runtime import runtime_of
from ggnet.tabular.design import Design, packed
from ggnet.tabular.planning import sampled
from ggnet.training.trainer import divergence

#: For 3,000 rows.
_STEPS = 2500
_EPOCHS, _PATIENCE = 30, 10
_LEARNING_RATE, _WEIGHT_DECAY = 8e-3, 0.1
_SHARES = 1.0, 0.8, 0.6, 0.4, 0.2, 0.0
_CHUNK_CELLS, _PREDICTION_BATCH = 1 << 22, 256


def network_links(model: Model, design: Design, table: Array) -> Array:
    def run(x: Array) -> Array:
        # Whole batches only, so that a row's result does not depend on how many come with it, even by rounding.
        padded = np.pad(x, [(0, -len(x) % _PREDICTION_BATCH), (0, 0)], "edge")
        return np.asarray(predict_arrays(model, padded, _PREDICTION_BATCH, 0)[: len(x)])

    return design.links(table, run)


def judged_rows(design: Design, count: int) -> Array:
    """The rows that decide when to stop, and that give the scores and the intervals."""
    return sampled(count, max(min(20_000, 100_000 // len(design.outcome.start)), 2_000))


class Pace(NamedTuple):
    """Unless `epochs` is given, an epoch is a fixed part of the steps, and no pass over the rows."""

    epochs: int
    steps: int
    batch_size: int
    steps_of_shuffle: int

    @classmethod
    def of(cls, rows: int, settings: Settings) -> "Pace":
        size = min(settings.batch_size or 2 ** int(np.clip(np.round(np.log2(2 * rows**0.5)), 5, 9)), rows)
        if settings.epochs:
            return cls(settings.epochs, steps := math.ceil(rows / size), size, steps)
        return cls(_EPOCHS, math.ceil(_STEPS * (rows / 3000) ** 0.4 / _EPOCHS), size, rows // size)


def _batches(rows: Array, pace: Pace, generator: np.random.Generator) -> Iterator[Array]:
    """Whole ones. Where an epoch is a pass, its first rows fill its last batch."""
    while True:
        yield from np.resize(generator.permutation(rows), (pace.steps_of_shuffle, pace.batch_size))


def _train(model: Model, x: Array, y: Array, pace: Pace, epoch: int, done: int) -> None:
    """On the batches that follow the first `done` of an epoch."""
    before = runtime_of(model).random.steps
    try:
        model.fit(x, y, pace.batch_size, verbose=0, shuffle=False)
    except NonFiniteError as error:
        done += runtime_of(model).random.steps - before
        raise divergence(model, error, f"epoch {epoch + 1}, step {done + 1}") from None


def descend(
    model: Model, design: Design, table: Array, judge: Judge, settings: Settings, level: int, linear: Array | None
) -> float:
    """`linear` has the links of a linear path for the judged rows. Gives the network's best share beside it."""
    rows = np.flatnonzero(judge.folds > (0 if design.members == 1 else -1))
    pace = Pace.of(len(rows), settings)
    # A step changes the result more where there are many inputs.
    rate = settings.learning_rate or _LEARNING_RATE * min(20 / design.width, 1) ** 0.25
    schedule = optimizers.schedules.CosineDecay(rate, pace.epochs * pace.steps)
    own = model.optimizer
    model.compile(own or optimizers.AdamW(schedule, _WEIGHT_DECAY, beta_2=0.95), design.loss())
    batches = _batches(rows, pace, np.random.default_rng([settings.seed, 1]))
    chunk = max(_CHUNK_CELLS // (pace.batch_size * design.width), 1)
    judged = judged_rows(design, len(table))
    judged_table, referee = table[judged], judge.rows(judged)
    least, curves = math.inf, dict[float, list[dict[str, float]]]()
    with Progress(level, pace.epochs * pace.steps, "Training") as progress:
        for epoch in range(pace.epochs):
            for done in range(0, pace.steps, chunk):
                chosen = np.concatenate([next(batches) for _ in range(min(chunk, pace.steps - done))])
                x, y = design.floats(table[chosen]), packed(judge.targets.rows(chosen), judge.folds[chosen])
                _train(model, x, y, pace, epoch, done)
            links = network_links(model, design, judged_table)
            blends = {1.0: links} if linear is None else {x: x * links + (1 - x) * linear for x in _SHARES}
            for share, blend in blends.items():
                logs = {"loss": referee.error(blend, held=False), "val_loss": referee.error(blend)}
                curves.setdefault(share, []).append(logs)
                if logs["val_loss"] < least or (not epoch and share == 1):
                    least, best_weights, best_share, best_logs = logs["val_loss"], model.get_weights(), share, logs
            progress.tick((epoch + 1) * pace.steps, curves[best_share][-1])
            alone = [logs["val_loss"] for logs in curves[1]]
            if not settings.epochs and epoch - np.argmin(alone) >= _PATIENCE and alone[-1] > 1.05 * min(alone):
                break
        progress.finish(best_logs, len(alone) * pace.steps)
    model.set_weights(best_weights)
    # The schedule has run down to 0, where a later `model.fit` would learn nothing.
    model.compile(own or optimizers.AdamW(rate / 10, _WEIGHT_DECAY), design.loss())
    model.history = History(pace._asdict() | {"first_epoch": 1, "network_share": best_share})
    for epoch, logs in enumerate(curves[best_share]):
        record(model.history, epoch, logs)
    return best_share
