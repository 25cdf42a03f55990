"""Damage that knows a format. Each function takes a file's bytes and gives others."""

import functools
import hashlib
import io
import json
import re
import struct
import tempfile
from pathlib import Path

import h5py
import numpy as np

from ggnet.backend.packed import types
from ggnet.formats.gguf import container
from tests.formats.keras_files import CONFIG, WEIGHTS, members_of, zipped
from tests.fuzz.damage import changes

DOCUMENT = "ggnet.document"

# GGUF


@functools.cache
def parsed(data):
    """The metadata, each tensor's shape, type and bytes, and the offsets of what is no text in the header."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        with container.opened(file.name) as reader:
            end = reader.file.tell()
            tensors = {name: (x.shape, x.type, reader.read(name).tobytes()) for name, x in reader.tensors.items()}
    return reader.metadata, tensors, np.flatnonzero(np.frombuffer(data[:end], np.uint8) < 32)


def _text(value):
    return struct.pack("<Q", len(encoded := value.encode(errors="surrogatepass"))) + encoded


def _typed(value):
    """The number of its type, and its bytes."""
    if isinstance(value, str):
        return 8, _text(value)
    if isinstance(value, list | np.ndarray):
        items = [_typed(item) for item in value]
        kind = items[0][0] if items else 8
        return 9, struct.pack("<IQ", kind, len(items)) + b"".join(data for _, data in items)
    if isinstance(value, np.generic):
        return {"i": 5, "I": 4, "f": 6}[value.dtype.char], value.tobytes()
    if isinstance(value, bool):
        return 7, bytes([value])
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        kind, code = (11, "q") if value < 0 else (4, "I") if value < 2**32 else (10, "Q")
        return kind, struct.pack(f"<{code}", value)
    with np.errstate(over="ignore"):
        return 6, np.float32(value if isinstance(value, float) else np.inf).tobytes()


def gguf(entries, tensors, shifts=()):
    """`entries` are pairs of a key and a value. `shifts` are added to the offsets of some tensors."""
    header, body = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(entries))], b""
    for key, (kind, data) in ((key, _typed(value)) for key, value in entries):
        header.append(_text(key) + struct.pack("<I", kind) + data)
    for name, (shape, kind, data) in tensors.items():
        offset = (len(body) + dict(shifts).get(name, 0)) % 2**64
        header.append(_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind.number, offset))
        body += data + bytes(-len(data) % 32)
    return b"".join(header) + bytes(-sum(map(len, header)) % 32) + body


def _sealed(metadata, text):
    return metadata | {DOCUMENT: text, f"{DOCUMENT}_sha256": hashlib.sha256(text.encode()).hexdigest()}


def with_document(data, change):
    """A file of ggnet's whose description went through `change`, under a checksum that fits."""
    metadata, tensors, _ = parsed(data)
    return gguf(_sealed(metadata, change(metadata[DOCUMENT])).items(), tensors)


def gguf_bytes(data, dice):
    return changes.of_bytes(data, dice, parsed(data)[2] if dice.random() < 0.7 else ())


def gguf_document(data, dice):
    keys = [key for key, x in json.loads(parsed(data)[0][DOCUMENT]).items() if x]
    parts = [*keys, *["model", "encoding", "around", "around", "backup"] * 3]
    return with_document(
        data, lambda text: changes.of_json(text, dice, changes.OF_GGNET, [x for x in parts if x in keys])
    )


def gguf_metadata(data, dice):
    metadata, tensors, _ = parsed(data)
    entries = list(metadata.items())
    for _ in dice.times():
        key, value = entries.pop(dice.randrange(len(entries)))
        other, chance = dice.choice([*changes.VALUES, *(x for _, x in entries)]), dice.random()
        is_like = value is metadata.get(key) and chance < 0.7
        if is_like and isinstance(value, list | np.ndarray) and len(value):
            other, at = list(value), dice.randrange(len(value))
            odd = dice.choice(
                [x for x in changes.VALUES if isinstance(x, str)] if isinstance(value, list) else [0, 3, 9]
            )
            other[at : at + 1] = dice.choice([[], [dice.choice(other)], [other[at]] * 2, [type(other[at])(odd)]])
        elif is_like and type(value) is int:
            other = dice.choice([*changes.NUMBERS, *[value + 1, value - 1, 2 * value] * 3])
        elif is_like and key == "ggnet.weights":
            other = changes.of_json(value, dice)
        new = dice.choice([*[[(key, other)]] * 7, [], [(key, value), (key, other)], [("general.alignment", other)]])
        dice.tell(key, new)
        entries += new
    return gguf(entries, tensors)


