import copy
import itertools
import pickle

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.backend.program import Program
from ggnet.base import tree
from ggnet.errors import ArgumentError, DataError, ShapeError, StateError
from tests.helpers import assert_close, assert_same, integers, normal, python
from tests.layers.cases import ALL
from tests.models.subclassed import LeakyCell


def chain(*layers, shape=(None, 4)):
    model = gg.Sequential([gg.Input(shape), *layers])
    model.set_weights([w + 0.1 * np.abs(normal(*w.shape)) for w in model.get_weights()])
    return model


def drawn(draw):
    x = gg.Input((None, 4))
    return gg.Model(x, draw(x))


def feed_all(stream, x, sizes):
    """The outputs of chunks of these sizes, in turn, joined along time."""
    outputs, first = [], 0
    for size in itertools.cycle(sizes):
        outputs.append(tree.leaves(stream.feed(tree.transform(lambda one, a=first, n=size: one[:, a : a + n], x))))
        if (first := first + size) >= tree.leaves(x)[0].shape[1]:
            outputs += [tree.leaves(stream.flush())] if stream.delay else []
            return [np.concatenate(parts, 1) for parts in zip(*outputs, strict=True)]


def joined_outputs(stream, chunks):
    """With those of a flush. Of a summary, the last."""
    outputs = zip(zip(*chunks, tree.leaves(stream.flush()), strict=True), stream._plan.outputs, strict=True)
    return [
        np.concatenate(parts, 1) if stream._plan.is_sequence_of(y) else [x for x in parts if x is not None][-1]
        for parts, y in outputs
    ]


def stack():
    return chain(
        L.Embedding(9, 8, mask_zero=True),
        L.LSTM(8, return_sequences=True),
        L.PositionalEmbedding(600),
        L.TransformerBlock(2, causal=True, rope=True),
        L.GRU(8, return_sequences=True),
        L.Dense(5, "softmax"),
        shape=(None,),
    )


class RunningSum(L.Layer):
    def call(self, x, stream=None):
        steps = np.arange(x.shape[1])
        sums = gg.ops.matmul(np.tril(np.ones((len(steps),) * 2)), x)
        if stream:
            total, steps = stream.state("total", (x.shape[0], 1, x.shape[2])), stream.positions()
            sums = sums + total
            total.assign(sums[:, -1:])
        return sums / (gg.ops.reshape(steps, (-1, 1)) + 1)


