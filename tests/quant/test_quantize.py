import copy
import pickle

import gguf
import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.backend.packed import PACKED_TYPES, types
from ggnet.errors import ArgumentError, DataError, StateError
from ggnet.layers.structure import quantizable
from ggnet.networks import packing
from ggnet.networks.runtime import runtime_of
from ggnet.quant.quantizing import pack
from tests.helpers import IS_LONG_RUN, assert_close, assert_same, integers, normal, python, relative
from tests.layers.cases import ALL, matrices_of

#: Generous bounds on the relative RMS error of uniform weights, from the number of levels.
BITS = {"f16": 11, "bf16": 8, "iq4_nl": 3.5} | {name: int(name[1]) for name in PACKED_TYPES if name[0] == "q"}


def wide(inputs=500, **options):
    layers = L.Dense(256, "relu", name="hidden", bias_initializer="normal"), L.Dense(5, name="head")
    model = gg.Sequential([gg.Input((inputs,)), *layers])
    model.compile("adam", "mse", **options)
    return model


def twin(model):
    return copy.deepcopy(model).dequantize()


def types_of(model):
    return dict(gg.quantization_report(model).set_index("name")["type"])


@pytest.mark.parametrize("kind", PACKED_TYPES)
def test_each_type_equals_the_gguf_package_and_survives_a_file(kind, tmp_path):
    model = wide()
    small = gg.quantize(model, kind.upper())
    small.save(tmp_path / "m.gguf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}["hidden/kernel"]
    assert stored.tensor_type.name.lower() == kind
    rows = gguf.dequantize(stored.data, stored.tensor_type).reshape(256, -1)
    weights, original = small.named_weights(), model.named_weights()
    assert_same(weights["hidden/kernel"], rows[:, :500].T)
    assert_same(weights["hidden/bias"], original["hidden/bias"])

    row = gg.quantization_report(small).iloc[0]
    error = np.linalg.norm(rows[:, :500].T - original["hidden/kernel"]) / np.linalg.norm(original["hidden/kernel"])
    assert (row["name"], row["shape"], row["bytes"]) == ("hidden/kernel", (500, 256), stored.n_bytes)
    assert row["error"] == pytest.approx(error, 1e-4)
    assert 0 < error < 1.5 * 2.0 ** -BITS[kind]

    loaded, x = gg.load_model(tmp_path / "m.gguf"), normal(9, 500)
    assert_same(loaded.predict(x), small.predict(x))
    assert gg.quantization_report(loaded).equals(gg.quantization_report(small))
    assert not loaded.trainable_weights


@pytest.mark.parametrize("kind", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "bf16"])
def test_the_bytes_equal_the_gguf_packages_quantizer(kind):
    model = wide(100)
    rows = np.pad(model.get_weights()[0].T, [(0, 0), (0, 0 if kind == "bf16" else 28)])
    expected = gguf.quantize(rows, gguf.GGMLQuantizationType[kind.upper()])
    assert gg.quantize(model, kind).weights[0].packed.data().tobytes() == expected.tobytes()


@pytest.mark.parametrize("kind", PACKED_TYPES)
def test_each_type_predicts_as_its_values_do(kind, backend):
    x = gg.Input((3,))
    model = gg.Model(x, x >> L.Embedding(20, 250) >> L.Dense(256, "tanh") >> L.Dense(7)).to(backend)
    small, ids = gg.quantize(model, kind), integers(20, 7, 3)
    assert set(types_of(small).values()) == {kind, "f32"}
    assert small.backend == model.backend
    table, kernel, bias, head, _ = small.get_weights()
    # The CPU rounds what it multiplies to 8 or 16 bits. Vulkan takes another route for more than 8 rows.
    tolerance = 1e-5 if backend == "vulkan" else 2e-3 if kind == "f16" else 3e-2
    # For that route, a software driver compiles each type's shader for ten seconds.
    takes_both = IS_LONG_RUN or backend != "vulkan" or kind in ("f16", "bf16", "q8_0", "q4_0", "q4_k")
    for rows in [ids[:1], ids][: 1 + takes_both]:
        assert_close(small.predict(rows), np.tanh(table[rows] @ kernel + bias) @ head, tolerance)


