"""The steps that train. None changes a model that another uses, so none depends on another having passed."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from ggnet import optimizers
from ggnet.backend.packed import types
from ggnet.base import tree
from ggnet.base.codec import Encoder
from ggnet.diagnostics.cases import BATCH_SIZE, Case, restart_states
from ggnet.graph.tensor import Array
from ggnet.layers.recurrent import Looping
from ggnet.layers.structure import quantizable, weights_by_name
from ggnet.models import Model, load_model
from ggnet.networks import packing, parts
from ggnet.networks.objective import objective_of
from ggnet.networks.preprocessor import preprocessor_of, set_preprocessor
from ggnet.networks.runtime import runtime_of
from ggnet.quant.importance import importance
from ggnet.quant.quantizing import pack
from ggnet.random import SeedGenerator
from ggnet.training.trainer import Trainer, losses_and_gradients

LOAD_TOLERANCE, VULKAN_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4, 1e-2
#: Four bits give a weight matrix an error near 0.1. The CPU rounds what it multiplies to eight.
WEIGHT_TOLERANCE, QUANTIZED_TOLERANCE = 0.25, 0.05


class Outcome(NamedTuple):
    status: str
    value: float | None
    detail: str


@dataclass
class Bench:
    """What the steps of one case work with."""

    case: Case
    backend: str
    folder: Path

    def model(self, optimizer: Any = None, backend: str | None = None) -> Model:
        model = copy.deepcopy(self.case.model).to(backend or self.backend)
        return model if optimizer is None else self.compiled(model, optimizer)

    @staticmethod
    def compiled(model: Model, optimizer: Any) -> Model:
        if arguments := objective_of(model).arguments:
            args, kwargs = tree.transform(
                lambda x: copy.deepcopy(optimizers.get(optimizer)) if isinstance(x, optimizers.Optimizer) else x,
                arguments,
            )
            model.compile(*args, **kwargs)
        else:
            # A subclass that only draws its layers may have a `compile` with other arguments.
            Model.compile(model, optimizer, **objective_of(model).settings)
        return model

    def train(self, model: Model, epochs: int) -> Model:
        model.fit(self.case.x, self.case.y, BATCH_SIZE, epochs, verbose=0)
        return model

    def predict(self, model: Model) -> list[Array]:
        """It changes no state. For a model that cannot predict, the logs of one step stand in."""
        if not self.case.predicts:
            x, y = self.batch()
            logs = copy.deepcopy(model).fit(x, y, BATCH_SIZE, shuffle=False, verbose=0).history
            return list(map(np.array, logs.values()))
        with parts.keeping(model):
            return tree.leaves(model.predict(self.case.x, BATCH_SIZE, verbose=0))

    @functools.cached_property
    def trained(self) -> Model:
        """For two epochs. It is shared, since to trace a copy takes most of a step's time, and so is only read."""
        return self.train(self.model(), 2)

    @functools.cached_property
    def _trained_file(self) -> Path:
        self.trained.save(path := self.folder / "trained.gguf")
        return path

    def loaded(self) -> Model:
        """The trained model, from its file."""
        return load_model(self._trained_file, self.custom_objects(self.trained), backend=self.backend)

    @contextlib.contextmanager
    def whole(self, model: Model) -> Iterator[Model]:
        """Meanwhile a model of a table reads data frames again, and stateful layers are at their first state."""
        before = preprocessor_of(model)
        with parts.keeping(model):
            set_preprocessor(model, self.case.table.reading if self.case.table else before)
            restart_states(model)
            try:
                yield model
            finally:
                set_preprocessor(model, before)

    def answers_of(self, model: Model, rows: int = BATCH_SIZE) -> list[Array]:
        """What a user's `predict` gives for the first rows."""
        with self.whole(model):
            if self.case.table:
                return [np.asarray(model.predict(self.case.table.frame.iloc[:rows], verbose=0), float)]
            return tree.leaves(model.predict(self.batch(slice(rows))[0], BATCH_SIZE, verbose=0))

    @functools.cached_property
    def answers(self) -> list[Array]:
        return self.answers_of(self.trained)

    def reloaded(self, model: Model) -> Model:
        model.save(self.folder / "model.gguf")
        return load_model(self.folder / "model.gguf", self.custom_objects(model), backend=self.backend)

    @staticmethod
    def custom_objects(model: Model) -> dict[str, Any]:
        encode = Encoder()
        encode([model, model.optimizer, objective_of(model).settings, objective_of(model).arguments])
        encode(parts.inner_optimizers(model))
        return encode.custom_objects

    def batch(self, rows: slice = slice(BATCH_SIZE)) -> Any:
        return tree.transform(lambda array: array if array is None else array[rows], (self.case.x, self.case.y))


