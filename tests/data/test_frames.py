import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from ggnet.networks.preprocessor import preprocessor_of
from ggnet.tabular import formulas
from ggnet.tabular.routing import Given
from tests.helpers import assert_close, assert_same, python

PENGUINS = gg.datasets.penguins()
CLEAN = PENGUINS.dropna()
FORMULA = "species ~ . - year"


def network(units=3, head="softmax", loss="sparse_categorical_crossentropy", **options):
    gg.utils.set_random_seed(0)
    model = gg.Sequential() >> L.Dense(16, "relu") >> L.Dense(units, head)
    model.compile(options.pop("optimizer", "adam"), loss, **options)
    return model


def fitted(formula=FORMULA, data=CLEAN, *args, epochs=2, **options):
    model = network(*args)
    model.fit(formula, data=data, epochs=epochs, verbose=0, **options)
    return model


@pytest.mark.slow
def test_penguins_in_five_lines_and_after_a_reload(tmp_path):
    held = PENGUINS.sample(100, random_state=0)
    with pytest.warns(UserWarning, match=r"rows have missing values \(.*'sex' in"):
        model = fitted(FORMULA, PENGUINS.drop(held.index), epochs=50)
    labels = model.predict_classes(held.dropna())
    assert (labels == held.dropna()["species"]).mean() >= 0.96
    model.save(tmp_path / "m.gguf")
    code = """
        held = gg.datasets.penguins().sample(100, random_state=0).dropna()
        print(gg.load_model(sys.argv[1]).predict(held).to_numpy().tolist())
    """
    assert json.loads(python(code, tmp_path / "m.gguf").stdout) == model.predict(held.dropna()).to_numpy().tolist()


@pytest.mark.parametrize(
    ("text", "responses", "terms"),
    [
        ("y ~ . - a", ["y"], ["b c", "é.1"]),
        ("y + log(a) ~ .", ["y", "log(a)"], ["b c", "é.1"]),
        ("y ~ a * `b c` - 1", ["y"], ["a", "b c", "a:b c"]),
        ("y~sqrt(abs(`b c`)):C(é.1)+0", ["y"], ["sqrt(abs(b c)):é.1"]),
        ("y ~ (a + é.1)^2", ["y"], ["a", "é.1", "a:é.1"]),
        ("y~.-a-`b c`", ["y"], ["é.1"]),
    ],
)
def test_formulas(text, responses, terms):
    parsed = formulas.parse(text, ["y", "a", "b c", "é.1"])
    assert list(map(str, parsed.responses)) == responses
    assert sorted(":".join(map(str, term)) for term in parsed.terms) == sorted(terms)


@pytest.mark.parametrize(
    "text",
    ["", "y", "~ a", "y ~", "y ~ 1", "y ~ a +", "y ~ (a", "y ~ `a", "y ~ a | a", "y ~ a ~ a", "y:a ~ a",
     "y ~ 2:a", "y ~ z", "y ~ . - z", "y ~ 'a'", "y ~ log(a + 1)", "y ~ log(C(a))", "y ~ {a}", "y ~ I(a)",
     "y ~ .^9", "y ~ " + "(" * 999 + "a"],
)  # fmt: skip
def test_bad_formulas(text):
    with pytest.raises(errors.ArgumentError):
        formulas.parse(text, ["y", "a"])


def test_a_formula_is_never_evaluated(tmp_path):
    touch = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for text in (f"y ~ {touch}", f"C({touch}) ~ .", f"poly(y, degree={touch}) ~ .", f"y ~ {{{touch}}}"):
        with pytest.raises(errors.ArgumentError):
            formulas.parse(text, ["y", "a"])
    model = fitted(f"species ~ log(`{touch}`)", CLEAN.rename(columns={"year": touch}))
    model.save(tmp_path / "m.gguf")
    assert preprocessor_of(gg.load_model(tmp_path / "m.gguf")).predictors == [touch]
    assert not (tmp_path / "ran").exists()


def test_the_encoding_is_what_numpy_gives():
    frame = CLEAN.assign(heavy=CLEAN["body_mass_g"] > 4000, same=7.1)
    model = fitted("species ~ log(body_mass_g) + island + heavy + same + C(year) + sex:bill_depth_mm", frame)

    def standard(values):
        return np.asarray((values - values.mean()) / values.std(ddof=0))

    hot = [pd.get_dummies(frame[name]).to_numpy(float) for name in ("island", "heavy", "year")]
    crossed = standard(pd.get_dummies(frame["sex"]).mul(frame["bill_depth_mm"], axis=0))
    expected = np.column_stack(
        [standard(np.log(frame["body_mass_g"])), *hot[:2], np.zeros(len(frame)), hot[2], crossed]
    )
    assert_close(preprocessor_of(model).inputs(frame), expected, 1e-9)
    assert_close(model.predict(frame).to_numpy(), model(expected))


