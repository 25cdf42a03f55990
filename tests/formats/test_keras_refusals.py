"""Keras files that cannot be honoured, are damaged, or are made to exhaust the machine."""

import copy
import json
import struct
import sys
import zipfile

import h5py
import keras
import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet.formats.gguf.container import is_keras_file
from ggnet.formats.keras import budget
from tests.formats.keras_files import CONFIG, WEIGHTS, members_of, randomized, saved, with_config, with_weights, zipped
from tests.helpers import assert_same, python

pytestmark = pytest.mark.slow


KERNEL = "layers/dense/vars/0"


def small(K):
    x = K.Input((4, 4, 2), name="x")
    return K.Model(x, K.layers.Dense(3, name="head")(K.layers.UpSampling2D(2, name="up", interpolation="bilinear")(x)))


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    return members_of(saved(randomized(small), tmp_path_factory.mktemp("small")))


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "m.keras").write_bytes(zipped(content) if isinstance(content, dict) else content)
        return gg.load_model(tmp_path / "m.keras", backend="cpu")

    return load


@keras.saving.register_keras_serializable("refusals")
def odd(x):
    return x


@pytest.mark.filterwarnings("ignore:The object being serialized")
@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_all_that_cannot_be_honoured_is_in_one_error(name, tmp_path):
    class Own(keras.layers.Dense):
        pass

    def draw(K):
        L, x = K.layers, K.Input((4, 4, 4), batch_size=2)
        sequence = L.Reshape((4, 16), name="fine")(x)
        outputs = [
            L.Lambda(lambda x: x + 1, name="code")(x),
            L.Dense(2, lambda x: x, name="inline")(x),
            K.Sequential([Own(2, name="deep"), L.Dense(2, odd, name="odd")])(x),
            L.BatchNormalization(renorm=True, name="renorm")(x),
            L.Bidirectional(L.GRU(2, bias_regularizer=odd, name="kept"))(sequence),
            K.ops.cast(x, "uint8"),
        ]
        return K.Model(x, outputs)

    randomized(draw).save(tmp_path / name)
    with pytest.raises(errors.FileFormatError) as caught:
        gg.load_model(tmp_path / name)
    lines = str(caught.value).split("\n- ")[1:]
    expected = [
        ("Lambda 'code'", "no code from a file is run"),
        ("Dense 'inline'", "lambda"),
        ("Own 'deep'", "custom_objects"),
        ("Dense 'odd'", "'odd'"),
        ("BatchNormalization 'renorm'", "renorm=True"),
        ("GRU 'forward_kept', GRU 'backward_kept'", "bias_regularizer"),
        ("Cast", "uint8"),
    ]
    assert [parts for parts in expected if not any(all(part in line for part in parts) for line in lines)] == []
    assert len(lines) == len(expected)


def test_one_cause_in_many_layers_hides_no_other(tmp_path):
    many = [keras.layers.Activation(odd, name=f"odd{number}") for number in range(52)]
    keras.Sequential([keras.Input((2,)), *many, keras.layers.Lambda(abs, (2,), name="code")]).save(tmp_path / "m.keras")
    with pytest.raises(errors.FileFormatError) as caught:
        gg.load_model(tmp_path / "m.keras")
    _, first, second = str(caught.value).split("\n- ")
    assert first.startswith("Activation 'odd0', Activation 'odd1', ")
    assert "'odd49', ... and 2 more: `activation`: ggnet has no 'odd'" in first
    assert second.startswith("Lambda 'code': ")


def test_a_file_cannot_name_code_to_run(members, load, tmp_path):
    marker = tmp_path / "ran"
    for entry in [
        {"module": "os", "class_name": "mkdir", "config": {"path": str(marker)}},
        {"module": "keras.layers", "class_name": "__class__", "config": {}},
        {"module": "os", "class_name": "function", "config": "mkdir"},
    ]:
        with pytest.raises(errors.FileFormatError, match="ggnet has no"):
            load(with_config(members, lambda config, entry=entry: layer(config, "head").update(activation=entry)))
    assert not marker.exists()


def layer(config, name):
    return next(entry for entry in config["config"]["layers"] if entry["name"] == name)["config"]


def replaced(make):
    def change(file):
        del file[KERNEL]
        make(file)

    return change


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (replaced(lambda file: None), "lacks the weight 'head/kernel'"),
        (replaced(lambda file: file.update({KERNEL: np.ones((3, 2))})), r"'head/kernel' .* \(2, 3\).*\(3, 2\)"),
        (replaced(lambda file: file.update({KERNEL: np.full((2, 3), np.nan)})), "'head/kernel' holds NaN"),
        (replaced(lambda file: file.update({KERNEL: "text"})), "type that is not supported"),
        (lambda file: file.update({"layers/dense/vars/2": np.ones(3)}), "vars/2' has no counterpart"),
    ],
)  # fmt: skip
def test_weights_that_do_not_fit(members, load, change, why):
    with pytest.raises(errors.FileFormatError, match=why):
        load(with_weights(members, change))


