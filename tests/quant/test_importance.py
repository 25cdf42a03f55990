import struct

import gguf
import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ggnet as gg
from ggnet import layers as L
from ggnet.errors import ArgumentError, DataError, FileFormatError, MissingFileError, ShapeError
from tests.helpers import assert_close, assert_same, integers, mlp, normal
from tests.layers.cases import ALL, matrices_of


def collect(model, x, batch_size=4):
    return gg.importance(model, x, batch_size, verbose=0)


def assert_of_rows(importance, name, rows):
    rows = np.reshape(rows, (-1, rows.shape[-1])).astype(float)
    assert importance.counts[name] == len(rows)
    assert_close(importance.sums[name], (rows**2).sum(0))
    assert_close(importance[name], (rows**2).mean(0))


def padded():
    x, real = normal(7, 6, 4), integers(3, 7, 6) > 0
    real[:, 1] = True
    return x * real[..., None], real


def test_dense_layers_and_a_shared_one(backend):
    shared, x = L.Dense(6, "tanh", name="shared"), normal(11, 6)
    model = gg.Sequential([gg.Input((6,)), shared, L.Dropout(0.5), shared, L.Dense(2, name="head")]).to(backend)
    importance, kernel = collect(model, x), model.get_weights()[0]
    assert list(importance) == ["shared/kernel", "head/kernel"]
    assert_of_rows(importance, "shared/kernel", np.concatenate([x, np.tanh(x @ kernel)]))
    assert_of_rows(importance, "head/kernel", np.tanh(np.tanh(x @ kernel) @ kernel))


def test_convolutions_count_their_patches(backend):
    x, image = normal(5, 6, 7, 4), gg.Input((6, 7, 4))
    layers = [
        L.Conv2D(3, (2, 3), strides=2, name="plain"),
        L.Conv2D(4, (2, 3), groups=2, name="grouped"),
        L.DepthwiseConv2D(3, padding="same", name="depthwise"),
        L.Conv2DTranspose(2, 3, name="transposed"),
    ]
    importance = collect(gg.Model(image, [layer(image) for layer in layers]).to(backend), x)
    patches = np.moveaxis(sliding_window_view(x, (2, 3), (1, 2)), 3, -1)
    assert_of_rows(importance, "plain/kernel", patches[:, ::2, ::2].reshape(-1, 24))
    assert_of_rows(importance, "grouped/kernel", np.stack([patches[..., :2], patches[..., 2:]]).reshape(-1, 12))
    around = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    assert_of_rows(importance, "depthwise/kernel", around.reshape(-1, 9))
    assert_of_rows(importance, "transposed/kernel", x)


def test_padding_is_left_out_of_dense_recurrent_and_wrapped_layers(backend):
    (x, real), first = padded(), gg.Input((6, 4))
    h = first >> L.Masking() >> L.Rescaling(1, 2)
    layers = [
        L.Dense(3, name="dense"),
        L.TimeDistributed(L.Dense(3, name="inner"), name="each"),
        L.SimpleRNN(3, go_backwards=True, name="rnn"),
    ]
    with pytest.warns(UserWarning, match="drops the padding mask"):
        outputs = [layer(h) for layer in [*layers, L.Conv1D(2, 2, padding="causal", name="conv")]]
    model = gg.Model(first, outputs).to(backend)
    importance, weights = collect(model, x), model.named_weights()
    for name in ("dense/kernel", "each/inner/kernel", "rnn/kernel"):
        assert_of_rows(importance, name, x[real] + 2)
    states = []
    for row, keep in zip(x + 2, real, strict=True):
        state = np.zeros(3)
        for step in row[keep][::-1]:
            states.append(state)
            state = np.tanh(step @ weights["rnn/kernel"] + state @ weights["rnn/recurrent_kernel"])
    assert_of_rows(importance, "rnn/recurrent_kernel", np.array(states))
    early, was_real = np.pad(x + 2, [(0, 0), (1, 0), (0, 0)])[:, :-1], np.pad(real, [(0, 0), (1, 0)])[:, :-1]
    assert_of_rows(importance, "conv/kernel", np.concatenate([early, x + 2], -1)[real | was_real])


def test_attention_counts_real_queries_and_real_keys(backend):
    (x, real), memory = padded(), normal(7, 3, 5, seed=2)
    inputs = gg.Input((6, 4)), gg.Input((3, 5))
    model = gg.Model(inputs, L.MultiHeadAttention(2, 3, name="a")(L.Masking()(inputs[0]), inputs[1])).to(backend)
    importance, weights = collect(model, [x, memory]), model.named_weights()
    q, k, v = (
        np.einsum("btd,dhk->bhtk", source, weights[f"a/{name}/kernel"])
        for name, source in {"query": x, "key": memory, "value": memory}.items()
    )
    scores = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(3))
    attended = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(7, 6, 6)
    for name, rows in {"query": x[real], "key": memory, "value": memory, "attention_output": attended[real]}.items():
        assert_of_rows(importance, f"a/{name}/kernel", rows)