def test_only_the_training_rows_teach_the_encoding_and_later_fits_keep_it():
    x = pd.DataFrame({"a": np.arange(10.0), "kind": list("ab") * 5})
    model = network(1, None, "mse")
    model.fit(x, 3 * x["a"], validation_split=0.4, verbose=0)
    before = preprocessor_of(model).inputs(x)
    assert_close(before[:, 0], (np.arange(10) - 2.5) / np.arange(6).std())
    model.fit(x.assign(a=x["a"] + 100), 3 * x["a"], verbose=0)
    assert_same(preprocessor_of(model).inputs(x), before)
    with pytest.raises(errors.StateError, match="keeps the encoding"):
        fitted().fit("species ~ island", data=CLEAN)


def test_numeric_responses_are_reported_in_their_own_units(backend, tmp_path):
    model = network(2, None, "mse", metrics=["mae"], optimizer=gg.optimizers.Adam(0.01), backend=backend)
    names = ["body_mass_g", "bill_depth_mm"]
    model.fit("body_mass_g + bill_depth_mm ~ .", data=CLEAN, batch_size=64, epochs=12, verbose=0)
    error = model.predict(CLEAN) - CLEAN[names]
    assert list(error) == names
    assert (error.std() < 0.55 * CLEAN[names].std()).all()
    assert model.evaluate(CLEAN, verbose=0) == pytest.approx(
        [(error**2).mean().mean(), error.abs().mean().mean()], rel=1e-4
    )
    with pytest.raises(errors.ArgumentError, match="as a number"):
        model.predict_classes(CLEAN)
    model.save_weights(tmp_path / "w.gguf")
    other = network(2, None, "mse", backend=backend)
    other.load_weights(tmp_path / "w.gguf")
    pd.testing.assert_frame_equal(other.predict(CLEAN), model.predict(CLEAN))


def test_errors_are_reported_rightly_beside_a_large_mean():
    frame = CLEAN.assign(y=1e9 + CLEAN["bill_depth_mm"])
    model = network(1, None, "mse", metrics=["mae"])
    model.fit("y ~ species", data=frame, verbose=0)
    error = model.predict(frame)["y"] - frame["y"]
    assert model.evaluate(frame, verbose=0) == pytest.approx([(error**2).mean(), error.abs().mean()], rel=1e-4)


def test_zeros_and_ones_are_not_scaled():
    frame = CLEAN.assign(y=1 * (CLEAN["species"] == "Gentoo"))
    model = network(1, None, "mse", metrics=["accuracy"])
    model.fit("y ~ species", data=frame, epochs=20, verbose=0)
    assert model.evaluate(frame, verbose=0)[1] == 1


def test_numbers_as_text_are_no_classes_for_a_regression():
    with pytest.raises(errors.DataError, match="numbers as text"):
        fitted("y ~ sex", CLEAN.assign(y=["1,5", "2,5", "1,5"] * 111), 1, None, "mse")


def test_intervals_and_one_hot_columns_come_back_as_labels(tmp_path):
    frame = CLEAN.assign(y=pd.cut(CLEAN["body_mass_g"], 3))
    fitted("y ~ body_mass_g", frame, epochs=60).save(tmp_path / "m.gguf")
    assert (gg.load_model(tmp_path / "m.gguf").predict_classes(frame).to_numpy() == frame["y"].to_numpy()).mean() > 0.8
    model = network(loss="categorical_crossentropy")
    model.fit(CLEAN[["species"]], pd.get_dummies(CLEAN["species"]), epochs=20, verbose=0)
    assert model.predict_classes(CLEAN).tolist() == CLEAN["species"].tolist()


def test_the_encoding_follows_changes_to_the_model():
    model = fitted("body_mass_g ~ .", CLEAN, 1, None, "mse")
    other = fitted("body_mass_g ~ .", CLEAN.assign(body_mass_g=CLEAN["year"]), 1, None, "mse")
    gg.Trainer(model).update_target(other)
    pd.testing.assert_frame_equal(other.predict(CLEAN), model.predict(CLEAN))
    model.pop()
    assert_close(model.predict(CLEAN).to_numpy(), model(preprocessor_of(model).inputs(CLEAN)))
    model.add(L.Dense(1))
    model.fit(CLEAN, epochs=5, verbose=0)
    assert model.predict(CLEAN)["body_mass_g"].mean() == pytest.approx(4200, rel=0.1)
    with pytest.raises(errors.ArgumentError, match="for a number"):
        model.fit(CLEAN, class_weight={0: 2})


