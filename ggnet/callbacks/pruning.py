"""Block sparsity, and the blocks that the C export shares with it."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from ggnet import layers as L
from ggnet.base import checks
from ggnet.base.checks import Fraction
from ggnet.base.warning import warn
from ggnet.callbacks.callback import Callback
from ggnet.errors import ArgumentError
from ggnet.graph.tensor import Array, Shape
from ggnet.graph.variable import Variable
from ggnet.layers.linears import Linear, linears_of
from ggnet.layers.structure import title_of, walk
from ggnet.networks import selection

__all__ = ["BlockPruning"]

BLOCK_INPUTS, BLOCK_OUTPUTS = 4, 8
#: How many times the density falls on its way down.
_ROUNDS = 50


def _matrices_of(layer: L.Layer) -> list[Linear]:
    is_pruned = isinstance(layer, L.Dense | L.Conv1D | L.Conv1DTranspose | L.GRU | L.LSTM)
    return [one for one in linears_of(layer).matrices if is_pruned and not one.kind]


def fits_blocks(shape: Shape) -> bool:
    return shape[0] % BLOCK_INPUTS == 0 and shape[1] % BLOCK_OUTPUTS == 0


def blocks_of(matrix: Array) -> Array:
    """As (block of outputs, block of inputs, input, output)."""
    return matrix.reshape(-1, BLOCK_INPUTS, matrix.shape[1] // BLOCK_OUTPUTS, BLOCK_OUTPUTS).transpose(2, 0, 1, 3)


def diagonal_of(shape: Shape) -> Array:
    """True on the diagonal of each gate's square of a recurrent matrix."""
    return np.asarray(np.equal.outer(np.arange(shape[0]), np.arange(shape[1]) % shape[0]))


class _Pruned:
    """A matrix and the blocks that it still has."""

    def __init__(self, matrix: Linear) -> None:
        self.matrix = matrix
        self._spared = diagonal_of(matrix.shape) & matrix.is_recurrent
        # Each gate keeps its share, so that one with small weights is not wiped out.
        inputs = matrix.shape[0]
        self._gates = matrix.shape[1] // inputs if matrix.is_recurrent and inputs % BLOCK_OUTPUTS == 0 else 1
        energy = self._energy()
        # Zero blocks are those of an earlier run, unless the matrix merely starts at zero.
        self._keep(energy > 0 if energy.any() else np.ones(energy.shape, bool))

    def _energy(self) -> Array:
        return np.asarray(np.square(blocks_of(self.matrix.read() * ~self._spared), dtype=float).sum((2, 3)))

    def _keep(self, kept: Array) -> None:
        self.kept = kept
        inside = kept.T.repeat(BLOCK_INPUTS, 0).repeat(BLOCK_OUTPUTS, 1)
        self._mask = self.matrix.as_weight(inside | self._spared)

    def thin_to(self, density: float) -> None:
        """Give up the weakest blocks. None comes back."""
        energy = np.where(self.kept, self._energy(), -1).reshape(self._gates, -1)
        count = max(math.floor(density * energy.shape[1] + 1e-9), 1)
        ranks = np.argsort(np.argsort(-energy, 1, kind="stable"), 1)
        self._keep(self.kept & (ranks < count).reshape(self.kept.shape))

    def has_regrown(self) -> bool:
        return bool(self._energy()[~self.kept].any())

    def apply(self) -> None:
        weight = self.matrix.weight
        if weight.trainable and not self.kept.all():
            weight.storage.write(np.where(self._mask, weight.numpy(), np.float32(0)))


