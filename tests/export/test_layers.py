"""Every layer's C against `predict`, whole and frame by frame."""

import numpy as np
import pytest

import ggnet as gg
from tests.export import samples
from tests.export.programs import expected, link, randomized
from tests.helpers import assert_close
from tests.layers import cases
from tests.layers.cases import IMAGE, SEQUENCE, VECTOR, Case, masked, one


def shared(K, L, a, b):
    gru, dense = L.GRU(4, return_sequences=True), L.Dense(5, "tanh")
    return [gru(dense(a)), gru(dense(dense(b)))]


def nested(K, L, x):
    a, b = K.Input((None, 4)), K.Input((None, 4))
    inner = K.Model({"b": b, "a": a}, [L.LSTM(3, return_sequences=True)(a - b), L.Dense(2)(a), L.GRU(2)(b)])
    front = K.Sequential([L.Masking(), K.Sequential([L.Dense(4), L.Dropout(0.5)])])
    first, _, last = inner({"a": front(x), "b": L.Dense(4)(x)})
    return [L.GRU(2)(front(x)), first, last]


def nested_with_mask(K, L, x):
    return K.Sequential([L.Dense(3), L.GRU(2)])(x, mask=K.ops.any(x, axis=-1))


def encoder_decoder(K, L, x, y):
    _, *states = L.LSTM(4, return_state=True)(x)
    return L.LSTM(4, return_sequences=True)(y, initial_state=states)


def bare_operators(K, L, x):
    h, ops = L.Dense(6)(x), K.ops
    a, b = ops.split(h, 2, -1)
    turned = ops.reshape(ops.transpose(ops.stack([a, b], 2), (0, 1, 3, 2)), (-1, 9, 6))
    return [ops.where(a > b, ops.clip(a, -0.5, 0.5), ops.gelu(b)) / (1 + ops.abs(b)), turned - h, ops.argmax(h, -1)]


def other_functions(K, L, x):
    h, ops = L.Dense(7)(x), K.ops
    return [ops.sin(h) * ops.cos(h) + ops.sign(h), ops.floor(x) + ops.cast(x, "int32"), ops.erf(h), ops.std(h, -1)]


def casts(K, L, x):
    ops = K.ops
    whole = ops.cast(x * 100, "int32")
    typed = K.Sequential([K.Input(VECTOR, dtype="bool"), L.Identity()])(ops.relu(x))
    return [whole * whole - 3, ops.equal(ops.argmax(x, -1), 2), ops.cast(x, "float16"), ops.cast(x, "bfloat16"), typed]


