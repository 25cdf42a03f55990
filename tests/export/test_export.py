"""Names, refusals, files, data frames and the example."""

import copy
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.errors import ArgumentError, ArgumentTypeError, FileAccessError, StateError
from ggnet.export import export_c
from tests.export.programs import CC, STRICT, expected, link, output_of, randomized
from tests.helpers import assert_close, assert_same, mlp, normal, python, state_of
from tests.test_project import example

ODD_NAMES = [
    "int", "a", "A", "a-", "a_2", "a_input", "A_in", "m0", "m0_input", "M0_a", "gg", "1st", "_", "é", "слой", "層",
    "__x__", "two words", 'quote"\\', "end *", "new\nline", "nul\0", "??=", "%s{0}$", "x" * 5000, "x" * 5001, "\ud800",
]  # fmt: skip


def test_any_names_compile_and_stay_distinct(tmp_path):
    def inner(name):
        # A path joins two names with "/", so this one holds both ends of a comment.
        return gg.Sequential([L.Dense(3, name="* #error *"), L.LayerNormalization(name="*")], name=name)

    ends = [gg.Input((4, 3), name=name) for name in ("float", "Float")]
    h = L.GRU(3, return_sequences=True, name="a.")(ends[0]) + inner("open*")(ends[1])
    for name in ODD_NAMES:
        h = h + L.Dense(3, "tanh", name=name)(h)
    model = randomized(gg.Model(ends, {"*/ #error /*": h, "??/\n": h * 2, "state": -h}, name="*\\\n#error"))
    (exported,) = link(tmp_path, {"odd": model}).values()
    x = [normal(3, 4, 3), normal(3, 4, 3, seed=1)]
    assert_close(exported.predict(x), expected(model, x))
    assert set(ODD_NAMES[:-1]) < set(exported.report["layer"])
    assert exported.report["matrix"].str.upper().is_unique
    assert all(re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,47}", name) for name in exported.report["matrix"])


def test_a_shared_layer_is_stored_once(tmp_path):
    x, gru, norm = gg.Input((5, 4)), L.GRU(4, return_sequences=True, name="gru"), L.LayerNormalization(name="norm")
    report = export_c(gg.Model(x, norm(gru(gg.Sequential([gru, norm])(x)))), tmp_path, "net")
    assert len(report) == 2
    assert len(re.findall(r"static const float \w+\[", (tmp_path / "net.c").read_text())) == 6


def two_models(folder):
    for name, units in (("first", 2), ("second", 3)):
        layers = [L.Dense(4, name=f"{name}_only"), L.Dense(units, kernel_initializer="zeros", name="head")]
        export_c(gg.Sequential([gg.Input((6,)), *layers]), folder, name)
    return '#include "first.h"\n#include "second.h"\n#include "first.h"\n'


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_two_models_link_into_a_cpp_program(tmp_path):
    main = """
        #include <cstdio>
        int main() {
            static first_state a;
            static second_state b;
            float x[FIRST_INPUT_SIZE] = {1}, y[SECOND_HEAD_OUT_SIZE] = {1};
            int status = first_run(&a, x, y) | second_run(&b, x, y);
            std::printf("%d %d %d %d", status, FIRST_HEAD_OUT_SIZE, SECOND_HEAD_OUT_SIZE, FIRST_ONLY_OUT_SIZE);
        }"""
    (tmp_path / "main.cpp").write_text(two_models(tmp_path) + main)
    subprocess.run([*CC, "-std=c99", "-O2", *STRICT, "-c", "first.c", "second.c"], cwd=tmp_path, check=True)
    subprocess.run(["c++", *STRICT, "main.cpp", "first.o", "second.o", "-o", "main"], cwd=tmp_path, check=True)
    assert output_of(tmp_path / "main") == b"0 2 3 4"


