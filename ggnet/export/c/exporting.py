"""From a model to its files and the report."""

import functools
import os
from collections.abc import Container
from typing import Any

import numpy as np
import pandas as pd

from ggnet.backend.process import LOCK
from ggnet.base import checks, files
from ggnet.errors import ShapeError
from ggnet.export.c import frames, header, opus_style, source, text, whole
from ggnet.export.c.constants import Choice, Entry, Weights
from ggnet.export.c.examining import examine
from ggnet.export.c.interface import Ends
from ggnet.export.c.opus_layout import why_not_in_blocks
from ggnet.export.subject import Subject
from ggnet.layers.layer import Layer
from ggnet.layers.linears import linears_of
from ggnet.layers.structure import own_weights, title_of, walk
from ggnet.networks import selection
from ggnet.networks.preprocessor import refuse_host_layers
from ggnet.streaming.carriers import Call
from ggnet.streaming.plan import Plan, Unstreamable
from ggnet.streaming.staging import Memory

_ANY_LENGTH = 96


def _layer_names(value: Any) -> Any:
    try:
        return checks.flag(value)
    except checks.Expected:
        if not isinstance(value, list | tuple | set) or not all(isinstance(name, str) for name in value):
            raise checks.Expected("True, False or a list of layers' names") from None
        return list(value)


def _chosen(subject: Subject, argument: str, given: Any) -> Container[Layer]:
    """A layer that is named must have a matrix that can be stored that way."""
    if isinstance(names := checks.checked("export_c", argument, given, _layer_names), bool):
        return walk(subject.model) if names else ()
    chosen = {name: walk(selection.by_name(subject.model, name)) for name in names}
    for name, layers in chosen.items():
        reasons = [why_not_in_blocks(one) for layer in layers for one in linears_of(layer).matrices]
        if all(reasons):
            subject.refusals.append(f"`{argument}` names {name!r}, which {next(iter(reasons), 'has no matrix')}.")
    return {layer for layers in chosen.values() for layer in layers}


def export(model: Any, folder: Any, name: Any, quantize: Any, sparse: Any, style: Any, struct: Any, window: Any) -> Any:
    subject, check = Subject("export_c", model), functools.partial(checks.checked, "export_c")
    folder = check("folder", folder, checks.file_path)
    name = check("name", name, checks.optional(text.model_name)) or text.default_name(subject.model.name)
    for_opus = check("style", style, checks.one_of("standalone", "opus")) == "opus"
    struct = check("struct", struct, checks.optional(text.model_name) if for_opus else checks.one_of(None))
    window = check("window", window, checks.one_of(None) if for_opus else checks.optional(checks.count))
    choice = Choice(_chosen(subject, "quantize", quantize), _chosen(subject, "sparse", sparse), for_opus)
    refuse_host_layers(subject.model, "export_c")
    # Under the lock, so that a training step in another thread cannot fall between two weights.
    with LOCK:
        paths = subject.paths()
        for layer, path in paths.items():
            for weight in (x for x in own_weights(layer) if not np.isfinite(x.numpy()).all()):
                subject.refusals.append(f"The weight {f'{path}/{weight.name}'!r} holds NaN or infinity.")
        if for_opus:
            contents, weights = opus_style.write(subject, paths, choice, name, struct)
        else:
            contents, weights = _standalone(subject, paths, choice, name, window)
    with files.explained(folder, "create the folder"):
        os.makedirs(folder, exist_ok=True)
    files.write({os.path.join(folder, file): [data] for file, data in contents.items()})
    return pd.DataFrame(weights.report, columns=list(Entry._fields))


def _standalone(
    subject: Subject, paths: dict[Layer, str], choice: Choice, name: str, window: int | None
) -> tuple[dict[str, bytes], Weights]:
    """Frame by frame where the model allows it, because that needs the least memory."""
    ends = Ends(subject, name)
    for title, shape in zip(subject.signature.input_names, ends.shapes, strict=True):
        if None in shape[1:]:
            subject.refusals.append(f"Input {title!r} has the shape {(None, *shape)}, but only its length may be None.")
    plan, why = _plan(subject, ends, window)
    used = examine(subject, ends, plan.steps if plan else _ANY_LENGTH)
    for title, shape in zip(subject.signature.input_names, ends.shapes, strict=True):
        if shape[:1] == (None,) and None not in shape[1:] and not plan:
            subject.refusals.append(
                f"Input {title!r} has the length None, which needs a model that can run frame by frame. But "
                f"{why} Give it a length: x = gg.Input(shape); gg.Model(x, model(x))."
            )
    if window and not plan:
        subject.refusals.append(f"`window` is for a model that can run frame by frame. But {why}")
    subject.require_no_refusal("C")
    subject.warn_of_state()
    # A layer that is shared has the path of its first call.
    paths |= {layer: subject.path(scope) for scope, layer in reversed(subject.layers.items())}
    weights = Weights({x: path for x, path in paths.items() if used & {*own_weights(x)}}, choice, source.RUNTIME_NAMES)
    ends.claim(weights.names)
    weights.add_layers(name)
    interface = (
        frames.compile_frames(subject, ends, weights, plan)
        if plan
        else whole.compile_whole(subject, ends, weights, why)
    )
    texts = {
        f"{name}.h": header.write(subject.model.name, interface, weights),
        f"{name}.c": source.write(interface, weights),
    }
    return {file: content.encode("ascii") for file, content in texts.items()}, weights


def _plan(subject: Subject, ends: Ends, window: int | None) -> tuple[Plan | None, str]:
    """Or else why there is none."""
    if ends.table:
        return None, "the model takes the rows of a data frame."
    try:
        plan = Plan(subject.model, 1, Memory(window, is_bounded=True), subject.predicted)
    except Unstreamable as refusal:
        return None, f"{refusal.title} cannot: {refusal.why}."
    except ShapeError:
        return None, "no input has a time axis."
    if len(plan.lengths) > 1:
        return None, "the inputs differ in length."
    for _, event in plan.events:
        if isinstance(event, Call) and event.carried.caches:
            return None, f"{title_of(event.layer)} keeps all steps. To keep only the latest, give export_c a `window`."
    return plan, ""
