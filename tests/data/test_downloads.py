"""`get_file` and the data sets, against a local server and small files. No test knows a real address."""

import gzip
import hashlib
import http.server
import importlib
import io
import json
import os
import pickle
import tarfile
import tempfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ggnet as gg
from ggnet.datasets import cifar, stored
from ggnet.errors import ArgumentError, FileFormatError, MissingFileError
from ggnet.utils import get_file


@pytest.fixture(scope="module")
def _server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(name := self.path[1:])
            if name not in server.files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(server.files[name]) + 10 * name.startswith("short"))
            self.end_headers()
            self.wfile.write(server.files[name])

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def server(_server, tmp_path, monkeypatch):
    _server.files, _server.asked, _server.cache = {}, [], tmp_path / "home" / "datasets"
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "*")
    for module in (stored, cifar):
        monkeypatch.setattr(module, "ORIGIN", _server.url)
    return _server


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def tar_of(members):
    """A member is bytes, or a type and what it links to."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (info.type, info.linkname), content = content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def zip_of(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def npz_of(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        {"origin": "a.zip"},
        {"origin": "a.zip", "fname": "b.bin", "cache_subdir": "x/y"},
        {"origin": "a.zip", "extract": True},
        {"origin": "a.zip", "fname": "b.c.zip", "extract": True, "archive_format": "zip"},
        {"origin": "a.tgz", "fname": "photos", "untar": True},
        {"origin": "a.tgz", "fname": "a.tar.gz", "extract": True, "cache_subdir": ""},
    ],
)
def test_files_lie_where_keras_puts_them(server, tmp_path, arguments):
    import keras

    members = {"top/one.txt": b"1", "top/deep/two.txt": b"22"}
    server.files = {"a.zip": zip_of(members), "a.tgz": tar_of(members)}
    found = []
    for name, function in {"ours": get_file, "theirs": keras.utils.get_file}.items():
        (home := tmp_path / name).mkdir()
        path = function(**arguments | {"origin": server.url + arguments["origin"]}, cache_dir=home)
        found.append((os.path.relpath(path, home), files_in(home)))
    assert found[0] == found[1]


def test_a_file_is_downloaded_only_if_it_is_missing_or_wrong(server):
    server.files = {"a": b"right"}
    path = Path(get_file("a", server.url + "a", file_hash=sha256(b"right")))
    assert path == server.cache / "a"
    get_file("a", server.url + "a", md5_hash=hashlib.md5(b"right").hexdigest())
    path.write_bytes(b"wrong")
    get_file("a", server.url + "a")
    assert (len(server.asked), path.read_bytes()) == (1, b"wrong")
    get_file("a", server.url + "a", file_hash=sha256(b"right"))
    get_file("a", server.url + "a", force_download=True)
    assert (len(server.asked), path.read_bytes()) == (3, b"right")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [("absent", MissingFileError, "404"), ("short", MissingFileError, "4 of 14"), ("other", FileFormatError, "sha256")],
)
def test_a_failed_download_says_where_to_put_the_file_and_changes_nothing(server, name, error, message):
    server.files = {"short": b"half", "other": b"bad"}
    for before in ({}, {"a": b"old"}):
        with pytest.raises(error, match=f"{server.url}{name}.*{message}.*save it as {server.cache}/a"):
            get_file("a", server.url + name, file_hash=sha256(b"good"))
        assert files_in(server.cache) == before
        (server.cache / "a").write_bytes(b"old")


@pytest.mark.parametrize("arguments", [{"fname": "../a"}, {"fname": ".."}, {"hash_algorithm": "crc"}, {"origin": None}])
def test_bad_arguments_are_refused_before_any_request(server, arguments):
    with pytest.raises(ArgumentError, match=next(iter(arguments))):
        get_file(**{"origin": server.url + "a"} | arguments)
    assert server.asked == []


def test_a_cache_that_cannot_be_written_is_still_read(server, tmp_path, monkeypatch):
    server.files = {"new": b"1"}
    server.cache.mkdir(parents=True)
    (server.cache / "a.zip").write_bytes(zip_of({"one": b"2"}))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    # File modes do not bind root.
    monkeypatch.setattr(os, "access", lambda *_: False)
    paths = [
        get_file(name, server.url + name, extract=x) for name, x in [("a.zip", False), ("a.zip", True), ("new", False)]
    ]
    spare = tmp_path / ".keras" / "datasets"
    assert list(map(Path, paths)) == [server.cache / "a.zip", spare / "a_extracted", spare / "new"]
    assert files_in(spare) == {"a_extracted/one": b"2", "new": b"1"}


def test_an_archive_stays_inside_its_folder(server, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_bytes(b"kept")
    paths = {"good": b"1", "../up": b"2", f"{outside}/kept": b"3", "../a_extracted_too/x": b"4"}
    links = {
        "door": (tarfile.SYMTYPE, str(outside)), "door/kept": b"5", "hard": (tarfile.LNKTYPE, "../a.tgz"),
        "loop": (tarfile.SYMTYPE, "loop"), "device": (tarfile.CHRTYPE, ""), "pipe": (tarfile.FIFOTYPE, ""),
        "twin": (tarfile.SYMTYPE, "good"),
    }  # fmt: skip
    server.files = {"a.tgz": tar_of(paths | links), "b.zip": zip_of(paths)}
    for name, count, expected in [("a.tgz", 8, {"twin": b"1", "door/kept": b"5"}), ("b.zip", 3, {})]:
        with pytest.warns(UserWarning, match=f"{count} members"):
            assert files_in(get_file(name, server.url + name, extract=True)) == {"good": b"1"} | expected
    assert sorted(os.listdir(server.cache)) == ["a.tgz", "a_extracted", "b.zip", "b_extracted"]
    assert files_in(outside) == {"kept": b"kept"}
    assert all(not path.is_symlink() and (path.is_file() or path.is_dir()) for path in server.cache.rglob("*"))


def test_links_that_are_already_in_the_folder_are_not_written_through(server, tmp_path):
    (folder := server.cache / "a_extracted").mkdir(parents=True)
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_bytes(b"kept")
    (folder / "door").symlink_to(outside)
    (folder / "hard").hardlink_to(outside / "kept")
    server.files = {"a.zip": zip_of({"door/kept": b"1", "hard": b"2"})}
    with pytest.warns(UserWarning, match="door/kept"):
        get_file("a.zip", server.url + "a.zip", extract=True)
    assert files_in(outside) == {"kept": b"kept"}


def test_a_damaged_archive_is_named_and_leaves_no_folder(server):
    server.files = {"a.tgz": tar_of({"a": b"1", "b": np.random.default_rng(0).bytes(100_000)})[:50_000], "b.txt": b"no"}
    with pytest.raises(FileFormatError, match=r"unpack .*a\.tgz"):
        get_file("a.tgz", server.url + "a.tgz", extract=True)
    with pytest.warns(UserWarning, match="no archive"):
        get_file("b.txt", server.url + "b.txt", extract=True)
    assert sorted(os.listdir(server.cache)) == ["a.tgz", "b.txt"]


def small_files(name):
    """By the name that the server has for each, with the one that the checksum is of first."""
    random = np.random.default_rng(0)

    def pixels(*shape):
        return random.integers(256, size=shape, dtype=np.uint8)

    def texts(count):
        return np.fromiter((random.integers(1, 30, random.integers(2, 12)).tolist() for _ in range(count)), object)

    def batch(rows, *keys):
        labels = {key: random.integers(10, size=rows).tolist() for key in keys}
        # Rows repeat, to pack well.
        return pickle.dumps({b"data": np.resize(pixels(3, 3072), (rows, 3072)), b"batch_label": b"x"} | labels, 3)

    match name:
        case "mnist":
            arrays = {"x_train": pixels(5, 28, 28), "y_train": pixels(5), "x_test": pixels(2, 28, 28)}
            return {"mnist.npz": npz_of(**arrays, y_test=pixels(2))}
        case "fashion_mnist":
            kinds = {"labels-idx1": bytes(8) + pixels(3).tobytes(), "images-idx3": bytes(16) + pixels(3, 784).tobytes()}
            return {f"{x}-{kind}-ubyte.gz": gzip.compress(kinds[kind]) for x in ("train", "t10k") for kind in kinds}
        case "cifar10":
            # Keras spreads one row over each 10,000.
            members = {f"data_batch_{number}": batch(1, b"labels") for number in range(1, 6)}
            members["test_batch"] = batch(4, b"labels")
            return {"cifar-10-python.tar.gz": tar_of({f"cifar-10-batches-py/{x}": members[x] for x in members})}
        case "cifar100":
            members = {f"cifar-100-python/{x}": batch(4, b"fine_labels", b"coarse_labels") for x in ("train", "test")}
            return {"cifar-100-python.tar.gz": tar_of(members)}
        case "imdb":
            arrays = npz_of(x_train=texts(20), y_train=np.arange(20), x_test=texts(15), y_test=np.arange(15))
            return {"imdb.npz": arrays}
        case "reuters":
            return {"reuters.npz": npz_of(x=texts(30), y=np.arange(30))}
    return {f"{name}.npz": npz_of(x=random.normal(size=(700, 8)).astype(np.float32), y=random.normal(size=700))}


WORDS = [
    {}, {"num_words": 20, "skip_top": 6, "maxlen": 9, "seed": 1}, {"oov_char": None, "num_words": 15},
    {"start_char": None, "index_from": 0, "maxlen": 8}, {"start_char": None, "oov_char": 0},
]  # fmt: skip
CALLS = {
    "mnist": [{}, {"path": "other.npz"}], "fashion_mnist": [{}], "cifar10": [{}],
    "cifar100": [{}, {"label_mode": "coarse"}],
    "imdb": WORDS, "reuters": [*WORDS, {"test_split": 0.5}], "boston_housing": [{}, {"test_split": 0, "seed": 2}],
    "california_housing": [{}, {"version": "small", "test_split": 0.33}],
}  # fmt: skip


def redirect_keras(name, server, monkeypatch):
    """Keras's module, which now asks the local server, and the list of what it would have asked for."""
    import keras

    module, asked = importlib.import_module(f"keras.src.datasets.{name}"), []

    def local(fname, origin, file_hash=None, **rest):
        asked.append((origin, file_hash))
        return keras.utils.get_file(
            fname, server.url + origin.rpartition("/")[2], cache_dir=server.cache.parent, **rest
        )

    server.cache.mkdir(parents=True)
    monkeypatch.setattr(module, "get_file", local)
    return module, asked


