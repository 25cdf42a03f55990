import json
import pickle

import numpy as np
import pytest

import ggnet as gg
from ggnet import cli, errors, ops
from ggnet import layers as L
from ggnet.backend import ggml
from ggnet.backend.gpu import vulkan
from ggnet.base import seeds
from ggnet.diagnostics import architectures
from ggnet.networks.runtime import runtime_of
from tests.helpers import assert_same, classifier, integers, mlp, normal, spoil_on_vulkan, state_of

X, Y = normal(20, 6), normal(20, 3, seed=1)


def agreeing(*args, **options):
    """The layer and quantity of each row."""
    table = gg.parity(*args, **options)
    assert list(table) == ["layer", "quantity", "error", "status"]
    assert set(table["status"]) == {"PASS"} and table.attrs["first"] is None, table.to_string()
    assert table["error"][table["quantity"] != "quantized output"].max() <= 1e-4
    rows = list(zip(table["layer"], table["quantity"], strict=True))
    assert len(set(rows)) == len(rows)
    return rows


def failing(table):
    return {(row.layer, row.quantity) for row in table.itertuples() if row.status != "PASS"}


def gradients_in(rows):
    ends = [(layer, quantity.removesuffix(" gradient")) for layer, quantity in rows if quantity.endswith("gradient")]
    return {f"{layer}/{name}" for layer, name in ends if name != "input"}


def trainable(model):
    return {name for name, weight in zip(model.named_weights(), model.weights, strict=True) if weight.trainable}


def all_of(layer, *weights):
    return {(layer, f"{name} gradient") for name in ("input", *(weights or ("kernel", "bias")))}


def deep():
    hidden = [L.Dense(8, kind, name=name) for name, kind in (("a", "relu"), ("b", "tanh"), ("c", "relu"))]
    norm = L.LayerNormalization(name="norm")
    model = gg.Sequential([gg.Input((6,)), *hidden, norm, L.Dropout(0.3, name="drop"), L.Dense(3, name="head")])
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_every_architecture_agrees_with_a_row_for_each_weight(name, device, request):
    backend = request.getfixturevalue("vulkan_device") if device == "vulkan" else device
    model, x, y, *_ = architectures.build(name)
    found = gradients_in(agreeing(model, x, y, backend=backend, batch_size=16))
    # A weight of the model itself has the model for its layer.
    assert {name.removeprefix(f"{model.name}/") for name in found} == trainable(model)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("tanh", {("b", "output")}),
        ("relu", {("a", "output"), ("c", "output")}),
        ("normalize_rows", {("norm", "output")}),
        ("activation_gradient", {("a", "kernel gradient"), ("a", "bias gradient"), *all_of("b"), *all_of("c")}),
        ("normalize_rows_gradient", all_of("norm", "gamma", "beta")),
    ],
)
@pytest.mark.parametrize("factor", [1.0003, 2, np.nan])
def test_a_fault_shows_where_it_is_and_nowhere_else(kind, expected, factor, vulkan_device, monkeypatch):
    model = deep()
    agreeing(model, X, Y)
    spoil_on_vulkan(monkeypatch.setattr, kind, factor)
    table = gg.parity(model, X, Y)
    assert failing(table) == expected
    np.testing.assert_allclose(table["error"][table["status"] == "FAIL"], factor - 1, 0.01)
    assert table["error"][table["status"] == "PASS"].max() < 1e-5
    assert table.attrs["first"] == min(expected)[0]
    assert f"first to diverge: {min(expected)[0]}" in repr(table)


def test_a_fault_in_the_loss_is_no_layers(vulkan_device, monkeypatch):
    model = classifier()
    spoil_on_vulkan(monkeypatch.setattr, "sparse_crossentropy_gradient", 1.001)
    assert failing(gg.parity(model, X, integers(3, 20))) == {("(loss)", "input gradient")}


