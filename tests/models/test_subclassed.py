"""Models with code of their own get all that others have."""

import contextlib
import copy
import gc
import itertools
import pickle
import sys
import traceback
import weakref

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors, ops
from ggnet import layers as L
from ggnet.base import tree
from ggnet.diagnostics.cases import from_user
from ggnet.diagnostics.steps import Bench
from ggnet.diagnostics.worker import STEPS, run_step
from ggnet.networks import parts
from ggnet.networks.runtime import runtime_of
from tests.helpers import assert_close, assert_same, integers, normal, python
from tests.models import subclassed as own
from tests.models.subclassed import CUSTOM, KINDS, X, Y, compiled, fit, made, sgd

each_kind = pytest.mark.parametrize("kind", KINDS)


def everything_in(model, without=gg.metrics.Metric):
    """Weights, and the numbers in the states of its parts."""
    kept = [path for path, part in parts.parts_of(model).items() if not isinstance(part, without)]
    states = [dict(sorted(state.items())) for path, state in sorted(parts.states_of(model).items()) if path in kept]
    numbers = [x for x in tree.leaves(states) if isinstance(x, np.ndarray | int | float)]
    return [*model.get_weights(), *numbers]


def logs_in(history):
    return {name: np.array(values) for name, values in history.history.items()}


@each_kind
def test_resuming_is_exact(kind, backend, tmp_path):
    history = fit(whole := made(kind, backend), kind, 4)
    fit(half := made(kind, backend), kind, 2)
    half.save(tmp_path / "m.gguf")
    gg.load_model(tmp_path / "m.gguf", CUSTOM).save(tmp_path / "again.gguf")
    loaded = gg.load_model(tmp_path / "again.gguf", CUSTOM, backend=backend)
    for twin in (loaded, pickle.loads(pickle.dumps(half)), copy.deepcopy(half)):
        resumed = fit(twin, kind, 4, 2)
        assert type(twin) is type(whole)
        assert_same(everything_in(twin), everything_in(whole))
        assert_same([x[-2:] for x in logs_in(resumed).values()], [x[2:] for x in logs_in(history).values()])


@pytest.mark.slow
def test_resuming_in_a_new_process(tmp_path):
    for kind in KINDS:
        fit(model := made(kind), kind, 2)
        model.save(tmp_path / f"{kind}.gguf")
        (tmp_path / f"{kind}.pickle").write_bytes(pickle.dumps(model))
    code = """
        import pickle, pathlib
        from tests.models.subclassed import *
        for kind in KINDS:
            path = pathlib.Path(sys.argv[1], f"{kind}.pickle")
            twin = gg.load_model(path.with_suffix(".gguf"), CUSTOM) if sys.argv[2] else pickle.loads(path.read_bytes())
            fit(twin, kind, 4, 2), fit(whole := made(kind), kind, 4)
            assert_same(twin.get_weights(), whole.get_weights())
    """
    for from_file in ("yes", ""):
        python(code, tmp_path, from_file)


@each_kind
def test_a_stop_inside_an_epoch_resumes_with_its_metrics(kind, tmp_path):
    def interfere(batch, logs):
        if kind in ("step", "parts", "vae"):
            with parts.keeping(model, gg.random.SeedGenerator):
                model.evaluate(*KINDS[kind][1], verbose=0)
        model.stop_training = batch == 2

    history, model = fit(whole := made(kind), kind, 2), made(kind)
    fit(model, kind, 2, callbacks=[gg.callbacks.LambdaCallback(on_train_batch_end=interfere)])
    model.save(tmp_path / "m.gguf")
    model = gg.load_model(tmp_path / "m.gguf", CUSTOM)
    resumed = fit(model, kind, 2, model.history.next_epoch)
    assert_same(model.get_weights(), whole.get_weights())
    assert_close(logs_in(resumed), logs_in(history), 1e-12)