ORIGINS = stored.ORIGIN, cifar.ORIGIN


@pytest.mark.parametrize("name", CALLS)
def test_a_data_set_equals_that_of_keras_and_uses_its_files(server, monkeypatch, name):
    server.files, ours = small_files(name), getattr(gg.datasets, name)
    theirs, asked = redirect_keras(name, server, monkeypatch)
    checksum = getattr(ours, "CHECKSUM", None)
    monkeypatch.setattr(ours, "CHECKSUM", sha256(next(iter(server.files.values()))), raising=False)
    for arguments in CALLS[name]:
        expected = sum(theirs.load_data(**arguments), ())
        server.asked.clear()
        for number, (got, wanted) in enumerate(zip(sum(ours.load_data(**arguments), ()), expected, strict=True)):
            wanted = wanted[::10_000] if name == "cifar10" and number < 2 else wanted
            assert (got.dtype, got.tolist()) == (wanted.dtype, wanted.tolist())
        assert server.asked == []
    assert set(asked) == {(ORIGINS["cifar" in name] + file, checksum) for file in server.files}
    monkeypatch.setenv("KERAS_HOME", str(server.cache / "empty"))
    ours.load_data()
    assert sorted(server.asked) == sorted(server.files)


@pytest.mark.parametrize("name", ["imdb", "reuters"])
def test_the_words_and_topics_are_those_of_keras(server, monkeypatch, name):
    server.files = {f"{name}_word_index.json": (content := json.dumps({"the": 1, "café": 2}).encode())}
    ours, (theirs, asked) = getattr(gg.datasets, name), redirect_keras(name, server, monkeypatch)
    expected = theirs.get_word_index()
    assert asked[0][1] == ours.INDEX_CHECKSUM
    monkeypatch.setattr(ours, "INDEX_CHECKSUM", hashlib.md5(content).hexdigest())
    assert ours.get_word_index() == expected
    assert name == "imdb" or ours.get_label_names() == theirs.get_label_names()


