"""Damaged files of every kind. GGNET_FUZZ multiplies their number."""

import os
import signal
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.errors import FileFormatError
from ggnet.formats import blame, limits
from ggnet.formats.gguf import archive, container
from ggnet.formats.keras.weights import Matches
from ggnet.pretrained.checkpoints import Folder
from tests.fuzz import worker
from tests.fuzz.damage import judging, originals
from tests.helpers import python

FILES = int(300 * float(os.environ.get("GGNET_FUZZ", 1)))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's caps")]


def without_checksums():
    class Equal(str):
        def __ne__(self, other):
            return False

    return mock.patch.object(archive, "_checksum", lambda _: Equal())


def with_a_changed_weight_misplaced():
    """Only a damaged file shows it: an extreme value changes places with its neighbour."""
    real = Folder.read

    def read(*args):
        flat = (values := real(*args).copy()).reshape(-1)
        if flat.size > 1 and abs(flat[at := np.abs(flat).argmax()]) > 100:
            flat[[at - 1, at]] = flat[[at, at - 1]]
        return values

    return mock.patch.object(Folder, "read", read)


def with_halves_misread():
    real = Matches.add
    return mock.patch.object(
        Matches, "add", lambda *args: real(*args[:3], args[3] * (1 if args[3].itemsize == 4 else 2))
    )


def with_a_signal():
    return mock.patch.object(container.Source, "damaged", lambda *_: os.kill(os.getpid(), signal.SIGTERM))


#: Each with the reader to try, and what the fuzzer must say.
FAULTS = [
    (without_checksums, "weights", "no checksum has noticed"),
    (with_a_changed_weight_misplaced, "safetensors", "from another place in the file"),
    (with_halves_misread, "weights.h5", "a value that the file lacks"),
    (lambda: mock.patch.object(blame, "MALFORMED", ()), "adapter", "Error"),
    (with_a_signal, "imatrix", "ended with SIGTERM"),
]


def judge_with_faults(task, folder, out):
    """With a planted fault, it tries that reader's seeds until one fails."""
    if isinstance(task, int):
        return judging.judge(task, folder, out)
    plant, reader, _ = FAULTS[task[0]]
    with plant():
        seeds = (seed for seed in range(20_000) if originals.chosen(seed, folder)[0] == reader)
        return next(x for x in (judging.judge(seed, folder, out) for seed in seeds) if x.outcome == "FAILED")


def test_a_damaged_file_works_or_is_refused_and_a_planted_fault_is_caught(tmp_path):
    """In one test, since the originals and a worker's start cost more than all the files."""
    originals.write(tmp_path, with_tensorflow=False)
    planted = [(number,) for number in range(len(FAULTS))]
    found = dict(worker.verdicts([*range(FILES), *planted], tmp_path, judge=judge_with_faults))
    for task, (*_, message) in zip(planted, FAULTS, strict=True):
        assert message in found.pop(task).detail
    assert {seed: x.detail for seed, x in found.items() if x.outcome == "FAILED"} == {}
    counts = Counter((originals.chosen(seed, tmp_path)[0], x.outcome == "refused") for seed, x in found.items())
    assert len(counts) == 2 * len(originals.READERS), "Each reader must open some files, and refuse some."


def test_files_past_the_limits_are_refused_quickly(tmp_path):
    code = """
        import json, resource, signal, struct, time, pytest
        from pathlib import Path
        from tests.fuzz.damage.layouts import with_document

        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        good, bad = Path(sys.argv[1], "good"), Path(sys.argv[1], "bad")
        gg.Sequential([gg.Input((2,)), L.Dense(2)]).save(good)
        template = gg.load_model(good).get_config()

        def refused(message, open=gg.load_model):
            signal.setitimer(signal.ITIMER_PROF, 10)
            start = time.process_time()
            with pytest.raises(gg.GgnetError, match=message):
                open(bad)
            assert time.process_time() - start < 5, message

        def described(message, model):
            bad.write_bytes(with_document(good.read_bytes(), lambda x: json.dumps(json.loads(x) | {"model": model})))
            refused(message)

        def raw(message, tensors, keys, rest=b"", size=0):
            bad.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest)
            os.truncate(bad, max(size, bad.stat().st_size))
            refused(message), refused(message, gg.Importance.load)

        def text(value):
            return struct.pack("<Q", len(value)) + value

        def sequential(number, *layers):
            return template | {"id": 100 + number, "config": template["config"] | {"input": None, "layers": layers}}

        doubled = dense = template["config"]["layers"][0]
        for level in range(40):
            doubled = sequential(level, doubled, {"same_as": doubled["id"]})
        described("50,000 uses of layers", doubled)
        described("50,000 uses of layers", sequential(0, dense, *[{"same_as": dense["id"]}] * 10**6))
        described("200 levels", json.loads("[" * 300 + "]" * 300))
        for units in (10**9, 10**15, 10**30):
            wide = dense | {"config": dense["config"] | {"units": units}}
            described("memory|units|shape", template | {"config": template["config"] | {"layers": [wide]}})
        for message, document in {"RecursionError": "[" * 10**6, "67,108,864 bytes": " " * (65 << 20)}.items():
            bad.write_bytes(with_document(good.read_bytes(), lambda _: document))
            refused(message)

        raw("tensors, and the limit", 2**60, 0)
        raw("keys, and the limit", 0, 2**60)
        raw("ends after", 0, 1, struct.pack("<Q", 2**62))
        raw("header is larger", 0, 1, struct.pack("<Q", 3 << 30), size=4 << 30)
        raw("items in arrays", 0, 1, text(b"a") + struct.pack("<IIQ", 9, 8, 2**28), size=4 << 30)
        raw("levels of arrays", 0, 1, text(b"a") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 10**5)
        raw("its tensors need", 1, 0, text(b"a") + struct.pack("<I2QIQ", 2, 2**40, 2**40, 0, 0))
        same = b"".join(text(b"%d" % n) + struct.pack("<IQIQ", 1, 2**20, 0, 0) for n in range(10**4))
        raw("overlap", 10**4, 0, same, size=8 << 20)
        for data, message in {(2**31 - 1, 0): "entries", (1, 2**30): "bytes in a name"}.items():
            bad.write_bytes(struct.pack("<2i", *data))
            refused(message, gg.Importance.load)
    """
    python(code, tmp_path)


def test_what_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    model = gg.Sequential([gg.Input((2,)), *(L.Dense(2) for _ in range(9))])
    monkeypatch.setattr(limits, "MOST_LAYER_CALLS", 10)
    model.save(tmp_path / "m.gguf")
    model.add(L.Dense(2))
    with pytest.raises(FileFormatError, match="10 uses of layers"):
        model.save(tmp_path / "m.gguf")
    assert len(gg.load_model(tmp_path / "m.gguf").layers) == 9
