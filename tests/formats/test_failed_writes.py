"""A write that fails at any byte, of any kind of file, raises and leaves the earlier file as it was."""

import contextlib
import functools
import os
import signal
import sys

import gguf
import numpy as np
import pytest

import ggnet as gg
from ggnet import callbacks as C
from ggnet import errors
from ggnet import layers as L
from ggnet.quant import on_disk
from tests.helpers import IS_LONG_RUN, mlp, normal, python

resource = pytest.importorskip("resource")
X, Y = normal(4, 32), normal(4, 8)


def network():
    # Its last tensor ends the file, with no padding whose write could fail in its place.
    model = gg.Sequential([gg.Input((32,)), L.Dense(8, name="head")], name="net")
    model.compile("adam", "mse")
    model.fit(X, Y, verbose=0)
    return model


def mixing(model, folder):
    a, b = (str(folder.with_name(name)) for name in "ab")
    model.save(a)
    gg.quantize(model, "q8_0").save(b)
    return lambda: on_disk.mix(a, b, str(folder / "file"), "kernel")


def fitting(callback):
    def prepare(model, folder):
        # A rate of 0, so that each try writes as many bytes.
        model.compile(gg.optimizers.SGD(0.0), "mse")
        return lambda: model.fit(X, Y, verbose=0, shuffle=False, callbacks=[callback(folder / "file")])

    return prepare


def saving(make, method="save"):
    return lambda model, folder: functools.partial(getattr(make(model), method), folder / "file")


WRITERS = {
    "model": saving(lambda model: model),
    "weights": saving(lambda model: model, "save_weights"),
    "quantized": saving(lambda model: gg.quantize(model, "q4_0")),
    "importance": saving(lambda model: gg.importance(model, X, verbose=0)),
    "mix": mixing,
    "c": lambda model, folder: lambda: gg.export_c(model, folder),
    "checkpoint": fitting(C.ModelCheckpoint),
    "log": fitting(C.CSVLogger),
    "longer log": fitting(lambda path: C.CSVLogger(path, append=True)),
}


@contextlib.contextmanager
def files_limited_to(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_a_write_that_fails_at_any_offset(kind, tmp_path):
    (folder := tmp_path / "out").mkdir()
    WRITERS[kind](network(), folder)()
    before, write = contents(folder), WRITERS[kind](network(), folder)
    # Only the last bytes are all tried, unless the run is a long one.
    stride, last = 1 if IS_LONG_RUN else 7, max(0, max(map(len, before.values())) - 64)
    for limit in [*range(0, last, stride), *range(last, 100_000)]:
        try:
            with files_limited_to(limit):
                write()
            break
        except errors.FileAccessError:
            assert contents(folder) == before, limit
    after = contents(folder)
    # The first limit that it passed under is the size of a whole file.
    assert max(map(len, after.values())) == limit
    assert after != before
    if kind not in ("c", "log", "longer log"):
        assert gguf.GGUFReader(folder / "file").tensors


def test_bytes_that_vanish_without_an_error_are_noticed(tmp_path, monkeypatch):
    model = network()
    model.save(tmp_path / "m.gguf")
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda file: os.ftruncate(file, 100))
    with pytest.raises(errors.FileAccessError, match="only 100 of"):
        network().save(tmp_path / "m.gguf")
    assert contents(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, where not even root can write")
@pytest.mark.parametrize("make", [C.ModelCheckpoint, C.CSVLogger])
@pytest.mark.parametrize("name", ["m.gguf", "{epoch}.gguf"])
def test_a_folder_that_cannot_be_written_raises_before_the_first_step(make, name):
    model = mlp()
    with pytest.raises(errors.FileAccessError, match="Cannot write /proc/"):
        model.fit(normal(4, 6), normal(4, 3), callbacks=[make(f"/proc/{name}")])
    assert model.optimizer.iterations == 0


@pytest.mark.parametrize(
    ("name", "message"), [("", "folder"), ("old.keras", "Keras file"), ("{val_loss:.2f}.gguf", "with validation")]
)
def test_any_other_checkpoint_that_must_fail_raises_before_the_first_step(name, message, tmp_path):
    (tmp_path / "old.keras").write_bytes(b"PK\x03\x04")
    model = mlp()
    with pytest.raises(gg.GgnetError, match=message):
        model.fit(normal(4, 6), normal(4, 3), callbacks=[C.ModelCheckpoint(tmp_path / name)])
    assert model.optimizer.iterations == 0
    assert list(contents(tmp_path)) == ["old.keras"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/stdout")
def test_a_log_can_go_to_a_device():
    code = 'mlp().fit(normal(4, 6), normal(4, 3), 4, 2, 0, [gg.callbacks.CSVLogger("/dev/stdout")])'
    assert [line.split(",")[0] for line in python(code).stdout.split()] == ["epoch", "0", "1"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/stdout")
def test_a_file_behind_the_standard_output_is_not_replaced(tmp_path):
    code = """
        import os
        os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        print("before", flush=True)
        mlp().fit(normal(4, 6), normal(4, 3), 4, 2, 0, [gg.callbacks.CSVLogger("/dev/stdout")])
        print("after")
    """
    python(code, tmp_path / "job.log")
    lines = (tmp_path / "job.log").read_text().split()
    assert [line.split(",")[0] for line in lines] == ["before", "epoch", "0", "1", "after"]


def written(path, metadata, **tensors):
    writer = gguf.GGUFWriter(path, "llama")
    for add in metadata:
        add(writer)
    for name, values in tensors.items():
        writer.add_tensor(name, np.float32(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def test_a_part_of_a_split_file_is_not_mixed(tmp_path):
    part = written(tmp_path / "m-00001-of-00002.gguf", [lambda writer: writer.add_uint16("split.count", 2)], w=[1])
    whole = written(tmp_path / "whole.gguf", [], w=[2])
    for pair in ((part, whole), (whole, part)):
        with pytest.raises(errors.FileFormatError, match=r"one of 2 parts.*--merge"):
            on_disk.mix(*pair, str(tmp_path / "out.gguf"), "w")


def test_a_file_with_quantized_tensors_gives_their_version(tmp_path):
    (folder := tmp_path / "out").mkdir()
    mixing(network(), folder)()
    fields = [
        gguf.GGUFReader(tmp_path / name).get_field("general.quantization_version") for name in ("b", "out/file", "a")
    ]
    assert [field and field.contents() for field in fields] == [gguf.GGML_QUANT_VERSION] * 2 + [None]


def test_an_expert_that_saw_no_rows_has_an_importance_of_one(tmp_path):
    tensors = {
        "w.in_sum2": [[8, 12], [0, 0], [1, 3]],
        "w.counts": [[4], [0], [2]],
        "v.in_sum2": [[0]],
        "v.counts": [[0]],
    }
    loaded = gg.Importance.load(written(tmp_path / "i.gguf", [lambda writer: writer.add_type("imatrix")], **tensors))
    assert (loaded["w"].tolist(), loaded["v"].tolist()) == ([2, 3, 1, 1, 0.5, 1.5], [1])