def difference(ours: Any, theirs: Any) -> float:
    """`max|a - b| / max|b|` over all arrays together; NaN if either holds one."""
    a, b = (np.concatenate([np.zeros(1), *map(np.ravel, tree.leaves(arrays))]) for arrays in (ours, theirs))
    return float(np.abs(a - b).max() / (np.abs(b).max() or 1))


def judge(value: float, tolerance: float, what: str) -> Outcome:
    return Outcome("PASS" if value <= tolerance else "FAIL", value, f"{what} {value:.2g} (limit {tolerance:g})")


_NOTHING_TO_TRAIN = Outcome("SKIP", None, "the model has no trainable weights")


def fit(bench: Bench) -> Outcome:
    def losses(model: Model) -> list[float]:
        # In training mode and always with the same noise and states, so that only the weights differ.
        random, runtime_of(model).random = runtime_of(model).random, copy.copy(runtime_of(bench.case.model).random)
        batches = map(bench.batch, (slice(BATCH_SIZE), slice(-BATCH_SIZE, None)))
        with parts.keeping(model, SeedGenerator | Looping):
            parts.set_states(model, parts.states_of(bench.case.model, SeedGenerator | Looping))
            by_batch = [[value for value, _ in losses_and_gradients(Trainer(model), *batch)] for batch in batches]
        runtime_of(model).random = random
        return np.mean(by_batch, 0).tolist()  # type: ignore[no-any-return]

    # A model that has converged needs small steps to get any lower.
    for rate in (1e-3, 1e-5):
        model = bench.model(optimizers.Adam(rate))
        before, after = losses(model), losses(bench.train(model, 5))
        if after < before:
            break
    if not all(np.isfinite(output).all() for output in bench.predict(model)):
        return Outcome("FAIL", math.nan, "the predictions are not finite")
    if not model.trainable_weights:
        return _NOTHING_TO_TRAIN
    if len(before) != 1:
        moved = difference(model.get_weights(), bench.case.model.get_weights())
        return Outcome(
            "PASS" if moved > 0 else "FAIL", moved, f"{len(before)} losses; the weights moved by {moved:.2g}"
        )
    return Outcome("PASS" if after < before else "FAIL", after[0], f"loss {before[0]:.6g} -> {after[0]:.6g}")


def load(bench: Bench) -> Outcome:
    model = bench.trained
    errors = [difference(bench.predict(bench.loaded()), bench.predict(model))]
    if bench.case.table:
        with bench.whole(model):
            loaded = bench.reloaded(model)
        errors.append(difference(np.asarray(loaded.predict(bench.case.table.frame, verbose=0)), bench.answers))
    return judge(float(np.max(errors)), LOAD_TOLERANCE, "predictions differ by")


def trainer(bench: Bench) -> Outcome:
    model, expected = bench.loaded(), bench.predict(bench.trained)
    # Adam moves the weights in every step. But where a step stands in for the predictions, it must stay the same.
    with Trainer(bench.compiled(model, "adam") if bench.case.predicts else model, BATCH_SIZE) as live:
        snapshot = live.snapshot()
        before = bench.predict(snapshot)
        error = float(
            np.max([difference(bench.predict(cast(Model, live.model)), expected), difference(before, expected)])
        )
        for _ in range(3):
            live.step(*bench.batch())
    if drift := difference(bench.predict(snapshot), before):
        return Outcome("FAIL", drift, f"the snapshot moved by {drift:.2g} as training went on")
    return judge(error, LOAD_TOLERANCE, "the snapshot stays put; predictions differ by")


def freeze(bench: Bench) -> Outcome:
    if not (part := bench.case.frozen):
        return _NOTHING_TO_TRAIN
    # With momentum and decay already at work, which must stop too.
    model = bench.train(bench.model("adamw"), 1)
    before, gradients = model.named_weights(), Trainer(model).gradients(*bench.batch())
    if part.endswith("/"):
        model.freeze(prefix=part)
    else:
        model.freeze(part)
    after = bench.train(model, 2).named_weights()
    changes = {name: float(np.abs(after[name] - value).max()) for name, value in before.items()}
    frozen = [name for name in changes if name.startswith(f"{part.rstrip('/')}/")]
    for name in frozen:
        if changes[name] != 0:
            return Outcome("FAIL", changes[name], f"the frozen {name!r} moved by {changes[name]:.2g}")
    others = [name for name, g in gradients.items() if name not in frozen and np.abs(g).max() > 1e-6]
    for name in others:
        if not changes[name] > 0:
            return Outcome("FAIL", changes[name], f"{name!r} is not frozen, but moved by {changes[name]:.2g}")
    return Outcome("PASS", 0.0, f"{len(frozen)} frozen weights are identical, {len(others)} others moved")


def resume(bench: Bench) -> Outcome:
    whole = bench.train(bench.model(), 4)
    resumed = bench.train(bench.loaded(), 2)
    return judge(difference(resumed.get_weights(), whole.get_weights()), 0, "weights differ by")


