"""The layers for text, called on data: the forms that data and vocabularies come in, and what is refused."""

import copy
import pickle
import re
import string
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggnet as gg
from ggnet import errors
from ggnet import layers as L

TEXTS = ["the cat sat", "The dog", "a café, the end"]
FORMS = {
    "list": list,
    "tuple": tuple,
    "bytes": lambda x: [text.encode() for text in x],
    "unicode array": np.array,
    "bytes array": lambda x: np.array([text.encode() for text in x]),
    "string array": lambda x: np.array(x, np.dtypes.StringDType()),
    "objects": lambda x: np.array(x, object),
    "column": lambda x: [[text] for text in x],
    "tensor": gg.ops.convert_to_tensor,
    "expanded": lambda x: gg.ops.expand_dims(x, axis=-1),
    "series": lambda x: pd.Series(x, index=[7, 3, 5]),
    "categories": lambda x: pd.Series(x, dtype="category"),
    "frame": lambda x: pd.DataFrame({"text": x}),
}
SOURCES = {
    "generator": lambda x: ([text] for text in x),
    "function": lambda x: lambda: iter([x[:2], x[2:]]),
    "dataset": lambda x: gg.utils.Dataset.from_tensor_slices(x),
    "batches with labels": lambda x: gg.utils.Dataset.from_tensor_slices((x, [0, 1, 0])).batch(2),
}
VOCABULARY = ["", "[UNK]", "the", "sat", "end", "dog", "cat", "café", "a"]


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_text_gives_the_same(form):
    layer = L.TextVectorization()
    layer.adapt(FORMS[form](TEXTS))
    assert layer.get_vocabulary() == VOCABULARY
    assert layer(FORMS[form](TEXTS)).numpy().tolist() == [[2, 6, 3, 0], [2, 5, 0, 0], [8, 7, 2, 4]]


@pytest.mark.parametrize("source", SOURCES)
def test_adapt_reads_a_source(source):
    layer, whole = (L.TextVectorization(output_mode="tf_idf") for _ in range(2))
    layer.adapt(SOURCES[source](TEXTS))
    whole.adapt(TEXTS)
    assert (layer.get_vocabulary(), layer.idf_weights) == (VOCABULARY[1:], whole.idf_weights)


def test_adapt_stops_after_steps():
    layer = L.StringLookup()
    layer.adapt(gg.utils.Dataset.from_tensor_slices(["a", "b", "c"]).repeat(), steps=2)
    assert layer.get_vocabulary(include_special_tokens=False) == ["b", "a"]


def test_threads_and_datasets_call_it():
    layer = L.TextVectorization(vocabulary=VOCABULARY, output_sequence_length=2)
    with ThreadPoolExecutor(4) as pool:
        assert [x.tolist() for x in pool.map(layer, TEXTS * 20)] == [[2, 6], [2, 5], [8, 7]] * 20
    (batch,) = gg.utils.Dataset.from_tensor_slices(TEXTS).map(layer).batch(3)
    assert batch.tolist() == [[2, 6], [2, 5], [8, 7]]


@pytest.mark.parametrize(
    ("standardize", "split"),
    [
        (str.upper, lambda text: text.split("-")),
        (np.char.upper, lambda texts: np.char.split(texts, "-")),
        (lambda texts: np.array([x.upper() for x in texts]), lambda texts: [x.split("-") for x in texts]),
        (lambda texts: np.strings.upper(texts.astype(str)), re.compile("-").split),
    ],
)
def test_functions_take_a_string_or_an_array(standardize, split):
    layer = L.TextVectorization(standardize=standardize, split=split, vocabulary=["É", "B C"])
    assert layer(["é-b c", "x", "é-"]).tolist() == [[2, 3], [1, 0], [2, 0]]