def test_a_short_macro_of_two_models_cannot_be_used(tmp_path):
    (tmp_path / "use.c").write_text(two_models(tmp_path) + "int size = HEAD_OUT_SIZE;\n")
    done = subprocess.run([*CC, "-fsyntax-only", "use.c"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "ambiguous" in done.stderr


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
def test_optimized_code_needs_only_libm_and_little_stack(tmp_path):
    layers = L.Conv1D(256, 5, padding="causal"), L.GRU(64), L.Dense(1000, "softmax")
    export_c(gg.Sequential([gg.Input((None, 16)), *layers]), tmp_path, "net", quantize=True)
    flags = ["-std=c99", "-O2", *STRICT, "-fstack-usage", "-fno-stack-protector", "-U_FORTIFY_SOURCE"]
    subprocess.run([*CC, *flags, "-c", "net.c"], cwd=tmp_path, check=True)
    symbols = [
        line.split()[-2:] for line in subprocess.check_output(["nm", tmp_path / "net.o"], text=True).splitlines()
    ]
    assert {name for kind, name in symbols if kind == "U"} <= {"expf", "tanhf", "memcpy", "memmove", "memset"}
    offered = {name for kind, name in symbols if kind.isupper() and kind != "U"}
    assert offered == {"net_arrays", "net_frame", "net_reset", "net_run"}
    assert not [name for kind, name in symbols if kind in "bB"]
    assert sum(int(line.split("\t")[1]) for line in (tmp_path / "net.su").read_text().splitlines()) < 1024


def test_all_refusals_come_in_one_error_and_earlier_files_stay(tmp_path):
    class Mine(L.Dense):
        pass

    export_c(mlp(), tmp_path, "net")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    x = gg.Input((5, 4))
    h = gg.Sequential([L.SimpleRNN(4, return_sequences=True, name="rnn")], name="inner")(x)
    h = L.Dropout(0.5, name="noisy")(Mine(4, name="mine")(h), training=True)
    h = gg.Sequential([L.BatchNormalization(name="norm")], name="live")(h, training=True)
    h = L.Activation(lambda x: x - gg.ops.mean(x, 0), name="across")(h)
    h = L.GRU(2, activation=lambda x: x + gg.random.normal(x.shape), name="random")(L.Dense(4, name="fine")(h))
    with pytest.raises(ArgumentError) as error:
        export_c(gg.Model(x, h), tmp_path, "net")
    reasons = dict(re.findall(r"\n- \w+ '(.*?)' (\w+ \w+)", str(error.value)))
    assert reasons == {
        "noisy": "draws random",
        "live/norm": "works across",
        "across": "works across",
        "random": "draws random",
    }
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_weights_and_shapes_that_c_cannot_hold_are_refused(tmp_path):
    model = mlp()
    model.get_layer("head").bias.storage.write(np.float32([0, np.inf, 0]))
    with pytest.raises(ArgumentError, match="'head/bias' holds NaN or infinity"):
        export_c(model, tmp_path)
    with pytest.raises(ArgumentError, match=r"'image' .*only its length may be None"):
        export_c(gg.Sequential([gg.Input((None, None, 3), name="image"), L.Conv2D(2, 1)]), tmp_path)
    with pytest.raises(ArgumentError, match="needs an array of"):
        export_c(gg.Sequential([gg.Input((2**15,)), L.RepeatVector(2**15)]), tmp_path)
    with pytest.raises(StateError, match="not built"):
        export_c(gg.Sequential([L.Dense(2)]), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "bad",
    [
        {"model": "model.gguf"}, {"folder": None}, {"quantize": "int8"}, {"sparse": 0.5}, {"name": 3}, {"name": ""},
        *({"name": name} for name in ("my-net", "../net", "1net", "_net", "é", "math", "String", "n" * 33)),
    ],
    ids=str,
)  # fmt: skip
def test_bad_arguments_are_named(bad, tmp_path):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=f"export_c: `{next(iter(bad))}` must be"):
        export_c(**{"model": mlp(), "folder": tmp_path / "out"} | bad)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "stem"), [("My net 2.0", "My_net_2_0"), ("math", "math_model"), ("3", "model_3")])
def test_the_default_name_comes_from_the_model(name, stem, tmp_path):
    export_c(gg.Sequential([gg.Input((2,)), L.ReLU()], name=name), tmp_path / "new" / "folder")
    assert sorted(os.listdir(tmp_path / "new" / "folder")) == [f"{stem}.c", f"{stem}.h"]


