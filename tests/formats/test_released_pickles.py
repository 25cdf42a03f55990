"""Pickles of earlier releases open, predict and train on. `released/make_pickles.py` wrote them."""

import hashlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import ggnet as gg
from tests.formats.released import uses
from tests.helpers import assert_close

RELEASED = Path(__file__).with_name("released")
#: A folder is added here once, and its digest never changes.
DIGESTS = {
    "release_0.1.0": "4e603ab8628a2127b5a8f02e43930b0f5ec0186af7b5658417465689910bead9",
    "version_1": "4fc143f4f1dc0b40a20c4f9d702f985c85f726d2a178cfe7c9d49c85fd87fd8d",
    "version_2": "ade9362c253d032775d226e4c01dacb7bb36410329f03564218ec4b366498803",
}

pytestmark = pytest.mark.filterwarnings("error", "ignore::sklearn.exceptions.InconsistentVersionWarning")


def assert_as_released(path, value):
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    for ours, theirs in zip(uses.results(path.stem, value), expected, strict=True):
        assert_close(ours, np.array(theirs))


def kept(pattern):
    return pytest.mark.parametrize("path", sorted(RELEASED.glob(f"release_*/{pattern}")), ids=lambda path: path.stem)


@kept("*.pickle")
def test_a_pickle_predicts_and_trains_on(path):
    assert_as_released(path, pickle.loads(path.read_bytes()))


@kept("*.pickle")
def test_a_pickle_can_be_pickled_again(path):
    assert_as_released(path, pickle.loads(pickle.dumps(pickle.loads(path.read_bytes()))))


@kept("*.gguf")
def test_a_file_predicts_and_trains_on(path):
    assert_as_released(path, gg.load_model(path, vars(uses)))


@pytest.mark.parametrize("name", ["sequential", "branching", "frame", "frame_own_loss", "every_layer", "midway"])
def test_an_unpickled_model_saves(name, tmp_path):
    path = RELEASED / "release_0.1.0" / f"{name}.pickle"
    pickle.loads(path.read_bytes()).save(tmp_path / "m.gguf")
    assert_as_released(path, gg.load_model(tmp_path / "m.gguf", vars(uses)))


def test_the_kept_files_are_as_they_were_released():
    def digest(folder):
        return hashlib.sha256(b"".join(x.name.encode() + x.read_bytes() for x in sorted(folder.iterdir()))).hexdigest()

    assert {folder.name: digest(folder) for folder in RELEASED.glob("[a-z]*/")} == DIGESTS
