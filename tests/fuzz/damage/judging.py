"""Damages the file of one seed, opens it, and holds its numbers to the original's and to another reader's."""

import contextlib
import functools
import os
import shutil
import signal
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ggnet as gg
from ggnet.formats.keras import hdf5
from tests.fuzz.damage import changes, forking, layouts, originals, uses, witnesses
from tests.fuzz.trial import Verdict

#: "refused later" opened with sound weights, and then `predict` raised one of ggnet's errors.
OUTCOMES = "refused", "refused later", "same", "other", "FAILED"
#: Of processor time. Past them, a file ends its process with SIGPROF.
MOST_SECONDS = 20
#: The share of the files that open which also get each later use.
_LATER = 0.12


class Format(NamedTuple):
    use: Any
    witness: Any
    #: The kinds of damage. One that is listed twice is twice as common.
    damages: list
    #: Those that leave the checksums as they were, and so may change no number.
    checksummed: list = []  # noqa: RUF012


_ANY_GGUF = [layouts.gguf_bytes, layouts.gguf_bytes, layouts.gguf_metadata, layouts.gguf_tensors]
_OWN = witnesses.of_gguf, [*_ANY_GGUF, *[layouts.gguf_document] * 6, layouts.gguf_sealed_tensors], _ANY_GGUF
_ZIPPED = [*[layouts.zip_bytes] * 3, *[layouts.zipped_config] * 6, layouts.zipped_weights, layouts.zipped_text]
_HDF5 = [layouts.hdf5_bytes, layouts.hdf5_objects]
_FORMATS = {
    "model": Format(uses.model, *_OWN),
    "weights": Format(uses.weights, *_OWN),
    "fit": Format(uses.fit, *_OWN),
    "adapter": Format(uses.adapter, *_OWN),
    **dict.fromkeys(("importance", "imatrix"), Format(uses.importance, witnesses.of_importance, _ANY_GGUF)),
    "keras": Format(uses.model, witnesses.of_zip, _ZIPPED, [layouts.zip_bytes]),
    "h5": Format(uses.model, witnesses.of_hdf5, [*_HDF5, *[layouts.hdf5_description] * 2]),
    "weights.h5": Format(uses.weights, witnesses.of_hdf5, _HDF5),
    "safetensors": Format(uses.pretrained, witnesses.of_folder, []),
    "llama.cpp": Format(uses.pretrained, witnesses.of_gguf, [*_ANY_GGUF, layouts.gguf_metadata]),
}


class Case(NamedTuple):
    format: Format
    original: Path
    path: Path
    dice: changes.Dice
    is_checksummed: bool = False


@functools.cache
def _contents(original):
    if original.is_file():
        return original.read_bytes()
    return {x.relative_to(original).as_posix(): x.read_bytes() for x in sorted(original.rglob("*")) if x.is_file()}


def _write_folder(path, files, dice):
    (name,) = dice.choices(
        list(files), [3 if x.endswith(("safetensors", "tokenizer.json")) or x == "config.json" else 1 for x in files]
    )
    dice.tell(name, "removed" if (is_removed := dice.random() < 0.02) else "changed")
    for one, data in files.items():
        (path / one).parent.mkdir(exist_ok=True)
        if one != name or not is_removed:
            (path / one).write_bytes(layouts.by_suffix(name, data, dice) if one == name else data)


def damaged(seed, folder, scratch):
    reader, name, dice = originals.chosen(seed, folder)
    case, contents = Case(_FORMATS[reader], folder / name, scratch / name, dice), _contents(folder / name)
    if isinstance(contents, dict):
        shutil.rmtree(case.path, ignore_errors=True)
        case.path.mkdir()
        _write_folder(case.path, contents, dice)
        return case._replace(format=case.format._replace(witness=witnesses.of_folder))
    damage = changes.of_bytes if name.endswith(".dat") else dice.choice(case.format.damages)
    dice.tell("damage", damage.__name__)
    case.path.write_bytes(damage(contents, dice))
    return case._replace(is_checksummed=damage in case.format.checksummed)


@functools.cache
def _undamaged(use, witness, original):
    try:
        opened = use(original, original.name, original)
        return opened.weights, opened.answers(), witness(original)
    except gg.GgnetError as error:
        raise AssertionError("The original is refused.") from error


def _are_same(ours, theirs):
    return len(ours) == len(theirs) and all(
        a.equals(b) if hasattr(a, "equals") else np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True)
    )


def _bits(arrays):
    """All values, as integers that are equal where the float32s are. Padding and transposing change none."""
    flat = np.concatenate([[0], *(np.ravel(x).astype(np.float32) for x in arrays)], dtype=np.float32) + 0
    return np.where(np.isnan(flat), np.float32("nan"), flat).view(np.uint32).astype(np.uint64)


def _shapes(arrays):
    return [np.shape(x) for x in arrays]


def _require_true_to_the_file(case, weights):
    """For numbers that are not the original's."""
    assert not case.is_checksummed, "The numbers have changed, and no checksum has noticed."
    old_weights, _, (old_description, old) = _undamaged(*case.format[:2], case.original)
    try:
        description, new = case.format.witness(case.path)
    except Exception as error:
        raise AssertionError("The numbers have changed, in a file that another reader refuses.") from error
    stored, ours = _bits(new.values()), _bits(weights)
    assert np.isin(ours, stored).all(), "A weight has a value that the file lacks."
    if description != old_description or {k: np.shape(x) for k, x in new.items()} != {
        k: np.shape(x) for k, x in old.items()
    }:
        return
    # Not by their bits: the last digit of an importance's sum may be lost in the float32 of its mean.
    now, before = [new[name] for name in old], list(old.values())
    assert not _are_same(now, before), "The numbers have changed, though the file means the same."
    stored, was_stored = _bits(now), _bits(before)
    if _shapes(weights) == _shapes(old_weights):
        # Whatever the layout, a value must be where the one that it replaced was.
        is_in_place = np.isin(_bits(old_weights) << 32 | ours, was_stored << 32 | stored)
        assert is_in_place.all(), "A weight has a value from another place in the file."


def _verdict(case, out):
    old_weights, old_answers, _ = _undamaged(*case.format[:2], case.original)
    try:
        opened = case.format.use(case.path, case.original.name, case.original)
    except gg.GgnetError as error:
        return Verdict("refused", str(error))
    # ggnet's own files hold whatever was saved.
    is_own = case.format.checksummed is _ANY_GGUF
    assert is_own or all(np.isfinite(x).all() for x in opened.weights), "A weight is not finite."
    try:
        is_same = _are_same(opened.answers(), old_answers) and _are_same(opened.weights, old_weights)
        verdict = Verdict("same" if is_same else "other")
    except gg.GgnetError as error:
        verdict = Verdict("refused later", str(error))
    if verdict.outcome != "same":
        _require_true_to_the_file(case, opened.weights)
    for use in opened.later:
        if case.dice.random() < _LATER:
            with contextlib.suppress(gg.GgnetError):
                use(out)
    return verdict


def judge(seed, folder, out):
    # A hang in the HDF5 library then costs one second.
    hdf5.subprocess, hdf5._SECONDS = forking, 0
    os.environ["RUST_BACKTRACE"] = "0"
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    gg.utils.set_random_seed(0)
    try:
        return _verdict(damaged(seed, folder, out.parent), out)
    except BaseException:  # which a panic in Rust is
        return Verdict("FAILED", traceback.format_exc(-4))
