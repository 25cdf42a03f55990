"""The steps that run a model outside `predict`: as a stream, as C and as ONNX.

Only a refusal that ggnet makes on purpose is a SKIP. Any other error is left to end the step.
"""

import contextlib
import functools
import importlib.util
import itertools
import math
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggnet.backend.process import LOCK
from ggnet.base import children, tree
from ggnet.diagnostics import c_driver
from ggnet.diagnostics.steps import VULKAN_TOLERANCE, Bench, Outcome, difference, judge
from ggnet.errors import ArgumentError
from ggnet.export import export_c, export_onnx
from ggnet.export.subject import Unexportable
from ggnet.graph.tensor import Array
from ggnet.models import Model
from ggnet.networks import prediction
from ggnet.networks.preprocessor import complete_inputs, refuse_host_layers
from ggnet.networks.runtime import signature_of
from ggnet.streaming.plan import NoSequence, Unstreamable
from ggnet.streaming.stream import Stream

#: As the exports promise. A fit of `gg.dnn` bends sharply at its knots, which magnifies the rounding of its columns.
TOLERANCE, TABLE_TOLERANCE = 1e-5, 1e-4
#: A compiler needs about a gigabyte for so many.
MOST_WEIGHTS_IN_C = 5_000_000
Step = Callable[[Bench], Outcome]


class _DoesNotApply(Exception):
    """The model is of a kind that the step cannot check."""


def _skipping(step: Step) -> Step:
    @functools.wraps(step)
    def run(bench: Bench) -> Outcome:
        try:
            if not bench.case.predicts:
                raise _DoesNotApply("the model cannot predict on the data that its own steps take")
            return step(bench)
        except (_DoesNotApply, NoSequence, Unstreamable, Unexportable) as refusal:
            reason = "no input has a time axis" if isinstance(refusal, NoSequence) else str(refusal)
        if step.__name__ in bench.case.must_run:
            return Outcome("FAIL", math.nan, f"the step applies to this architecture, but: {reason}")
        return Outcome("SKIP", None, reason)

    return run


def _require_only_network(model: Model, what: str) -> None:
    try:
        refuse_host_layers(model, what)
    except ArgumentError as refusal:
        raise _DoesNotApply(refusal) from None


def _trained(bench: Bench) -> Model:
    """Trained, so that no weight is left at a value that would hide a fault, as a bias of 0 does."""
    # The export refuses such weights, and that must not pass for a reason to skip.
    if not all(np.isfinite(weight).all() for weight in bench.trained.get_weights()):
        raise FloatingPointError("a weight holds NaN or infinity")
    return bench.trained


def _inputs(bench: Bench) -> list[Array]:
    """Those of the first batch, in the order of the model's."""
    arrays = prediction.checked_inputs(bench.case.model, bench.batch()[0], keeps_types=True)
    return [getattr(x, "strings", x) for x in arrays.values()]


def _compared(bench: Bench, what: str, pairs: Mapping[str, tuple[Sequence[Any], Sequence[Array]]]) -> Outcome:
    """Each pair has what was found, and what `predict` gives. Each output is judged on its own scale."""
    errors = {}
    for name, (found, expected) in pairs.items():
        if (shapes := list(map(np.shape, found))) != (wanted := [y.shape for y in expected]):
            return Outcome("FAIL", math.nan, f"{name}: the outputs have the shapes {shapes}, and predict's {wanted}")
        # One row's output may be near 0 by chance, so the scale is that of the whole batch.
        outputs = zip(found, expected, bench.answers, strict=True)
        errors[name] = float(np.max([difference([a, whole], [b, whole]) for a, b, whole in outputs]))
    tolerance = (
        TABLE_TOLERANCE if bench.case.table else TOLERANCE if bench.trained.backend == "cpu" else VULKAN_TOLERANCE
    )
    each = ", ".join(f"{name} {error:.2g}" for name, error in errors.items())
    return judge(float(np.max([*errors.values()])), tolerance, f"{each}; at most" if len(errors) > 1 else what)


class _Chunked(Stream):
    def length_of(self, x: Sequence[Array]) -> int:
        length, *others = {one.shape[1] for one in itertools.compress(x, self._plan.is_sequence)}
        if others:
            raise _DoesNotApply("the sequences differ in length, and a stream takes as many steps of each")
        if not all(one.holds(length) for one in self._plan.alignments):
            raise _DoesNotApply(f'with strides and "same" padding, a sequence cannot end after these {length} steps')
        return int(length)

    def joined(self, x: Sequence[Array], cuts: Sequence[int]) -> list[Any]:
        """Each output, from the chunks between the cuts and from `flush`."""
        plan, results = self._plan, []
        for first, end in itertools.pairwise(cuts):
            chunk = [one[:, first:end] if is_timed else one for one, is_timed in zip(x, plan.is_sequence, strict=True)]
            results.append(self.feed(dict(zip(signature_of(self._model).input_names, chunk, strict=True))))
        by_output = zip(*map(tree.leaves, [*results, self.flush()]), strict=True)
        return [
            np.concatenate(parts, 1)
            if plan.is_sequence_of(y)
            else next((x for x in parts[::-1] if x is not None), None)
            for y, parts in zip(plan.outputs, by_output, strict=True)
        ]