def _finite_difference_errors(model: Model, batch: Any, names: Iterable[str]) -> dict[str, float]:
    live, weights, generator = Trainer(model), weights_by_name(model), np.random.default_rng(0)
    loss, gradients = losses_and_gradients(live, *batch)[0]
    # Rounding swamps a gradient that is tiny beside the others or beside the loss, so it is judged on their scale.
    whole = math.hypot(*(float(np.linalg.norm(g)) for g in gradients.values()))
    least_scale = max(0.02 * whole, 0.005 * abs(loss), 1e-12)

    def error_of(name: str) -> float:
        value, g = weights[name].numpy(), gradients[name].astype(float)
        norm = float(np.linalg.norm(g))
        # Half along the gradient, to test its size, and half at random, to find what it lacks.
        random = generator.normal(size=g.shape)
        direction = g / (norm or 1) + math.copysign(1, np.vdot(random, g)) * random / np.linalg.norm(random)
        best = math.inf
        # A long step may cross a kink and a short one drowns in rounding; a right gradient fits at some length.
        for step in (3e-3, 1e-3, 1e-2, 3e-4, 1e-4):
            sides = []
            for sign in (1, -1):
                weights[name].assign(value + sign * step * direction)
                sides.append(losses_and_gradients(live, *batch)[0][0])
            miss = abs((sides[0] - sides[1]) / (2 * step) - float(np.vdot(g, direction)))
            if (best := min(best, miss / max(norm, least_scale))) <= GRADIENT_TOLERANCE / 4:
                break
        weights[name].assign(value)
        return best

    return {name: error_of(name) if math.isfinite(whole) else math.inf for name in names}


def gradient(bench: Bench) -> Outcome:
    model = bench.model()
    if not model.trainable_weights:
        return _NOTHING_TO_TRAIN
    # Of several losses, only the first is taken before any weight has moved.
    if not (found := losses_and_gradients(Trainer(model), *bench.batch())):
        return Outcome("SKIP", None, "the step takes no gradient by weights outside a loop or a branch")
    errors = dict.fromkeys(found[0][1], math.inf)
    # One batch may sit right on a ReLU's kink, where there is no slope. A wrong gradient is wrong on both.
    for rows in (slice(BATCH_SIZE), slice(-BATCH_SIZE, None)):
        doubtful = [name for name, error in errors.items() if error > GRADIENT_TOLERANCE]
        errors |= _finite_difference_errors(model, bench.batch(rows), doubtful)
    worst = max(errors, key=errors.__getitem__)
    return judge(errors[worst], GRADIENT_TOLERANCE, f"finite differences of {worst!r} differ by")


def quantize(bench: Bench) -> Outcome:
    model = bench.model()
    matrices = quantizable(model)
    if not matrices:
        return Outcome("SKIP", None, "the model has no weight matrix")
    guide: Any = importance(model, bench.batch()[0], BATCH_SIZE, verbose=0) if bench.case.predicts else {}
    # `gg.quantize` would hold rows this short as f16, and leave the blocks untried.
    for name, weight in weights_by_name(model).items():
        if weight in matrices:
            packing.hold(weight, packed := pack(weight.numpy(), matrices[weight], types()["q4_0"], guide.get(name)))
            if not packed.error <= WEIGHT_TOLERANCE:
                return judge(packed.error, WEIGHT_TOLERANCE, f"in q4_0, {name!r} differs by")
    packing.freeze_quantized(model)
    predictions, loaded = bench.predict(model), bench.reloaded(model)
    if drift := difference(loaded.get_weights(), model.get_weights()):
        return Outcome("FAIL", drift, f"the reloaded weights differ by {drift:.2g}")
    # Where a step stands in for the predictions, both must train the same weights.
    for ours, theirs in zip(loaded.dequantize().weights, model.weights, strict=True):
        ours.trainable = theirs.trainable
    error = difference(predictions, bench.predict(loaded))
    return judge(error, QUANTIZED_TOLERANCE, "in q4_0 and dequantized, predictions differ by")


def vulkan(bench: Bench) -> Outcome:
    """`bench.backend` is the Vulkan device."""
    results = []
    for backend in (bench.backend, "cpu"):
        model = bench.model(optimizers.SGD(0.01, momentum=0.9), backend)
        predictions, live = bench.predict(model), Trainer(model)
        gradients = live.gradients(*bench.batch())
        for _ in range(5):
            live.step(*bench.batch())
        results.append((predictions, gradients, model.get_weights()))
    errors = [difference(ours, theirs) for ours, theirs in zip(*results, strict=True)]
    parts = ", ".join(
        f"{name} {error:.2g}" for name, error in zip(("predictions", "gradients", "weights"), errors, strict=True)
    )
    return judge(float(np.max(errors)), VULKAN_TOLERANCE, f"{parts}; at most")


STEPS: dict[str, Callable[[Bench], Outcome]] = {
    step.__name__: step for step in (fit, load, trainer, freeze, resume, gradient, quantize, vulkan)
}
