"""All that ggnet keeps on a model beside its layers: its device, its functions, and its training."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ggnet.backend import devices
from ggnet.backend.devices import Device
from ggnet.backend.memory import device_of, place
from ggnet.base.configurable import overridden
from ggnet.base.warning import warn
from ggnet.base.watching import Edits, Opaque, Watched, notice_changes, runs_users_code, settings_mark, survey
from ggnet.errors import BackendError, OutOfMemoryError, StateError
from ggnet.graph.noise import EDITION, Position, of_edition
from ggnet.graph.variable import Variable
from ggnet.layers.layer import Layer
from ggnet.layers.structure import host_types_of, title_of, walk
from ggnet.networks.topology import Signature, Topology, work_of
from ggnet.tracing.function import Cache, F

if TYPE_CHECKING:
    from ggnet.networks.network import Network

T = TypeVar("T")
_HOW_TO_BUILD = (
    "Call or fit it on data, or give its `build` a shape.",
    "Start it with gg.Input(shape), or give it data.",
)


@dataclass
class RandomState:
    """Dropout masks and shuffles are functions of these counters, so a run resumes exactly."""

    seed: int
    steps: int = 0
    epochs: int = 0
    #: Runs outside training that used dropout, as `layer(x, training=True)` makes them.
    draws: int = 0
    #: Of the hash that makes the noise.
    edition: int = EDITION

    def __setstate__(self, state: dict[str, int]) -> None:
        vars(self).update({"edition": 1} | state)

    def draw(self) -> Position:
        self.draws += 1
        return Position(self.seed, -self.draws)


class Runtime(Opaque):
    def __init__(self) -> None:
        self.random = RandomState(0)
        #: What `compile` chose: an `Objective`, a `MissingObjective` or None.
        self.objective: Any = None
        #: Change it with `set_preprocessor`.
        self.preprocessor: Any = None
        self.was_loaded = False
        #: A backend's name; None until one is asked for, when the model runs where its weights are.
        self.request: str | None = None
        self.functions = Cache()
        #: Where a step leaves its results for the update, by the variable they are for.
        self.staging: dict[Variable | None, Variable] = {}
        self._device: Device | None = None
        self._seen = -1
        self._variant = ""
        self._weights: list[Variable] = []
        self._penalties: list[Any] = []
        self._host_types: set[str] = set()
        #: What can change in place, with no assignment to say so.
        self._watched: list[Watched] = []
        self._watches_model = False
        #: Other objects that its functions have read, such as optimizers; and each one's mark when it was first met.
        self._others: weakref.WeakValueDictionary[int, Watched] = weakref.WeakValueDictionary()
        self._first_marks: dict[int, Any] = {}
        #: While `fit` is inside an epoch, whose metrics an `evaluate` must leave alone.
        self.is_in_epoch = False
        #: From a file: the states of parts that could not be made, so that saving again loses nothing.
        self.unclaimed: dict[str, Any] = {}
        #: For `formats`: what the last save found out, and what that holds for.
        self.rehearsed: tuple[Any, Any] = None, None

    def set_random(self, random: RandomState) -> None:
        # So that a trainer lets go of functions that make other noise.
        Edits.total += random.edition != self.random.edition
        self.random = random

    def forget(self) -> None:
        self.functions.clear()
        self.staging.clear()
        self._others.clear()

    def notice_changes(self, model: "Network") -> None:
        """Call it wherever a user's code may have run. `Edits.total` then counts all that it changed."""
        if (self._seen == Edits.total and not (self._watched or self._watches_model)) or Edits.traced() is not None:
            return
        for owner in (*self._watched, model) if self._watches_model else self._watched:
            notice_changes(owner)
        if self._seen != Edits.total:
            self._survey(model)

    def _survey(self, model: "Network") -> None:
        layers, self._weights = walk(model), model.weights
        penalties = [rule for x in self._weights for rule in (x.regularizer, x.constraint)]
        if list(map(id, penalties)) != list(map(id, self._penalties)) and any((*penalties, *self._penalties)):
            self._penalties, self.rehearsed = penalties, (None, None)
            self.functions.clear()
        pending, owners = [*self._others.values(), self.objective, *penalties, *layers], dict[int, Watched]()
        watched = []
        while pending:
            if isinstance(owner := pending.pop(), Watched) and id(owner) not in owners:
                owners[id(owner)], (needs_looks, others) = owner, survey(owner)
                watched += [owner] * (needs_looks and owner is not model)
                # A network inside a loss is none of the model's own layers.
                pending += [x for other in others for x in (walk(other) if isinstance(other, Layer) else [other])]
        self._host_types = {kind for layer in layers for kind in host_types_of(layer)}
        self._watched, self._watches_model = watched, runs_users_code(model)
        now = {key: settings_mark(owner) for key, owner in owners.items()}
        first = self._first_marks = {key: self._first_marks.get(key, mark) for key, mark in now.items()}
        marks = [x.trainable for x in layers], [x.trainable for x in self._weights]
        self._variant = repr((sorted((key, mark) for key, mark in now.items() if mark != first[key]), marks))
        self._seen = Edits.total

    def host_types(self, model: "Network") -> set[str]:
        """Those that the model's layers read on the host."""
        if self._seen == Edits.total and model.built:
            return self._host_types
        return {kind for layer in walk(model) for kind in host_types_of(layer)}

    def variant(self, model: "Network") -> str:
        """Differs whenever the model's graph would: after freezing, or a change to a layer or a loss."""
        self.notice_changes(model)
        return self._variant

    def _full_key(self, model: "Network", key: Hashable, device: Device) -> Hashable:
        return key, device, self.variant(model), self.random.edition

    def known_function(self, model: "Network", key: Hashable) -> Any:
        """What `function` would give, or None if it would have to build it."""
        return self.functions.find(self._full_key(model, key, self.device(model)))

    def function(self, model: "Network", key: Hashable, build: Callable[[Device], F]) -> F:
        """One of the model's functions. `key` need not tell what the device and the model's variant do."""

        def on(device: Device) -> F:
            def built() -> F:
                with of_edition(self.random.edition):
                    function = build(device)
                self._others.update(function.owners)
                self._seen = -1
                return function

            full_key = functools.partial(self._full_key, model, key, device)
            return self.functions.get(full_key(), built, full_key)

        return self.on_device(model, on)

    def on_device(self, model: "Network", prepare: Callable[[Device], T]) -> T:
        """`prepare` allocates or compiles, and runs nothing. If a GPU that "auto" chose refuses, the CPU takes over."""
        device = self.device(model)
        try:
            return prepare(device)
        except (OutOfMemoryError, BackendError) as error:
            if device.is_cpu or device is not self._device or self.request not in (None, "auto"):
                raise
            why = str(error).partition(" Use ")[0]
        try:
            self._move(model, devices.CPU)
            prepared = prepare(devices.CPU)
        except OutOfMemoryError:
            # A batch that fits nowhere is no reason to leave the GPU.
            with contextlib.suppress(OutOfMemoryError):
                self._move(model, device)
            raise
        warn(f'backend="auto" moves {title_of(model)} to the CPU. {why} model.to("auto") tries {device.name} again.')
        return prepared

    def _move(self, model: "Network", device: Device) -> None:
        self.functions.clear()
        place(model.weights, device)
        self._device = device
        # So that a trainer lets go of the functions that it holds.
        Edits.total += 1

    def select(self, backend: str) -> None:
        """A device that is named is started now, so that a missing one raises here."""
        device = None if devices.check_name(backend) == "auto" else devices.choose(backend)
        self.request, self._device = backend, device

    def device(self, model: "Network") -> Device:
        if self.request is None:
            if self._seen != Edits.total:
                self._survey(model)
            if self._weights and (device := device_of(self._weights[0])):
                return device
        if self._device is None:
            if not is_ready(model):
                return devices.CPU
            self._device = devices.choose("auto", work_of(model))
        return self._device

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.request,)