@pytest.mark.parametrize(("blocked", "other"), [("net.c", "net.h"), ("net.h", "net.c")])
def test_a_failed_write_replaces_neither_file(blocked, other, tmp_path):
    (tmp_path / blocked).mkdir()
    (tmp_path / other).write_text("earlier")
    with pytest.raises(FileAccessError, match=blocked):
        export_c(mlp(), tmp_path, "net")
    with pytest.raises(FileAccessError, match="create the folder"):
        export_c(mlp(), tmp_path / other, "net")
    assert (tmp_path / other).read_text() == "earlier"
    assert len(os.listdir(tmp_path)) == 2


def test_export_changes_nothing_and_repeats_itself(backend, tmp_path):
    model = gg.Sequential([gg.Input((6, 4)), L.GRU(8, dropout=0.2), L.BatchNormalization(), L.Dense(8)])
    model.compile("adam", "mse", backend=backend)
    x, y = normal(16, 6, 4), normal(16, 8)
    model.fit(x, y, callbacks=[gg.callbacks.BlockPruning(0.5)], verbose=0)
    twin, place = copy.deepcopy(model), model.backend
    for folder in ("a", "b"):
        export_c(model, tmp_path / folder, "net", quantize=True, sparse=True)
    assert (tmp_path / "a/net.c").read_bytes() == (tmp_path / "b/net.c").read_bytes()
    for one in (model, twin):
        one.fit(x, y, verbose=0)
    assert_same(state_of(model), state_of(twin))
    assert model.backend == place


def test_a_model_fitted_on_a_frame_takes_its_columns_and_gives_its_predictions(tmp_path):
    penguins = gg.datasets.penguins().dropna()
    plain = penguins[["bill_depth_mm", "bill_length_mm"]]

    def fitted(units, activation, loss, *data, **options):
        model = gg.Sequential([L.Dense(8, "tanh"), L.Dense(units, activation)])
        model.compile("adam", loss)
        model.fit(*data, verbose=0, **options)
        return model

    terms, logits = "year + island + log(bill_depth_mm):island", gg.losses.BinaryCrossentropy(from_logits=True)
    models = {
        "mass": fitted(1, None, "mse", f"body_mass_g ~ {terms}", data=penguins),
        "species": fitted(3, "softmax", "sparse_categorical_crossentropy", f"species ~ {terms}", data=penguins),
        "sex": fitted(1, "sigmoid", "binary_crossentropy", f"sex ~ {terms}", data=penguins),
        "sex from logits": fitted(1, None, logits, f"sex ~ {terms}", data=penguins),
        "plain": fitted(1, None, "mse", plain, penguins["year"].to_numpy() - 2008),
    }

    def column(text):
        """What a user would fill in, going by the header."""
        if match := re.fullmatch(r"\((\w+) == '(\w+)'\)", text):
            return penguins[match[1]] == match[2]
        return np.log(penguins[text[4:-1]]) if text.startswith("log(") else penguins[text]

    for label, exported in link(tmp_path, models).items():
        columns = re.findall(r"input\[\d+\]: (.*?)(?: \*/)?\n", exported.header)
        x = np.stack([np.prod([column(part) for part in text.split(" * ")], 0) for text in columns], 1)
        wanted = models[label].predict(penguins)
        assert isinstance(wanted, pd.DataFrame)
        assert_close(exported.predict(x)[0], wanted.to_numpy())
        outputs = re.findall(r"output\[\d+\]: (.*)", exported.header)
        assert label == "plain" or all(str(name) in line for name, line in zip(wanted, outputs, strict=True))


def test_importing_the_package_loads_nothing_heavy():
    python("import ggnet.export; assert not {'pandas', 'ggnet.export.c.exporting'} & set(sys.modules)")


@pytest.mark.slow
def test_the_example():
    scores = example("voice_activity")
    assert scores["Pruned"] > max(scores["Baseline, logistic regression"] + 0.03, scores["Dense"] - 0.02)
    assert scores["Pruned, int8, in C"] > scores["Pruned"] - 0.005
    assert scores["Largest difference between C and predict"] < 0.05
    assert scores["Bytes, pruned and int8"] < scores["Bytes, dense floats"] / 5