@_skipping
def stream(bench: Bench) -> Outcome:
    _require_only_network(bench.case.model, "A stream")
    if bench.case.table:
        raise _DoesNotApply("the rows of a data frame have no time axis")
    x = _inputs(bench)
    chunked = _Chunked(_trained(bench), len(x[0]))
    length = chunked.length_of(x)
    cuts = sorted({0, length // 2, length // 2 + 1, length})
    sizes = f"in chunks of {', '.join(map(str, np.diff(cuts)))} steps"
    return _compared(bench, f"{sizes}, predictions differ by", {sizes: (chunked.joined(x, cuts), bench.answers)})


def _output_of(who: str, command: Sequence[str | Path], folder: Path, data: bytes = b"") -> bytes:
    environment = os.environ | dict.fromkeys(("TMPDIR", "TMP"), str(folder))
    done = subprocess.run(command, input=data, capture_output=True, cwd=folder, env=environment)
    if done.returncode:
        first_error = next((line for line in done.stderr.splitlines() if b"error" in line), done.stderr)
        raise ChildProcessError(f"{who}: {children.cause_of_death(done.returncode, first_error)}")
    return done.stdout


class _Program(c_driver.Driver):
    def __init__(self, folder: Path, compiler: Sequence[str]) -> None:
        super().__init__(folder, "net")
        self._path = folder.absolute() / "main.exe"
        (folder / "main.c").write_text(c_driver.main_for([self]))
        _output_of(compiler[0], [*compiler, "-std=c99", "-O0", "main.c", "net.c", "-lm", "-o", self._path], folder)

    def run(self, arguments: Sequence[str], data: bytes) -> bytes:
        return _output_of("the compiled model", [self._path, *arguments], self._path.parent, data)


def _export_c(bench: Bench, x: Sequence[Array]) -> None:
    with bench.whole(_trained(bench)) as model:
        try:
            export_c(model, bench.folder, "net")
        except Unexportable:
            # Attention at a free length needs a window. One as long as the sequences leaves nothing out.
            specs = signature_of(model).input_specs
            for length in [one.shape[1] for one, spec in zip(x, specs, strict=False) if spec.shape[1:2] == (None,)][:1]:
                with contextlib.suppress(Unexportable):
                    export_c(model, bench.folder, "net", window=length)
                    return
            raise


@_skipping
def c(bench: Bench) -> Outcome:
    _require_only_network(bench.case.model, "export_c")
    if not (compiler := c_driver.compiler()):
        return Outcome("SKIP", None, "no C compiler was found. Install one, or name it in the variable CC")
    if (size := bench.case.model.count_params()) > MOST_WEIGHTS_IN_C:
        raise _DoesNotApply(f"{size:,} weights would take too long to compile; the step takes {MOST_WEIGHTS_IN_C:,}")
    if table := bench.case.table:
        from ggnet.diagnostics import raw_rows
    _export_c(bench, x := raw_rows.for_c(*table) if table else _inputs(bench))
    program, expected = _Program(bench.folder, compiler), [y.reshape(len(y), -1) for y in bench.answers]
    ways = {"whole": False} | ({"frame by frame": True} if program.has_frame else {})
    try:
        pairs = {name: (program.predict(x, by_frames), expected) for name, by_frames in ways.items()}
    except c_driver.Rejected as code:
        if str(code) == "BAD_LENGTH" and program.takes_length:
            _Chunked(bench.trained).length_of(x)
        return Outcome("FAIL", math.nan, f"the C code gave the error {code} for data that predict takes")
    return _compared(bench, "predictions differ by", pairs)


def _onnx_runner(path: Path) -> Callable[[Sequence[Array]], list[Array]]:
    """After ONNX's own checker has passed the file."""
    # Or it may keep records of its use in the home folder.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnx
    import onnxruntime  # type: ignore[import-not-found, import-untyped, unused-ignore]

    from ggnet.export.onnx.builder import text

    onnx.checker.check_model(path, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])

    def typed(values: Array, kind: str) -> Array:
        if kind == "string":
            return np.asarray(np.frompyfunc(text, 1, 1)(values))
        return np.asarray(values, "float32" if kind == "float" else kind)

    def run(x: Sequence[Array]) -> list[Array]:
        pairs = zip(session.get_inputs(), x, strict=True)
        return list(session.run(None, {to.name: typed(y, to.type.removeprefix("tensor(")[:-1]) for to, y in pairs}))

    return run


def _draws_noise(bench: Bench) -> bool:
    arrays = prediction.input_arrays(bench.trained, complete_inputs(bench.trained, bench.batch()[0])).values()
    with LOCK:
        shapes = tuple(getattr(x, "row_shape", x.shape[1:]) for x in arrays)
        return prediction.predictor(bench.trained, shapes, len(next(iter(arrays)))).is_random


@_skipping
def onnx(bench: Bench) -> Outcome:
    if missing := [name for name in ("onnx", "onnxruntime") if not importlib.util.find_spec(name)]:
        return Outcome("SKIP", None, f"it needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    with bench.whole(_trained(bench)) as model:
        export_onnx(model, path := bench.folder / "model.onnx")
    if table := bench.case.table:
        from ggnet.diagnostics import raw_rows
    run, x = _onnx_runner(path), raw_rows.for_onnx(*table) if table else _inputs(bench)
    pairs = {f"batch of {len(x[0])}": (run(x), bench.answers)}
    pairs["batch of 1"] = run([one[:1] for one in x]), bench.answers_of(bench.trained, 1)
    for found, expected in pairs.values() if not table else ():
        if (types := [str(y.dtype) for y in found]) != (wanted := [str(y.dtype) for y in expected]):
            return Outcome("FAIL", math.nan, f"the outputs have the types {types}, and predict's {wanted}")
    if _draws_noise(bench):
        raise _DoesNotApply("the file is valid and runs, but the model draws random numbers, so they cannot agree")
    return _compared(bench, "predictions differ by", pairs)


STEPS: dict[str, Step] = {step.__name__: step for step in (stream, c, onnx)}
