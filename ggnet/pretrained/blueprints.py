"""What an architecture's file gives, and the ends that they share."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ggnet import layers as L
from ggnet.base import checks
from ggnet.base.warning import warn
from ggnet.errors import FileFormatError
from ggnet.pretrained.blocks import Padding, Pool
from ggnet.pretrained.checkpoints import Checkpoint
from ggnet.pretrained.configs import Config


class Stored(NamedTuple):
    """Where a layer's weights are in a checkpoint. They may be one of several parts of its outputs."""

    name: str
    part: int = 0
    parts: int = 1
    has_inputs_first: bool = False


class Request(NamedTuple):
    checkpoint: Checkpoint
    #: The units of a new head; 0 for none, and None for the checkpoint's own.
    head: int | None
    remat: bool
    #: The ids of the padding and of the token between a pair of texts, if there are any.
    pad: int | None = None
    separator: int | None = None

    @property
    def config(self) -> Config:
        return self.checkpoint.config

    def task(self, *known: str) -> str:
        """How the name of the checkpoint's class ends: one of `known`, or "" for a model with no head."""
        (name, *_) = self.config("architectures", (), checks.sequence(checks.text)) or [""]
        found = next((ending for ending in known if name.endswith(ending)), "")
        if not found and self.head is None and name and ("For" in name or not name.endswith("Model") or "Head" in name):
            raise self.config.refusal("architectures", f"Its heads are {', '.join(known)}. Pass `head` for a new one.")
        return found

    def label_count(self) -> int:
        names = self.config("id2label", {}, checks.instance_of(dict, "a dict"))
        return int(len(names) or self.config("num_labels", 2))


@dataclass
class Blueprint:
    inputs: Any
    outputs: Any
    #: By the path of a layer or a weight, with {} for each number in it: a name, or `Stored`.
    names: dict[str, Any]
    #: What the checkpoint's names may start with.
    prefix: str
    #: Patterns for the tensors that it has no use for.
    spare: list[str] = field(default_factory=list)
    #: Patterns for those that must be copies of the embedding.
    tied: list[str] = field(default_factory=list)
    #: "language", "classes", "steps", or None for a model with no loss of its own.
    task: str | None = None
    #: The most tokens.
    context: int | None = None

    def with_head(self, units: int, stored: str | None, dropout: float = 0, **options: Any) -> "Blueprint":
        """With no `stored` name, it is a new one."""
        if units:
            x = L.Dropout(dropout, name="head_dropout")(self.outputs) if dropout else self.outputs
            self.outputs = L.Dense(units, name="head", **options)(x)
            self.names, self.task = self.names | ({"head": stored} if stored else {}), "classes"
        return self


def token_ids() -> Any:
    return L.Input((None,), dtype="int32", name="ids")


def with_decoder_head(plan: Blueprint, request: Request, embedding: Any, is_tied: bool) -> Blueprint:
    task = request.task("CausalLM", "LMHeadModel", "SequenceClassification")
    if request.head is None and "Pooling" in (request.checkpoint.text("modules.json") or ""):
        raise FileFormatError(
            f"{request.checkpoint.name} pools a decoder for sentence-transformers, which ggnet cannot honour."
        )
    if request.head is None and task != "SequenceClassification":
        if not task and not is_tied:
            return plan
        head = None if is_tied else L.Dense(embedding.input_dim, use_bias=False, name="head")
        plan.outputs = head(plan.outputs) if head else embedding(plan.outputs, reverse=True)
        plan.names, plan.task = plan.names | {"head": "lm_head"}, "language"
        plan.tied = ["lm_head.weight"] * is_tied
        return plan
    x = plan.outputs if request.pad is None else Padding(request.pad, name="padding")([plan.outputs, plan.inputs])
    plan.outputs = Pool(["lasttoken"], name="pool")(x)
    if request.head is None:
        return plan.with_head(request.label_count(), "score", use_bias=False)
    plan.spare += ["lm_head.*", "score.*"]
    return plan.with_head(request.head, None)


def pixels(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The input, from 0 to 255, and that as the network takes it."""
    channels, settings = checkpoint.config("num_channels", 3), checkpoint.settings("preprocessor_config.json")
    if not settings.values:
        warn(f"{checkpoint.name} has no preprocessor_config.json, so the model only divides its images by 255.")
    mean, deviation = (
        np.array(
            settings(key, default, checks.per_axis(channels, check)) if settings.flag("do_normalize", True) else default
        )
        for key, default, check in (("image_mean", 0, checks.number()), ("image_std", 1, checks.positive))
    )
    factor = settings.number("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1
    images = L.Input((None, None, channels), name="images")
    return images, L.Rescaling(factor / deviation, -mean / deviation, name="normalization")(images)
