"""Damages model files and importance files, and opens them: python -m tests.fuzz.files ROUNDS [FIRST SEED]

Each seed is printed first, so that a signal or a hang can be traced to it.
"""

import contextlib
import copy
import hashlib
import io
import json
import random
import resource
import signal
import struct
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import ggnet as gg
from ggnet import layers as L
from ggnet.base.configurable import BUILT_IN
from ggnet.cli import main as command
from ggnet.formats.gguf import container
from tests.helpers import integers, normal

MOST_BYTES, MOST_SECONDS = 2 << 30, 10
NUMBERS = 0, 1, 2, 3, 7, 32, -1, -2, 255, 10**4, 10**7, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63, 2**64 - 1
VALUES = (
    *NUMBERS, 10**400, 0.5, -1e30, 1e300, None, True, False, "", "a", "a/b", "\0", "\ud800", "relu", "same", "q4_0",
    "padded_rows", [], [[]], {}, {"tuple": []}, {"tuple": [10**9, 10**9]}, {"float": "nan"}, {"float": "x"},
    {"dict": [[[], 1]]}, {"array": [[1], 2]}, {"array": ["a"]}, {"slot": 0}, {"slot": -1}, {"slot": 99},
    {"same_as": 0}, {"same_as": 1}, {"slice": [0, 0, 0]}, {"function": "ops.relu"}, {"custom_function": "eval"},
)  # fmt: skip


def cap():
    """Past these, the process ends with a MemoryError or a signal."""
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)


def originals():
    """Models, each with its data."""
    ids, image = gg.Input((5,), name="ids"), gg.Input((4, 4, 1), name="image")
    text = ids >> L.Embedding(7, 32, mask_zero=True) >> L.TransformerBlock(2, 8) >> L.Bidirectional(L.GRU(2))
    shared = gg.Sequential([L.Dense(4, "relu", kernel_regularizer="l2"), L.Dropout(0.1), L.BatchNormalization()])
    seen = image >> L.UpSampling2D(interpolation="bilinear") >> L.Conv2D(1, 3) >> L.AveragePooling2D(3) >> L.Flatten()
    first, *_ = gg.ops.split(shared(text) + shared(seen)[:, ::-1] * 2, 2, -1)
    functional, data = gg.Model([ids, image], {"y": first}), ([integers(7, 6, 5), normal(6, 4, 4, 1)], normal(6, 2))
    rate = gg.optimizers.schedules.CosineDecay(0.01, 10)
    functional.compile(gg.optimizers.AdamW(rate), "huber", metrics=["mae"])
    functional.optimizer.exclude_from_weight_decay(var_names=["bias"])
    functional.fit(*data, verbose=0, callbacks=[gg.callbacks.EarlyStopping("loss")])
    frame, tabular = gg.datasets.penguins().dropna()[::20], gg.Sequential([L.Dense(3, "softmax")])
    tabular.compile("rmsprop", "sparse_categorical_crossentropy", metrics=["accuracy"])
    tabular.fit("species ~ island * log(body_mass_g)", data=frame, verbose=0)
    regression = gg.Sequential([L.Dense(1)])
    regression.compile("sgd", "mse")
    regression.fit("body_mass_g ~ sex + year", data=frame, verbose=0)
    return [(functional, data), (gg.quantize(functional, "q4_0"), data), (tabular, (frame,)), (regression, (frame,))]


def with_document(source, target, change):
    """A copy whose description went through `change`, under a checksum that fits."""
    with container.opened(str(source)) as reader:
        text = change(reader.metadata["ggnet.document"])
        texts = {"ggnet.document": text, "ggnet.document_sha256": hashlib.sha256(text.encode()).hexdigest()}
        reader.rewrite(str(target), texts, {name: (reader, name) for name in reader.tensors})


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated_document(text, dice):
    document = json.loads(text)
    for _ in range(dice.choice([1, 1, 1, 2, 4])):
        part = dice.choice([*document, "model", "model", "model"])
        found = [(document, part), *(places(document[part]) if isinstance(document[part], dict | list) else ())]
        (parent, key), (other, other_key) = dice.choices(found, k=2)
        if dice.random() < 0.1 and parent is not document:
            del parent[key]
        elif key == "class":
            parent[key] = dice.choice(sorted(BUILT_IN))
        else:
            values = NUMBERS if type(parent[key]) is int and dice.random() < 0.7 else [*VALUES, *[other[other_key]] * 9]
            parent[key] = copy.deepcopy(dice.choice(values))
    return json.dumps(document)