def test_a_model_trained_on_arrays_warns_when_it_gains_an_encoding():
    model = network(1, None, "mse")
    model.fit(CLEAN[["year"]].to_numpy(), CLEAN["body_mass_g"].to_numpy(), verbose=0)
    with pytest.warns(UserWarning, match="trained on arrays"):
        model.fit("body_mass_g ~ year", data=CLEAN, epochs=0)


def test_a_response_behind_an_activation_is_not_scaled():
    model = fitted("bill_depth_mm ~ species", CLEAN, 1, "softplus", "mse")
    assert preprocessor_of(model).response_scaling is None


@pytest.mark.parametrize(
    ("response", "units", "head", "loss"),
    [
        (CLEAN["sex"], 1, "sigmoid", "binary_crossentropy"),
        (CLEAN["sex"] == "male", 1, None, gg.losses.BinaryCrossentropy(True)),
        (CLEAN["species"].astype("category"), 3, "softmax", "categorical_crossentropy"),
        (
            CLEAN["species"].map({"Adelie": 10, "Gentoo": 30, "Chinstrap": -5}),
            3,
            None,
            gg.losses.SparseCategoricalCrossentropy(True),
        ),
    ],
)
def test_classes_come_back_as_their_labels(response, units, head, loss):
    model = network(units, head, loss, optimizer=gg.optimizers.Adam(0.02), metrics=["accuracy"])
    frame = CLEAN.drop(columns=["sex", "species"]).assign(y=response)
    model.fit("y ~ .", data=frame, epochs=15, verbose=0, validation_data=frame[:20])
    rows = frame.assign(year=frame["year"].where(frame.index != frame.index[3]))
    chances, labels = model.predict(rows), model.predict_classes(rows)
    assert list(chances) == sorted(set(response))
    assert labels.isna().tolist() == chances.isna().all(axis=1).tolist() == [row == 3 for row in range(len(rows))]
    assert_close(chances.dropna().sum(axis=1).to_numpy(), np.ones(len(rows) - 1))
    assert np.mean([a == b for a, b in zip(labels.dropna(), response.drop(frame.index[3]), strict=True)]) > 0.85
    assert model.predict(rows[3:4]).isna().all(axis=None)
    assert model.predict_classes(rows[:0]).empty


def renamed_index(frame):
    return frame.set_axis(np.random.default_rng(0).integers(0, 9, len(frame)))


@pytest.mark.parametrize(
    "disguise",
    [
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"species": "category", "island": "category"}),
        lambda frame: frame.astype(object),
        lambda frame: frame[frame.columns[::-1]].assign(note="x", when=pd.Timestamp(0)),
        renamed_index,
    ],
)
@pytest.mark.filterwarnings("ignore:11 of 344 rows")
def test_real_frames_give_the_same_result(disguise):
    formula, frame = "species ~ island + sex + bill_length_mm + flipper_length_mm", disguise(PENGUINS)
    expected = fitted(formula, PENGUINS, validation_split=0.2).predict(PENGUINS).set_axis(frame.index)
    pd.testing.assert_frame_equal(fitted(formula, frame, validation_split=0.2).predict(frame), expected)


def test_a_frame_of_plain_numbers_trains_as_its_array_and_matches_by_name():
    x, y = CLEAN.select_dtypes("number") / 1000, pd.Series(CLEAN["species"].factorize()[0], CLEAN.index)
    by_name, by_position = network(), network()
    by_name.build((None, 5)), by_position.build((None, 5))
    by_position.set_weights(by_name.get_weights())
    by_name.fit(x, y, verbose=0)
    by_position.fit(x.to_numpy(), y.to_numpy(), verbose=0)
    shuffled = x.sample(frac=1, random_state=0)[x.columns[::-1]].assign(extra="text")
    assert_close(by_name.predict(shuffled).sort_index().to_numpy(), by_position.predict(x.to_numpy()))
    assert by_name.predict_classes(x).tolist() == by_name.predict_classes(x.to_numpy()).tolist()
    with pytest.warns(UserWarning, match="paired by position"):
        by_name.evaluate(shuffled, y, verbose=0)


