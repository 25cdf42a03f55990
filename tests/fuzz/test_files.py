"""Damaged model files and importance files. GGNET_FUZZ multiplies the number of rounds."""

import json
import os
import sys

import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.errors import FileFormatError
from ggnet.formats import limits
from tests.helpers import python

ROUNDS = int(400 * float(os.environ.get("GGNET_FUZZ", 1)))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's caps")]


def test_a_damaged_file_works_or_is_refused():
    done = python(
        f"import json, tests.fuzz.files as files; print(json.dumps(files.run({ROUNDS})))", check=False, timeout=None
    )
    last_line = done.stdout.splitlines()[-1:]
    assert done.returncode == 0, f"At seed {last_line}: {done.stderr}"
    outcomes = json.loads(*last_line)
    assert "faults" not in outcomes, done.stderr
    assert len(outcomes) == 6 and min(outcomes["description opened"], outcomes["importance opened"]) > ROUNDS / 50


def test_files_past_the_limits_are_refused_quickly(tmp_path):
    code = """
        import json, struct, time, pytest
        from pathlib import Path
        from tests.fuzz.files import cap, with_document

        good, bad = Path(sys.argv[1], "good"), Path(sys.argv[1], "bad")
        gg.Sequential([gg.Input((2,)), L.Dense(2)]).save(good)
        template = gg.load_model(good).get_config()

        def refused(message, open=gg.load_model):
            cap()
            start = time.process_time()
            with pytest.raises(gg.GgnetError, match=message):
                open(bad)
            assert time.process_time() - start < 5, message

        def described(message, model):
            with_document(good, bad, lambda text: json.dumps(json.loads(text) | {"model": model}))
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
            with_document(good, bad, lambda _: document)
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
