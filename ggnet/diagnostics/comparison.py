"""`gg.parity`: each section of a recording on two backends, from the same values."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggnet.backend import devices
from ggnet.backend.devices import CPU, Device
from ggnet.backend.process import LOCK, Process, configure
from ggnet.base import checks, seeds
from ggnet.base.warning import warn
from ggnet.diagnostics.recording import LOSS, Recording
from ggnet.diagnostics.sections import BACKWARD, Section, Values, scope_of
from ggnet.diagnostics.steps import QUANTIZED_TOLERANCE, VULKAN_TOLERANCE
from ggnet.errors import ArgumentError, BackendError, OutOfMemoryError
from ggnet.graph.dtypes import FLOAT
from ggnet.graph.tensor import Array, Tensor
from ggnet.graph.variable import Variable
from ggnet.layers.structure import sublayers_of, walk, weights_by_name
from ggnet.models import Model
from ggnet.networks.network import a_model
from ggnet.networks.prediction import batch_size_of
from ggnet.tabular.routing import Given

_EPSILON = 2.0**-23
#: A result is mostly cancellation if the last bit of its inputs moves it by this part of its size.
_CANCELLED = 1e-5
#: A move by this part of the inputs' size is no rounding: a tie or a comparison has flipped.
_JUMP = 1e-3
_STATUSES = "PASS", "FAIL", "ERROR"


class Row(NamedTuple):
    layer: str
    quantity: str
    error: float
    status: str


def _size(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)], dtype=float).max(initial=0))


def _distance(a: Array, b: Array) -> float:
    """Equal infinities agree, and NaN agrees with nothing."""
    differs = a != b
    return float(np.abs(a[differs].astype(float) - b[differs]).max(initial=0))


def _noise(run: Callable[[Values], Values], values: Values, inputs: Sequence[Tensor]) -> dict[Tensor, float]:
    """How far the last bit of these inputs moves each result."""

    def shaken() -> Values:
        return run({**values, **{x: values[x] * generator.normal(1, _EPSILON, x.shape) for x in inputs}})

    generator, results = np.random.default_rng(0), run(values)
    tries = [shaken() for _ in range(3 if inputs else 0)]
    return {y: max((_distance(one[y], results[y]) for one in tries), default=0) for y in results}


def _scales(scope: str, section: Section, run: Callable[[Values], Values], values: Values) -> dict[Tensor, float]:
    """The size of each result; or, where its terms cancel and leave only rounding, a tenth of that of the terms."""
    scales = {y: _size(value) for y, value in run(values).items()}
    floats = [x for x in section.given if x.dtype == FLOAT]
    if scope.removesuffix(BACKWARD) in (LOSS, ""):
        # The loss of a model that fits is what is left of that of predictions in the wrong places.
        generator = np.random.default_rng(0)
        mixed = {x: generator.permutation(values[x].ravel()).reshape(x.shape) for x in floats if x.inputs}
        scales = {y: max(scales[y], 0.1 * _size(value)) for y, value in run({**values, **mixed}).items()}
    # A layer is linear in its incoming gradients. In its other inputs it may jump, and whole numbers may be ids.
    incoming = [x for x in floats if scope_of(x).endswith(BACKWARD)]
    jump = _JUMP * max((_size(values[x]) for x in incoming or floats), default=0)
    linear = _noise(run, values, incoming)
    for y, moved in _noise(run, values, [x for x in floats if (values[x] != np.round(values[x])).any()]).items():
        if (noise := max(linear[y], moved if moved < jump else 0)) > _CANCELLED * scales[y]:
            scales[y] = 0.1 * noise / _EPSILON
    return scales


@contextlib.contextmanager
def _kernels(are_on: bool) -> Iterator[None]:
    before = Process.cpu_kernels
    configure(cpu_kernels=are_on)
    try:
        yield
    finally:
        configure(cpu_kernels=before)


def _judged(
    recording: Recording, scope: str, device: Device, others: Mapping[Any, Tensor], tolerance: float
) -> dict[Tensor, tuple[float, str]]:
    """The error and the status of each result of a section."""
    section, values = recording.sections[scope], recording.values
    with _kernels(Process.cpu_kernels and not device.is_cpu):
        reference = section.on(CPU, recording.position, others)
        expected, scales = reference(values), _scales(scope, section, reference, values)
    try:
        with _kernels(True) if device.is_cpu else contextlib.nullcontext():
            found = section.on(device, recording.position, others)(values)
    except (BackendError, OutOfMemoryError) as error:
        warn(f"parity: {scope or 'the step'} did not run. {error}")
        return dict.fromkeys(section.results, (math.nan, "ERROR"))
    errors = {y: _distance(found[y], expected[y]) / (scales[y] or 1) for y in section.results}
    return {
        y: (error, "PASS" if error <= tolerance else "ERROR" if np.isnan(expected[y]).any() else "FAIL")
        for y, error in errors.items()
    }


def _label(recording: Recording, scope: str) -> str:
    return scope.removesuffix(BACKWARD).removeprefix(f"{recording.model.name}/") or "(step)"


def _findings(recording: Recording, device: Device) -> Iterator[Row]:
    """One for each tensor, so a layer and a quantity may come more than once."""
    model = recording.model
    names = {weight: name.rpartition("/") for name, weight in weights_by_name(model).items()}
    # A layer has one path among the weights' names, but it may be called under another.
    labels = {layer: _label(recording, scope) for scope, layer in reversed(recording.calls.items())}
    by_path = {path[:-1]: labels[layer] for layer, path in walk(model).items() if layer in labels}
    titles: dict[Tensor, list[tuple[str, str]]] = {}
    for weight, y in recording.by_weight:
        path, _, name = names.get(weight, ("(step)", "", weight.name))
        title = by_path.get(path, path or model.name), f"{name} {'gradient' if weight.learned else 'update'}"
        titles.setdefault(y, []).append(title)
    for scope, layer in recording.calls.items():
        if scope not in recording.sections and not sublayers_of(layer):
            # It passes its input on.
            yield Row(_label(recording, scope), "output", 0.0, "PASS")
    for scope, section in recording.sections.items():
        label, quantity = _label(recording, scope), "input gradient" if scope.endswith(BACKWARD) else "output"
        # The backends round differently around packed weights, which would hide a small fault elsewhere.
        unpacked = {x: Variable.of(x.numpy()) for x in section.leaves() if isinstance(x, Variable) and x.packed}
        for y, verdict in _judged(recording, scope, device, unpacked, VULKAN_TOLERANCE).items():
            yield from (Row(*title, *verdict) for title in titles.get(y, [(label, quantity)]))
        if unpacked and not scope.endswith(BACKWARD):
            for verdict in _judged(recording, scope, device, {}, QUANTIZED_TOLERANCE).values():
                yield Row(label, "quantized output", *verdict)


def _in_order(recording: Recording, findings: Iterable[Row]) -> list[Row]:
    """The worst for each layer and quantity, with the layers as they end their calls."""
    worst: dict[tuple[str, str], Row] = {}
    for row in findings:
        rivals = row, worst.get(row[:2], row)
        worst[row[:2]] = max(rivals, key=lambda one: (_STATUSES.index(one.status), math.isnan(one.error), one.error))
    places = {_label(recording, scope): number for number, scope in enumerate(recording.calls)}

    def place(row: Row) -> tuple[Any, ...]:
        # A cell goes with the layer that loops over it.
        path = row.layer
        while path and path not in places:
            path = path.rpartition("/")[0]
        return places.get(path, len(places)), row.layer, not row.quantity.endswith("output"), row.quantity

    return sorted(worst.values(), key=place)


def compare(model: Model, given: Given, backend: str | None, batch_size: int | None) -> list[Row]:
    checks.checked("parity", "model", model, a_model)
    if backend is not None and devices.check_name(backend) == "auto":
        raise ArgumentError('parity: `backend` must be "vulkan", "vulkan:N" or "cpu": "auto" may be the CPU itself.')
    size = batch_size_of("parity", batch_size)
    # A copy that is not built yet must not draw its weights from the program's seeds.
    with LOCK, seeds.using(0):
        device = devices.choose(backend or (model.backend if model.backend != "cpu" else "vulkan"))
        recording = Recording.of(copy.deepcopy(model).to("cpu"), given, size)
        return _in_order(recording, _findings(recording, device))


def first_to_diverge(rows: Iterable[Row]) -> str | None:
    return next((row.layer for row in rows if row.status != "PASS"), None)