MORE = {
    "shared": Case(shared, (SEQUENCE, SEQUENCE)),
    "nested": Case(nested, (SEQUENCE,), "padded"),
    "nested with a mask": Case(nested_with_mask, (SEQUENCE,), "padded"),
    "encoder and decoder": Case(encoder_decoder, (SEQUENCE, (4, 3))),
    "bare operators": Case(bare_operators, (SEQUENCE,)),
    "other functions": Case(other_functions, (VECTOR,)),
    "casts": Case(casts, (VECTOR,)),
    "zeros like": Case(lambda K, L, x: L.GRU(5)(x + K.ops.ones_like(x), K.ops.zeros_like(x[:, 0])), (SEQUENCE,)),
    "an integer input": Case(
        lambda K, L, x: K.Sequential([K.Input(SEQUENCE, dtype="int32"), L.Dense(2)])(x * 3), (SEQUENCE,)
    ),
    "the input itself": Case(lambda K, L, x: [x, L.Identity()(x), x], (VECTOR,)),
    "an unused input": Case(lambda K, L, x, y: L.Dense(2)(x), (SEQUENCE, VECTOR)),
    "own activation": one("Dense", SEQUENCE, 4, lambda x: gg.ops.relu(x) ** 2 - np.arange(4)),
    "activation across time": one("Conv1D", SEQUENCE, 3, 2, activation=lambda x: gg.ops.softmax(x, 1)),
    "activation objects": Case(lambda K, L, x: L.Dense(3, K.activations.gelu)(L.Dense(4, L.ELU())(x)), (VECTOR,)),
    "Conv1D groups": one("Conv1D", (9, 6), 4, 3, groups=2, padding="causal", dilation_rate=2),
    "Conv1D depthwise": one("Conv1D", (9, 6), 6, 3, 2, "same", groups=6, use_bias=False),
    "Conv1DTranspose gaps": one("Conv1DTranspose", SEQUENCE, 2, 2, 3, "same", activation="softmax"),
    "Conv1DTranspose trimmed": one("Conv1DTranspose", SEQUENCE, 2, 2, 3, output_padding=0),
    "Conv1DTranspose padded": one("Conv1DTranspose", SEQUENCE, 2, 3, 3, output_padding=2, use_bias=False),
    "Conv2D along the frame": one("Conv2D", IMAGE, 2, (1, 3), (2, 1), "same"),
    "ZeroPadding2D top": one("ZeroPadding2D", IMAGE, ((2, 0), (1, 3))),
    "GRU softmax": one("GRU", SEQUENCE, 3, "softmax", "softmax", reset_after=False),
    "GRU zero output": masked(lambda L, x: L.GRU(3, return_sequences=True, zero_output_for_mask=True)(x)),
    "LSTM zero output": masked(lambda L, x: L.LSTM(3, return_state=True, zero_output_for_mask=True)(x)),
    "GRU backwards twice": masked(
        lambda L, x: L.GRU(2)(L.GRU(3, go_backwards=True, return_sequences=True, zero_output_for_mask=True)(x))
    ),
    "a mask through other layers": masked(
        lambda L, x: L.LSTM(2)(L.LayerNormalization()(L.BatchNormalization()(L.Activation("tanh")(x))))
    ),
    "two embeddings": Case(
        lambda K, L, a, b: L.GRU(3)(L.Add()([L.Embedding(7, 4, mask_zero=True)(x) for x in (a, b)])),
        ((5,), (5,)),
        "ids",
    ),
    "embedding of computed ids": Case(lambda K, L, x: L.Embedding(9, 2)(x[:, 1:] + 1), ((5,),), "ids"),
    "a summary, decoded": Case(
        lambda K, L, x: L.GRU(2, return_sequences=True)(L.RepeatVector(3)(L.GRU(4)(x))), (SEQUENCE,)
    ),
    "a summary beside its sequence": Case(lambda K, L, x: L.Add()([x, L.GRU(5)(x)]), (SEQUENCE,)),
    "a table by position": Case(lambda K, L, x: x * np.arange(9.0)[:, None], (SEQUENCE,)),
    "a reshape that scrambles time": Case(
        lambda K, L, x: L.Permute((2, 1))(L.Reshape((5, -1))(x)), (SEQUENCE,)
    ),
    "a length of one, broadcast": Case(lambda K, L, x: x + L.Conv1D(5, 9)(x), (SEQUENCE,)),
    "long sums": Case(lambda K, L, x: L.GlobalAveragePooling1D()(x + 3), ((40000, 2),)),
    "wide softmax": Case(lambda K, L, x: L.Softmax()(x), ((40000,),)),
}  # fmt: skip
EXPORTED = cases.ALL | MORE


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    gg.utils.set_random_seed(0)
    models = {label: randomized(case.build(gg)) for label, case in EXPORTED.items()}
    return link(tmp_path_factory.mktemp("layers"), models)


@pytest.mark.slow
def test_the_c_matches_predict(exported, subtests):
    for label, one_model in exported.items():
        with subtests.test(label):
            x = EXPORTED[label].inputs()
            wanted = expected(one_model.model, x)
            for by_frames in {False, one_model.has_frame}:
                for ours, theirs in zip(one_model.predict(x, by_frames), wanted, strict=True):
                    assert_close(ours, theirs)


@pytest.mark.slow
def test_every_op(tmp_path, subtests):
    made = {name: samples.model_of_op(name) for name in samples.OPS}
    made = {name: (model, x) for name, (model, x) in made.items() if all(np.isfinite(one).all() for one in x)}
    for name, one_model in link(tmp_path, {name: model for name, (model, _) in made.items()}).items():
        with subtests.test(name):
            for ours, theirs in zip(one_model.predict(made[name][1]), expected(*made[name]), strict=True):
                samples.assert_same_answers(ours, theirs)