class Gated(L.Layer):
    """Has no word on streams, and holds layers that do."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.value, self.gate = L.Conv1D(3, 3, 2), L.Conv1D(3, 3, 2)

    def call(self, x):
        return self.value(x) * gg.ops.sigmoid(self.gate(x)) + gg.ops.ones_like(self.gate(x)) * 2


class Applied(L.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


class Residual(L.Layer):
    def build(self, shape):
        self.inner = L.Conv1D(shape[-1], 5, padding="same")

    def call(self, x):
        return x + self.inner(x)


class PassingOn(L.Conv1D):
    def call(self, x, stream=None):
        return 2 * super().call(x, stream)


def u_net(x):
    down = L.Conv1D(4, 4, 2, "same", activation="relu")(x)
    deep = L.Conv1DTranspose(4, 4, 2, "same")(L.GRU(3, return_sequences=True)(L.MaxPooling1D()(down)))
    return L.Concatenate()([L.UpSampling1D()(down + deep), x])


def shared(x):
    convolution, inner = L.Conv1D(4, 2, padding="causal"), chain(L.SimpleRNN(4, return_sequences=True))
    return x >> convolution >> inner >> convolution >> inner


STREAMABLE = {
    "recurrent": lambda: chain(*(layer(3, return_sequences=True) for layer in (L.SimpleRNN, L.LSTM, L.GRU))),
    "reset before": lambda: chain(L.GRU(3, "relu", reset_after=False, return_sequences=True, dropout=0.5)),
    "causal": lambda: chain(
        L.Conv1D(6, 3, 1, "causal", activation=gg.ops.sin), L.Conv1D(2, 4, 1, "causal", dilation_rate=3, groups=2),
    ),
    "strided": lambda: chain(L.Conv1D(3, 4, 3, "causal"), L.GRU(3, return_sequences=True), L.Conv1D(2, 1, 2, "same")),
    "valid": lambda: chain(L.Conv1D(4, 5), L.TransformerBlock(2, causal=True), L.Conv1D(2, 2, 3)),
    "pooled": lambda: chain(L.MaxPooling1D(3, 2), L.PositionalEmbedding(20), L.AveragePooling1D(2)),
    "padded by hand": lambda: drawn(lambda x: x + (x >> L.ZeroPadding1D((2, 0)) >> L.Conv1D(4, 3))),
    "upsampled": lambda: chain(
        L.AveragePooling1D(2), L.UpSampling1D(3), L.TransformerBlock(2, causal=True, rope=True),
        L.Conv1DTranspose(4, 2, 2), L.Reshape((-1, 2)), L.Conv1D(2, 3, padding="causal"),
    ),
    "spectrogram": lambda: chain(
        L.Reshape((-1, 4, 1)), L.Conv2D(2, (1, 3), padding="same"), L.DepthwiseConv2D(2), L.MaxPooling2D((2, 1)),
        L.Reshape((-1, 6)),
    ),
    "causal spectrogram": lambda: chain(
        L.Reshape((-1, 4, 1)), L.ZeroPadding2D(((2, 0), (1, 1))), L.Conv2D(2, 3), L.ZeroPadding2D((0, 1)),
    ),
    "stepwise": lambda: chain(
        L.BatchNormalization(), L.LayerNormalization(), L.Softmax(), L.Permute((2, 1)), L.Permute((2, 1)),
        L.Reshape((-1, 2, 2)), L.TimeDistributed(L.Bidirectional(L.LSTM(2))), L.Dropout(0.5),
    ),
    "operators": lambda: drawn(lambda x: gg.ops.concatenate([x[..., ::-1], gg.ops.max(x, -1, True) ** 2], -1)),
    "two rates": lambda: drawn(lambda x: [x >> L.Conv1D(2, 3, 4), x >> L.Dense(1)]),
    "shared": lambda: drawn(shared),
    "own layers": lambda: chain(RunningSum(), Gated()),
    "same": lambda: chain(
        L.Conv1D(3, 4, padding="same"), L.GRU(3, return_sequences=True), L.Conv1D(2, 3, 1, "same", dilation_rate=5),
        L.MaxPooling1D(3, 1, "same"), L.AveragePooling1D(4, 1, "same"),
    ),
    "strided same": lambda: chain(L.Conv1D(3, 3, 2, "same"), L.AveragePooling1D(3, 5, "same"), shape=(23, 4)),
    "overlap": lambda: chain(
        L.Conv1DTranspose(3, 4, 2, "same"), L.Conv1DTranspose(2, 5, 3), L.Conv1DTranspose(2, 2, 3),
        L.Conv1DTranspose(2, 3, dilation_rate=2), L.Conv1DTranspose(2, 3, 3, output_padding=2),
    ),
    "cropped": lambda: chain(L.ZeroPadding1D((2, 3)), L.LSTM(2, return_sequences=True), L.Cropping1D((1, 5))),
    "differences": lambda: chain(Applied(lambda x: x[:, 1:] - x[:, :-1])),
    "u-net": lambda: drawn(lambda x: u_net(L.ZeroPadding1D((1, 0))(x))),
    "a residual inside a layer": lambda: chain(Residual(), L.TransformerBlock(2, causal=True, rope=True)),
    "two ways up": lambda: drawn(lambda x: L.UpSampling1D()(x) + L.Conv1DTranspose(4, 3, 2, "same")(x)),
    "volumes": lambda: chain(
        L.Reshape((-1, 2, 2, 1)), L.Conv3D(2, 3, padding="same"), L.Conv3DTranspose(1, 3, 2), L.MaxPooling3D(),
    ),
    "a subclass that passes it on": lambda: chain(PassingOn(2, 3, padding="causal")),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", STREAMABLE)
def test_chunks_give_what_predict_gives(name, backend):
    model, x = STREAMABLE[name]().to(backend), normal(2, 23, 4)
    stream, expected = model.stream(2), model.predict(x)
    for sizes in ([1], [3, 0, 1, 7], [23]):
        assert_close(feed_all(stream, x, sizes), expected)
        assert stream.position == 23 * (not stream.delay)
        stream.reset()


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_every_layer_streams_exactly_or_is_refused(name):
    model, x = ALL[name].build(gg), ALL[name].inputs()
    try:
        stream = model.stream(len(x[0]))
    except (ArgumentError, ShapeError) as error:
        assert "chunk by chunk" in str(error) or "cannot stream" in str(error)
        return
    is_sequence = stream._plan.is_sequence
    length = min(one.shape[1] for one in itertools.compress(x, is_sequence))
    chunks = [
        tree.leaves(
            stream.feed([one[:, a : a + 2] if timed else one for one, timed in zip(x, is_sequence, strict=True)])
        )
        for a in range(0, length, 2)
    ]
    joined = joined_outputs(stream, chunks)
    expected = tree.leaves(model.predict(x))
    assert_close(joined, [y[:, :length] for y in expected] if "MultiHeadAttention" in name else expected)


def test_a_summary_is_that_of_the_steps_so_far(backend):
    x, start = gg.Input((None, 4), name="x"), gg.Input((3,), name="start")
    summary = L.GRU(3)(x >> L.Conv1D(2, 3, 2), initial_state=start) >> L.RepeatVector(2) >> L.LSTM(2)
    model, data = gg.Model([x, start], {"summary": summary}).to(backend), normal(1, 9, 4)
    stream, first = model.stream(), normal(1, 3)
    for end in range(1, 10):
        output = stream.feed({"x": data[:, end - 1 : end], "start": first})
        if end < 3 or end % 2 == 0:
            assert output == {"summary": None}
        else:
            assert_close(output, model.predict([data[:, :end], first]))


def test_a_long_padded_sequence_outgrows_the_cache(backend):
    layers = L.Embedding(9, 8, mask_zero=True), L.TransformerBlock(2, causal=True, rope=True), L.Dense(3)
    model, ids = chain(*layers, shape=(600,)).to(backend), integers(9, 2, 600)
    ids[0, :5] = 0
    assert_close(feed_all(model.stream(2), ids, [1, 50, 99]), model.predict(ids))


@pytest.mark.slow
def test_resuming_from_a_snapshot_is_exact(backend, tmp_path):
    model, ids = stack().to(backend), integers(9, 2, 280)
    stream = model.stream(2)
    early = feed_all(stream, ids[:, :20], [10])
    assert_close(early, model.predict(ids[:, :20]))
    snapshot, frozen = stream.snapshot(), pickle.dumps(stream.snapshot())
    expected = feed_all(stream, ids[:, 20:], [10])
    late = stream.snapshot()
    last = stream.feed(ids[:, :10])
    assert (snapshot.position, pickle.dumps(snapshot)) == (20, frozen)

    model.save(tmp_path / "m.gguf")
    other = gg.load_model(tmp_path / "m.gguf", backend=backend).stream(2)
    for one, saved in ((stream, snapshot), (stream, snapshot), (other, pickle.loads(frozen))):
        one.restore(saved)
        assert_same(feed_all(one, ids[:, 20:], [10]), expected)
    fresh = model.stream(2)
    fresh.restore(late)
    assert_same(copy.deepcopy(fresh).feed(ids[:, :10]), last)
    assert_same(fresh.feed(ids[:, :10]), last)
    stream.reset()
    assert_same(feed_all(stream, ids[:, :20], [10]), early)


def test_a_snapshot_opens_in_a_new_process(tmp_path):
    model = STREAMABLE["strided"]()
    stream = model.stream()
    stream.feed(normal(1, 5, 4))
    model.save(tmp_path / "m.gguf")
    (tmp_path / "s").write_bytes(pickle.dumps(stream.snapshot()))
    code = """
        import pickle
        stream = gg.load_model(sys.argv[1]).stream()
        stream.restore(pickle.loads(open(sys.argv[2], "rb").read()))
        print(stream.feed(normal(1, 9, 4)).tolist())
    """
    assert python(code, tmp_path / "m.gguf", tmp_path / "s").stdout == f"{stream.feed(normal(1, 9, 4)).tolist()}\n"


def test_a_stream_follows_its_model_between_devices(vulkan_device):
    model, ids = stack(), integers(9, 1, 12)
    stream, expected = model.stream(), model.predict(ids)
    outputs = []
    for first, backend in zip(range(0, 12, 4), ("cpu", vulkan_device, "cpu"), strict=True):
        model.to(backend).freeze()
        outputs.append(stream.feed(ids[:, first : first + 4]))
    assert_close(np.concatenate(outputs, 1), expected)


def test_a_quantized_model_streams():
    small, ids = (
        gg.quantize(chain(L.Embedding(9, 32), L.TransformerBlock(2, causal=True), shape=(None,)), "q8_0"),
        integers(9, 1, 12),
    )
    assert_close(feed_all(small.stream(), ids, [1]), small.predict(ids), 1e-2)


def test_a_token_builds_no_program_and_streams_share_nothing(monkeypatch):
    model, built, build = stack(), [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *arguments: built.append(build(*arguments)))
    ids, first, second = integers(8, 2, 256) + 1, model.stream(), model.stream()
    outputs = [[first.feed(ids[:1, [step]]), second.feed(ids[1:, [step]])] for step in range(256)]
    assert len(built) == 2
    assert_close(np.concatenate([np.concatenate(pair) for pair in outputs], 1), model.predict(ids))


def attention(**options):
    return drawn(lambda x: L.MultiHeadAttention(2, 2, name="it")(x, x, **options))


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda: chain(L.Bidirectional(L.GRU(2), name="it")), "Bidirectional 'it'.*from its end"),
        (lambda: chain(chain(L.LSTM(2, go_backwards=True, name="it"))), "LSTM 'it'.*from its end"),
        (lambda: chain(L.TransformerBlock(2, name="it")), "TransformerBlock 'it'.*not causal"),
        (attention, "'it'.*not causal"),
        (lambda: attention(use_causal_mask=True, return_attention_scores=True), "'it'.*scores"),
        (lambda: chain(L.Conv1D(2, 2, activation=lambda x: gg.ops.softmax(x, 1), name="it")), "'it'.*mixes"),
        (lambda: chain(Applied(lambda x: x / x.shape[1], name="it")), "'it'.*sequence's length"),
        (lambda: chain(Applied(lambda x: x * np.full(4, x.shape[1]), name="it")), "'it'.*sequence's length"),
        (lambda: drawn(lambda x: (x >> L.MaxPooling1D(8000)) + (x >> L.MaxPooling1D(8001))), "add.*different"),
        (lambda: chain(Applied(lambda x: x[:, : x.shape[1] // 4 * 4], name="it")), "'it'.*sequence's length"),
        (lambda: chain(Applied(lambda x: x[:, :10000], name="it")), "'it'.*sequence's length"),
        (lambda: chain(Applied(lambda x: x / min(x.shape[1], 64), name="it"), shape=(12, 4)), "'it'.*length"),
        (lambda: drawn(lambda x: x[:, -2048:]), "get_item.*length"),
        (lambda: chain(L.GlobalAveragePooling1D(name="it")), "'it'.*whole sequence"),
        (lambda: chain(L.GroupNormalization(2, name="it")), "'it'.*mixes"),
        (lambda: chain(L.Softmax(1, name="it")), "'it'.*mixes"),
        (lambda: chain(L.Flatten(name="it"), L.Dense(1), shape=(5, 4)), "'it'.*into features"),
        (lambda: chain(L.LayerNormalization(1, name="it"), shape=(5, 4)), "'it'.*fixed length"),
        (lambda: chain(L.Reshape((4, -1), name="it")), "'it'.*mixes"),
        (lambda: chain(L.Permute((2, 1), name="it")), "'it'.*axis 1"),
        (lambda: drawn(lambda x: x[:, ::-1]), "get_item.*reverses"),
        (lambda: drawn(lambda x: L.Dropout(0.5, name="it")(x, training=True)), "'it'.*random"),
        (lambda: drawn(lambda x: L.GRU(2, dropout=0.5, name="it")(x, training=True)), "'it'.*random"),
        (lambda: drawn(lambda x: L.Add(name="it")([x, x >> L.GRU(4)])), "'it'.*summary"),
        (lambda: drawn(lambda x: L.GRU(4, name="it")(x, initial_state=x >> L.GRU(4))), "'it'.*summary"),
    ],
)
def test_a_layer_that_needs_the_future_is_refused_by_name(build, why):
    with pytest.raises(ArgumentError, match=why):
        build().stream()


def test_bad_chunks_change_nothing(backend):
    layers = L.Rescaling(1, -1), L.Embedding(9, 4), L.GRU(4, return_sequences=True), L.PositionalEmbedding(6, name="p")
    model, ids = chain(*layers, shape=(None,)).to(backend), integers(9, 1, 6) + 1
    stream = model.stream()
    first = stream.feed(ids[:, :3])
    for chunk, error, message in (
        (ids[:, :4], ShapeError, "PositionalEmbedding 'p' has only 6 positions"),
        ([[0, 1, 2]], DataError, "token ids"),
        ([[np.nan]], DataError, "finite"),
        ([[1], [1]], ShapeError, r"\(1, None\), got \(2, 1\)"),
        ("abc", ArgumentError, "must be an array"),
    ):
        with pytest.raises(error, match=message):
            stream.feed(chunk)
    assert_close(np.concatenate([first, stream.feed(ids[:, 3:])], 1), model.predict(ids))


def test_misuse():
    model = chain(L.GRU(3))
    stream = model.stream()
    for snapshot, message in {
        model.stream(2).snapshot(): "batch_size=2, not 1",
        chain(L.SimpleRNN(3)).stream().snapshot(): "another model",
        None: "stream.snapshot",
    }.items():
        with pytest.raises(ArgumentError, match=message):
            stream.restore(snapshot)
    for other in (L.Conv1D(2, 3, 2), L.Conv1D(2, 3, padding="causal")):
        with pytest.raises(ArgumentError, match="another model"):
            chain(L.Conv1D(2, 3)).stream().restore(chain(other).stream().snapshot())
    with pytest.raises(ArgumentError, match="batch_size"):
        model.stream(0)
    with pytest.raises(ShapeError, match="batch, time"):
        chain(L.Dense(2), shape=(4,)).stream()
    with pytest.raises(StateError, match="not built"):
        gg.Sequential([L.GRU(2)]).stream()
    a, b = gg.Input((None, 2)), gg.Input((None, 2))
    with pytest.raises(ShapeError, match="same number of steps"):
        gg.Model([a, b], a + b).stream().feed([normal(1, 1, 2), normal(1, 3, 2)])
    model.add(L.Dense(1))
    with pytest.raises(StateError, match="new stream"):
        stream.feed(normal(1, 1, 4))


def test_delta_nets_and_attention_resume_from_a_snapshot_bit_for_bit(backend):
    layers = L.GatedDeltaNet(2, 4), L.TransformerBlock(2, causal=True, rope=True), L.GatedDeltaNet(1, 4, 3, 2)
    model, x = gg.Sequential([gg.Input((None, 8)), *layers]).to(backend), normal(2, 48, 8)
    chunks, stream = np.split(x, [13, 24, 37], 1), model.stream(2)
    outputs = [stream.feed(chunks[0])]
    snapshot = pickle.loads(pickle.dumps(stream.snapshot()))
    outputs += map(stream.feed, chunks[1:])
    assert_close(np.concatenate(outputs, 1), model.predict(x))
    for again in (stream, copy.deepcopy(model).stream(2)):
        again.restore(snapshot)
        assert_same(list(map(again.feed, chunks[1:])), outputs[1:])


def test_a_cell_of_one_s_own_streams_from_its_first_state():
    class Started(LeakyCell):
        def get_initial_state(self, batch_size):
            return [gg.ops.ones((batch_size, size)) for size in self.state_size]

    model, x = gg.Sequential([gg.Input((None, 3)), L.RNN([Started(4), L.LSTMCell(2)], True)]), normal(1, 9, 3)
    stream = model.stream()
    assert_close(np.concatenate([stream.feed(part) for part in np.split(x, [1, 5], 1)], 1), model.predict(x))


@pytest.mark.parametrize(
    ("layers", "delay"),
    [
        (lambda: [L.Conv1D(2, 5, 2, "causal"), L.Conv1D(2, 3), L.Conv1DTranspose(2, 2, 3)], 0),
        (lambda: [L.Conv1D(2, 3, padding="same", dilation_rate=4), L.MaxPooling1D(2, 1, "same")], 5),
        (lambda: [L.AveragePooling1D(4), L.Conv1D(2, 3, padding="same")], 4),
        (lambda: [L.Conv1DTranspose(2, 7, 2)], 3),
        (lambda: [L.ZeroPadding1D((0, 2)), L.Cropping1D((0, 2))], 0),
    ],
)
def test_every_output_has_come_after_the_stated_delay(layers, delay):
    model, x = chain(*layers()), normal(1, 24, 4)
    stream = model.stream()
    counts = np.cumsum([stream.feed(x[:, [t]]).shape[1] for t in range(24)])
    late = [np.searchsorted(counts, model.predict(x[:, :n]).shape[1]) + 1 - n for n in range(8, 16)]
    assert stream.delay == max(*late, 0) == delay


def test_a_delayed_stream_resumes_flushes_and_starts_anew():
    x, voice = gg.Input((None, 4)), gg.Input((2,))
    model = gg.Model(
        [x, voice], L.GRU(2, return_sequences=True)(L.Conv1D(2, 7, padding="same")(x), initial_state=voice)
    )
    stream, start = model.stream(), normal(1, 2)
    assert stream.flush().shape == (1, 0, 2)
    for length in (2, 9):
        first = stream.feed([normal(1, length, 4), start])
        for one in (pickle.loads(pickle.dumps(stream)), stream):
            assert_close(np.concatenate([first, one.flush()], 1), model.predict([normal(1, length, 4), start]))
            assert one.position == 0


def test_strided_same_padding_says_how_many_steps_it_needs():
    model, x = chain(L.Conv1D(2, 3, 2, "same", name="it"), L.Conv1D(2, 3, 2, "same")), normal(1, 12, 4)
    stream = model.stream()
    first = stream.feed(x[:, :9])
    with pytest.raises(ShapeError, match=r"'it' has strides.*Feed 3 more"):
        stream.flush()
    assert_close(np.concatenate([first, stream.feed(x[:, 9:]), stream.flush()], 1), model.predict(x))


@pytest.mark.parametrize("window", [1, 6])
def test_attention_keeps_a_fixed_window(window, backend):
    def model(**options):
        ids = gg.Input((None,))
        h = L.Embedding(9, 4, mask_zero=True)(ids)
        return gg.Model(ids, L.MultiHeadAttention(2, 4, rope=True, **options)(h, h, use_causal_mask=True)).to(backend)

    whole, windowed, ids = model(), model(sliding_window=window), integers(9, 2, 300)
    windowed.set_weights(whole.get_weights())
    for stream in (whole.stream(2, window), windowed.stream(2), windowed.stream(2, 50)):
        size = len(pickle.dumps(stream.snapshot()))
        assert_close(feed_all(stream, ids, [1, 29]), windowed.predict(ids))
        assert len(pickle.dumps(stream.snapshot())) < size + 8
    with pytest.raises(ArgumentError, match="another model or window"):
        whole.stream(2).restore(stream.snapshot())


def test_a_layer_that_acts_otherwise_on_short_sequences_gets_a_warning():
    def short_only(x):
        assert x.shape[1] <= 2000
        return x / min(x.shape[1], 8)

    with pytest.warns(UserWarning, match="'it' treats a sequence of 5 steps otherwise"):
        stream = chain(Applied(short_only, name="it")).stream()
    assert_close(stream.feed(normal(1, 2, 4)), normal(1, 2, 4) / 8)