def _changed_tensors(tensors, dice):
    name, other = dice.choices(list(tensors), k=2)
    (shape, kind, data), tensors, shifts = tensors[name], dict(tensors), {}
    dice.tell(name, how := dice.choice(["values"] * 4 + ["shape", "type", "offset", "name", "swap", "remove"]))
    if how == "values":
        tensors[name] = shape, kind, changes.of_values(data, dice)
    elif how == "shape":
        tensors[name] = changes.of_shape(shape, dice), kind, data
    elif how == "type":
        new = dice.choice([x for x in types().values() if x.block <= 32 or dice.random() < 0.2])
        size = new.nbytes(int(np.prod(shape)))
        tensors[name] = shape, new, (data * (size // len(data) + 1))[:size]
    elif how == "offset":
        shifts[name] = dice.choice([1, 4, 32, -32, 64, -len(data), len(data)])
    elif how == "name":
        new = dice.choice([name.replace("0", "1"), name[:-1], "", "{}", name.rpartition(".")[0], other + ".bias"])
        tensors[new] = tensors.pop(name) if dice.random() < 0.7 else tensors[name]
    elif how == "swap":
        tensors[name], tensors[other] = tensors[other], tensors[name]
    else:
        del tensors[name]
    return tensors, shifts


def gguf_tensors(data, dice):
    metadata, tensors, _ = parsed(data)
    return gguf(metadata.items(), *_changed_tensors(tensors, dice))


def gguf_sealed_tensors(data, dice):
    """With checksums that fit them."""
    metadata, tensors, _ = parsed(data)
    (tensors, shifts), document = _changed_tensors(tensors, dice), json.loads(metadata[DOCUMENT])
    for entry in document["tensors"]:
        if entry["stored_as"] in tensors:
            _, kind, values = tensors[entry["stored_as"]]
            entry |= {"sha256": hashlib.sha256(values).hexdigest()} | ({"type": kind.name} if "type" in entry else {})
    return gguf(_sealed(metadata, json.dumps(document)).items(), tensors, shifts)


# HDF5, and Keras's archives


def hdf5_bytes(data, dice):
    """Most of such a file is zeros that nothing reads."""
    return changes.of_bytes(data, dice, np.flatnonzero(np.frombuffer(data, np.uint8)))


@functools.cache
def _names_in(data):
    with h5py.File(io.BytesIO(data)) as file:
        file.visit((names := []).append)
        return (
            [x for x in names if isinstance(file[x], h5py.Dataset)],
            names,
            [x for x in ["/", *names] if file[x].attrs],
        )


def hdf5_objects(data, dice):
    datasets, names, annotated = _names_in(data)
    how = dice.choice(
        ["values", "values", "shape", "type", "name", "remove", "copy", *["attribute"] * 2 * bool(annotated)]
    )
    name = dice.choice({"attribute": annotated, "name": names, "remove": names, "copy": names}.get(how, datasets))
    dice.tell(name, how)
    with h5py.File(buffer := io.BytesIO(data), "r+") as file, np.errstate(all="ignore"):
        if how == "attribute":
            attributes = file[name].attrs
            old = np.atleast_1d(attributes[key := dice.choice(sorted(attributes))]).astype("S")
            new = dice.choice([old[1:], old[::-1], np.append(old, old[:1]), "", "2.1", "theano", 7, np.ones((2, 2))])
            dice.tell(key, new)
            attributes[key] = new
        elif how in ("name", "copy"):
            (file.move if how == "name" else file.copy)(name, name + dice.choice(["_1", "0", "_99999999999", " "]))
        elif how == "remove":
            del file[name]
        else:
            array = np.asarray(file[name][()])
            if how == "values":
                array = np.frombuffer(changes.of_values(array.tobytes(), dice), array.dtype).reshape(array.shape)
            elif how == "shape":
                array = np.resize(array, [min(size, 40) for size in changes.of_shape(array.shape, dice)])
            else:
                array = array.astype(dice.choice(["f2", "f8", ">f4", "i1", "u8", "?", "c8", "S4", "g"]))
            del file[name]
            file[name] = array
    return buffer.getvalue()


def hdf5_description(data, dice):
    with h5py.File(buffer := io.BytesIO(data), "r+") as file:
        key = dice.choice([x for x in ("model_config", "model_config", "training_config") if x in file.attrs])
        file.attrs[key] = changes.of_json(file.attrs[key], dice, changes.OF_KERAS)
    return buffer.getvalue()


def zip_bytes(data, dice):
    """A checksum catches all changes to the contents alike, so this aims at the headers."""
    data = zipped(members_of(io.BytesIO(data)), 8) if dice.random() < 0.2 else data
    return changes.of_bytes(data, dice, [x.start() + at for x in re.finditer(b"PK[\1\3\5]", data) for at in range(80)])


def _in_zip(data, name, change):
    members = members_of(io.BytesIO(data))
    return zipped(members | {name: change(members[name])})


def zipped_config(data, dice):
    return _in_zip(data, CONFIG, lambda text: changes.of_json(text, dice, changes.OF_KERAS).encode())


def zipped_weights(data, dice):
    return _in_zip(data, WEIGHTS, lambda inner: dice.choice([hdf5_bytes, hdf5_objects])(inner, dice))


def zipped_text(data, dice):
    dice.tell("member", name := dice.choice([x for x in members_of(io.BytesIO(data)) if x != WEIGHTS]))
    return _in_zip(data, name, lambda text: changes.of_bytes(text, dice))


# Files in a folder


def _safetensors(data, dice):
    end = 8 + struct.unpack_from("<Q", data)[0]
    header, body, chance = json.loads(data[8:end]), data[end:], dice.random()
    name, other = dice.choices(sorted(header), k=2)
    if chance < 0.2:
        return changes.of_bytes(data, dice, range(end))
    if chance < 0.45:
        body = changes.of_values(body, dice)
    elif chance < 0.6:
        header = json.loads(changes.of_json(data[8:end], dice))
    else:
        entry, renamed = header.pop(name), dice.choice([name[:-1], name.replace("0", "1"), f"model.{name}", other])
        alike = ["BF16", "F16", "I16"] if "16" in entry["dtype"] else ["I32", "U32"]
        new = dice.choice([
            {renamed: entry},
            {name: entry | {"shape": changes.of_shape(entry["shape"], dice)}},
            {name: entry | {"dtype": dice.choice(alike)}},
            {name: header.get(other, entry), other: entry},
            {name: entry, renamed: entry | {"shape": dice.choice([[0], [0, 4]]), "data_offsets": [0, 0]}},
        ])  # fmt: skip
        dice.tell(name, new)
        header |= new
    return struct.pack("<Q", len(text := json.dumps(header).encode())) + text + body


def _lines(data, dice):
    lines = data.split(b"\n")
    at = dice.randrange(len(lines))
    lines[at : at + 1] = new = dice.choice([[], [b""], [dice.choice(lines)], [lines[at] + b" a"], [lines[at]] * 2])
    dice.tell(f"line {at}", new)
    return b"\n".join(lines)


def by_suffix(name, data, dice):
    if name.endswith(".safetensors"):
        return _safetensors(data, dice)
    if name.endswith(".h5"):
        return dice.choice([hdf5_bytes, hdf5_objects])(data, dice)
    if dice.random() < 0.2:
        return changes.of_bytes(data, dice)
    return changes.of_json(data, dice).encode() if name.endswith(".json") else _lines(data, dice)