@pytest.mark.parametrize("scale", [1e-20, 1e-7, 1e5, 1e20])
@pytest.mark.parametrize("kind", ["f16", "q4_0", "q5_1", "q4_k"])
def test_inputs_outside_float16s_range_keep_their_precision(kind, scale, backend):
    small = gg.quantize(gg.Sequential([gg.Input((256,)), L.Dense(9, use_bias=False)]).to(backend), kind)
    x = np.abs(normal(10, 256)) * np.float32(scale)
    x[3] = 0
    assert_close(small.predict(x), x.astype(float) @ small.get_weights()[0], 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_every_layer_runs_from_packed_weights(name, tmp_path):
    case = ALL[name]
    model, x = case.build(gg), case.inputs()
    for weight, matrix in quantizable(model).items():
        packing.hold(weight, packed := pack(weight.numpy(), matrix, types()["f16"], None))
        assert 0 < packed.error < 1e-3
    kernels = matrices_of(model, "kernel", "embeddings")
    assert [name for name, kind in types_of(model).items() if kind == "f16"] == kernels
    model.save(tmp_path / "m.gguf")
    assert_close(gg.load_model(tmp_path / "m.gguf").predict(x), twin(model).predict(x), 5e-3)


def test_convolutions_and_recurrences_use_the_dequantized_values_exactly(backend):
    layers = L.Conv2D(40, 3), L.Conv2D(32, 2, groups=2), L.DepthwiseConv2D(5, padding="same"), L.Conv2DTranspose(3, 2)
    small = gg.quantize(gg.Sequential([gg.Input((7, 7, 3)), *layers]).to(backend), "q4_0")
    assert set(types_of(small).values()) == {"q4_0", "f32"}
    assert_close(small.predict(normal(3, 7, 7, 3)), twin(small).predict(normal(3, 7, 7, 3)))
    model = gg.Sequential([gg.Input((5, 4)), L.LSTM(30, return_sequences=True), L.GRU(20, reset_after=False)])
    small = gg.quantize(model.to(backend), "f32", overrides={"recurrent": "q5_0"})
    assert_close(small.predict(normal(3, 5, 4)), twin(small).predict(normal(3, 5, 4)))


@pytest.mark.parametrize(
    ("width", "wanted", "given", "row_bytes"),
    [
        (784, "q4_0", "q4_0", 25 * 18),
        (100, "q8_0", "q8_0", 4 * 34),
        (9, "q4_0", "f16", 18),
        (10, "q4_0", "q4_0", 18),
        (17, "q8_0", "f16", 34),
        (784, "q4_k", "q4_1", 25 * 20),
        (1000, "q4_k", "q4_k", 4 * 144),
        (100, "q2_k", "q4_0", 4 * 18),
        (784, "q2_k", "q2_k", 4 * 84),
        (100, "q6_k", "q8_0", 4 * 34),
        (3, "q6_k", "f16", 6),
        (3, "bf16", "bf16", 6),
    ],
)
def test_padding_gives_way_where_it_would_waste_the_gain(width, wanted, given, row_bytes):
    small = gg.quantize(gg.Sequential([gg.Input((width,)), L.Dense(3)]), wanted)
    kernel, bias = gg.quantization_report(small).itertuples()
    assert (kernel.type, kernel.bytes, bias.type, bias.bytes) == (given, 3 * row_bytes, "f32", 12)
    assert (f"rows of {width}" in kernel.reason) == (given != wanted)
    assert_close(small.predict(normal(2, width)), twin(small).predict(normal(2, width)), 3e-2)


def test_weights_too_large_for_a_types_scales_become_bf16():
    model = wide(64)
    model.weights[0].assign(model.get_weights()[0] * 1e12)
    row = gg.quantization_report(gg.quantize(model, "q4_0")).iloc[0]
    assert (row["type"], row["reason"]) == ("bf16", "its values overflow q4_0")
    model.weights[0].storage.write(np.full((64, 256), np.nan, np.float32))
    with pytest.raises(DataError, match="NaN"):
        gg.quantize(model, "q4_k")


@pytest.mark.parametrize(("kind", "scale"), [("q8_0", 1e-5), ("q6_k", 1e-4), ("q4_0", 1e-7), ("f16", 1e-6)])
def test_values_too_small_for_the_scales_become_bf16(kind, scale):
    model = gg.Sequential([gg.Input((256,)), L.Dense(8, use_bias=False)])
    (kernel,) = model.get_weights()
    model.set_weights([kernel * scale])
    row = gg.quantization_report(small := gg.quantize(model, kind)).iloc[0]
    assert (row["type"], row["reason"]) == ("bf16", f"its values underflow {kind}")
    np.testing.assert_allclose(small.get_weights()[0], kernel * scale, 2**-8)
    model.set_weights([kernel * 0.05])
    assert gg.quantization_report(gg.quantize(model, kind))["type"].item() == kind


def test_the_unfrozen_parts_of_a_quantized_block_stay_so(tmp_path):
    small = gg.quantize(gg.Sequential([gg.Input((4, 32)), L.TransformerBlock(2, name="block")]), "q8_0")
    small.unfreeze("block/ff_norm").save(tmp_path / "m.gguf")
    for model in (gg.load_model(tmp_path / "m.gguf"), gg.mix(small, small, "ff_in")[0]):
        assert model.trainable_weights == model.layers[0].ff_norm.weights


def test_the_first_override_that_matches_counts():
    model = wide()
    chosen = types_of(gg.quantize(model, "q4_0", overrides={"^head/": "q8_0", "kernel": "q5_1"}))
    assert (chosen["head/kernel"], chosen["hidden/kernel"]) == ("q8_0", "q5_1")
    partly = gg.quantize(model, "q4_0", overrides={"head": "f32"})
    assert [layer.trainable for layer in partly.layers] == [False, True]
    assert "Quantized: 1 in q4_0" in partly._repr_html_()


def test_the_original_is_untouched_and_the_copy_has_no_optimizer_state():
    model, x, y = wide(), normal(8, 500), normal(8, 5)
    model.fit(x, y, verbose=0)
    before, small = model.get_weights(), gg.quantize(model, "q4_0")
    assert (small.optimizer.iterations, small.optimizer.variables) == (0, [])
    assert (model.optimizer.iterations, len(model.optimizer.variables), len(model.trainable_weights)) == (1, 8, 4)
    assert_same(model.get_weights(), before)
    assert small.evaluate(x, y, verbose=0) == pytest.approx(model.evaluate(x, y, verbose=0), 0.1)
    assert_same(pickle.loads(pickle.dumps(small)).predict(x), small.predict(x))


def test_new_layers_train_above_and_below_a_quantized_model(backend, tmp_path):
    base = gg.quantize(wide(64), "q8_0")
    before, x, y = base.get_weights(), normal(32, 64), normal(32, 2, seed=1)
    model = gg.Sequential([gg.Input((64,)), L.Dense(64, name="below"), base, L.Dense(2, name="above")])
    model.compile(gg.optimizers.AdamW(0.01), "mse", backend=backend)
    exact = twin(model).freeze(1)
    assert_close(gg.Trainer(model).gradients(x, y), gg.Trainer(exact).gradients(x, y), 5e-2)
    stopping = gg.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
    losses = model.fit(x, y, epochs=8, verbose=0, callbacks=[stopping]).history["loss"]
    assert losses[-1] < 0.5 * losses[0]
    assert_same(base.get_weights(), before)
    assert base.weights[0].packed

    model.save(tmp_path / "m.gguf")
    loaded, trainer = gg.load_model(tmp_path / "m.gguf", backend=backend), gg.Trainer(model)
    target = trainer.snapshot()
    assert trainer.step(x, y) == gg.Trainer(loaded).step(x, y)
    trainer.update_target(target, 0.5)
    assert 0 < relative(target.get_weights(), model.get_weights()) < 0.1
    trainer.restore(target)
    assert_same(model.get_weights(), target.get_weights())


def test_quantized_weights_refuse_to_change_until_dequantized(tmp_path):
    model, x, y = wide(64), normal(8, 64), normal(8, 5)
    small = gg.quantize(model, "q4_0")
    before, prediction = small.get_weights(), small.predict(x)
    model.fit(x, y, verbose=0)
    model.save(tmp_path / "m.gguf")
    for change in (
        small.unfreeze,
        lambda: small.unfreeze("head"),
        lambda: small.set_weights([w + 1 for w in before]),
        lambda: small.load_weights(tmp_path / "m.gguf"),
        lambda: gg.Trainer(small).restore(model),
        lambda: gg.Trainer(model).update_target(small),
    ):
        with pytest.raises(StateError, match="dequantize"):
            change()
        assert_same(small.get_weights(), before)
    longer = small >> L.Activation("linear")
    longer.predict(x)
    assert small.dequantize() is small
    assert_same(small.get_weights(), before)
    assert 0 < relative(small.predict(x), prediction) < 3e-2
    small.fit(x, y, verbose=0)
    assert all(relative(new, old) > 0 for new, old in zip(small.get_weights(), before, strict=True))
    assert_same(longer.predict(x), small.predict(x))


def test_a_float_model_loads_the_weights_of_a_quantized_file(tmp_path):
    small, other = gg.quantize(wide(64), "q4_0"), wide(64)
    small.save_weights(tmp_path / "w.gguf")
    other.load_weights(tmp_path / "w.gguf")
    assert_same(other.get_weights(), small.get_weights())
    assert len(other.trainable_weights) == 4


def test_no_float32_copy_of_the_weights_is_kept_or_made_to_predict(backend):
    model = gg.Sequential([gg.Input((1,)), L.Embedding(500, 512), L.Dense(512), L.Dense(512)]).to(backend)
    small = gg.quantize(model, "q4_0")
    small.predict([[3]])
    (computation,) = runtime_of(small).functions._entries.values()
    resident = sum(4 * x.size for x in computation.program._storages if not x.packed)
    assert resident == gg.quantization_report(small)["bytes"].sum() < model.count_params() * 0.6
    assert computation.program.nbytes < 512 * 512


def test_a_model_fitted_on_a_frame_keeps_its_encoding():
    penguins = gg.datasets.penguins().dropna()
    model = gg.Sequential() >> L.Dense(32, "relu") >> L.Dense(3, "softmax")
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit("species ~ . - year", data=penguins, epochs=20, verbose=0)
    small = gg.quantize(model, "q4_0", gg.importance(model, penguins, verbose=0))
    assert (small.predict_classes(penguins) == model.predict_classes(penguins)).mean() > 0.97
    assert len(gg.sensitivity(model, small, penguins, verbose=0)) == 2


def test_a_file_from_vulkan_opens_in_a_new_process(vulkan_device, tmp_path):
    small = gg.quantize(wide().to(vulkan_device), "q6_k")
    small.predict(normal(2, 500))
    small.save(tmp_path / "m.gguf")
    output = python("print(gg.load_model(sys.argv[1]).predict(normal(2, 500)).tolist())", tmp_path / "m.gguf").stdout
    assert output.strip() == str(small.to("cpu").predict(normal(2, 500)).tolist())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"type": "q4"}, "'q4_0'"),
        ({"type": "iq2_xxs"}, "`type` must be"),
        ({"type": None}, "`type` must be"),
        ({"overrides": {"(": "f16"}}, "not a regular expression"),
        ({"overrides": {"haed/kernel": "f16"}}, "Did you mean 'head/kernel'"),
        ({"overrides": {"bias": "f16"}}, "matches no weight matrix"),
        ({"overrides": {"head": "int8"}}, "overrides"),
        ({"overrides": {3: "f16"}}, "regular expression"),
        ({"overrides": ["head"]}, "a dict"),
        ({"overrides": np.zeros(2)}, "a dict"),
        ({"importance": {"head/kernel": np.ones(256)}}, "gg.importance"),
        ({"model": "m.gguf"}, "a model"),
        ({"model": gg.Sequential([gg.Input((3,)), L.LayerNormalization()])}, "no weight matrix"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        gg.quantize(**{"model": wide(8), "type": "q4_0"} | arguments)
