"""The frame function, free lengths and error codes."""

import re

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.base import tree
from ggnet.errors import ArgumentError, ShapeError
from ggnet.export import export_c
from tests.export.programs import Exported, expected, link, randomized
from tests.helpers import assert_close, assert_same, integers, normal
from tests.models.test_streams import STREAMABLE, joined_outputs


def chain(*layers, shape=(None, 3)):
    return gg.Sequential([gg.Input(shape), *layers])


def drawn(draw, *shapes):
    inputs = [gg.Input(shape) for shape in shapes or [(None, 3)]]
    return gg.Model(inputs, draw(*inputs))


def u_net(x):
    down = L.Conv1D(4, 3, 2, "causal", activation="relu")(x)
    deep = L.Conv1DTranspose(4, 2, 2)(L.GRU(3, return_sequences=True)(L.MaxPooling1D()(down)))
    return L.Concatenate()([L.UpSampling1D()(down + deep), x])


def conditioned(x, speaker, start):
    voice = L.Embedding(4, 3)(speaker)
    return L.GRU(2, return_sequences=True)(x * voice, initial_state=L.Dense(2)(start))


def ids_from_state(x):
    return L.Embedding(2, 3)(gg.ops.argmax(L.GRU(2, return_sequences=True)(x), -1))


def masked_queue(x):
    late = L.UpSampling1D()(L.AveragePooling1D(2)(x))
    return L.GRU(2, return_sequences=True)(L.Multiply()([L.Masking()(L.ReLU(threshold=1)(x)), late]))


STREAMS = {
    "dilated": lambda: chain(*(L.Conv1D(3, 3, padding="causal", dilation_rate=rate) for rate in (1, 2, 4))),
    "strided": lambda: chain(L.Conv1D(4, 3, 2), L.AveragePooling1D(2, 3), L.LSTM(2, return_sequences=True)),
    "up and down": lambda: chain(L.UpSampling1D(3), L.Conv1D(2, 4, 2, "causal"), L.Conv1DTranspose(2, 2, 3)),
    "padded": lambda: chain(L.Conv1D(3, 2), L.ZeroPadding1D((3, 0)), L.Conv1D(2, 2), L.LayerNormalization()),
    "summary": lambda: chain(L.Conv1D(3, 3, 2), L.GRU(4), L.Dense(2, "softmax")),
    "spectrogram": lambda: chain(
        L.Conv2D(2, (2, 3), dilation_rate=(2, 1)), L.MaxPooling2D(), L.Reshape((-1, 4)), L.GRU(2), shape=(None, 6, 1)
    ),
    "u-net": lambda: drawn(u_net),
    "masked queue": lambda: drawn(masked_queue),
    "two ways up": lambda: drawn(lambda x: L.UpSampling1D()(x) + L.Conv1DTranspose(3, 2, 2)(x)),
    "sub-pixel": lambda: drawn(lambda x: L.Reshape((-1, 3))(L.Conv1D(6, 1)(x)) * gg.ops.repeat(x, 2, 1)),
    "rows, enlarged": lambda: chain(L.UpSampling2D((2, 3)), L.Conv2D(2, 2), shape=(None, 2, 1)),
    "residual": lambda: drawn(lambda x: x + L.Conv1D(3, 3)(L.ZeroPadding1D((2, 0))(x))),
    "several rates": lambda: drawn(lambda x: [L.MaxPooling1D(3)(x), *L.GRU(2, return_state=True)(x), x[..., 0]]),
    "conditioned": lambda: drawn(conditioned, (None, 3), (1,), (5,)),
    "tokens": lambda: drawn(
        lambda x, ids: L.GRU(2, return_sequences=True)(x) + L.LSTM(2, return_sequences=True)(L.Embedding(4, 3)(ids)),
        (None, 3),
        (None,),
    ),
    "ids from state": lambda: drawn(ids_from_state),
    "ids behind a state": lambda: drawn(lambda x: ids_from_state(L.MaxPooling1D()(L.GRU(3, return_sequences=True)(x)))),
    "delayed summary": lambda: chain(L.Conv1D(3, 5, padding="same"), L.GRU(2)),
    "summaries at two rates": lambda: drawn(lambda x: L.GRU(2)(x) + L.LSTM(2)(L.MaxPooling1D(3)(x))),
    "conditioned and delayed": lambda: drawn(
        lambda x, voice: L.Conv1D(3, 3, padding="same")(x) * voice[:, None], (None, 3), (3,)
    ),
    "strided same": lambda: chain(L.Conv1D(3, 3, 2, "same"), L.AveragePooling1D(4, 2, "same")),
    "a sliding window": lambda: drawn(
        lambda x: L.MultiHeadAttention(2, 4, rope=True, sliding_window=5)(x, x, use_causal_mask=True)
    ),
    "positions": lambda: chain(
        L.PositionalEmbedding(40), L.GatedDeltaNet(1, 4), L.SimpleRNN(2, "relu", return_sequences=True)
    ),
}


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    gg.utils.set_random_seed(0)
    return link(tmp_path_factory.mktemp("frames"), {label: randomized(make()) for label, make in STREAMS.items()})