def test_the_cifar_archive_of_keras_2_is_used(server, monkeypatch):
    (content,) = small_files("cifar100").values()
    server.cache.mkdir(parents=True)
    (server.cache / "cifar-100-python.tar.gz").write_bytes(content)
    monkeypatch.setattr(gg.datasets.cifar100, "CHECKSUM", sha256(content))
    assert gg.datasets.cifar100.load_data()[0][0].shape == (4, 32, 32, 3)


def test_a_pickle_of_python_2_is_read():
    dtype = b"cnumpy\ndtype\n(S'u1'\nI0\nI1\ntR(I3\nS'|'\nNNNI-1\nI-1\nI0\ntb"
    start = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
    content = b"(dS'data'\n" + start + b"(I1\n(I1\nI2\nt" + dtype + b"I00\nS'\\xff\\x01'\ntbs."
    assert stored.unpickled(io.BytesIO(content))["data"].tolist() == [[255, 1]]


def test_no_code_of_a_pickle_runs(server, monkeypatch, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    server.files = {"reuters.npz": npz_of(x=np.array([Maker()]), y=np.arange(1))}
    monkeypatch.setattr(gg.datasets.reuters, "CHECKSUM", None)
    with pytest.raises(FileFormatError, match=r"reuters\.npz.*mkdir"):
        gg.datasets.reuters.load_data()
    assert not (tmp_path / "made").exists()