@given(st.lists(st.text(string.printable + "éÉß\0\u00a0", max_size=30), min_size=1, max_size=6))
def test_ids_lead_back_to_the_words(texts):
    def words(text):
        kept = (c.lower() if c.isascii() else c for c in text if c not in string.punctuation)
        return re.findall(r"\S+", "".join(kept), re.ASCII)

    layer = L.TextVectorization()
    layer.adapt([*texts, "word"])
    inverse = L.StringLookup(vocabulary=layer.get_vocabulary(), mask_token="", invert=True)
    assert [[token for token in row if token] for row in inverse(layer(texts))] == list(map(words, texts))
    counter = L.TextVectorization(vocabulary=layer.get_vocabulary(False), output_mode="count")
    assert counter(texts).sum(1).tolist() == [len(words(text)) for text in texts]


def test_bytes_that_are_no_utf8_survive_a_file(tmp_path):
    layer = L.TextVectorization()
    layer.adapt([b"caf\xc3 cut", b"cut"])
    gg.Sequential([gg.Input((), dtype="string"), layer]).save(tmp_path / "m.gguf")
    assert gg.load_model(tmp_path / "m.gguf").predict([b"cut caf\xc3 caf"]).tolist() == [[2, 3, 1]]
    assert L.StringLookup(vocabulary=["é"], encoding="latin-1")([b"\xe9", "é"]).tolist() == [1, 1]


@pytest.mark.parametrize("start", ["", "\ufeff", "\n[UNK]\n"])
@pytest.mark.parametrize("end", ["", "\n", "\n\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_vocabulary_files_as_editors_save_them(tmp_path, start, end, newline):
    path = tmp_path / "words.txt"
    path.write_text(f"{start}café\nnew york\na\u2028b{end}", "utf-8", newline=newline)
    layer = L.TextVectorization(vocabulary=path)
    path.unlink()
    assert L.TextVectorization.from_config(layer.get_config()).get_vocabulary(False) == ["café", "new york", "a\u2028b"]


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        (L.StringLookup, "café\n".encode("cp1252"), "is not utf-8 text"),
        (L.StringLookup, "a\nb\n".encode("utf-16"), "is not utf-8 text"),
        (L.StringLookup, b"a\n\nb\n", "Line 2 .* must be a token"),
        (L.StringLookup, b"a\nb\na\n", r"\['a'\] more than once"),
        (L.StringLookup, b"\n", "is empty"),
        (L.IntegerLookup, b"id\n1\n", "Line 1 .* must be a whole number, got 'id'"),
    ],
)
def test_a_bad_vocabulary_file_names_the_cause(tmp_path, kind, content, message):
    (tmp_path / "v.txt").write_bytes(content)
    with pytest.raises(gg.GgnetError, match=message):
        kind(vocabulary=str(tmp_path / "v.txt"))


def test_spaces_at_the_end_of_a_line_are_kept_with_a_warning(tmp_path):
    (tmp_path / "v.txt").write_text("a\n \nb \n")
    with pytest.warns(UserWarning, match=r"lines \[3\] .* end in spaces"):
        assert L.StringLookup(vocabulary=tmp_path / "v.txt").get_vocabulary(False) == ["a", " ", "b "]


def test_a_description_cannot_read_a_file(tmp_path):
    (tmp_path / "v.txt").write_text("-5\n7\n")
    assert L.IntegerLookup(vocabulary=tmp_path / "v.txt").get_vocabulary() == [-1, -5, 7]
    with pytest.raises(errors.FileFormatError, match="cannot name a vocabulary file"):
        L.IntegerLookup.from_config({"vocabulary": str(tmp_path / "v.txt")})


def test_copies_keep_what_was_adapted_and_can_adapt_again():
    for layer, data in ((L.StringLookup(output_mode="tf_idf"), [TEXTS]), (L.Discretization(num_bins=2), [1.0, 2, 5])):
        layer.adapt(data)
        for other in (type(layer).from_config(layer.get_config()), pickle.loads(pickle.dumps(layer)), copy.copy(layer)):
            assert other(data).tolist() == layer(data).tolist()
            other.adapt(data)