def test_a_frame_and_a_series_of_labels():
    x, y = CLEAN.drop(columns=["species", "year"]), CLEAN["species"]
    model = network()
    model.fit(x, y, epochs=2, verbose=0)
    pd.testing.assert_frame_equal(model.predict(x[x.columns[::-1]]), fitted().predict(CLEAN))
    assert model.evaluate(x, y.tolist(), verbose=0) == model.evaluate(CLEAN, verbose=0)


def test_validation_split_is_seeded_stratified_and_keeps_rare_levels_in_training():
    frame = CLEAN.assign(island=CLEAN["island"].where(np.arange(len(CLEAN)) % 40 > 0, "rare" + CLEAN.index.astype(str)))
    model = network()
    sides = [gg.training.examples.gather_split(model, Given(FORMULA, data=data), 0.3, None) for data in (frame, frame)]
    assert_same(sides[0][1].arrays, sides[1][1].arrays)
    counts = np.bincount(sides[0][1].arrays[1].astype(int))
    assert np.abs(counts - 0.3 * CLEAN["species"].value_counts().sort_index()).max() <= 3
    with warnings.catch_warnings(action="error"):
        assert "val_loss" in model.fit(FORMULA, data=frame, validation_split=0.3, verbose=0).history


@pytest.mark.parametrize("twin", ["Male", " male ", "male.", "\uff4dale"])
def test_levels_that_look_alike_get_a_warning_at_the_users_line(twin):
    with pytest.warns(UserWarning, match="'sex' has both") as caught:
        fitted(data=CLEAN.assign(sex=[twin, *CLEAN["sex"][1:]]))
    assert caught[0].filename == __file__


def test_weights_by_label_and_by_column():
    weighted = CLEAN.assign(w=np.where(CLEAN["species"] == "Gentoo", 4.0, 1.0))
    assert_same(
        fitted(class_weight={"Gentoo": 4}).get_weights(), fitted(data=weighted, sample_weight="w").get_weights()
    )


def test_a_trainer_takes_frames():
    model = fitted(epochs=0)
    with gg.Trainer(pickle.loads(pickle.dumps(model))) as trainer:
        assert set(trainer.gradients(CLEAN)) == set(model.named_weights())
        assert trainer.evaluate(CLEAN) == pytest.approx(trainer.step(CLEAN), rel=1e-5)
        assert trainer.step(FORMULA, data=CLEAN[:9]) > 0
        pd.testing.assert_frame_equal(trainer.snapshot().predict(CLEAN), trainer.predict(CLEAN))


def test_a_model_with_a_formula_can_be_diagnosed():
    model = fitted("body_mass_g ~ .", CLEAN, 1, None, "mse")
    assert (
        gg.diagnose(model, CLEAN, backend="cpu", verbose=False)["status"].tolist()
        == ["PASS"] * 7 + ["SKIP"] * 2 + ["PASS"] * 2
    )


DAYS = pd.date_range("2020-01-01", periods=len(CLEAN))