def runtime_of(model: "Network") -> Runtime:
    return model._runtime


def signature_of(model: "Network") -> Signature:
    if (signature := model._io_signature) is None:
        raise StateError(f"{title_of(model)} is not built yet. {_HOW_TO_BUILD[model._is_drawn]}")
    return signature


def known_signature(model: "Network") -> Signature | None:
    return model._io_signature


def is_drawn(layer: Layer) -> bool:
    """Whether it is a functional model or a Sequential."""
    return getattr(layer, "_is_drawn", False)


def is_ready(model: "Network") -> bool:
    """Whether it has its weights. A model with no `call` of its own has those of the models inside it."""
    return model.built or (not model._is_drawn and bool(model.weights))


def require_ready(model: "Network") -> None:
    if not is_ready(model):
        signature_of(model)


def has_own_steps(model: "Network") -> bool:
    return bool(overridden(type(model), "train_step", "test_step", "compute_loss", "compute_metrics"))


def wiring_of(model: "Network") -> Topology:
    """For what needs a model to be a graph of layers."""
    if not isinstance(signature := signature_of(model), Topology):
        raise StateError(f"{title_of(model)} is not drawn as a graph of layers.")
    return signature


def _restore(request: str | None) -> Runtime:
    runtime = Runtime()
    try:
        if request is not None:
            runtime.select(request)
    except BackendError as error:
        warn(f"The model was on {request}, and now runs on the CPU. {error}")
        runtime.select("cpu")
    return runtime