def test_a_layer_that_the_device_cannot_run_is_an_error_and_the_rest_go_on(vulkan_device, monkeypatch):
    monkeypatch.setitem(ggml._SIGNATURES, "custom_4d", "ppillllpipip")
    unknown = lambda context, x: ggml.custom_4d(context, 0, 8, 20, 1, 1, None, 0, None, 1, None)  # noqa: E731
    monkeypatch.setattr(ggml, "tanh", unknown, False)
    with pytest.warns(UserWarning, match="cannot run tanh"):
        table = gg.parity(deep(), X, Y)
    assert (failing(table), set(table["status"])) == ({("b", "output")}, {"PASS", "ERROR"})


class Centred(L.Layer):
    """Its bias has no gradient, whatever comes back."""

    def build(self, shape):
        self.bias = self.add_weight(shape[-1:], "random_normal", name="bias")

    def call(self, x):
        return ops.tanh(x + self.bias - ops.mean(x + self.bias, 0))


@pytest.mark.parametrize("rows", [9, 2000])
def test_gradients_that_are_truly_zero_agree(rows, vulkan_device):
    h = (x := gg.Input((4, 6))) >> L.Dense(8, name="dense") >> L.BatchNormalization() >> Centred(name="centred")
    model = gg.Model(x, L.MultiHeadAttention(2, 4, name="attention")(h, h) >> L.Flatten() >> L.Dense(3))
    model.compile("sgd", "mse")
    data = 1e-3 * normal(rows, 4, 6), normal(rows, 3)
    gradients, zeros = gg.Trainer(model).gradients(*data), {"dense/bias", "centred/bias", "attention/key/bias"}
    assert max(np.abs(gradients[name]).max() for name in zeros) < 1e-5
    assert zeros < gradients_in(agreeing(model, *data, batch_size=rows))


def test_an_output_that_is_truly_zero_agrees(vulkan_device):
    model = gg.Sequential([gg.Input((7, 6)), L.BatchNormalization(), L.GlobalAveragePooling1D(name="mean")])
    model.compile("sgd", "mse")
    assert ("mean", "output") in agreeing(model, normal(1, 7, 6), normal(1, 6))


@pytest.mark.parametrize("kind", ["max_pool", "max_pool_gradient"])
def test_ties_do_not_hide_a_fault(kind, vulkan_device, monkeypatch):
    model = gg.Sequential([gg.Input((6,)), L.Dense(4), L.RepeatVector(4), L.MaxPooling1D(name="pool")])
    model.compile("sgd", "mse")
    spoil_on_vulkan(monkeypatch.setattr, kind, 1.0003)
    assert [layer for layer, _ in failing(gg.parity(model, X, normal(20, 2, 4)))] == ["pool"]


def test_a_small_gradient_beside_a_large_one_is_judged_on_its_own_scale(vulkan_device, monkeypatch):
    model = gg.Sequential([gg.Input((6,)), L.Dense(3, name="dense")])
    model.compile("sgd", "mae")
    spoil_on_vulkan(monkeypatch.setattr, "dense_gradient", 1.001)
    assert ("dense", "bias gradient") in failing(gg.parity(model, 1e7 * X, Y))


@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", "categorical_crossentropy"])
def test_a_loss_that_is_nearly_zero_agrees(loss, vulkan_device):
    model, labels = gg.Sequential([gg.Input((3,)), L.Dense(3, "softmax")]), integers(3, 20)
    model.set_weights([14 * np.eye(3), np.zeros(3)])
    model.compile("sgd", loss)
    x, y = np.eye(3)[labels] + 0.02 * Y, labels if "sparse" in loss else np.eye(3)[labels]
    assert model.evaluate(x, y, verbose=0) < 1e-5
    assert ("(loss)", "input gradient") in agreeing(model, x, y)