def inputs_for(model, length):
    shapes = [[size or length for size in x.shape[1:]] for x in model.inputs]
    return [integers(4, 2, *shape) if shape in ([1], [length]) else normal(2, *shape) for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize("label", STREAMS)
def test_any_length_matches_predict(streams, label):
    exported = streams[label]
    assert exported.has_frame and exported.takes_length
    for length in (12, 40):
        x = inputs_for(exported.model, length)
        whole, by_frames = exported.predict(x), exported.predict(x, by_frames=True)
        assert_same(by_frames, whole)
        for ours, theirs in zip(whole, expected(exported.model, x), strict=True):
            assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "counts"),
    [
        ("dilated", [1] * 8),
        ("strided", [0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1]),
        ("up and down", [6, 3, 6, 3]),
        ("padded", [0, 3, 1, 1]),
        ("u-net", [0, 0, 3, 1, 0, 0, 3, 1]),
    ],
)
def test_a_frame_comes_out_as_soon_as_it_can(streams, label, counts):
    (calls,) = streams[label].calls(normal(1, len(counts), 3), by_frames=True)
    assert [status for status, _ in calls] == counts
    assert streams[label].macros["OUTPUT_MAX_FRAMES"] == max(counts)


def test_a_summary_is_of_the_sequence_so_far(streams):
    exported, x = streams["summary"], normal(1, 7, 3)
    (calls,) = exported.calls(x, by_frames=True)
    assert [status for status, _ in calls] == [0, 0, 1, 1, 1, 1, 1]
    with pytest.raises(ShapeError):
        exported.model.predict(x[:, :2])
    for length in range(3, 8):
        assert_close(calls[length - 1][1], exported.model.predict(x[:, :length])[0])


@pytest.mark.parametrize(
    ("number", "value", "error"),
    [(1, bad, "BAD_ID") for bad in (4, -1, 0.5, 3e38)] + [(0, np.nan, "NOT_FINITE"), (1, np.inf, "NOT_FINITE")],
)
def test_a_bad_frame_gives_an_error_and_changes_nothing(streams, number, value, error):
    exported = streams["tokens"]
    good = inputs_for(exported.model, 6)
    x = [np.insert(one.astype(np.float32), 3, 1, 1) for one in good]
    x[number][:, 3] = value
    calls = exported.calls(x, by_frames=True)[0]
    assert calls.pop(3)[0] == exported.calls(x, by_frames=False)[0][0][0] == exported.macros[error] < 0
    assert_same(np.concatenate([y for _, y in calls]), exported.predict(good)[0][0])


def test_an_empty_sequence_is_an_error(streams):
    exported = streams["dilated"]
    assert exported.calls(normal(1, 0, 3), by_frames=False)[0][0][0] == exported.macros["BAD_LENGTH"] < 0


def test_the_header_says_when_an_error_can_spoil_the_state(streams):
    assert [label for label, one in streams.items() if "reset it" in one.header] == ["ids behind a state"]


NO_FRAMES = {
    "backwards": (lambda x: L.GRU(2, go_backwards=True, name="it")(x), "from its end"),
    "global pooling": (lambda x: L.GlobalMaxPooling1D(name="it")(x), "whole sequence"),
    "flatten": (lambda x: L.Flatten(name="it")(x), "into features"),
    "frames joined": (lambda x: L.Reshape((-1, 6), name="it")(x), "mixes steps"),
    "tiled": (lambda x: L.Activation(lambda x: gg.ops.tile(x, (1, 2, 1)), name="it")(x), "on axis 1"),
    "softmax over time": (lambda x: L.Softmax(1, name="it")(x), "mixes steps"),
    "group normalization": (lambda x: L.GroupNormalization(3, name="it")(x), "mixes steps"),
    "summary and sequence": (lambda x: L.Add(name="it")([x, L.GRU(3)(x)]), "summary"),
    "attention": (lambda x: L.TransformerBlock(1, name="it")(x), "not causal"),
    "lengths that never agree": (lambda x: L.Add(name="it")([x, L.Conv1D(3, 8)(x)]), "different lengths"),
}


