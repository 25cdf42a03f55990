"""From a model to its two files and the report."""

import os
from typing import Any

import pandas as pd

from ggnet.backend.process import LOCK
from ggnet.base import checks, files
from ggnet.export.c import frames, header, source, table_steps, text, whole
from ggnet.export.c.constants import Entry, Weights
from ggnet.export.c.flattening import Flat, Refusal, refusal_error
from ggnet.export.c.interface import Interface
from ggnet.models.model import Model
from ggnet.networks.network import a_model
from ggnet.networks.preprocessor import refuse_host_layers


def export(model: Any, folder: Any, name: Any, quantize: Any, sparse: Any) -> pd.DataFrame:
    checks.checked("export_c", "model", model, a_model)
    folder = checks.checked("export_c", "folder", folder, checks.file_path)
    name = checks.checked("export_c", "name", name, checks.optional(text.model_name)) or text.default_name(model.name)
    quantize = checks.checked("export_c", "quantize", quantize, checks.flag)
    sparse = checks.checked("export_c", "sparse", sparse, checks.flag)
    refuse_host_layers(model, "export_c")

    # Under the lock, so that a training step in another thread cannot fall between two weights.
    with LOCK:
        flat = table_steps.encoded(Flat.of(model), model)
        interface, weights = _compile(model, flat, name, quantize, sparse)
    _write(folder, name, header.write(model, interface, weights), source.write(interface, weights))
    return pd.DataFrame(weights.report, columns=list(Entry._fields))


def _compile(model: Model, flat: Flat, name: str, quantize: bool, sparse: bool) -> tuple[Interface, Weights]:
    """Frame by frame where the model allows it, because that needs the least memory."""
    refusals = flat.refusals
    if not refusals:
        weights = Weights(quantize, sparse, source.RUNTIME_NAMES)
        try:
            return frames.compile_frames(flat, name, weights), weights
        except Refusal as refusal:
            why_no_frames = str(refusal)
        refusals = [
            f"Input {end.name!r} has the length None, which needs a model that can run frame by frame. But "
            f"{why_no_frames} Give it a length: x = gg.Input(shape); gg.Model(x, model(x))."
            for end in flat.inputs
            if None in end.shape
        ]
    if refusals:
        raise refusal_error(model, refusals)
    weights = Weights(quantize, sparse, source.RUNTIME_NAMES)
    return whole.compile_whole(flat, name, weights, why_no_frames), weights


def _write(folder: str, name: str, header_text: str, source_text: str) -> None:
    with files.explained(folder, "create the folder"):
        os.makedirs(folder, exist_ok=True)
    stem = os.path.join(folder, name)
    files.write({f"{stem}.h": [header_text.encode("ascii")], f"{stem}.c": [source_text.encode("ascii")]})