@pytest.mark.parametrize(
    ("formula", "changes", "options", "message"),
    [
        (FORMULA, {"day": DAYS}, {}, "'day' holds dates.*- `day`"),
        (FORMULA, {"day": DAYS.date}, {}, "'day' holds dates"),
        (FORMULA, {"day": DAYS.strftime("%d/%m/%Y")}, {}, "'day' holds dates"),
        (FORMULA, {"size": ["2", "1,5", "3"] * 111}, {}, "'size' holds numbers as text, such as '1,5'.*decimal"),
        (FORMULA, {"size": ["1,000", "1,037", "980"] * 111}, {}, 'thousands="," if 1,500 means 1500'),
        ("species ~ floor area", {}, {}, "operator such as . before 'area'"),
        (FORMULA, {"size": ["?"] + ["1.5"] * 332}, {}, r"'size' holds numbers as text, such as '\?'"),
        (FORMULA, {"size": ["n/a", "1.5", 2.5] * 111}, {}, "'size' holds numbers as text, such as 'n/a'"),
        ("species ~ species + sex", {}, {}, "both as a response and as a predictor"),
        (FORMULA, {"species": "Adelie"}, {}, "only one class"),
        (FORMULA, {"tag": [f"N{row}A" for row in range(333)]}, {}, "'tag' has 333 different texts.*an id"),
        (FORMULA, {"items": [[1]] * 333}, {}, "'items' holds values such as"),
        (FORMULA, {"size": np.inf}, {}, "size is inf in row 0"),
        ("species ~ . + size", {"size": np.nan}, {}, "333 of 333 rows.*'size' in 333"),
        (
            FORMULA,
            {"sex": PENGUINS["sex"].where(PENGUINS.index > 1)},
            {"na_action": "raise"},
            "2 of 333 rows.*'sex' in 2",
        ),
        (FORMULA, {}, {"class_weight": {"Gento": 2}}, "Did you mean 'Gentoo'"),
        (FORMULA, {}, {"validation_data": CLEAN.assign(island="Moon")}, "validation_data.*'Moon'"),
        (FORMULA, {}, {"y": CLEAN}, "data=frame"),
        ("species ~ log(size)", {"size": -1}, {}, r"log\(size\) is nan in row 0"),
        ("species ~ log(island)", {}, {}, "needs numbers"),
        ("species ~ iland", {}, {}, "Did you mean 'island'"),
        ("sex ~ .", {}, {}, r"2 classes.*3 outputs.*Dense\(2"),
        ("species + sex ~ .", {}, {}, "Several responses"),
    ],
)
def test_each_fault_of_a_table_is_named_and_changes_nothing(formula, changes, options, message):
    model = network()
    with pytest.raises(gg.GgnetError, match=message):
        model.fit(formula, data=CLEAN.assign(**changes), **options)
    assert not model.built
    assert preprocessor_of(model) is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (CLEAN.drop(columns="sex"), "no column named 'sex'"),
        (CLEAN.assign(island="Dreem"), "'island' has 'Dreem' in row 0.*Did you mean 'Dream'"),
        (CLEAN.astype({"body_mass_g": str}), "'body_mass_g' must hold numbers"),
        (pd.concat([CLEAN, CLEAN["sex"]], axis=1), "more than one column named 'sex'"),
        (np.zeros((2, 9)), "fitted on a data frame"),
    ],
)
def test_faults_in_new_rows(rows, message):
    with pytest.raises(gg.GgnetError, match=message):
        fitted().predict(rows)


def test_a_longer_model_reads_frames_as_its_base_does():
    base = gg.Sequential([L.Dense(1)])
    base.compile("sgd", "mse")
    base.fit("body_mass_g ~ bill_length_mm + year", data=CLEAN, verbose=0)
    mass = CLEAN["body_mass_g"]
    standardized = (base.predict(CLEAN).to_numpy() - mass.mean()) / mass.std(ddof=0)
    for longer in (base >> L.Identity(), gg.Sequential([gg.quantize(base, "bf16"), L.Identity()])):
        assert_close(longer.predict(CLEAN).to_numpy(), standardized, 1e-2)
        longer.add(L.Dense(1))
        longer.compile("sgd", "mse")
        longer.fit(data=CLEAN, epochs=20, verbose=0)
        assert abs(longer.predict(CLEAN).to_numpy().mean() / mass.mean() - 1) < 0.1
    assert list(base.predict(CLEAN)) == ["body_mass_g"]


@pytest.mark.parametrize(
    ("response", "head", "loss", "message"),
    [
        ("species", (3,), "sparse_categorical_crossentropy", '"softmax", or give the loss from_logits=True'),
        ("body_mass_g", (1, "sigmoid"), "mse", "from 2700 to 6300, and is not standardised"),
    ],
)
def test_a_last_layer_that_does_not_suit_the_response_warns(response, head, loss, message):
    model = gg.Sequential([L.Dense(*head)])
    model.compile("adam", loss)
    with pytest.warns(UserWarning, match=message):
        model.fit(f"{response} ~ .", data=CLEAN, verbose=0)


def test_a_file_with_an_empty_column_a_saved_index_and_a_unit():
    def fitted(frame):
        model = gg.Sequential([L.Dense(1)])
        model.compile("adam", "mse")
        model.fit("year ~ .", data=frame, verbose=0)
        return model

    frame = CLEAN[["year", "body_mass_g"]]
    with pytest.warns(UserWarning, match=r"empty columns \['Unnamed: 6'\] are left out"):
        assert fitted(frame.assign(**{"Unnamed: 6": np.nan})).input_shape == (None, 1)
    with pytest.warns(UserWarning, match="'Unnamed: 0' looks like a saved index"):
        assert fitted(frame.reset_index(names="Unnamed: 0")).input_shape == (None, 2)
    with pytest.raises(errors.DataError, match="'load' holds numbers with the unit 'kg'"):
        fitted(frame.assign(load=[f"{x} kg" for x in frame.index]))