@each_kind
def test_a_snapshot_restores_all_state(kind):
    trainer, batch = gg.Trainer(made(kind)), [x[:8] for x in KINDS[kind][1]]
    trainer.step(*batch)
    snapshot = trainer.snapshot()
    first = [trainer.step(*batch) for _ in range(3)], everything_in(trainer.model)
    trainer.restore(snapshot)
    assert trainer.steps == 1
    assert_same(([trainer.step(*batch) for _ in range(3)], everything_in(trainer.model)), first)


@each_kind
def test_a_step_that_is_not_finite_changes_nothing(kind, backend):
    trainer, batch = gg.Trainer(model := made(kind, backend)), [x[:8] for x in KINDS[kind][1]]
    trainer.step(*batch)
    weight = model.trainable_weights[-1]
    value = weight.numpy()
    weight.assign(np.full(weight.shape, 3e38) * np.resize([1, -1], weight.shape))
    before = everything_in(model)
    with pytest.raises(errors.NonFiniteError, match=r"at step 2\. That step was not applied"):
        trainer.step(*batch)
    assert_same(everything_in(model), before)
    weight.assign(value)
    assert np.isfinite(trainer.step(*batch))


def test_a_late_failure_undoes_the_earlier_updates_of_its_step():
    model = made("wgan")
    fit(model, "wgan", 1)
    before, model.generator_optimizer.learning_rate = model.get_weights(), 1e37
    with pytest.raises(errors.NonFiniteError, match="overflow at epoch 1, step 1"):
        fit(model, "wgan", 1)
    assert_same(model.get_weights(), before)
    assert model.critic_optimizer.iterations == 10


@each_kind
def test_freezing_holds_from_the_next_step(kind):
    fit(model := made(kind), kind, 1)
    layer = next(x for x in model.layers if x.trainable_weights)
    layer = layer.layers[0] if isinstance(layer, gg.Model) else layer
    for is_frozen in (True, False):
        layer.trainable, before, others = not is_frozen, layer.get_weights(), model.get_weights()
        fit(model, kind, 1)
        assert all(map(np.array_equal, before, layer.get_weights())) == is_frozen
        assert not all(map(np.array_equal, others, model.get_weights()))


@pytest.mark.slow
@each_kind
@pytest.mark.filterwarnings("ignore")
def test_diagnose_passes(kind, vulkan_device, tmp_path):
    fit(model := made(kind), kind, 1)
    case = pickle.loads(pickle.dumps(from_user(model, *(*KINDS[kind][1], None)[:2])))
    bench = Bench(case, "auto", tmp_path)
    outcomes = {step: run_step(bench, step) for step in STEPS}
    skipped = {"cell": [], "stateful": []}.get(kind, ["stream"] if case.predicts else ["stream", "c", "onnx"])
    expected = dict.fromkeys(STEPS, "PASS") | dict.fromkeys(skipped, "SKIP")
    assert {step: x.status for step, x in outcomes.items()} == expected, outcomes


@each_kind
def test_summary_profile_and_quantization(kind, tmp_path):
    lines, model, batch = [], made(kind), [x[:8] for x in KINDS[kind][1]]
    model.summary(print_fn=lines.append)
    fit(model, kind, 1)
    model.summary(print_fn=lines.append, expand_nested=True)
    assert f"Total params: {sum(x.size for x in model.weights):,} " in "".join(lines[-4:])
    assert not any("?" in line for line in lines[lines.index(lines[0], 1) :])
    assert {"backward", "update"} < set(model.profile(*batch, repeats=1)["phase"])
    small = gg.quantize(model, "q8_0")
    small.save(tmp_path / "q.gguf")
    assert any(x.packed for x in small.weights)
    assert_same(gg.load_model(tmp_path / "q.gguf", CUSTOM).get_weights(), small.get_weights())
    assert_close(small.get_weights(), model.get_weights(), 0.01)
    assert [x.shape for x in gg.models.clone_model(model).weights] == [x.shape for x in model.weights]