def test_more_padding_changes_nothing():
    layers = L.Embedding(9, 8, mask_zero=True), L.TransformerBlock(2), L.Bidirectional(L.LSTM(4)), L.Dense(2)
    model, ids = gg.Sequential([gg.Input((None,)), *layers]), integers(8, 5, 4) + 1
    bare, longer = collect(model, ids), collect(model, np.pad(ids, [(0, 0), (2, 3)]))
    assert len(bare) == 11
    assert bare.counts == longer.counts
    assert_close(dict(longer), dict(bare))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_every_kernel_of_every_layer_is_covered(name):
    model = ALL[name].build(gg)
    importance = collect(model, ALL[name].inputs(), 32)
    assert list(importance) == matrices_of(model, "kernel")
    importance._require_from(model)


def test_it_lowers_the_output_error_where_inputs_differ_in_size():
    model = gg.Sequential([gg.Input((256,)), L.Dense(64)])
    sizes = np.where(np.arange(256) % 16, 1, 20)
    x, importance = normal(99, 256, seed=1) * sizes, collect(model, normal(99, 256) * sizes, 32)
    for kind in ("q4_0", "q4_1", "q5_0", "iq4_nl", "q2_k", "q4_k", "q6_k"):
        plain, guided = (
            np.linalg.norm(x @ gg.quantize(model, kind, guide).get_weights()[0] - model.predict(x))
            for guide in (None, importance)
        )
        assert guided < 0.9 * plain, kind


@pytest.mark.parametrize("scale", [0, 1e-15, 1e15])
def test_unseen_inputs_and_extreme_scales_keep_their_weights(scale):
    model, x = gg.Sequential([gg.Input((256,)), L.Dense(8)]), normal(9, 256) * scale
    x[:, 64:] = 0
    for kind in ("q4_0", "q4_1", "iq4_nl", "q4_k"):
        assert gg.quantization_report(gg.quantize(model, kind, collect(model, x)))["error"].max() < 0.15


def test_results_add_up():
    model, x = mlp(), normal(20, 6)
    whole, parts = collect(model, x), sum([collect(model, x[:7]), collect(model, x[7:])])
    assert parts.counts == whole.counts
    assert_close(parts.sums, whole.sums, 1e-6)
    with pytest.raises(ArgumentError, match="different models"):
        whole + collect(mlp(), x)
    with pytest.raises(TypeError):
        whole + 1


def test_mapped_arrays_and_sources(tmp_path):
    model, x = mlp(), normal(20, 6)
    np.save(tmp_path / "x.npy", x.astype(float))
    for data in (np.load(tmp_path / "x.npy", mmap_mode="r"), lambda: [(x[:3], 0), (x[3:], 0)]):
        assert_of_rows(gg.importance(model, data, verbose=0), "hidden/kernel", x)


def test_the_file_is_llama_cpps_and_keeps_long_names(tmp_path, capsys):
    long = "é" * 70
    model = gg.Sequential([gg.Input((6,)), L.Dense(40, name="hidden"), L.Dense(2, name=long)])
    importance = gg.importance(model, normal(10, 6), batch_size=4)
    assert "importance - 3 steps" in capsys.readouterr().out
    importance.save(tmp_path / "i.gguf")
    reader = gguf.GGUFReader(tmp_path / "i.gguf")
    fields = {name: field.contents() for name, field in reader.fields.items()}
    expected = {"general.type": "imatrix", "imatrix.chunk_count": 3, "imatrix.chunk_size": 4}
    assert fields.items() >= expected.items() and fields["imatrix.datasets"] == ["10 rows"]
    tensors = {tensor.name: tensor.data.ravel() for tensor in reader.tensors}
    assert max(len(name.encode()) for name in tensors) <= 63
    assert_close(tensors["hidden/kernel.in_sum2"], (normal(10, 6) ** 2).sum(0))
    assert tensors["hidden/kernel.counts"].tolist() == [10]
    loaded = gg.Importance.load(tmp_path / "i.gguf")
    assert list(loaded) == ["hidden/kernel", f"{long}/kernel"]
    assert_close(dict(loaded), dict(importance), 1e-7)
    assert_same(*(gg.quantize(model, "q4_0", one).get_weights() for one in (loaded, tmp_path / "i.gguf")))
    with pytest.raises(FileFormatError, match="'imatrix', not a ggnet model"):
        gg.load_model(tmp_path / "i.gguf")


