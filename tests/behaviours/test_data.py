"""How every kind of model takes its inputs, its labels and their weights."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import ggnet as gg
from ggnet import errors, losses, ops
from ggnet import layers as L
from ggnet.optimizers import SGD
from tests.behaviours.kinds import ONE_HOT, TOKENS, OwnStep, Subclass, X, Y, each, inputs, learning, made, values
from tests.helpers import assert_close, assert_same, integers, normal
from tests.models.subclassed import Guide

IDS = 1 + integers(TOKENS - 1, 6, 5)


def after_a_step(model, *batch, **options):
    """The loss, and the change in the weights, which is then undone."""
    before, start = model.get_weights(), values(learning(model))
    loss = model.train_on_batch(*batch, **options)
    change = values(learning(model)) - start
    model.set_weights(before)
    assert np.abs(change).max() > 1e-4
    return loss, change


@each(but=["keras"])
def test_flat_labels_serve_one_unit_and_any_other_mismatch_names_both_shapes(kind):
    model, x = made(kind, "plain", 1, loss=losses.MeanSquaredError()), inputs(kind)
    assert_close(after_a_step(model, x, Y), after_a_step(model, x, Y[:, None]))
    with pytest.raises(errors.ShapeError, match=r"(?=.*\(33, 1\))(?=.*\(33, 3\))"):
        model.train_on_batch(x, ONE_HOT)


#: The body, the units, the loss, the labels, and their classes.
LABELS = {
    "integer": ("plain", 3, losses.SparseCategoricalCrossentropy, Y, Y),
    "one-hot": ("plain", 3, losses.CategoricalCrossentropy, ONE_HOT, Y),
    "binary": ("plain", 1, losses.BinaryCrossentropy, Y % 2, Y % 2),
    "integer steps": ("steps", 3, losses.SparseCategoricalCrossentropy, *[integers(3, 33, 32, seed=1)] * 2),
    "binary steps": ("steps", 1, losses.BinaryCrossentropy, *[np.eye(32, dtype=int)[Y]] * 2),
}


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        *(("step", labels) for labels in LABELS),
        *zip(("subclass", "gan", "text", "lora", "qlora", "pretrained"), [*LABELS][2::-1] * 2, strict=True),
    ],
)
def test_class_weights_train_as_the_matching_sample_weights(kind, labels):
    body, units, loss, y, classes = LABELS[labels]
    model, x = made(kind, body, units, loss=loss(from_logits=True)), inputs(kind, X, body)
    expected = after_a_step(model, x, y, np.where(classes == 1, 5.0, 1.0))
    assert_close(after_a_step(model, x, y, class_weight={1: 5.0}), expected)
    with pytest.raises(errors.ArgumentError, match="key 3"):
        model.train_on_batch(x, y, class_weight={3: 5.0})


class Wrapper(Guide, gg.Model):
    """With no `call`, so nothing but its step knows its outputs."""

    def __init__(self, *arguments):
        super().__init__()
        self.inner = Subclass(*arguments)

    def __call__(self, x, training):
        return self.inner(x)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("cls", [OwnStep, Wrapper])
def test_class_weights_do_so_too_where_the_first_step_builds_the_model(cls, labels):
    def weights(y, **options):
        gg.utils.set_random_seed(0)
        (model := cls(body, units)).compile(SGD(0.1), loss(from_logits=True))
        model.train_on_batch(X, y, **options)
        return model.get_weights()

    body, units, loss, y, classes = LABELS[labels]
    if (cls, labels) == (Wrapper, "binary steps"):
        with pytest.raises(errors.ArgumentError, match="Use `sample_weight`"):
            weights(integers(2, *y.shape), class_weight={1: 5.0})
    else:
        assert_close(weights(y, class_weight={1: 5.0}), weights(y, sample_weight=np.where(classes == 1, 5.0, 1.0)))


@each(but=["loop"])
def test_validation_split_holds_out_the_tail_and_warns_of_missing_classes(kind):
    model, x, y = made(kind), inputs(kind)[:30], np.repeat([0, 1, 2], [12, 12, 6])
    with pytest.warns(UserWarning, match="validation_split") as caught:
        history = model.fit(x, y, validation_split=0.2, verbose=0).history
    assert "no training rows of the classes [2]" in str(caught[0].message)
    assert "no validation rows of the classes [0, 1]" in str(caught[1].message)
    assert history["val_loss"] == [model.evaluate(x[24:], y[24:], verbose=0)]


@each("subclass", "step", "gan", "text", "lora")
def test_a_softmax_of_one_unit_raises_before_any_step(kind):
    with pytest.raises(errors.ArgumentError, match="always 1"):
        made(kind, "plain", 1, "softmax", loss="binary_crossentropy").train_on_batch(inputs(kind), Y % 2)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@each("subclass", "step", "text", "qlora", "loop")
def test_huge_logits_give_the_true_loss(kind, activation):
    loss = losses.CategoricalCrossentropy() if activation == "softmax" else losses.BinaryCrossentropy()
    model, logits = made(kind, "plain", 3, activation, loss=loss), np.array([100.0, -100, 0])
    # Nothing passes the ReLU, so the head's bias is all there is.
    model.get_layer("middle").bias.assign(np.full(32, -1e3))
    model.get_layer("head").bias.assign(logits)
    by_row = logsumexp(logits) - logits[Y] if activation == "softmax" else np.logaddexp(0, logits) - ONE_HOT * logits
    assert model.train_on_batch(inputs(kind), ONE_HOT) == pytest.approx(by_row.mean(), rel=1e-5)
    assert np.isfinite(values(model.weights)).all()


def spoilt(array, value):
    (array := np.array(array, float))[4] = value
    return array


def refuses_row_4(model, x, y):
    before = model.get_weights()
    with pytest.raises(errors.DataError, match=r"[Rr]ow 4\b"):
        model.train_on_batch(x, y)
    assert_same(model.get_weights(), before)


@each()
def test_a_bad_label_or_nan_names_its_row_and_changes_nothing(kind):
    refuses_row_4(model := made(kind), inputs(kind), spoilt(Y, 3))
    if kind not in ("text", "loop"):
        refuses_row_4(model, spoilt(X, np.nan), Y)


@each("subclass", "step", "gan", "lora", "pretrained", "loop")
def test_a_bad_token_id_names_its_row_and_changes_nothing(kind):
    model = made(kind, "steps")
    for value in (-1, 1.5, TOKENS):
        refuses_row_4(model, spoilt(IDS, value), Y[:6] if kind == "pretrained" else IDS % 3)


@each(but=["text"])
def test_any_array_gives_what_a_clean_one_does(kind):
    model, clean = made(kind), (X[:6] > 0).astype(np.float32)
    (read_only := clean.copy()).flags.writeable = False
    expected = model.predict(clean), after_a_step(model, clean, Y[:6])
    layouts = np.asfortranarray(clean), clean.repeat(2, 1)[:, ::2], read_only, clean.tolist()
    for x in (*layouts, *map(clean.astype, (float, bool, ">f4", ">i4", np.uint8))):
        assert_close((model.predict(x), after_a_step(model, x, Y[:6].astype(">i8"))), expected, 1e-6)


@each("subclass", "step", "lora")
def test_a_frame_goes_by_the_names_of_its_columns_and_the_order_of_its_rows(kind):
    model, frame = made(kind), pd.DataFrame(X, columns=[f"c{number}" for number in range(32)])
    model.fit(frame, Y, 33, verbose=0)
    other = frame.iloc[:, ::-1].set_axis(np.random.default_rng(0).permutation(33))
    assert_same(np.asarray(model.predict(other)), np.asarray(model.predict(frame)))
    assert model.evaluate(other, Y, 33, 0) == model.evaluate(frame, Y, 33, 0)


@each(but=["loop"])
def test_wrong_shapes_and_a_closed_trainer_raise_and_the_model_works_on(kind):
    model, x = made(kind), inputs(kind)
    before = model.predict(x[:2])
    (closed := gg.Trainer(model)).close()
    closed.close()
    for error, call in [
        (errors.ShapeError, lambda: model.predict(x[:0])),
        (errors.ShapeError, lambda: model.predict(x[:4].reshape(2, 2, -1))),
        (errors.ShapeError, lambda: model.fit(x[:0], Y[:0])),
        (errors.ShapeError, lambda: model.fit(x, Y[:5])),
        (errors.ShapeError, lambda: model.evaluate(x[:2], ONE_HOT[:2, :2])),
        (errors.StateError, lambda: closed.step(x, Y)),
    ]:
        with pytest.raises(error):
            call()
    assert_same(model.predict(x[:2]), before)


class Around(gg.Model):
    def __init__(self, *stack):
        super().__init__()
        self.stack = gg.Sequential(list(stack))

    def call(self, x):
        return self.stack(x)


class SteppingAround(Guide, Around):
    pass


@pytest.mark.parametrize("how", [Around, SteppingAround, gg.function])
def test_what_cannot_fit_raises(how):
    for error, x, stack in [
        (errors.ShapeError, np.ones((2, 4, 4, 1)), [L.Conv2D(1, 5), L.GlobalMaxPooling2D()]),
        (errors.ShapeError, np.ones((0, 1)), [L.Dense(1)]),
        (errors.OutOfMemoryError, np.ones((2, 1)), [L.RepeatVector(10**6), L.Dense(10**6), L.GlobalMaxPooling1D()]),
    ]:
        with pytest.raises(error):
            if how is gg.function:
                how(gg.Sequential([*stack, L.Dense(1)]))(x)
            else:
                (model := how(*stack, L.Dense(1))).compile("sgd", "mse")
                model.fit(x, np.ones(len(x)), verbose=0)


@each("subclass", "step", "text", "lora", "loop")
def test_padding_on_either_side_changes_no_output_loss_or_gradient(kind):
    model, found = made(kind, "recurrent", optimizer=SGD(10.0)), []
    for padding in ((0, 0), (2, 0), (0, 2)):
        x = inputs(kind, np.pad(IDS, [(0, 0), padding]), "recurrent")
        found.append([model.predict(x), *after_a_step(model, x, Y[:6])])
    for padded in found[1:]:
        for ours, bare in zip(padded, found[0], strict=True):
            assert_close(ours, bare, 1e-4)


@each("subclass", "step", "text", "lora")
def test_under_causal_attention_with_dropout_no_later_or_padded_token_counts(kind):
    trainer, found = gg.Trainer(made(kind, "attention")), []
    start, ids, is_early = trainer.snapshot(), IDS.copy(), np.tile(np.arange(5) < 3, (6, 1))
    ids[0], ids[:, 1] = 0, 0
    for seed in (1, 2):
        trainer.restore(start)
        (table := trainer.model.get_layer("embedding").weights[0]).assign([normal(4, seed=seed), *table.numpy()[1:]])
        x = inputs(kind, np.where(is_early | (ids == 0), ids, seed), "attention")
        found.append([trainer.predict(x), trainer.step(x, IDS % 3, is_early)])
    (first, loss), (second, other_loss) = found
    assert_same([first[1:, [0, 2]], loss], [second[1:, [0, 2]], other_loss])
    assert (first[1:, 3:] != second[1:, 3:]).all()
    assert np.isfinite([first, second]).all()


class TwoHeads(gg.Model):
    def __init__(self):
        super().__init__()
        self.left, self.right = L.Dense(1, name="left"), L.Dense(1, name="right")

    def call(self, inputs):
        x = ops.concatenate(list(inputs.values()), 1)
        return {"left": self.left(x), "right": self.right(x)}


class SteppingHeads(TwoHeads):
    def train_step(self, data):
        return super().train_step(data) | {"first": ops.mean(next(iter(data[0].values())))}


def two_heads(kind):
    if kind in ("subclass", "step"):
        return (TwoHeads if kind == "subclass" else SteppingHeads)()
    ends = {name: gg.Input((1,), dtype="string" if kind == "text" else None) for name in "ab"}
    read = L.StringLookup(vocabulary=["0.0", "1.0"], output_mode="one_hot") if kind == "text" else L.Identity()
    x = L.Concatenate()([read(end) for end in ends.values()])
    model = gg.Model(ends, {name: L.Dense(1, name=name)(x) for name in ("left", "right")})
    return gg.lora(model, 1) if kind == "lora" else model


@each("subclass", "step", "text", "lora")
def test_dicts_go_by_name_and_every_head_trains(kind, tmp_path):
    a, b = (X[:, [n]].astype(str if kind == "text" else np.float32) for n in (0, 1))
    x, y, model = {"b": b, "a": a}, {"left": Y, "right": -Y}, two_heads(kind)
    model.compile(SGD(0.1), "mse")
    model.train_on_batch(x, y)
    model.save(tmp_path / "m.gguf")
    twin, found = gg.load_model(tmp_path / "m.gguf", {type(model).__name__: type(model)}), []
    before = [values(model.get_layer(name).weights) for name in y]
    for one, data in ((model, (x, y)), (twin, [dict(reversed(side.items())) for side in (x, y)])):
        logs = one.train_on_batch(*data, return_dict=True)
        found.append([logs, one.evaluate(*data, 33, 0), one.predict(data[0]), one(data[0]), one.get_weights()])
    assert_same(*found)
    assert logs["loss"] == pytest.approx(logs["left_loss"] + logs["right_loss"])
    assert all((values(model.get_layer(name).weights) != old).any() for name, old in zip(y, before, strict=True))
    for call in (lambda: model.predict({"a": a}), lambda: model.fit(x, {"left": Y})):
        with pytest.raises(errors.ArgumentError, match="lacks the key"):
            call()


class Remainder(gg.Model):
    def call(self, x):
        return ops.cast(x % 10, "float32")


class SteppingRemainder(Remainder):
    def test_step(self, data):
        return super().test_step(data)


@pytest.mark.parametrize("cls", [Remainder, SteppingRemainder])
@pytest.mark.parametrize("first", range(3))
def test_a_subclass_takes_each_array_in_its_own_type_whatever_came_first(cls, first):
    arrays = [np.array([[2**24 + 1, 2**30 + 3]]), np.array([[12.5, 3.25]]), np.array([[12, 3]])]
    (model := cls()).compile("sgd", "mae")
    for x in 2 * (arrays[first:] + arrays[:first]):
        assert model.evaluate(x, x % 10, verbose=0) == 0
        assert_same(model.predict(x), x % 10)


def test_an_int32_array_stays_one_in_every_entry_point_of_a_subclass():
    class Square(gg.Model):
        def call(self, x):
            return x * x

    model, x = Square(), np.array([[4099]], np.int32)
    assert model.predict(x).tolist() == model(x).tolist() == [[4099**2]]
