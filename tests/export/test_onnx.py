"""ONNX files of users' own models, tables and pretrained models; names, refusals and files."""

import json
import warnings

import numpy as np
import onnx
import pandas as pd
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.base import tree
from ggnet.cli import main
from ggnet.errors import ArgumentError, ArgumentTypeError, FileAccessError, ShapeError, StateError
from ggnet.export.onnx import onnx_file
from tests.export import samples
from tests.export.programs import randomized
from tests.export.runtime import Session
from tests.export.test_export import ODD_NAMES
from tests.helpers import assert_close, integers, mlp, normal, python
from tests.pretrained import tiny
from tests.pretrained.test_architectures import OF_IMAGES, OF_TEXT


def agrees(session, model, x):
    assert_close(session(x), tree.leaves(model.predict(x)))


@pytest.mark.parametrize("name", samples.OWN)
def test_a_model_of_one_s_own_takes_any_batch_and_length(name, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = Session(model := randomized(samples.OWN[name]()), tmp_path)
    assert ["(2053, 4)" in str(one.message) for one in caught] == [True] * (name == "sinusoids")
    for rows, length in ((1, 6), (4, 37), (2, 300), *[(1, 3500)] * ("last few" in name)):
        agrees(session, model, normal(rows, length, 4))


@pytest.mark.filterwarnings("ignore:.*makes a table")
def test_a_run_past_a_stored_table_fails(tmp_path):
    with pytest.raises(Exception, match="Reshape"):
        Session(samples.OWN["sinusoids"](), tmp_path)(normal(1, 2054, 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", samples.OPS)
def test_every_op(name, tmp_path):
    model, x = samples.model_of_op(name)
    for ours, theirs in zip(Session(model, tmp_path)(x), tree.leaves(gg.function(model)(x)), strict=True):
        assert ours.dtype == theirs.dtype
        samples.assert_same_answers(ours, theirs)


def test_composites_become_onnx_s_own_ops(tmp_path):
    layers = [
        L.Embedding(9, 8, mask_zero=True), L.LSTM(8, return_sequences=True),
        L.Bidirectional(L.GRU(4, return_sequences=True)),
        L.SimpleRNN(8, return_sequences=True), L.LayerNormalization(), L.RMSNormalization(), L.GroupNormalization(2),
        L.Conv1D(4, 3, 2, "same"), L.BatchNormalization(), L.Conv1DTranspose(4, 3), L.MaxPooling1D(),
    ]  # fmt: skip
    with pytest.warns(UserWarning, match="padding"):
        model, ids = randomized(gg.Sequential([gg.Input((None,), dtype="int32"), *layers])), integers(9, 3, 14)
    ids[1] = 0
    session = Session(model, tmp_path)
    norms = {f"{kind}Normalization" for kind in ("Layer", "RMS", "Instance", "Batch")}
    assert session.ops >= {"LSTM", "GRU", "RNN", "Conv", "ConvTranspose", "MaxPool", *norms}
    assert "Scan" not in session.ops
    agrees(session, model, ids)
    older = Session(model, tmp_path, opset_version=18)
    assert [one.file.opset_import[0].version for one in (session, older)] == [23, 18]
    agrees(older, model, ids)
    for bad in (9, -1):
        with pytest.raises(Exception, match="out of data bounds"):
            session([np.full((1, 14), bad)])


def test_lengths_are_free_together_or_apart(tmp_path):
    ids, mask, memory = (
        gg.Input((None,), name="ids"),
        gg.Input((None,), dtype="bool", name="mask"),
        gg.Input((None, 4), name="memory"),
    )
    h = L.GRU(4, return_sequences=True)(L.Embedding(9, 4)(ids), mask=mask)
    model = gg.Model(
        [ids, mask, memory], {"attended": L.MultiHeadAttention(2, 2)(h, memory), "best": ops.argmax(h, -1)}
    )
    session = Session(model, tmp_path)
    assert {x.name: (x.shape, x.type[7:-1]) for x in session.inputs + session.outputs} == {
        "ids": (["batch", "ids_1"], "float"),
        "mask": (["batch", "ids_1"], "bool"),
        "memory": (["batch", "memory_1", 4], "float"),
        "attended": (["batch", "ids_1", 4], "float"),
        "best": (["batch", "ids_1"], "int32"),
    }
    agrees(session, model, [integers(9, 2, 5), integers(2, 2, 5, seed=1), normal(2, 7, 4)])


def test_a_u_net_takes_the_sizes_that_it_can(tmp_path):
    h = x = gg.Input((None, None, 2))
    skips = [h := L.Conv2D(3, 3, 2, "same", activation="relu")(h) for _ in range(3)]
    for skip in skips[1::-1]:
        h = L.Concatenate()([L.Conv2DTranspose(2, 3, 2, "same")(h), skip])
    model = randomized(gg.Model(x, L.UpSampling2D(interpolation="bilinear")(h) + ops.mean(x, -1, True)))
    session = Session(model, tmp_path)
    for size in ((8, 24), (40, 16)):
        agrees(session, model, normal(2, *size, 2))


@pytest.mark.parametrize("method", ["nearest", "bilinear", "bicubic", "lanczos3"])
@pytest.mark.parametrize("antialias", [False, True])
def test_images_of_any_size_are_resized(method, antialias, tmp_path):
    model = gg.Sequential([gg.Input((None, None, 2)), L.Resizing(6, 9, method, antialias=antialias)])
    session = Session(model, tmp_path)
    for size in ((6, 4), (20, 31)):
        agrees(session, model, normal(2, *size, 2))


@pytest.mark.parametrize("pool", [L.MaxPooling1D, L.AveragePooling1D])
@pytest.mark.parametrize(("size", "stride"), [(2, 5), (5, 3)])
def test_same_padding_follows_every_length(pool, size, stride, tmp_path):
    session = Session(model := gg.Sequential([gg.Input((None, 2)), pool(size, stride, "same")]), tmp_path)
    for length in range(1, 12):
        agrees(session, model, normal(1, length, 2))


def test_noise_stays_random(tmp_path):
    x = gg.Input((1000,))
    session = Session(
        gg.Model(x, [L.Dropout(0.25)(x, training=True), L.GaussianNoise(2.0)(x, training=True)]), tmp_path
    )
    (kept, noisy), (again, _) = (session(np.ones((20, 1000))) for _ in range(2))
    assert set(np.unique(kept)) == {0, np.float32(4 / 3)} and (kept != again).any()
    assert np.allclose([np.mean(kept == 0), noisy.mean(), noisy.std()], [0.25, 1, 2], atol=0.05)


@pytest.mark.parametrize("mode", ["int", "one_hot", "multi_hot", "count"])
def test_lookups_take_strings_and_integers(mode, tmp_path):
    words, codes = gg.Input((3,), dtype="string"), gg.Input((1,), dtype="int64")
    outputs = (
        L.StringLookup(vocabulary=["a", "é", "層"], mask_token="", output_mode=mode)(words),
        L.IntegerLookup(vocabulary=[7, -3], output_mode=mode)(codes),
    )
    model, x = gg.Model([words, codes], outputs), [np.array([["é", "?", ""], ["a", "a", "層"]]), np.array([[-3], [5]])]
    agrees(Session(model, tmp_path), model, x)


def columns_of(frame, session):
    """As docs/onnx.md has it."""

    def column(x):
        values = frame[x.name] if x.name in frame else frame.index.to_series()
        if x.type == "tensor(string)":
            return values.astype(object).fillna("").astype(str)
        return samples.days(values) if values.dtype.kind == "M" else values.astype(float)

    return {x.name: column(x).to_numpy() for x in session.inputs}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", samples.FITS)
def test_a_fit_takes_its_raw_columns(name, tmp_path):
    fit, new = samples.fitted(name)
    session = Session(fit, tmp_path)
    samples.assert_same_answers(session(columns_of(new, session))[0], samples.answers(fit, new))
    if fit.classes:
        assert json.loads(session.file.metadata_props[0].value) == list(map(str, fit.classes))


@pytest.mark.parametrize(
    ("response", "units", "activation", "loss"),
    [
        ("body_mass_g", 1, None, "mse"),
        ("species", 3, "softmax", "sparse_categorical_crossentropy"),
        ("sex", 1, "sigmoid", "binary_crossentropy"),
    ],
)
def test_a_model_fitted_on_a_frame_takes_its_raw_columns(response, units, activation, loss, tmp_path):
    penguins, model = gg.datasets.penguins(), gg.Sequential([L.Dense(8, "tanh"), L.Dense(units, activation)])
    model.compile("adam", loss)
    model.fit(f"{response} ~ year + C(year) + log(bill_depth_mm):island", data=penguins.dropna(), verbose=0)
    session = Session(model, tmp_path)
    assert [x.name for x in session.inputs + session.outputs] == ["year", "bill_depth_mm", "island", response]
    samples.assert_same_answers(session(columns_of(penguins, session))[0], samples.answers(model, penguins))
    assert np.isnan(session({"year": [2008], "bill_depth_mm": [17], "island": ["Atlantis"]})[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("case", OF_TEXT | OF_IMAGES)
def test_pretrained_models(case, tmp_path):
    name, options, *size = (OF_TEXT | OF_IMAGES)[case]
    config = tiny.checkpoint(tmp_path / "checkpoint", name, **options).config
    session = Session(model := gg.pretrained.load(tmp_path / "checkpoint"), tmp_path)
    for rows, more in ((1, 0), (3, 8)):
        x = (
            integers(256, rows, size[0][0] + more, size[0][1], config.num_channels)
            if size
            else tiny.token_ids(rows, 4 + 3 * more)
        )
        x[-1, -2:] = getattr(config, "pad_token_id", None) or 0
        agrees(session, model, x)


def test_any_names_stay(tmp_path):
    names = [name for name in ODD_NAMES if name != "\ud800"]
    h = x = gg.Input((3,))
    for name in ODD_NAMES:
        h = L.Dense(3, "tanh", name=name)(h)
    model = gg.Model({"/Gemm_0": x}, {name: h + n for n, name in enumerate(names)} | {"/Gemm_0": x}, name="\ud800")
    session = Session(model, tmp_path)
    assert {x.name for x in session.outputs} == {*names, "/Gemm_0_1"}
    agrees(session, model, normal(2, 3))


def test_all_refusals_come_in_one_error_and_an_earlier_file_stays(tmp_path):
    (path := tmp_path / "m.onnx").write_text("earlier")
    x, text = gg.Input((None, 4)), gg.Input((1,), dtype="string")
    inner = gg.Sequential([L.Lambda(lambda x: x * np.cos(x.shape[1]), name="odd")], name="inner")
    shuffled = L.Lambda(lambda x: ops.take(x, np.random.default_rng(0).permutation(x.shape[1]), 1), name="shuffled")
    model = gg.Model([x, text], [shuffled(L.Dense(4, name="fine")(inner(x))), L.Hashing(8, name="hashed")(text)])
    with pytest.raises(ArgumentError) as error:
        gg.export_onnx(model, path)
    assert sorted(line.split()[2:4] for line in str(error.value).splitlines()[1:]) == [
        ["'hashed'", "runs"], ["'inner/odd'", "computes"], ["'shuffled'", "computes"],
    ]  # fmt: skip
    looping = samples.with_function(lambda x: sum(x[:, t] for t in range(x.shape[1])))
    with pytest.raises(ArgumentError, match="'it' has other ops at other sizes"):
        gg.export_onnx(looping, path)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["earlier"]
    agrees(Session(looping, tmp_path, input_signature=[gg.InputSpec(shape=(None, 5, 4))]), looping, normal(2, 5, 4))


def test_bad_arguments(tmp_path):
    for model, path, options, error, words in (
        ("m.gguf", "m", {}, ArgumentTypeError, "`model`"),
        (gg.Sequential([L.Dense(2)]), "m", {}, StateError, "not built"),
        (mlp(), "no/m", {}, FileAccessError, "Cannot write"),
        (mlp(), "m", {"opset_version": 13}, ArgumentError, "`opset_version`"),
        (mlp(), "m", {"input_signature": [(None, 6)]}, ShapeError, "`input_signature`"),
    ):
        with pytest.raises(error, match=words):
            gg.export_onnx(model, tmp_path / path, **options)
    assert not list(tmp_path.iterdir())


def test_large_weights_go_in_a_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "MOST_INSIDE", 10_000)
    model = randomized(gg.Sequential([gg.Input((None, 30)), L.Conv1D(50, 3), L.GRU(20), L.Dense(30)]))
    session = Session(model, tmp_path)
    assert session.path.stat().st_size < 10_000 < (tmp_path / "model.onnx.data").stat().st_size
    agrees(session, model, normal(2, 5, 30))


def test_a_stateful_layer_starts_anew_and_a_quantized_model_gives_its_values(tmp_path):
    model, x = gg.Sequential([gg.Input((4, 32)), L.GRU(32, stateful=True), L.Dense(32)]), normal(2, 4, 32)
    with pytest.warns(UserWarning, match="stateful"):
        session = Session(model := gg.quantize(model, "q4_0"), tmp_path)
    agrees(session, model.dequantize(), x)


def test_the_method_and_the_command_write_the_same_file(tmp_path, capsys):
    model = mlp()
    model.save(tmp_path / "m.gguf")
    model.export(tmp_path / "a.ONNX")
    model.export(tmp_path / "b", format="onnx", opset_version=18)
    assert main(["export-onnx", str(tmp_path / "m.gguf"), str(tmp_path / "c"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["bytes"] == (tmp_path / "c").stat().st_size
    assert len({(tmp_path / name).read_bytes() for name in ("a.ONNX", "b", "c")}) == 1
    assert onnx.load(tmp_path / "c").producer_name == "ggnet"


@pytest.mark.slow
def test_without_the_extra_the_message_names_it():
    code = """
        sys.modules["onnx"] = None
        try:
            gg.export_onnx(None, "m.onnx")
        except gg.errors.MissingExtraError as error:
            print(error)
    """
    assert "pip install onnx" in python(code).stdout


def test_a_subclass_that_checks_its_sizes_keeps_its_whole_table(tmp_path):
    class Positions(gg.Model):
        def call(self, x):
            assert x.shape[-1] == 4
            return x * np.linspace(0, 1, x.shape[1])[:, None] + normal(64, 4)[: x.shape[1]]

    with pytest.warns(UserWarning, match=r"up to the shape \(64, 4\)"):
        session = Session(model := samples.built(Positions(), 10, 4), tmp_path)
    for length in (1, 64):
        agrees(session, model, normal(2, length, 4))


def test_two_lengths_meet_at_the_shorter(tmp_path):
    def both(xs):
        return sum(x[:, : min(one.shape[1] for one in xs)] for x in xs)

    inputs = [gg.Input((None, 2)), gg.Input((None, 2))]
    session = Session(model := gg.Model(inputs, L.Lambda(both)(inputs)), tmp_path)
    for lengths in ((3, 5), (6, 2)):
        agrees(session, model, [normal(2, n, 2) for n in lengths])


def test_what_only_short_inputs_cannot_follow_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="a few steps.*'it'"):
        session = Session(model := samples.with_function(lambda x: x if x.shape[1] > 8 else -x), tmp_path)
    agrees(session, model, normal(2, 9, 4))


def test_hours_whose_cosines_differ_only_by_rounding_make_no_cliff(tmp_path):
    d = pd.DataFrame({"time": pd.date_range("2013-01-01", periods=400, freq="3h")})
    d["y"] = np.abs(d.time.dt.hour - 11) + normal(400)
    fit = gg.dnn("y ~ time", d, verbose=0)
    session = Session(fit, tmp_path)
    samples.assert_same_answers(session(columns_of(d, session))[0], samples.answers(fit, d))


def test_terms_on_large_numbers_are_exact_or_named(tmp_path):
    d = samples.raw_table()
    fit = gg.dnn(
        "number ~ factor(day) + b:I(day > 20230104) + a:I(day %in% c(20230101, 20230103)) + cut(place, 3)",
        d,
        hidden=(),
        verbose=0,
    )
    session = Session(fit, tmp_path)
    samples.assert_same_answers(session(columns_of(d, session))[0], samples.answers(fit, d))
    with pytest.raises(ArgumentError, match=r"factor\(day\) cannot"):
        gg.export_c(fit, tmp_path)
    for term in ("I(day %% 100)", "log(place)"):
        with pytest.warns(UserWarning, match="in float32"):
            gg.export_onnx(fit.update(f". ~ {term}"), tmp_path / "m")
    with pytest.raises(ArgumentError, match="g == kind"):
        gg.export_onnx(
            gg.dnn("number ~ I(g == kind) + a", d.assign(kind=d.g[::-1].to_numpy()), hidden=(), verbose=0),
            tmp_path / "m",
        )