def dat(entries, trailer=b""):
    parts = [
        struct.pack(f"<i{len(name)}sii{len(sums)}f", len(name), name.encode(), calls, len(sums), *sums)
        for name, (calls, sums) in entries.items()
    ]
    return struct.pack("<i", len(parts)) + b"".join(parts) + trailer


@pytest.mark.parametrize("trailer", [b"", struct.pack("<ii8s", 5, 8, b"wiki.txt")])
def test_imatrix_dat(trailer, tmp_path):
    (tmp_path / "imatrix.dat").write_bytes(dat({"head/kernel": (4, range(8)), "hidden/kernel": (0, [2] * 6)}, trailer))
    importance = gg.Importance.load(tmp_path / "imatrix.dat")
    assert_same(dict(importance), {"head/kernel": np.arange(8) / 4, "hidden/kernel": np.full(6, 2)})
    gg.quantize(mlp(), "q4_0", importance)
    importance.save(tmp_path / "i.gguf")
    assert gg.Importance.load(tmp_path / "i.gguf") == importance


def test_a_foreign_gguf_with_experts(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "i.gguf", "llama")
    writer.add_type("imatrix")
    writer.add_tensor("blk.0.ffn_up_exps.weight.in_sum2", np.array([[2, 4], [8, 16], [0, 0]], np.float32))
    writer.add_tensor("blk.0.ffn_up_exps.weight.counts", np.array([[2], [4], [0]], np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    assert gg.Importance.load(tmp_path / "i.gguf")["blk.0.ffn_up_exps.weight"].tolist() == [1, 2, 2, 4, 1, 1]


@pytest.mark.parametrize(
    "data",
    [b"", b"hello, world", dat({}), dat({"a": (1, [1, 2])})[:-1], dat({"a": (1, [-1])}), dat({"a": (-2, [1])}),
     dat({"a": (1, [np.nan])}), dat({"a": (1, [])}), struct.pack("<ii1sii", 1, 1, b"a", 1, -5), b"GGUF"],
)  # fmt: skip
def test_damaged_files(data, tmp_path):
    (tmp_path / "i").write_bytes(data)
    with pytest.raises(FileFormatError):
        gg.Importance.load(tmp_path / "i")


def test_importance_from_another_model_is_refused(tmp_path):
    model, x = mlp(), normal(8, 6)
    collect(model, x).save(tmp_path / "i.gguf")
    renamed = gg.Sequential([gg.Input((6,)), L.Dense(8, name="hiden")])
    for other, message in {mlp(): "other values", mlp(inputs=7): "7 inputs", renamed: "mean 'hiden/kernel'"}.items():
        with pytest.raises(ArgumentError, match=f"from another model.*{message}"):
            gg.quantize(other, "q4_0", tmp_path / "i.gguf")
    longer = model >> L.Dense(32, name="a") >> L.Dense(2, name="b")
    reasons = gg.quantization_report(gg.quantize(longer, "q4_0", tmp_path / "i.gguf")).set_index("name")["reason"]
    assert reasons["b/kernel"] == "the importance matrix has no entry for it"


def test_bad_data_and_files(tmp_path):
    model = mlp()
    with pytest.raises(ShapeError):
        collect(model, normal(8, 5))
    with pytest.raises(DataError, match="overflow"):
        collect(model, normal(8, 6) * 1e30)
    with pytest.raises(DataError, match="token ids"):
        collect(gg.Sequential([gg.Input((1,)), L.Embedding(3, 2), L.Dense(1)]), [[3]])
    with pytest.raises(MissingFileError):
        gg.quantize(model, "q4_0", tmp_path / "none")
    model.save(tmp_path / "m.gguf")
    with pytest.raises(FileFormatError, match="not an importance matrix"):
        gg.Importance.load(tmp_path / "m.gguf")


def test_a_frame_needs_a_complete_row():
    frame = pd.DataFrame(normal(8, 3), columns=["a", "b", "y"])
    model = gg.Sequential([L.Dense(1)])
    model.compile("adam", "mse")
    model.fit("y ~ a + b", data=frame, epochs=1, verbose=0)
    frame.loc[:2, "a"] = np.nan
    assert list(gg.importance(model, frame, verbose=0).counts.values()) == [5]
    with pytest.raises(DataError, match="no row with a value in all of a, b"):
        gg.importance(model, frame[:3], verbose=0)
