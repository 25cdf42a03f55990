"""What the table of cases cannot show: subclasses, older arguments, streams, initial values and bad input."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggnet as gg
from ggnet import layers as L
from ggnet.errors import ArgumentError
from tests.helpers import assert_close, assert_same, normal, value_and_gradients
from tests.layers.cases import FIRST


def standardized(kernel):
    return (kernel - gg.ops.mean(kernel, (0, 1, 2), True)) / gg.ops.std(kernel, (0, 1, 2), True)


class Overriding(L.Conv2D):
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, standardized(kernel))


class Calling(L.Conv2D):
    def call(self, inputs):
        return self.convolution_op(inputs, standardized(self.kernel)) + self.bias


@pytest.mark.parametrize(("cls", "options"), [(Overriding, {"activation": "relu"} | FIRST), (Calling, {})])
def test_a_subclass_may_use_convolution_op(cls, options):
    own, plain = (one(3, 2, 2, "same", bias_initializer="ones", **options) for one in (cls, L.Conv2D))
    y = own(x := normal(2, 5, 4, 3))
    plain.build(x.shape)
    plain.set_weights([standardized(own.kernel.numpy()), own.bias.numpy()])
    assert_close(y, plain(x))


def test_a_wrapper_of_your_own_builds_and_holds_its_layer():
    class Twice(L.Wrapper):
        def call(self, inputs):
            return self.layer(self.layer(inputs))

    twice = Twice(L.Dense(3))
    twice.build((None, 3))
    kernel, _ = twice.get_weights()
    assert_close(twice(x := normal(2, 3)), x @ kernel @ kernel)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], np.ndarray.tolist])
def test_an_embedding_takes_its_table(wrap, tmp_path):
    layer = L.Embedding(4, 3, weights=wrap(table := normal(4, 3)), input_length=2, trainable=False)
    gg.Sequential([gg.Input((2,)), layer]).save(tmp_path / "m.gguf")
    assert_same(gg.load_model(tmp_path / "m.gguf").predict([[3, 1]]), table[None, [3, 1]])
    assert not layer.trainable_weights


def test_older_names_of_arguments():
    assert L.LeakyReLU(alpha=0.1).get_config()["negative_slope"] == 0.1
    assert gg.Sequential([L.BatchNormalization(input_dim=5)]).count_params() == 20
    assert L.GRU(3, implementation=1, use_cudnn=False)(gg.Input((4, 2), sparse=False)).shape == (None, 3)
    assert L.InputLayer(batch_input_shape=(8, 3)).output.shape == (None, 3)


def test_identity_passes_several_tensors_with_their_masks():
    xs = [L.Masking()(gg.Input((3, 2))), gg.Input((4,))]
    assert [y.spec for y in L.Identity()(xs)] == [x.spec for x in xs]


def test_an_array_may_be_merged_with_a_symbol(tmp_path):
    table, x = normal(1, 3, 2), gg.Input((3, 2))
    gg.Model(x, L.add([x, table])).save(tmp_path / "m.gguf")
    assert_close(gg.load_model(tmp_path / "m.gguf").predict(rows := normal(4, 3, 2, seed=1)), rows + table)


def test_one_row_of_queries_serves_all():
    layer, queries, x = L.MultiHeadAttention(2, 3), normal(1, 2, 4), normal(3, 5, 4)
    assert_close(layer(queries, x), layer(queries.repeat(3, 0), x))


def test_a_recurrent_layer_s_weights_are_also_its_cell_s():
    (layer := L.LSTM(2)).build((None, 3, 4))
    assert [layer.cell.kernel, layer.cell.recurrent_kernel, layer.cell.bias] == layer.weights


def test_dot_takes_the_last_axes():
    assert_close(L.dot([x := normal(2, 3), x]), (x * x).sum(1, keepdims=True))


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([("Max", np.max), ("Average", np.mean)]))
def test_adaptive_windows(length, count, kind):
    x = normal(2, length, 3)
    windows = [x[:, i * length // count : -(-(i + 1) * length // count)] for i in range(count)]
    assert_close(getattr(L, f"Adaptive{kind[0]}Pooling1D")(count)(x), np.stack([kind[1](w, 1) for w in windows], 1))


def test_averages_over_wide_windows_leave_out_the_padding():
    x = normal(1, 500_000, 1) + 1
    expected = np.stack([part.mean(1, float) for part in np.split(x, [150_000, 350_000], 1)], 1)
    assert_close(L.AveragePooling1D(200_000, padding="same")(x), expected, 1e-4)


@pytest.mark.parametrize("make", [L.MaxPooling3D, lambda: L.AdaptiveMaxPooling3D(1)])
def test_the_first_of_equal_maxima_gets_the_gradient(backend, make):
    x = np.float32([0, 0, 0, 1, 1, 1, 1, 1]).reshape(1, 2, 2, 2, 1)
    _, _, (gradient,) = value_and_gradients(make(), [x], backend)
    assert np.flatnonzero(gradient).tolist() == [3]


def self_attention(layer):
    return lambda x: layer(x, x, use_causal_mask=True)


STREAMED = {
    "SeparableConv1D": (lambda: L.SeparableConv1D(3, 3, 2), (2,)),
    "Conv3D": (lambda: L.Conv3D(2, 2, dilation_rate=(2, 1, 1)), (3, 3, 2)),
    "MaxPooling3D": (L.MaxPooling3D, (4, 2, 2)),
    "ZeroPadding3D": (lambda: L.ZeroPadding3D(((2, 0), 1, 1)), (2, 2, 1)),
    "ConvLSTM2D": (lambda: L.ConvLSTM2D(2, 2, return_sequences=True, **FIRST), (2, 3, 3)),
    "GroupQueryAttention": (lambda: self_attention(L.GroupQueryAttention(2, 4, 2, sliding_window=3)), (4,)),
}


@pytest.mark.parametrize("name", STREAMED)
def test_chunks_give_what_predict_gives(name):
    make, shape = STREAMED[name]
    model, x = gg.Model(steps := gg.Input((None, *shape)), make()(steps)), normal(1, 9, *shape)
    stream = model.stream()
    assert_close(np.concatenate([stream.feed(part) for part in np.split(x, [1, 4, 5], 1)], 1), model.predict(x))


def test_a_stream_does_not_take_channels_for_steps():
    with pytest.raises(ArgumentError, match="chunk by chunk"):
        gg.Sequential([gg.Input((4, 4)), L.Conv1D(2, 2, **FIRST)]).stream()


def test_a_conv_lstm_skips_padding_and_carries_its_state():
    layer, x = L.ConvLSTM1D(2, 2, return_state=True), normal(2, 4, 3, 2)
    whole = layer(x)
    assert_close(layer(np.insert(x, 2, 9, 1), mask=np.tile([1, 1, 0, 1, 1], (2, 1))), whole)
    assert_close(layer(x[:, 2:], initial_state=layer(x[:, :2])[1:]), whole)
    stateful = L.ConvLSTM1D(2, 2, stateful=True)
    stateful.build(x.shape)
    stateful.set_weights(layer.get_weights())
    assert_close([stateful(half) for half in np.split(x, 2, 1)][1], whole[0])


def test_spectral_normalization_of_arrays_stores_the_kernel_and_spares_zeros():
    layer, x = L.SpectralNormalization(L.Dense(3), 30), normal(2, 4)
    y = layer(x, training=True)
    assert np.linalg.norm(layer.kernel.numpy(), 2) == pytest.approx(1, abs=1e-4)
    assert_close(layer(x), y)
    layer.kernel.assign(np.zeros((4, 3)))
    before = layer.get_weights()
    assert not layer(x, training=True).any()
    assert_same(layer.get_weights(), before)


SAME_AS_KERAS = {
    "mel": (lambda K: K.MelSpectrogram(32, 8, 24, num_mel_bins=5, top_db=12.0, ref_power=2.0), (2, 70)),
    "log": (lambda K: K.STFTSpectrogram(frame_length=7, **FIRST), (2, 2, 30)),
    "images": (lambda K: K.STFTSpectrogram("real", 8, window=None, expand_dims=True, **FIRST), (2, 2, 30)),
    "angle": (lambda K: lambda x: K.STFTSpectrogram("angle", 8)(x)[..., 1:-1], (2, 30, 1)),
    "ConvLSTM both ways": (
        lambda K: K.Bidirectional(K.ConvLSTM1D(2, 2, kernel_initializer="ones", recurrent_initializer="ones")),
        (2, 3, 4, 2),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAME_AS_KERAS)
def test_from_its_own_initial_weights_it_gives_what_keras_gives(backend, name):
    import keras

    make, shape = SAME_AS_KERAS[name]
    model = gg.Model(x := gg.Input(shape[1:]), make(L)(x)).to(backend)
    assert_close(model.predict(normal(*shape)), np.asarray(make(keras.layers)(normal(*shape))), 1e-4)


def on(layer, *shapes, **kwargs):
    inputs = [gg.Input(shape) for shape in shapes]
    return layer(inputs, **kwargs) if isinstance(layer, L.Attention) else layer(*inputs, **kwargs)


class Private(L.MultiHeadAttention):
    def _compute_attention(self, *args): ...


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: on(L.Cropping1D(2), (4, 1)), "leaves nothing"),
        (lambda: on(L.Cropping3D(), (4, 4, 1)), "5 axes"),
        (lambda: on(L.Conv3D(1, (5, 1, 1)), (4, 4, 4, 1)), "larger than its input"),
        (lambda: on(L.SeparableConv2D(1, 1, **FIRST), (None, 4, 4)), "axis 1 must be known"),
        (lambda: on(L.AdaptiveMaxPooling1D(10**15), (4, 1)), "needs"),
        (lambda: on(L.PReLU(), (None, 3)), "must be known"),
        (lambda: on(L.PReLU(shared_axes=0), (3,)), "the batch"),
        (lambda: on(L.Attention(), (3, 2)), "query, value"),
        (lambda: on(L.Attention(), (3, 2), (3, 4)), "query's width"),
        (lambda: on(L.MultiHeadAttention(1, 2, attention_axes=2), (3, 2), (3, 2)), "between its batch"),
        (lambda: on(L.MultiHeadAttention(1, 2), (3, 3, 2), (3, 3, 2), use_causal_mask=True), "one attention axis"),
        (lambda: on(Private(1, 2), (3, 2), (3, 2)), "would never call"),
        (lambda: L.GroupQueryAttention(2, 3, 2), "must divide"),
        (lambda: on(L.ConvLSTM1D(1, 1), (3, None, 2)), "must be known"),
        (lambda: on(L.SpectralNormalization(L.ReLU()), (3,)), "`kernel` or `embeddings`"),
        (lambda: L.EinsumDense("ab,bc", 2), 'like "ab,bc->ac"'),
        (lambda: L.EinsumDense("ab,bc->ad", 2), "lone letter"),
        (lambda: L.EinsumDense("abc,cd->abd", 2), "needs 2 sizes"),
        (lambda: L.EinsumDense("ab,bc->ac", 2, bias_axes="b"), "must be letters"),
        (lambda: on(L.EinsumDense("abc,cd->abd", (4, 2)), (3, 2)), "the size 4"),
        (lambda: L.Embedding(3, 2, weights=[np.ones((2, 3))]), r"shape \(3, 2\)"),
        (lambda: L.STFTSpectrogram(frame_length=8, fft_length=4), "cannot exceed"),
        (lambda: L.MelSpectrogram(min_freq=9000), "must be below"),
        (lambda: gg.Input((3,), sparse=True), "sparse"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(gg.GgnetError, match=message):
        attempt()