class BlockPruning(Callback):
    """Zeroes the weakest blocks of 4 inputs by 8 outputs in each matrix, while `fit` runs.

    The density falls fast at first, and training then recovers. It prunes the Dense, Conv1D, Conv1DTranspose, GRU and
    LSTM matrices that divide into such blocks. Frozen weights and a recurrent matrix's diagonals are left alone.
    `export_c(..., sparse=True)` skips the zero blocks. The log "density" is the share of all their blocks left. A later
    `fit` keeps the zeros only if it has this callback too.
    """

    density: Annotated[float, checks.number("a number above 0 and at most 1", lambda value: 0 < value <= 1)]
    """The share of each matrix's blocks that is left in the end."""
    _: KW_ONLY
    start: Fraction = 0.1
    """The share of the run after which pruning begins."""
    end: Fraction = 0.7
    """The share of the run at which `density` is reached."""
    layers: Annotated[str | tuple[str, ...] | None, checks.optional(checks.one_or_many(checks.text))] = None
    """A layer's name, or a list of them. None prunes all."""

    def __post_init__(self) -> None:
        if self.start > self.end:
            raise ArgumentError(f"BlockPruning: `start` cannot come after `end`, got {self.start} and {self.end}.")
        if self.layers == ():
            raise ArgumentError("BlockPruning: `layers` is empty. Leave it out to prune all layers.")

    def on_train_begin(self, logs: Any = None) -> None:
        epochs = self.params["epochs"]
        if self.params["steps"] is None and epochs and (epochs - 1) / epochs < self.end:
            raise ArgumentError(
                f"BlockPruning: the batches in an epoch are not known, so it prunes once an epoch, and {epochs} are "
                f"too few to pass end={self.end:g}. Give `fit` `steps_per_epoch` or more epochs."
            )
        names = (self.layers,) if isinstance(self.layers, str) else self.layers
        chosen = [self.model] if names is None else [selection.by_name(self.model, name) for name in names]
        found: dict[Variable, Linear] = {}
        for owner in chosen:
            inside = [one for layer in walk(owner) for one in _matrices_of(layer)]
            if not (usable := [one for one in inside if one.weight.trainable and fits_blocks(one.shape)]):
                raise ArgumentError(
                    f"BlockPruning finds nothing to prune in {title_of(owner)}. It needs a "
                    "trainable Dense, Conv1D, Conv1DTranspose, GRU or LSTM matrix whose inputs are a multiple of "
                    f"{BLOCK_INPUTS} and whose outputs are a multiple of {BLOCK_OUTPUTS}."
                )
            found |= {one.weight: one for one in usable}
        self._pruned = [_Pruned(matrix) for matrix in found.values()]
        self._round = self._epoch = 0
        self._has_trained = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # From epoch 0, whatever `initial_epoch` is, so that a resumed run goes on where it was.
        steps, epochs = self.params["steps"], self.params["epochs"]
        done = (self._epoch * steps + batch + 1) / (epochs * steps) if steps else self._epoch / epochs
        progress = 1 if done >= self.end else max(done - self.start, 0) / (self.end - self.start or 1)
        self._has_trained = True
        self._prune(math.floor(_ROUNDS * progress))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs["density"] = self._reached()

    def on_train_end(self, logs: Any = None) -> None:
        if not self._has_trained:
            return
        if self._is_first_rank and self._round < _ROUNDS and self.density < 1:
            warn(f"`fit` ended before BlockPruning reached the density {self.density:g}. It is {self._reached():.2g}.")
        if self._is_first_rank and any(one.has_regrown() for one in self._pruned):
            warn(
                "Weights from before the end of pruning were restored, and BlockPruning has zeroed their blocks again. "
                "Give EarlyStopping a `start_from_epoch` after the pruning's `end`."
            )
        self._prune(self._round)

    def _reached(self) -> float:
        return sum(int(one.kept.sum()) for one in self._pruned) / sum(one.kept.size for one in self._pruned)

    def _prune(self, round_: int) -> None:
        for one in self._pruned:
            if round_ > self._round and one.matrix.weight.trainable:
                one.thin_to(self.density + (1 - self.density) * (1 - round_ / _ROUNDS) ** 3)
            # After every step, because momentum moves a weight that is zero.
            one.apply()
        self._round = round_
