"""The arrays as Opus's run time finds them, against layouts that are worked out here with plain loops."""

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.export import export_c
from tests.export.programs import compiled, expected, link, macros_in, output_of, randomized
from tests.helpers import assert_close, integers, normal, relative

# It knows only Opus's declaration of the table, not our header.
DUMP = """
#include <stdio.h>
typedef struct { const char *name; int type; int size; const void *data; } WeightArray;
extern const WeightArray net_arrays[];
int main(void) {
    for (const WeightArray *a = net_arrays; a->name; a++) {
        printf("%s %d ", a->name, a->type);
        for (int i = 0; i < a->size; i++) printf("%02x", ((const unsigned char *)a->data)[i]);
        printf("\\n");
    }
    return 0;
}
"""


def arrays_of(folder, *layers, **options):
    """`layers` are (layer, input shape, weights). Gives the arrays, the macros and the report."""
    inputs = [gg.Input(shape) for _, shape, _ in layers]
    model = gg.Model(inputs, [layer(x) for (layer, _, _), x in zip(layers, inputs, strict=True)])
    for layer, _, weights in layers:
        layer.set_weights(weights)
    report = export_c(model, folder, "net", **options).set_index("matrix")
    rows = [line.split(" ") for line in output_of(compiled(folder, DUMP)).decode().splitlines()]
    types = {"0": np.float32, "1": np.int32, "3": np.int8}
    arrays = {name: np.frombuffer(bytes.fromhex(data), types[kind]) for name, kind, data in rows}
    return arrays, macros_in((folder / "net.h").read_text()), report