def mutated_bytes(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 2, 8])):
        # Most of a model's header is its description, so aim at the start and at the tensors' entries.
        at = dice.randrange(*dice.choice([(min(len(data), 200),), (len(data),), (max(data.rfind(b"}"), 0), len(data))]))
        number = struct.pack("<Q", dice.choice(NUMBERS) % 2**64)
        patch = dice.choice([number, number[:4], bytes([data[at] ^ 1 << dice.randrange(8)]), b""])
        data[at : at + (len(patch) or dice.choice([1, len(data)]))] = patch
        data = data or bytearray(1)
    return bytes(data)


def use(path, original, data, out):
    """Whatever loads must then run, show itself and save, or say why not."""
    for arguments in (["inspect", path], ["mix", original, path, out, "kernel"]):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            command(list(map(str, arguments)))
    model = gg.load_model(path, backend="cpu")
    model.summary(print_fn=len)
    model.history and (repr(model.history), model.history.to_frame())
    model.save(out)
    model.predict(data[0], verbose=0)
    stopping, resumed = gg.callbacks.EarlyStopping("loss"), {"epochs": 2, "initial_epoch": 1}
    model.fit(*data, verbose=0, callbacks=[stopping], **resumed)


def run(rounds, first=0):
    warnings.simplefilter("ignore")
    gg.utils.set_random_seed(0)
    outcomes, models = Counter(), originals()
    with tempfile.TemporaryDirectory() as folder:
        path, out, *saved, importance, dat = (Path(folder, str(number)) for number in range(len(models) + 4))
        for (model, _), file in zip(models, saved, strict=True):
            model.save(file)
        guide = gg.importance(models[0][0], models[0][1][0], verbose=0)
        guide.save(importance)
        entries = [
            struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, row.size) + row.astype("<f4").tobytes()
            for name, row in guide.items()
        ]
        dat.write_bytes(struct.pack("<i", len(entries)) + b"".join(entries))
        for seed in range(first, first + rounds):
            print(seed, flush=True)
            dice = random.Random(seed)
            kind = dice.choice(["description"] * 3 + ["bytes", "importance"])
            (model, data), original = dice.choice(list(zip(models, saved, strict=True)))
            cap()
            try:
                if kind == "importance":
                    path.write_bytes(mutated_bytes(dice.choice([importance, dat]).read_bytes(), dice))
                    gg.Importance.load(path).save(out)
                    assert all(np.isfinite(w).all() for w in gg.quantize(models[0][0], "q4_1", path).get_weights())
                elif kind == "bytes":
                    path.write_bytes(mutated_bytes(original.read_bytes(), dice))
                    np.testing.assert_equal(gg.load_model(path).get_weights(), model.get_weights())
                    use(path, original, data, out)
                else:
                    with_document(original, path, lambda text, dice=dice: mutated_document(text, dice))
                    use(path, original, data, out)
                outcomes[f"{kind} opened"] += 1
            except gg.GgnetError:
                outcomes[f"{kind} refused"] += 1
            except Exception as error:
                outcomes["faults"] += 1
                frame = traceback.extract_tb(error.__traceback__)[-1]
                print(f"Seed {seed}: {error!r:.200} at {frame.filename}:{frame.lineno}", file=sys.stderr)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return outcomes


if __name__ == "__main__":
    print(json.dumps(counts := run(*map(int, sys.argv[1:]))))
    sys.exit(bool(counts["faults"]))
