"""On a GPU the host runs ahead of the steps, and the device decides on each commit. The CPU is the reference."""

import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from ggnet import optimizers as O
from ggnet.backend import ggml
from ggnet.backend.memory import Buffer
from ggnet.networks.runtime import runtime_of
from tests.helpers import assert_close, assert_same, integers, mlp, normal, state_of

pytestmark = pytest.mark.usefixtures("vulkan_device")
X, Y = normal(203, 6), normal(203, 3, seed=1)
OPTIMIZERS = {
    "sgd": lambda: O.SGD(0.05),
    "nesterov": lambda: O.SGD(0.02, 0.9, True, weight_decay=0.1, global_clipnorm=0.5),
    "adam": lambda: O.Adam(0.01),
    "adamw accumulated": lambda: O.AdamW(0.01, gradient_accumulation_steps=3, clipvalue=0.1),
    "amsgrad": lambda: O.Adam(0.01, amsgrad=True, clipnorm=0.3),
    "rmsprop": lambda: O.RMSprop(0.003, momentum=0.5, centered=True),
}


def pair(optimizer="adam"):
    middle = L.BatchNormalization(), L.Dropout(0.2)
    model = mlp(*middle, optimizer=OPTIMIZERS[optimizer](), metrics=["mae"], backend="cpu")
    return model, gg.Trainer(model).snapshot().to("vulkan")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_more_steps_than_are_ever_under_way(optimizer):
    ours, theirs = ((x.fit(X, Y, 5, 2, verbose=0).history, state_of(x)) for x in pair(optimizer)[::-1])
    assert_close(ours[0], theirs[0], 1e-4)
    assert_close(ours[1][:2], theirs[1][:2], 1e-4)
    assert ours[1][2] == theirs[1][2] > 0


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("bad", "size"), [(2, 1e30), (33, 1e30), (35, 3e19)])
def test_a_refused_step_and_those_behind_it_change_nothing(optimizer, bad, size):
    y, (reference, model) = Y.copy(), pair(optimizer)
    y[5 * bad] = size
    stopped, messages = gg.Trainer(model).snapshot(), []
    stopped.fit(X[: 5 * bad], Y[: 5 * bad], 5, shuffle=False, verbose=0)
    for one in (reference, model):
        with pytest.raises(errors.NonFiniteError, match=f"at epoch 1, step {bad + 1}. That step") as caught:
            one.fit(X, y, 5, shuffle=False, verbose=0)
        messages.append(str(caught.value).replace("nan", "inf"))
    assert messages[0] == messages[1]
    assert_same(state_of(model), state_of(stopped))
    assert runtime_of(model).random.steps == bad
    assert gg.Trainer(model).step(X[:5], Y[:5]) == gg.Trainer(stopped).step(X[:5], Y[:5])
    assert_same(state_of(model), state_of(stopped))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_gradient_of_nan_behind_a_finite_loss(optimizer):
    model = mlp(
        optimizer=OPTIMIZERS[optimizer](), loss=lambda y, out: gg.ops.sqrt(gg.ops.abs(y * out)), backend="vulkan"
    )
    trainer = gg.Trainer(model)
    for _ in range(2):
        trainer.step(X, Y)
    before = state_of(model)
    with pytest.raises(errors.NonFiniteError, match="gradient or the update is not finite at step 3"):
        trainer.step(X, 0 * Y)
    assert_same(state_of(model), before)


def test_an_update_that_would_overflow():
    _, model = pair()
    model.fit(X, Y, verbose=0)
    before, model.optimizer.learning_rate = state_of(model), 1e35
    with pytest.raises(errors.NonFiniteError, match="step 1"):
        model.fit(X, Y, verbose=0)
    assert_same(state_of(model), before)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_bad_index_that_only_the_device_sees_is_named(dtype):
    x, ids = gg.Input((2,), dtype=dtype), integers(5, 203, 2)
    model = gg.Model(x, L.Dense(3)(L.Embedding(5, 4)(x[:, 1])))
    model.compile("adam", "mse", backend="vulkan")
    stopped, ids[52, 1] = gg.Trainer(model).snapshot(), 7
    stopped.fit(ids[:50], Y[:50], 5, shuffle=False, verbose=0)
    with pytest.raises(errors.DataError, match="row 52 has 7"):
        model.fit(ids, Y, 5, shuffle=False, verbose=0)
    assert_same(state_of(model), state_of(stopped))


@pytest.mark.parametrize("ending", [KeyboardInterrupt, None])
def test_a_source_that_uses_the_model_and_changes_its_batch_size(ending):
    def run(model):
        seen = []

        def batches():
            for step, rows in enumerate([5, 5, 5, 9, 5, 200, 5, 5]):
                if step % 3 == 2:
                    # From the reader's thread, and with more scratch memory each time.
                    model.predict(normal(40 * step, 6), 40 * step)
                yield X[step:][:rows], Y[step:][:rows]
            if ending:
                raise ending

        try:
            seen.append(model.fit(batches(), verbose=0).history["loss"])
        except KeyboardInterrupt:
            seen.append(runtime_of(model).random.steps)
        return seen, state_of(model)

    ours, theirs = map(run, pair("nesterov")[::-1])
    assert_close(ours, theirs, 1e-4)


def test_freezing_and_shared_layers_move_no_weight():
    reference, model = pair("nesterov")
    for one in (reference, model):
        other = gg.Sequential([one.get_layer("hidden"), L.Dense(3, kernel_initializer="ones")])
        other.compile("sgd", "mse", backend=one.backend)
        one.predict(X)
        homes = [x.storage for x in one.weights]
        for frozen in (True, False):
            one.get_layer("hidden").trainable = not frozen
            one.fit(X, Y, verbose=0)
            one.get_layer("hidden").trainable = True
            other.fit(X, Y, shuffle=False, verbose=0)
        assert all(x.storage is home for x, home in zip(one.weights, homes, strict=True))
    assert_close(state_of(model), state_of(reference), 1e-4)


def test_a_step_is_one_upload_and_one_submission_and_few_steps_wait(monkeypatch):
    model = gg.Sequential(
        [gg.Input((6,)), L.Dense(900), L.Lambda(lambda x: x + gg.random.normal(x.shape)), L.Dropout(0.2), L.Dense(3)]
    )
    model.compile("adam", "mse", backend="vulkan")
    calls, write = [], Buffer.write
    for name in ("graph_compute", "graph_compute_async", "synchronize", "tensor_get"):
        call = getattr(ggml, f"backend_{name}")
        monkeypatch.setattr(ggml, f"backend_{name}", lambda *x, name=name, call=call: (calls.append(name), call(*x))[1])
    model.fit(X[:192], Y[:192], 3, verbose=0)
    monkeypatch.setattr(Buffer, "write", lambda *x: (calls.append(x[2].size), write(*x)))
    calls.clear()
    model.fit(X[:192], Y[:192], 3, verbose=0)
    # The batch, the rates and the keys of the noise each take one aligned block.
    assert calls == ([6 * 64, "graph_compute_async"] * 32 + ["synchronize", "tensor_get"]) * 2