def test_nothing_outside_the_archive_is_read(members, load, tmp_path):
    values, other, raw = np.ones((2, 3), "f4"), str(tmp_path / "other.h5"), str(tmp_path / "raw")
    values.tofile(raw)
    with h5py.File(other, "w") as file:
        file["kernel"] = values
    virtual = h5py.VirtualLayout((2, 3), "f4")
    virtual[:] = h5py.VirtualSource(other, "kernel", (2, 3))
    for make, why in [
        (lambda file: file.update({KERNEL: h5py.ExternalLink(other, "kernel")}), "external or soft link"),
        (lambda file: file.create_dataset(KERNEL, (2, 3), "f4", external=[(raw, 0, 24)]), "external storage"),
        (lambda file: file.create_virtual_dataset(KERNEL, virtual), "virtual dataset"),
    ]:
        with pytest.raises(errors.FileFormatError, match=f"vars/0' .*{why}"):
            load(with_weights(members, replaced(make)))


def test_damaged_and_foreign_archives(members, load):
    whole = zipped(members)
    flipped = bytearray(whole)
    flipped[whole.index(members[WEIGHTS]) + 3000] ^= 1
    for content, why in [
        *((whole[:size], "truncated or damaged zip") for size in (4, 100, len(whole) // 2, len(whole) - 1)),
        (bytes(flipped), "Bad CRC"),
        ({"data.pkl": b""}, "not one that Keras saved"),
        ({name: members[name] for name in members if name != WEIGHTS}, f"has no {WEIGHTS}"),
        (members | {WEIGHTS: members[WEIGHTS][:-100]}, "truncated or damaged HDF5"),
        (members | {CONFIG: members[CONFIG][:-100]}, "config.json is not JSON"),
        (members | {CONFIG: b"{}"}, "description is not valid"),
        (members | {"metadata.json": b'{"keras_version": "1.2.2"}'}, "Keras 1.2.2. Build the model"),
        (zipped(members, zipfile.ZIP_BZIP2), "other than deflate"),
    ]:
        with pytest.raises(errors.FileFormatError, match=why):
            load(content)
    assert_same(load(zipped(members, zipfile.ZIP_DEFLATED)).get_weights(), load(whole).get_weights())


def test_files_are_told_by_content(members, tmp_path):
    contents = {"a.gguf": zipped(members), "b": members[WEIGHTS], "c.keras": b"GGUF", "d.h5": b""}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    assert [is_keras_file(str(tmp_path / name)) for name in [*contents, "missing", "."]] == [True] * 2 + [False] * 4


def test_without_h5py(members, load, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "h5py", None)
        with pytest.raises(errors.MissingExtraError, match="pip install h5py"):
            load(members)
    (tmp_path / "h5py.py").write_text("raise ImportError('built for another NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(errors.MissingExtraError, match="another NumPy"):
        load(members)


def test_a_crash_of_the_hdf5_library_is_an_error(members, load, monkeypatch, tmp_path):
    (tmp_path / "h5py.py").write_text("import os\ndef File(*args): os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(errors.FileFormatError, match="library crashed"):
        load(members)


def test_single_bytes_that_crash_and_hang_the_hdf5_library(members, tmp_path):
    """In HDF5 2.0.0, the first gives a segmentation fault and the second an endless loop."""
    data, model = members[WEIGHTS], small(gg)
    before = model.get_weights()
    type_of_a_name, size_of_a_string = data.index(b"name\0\0\0\0\x19") + 9, data.index(b"GCOL") + 24
    for offset, value in (type_of_a_name, 255), (size_of_a_string, 235):
        (tmp_path / "m.weights.h5").write_bytes(data[:offset] + bytes([value]) + data[offset + 1 :])
        with pytest.raises(errors.FileFormatError, match="damaged"):
            model.load_weights(tmp_path / "m.weights.h5")
    assert_same(model.get_weights(), before)


def nested(config, levels, uses):
    """Wraps the model in models that each call the one inside `uses` times."""
    for level in range(levels):
        inner, name = copy.copy(config), f"level{level}"
        sources = [["x", 0, 0], *([name, call, 0] for call in range(uses - 1))]
        tensors = [{"class_name": "__keras_tensor__", "config": {"keras_history": source}} for source in sources]
        entry = inner | {"name": name, "inbound_nodes": [{"args": [x], "kwargs": {}} for x in tensors]}
        ends = {"input_layers": ["x", 0, 0], "output_layers": [name, uses, 0]}
        config["config"] = {"name": f"outer{level}", "layers": [inner["config"]["layers"][0], entry], **ends}


def declaring(members, name, size):
    """A compressed archive whose directory gives a member another size."""
    data = bytearray(zipped(members, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.rindex(name.encode()) - 22, size)
    return bytes(data)


def past_the_limits(members):
    def argument(name, **values):
        return with_config(members, lambda config: layer(config, name).update(values))

    def doubling(config):
        layer(config, "up")["size"] = [1, 1]
        layer(config, "head")["units"] = 2
        nested(config, 25, 2)

    def many(config):
        config["config"]["layers"] += [{"name": str(number)} for number in range(30_000)]

    def cycle(config):
        config["config"]["layers"][1]["inbound_nodes"][0]["args"][0]["config"]["keras_history"] = ["head", 0, 0]

    def dataset(*args, **kwargs):
        return with_weights(members, replaced(lambda file: file.create_dataset(KERNEL, *args, **kwargs)))

    def links(file):
        group, target = file.create_group("many"), file[KERNEL]
        for number in range(100):
            group[str(number)] = target

    large = with_weights(members, replaced(lambda file: file.update({KERNEL: np.ones(10_000)})))
    bomb = members | {WEIGHTS: bytes(40 << 20)}
    return [
        (zipped(bomb, zipfile.ZIP_DEFLATED), "declares 41.9 MB in"),
        (declaring(bomb, WEIGHTS, 1000), "Bad CRC"),
        (declaring(members, CONFIG, 4_000_000_000), "declares 4 GB in"),
        (members | {CONFIG: b"[" * 100_000}, "100,000 levels of nesting"),
        (members | {CONFIG: b"[" + b"[]," * 2_100_000}, "lists and dicts"),
        (members | {CONFIG: b"[" + b"," * 17_000_000}, "17,000,000 values"),
        (members | {CONFIG: b'"' + b'\\"' * 1_000_000}, "not JSON"),
        (argument("head", units=10**12), "`units` is 1000000000000, and the limit"),
        (argument("x", batch_shape=[None, 10**6, 10**6, 2]), "past the limit"),
        (argument("x", batch_shape=[None, *[1] * 1000]), "1001 axes"),
        (argument("x", batch_shape=[None, 1, 1, 10**7]), "more than the file holds"),
        (with_config(argument("head", units=10**7), lambda x: layer(x, "x").update(batch_shape=[None, 1, 1, 10**7])),
         "Dense 'head'"),
        (argument("up", size=[10**6, 10**6]), "`size` is"),
        (with_config(argument("up", size=[16_000, 1]), lambda x: layer(x, "x").update(batch_shape=[None, 10**7, 1, 2])),
         "past the limit"),
        (with_config(members, doubling), "more calls of layers than the limit"),
        (with_config(members, many), "more calls of layers than the limit"),
        (with_config(members, cycle), "form a cycle"),
        (dataset((10**6, 10**6), "f4"), "more than the file holds"),
        (dataset((10**6, 10**6), "f4", chunks=(1, 1)), "more than the file holds"),
        (dataset(data=np.zeros(10**6), compression="gzip"), "HDF5 filter"),
        (with_weights(large, links), "more than the file holds"),
        (with_weights(members, lambda file: file.update({"layers/loop": file["layers"]})), "as in a cycle"),
        (with_weights(members, lambda file: file.update({"loop": h5py.SoftLink("/loop")})), "soft link"),
        (with_weights(members, lambda file: file.create_group("a/" * 2000)), "nest deeper"),
    ]  # fmt: skip


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_past_a_limit_the_refusal_is_quick_and_needs_little_memory(members, tmp_path):
    cases = past_the_limits(members)
    for number, (content, _) in enumerate(cases):
        (tmp_path / str(number)).write_bytes(zipped(content) if isinstance(content, dict) else content)
    code = """
        import json, resource
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        def seconds():
            return sum(os.times()[:4])
        for path in sys.argv[1:]:
            start = seconds()
            try:
                gg.load_model(path, backend="cpu")
            except gg.errors.FileFormatError as error:
                print(json.dumps([str(error), seconds() - start]))
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    *lines, kilobytes = python(code, *(tmp_path / str(n) for n in range(len(cases))), timeout=120).stdout.splitlines()
    for (message, seconds), (_, why) in zip(map(json.loads, lines), cases, strict=True):
        assert why in message
        assert seconds < 5, message
    assert int(kilobytes) < 250_000


def test_the_limit_on_hdf5_objects(members, load, monkeypatch):
    monkeypatch.setattr(budget, "MOST_HDF5_OBJECTS", 5)
    with pytest.raises(errors.FileFormatError, match="more HDF5 objects than the limit of 5"):
        load(members)


def test_calls_count_again_at_each_level_of_nesting(members, load, monkeypatch):
    wrapped = with_config(members, lambda config: nested(config, 3, 1))
    monkeypatch.setattr(budget, "MOST_CALLS", 10)
    with pytest.raises(errors.FileFormatError, match="'outer2': It has more calls of layers than the limit of 10"):
        load(wrapped)