@pytest.mark.parametrize("optimizer", [lambda: sgd(global_clipnorm=1), lambda: gg.optimizers.AdamW(0.01, 0.1)])
def test_the_guide_s_step_is_the_built_in_one(optimizer, backend):
    results = []
    for cls in (own.Net, own.Stepping):
        gg.utils.set_random_seed(0)
        model = compiled(cls(), optimizer(), metrics=["mae"], weighted_metrics=[gg.metrics.R2Score()], backend=backend)
        history = model.fit(X, Y, 8, 2, 0, sample_weight=1 + integers(3, 37), validation_split=0.2)
        results.append(
            [model.predict(X), model.evaluate(X, Y, verbose=0), *dict(sorted(logs_in(history).items())).values()]
        )
    assert_close(*results, 1e-4)


def test_python_runs_once_per_batch_shape_and_again_when_a_setting_changes():
    shapes = []

    class Counting(own.Net):
        scale = 1.0

        def train_step(self, data):
            shapes.append(data[0].shape[0])
            return super().train_step(data) | {"scale": self.scale, "rate": self.optimizer.learning_rate}

    model = compiled(Counting(), metrics=[own.LargestError()])
    rates = gg.callbacks.LearningRateScheduler(lambda epoch: 0.01 / (1 + epoch))
    history = model.fit(X, Y, 8, 3, 0, [rates], validation_data=(X, Y))
    assert shapes == [8, 5]
    assert_close(np.array(history.history["rate"]), 0.01 / np.arange(1, 4))
    model.scale = 2.0
    assert model.fit(X, Y, 8, verbose=0).history["scale"] == [2]


def test_nested_data_and_predict_step(tmp_path):
    class Two(gg.Model):
        def __init__(self):
            super().__init__()
            self.left, self.right = L.Dense(3), L.GRU(2)

        def call(self, inputs):
            return {"a": self.left(inputs["rows"]), "b": self.right(inputs["steps"])}

    class Classes(Two):
        def predict_step(self, data):
            return ops.argmax(self(data)["a"], 1), data["rows"]

        def test_step(self, data):
            return super().test_step(data)

    x, y = {"rows": X, "steps": normal(37, 4, 2)}, {"b": Y[:, :2], "a": Y}
    histories = []
    for cls in (Two, Classes):
        gg.utils.set_random_seed(0)
        model = compiled(cls(), loss={"a": "mse", "b": "mae"}, metrics={"a": ["mae"]})
        histories.append(dict(sorted(logs_in(model.fit(x, y, 8, shuffle=False, verbose=0)).items())))
    assert list(histories[1]) == ["a_loss", "a_mae", "b_loss", "loss"]
    assert_close(*histories)
    model.save(tmp_path / "m.gguf")
    longer = {"steps": normal(37, 9, 2), "rows": X}
    classes, rows = gg.load_model(tmp_path / "m.gguf", {"Classes": Classes}).predict(longer)
    assert_same([classes, rows], [model(longer)["a"].argmax(1), X])


