import json
import os
import tracemalloc

import gguf
import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.cli import main
from ggnet.errors import ArgumentError, ShapeError
from tests.helpers import assert_close, assert_same, normal

LONG = "block_" + "x" * 70


def network(width=40):
    layers = L.Dense(width, name="first"), L.TransformerBlock(2, name=LONG), L.Dense(3, name="head")
    model = gg.Sequential([gg.Input((4, 20)), *layers])
    model.compile("adam", "mse")
    return model


def measures(a, b):
    a, b = (np.ravel(x).astype(float) for x in (a, b))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b), np.linalg.norm(a - b) / np.linalg.norm(a)


def run(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_mix_takes_the_matching_weights_in_their_type():
    model = network()
    small = gg.quantize(model, "q4_0")
    mixed, report = gg.mix(model, small, r"ff_(in|out)/kernel")
    assert list(report["name"]) == [f"{LONG}/ff_in/kernel", f"{LONG}/ff_out/kernel"]
    ours, theirs = model.named_weights(), small.named_weights()
    assert_same(mixed.named_weights(), ours | {name: theirs[name] for name in report["name"]})
    for row in report.itertuples():
        assert (row.type, row.cosine, row.error) == pytest.approx(("q4_0", *measures(ours[row.name], theirs[row.name])))
    assert [layer.trainable for layer in mixed.layers] == [True, False, True]
    assert all(layer.trainable for layer in model.layers)
    back, report = gg.mix(small, model, "")
    assert_same(back.predict(normal(2, 4, 20)), model.predict(normal(2, 4, 20)))
    assert report.set_index("name").loc["head/bias"].tolist() == ["f32", 1, 0]
    mixed.dequantize()
    assert small.weights[0].packed


def test_sensitivity_ranks_the_layer_that_carries_the_loss_first(backend):
    model = gg.Sequential([gg.Input((64,)), *(L.Dense(64, "tanh", name=name) for name in "abc")]).to(backend)
    small, x = gg.quantize(model, "q8_0", overrides={"^b/": "q4_0", "^c/": "f32"}), normal(20, 64)
    table = gg.sensitivity(model, small, x, verbose=0)
    assert table[["layer", "type"]].values.tolist() == [["b", "q4_0"], ["a", "q8_0"], ["c", "f32"]]
    for row in table.itertuples():
        before, after = model.predict(x), gg.mix(model, small, f"^{row.layer}/")[0].predict(x)
        assert (row.error, row.largest_change) == pytest.approx((measures(before, after)[1], abs(after - before).max()))
    assert table["error"][2] == 0


def test_bad_mixes():
    model = network()
    for pattern, message in {"[": "not a regular expression", "tail": "matches no tensor", None: "regular"}.items():
        with pytest.raises(ArgumentError, match=message):
            gg.mix(model, model, pattern)
    with pytest.raises(ShapeError, match=r"'first/kernel' has the shape \(20, 40\) in the first and \(20, 10\)"):
        gg.mix(model, network(10), "first")
    with pytest.raises(ArgumentError, match="no tensor's name in common"):
        gg.sensitivity(model, gg.Sequential([gg.Input((2,)), L.Dense(1)]), normal(2, 4, 20))
    plain, transposed = (
        gg.Sequential([gg.Input((5, 32)), layer(32, 1, name="c")]) for layer in (L.Conv1D, L.Conv1DTranspose)
    )
    with pytest.raises(ShapeError, match="different kinds of layer"):
        gg.mix(plain, gg.quantize(transposed, "q4_0"), "kernel")


def test_a_layer_that_is_mixed_back_to_float32_trains_again(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = network()
    small = gg.quantize(model, "q4_0")
    model.save("a.gguf")
    small.save("b.gguf")
    run(capsys, "mix", "b.gguf", "a.gguf", "c.gguf", "^head/|ff_in/")
    for mixed in (gg.mix(small, model, "^head/|ff_in/")[0], gg.load_model("c.gguf")):
        assert [layer.trainable for layer in mixed.layers] == [False, False, True]
        assert mixed.trainable_weights == mixed.layers[2].weights
        mixed.dequantize()
        assert mixed.trainable_weights == mixed.weights


def test_the_commands_do_on_files_what_the_functions_do(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = network(), normal(8, 4, 20)
    model.fit(x, normal(8, 4, 3), verbose=0)
    model.save("a.gguf")
    gg.importance(model, x, verbose=0).save("i.gguf")
    small = gg.quantize(model, "q4_0", "i.gguf", {"h=?ead": "f16"})
    rows = run(capsys, "quantize", "a.gguf", "b.gguf", "q4_0", "--importance", "i.gguf", "--override", "h=?ead=f16")
    assert [row["type"] for row in rows] == list(gg.quantization_report(small)["type"])
    assert_same(gg.load_model("b.gguf").predict(x), small.predict(x))

    listing = run(capsys, "inspect", "b.gguf")
    assert listing["metadata"]["general.architecture"] == "ggnet"
    assert listing["tensors"] == [{key: row[key] for key in ("name", "shape", "type", "bytes")} for row in rows]

    mixed, report = gg.mix(model, small, "attention/")
    assert run(capsys, "mix", "a.gguf", "b.gguf", "c.gguf", "attention/") == report.to_dict("records")
    loaded = gg.load_model("c.gguf")
    assert_same(loaded.predict(x), mixed.predict(x))
    assert [layer.trainable for layer in loaded.layers] == [True, False, True]
    loaded.fit(x, normal(8, 4, 3), verbose=0)
    assert len(gguf.GGUFReader("c.gguf").tensors) == len(model.weights)

    for command in (
        ["inspect", "a.gguf"],
        ["mix", "a.gguf", "b.gguf", "c.gguf", "."],
        ["quantize", "a.gguf", "d", "f16"],
    ):
        assert main(command) == 0
        assert f"{LONG}/attention/query/kernel" in capsys.readouterr().out


def foreign(path, kind, count=2, rows=8, alignment=None):
    writer, values = gguf.GGUFWriter(path, "llama"), {}
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_array("tokenizer.ggml.tokens", ["a", b"\xff", *"bcdefghijk"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_key_value("small", 7, gguf.GGUFValueType.INT8)
    writer.add_float32("odd\x1b[2J", np.nan)
    for number in range(count):
        data = gguf.quantize(normal(rows, 512, seed=number), kind)
        writer.add_tensor(f"blk.{number}.weight", data, raw_dtype=kind)
        values[f"blk.{number}.weight"] = gguf.dequantize(data, kind)
    writer.add_tensor("norm", normal(3))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return values


@pytest.mark.parametrize("kind", ["Q5_1", "BF16", "TQ2_0", "MXFP4"])
def test_any_gguf_file(kind, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Types = gguf.GGMLQuantizationType
    ours, theirs = foreign("a", Types.F16, rows=600, alignment=128), foreign("b", Types[kind], 3, rows=600)
    (row,) = run(capsys, "mix", "a", "b", "c", r"blk\.[12]")
    assert_close([row["cosine"], row["error"]], list(measures(ours["blk.1.weight"], theirs["blk.1.weight"])), 1e-9)
    a, b, c = map(gguf.GGUFReader, "abc")
    for tensor, source in zip(c.tensors, [a.tensors[0], b.tensors[1], a.tensors[2]], strict=True):
        assert (tensor.name, tensor.tensor_type) == (source.name, source.tensor_type)
        assert tensor.data.tobytes() == source.data.tobytes()
    fields = [{name: [part.tobytes() for part in one.parts] for name, one in x.fields.items()} for x in (a, c)]
    assert fields[0] == fields[1]
    listing = run(capsys, "inspect", "c")
    assert listing["metadata"].items() >= {"nested": [[1, 2], [3]], "tokenizer.ggml.tokens": "(12 items)"}.items()
    assert [(x["type"], x["shape"]) for x in listing["tensors"]][1:] == [(kind.lower(), [600, 512]), ("f32", [3])]
    assert main(["inspect", "c"]) == 0
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.slow
def test_memory_does_not_follow_the_files_size(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peaks = []
    for count, rows in ((1, 1024), (3, 8192)):
        foreign("a", gguf.GGMLQuantizationType.F32, count, rows)
        foreign("b", gguf.GGMLQuantizationType.Q8_0, count, rows)
        tracemalloc.start()
        run(capsys, "mix", "a", "b", "c", "blk"), run(capsys, "inspect", "c")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_bad_commands_say_why_and_write_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = network()
    model.save("a"), network(10).save("narrow"), gg.quantize(model, "q8_0").save("b", include_optimizer=False)
    gg.importance(network(), normal(2, 4, 20), verbose=0).save("i")
    foreign("llama", gguf.GGMLQuantizationType.F16)
    os.symlink("a", "link"), os.link("b", "twin"), os.mkfifo("pipe")
    flipped = bytearray((tmp_path / "b").read_bytes())
    flipped[-64] ^= 1
    (tmp_path / "flipped").write_bytes(flipped)
    (tmp_path / "cut").write_bytes((tmp_path / "llama").read_bytes()[:-100])
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    for command, message in {
        "quantize a out q9": "`type` must be",
        "quantize a link q4_0": "is the input",
        "quantize a i q4_0 --importance i": "is the input",
        "quantize a out q4_0 --importance i": "from another model",
        "quantize a out q4_0 --override tail=f16": "matches no",
        "quantize llama out q4_0": "not a ggnet model",
        "mix a b twin .": "is the input",
        "mix a b ./a .": "is the input",
        "mix a b out (": "not a regular expression",
        "mix a b out tail": "matches no",
        "mix a narrow out first": "has the shape",
        "mix a llama out .": "do not mix",
        "mix a flipped out head": "checksum",
        "mix a b none/out .": "Cannot write",
        "inspect flipped": "checksum",
        "inspect cut": "truncated",
        "inspect pipe": "not a file",
        "inspect none": "No such file",
    }.items():
        assert main(command.split()) == 2, command
        assert message in capsys.readouterr().err, command
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before