@pytest.mark.parametrize("home", ["cpu", "vulkan"])
def test_the_model_is_left_as_it_was(home, vulkan_device):
    recurrent = L.RepeatVector(2), L.GRU(4, stateful=True, name="gru")
    model = mlp(L.BatchNormalization(), L.Dropout(0.2), *recurrent, backend=home)
    model.fit(X, Y, verbose=0)

    def everything():
        return state_of(model), [x.numpy() for x in model.get_layer("gru").states]

    before, facts = everything(), (model.backend, repr(runtime_of(model).random), seeds._source.getstate())
    assert ("batch_normalization", "moving_mean update") in [
        (layer.rstrip("_0123456789"), quantity) for layer, quantity in agreeing(model, X, Y)
    ]
    agreeing(model, X, Y, backend="cpu")
    assert_same(everything(), before)
    assert (model.backend, repr(runtime_of(model).random), seeds._source.getstate()) == facts
    assert gg.configure()["cpu_kernels"]


def test_without_targets_only_outputs_are_compared(vulkan_device):
    model = deep()
    expected = [(layer.name, "output") for layer in model.layers]
    assert agreeing(model, X) == expected
    assert agreeing(gg.Model(model.input, model.output), X) == expected


def test_a_model_that_is_not_built_stays_so(vulkan_device):
    model = gg.Sequential([L.Dense(3, name="dense")])
    model.compile("sgd", "mse")
    before = seeds._source.getstate()
    assert gradients_in(agreeing(model, X, Y)) == {"dense/kernel", "dense/bias"}
    assert not model.built and seeds._source.getstate() == before


def test_nested_and_shared_layers_with_masks_and_several_ends(vulkan_device, monkeypatch):
    ids, extra, shared = gg.Input((5,), dtype="int32", name="ids"), gg.Input((4,), name="extra"), L.Dense(4, "sigmoid")
    inner = gg.Sequential([L.Embedding(9, 4, mask_zero=True, name="embedding"), shared, L.GRU(4)], name="inner")
    h = [inner(ids), shared(shared(extra))] >> L.Concatenate()
    heads = {"a": L.Dense(3, "softmax", kernel_regularizer="l2")(h), "b": L.Dense(1, activity_regularizer="l1")(h)}
    model = gg.Model([ids, extra], heads)
    model.compile("adam", {"a": "sparse_categorical_crossentropy", "b": "mse"}, {"a": 2, "b": 0.5})
    x, y = {"extra": normal(20, 4), "ids": integers(9, 20, 5)}, {"b": normal(20), "a": integers(3, 20)}
    assert len(gradients_in(agreeing(model, x, y))) == len(model.weights)
    spoil_on_vulkan(monkeypatch.setattr, "sigmoid", 1.01)
    assert failing(gg.parity(model, x, y)) == {(shared.name, "output"), (f"inner/{shared.name}", "output")}


class Subclassed(gg.Model):
    def __init__(self):
        super().__init__(name="own")
        self.first, self.last = L.Dense(6, name="first"), L.Dense(3, name="last")
        self.gain = self.add_weight((6,), "ones", name="gain")

    def call(self, x):
        return self.last(x + ops.tanh(self.first(x)) * self.gain)


def test_a_subclassed_model_answers_for_its_own_ops(vulkan_device, monkeypatch):
    model = Subclassed()
    model.compile("sgd", "mse")
    assert gradients_in(agreeing(model, X, Y)) == {"own/gain", "first/kernel", "first/bias", "last/kernel", "last/bias"}
    spoil_on_vulkan(monkeypatch.setattr, "tanh", 1.01)
    assert failing(gg.parity(model, X, Y)) == {("own", "output")}


class Adversaries(gg.Model):
    def __init__(self):
        super().__init__()
        self.maker = gg.Sequential([gg.Input((2,)), L.Dense(6, name="dense")], name="maker")
        self.critic = gg.Sequential([gg.Input((6,)), L.Dense(4, "tanh", name="a"), L.Dense(1, name="b")], name="critic")
        self.optimizers, self.seed = [gg.optimizers.Adam() for _ in range(2)], gg.random.SeedGenerator(1)

    def train_step(self, real):
        for optimizer, part, sign in zip(self.optimizers, (self.critic, self.maker), (1, -1), strict=True):
            with gg.GradientTape() as tape:
                fake = self.maker(gg.random.normal((real.shape[0], 2), seed=self.seed))
                slope = gg.grad(lambda x: ops.sum(self.critic(x)))(fake)
                loss = sign * ops.mean(ops.softplus(self.critic(fake)) - self.critic(real)) + ops.mean(slope**2)
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}


