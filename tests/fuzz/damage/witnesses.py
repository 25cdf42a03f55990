"""What other readers than ggnet's find in a file: a description, and tensors by name. They raise if they refuse it."""

import io
import json
import struct
import zipfile

import gguf
import h5py
import ml_dtypes
import numpy as np
import safetensors

from tests.formats.keras_files import CONFIG, WEIGHTS
from tests.fuzz.damage.layouts import DOCUMENT

#: What cannot change a prediction.
_OF_TRAINING = "history", "scores", "frozen", "compile_config", "training_config", "date_saved"


def _meaning(text):
    value = json.loads(text)
    return {key: x for key, x in value.items() if key not in _OF_TRAINING} if isinstance(value, dict) else value


def of_gguf(path):
    reader, tensors, offset = gguf.GGUFReader(path), {}, 0
    for tensor in reader.tensors:
        # As ggml's own reader demands.
        assert tensor.data_offset == reader.data_offset + offset, "The tensors do not follow each other."
        offset += tensor.n_bytes + -tensor.n_bytes % int(reader.alignment)
        is_plain = tensor.data.dtype != np.uint8
        tensors[tensor.name] = np.array(tensor.data if is_plain else gguf.dequantize(tensor.data, tensor.tensor_type))
    fields = {key: x for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    if DOCUMENT in fields:
        document = _meaning(fields[DOCUMENT].contents())
        document["tensors"] = [entry | {"sha256": None} for entry in document["tensors"]]
        return document, tensors
    return {key: b"".join(part.tobytes() for part in field.parts) for key, field in fields.items()}, tensors


def of_importance(path):
    """Each entry's means. llama.cpp takes 1 for those of no rows."""
    means, at = {}, 4
    if (data := path.read_bytes()).startswith(b"GGUF"):
        description, tensors = of_gguf(path)
        for name in (x.removesuffix(".counts") for x in tensors if x.endswith(".counts")):
            counts = tensors[f"{name}.counts"].astype(float).reshape(-1, 1)
            means[name] = np.where(counts, tensors[f"{name}.in_sum2"].reshape(len(counts), -1) / counts, 1).ravel()
        return (description, list(means)), means
    for _ in range(*struct.unpack_from("<i", data)):
        name, calls, size = struct.unpack_from(f"<{struct.unpack_from('<i', data, at)[0]}sii", data, at + 4)
        means[name] = np.frombuffer(data, "<f4", size, at := at + len(name) + 12).astype(float) / (calls or 1)
        at += 4 * size
    return list(means), means


def of_hdf5(source):
    description, tensors = {}, {}

    def note(name, item):
        if isinstance(item, h5py.Dataset) and item.dtype.kind in "biuf":
            tensors[name] = item[()]
        for key in ("layer_names", "layer_names0", "layer_names1", "layer_names2", "weight_names"):
            if key in item.attrs:
                description[name, key] = np.asarray(item.attrs[key]).tolist()

    with h5py.File(source) as file:
        note("", file)
        file.visititems(note)
        description |= {key: str(file.attrs.get(key)) for key in ("model_config", "keras_version", "backend")}
    return description, tensors


def of_zip(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    tensors = of_hdf5(io.BytesIO(members.pop(WEIGHTS)))[1]
    return members | {CONFIG: _meaning(members[CONFIG])}, tensors


def of_folder(folder):
    description, tensors = {}, {}
    kinds = {"F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
    for path in sorted(folder.rglob("*.*")):
        if path.suffix == ".safetensors":
            for name, x in safetensors.deserialize(path.read_bytes()):
                tensors[path.name, name] = np.frombuffer(x["data"], kinds.get(x["dtype"], "u1"))
                description[path.name, name] = x["shape"], x["dtype"] in kinds
        elif path.suffix == ".h5":
            tensors |= {(path.name, name): x for name, x in of_hdf5(path)[1].items()}
        else:
            description[path.relative_to(folder)] = path.read_bytes()
    return description, tensors
