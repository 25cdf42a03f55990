"""What a model needs in order to run: its device, its programs and its random state."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ggnet.backend import devices
from ggnet.backend.devices import Device
from ggnet.backend.memory import device_of
from ggnet.backend.program import ProgramCache
from ggnet.base.warning import warn
from ggnet.base.watching import Edits, Watched
from ggnet.errors import BackendError
from ggnet.graph.noise import Position
from ggnet.graph.variable import Variable
from ggnet.layers.layer import Layer

if TYPE_CHECKING:
    from ggnet.models.model import Model


@dataclass
class RandomState:
    """Dropout masks and shuffles are functions of these counters, so a run resumes exactly."""

    seed: int
    steps: int = 0
    epochs: int = 0
    #: Runs outside training that used dropout, as `layer(x, training=True)` makes them.
    draws: int = 0

    def draw(self) -> Position:
        self.draws += 1
        return Position(self.seed, -self.draws)


class Runtime:
    def __init__(self) -> None:
        #: A backend's name; None until one is asked for, when the model runs where its weights are.
        self.request: str | None = None
        self.programs = ProgramCache()
        #: Where a step leaves its results for the update, by the variable they are for.
        self.staging: dict[Variable | None, Variable] = {}
        self._device: Device | None = None
        self._seen = -1
        self._variant = ""
        self._weights: list[Variable] = []
        self._penalties: list[Any] = []
        #: What can change in place, with no assignment to say so.
        self._watched: list[Watched] = []
        #: For `formats`: what the last save found out, and what that holds for.
        self.rehearsed: tuple[Any, Any] = None, None

    def forget(self) -> None:
        self.programs.clear()
        self.staging.clear()

    def notice_changes(self, model: "Model") -> None:
        """Call it wherever a user's code may have run. `Edits.total` then counts all that it changed."""
        if (not self._watched and self._seen == Edits.total) or Edits.traced() is not None:
            return
        for owner in self._watched:
            owner._notice_changes()
        if self._seen != Edits.total:
            self._survey(model)

    def _survey(self, model: "Model") -> None:
        layers, self._weights = model._walk(), model.weights
        penalties = [x.regularizer for x in self._weights if x.regularizer is not None]
        if list(map(id, penalties)) != list(map(id, self._penalties)):
            self._penalties, self.rehearsed = penalties, (None, None)
            self.programs.clear()
        pending, owners = [model._objective, *penalties, *layers], dict[int, Watched]()
        watched = []
        while pending:
            if isinstance(owner := pending.pop(), Watched) and id(owner) not in owners:
                owners[id(owner)], (needs_looks, others) = owner, owner._survey()
                watched += [owner] * (needs_looks and owner is not model)
                # A network inside a loss is none of the model's own layers.
                pending += [x for other in others for x in (other._walk() if isinstance(other, Layer) else [other])]
        self._watched = watched
        marks = [x.trainable for x in layers], [x.trainable for x in self._weights]
        self._variant = repr(([(key, owner._edits) for key, owner in owners.items() if owner._edits], marks))
        self._seen = Edits.total

    def variant(self, model: "Model") -> str:
        """Differs whenever the model's graph would: after freezing, or a change to a layer or a loss."""
        self.notice_changes(model)
        return self._variant

    def select(self, backend: str) -> None:
        """A device that is named is started now, so that a missing one raises here."""
        device = None if devices.check_name(backend) == "auto" else devices.choose(backend)
        self.request, self._device = backend, device

    def device(self, model: "Model") -> Device:
        if self.request is None:
            if self._seen != Edits.total:
                self._survey(model)
            if self._weights and (device := device_of(self._weights[0])):
                return device
        if self._device is None:
            if model._topology is None:
                return devices.CPU
            self._device = devices.choose("auto", model._topology.work())
        return self._device

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.request,)


def _restore(request: str | None) -> Runtime:
    runtime = Runtime()
    try:
        if request is not None:
            runtime.select(request)
    except BackendError as error:
        warn(f"The model was on {request}, and now runs on the CPU. {error}")
        runtime.select("cpu")
    return runtime