def test_a_step_of_ones_own_with_two_losses_and_second_derivatives(vulkan_device):
    model = Adversaries()
    model.compile()
    before = pickle.dumps([model.get_weights(), [x.iterations for x in model.optimizers]])
    rows = agreeing(model, X)
    assert gradients_in(rows) == trainable(model) and ("(step)", "output") in rows
    assert pickle.dumps([model.get_weights(), [x.iterations for x in model.optimizers]]) == before


def test_a_step_of_ones_own_that_lacks_its_targets_gives_outputs(vulkan_device):
    class Stepping(Subclassed):
        def train_step(self, data):
            return super().train_step((data[0], data[1])) if isinstance(data, tuple) else data.no_targets

    model = Stepping()
    model.compile("sgd", "mse")
    assert "last/kernel" in gradients_in(agreeing(model, X, Y))
    assert {quantity for _, quantity in agreeing(model, X)} == {"output"}


def test_frozen_weights_have_no_gradient_but_pass_one_on(vulkan_device):
    rows = agreeing(model := deep().freeze("b"), X, Y)
    assert gradients_in(rows) == trainable(model) and ("b", "input gradient") in rows
    assert gradients_in(agreeing(model.freeze(), X, Y)) == set()


@pytest.mark.parametrize("kind", ["q4_0", "f16"])
def test_a_quantized_layer_is_compared_both_unpacked_and_packed(kind, vulkan_device, monkeypatch):
    dense = L.Dense(64, "tanh", name="dense")
    model = gg.Sequential([gg.Input((3,)), L.Embedding(9, 64, name="table"), L.LayerNormalization(), dense])
    model = gg.quantize(model, kind)
    model.compile("sgd", "mse")
    x, y = integers(9, 20, 3), normal(20, 3, 64)
    rows = agreeing(model, x, y)
    assert {("table", "quantized output"), ("dense", "quantized output"), ("dense", "input gradient")} < set(rows)
    spoil_on_vulkan(monkeypatch.setattr, "tanh", 1.001)
    assert failing(gg.parity(model, x, y)) == {("dense", "output")}
    spoil_on_vulkan(monkeypatch.setattr, "dense", 1.5)
    assert ("dense", "quantized output") in failing(gg.parity(model, x, y))


def penguin_model(formula="species ~ . - year"):
    frame = gg.datasets.penguins().dropna()
    model = gg.Sequential([L.Dense(4, "tanh", name="hidden"), L.Dense(3, "softmax", name="head")])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(formula, data=frame, verbose=0)
    return model, frame


def test_a_formula_finds_its_targets_in_the_frame(vulkan_device):
    model, frame = penguin_model()
    assert gradients_in(rows := agreeing(model, frame)) == trainable(model)
    assert agreeing(model, "species ~ . - year", data=frame) == rows
    assert agreeing(model, frame.drop(columns="species")) == [("hidden", "output"), ("head", "output")]


def test_frames_and_the_model_of_a_fit(vulkan_device):
    frame, model = gg.datasets.penguins().dropna(), gg.Sequential([L.Dense(1)])
    x, y = frame[["island", "year"]], frame["body_mass_g"]
    model.compile("adam", "mse")
    model.fit(x, y, verbose=0)
    assert gradients_in(agreeing(model, x, y)) == trainable(model)
    fitted = gg.dnn("body_mass_g ~ .", frame, epochs=1, verbose=0).model
    assert len(gradients_in(agreeing(fitted, frame))) == len(fitted.trainable_weights)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gg.parity("model.gguf", X), "a model"),
        (lambda: gg.parity(mlp(), X, Y, backend="auto"), '"vulkan:N" or "cpu"'),
        (lambda: gg.parity(mlp(), X, Y, backend="cpu", batch_size=0), "batch_size"),
        (lambda: gg.parity(mlp(), X[:, :5], backend="cpu"), r"\(20, 5\)"),
        (lambda: gg.parity(mlp(), X, Y[:5], backend="cpu"), "20 rows"),
        (lambda: gg.parity(mlp(), X * np.nan, backend="cpu"), "NaN|nan"),
        (lambda: gg.parity(mlp(), X[:0], backend="cpu"), "at least one row"),
        (lambda: gg.parity(mlp(), None, backend="cpu"), "`x`"),
        (lambda: gg.parity(mlp(), iter([(X, Y)]), backend="cpu"), "`x`"),
        (lambda: gg.parity(classifier(), X, integers(9, 20), backend="cpu"), "from 0 to 2"),
        (lambda: gg.parity(gg.Sequential([L.Embedding(3, 2)]), integers(9, 20, 2), backend="cpu"), "from 0 to 2"),
        (lambda: gg.parity(gg.Sequential([L.Dense(3)]), X, Y, backend="cpu"), "not compiled"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gg.GgnetError, match=message):
        call()