def counting(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def test_float_layouts_and_macros(tmp_path):
    conv, up, image, gru = counting(4, 2, 3), counting(2, 3, 4), counting(2, 3, 4, 5), counting(2, 6)
    arrays, macros, report = arrays_of(
        tmp_path,
        (L.Dense(3, name="dense"), (2,), [[[1, 2, 3], [4, 5, 6]], [7, 8, 9]]),
        (L.Conv1D(3, 4, dilation_rate=5, use_bias=False, name="conv"), (20, 2), [conv]),
        (L.Conv1DTranspose(3, 2, 5, name="up"), (3, 4), [up, [7, 8, 9]]),
        (L.Conv2D(5, (2, 3), name="image"), (4, 4, 4), [image, counting(5)]),
        (L.GRU(2, name="gru"), (3, 1), [-counting(1, 6), gru, 10 * gru]),
        (L.LSTM(1, name="lstm"), (3, 1), [[[1, 2, 3, 4]], [[5, 6, 7, 8]], [9, 10, 11, 12]]),
        (L.Embedding(3, 2, name="words"), (4,), [[[1, 2], [3, 4], [5, 6]]]),
    )
    assert {name: values.tolist() for name, values in arrays.items()} == {
        "dense_weights_float": [1, 2, 3, 4, 5, 6],
        "dense_bias": [7, 8, 9],
        "conv_weights_float": [conv[tap, i, o] for tap in range(4) for i in range(2) for o in range(3)],
        "up_weights_float": [up[tap, o, i] for i in range(4) for tap in range(2) for o in range(3)],
        "up_bias": [7, 8, 9, 7, 8, 9],
        "image_weight_float": [image[a, b, i, o] for o, i, a, b in np.ndindex(5, 4, 2, 3)],
        "image_bias": [1, 2, 3, 4, 5],
        "gru_input_weights_float": [-1, -2, -3, -4, -5, -6],
        "gru_input_bias": [10, 20, 30, 40, 50, 60],
        "gru_recurrent_weights_float": list(range(1, 13)),
        "gru_recurrent_bias": [70, 80, 90, 100, 110, 120],
        "lstm_input_weights_float": [1, 2, 3, 4],
        "lstm_input_bias": [9, 10, 11, 12],
        "lstm_recurrent_weights_float": [5, 6, 7, 8],
        "words_weights_float": [1, 2, 3, 4, 5, 6],
    }
    wanted = {
        "DENSE_OUT_SIZE": 3, "CONV_IN_SIZE": 2, "CONV_OUT_SIZE": 3, "CONV_STATE_SIZE": 30, "CONV_DELAY": 1,
        "UP_KERNEL_SIZE": 2, "UP_STRIDE": 5, "UP_IN_CHANNELS": 4, "UP_OUT_CHANNELS": 3, "GRU_OUT_SIZE": 2,
        "GRU_STATE_SIZE": 2, "LSTM_OUT_SIZE": 1, "LSTM_STATE_SIZE": 2, "WORDS_OUT_SIZE": 2,
    }  # fmt: skip
    assert {name: value for name, value in macros.items() if not name.startswith("NET_")} == wanted
    assert {name: macros[f"NET_{name}"] for name in wanted} == wanted
    assert report.loc["dense"].tolist() == ["dense", 2, 3, "float", 36, 1, ""]
    assert report["bytes"].sum() == sum(values.nbytes for values in arrays.values())


def test_int8_layout(tmp_path):
    # Column 0 is limited by its largest weight, 1 by a pair's sum, and 2 is all zeros. Rows 1 and 2 are no pair.
    small = np.zeros((4, 8))
    small[:, 0], small[:, 1], small[:, 3] = [254, -100, 7.2, 0], [200, 187, -4, 5], [0, 127, 127, 0]
    large, bias = normal(8, 16), normal(16, seed=1)
    arrays, _, report = arrays_of(
        tmp_path,
        (L.Dense(8, name="small"), (4,), [small, np.ones(8)]),
        (L.Dense(16, name="large"), (8,), [large, bias]),
        (L.Dense(8, name="odd", use_bias=False), (6,), [counting(6, 8)]),
        (L.Conv2D(8, 2, name="image", use_bias=False), (2, 2, 1), [counting(2, 2, 1, 8)]),
        quantize=True,
    )
    assert arrays["small_weights_int8"].tolist() == [127, -50, 4, 0, 67, 62, -1, 2, *[0] * 5, 127, 127, *[0] * 17]
    assert arrays["small_scale"].tolist() == np.float32([2 / 127, 3 / 127, 0, 1 / 127, 0, 0, 0, 0]).tolist()
    assert arrays["small_subias"].tolist() == [1 - 81 * 2, 1 - 130 * 3, 1, 1 - 254, 1, 1, 1, 1]

    columns = large.T.tolist()
    steps = [max(max(map(abs, w)) / 127, max(abs(w[i] + w[i + 1]) for i in (0, 2, 4, 6)) / 129) for w in columns]
    levels = [[round(weight / step) for weight in w] for w, step in zip(columns, steps, strict=True)]
    order = [(8 * outer + o, 4 * inner + i) for outer, inner, o, i in np.ndindex(2, 2, 8, 4)]
    assert arrays["large_weights_int8"].tolist() == [levels[o][i] for o, i in order]
    assert_close(arrays["large_scale"], np.divide(steps, 127), 1e-7)
    assert_close(arrays["large_subias"], bias - np.sum(levels, 1) * steps, 1e-7)

    assert "large_weights_float" not in arrays
    assert arrays["odd_weights_float"].tolist() == list(range(1, 49))
    assert report["form"].tolist() == ["int8", "int8", "float", "float"]
    assert report["bytes"]["large"] == 8 * 16 + 3 * 4 * 16
    assert "blocks of 4 inputs by 8 outputs" in report["reason"]["odd"]
    assert "Conv2D" in report["reason"]["image"]


@pytest.mark.parametrize("quantize", [False, True])
def test_sparse_layout(tmp_path, quantize):
    # Whole numbers with 127 in each column that is in use, so that the step is 1.
    dense = np.zeros((12, 24))
    dense[0:4, 0:8], dense[8:12, 0:8], dense[4:8, 16:24] = -counting(4, 8), counting(4, 8), -2 * counting(4, 8)
    dense[0, 0:8] = dense[4, 16:24] = 127
    recurrent = np.zeros((8, 24))
    recurrent[0:4, 8:16] = -counting(4, 8)
    recurrent[0, 9:16] = recurrent[2, 8] = 127
    rest = recurrent.copy()
    for output in range(24):
        recurrent[output % 8, output], rest[output % 8, output] = 1000 + output, 0
    arrays, _, report = arrays_of(
        tmp_path,
        (L.Dense(24, use_bias=False, name="dense"), (12,), [dense]),
        (L.GRU(8, use_bias=False, name="gru"), (2, 4), [np.zeros((4, 24)), recurrent]),
        (L.Dense(8, use_bias=False, name="full"), (4,), [counting(4, 8)]),
        quantize=quantize,
        sparse=True,
    )

    def stored(matrix, corners):
        inside = [(i, o) for o in range(8) for i in range(4)] if quantize else list(np.ndindex(4, 8))
        return [matrix[row + i, column + o] for row, column in corners for i, o in inside]

    form = "int8" if quantize else "float"
    assert arrays["dense_weights_idx"].tolist() == [2, 0, 8, 0, 1, 4]
    assert arrays[f"dense_weights_{form}"].tolist() == stored(dense, [(0, 0), (8, 0), (4, 16)])
    assert arrays["gru_recurrent_weights_diag"].tolist() == list(range(1000, 1024))
    assert arrays["gru_recurrent_weights_idx"].tolist() == [0, 1, 0, 0]
    assert arrays[f"gru_recurrent_weights_{form}"].tolist() == stored(rest, [(0, 8)])
    assert arrays["gru_input_weights_idx"].tolist() == [0, 0, 0]
    assert arrays[f"gru_input_weights_{form}"].size == 0
    assert {"dense_weights_diag", "gru_input_weights_diag", "full_weights_idx"}.isdisjoint(arrays)
    if quantize:
        assert arrays["gru_recurrent_subias"].tolist() == (-rest.sum(0)).tolist()
    assert report["density"].tolist() == [3 / 9, 0, 1 / 6, 1]
    assert report["form"].tolist() == [f"sparse {form}"] * 3 + [form]
    assert "no zero block" in report["reason"]["full"]


def test_floats_read_back_exactly(tmp_path):
    bits = np.random.default_rng(0).integers(0, 2**32, 4000, np.uint32).view(np.float32)
    limits = np.finfo(np.float32)
    edges = np.float32([0.0, -0.0, 1, 1e9, 16777216, 0.1, limits.max, limits.min, limits.tiny, 1e-45, -1e-40])
    values = np.concatenate([edges, bits[np.isfinite(bits)]])
    arrays, _, _ = arrays_of(tmp_path, (L.Dense(values.size, use_bias=False, name="all"), (1,), [values[None]]))
    assert arrays["all_weights_float"].tobytes() == values.tobytes()


def blocked_model():
    """Every kind of matrix, in sizes that fit the blocks, with about half of them zero."""
    model = gg.Sequential([
        gg.Input((12, 4)),
        L.Conv1D(16, 3, padding="causal", activation="tanh"),
        L.GRU(16, return_sequences=True),
        L.GRU(8, return_sequences=True, reset_after=False),
        L.LSTM(12, return_sequences=True),
        L.Conv1DTranspose(8, 2, 2),
        L.Dense(8),
    ])  # fmt: skip
    random = np.random.default_rng(0)
    for weight, matrix, store in matrices(randomized(model)):
        kept = np.kron(random.random((matrix.shape[0] // 4, matrix.shape[1] // 8)) < 0.6, np.ones((4, 8)))
        store(matrix * np.maximum(kept, diagonal(weight)))
    return model


def diagonal(weight):
    units = weight.shape[0]
    return np.tile(np.eye(units), weight.shape[1] // units) if weight.name == "recurrent_kernel" else 0


def matrices(model):
    for layer in model.layers:
        for weight in (weight for weight in layer.weights if "kernel" in weight.name):
            turn = np.transpose if isinstance(layer, L.Conv1DTranspose) else np.asarray
            matrix = turn(weight.numpy().reshape(-1, weight.shape[-1]))
            yield weight, matrix, lambda new, weight=weight, turn=turn: weight.assign(turn(new).reshape(weight.shape))


def rounded(model, sparse):
    """A copy with the weights that int8 can hold."""
    copy = gg.models.clone_model(model)
    copy.set_weights(model.get_weights())
    for weight, matrix, store in matrices(copy):
        exact = matrix.astype(float) * diagonal(weight) * sparse
        rest = matrix - exact
        step = np.maximum(abs(rest).max(0) / 127, abs(rest[::2] + rest[1::2]).max(0) / 129) + 1e-300
        store(np.round(rest / step) * step + exact)
    return copy


def test_a_quantized_model_exports_the_values_that_it_holds(tmp_path):
    layers = L.Embedding(9, 32), L.Conv1D(32, 2), L.GRU(32, return_sequences=True), L.Dense(32)
    model, x = gg.quantize(gg.Sequential([gg.Input((6,)), *layers]), "q4_0"), integers(9, 4, 6)
    assert sum(bool(weight.packed) for weight in model.weights) == 5
    (exported,) = link(tmp_path, {"small": model}).values()
    model.dequantize()
    assert_close(exported.predict(x, by_frames=True), expected(model, x))


@pytest.mark.slow
def test_every_form_runs_and_matches(tmp_path):
    model, x = blocked_model(), normal(8, 12, 4)
    forms = [(False, True), (True, False), (True, True)]
    exported = link(tmp_path, {form: (model, {"quantize": form[0], "sparse": form[1]}) for form in forms})
    for (quantize, sparse), one in exported.items():
        assert set(one.report["form"]) == {"sparse " * sparse + ("int8" if quantize else "float")}
        assert_close(one.predict(x, by_frames=True), expected(rounded(model, sparse) if quantize else model, x))
        # The tolerance for int8 in docs/export.md.
        assert quantize * 1e-4 <= relative(one.predict(x), expected(model, x)) <= (0.02 if quantize else 1e-5)
