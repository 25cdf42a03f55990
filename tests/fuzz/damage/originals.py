"""The files that get damaged. They are tiny, because opening one should take milliseconds."""

import functools
import os
import shutil
import struct
import subprocess
import sys
import warnings
from pathlib import Path

import ggnet as gg
from ggnet import layers as L
from ggnet.formats.gguf import backups
from tests.formats.released import kinds
from tests.fuzz.damage import checkpoints, from_keras
from tests.fuzz.damage.changes import Dice
from tests.helpers import ROOT, integers, normal

#: Each reader's share of the files, and its originals. Those that need TensorFlow or llama.cpp come last.
READERS = {
    "model": (16, "branching quantized formula regression subclassed stateful text lora pretrained"),
    "weights": (13, "weights backup"),
    "fit": (8, "glm network ordinal cox ensemble"),
    "adapter": (11, "adapter"),
    "importance": (11, "importance"),
    "imatrix": (13, "imatrix.dat llama-imatrix"),
    "keras": (8, "sequential.keras functional.keras reading.keras unzipped 2.keras text.keras"),
    "h5": (3, "3.h5 2.0.h5 2.h5"),
    "weights.h5": (3, "3.weights.h5 shards 2.listed.h5"),
    "safetensors": (8, "llama llama gpt2 bert resnet vit"),
    "llama.cpp": (6, "byte-level sentence-piece llama-quantize"),
}
BRANCHING = [integers(7, 4, 3), normal(4, 4, 4, 1)], normal(4, 2)


def _names(reader):
    return READERS[reader][1].split()


@functools.cache
def lacking(folder):
    return [name for reader in READERS for name in _names(reader) if not (folder / name).exists()]


def chosen(seed, folder):
    """The reader, the name of the original, and the dice for its damage."""
    dice = Dice(seed)
    (reader,) = dice.choices(list(READERS), [share for share, _ in READERS.values()])
    name = dice.choice(_names(reader))
    return reader, _names(reader)[0] if name in lacking(folder) else name, dice


def _branching():
    ids, image = gg.Input((3,), name="ids"), gg.Input((4, 4, 1), name="image")
    text = ids >> L.Embedding(7, 4, mask_zero=True) >> L.Bidirectional(L.GRU(2))
    shared = gg.Sequential([L.Dense(4, "relu", kernel_regularizer="l2"), L.BatchNormalization()])
    seen = image >> L.Conv2D(1, 3) >> L.Flatten()
    first, *_ = gg.ops.split(shared(text) + shared(seen)[:, ::-1] * 2, 2, -1)
    model = gg.Model([ids, image], {"y": first})
    model.compile(gg.optimizers.AdamW(gg.optimizers.schedules.CosineDecay(0.01, 10)), "huber", metrics=["mae"])
    model.optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.fit(*BRANCHING, verbose=0, callbacks=[gg.callbacks.EarlyStopping("loss")])
    return model


def _wide():
    """Narrower rows would not be held in blocks."""
    return gg.Sequential([gg.Input((4,)), L.Dense(32), L.Dense(2), L.Dense(2, name="head")])


def _trained_base():
    (model := kinds.base()).compile("adam", "mse", metrics=["mae"])
    model.fit(kinds.ROWS, kinds.TARGETS, verbose=0)
    return model


def _on_a_frame(formula, head, loss):
    (model := gg.Sequential([head])).compile("rmsprop", loss)
    model.fit(formula, data=kinds.FRAME.dropna(), verbose=0)
    return model


def _write_own(folder):
    made = {
        "branching": _branching(),
        "quantized": gg.quantize(_wide(), "q4_0", overrides={"head": "f16"}),
        "formula": _on_a_frame("species ~ island * log(body_mass_g)", L.Dense(3), "sparse_categorical_crossentropy"),
        "regression": _on_a_frame("body_mass_g ~ sex + year", L.Dense(1), "mse"),
        "ordinal": kinds.fit("ordered(year) ~ poly(bill_depth_mm, 2) + day", hidden=(), weights="bill_length_mm"),
        "cox": kinds.fit("Surv(body_mass_g, year > 2007) ~ island + offset(bill_depth_mm / 9)", hidden=()),
        "ensemble": kinds.fit("body_mass_g ~ bill_length_mm + island", epochs=1),
        "pretrained": gg.pretrained.load(folder / "llama"),
        **{name: getattr(kinds, name)() for name in ("subclassed", "stateful", "text", "lora", "network", "glm")},
    }
    for name, value in made.items():
        value.save(folder / name)
    gg.save_lora(made["lora"], folder / "adapter")
    (model := _trained_base()).save_weights(folder / "weights")
    backups.write(model, str(folder / "backup"), {"best": normal(70)})
    (guide := gg.importance(kinds.base(), kinds.ROWS, verbose=0)).save(folder / "importance")
    entries = [
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 2, row.size) + row.astype("<f4").tobytes()
        for name, row in guide.items()
    ]
    (folder / "imatrix.dat").write_bytes(struct.pack("<i", len(entries)) + b"".join(entries))


def _llama_cpp(name, *arguments):
    environment = {key: x for key, x in os.environ.items() if not key.startswith(("VK_", "GGML_VK_"))}
    command = [Path(sys.prefix, f"llama/bin/llama-{name}"), *map(str, arguments)]
    subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=600)


def _write_for_llama_cpp(folder):
    def export(name, kind, is_byte_level, **options):
        (scratch := folder / "scratch").mkdir()
        model = gg.pretrained.load(checkpoints.llama(scratch, is_byte_level, **options))
        gg.pretrained.export_gguf(model, folder / name, kind)
        shutil.rmtree(scratch)

    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0, "rope_theta": 100.0}
    blocks = {"hidden_size": 32, "intermediate_size": 32}
    export("byte-level", "q8_0", True, **blocks)
    export("sentence-piece", "f32", False, head_dim=4, rope_parameters=rope | {"original_max_position_embeddings": 8})
    if Path(sys.prefix, "llama").exists():
        export("whole", "f16", True, tie_word_embeddings=False, **blocks)
        _llama_cpp("quantize", folder / "whole", folder / "llama-quantize", "Q4_0", 1)
        (text := folder / "text.txt").write_text(" ".join([checkpoints.TEXT] * 12))
        _llama_cpp("imatrix", "-m", folder / "whole", "-f", text, "-c", 16, "-t", 1, "-o", folder / "imatrix.gguf")
        (folder / "imatrix.gguf").rename(folder / "llama-imatrix")


def write(folder, with_tensorflow=True):
    folder.mkdir(exist_ok=True)
    gg.utils.clear_session()
    gg.utils.set_random_seed(0)
    with warnings.catch_warnings(action="ignore"):
        for name in dict.fromkeys(_names("safetensors")):
            (folder / name).mkdir()
            getattr(checkpoints, name)(folder / name)
        _write_own(folder)
        _write_for_llama_cpp(folder)
        from_keras.write(folder)
    if with_tensorflow and (python := Path(sys.prefix, "tensorflow/bin/python")).exists():
        environment = os.environ | {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": str(ROOT)}
        subprocess.run([python, "-m", from_keras.__name__, folder], env=environment, capture_output=True, check=True)