def test_a_refused_vocabulary_leaves_the_old_one():
    layer = L.StringLookup(max_tokens=3, vocabulary=["a", "b"])
    with pytest.raises(errors.ArgumentError, match="4 tokens with the special ones"):
        layer.set_vocabulary(["x", "y", "z"])
    assert layer(["b", "x"]).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: L.TextVectorization()(["a"]), errors.StateError, "no vocabulary"),
        (lambda: L.StringLookup(vocabulary=["a"]).adapt(["b"]), errors.StateError, "cannot adapt"),
        (lambda: L.TextVectorization().adapt(["", "!"]), errors.DataError, "no token"),
        (lambda: L.TextVectorization().adapt(pd.Series(["a", None])), errors.DataError, "strings, but row 1 has"),
        (lambda: L.TextVectorization().adapt([["a", "b"]]), errors.ShapeError, "split=None"),
        (lambda: L.StringLookup().adapt([["a", "b"], ["c"]]), errors.ShapeError, "differ in length"),
        (lambda: L.StringLookup(vocabulary=["a"], num_oov_indices=0)(["a", "b"]), errors.DataError, "'b' in row 1"),
        (lambda: L.StringLookup(vocabulary=["a", ""], mask_token=""), errors.ArgumentError, "reserved token '' at"),
        (lambda: L.StringLookup(vocabulary=[1, 2]), errors.DataError, "must hold strings"),
        (lambda: L.StringLookup(vocabulary=["a"], output_mode="tf_idf"), errors.ArgumentError, "idf_weights"),
        (lambda: L.StringLookup(invert=True, output_mode="count"), errors.ArgumentError, "invert"),
        (lambda: L.StringLookup(pad_to_max_tokens=True), errors.ArgumentError, "needs `max_tokens`"),
        (lambda: L.IntegerLookup(vocabulary=[1])(["1"]), errors.DataError, "whole numbers"),
        (lambda: L.IntegerLookup(vocabulary=[1])([1, np.nan]), errors.DataError, "row 1 has nan"),
        (lambda: L.IntegerLookup(vocabulary=[1])(np.float32([2**24])), errors.DataError, "int64"),
        (lambda: L.IntegerLookup(salt=1), errors.ArgumentError, "farmhash"),
        (lambda: L.TextVectorization(ragged=True), errors.ArgumentError, "dense"),
        (lambda: L.TextVectorization(split=len).adapt(["a"]), errors.ArgumentTypeError, "a list of strings"),
        (lambda: L.TextVectorization(output_mode="count", output_sequence_length=3), errors.ArgumentError, "int"),
        (lambda: L.Hashing(3, mask_value="")([1]), errors.ArgumentTypeError, "mask_value"),
        (lambda: L.HashedCrossing(3)([["a"], [1, 2]]), errors.ShapeError, "one shape"),
        (lambda: L.HashedCrossing(3)(np.array([1, 2])), errors.ArgumentTypeError, "at least two"),
        (lambda: L.Discretization([2, 1]), errors.ArgumentError, "ascending"),
        (lambda: L.Discretization(num_bins=3)([1.0]), errors.StateError, "adapt"),
        (lambda: L.CategoryEncoding(3)([1], count_weights=[2]), errors.ArgumentError, "count"),
    ],
)
def test_mistakes_are_named(act, error, message):
    with pytest.raises(error, match=message):
        act()


def test_counts_take_weights():
    counts = L.CategoryEncoding(3, "count")(np.array([[0, 2, 2]]), count_weights=np.array([[0.5, 1, 2]]))
    assert counts.tolist() == [[0.5, 0, 3]]


def test_a_missing_hash_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "farmhash", None)
    with pytest.raises(errors.MissingExtraError, match="pip install pyfarmhash"):
        L.Hashing(3)(["a"])