def test_without_vulkan_it_raises_and_the_command_exits_with_2(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(vulkan, "survey", lambda: vulkan.Survey([], "Install a driver."))
    with pytest.raises(errors.BackendError, match="Install a driver"):
        gg.parity(mlp(), X, Y)
    mlp().save(path := str(tmp_path / "m.gguf"))
    assert cli.main(["parity", path]) == 2
    assert "Install a driver" in capsys.readouterr().err


def test_the_command_marks_the_first_layer_and_exits_with_1(vulkan_device, monkeypatch, tmp_path, capsys):
    deep().save(path := str(tmp_path / "m.gguf"))
    assert cli.main(["parity", path]) == 0
    assert capsys.readouterr().out.endswith("All agree.\n")
    spoil_on_vulkan(monkeypatch.setattr, "relu", 1.01)
    assert cli.main(["parity", path]) == 1
    assert capsys.readouterr().out.endswith("First to diverge: 'a'\n")


def test_the_command_reads_data_or_makes_it_up(tmp_path, capsys, monkeypatch):
    def has_gradients(*arguments):
        assert cli.main(["parity", *arguments, "--backend", "cpu", "--json"]) == 0
        return any(row["quantity"] == "kernel gradient" for row in json.loads(capsys.readouterr().out))

    monkeypatch.chdir(tmp_path)
    model, (table_model, frame) = mlp(), penguin_model()
    model.save("m.gguf")
    gg.Model(model.input, model.output).save("bare.gguf")
    table_model.save("table.gguf")
    frame.to_csv("t.csv", index=False)
    np.save("x.npy", X)
    np.savez("x.npz", x=X)
    np.savez("xy.npz", x=X, y=Y)
    np.savez("named.npz", **{model.input.name: X, "head": Y})
    assert [has_gradients("m.gguf", x) for x in ("x.npy", "x.npz", "xy.npz", "named.npz")] == [False, False, True, True]
    assert has_gradients("table.gguf", "t.csv") and has_gradients("table.gguf") and has_gradients("bare.gguf")


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("none.npz", lambda path: None, "No such file"),
        ("text.npz", lambda path: path.write_text("hello"), "is not a .npz"),
        ("empty.npy", lambda path: path.touch(), "is not a .npz"),
        ("empty.csv", lambda path: path.touch(), "is not a .npz"),
        ("cut.npz", lambda path: path.write_bytes(b"PK\x03\x04"), "is not a .npz"),
        ("objects.npz", lambda path: np.savez(path, x=np.array([{}])), "is not a .npz"),
        ("keys.npz", lambda path: np.savez(path, x=X, labels=Y), "It also has ['labels']"),
        ("targets.npz", lambda path: np.savez(path, y=Y), "It has no inputs"),
    ],
)
def test_a_bad_data_file_gets_one_line(name, write, message, tmp_path, capsys):
    mlp().save(tmp_path / "m.gguf")
    write(tmp_path / name)
    assert cli.main(["parity", str(tmp_path / "m.gguf"), str(tmp_path / name), "--backend", "cpu"]) == 2
    assert message in (text := capsys.readouterr().err) and text.count("\n") == 1