def test_a_subclass_fits_a_formula_and_streams():
    frame = gg.datasets.penguins().dropna()
    for cls in (own.Net, own.Stepping):
        model = compiled(cls(), "adam", gg.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit("species ~ .", data=frame, epochs=10, verbose=0)
        assert (model.predict_classes(frame) == frame["species"]).mean() > 0.9
    assert (model >> L.Dense(2)).predict(frame).shape == (len(frame), 2)
    x = normal(2, 9, 6)
    (model := own.Net()).build((None, None, 6))
    model.predict(x)
    stream = model.stream(2)
    assert_close(np.concatenate([stream.feed(x[:, :4]), stream.feed(x[:, 4:])], 1), model.predict(x))


@pytest.mark.filterwarnings("error")
def test_an_optimizer_s_changed_setting_is_saved_beside_its_slots(tmp_path):
    fit(model := made("parts"), "parts", 1)
    model.optimizer.damping = 0.5
    model.save(tmp_path / "m.gguf")
    assert gg.load_model(tmp_path / "m.gguf", CUSTOM).optimizer.damping == 0.5


def test_a_missing_optimizer_class_costs_no_state(tmp_path):
    fit(model := made("parts"), "parts", 1)
    model.save(tmp_path / "m.gguf")
    partial = gg.load_model(tmp_path / "m.gguf", {"Noisy": own.Noisy})
    assert_same(partial.predict(X), model.predict(X))
    with pytest.raises(errors.StateError, match="Averaged"):
        partial.fit(X, Y)
    partial.save(tmp_path / "again.gguf")
    assert_same(everything_in(gg.load_model(tmp_path / "again.gguf", CUSTOM)), everything_in(model))


def test_callbacks_follow_a_step_s_own_logs():
    class Scored(own.Stepping):
        def test_step(self, data):
            return {"score": 1.0}

    model, stop = compiled(Scored(), metrics=["accuracy"]), gg.callbacks.EarlyStopping
    assert len(model.fit(X, Y, 8, 5, 0, [stop("val_score", patience=1, mode="max")], validation_split=0.2).epoch) == 2
    model.fit(X, Y, 8, 1, 0, [stop("accuracy")])
    with pytest.raises(errors.ArgumentError, match="which way"):
        model.fit(X, Y, 8, 1, 0, [stop("val_score")], validation_split=0.2)


def test_a_step_gets_its_batch_as_it_was_given():
    seen = []

    def step(self, data):
        (few, many), y = data
        seen.append([few.shape, many.shape, y["ids"].dtype, y["small"].dtype])
        return {"gap": y["ids"][1] - y["ids"][0]}

    batch = (X[:4], X[:9]), {"ids": 2**24 + np.arange(4), "small": np.arange(4)}
    assert with_step(step).fit(lambda: iter([batch]), verbose=0).history == {"gap": [1]}
    assert seen == [[(4, 6), (9, 6), "int32", "float32"]]
    with pytest.raises(errors.ShapeError, match="has 4 rows"):
        with_step(step).fit(*batch, batch_size=2)


def test_keras_2_s_compiled_loss_and_metrics():
    def step(self, data):
        with gg.GradientTape() as tape:
            y_pred = self(data[0], training=True)
            loss = self.compiled_loss(data[1], y_pred, regularization_losses=self.losses)
        self.optimizer.apply_gradients(
            zip(tape.gradient(loss, self.trainable_variables), self.trainable_variables, strict=True)
        )
        self.compiled_metrics.update_state(data[1], y_pred)
        return {metric.name: metric.result() for metric in self.metrics}

    gg.utils.set_random_seed(0)
    model = compiled(with_step(step), metrics=["mae"])
    assert_close(logs_in(fit(model, "call", 2)), logs_in(fit(made("call"), "call", 2)))


def test_losses_are_those_of_the_latest_call():
    model = own.Net()
    model(X), model(2 * X)
    expected = [0.01 * np.abs(model(2 * X)).sum() / len(X), 0.01 * np.square(model.hidden.kernel).sum()]
    assert_close(np.array(model.losses), np.array(expected))


def test_a_network_inside_a_metric_is_saved(tmp_path):
    class Perceptual(gg.metrics.Mean):
        def __init__(self, name="perceptual"):
            super().__init__(name=name)
            self.features = gg.Sequential([gg.Input((3,)), L.Dense(4)])

        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(ops.abs(self.features(y_true) - self.features(y_pred)))

    fit(model := compiled(own.Net(), metrics=[Perceptual()]), "call", 1)
    model.save(tmp_path / "m.gguf")
    loaded = gg.load_model(tmp_path / "m.gguf", CUSTOM | {"Perceptual": Perceptual})
    assert loaded.evaluate(X, Y, verbose=0) == model.evaluate(X, Y, verbose=0)


@pytest.mark.slow
def test_a_script_s_own_classes_can_be_diagnosed():
    code = """
        class Own(gg.Model):
            def __init__(self):
                super().__init__()
                self.double, self.head = L.Lambda(lambda x: 2 * x), L.Dense(2)

            def call(self, x):
                return self.head(self.double(x))

        model = Own()
        model.build((None, 4))
        assert set(gg.diagnose(model, backend="cpu")["status"]) == {"PASS", "SKIP"}
    """
    python(code)


def test_a_rate_that_no_step_uses_is_not_set_in_silence():
    with pytest.warns(UserWarning, match="does not use"):
        fit(made("wgan"), "wgan", 1, callbacks=[gg.callbacks.LearningRateScheduler(lambda epoch: 0.0)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # where a generator is being closed
@pytest.mark.parametrize("kind", ["wgan", "vae", "parts"])
def test_ctrl_c_at_any_call_leaves_whole_steps(kind):
    trainer, batch = gg.Trainer(model := made(kind)), [x[:8] for x in KINDS[kind][1]]
    trainer.step(*batch)
    snapshot, before = trainer.snapshot(), everything_in(model)
    trainer.step(*batch)
    after = everything_in(model)
    for wanted in itertools.count(0, 3):
        trainer.restore(snapshot)
        calls = itertools.count()

        def interrupt(frame, event, _, calls=calls, wanted=wanted):
            is_in_step = any(x.f_code.co_filename.endswith("stepping.py") for x, _ in traceback.walk_stack(frame))
            if event in ("call", "c_return") and is_in_step and next(calls) == wanted:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            trainer.step(*batch)
        sys.setprofile(None)
        assert_same(everything_in(model), after if runtime_of(model).random.steps == 2 else before)
        if next(calls) <= wanted:
            break
    assert wanted > 20


@each_kind
def test_a_model_that_is_dropped_frees_its_weights_at_once(kind):
    gc.collect(), gc.disable()
    try:
        fit(model := made(kind), kind, 1)
        weight = weakref.ref(model.weights[0])
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_step_follows_layers_that_the_model_does_not_hold():
    outside = gg.Sequential([gg.Input((6,)), L.Dense(3)])

    def step(self, data):
        weights = outside.trainable_weights
        self.optimizer.apply(gg.grad(lambda: ops.sum(outside(data[0])), wrt=weights)(), weights)
        return {"weights": len(weights)}

    model = with_step(step)
    assert gg.Trainer(model).step(X, Y) == 2
    with pytest.warns(UserWarning, match="no trainable variable"):
        assert outside.freeze() and gg.Trainer(model).step(X, Y) == 0


def test_the_usual_mistakes_are_named_in_a_step_too():
    with pytest.warns(UserWarning, match="ends with no activation"):
        compiled(own.drawn(), loss="categorical_crossentropy").fit(X, np.eye(3)[integers(3, 37)], verbose=0)
    with pytest.raises(errors.ArgumentError, match="always 1"):
        compiled(own.Chain([L.Dense(1, "softmax")])).fit(X, Y[:, 0])


def with_step(step):
    return compiled(type("Own", (own.Net,), {"train_step": step})())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: with_step(lambda self, data: None).fit(X, Y), "must return a dict"),
        (lambda: with_step(lambda self, data: L.Dense(2)(data[0])).fit(X, Y), "never in `call`"),
        (lambda: compiled(type("Own", (own.Net,), {"__init__": lambda self: None})()).fit(X, Y), r"super\(\)"),
        (lambda: made("wgan").evaluate(X), "needs a `test_step`"),
        (lambda: made("wgan").predict(X), "does not define `call`"),
        (lambda: own.Net().save("unwritten.gguf"), "not built yet"),
        (lambda: gg.diagnose(made("wgan")), "Give it `x`"),
        (lambda: made("stateful").fit(X.reshape(-1, 3, 2), Y, 8, verbose=0), "states of 8 rows"),
        (lambda: gg.function(lambda y: gg.metrics.AUC()(y > 0, y) * 2)(X), "only return it"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(gg.GgnetError, match=message):
        mistake()
