"""Takes one script through fit, save, load and predict on each path, and judges what comes out."""

import traceback
from typing import NamedTuple

import numpy as np

import ggnet as gg
from ggnet.base import tree
from ggnet.layers.structure import walk
from tests.fuzz import scripts
from tests.fuzz.networks import new_scope

PATHS = "tuned", "portable", "vulkan"
#: Of an array's largest value, or of 1 if that is more.
TOLERANCE = 1e-5
#: A nudge changes weights and inputs by about this fraction: a few steps of float32. Zeros stay zeros.
NUDGE, MOST_NUDGES = 3e-7, 8
#: A gap is put down to rounding if a nudge moves the same array by at least this part of it.
EXPLAINED = 1 / 4


class Verdict(NamedTuple):
    #: "agreed", "ill-conditioned", the name of the error that all paths raised, or "FAILED".
    outcome: str
    detail: str = ""
    has_mistake: bool = False
    layers: tuple = ()


class Result(NamedTuple):
    error: str = ""
    message: str = ""
    arrays: dict = {}  # noqa: RUF012
    layers: tuple = ()


def predicted_shape(model, x, index):
    return tree.leaves(model.predict(x, verbose=0))[index].shape


def _nudge(scope, seed):
    generator, model = np.random.default_rng(seed), scope["model"]

    def nudged(x):
        is_float = isinstance(x, np.ndarray) and x.dtype.kind == "f"
        return np.asarray(x * (1 + NUDGE * generator.normal(size=x.shape)), x.dtype) if is_float else x

    if not model.built:
        model.predict(scope["x"], verbose=0)
    model.set_weights(map(nudged, model.get_weights()))
    scope["x"] = tree.transform(nudged, scope["x"])


def _reloaded(model, file, backend):
    try:
        model.save(file)
        return gg.load_model(file, backend=backend)
    except gg.errors.FileFormatError as error:
        raise AssertionError("ggnet cannot read the file that it wrote.") from error


def run(script, path, file, nudge=None):
    backend = "vulkan" if path == "vulkan" else "cpu"
    gg.configure(cpu_kernels=path == "tuned")
    gg.utils.clear_session()
    gg.utils.set_random_seed(0)
    scope = new_scope() | {"backend": backend, "values": scripts.values, "predicted_shape": predicted_shape}
    try:
        exec(script.setup, scope)
        if nudge is not None:
            _nudge(scope, nudge)
        exec(script.fit, scope)
        model = scope["model"]
        loaded = _reloaded(model, file, backend)
        predictions = tree.leaves(loaded.predict(scope["x"], verbose=0))
    except gg.GgnetError as error:
        return Result(type(error).__name__, str(error))
    assert model.backend.startswith(backend) and loaded.backend == model.backend
    weights = loaded.named_weights()
    np.testing.assert_equal(list(weights.values()), model.get_weights(), "Loading changed the weights.")
    assert all(np.isfinite(x).all() for x in weights.values()), "A weight is not finite."
    if path == "tuned":
        # What a file holds is the same on every path, so one is enough.
        original = tree.leaves(model.predict(scope["x"], verbose=0))
        np.testing.assert_equal(predictions, original, "Loading changed the predictions.")
    arrays = weights | scope["history"].history | {f"output {index}": y for index, y in enumerate(predictions)}
    return Result(arrays=arrays, layers=tuple({type(layer).__name__ for layer in walk(model)}))


def _gap(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    if a.shape != b.shape or np.isfinite(a).all() != np.isfinite(b).all():
        return np.inf
    # Both must overflow or neither, but NaN spreads further where a mask multiplies than where it selects.
    finite = np.isfinite(a) & np.isfinite(b)
    return np.abs(a[finite] - b[finite]).max(initial=0) / np.abs(a[finite]).max(initial=1)


def gaps(a, b):
    """By the name of each array."""
    if a.error != b.error or a.arrays.keys() != b.arrays.keys():
        return {"outcome": np.inf}
    return {name: _gap(a.arrays[name], b.arrays[name]) for name in a.arrays}


def _unexplained(script, results, file, wide):
    """Those of the `wide` gaps between two paths that neither's own sensitivity accounts for."""
    for path, result in results.items():
        # Or a path that read stray memory would pass as sensitive.
        assert not any(gaps(result, run(script, path, file)).values()), f"The {path} path does not repeat itself."
    for nudge in range(MOST_NUDGES):
        for path, result in results.items():
            moved = gaps(result, run(script, path, file, nudge))
            wide = {name: gap for name, gap in wide.items() if moved.get(name, 0) < EXPLAINED * gap}
            if not wide:
                return wide
    return wide


def compare(script, paths, file):
    results = {path: run(script, path, file) for path in paths}
    first = results[paths[0]]
    verdict = Verdict(first.error or "agreed", first.message, layers=first.layers)
    for path in paths[1:]:
        if wide := {name: gap for name, gap in gaps(first, results[path]).items() if gap > TOLERANCE}:
            pair = {name: results[name] for name in (paths[0], path)}
            if wide := _unexplained(script, pair, file, wide):
                errors = [f"{name}: {x.error}: {x.message}" for name, x in pair.items() if x.error]
                sizes = ", ".join(f"{name} by {gap:.2g}" for name, gap in wide.items())
                return Verdict("FAILED", "\n".join([f"{paths[0]} and {path} differ in {sizes}", *errors]))
            verdict = Verdict("ill-conditioned")
    return verdict


def judge(seed, paths, file):
    try:
        script = scripts.script(seed)
        return compare(script, paths, file)._replace(has_mistake=script.has_mistake)
    except Exception:
        return Verdict("FAILED", traceback.format_exc(-4))
