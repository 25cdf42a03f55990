"""The files for Opus's and RNNoise's builds, against a stand-in for their `nnet.h` that prints what it is asked."""

import struct

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.cli import main
from ggnet.errors import ArgumentError
from tests.export.programs import compiled, macros_in, output_of, randomized

NNET = """
#include <stddef.h>
typedef signed char opus_int8;
typedef struct { const char *name; int type; int size; const void *data; } WeightArray;
typedef struct { int inputs; } LinearLayer;
typedef struct { char inputs; } Conv2dLayer;
typedef const char *Name;
int linear_init(LinearLayer *, const WeightArray *, Name, Name, Name, Name, Name, Name, Name, int, int);
int conv2d_init(Conv2dLayer *, const WeightArray *, Name, Name, int, int, int, int);
"""
MAIN = """
#include <stdio.h>
#include "rnnoise_data.h"
extern const WeightArray rnnoise_arrays[];
static Name shown(Name name) { return name ? name : "-"; }
int linear_init(LinearLayer *l, const WeightArray *w, Name a, Name b, Name c, Name d, Name e, Name f, Name g,
                int i, int o) {
    printf("%s %s %s %s %s %s %s %d %d\\n", shown(a), shown(b), shown(c), shown(d), shown(e), shown(f), shown(g), i, o);
    return !(l && w);
}
int conv2d_init(Conv2dLayer *l, const WeightArray *w, Name a, Name b, int i, int o, int t, int h) {
    printf("%s %s %d %d %d %d\\n", shown(a), shown(b), i, o, t, h);
    return !(l && w);
}
int main(void) {
    RNNoise model;
    if (init_rnnoise(&model, rnnoise_arrays) || sizeof model.gru1_recurrent != sizeof(LinearLayer)) return 1;
    for (const WeightArray *a = rnnoise_arrays; a->name; a++) {
        printf("= %s %d ", a->name, a->type);
        for (int i = 0; i < a->size; i++) printf("%02x", ((const unsigned char *)a->data)[i]);
        printf("\\n");
    }
    return 0;
}
"""


def model():
    layers = [
        L.Conv2D(2, (3, 2), name="image"), L.Reshape((-1, 4)), L.Conv1D(8, 3, name="conv1"),
        L.Conv1D(8, 2, name="conv2"), L.GRU(8, return_sequences=True, name="gru1"), L.LSTM(8, name="lstm"),
        L.Dense(8, use_bias=False, name="int"),
    ]  # fmt: skip
    made = randomized(gg.Sequential([gg.Input((None, 3, 5)), *layers]))
    made.get_layer("int").kernel.assign(np.zeros((8, 8)))
    return made


def records_in(blob):
    while blob:
        mark, version, kind, size, padded, name = struct.unpack("<4s4i44s", blob[:64])
        assert (mark, version, padded % 64, name[-1]) == (b"DNNw", 0, 0, 0) and 0 < size <= padded < size + 64
        yield f"= {name.rstrip(bytes(1)).decode()} {kind} {blob[64 : 64 + size].hex()}"
        blob = blob[64 + padded :]


def test_the_init_function_names_each_array_and_the_blob_holds_the_same(tmp_path):
    options = {"quantize": ["conv2", "gru1"], "sparse": ["gru1", "lstm", "int"]}
    report = gg.export_c(model(), tmp_path, "rnnoise", style="opus", **options)
    (tmp_path / "nnet.h").write_text(NNET)
    lines = output_of(compiled(tmp_path, MAIN)).decode().splitlines()

    def call(name, ends, *sizes):
        return " ".join([*(end if end == "-" else f"{name}_{end}" for end in ends.split()), *map(str, sizes)])

    assert lines[:8] == [
        call("image", "bias weight_float", 5, 2, 3, 2),
        call("conv1", "bias - - weights_float - - -", 12, 8),
        call("conv2", "bias subias weights_int8 - - - scale", 16, 8),
        call("gru1_input", "bias subias weights_int8 - weights_idx - scale", 8, 24),
        call("gru1_recurrent", "bias subias weights_int8 - weights_idx weights_diag scale", 8, 24),
        call("lstm_input", "bias - - weights_float weights_idx - -", 8, 32),
        call("lstm_recurrent", "- - - weights_float weights_idx - -", 8, 32),
        call("int_2", "- - - weights_float weights_idx - -", 8, 8),
    ]
    assert {word for line in lines[:8] for word in line.split() if "_" in word} == {x.split()[1] for x in lines[8:]}
    assert list(records_in((tmp_path / "rnnoise_blob.bin").read_bytes())) == lines[8:]
    assert report["density"].tolist() == [1] * 7 + [0.5]
    macros = macros_in((tmp_path / "rnnoise_data.h").read_text())
    assert (macros["CONV1_IN_SIZE"], macros["CONV1_STATE_SIZE"], macros["GRU1_OUT_SIZE"]) == (4, 8, 8)


def test_a_sparse_matrix_with_no_zero_block_is_stored_in_blocks(tmp_path):
    (made := gg.Sequential([gg.Input((4,)), L.Dense(16, use_bias=False, name="d")])).set_weights(
        [np.arange(64).reshape(4, 16)]
    )
    gg.export_c(made, tmp_path, "net", sparse=True, style="opus")
    index, weights = (bytes.fromhex(line.split()[3]) for line in records_in((tmp_path / "net_blob.bin").read_bytes()))
    assert np.frombuffer(index, "<i4").tolist() == [1, 0, 1, 0]
    assert np.frombuffer(weights, "<f4").tolist() == [16 * i + 8 * block + o for block, i, o in np.ndindex(2, 4, 8)]


def test_what_opus_cannot_hold_is_refused_in_one_error(tmp_path):
    layers = L.Dense(6, name="odd"), L.BatchNormalization(name="norm"), L.ReLU(name="relu"), L.GRU(8, name="g" * 20)
    with pytest.raises(ArgumentError) as error:
        gg.export_c(
            gg.Sequential([gg.Input((5, 4)), *layers]), tmp_path, quantize=["odd"], sparse=["relu"], style="opus"
        )
    for words in (
        "'odd', which does not divide",
        "'relu', which has no matrix",
        "'norm' has 'gamma'",
        "a shorter name",
    ):
        assert words in str(error.value)
    for options, words in (({"quantize": ["gru"]}, "gru1"), ({"struct": "A"}, "`struct`"), ({"style": "x"}, "`style`")):
        with pytest.raises(ArgumentError, match=words):
            gg.export_c(model(), tmp_path, **options)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="reset_after=False"):
        gg.export_c(gg.Sequential([gg.Input((5, 4)), L.GRU(8, reset_after=False)]), tmp_path, style="opus")


def test_the_command_chooses_layers_and_the_struct(tmp_path, capsys):
    model().save(path := tmp_path / "m.gguf")
    options = "--name plc --style opus --struct PLCModel --quantize-layers conv1,conv2 --sparse-layers lstm".split()
    assert main(["export-c", str(path), str(tmp_path), *options]) == 0
    assert (printed := capsys.readouterr().out).count("int8") == printed.count("sparse float") == 2
    assert "int init_plcmodel(PLCModel *model, const WeightArray *arrays);" in (tmp_path / "plc_data.h").read_text()