@pytest.mark.parametrize("label", NO_FRAMES)
def test_without_a_frame_function_the_reason_is_given(label, tmp_path):
    draw, reason = NO_FRAMES[label]
    with pytest.raises(ArgumentError, match=f"length None.*'it' .*{reason}.*Give it a length"):
        export_c(drawn(draw), tmp_path)
    assert not list(tmp_path.iterdir())

    x = gg.Input((8, 3))
    exported = Exported(gg.Model(x, drawn(draw)(x)), tmp_path, "net")
    assert not exported.has_frame
    assert "int net_frame" not in exported.header
    assert reason in " ".join(exported.header.split()).partition("There is no net_frame, because")[2]


def test_the_state_does_not_grow_with_the_length_or_the_depth(tmp_path):
    def state(*layers, shape):
        header = Exported(chain(*layers, shape=shape), tmp_path, "net").header
        return header[header.index("typedef struct net_state") : header.index("} net_state")]

    assert state(L.GRU(8), shape=(5, 3)) == state(L.GRU(8), shape=(5000, 3))
    assert "scratch[128]" in state(*(L.Dense(64, "relu") for _ in range(20)), shape=(64,))


@pytest.mark.slow
def test_the_models_of_python_s_streams_run_in_c(tmp_path, subtests):
    models = {label: (make(), {"window": 50}) for label, make in STREAMABLE.items()}
    for label, exported in link(tmp_path, models).items():
        with subtests.test(label):
            x, stream = normal(2, 23, 4), exported.model.stream(2)
            assert exported.macros["LATENCY"] == stream.delay and exported.has_flush == bool(stream.delay)
            for by_frames in (False, True):
                assert_close(exported.predict(x, by_frames), expected(exported.model, x))
            # Each frame comes out of both at the same call.
            counts = [tree.leaves(stream.feed(x[:, [t]]))[0].shape[1] for t in range(23)]
            assert [call[0] for call in exported.calls(x, by_frames=True)[0][:23]] == counts


@pytest.mark.parametrize("label", STREAMS)
def test_the_models_of_the_frame_function_stream_in_python(label):
    model = randomized(STREAMS[label]())
    stream, x = model.stream(2), inputs_for(model, 12)
    timed = [one.shape[1] == 12 for one in x]
    chunks = ([one[:, t : t + 5] if has else one for one, has in zip(x, timed, strict=True)] for t in range(0, 12, 5))
    outputs = joined_outputs(stream, [tree.leaves(stream.feed(chunk)) for chunk in chunks])
    assert_close(outputs, tree.leaves(model.predict(x)))


def test_a_length_that_would_give_other_numbers_is_an_error(streams):
    for label, length in (("strided same", 13), ("positions", 41)):
        exported, x = streams[label], normal(1, length, 3)
        assert exported.calls(x, by_frames=False)[0][0][0] == exported.macros["BAD_LENGTH"]
        assert exported.calls(x, by_frames=True)[0][-1][0] == exported.macros["BAD_LENGTH"]


def test_attention_needs_a_length_or_a_window(tmp_path):
    def attention(**options):
        return drawn(lambda x: L.MultiHeadAttention(2, 4, name="it", **options)(x, x, use_causal_mask=True))

    model, windowed, x = randomized(attention()), attention(sliding_window=4), normal(2, 30, 3)
    with pytest.raises(ArgumentError, match=r"'it' keeps all steps.*`window`"):
        export_c(model, tmp_path)
    with pytest.raises(ArgumentError, match="`window` is for"):
        export_c(chain(L.Flatten(), shape=(4, 3)), tmp_path, window=4)
    windowed.set_weights(model.get_weights())
    (exported,) = link(tmp_path, {"": (model, {"window": 4})}).values()
    assert_close(exported.predict(x, by_frames=True), expected(windowed, x))


def test_a_dilation_or_a_loop_takes_little_scratch_space(tmp_path):
    def scratch(*layers, shape):
        return int(re.search(r"scratch\[(\d+)", Exported(chain(*layers, shape=shape), tmp_path, "net").header)[1])

    assert scratch(L.Conv1D(8, 2, padding="causal", dilation_rate=500), shape=(None, 8)) <= 32
    assert scratch(L.LSTM(64, go_backwards=True), shape=(200, 2)) < 2000
