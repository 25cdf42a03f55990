"""Files of each kind that version 2 of the format added open, whole. `released/make_kinds.py` wrote them."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

import ggnet as gg
from ggnet.formats.gguf import archive
from tests.formats.released import kinds
from tests.helpers import assert_close

RELEASED = Path(__file__).with_name("released")


def opened(path):
    return (
        gg.load_lora(kinds.base(), path)
        if path.stem == "adapter"
        else gg.load_model(path, kinds.CUSTOM_OBJECTS, backend="cpu")
    )


def assert_as_released(name, value):
    expected = json.loads((RELEASED / "version_2/expected.json").read_text())[name]
    for ours, theirs in zip(kinds.USES[name](value), expected, strict=True):
        assert_close(np.asarray(ours), np.array(theirs))


def version_of(path):
    return gguf.GGUFReader(path).fields["ggnet.format_version"].contents()


@pytest.mark.parametrize("name", kinds.USES)
def test_a_file_predicts_and_works_on(name):
    assert_as_released(name, opened(RELEASED / f"version_2/{name}.gguf"))


@pytest.mark.parametrize("name", ["subclassed", "glm", "lora"])
def test_the_new_kinds_open_where_they_say_version_1(name, tmp_path):
    """As they did between the two releases."""
    key, data = b"ggnet.format_version\4\0\0\0", (RELEASED / f"version_2/{name}.gguf").read_bytes()
    (path := tmp_path / "m.gguf").write_bytes(data.replace(key + b"\2", key + b"\1"))
    assert version_of(path) == 1
    assert_as_released(name, opened(path))


def test_each_version_has_kept_files(tmp_path):
    kinds.base().save(tmp_path / "m.gguf")
    assert version_of(tmp_path / "m.gguf") == archive.FORMAT_VERSION
    for version in range(1, archive.FORMAT_VERSION + 1):
        assert set(map(version_of, RELEASED.glob(f"version_{version}/[!i]*.gguf"))) == {version}
