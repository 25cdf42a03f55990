"""One example of each fault that `tests.fuzz.damage` has found."""

import json

import numpy as np
import pytest

import ggnet as gg
from ggnet.backend.packed import types
from ggnet.errors import ArgumentError, FileFormatError, MissingFileError
from ggnet.formats.gguf import container
from tests.formats.keras_files import zipped
from tests.formats.released import kinds
from tests.fuzz.damage import checkpoints, layouts
from tests.pretrained import tiny


def rewrite(path, change):
    """`change` edits a GGUF file's metadata, as a list of pairs, and its tensors. It may give shifts of offsets."""
    metadata, tensors, _ = layouts.parsed(path.read_bytes())
    entries, tensors = list(metadata.items()), dict(tensors)
    shifts = change(entries, tensors) or ()
    path.write_bytes(layouts.gguf(entries, tensors, shifts))
    return path


def replace_in_document(path, old, new):
    def change(text):
        assert old in text
        return text.replace(old, new)

    path.write_bytes(layouts.with_document(path.read_bytes(), change))
    return path


@pytest.fixture
def llama(tmp_path):
    model = gg.pretrained.load(checkpoints.llama(tmp_path, hidden_size=32))
    gg.pretrained.export_gguf(model, tmp_path / "m.gguf", "q8_0")
    return tmp_path / "m.gguf"


@pytest.mark.parametrize(("saved", "other"), [("f16", "bf16"), ("q4_0", "iq4_nl")])
def test_a_type_with_blocks_of_the_same_size(saved, other, tmp_path):
    def change(_, tensors):
        tensors["head/kernel"] = tensors["head/kernel"][0], types()[other], tensors["head/kernel"][2]

    model = gg.Sequential([gg.Input((32,)), gg.layers.Dense(2, name="head")])
    gg.quantize(model, saved).save(path := tmp_path / "m.gguf")
    with pytest.raises(FileFormatError, match=f"not saved as {other}"):
        gg.load_model(rewrite(path, change))


def test_a_tensor_whose_name_is_no_text(tmp_path):
    (model := kinds.base()).save_weights(path := tmp_path / "m.gguf")
    with pytest.raises(FileFormatError, match="without a name"):
        model.load_weights(replace_in_document(path, '"name": "head/bias"', '"name": 7'))


@pytest.mark.parametrize(("at", "message"), [(46, "differ"), (32, "lists 2 of its 3 members")])
def test_an_archive_whose_directory_loses_a_vocabulary(at, message, tmp_path):
    """By a flip in its name, or in the length of a comment, which then swallows the next entry."""
    data = bytearray(zipped({"config.json": b"{}", "assets/vocabulary.txt": b"a", "assets/b/vocabulary.txt": b"b"}))
    data[data.rindex(b"assets/vocabulary.txt") - 46 + at] ^= 128
    (tmp_path / "m.keras").write_bytes(data)
    with pytest.raises(FileFormatError, match=f"damaged zip.*{message}"):
        gg.load_model(tmp_path / "m.keras")


def with_nan_as_a_scale(_, tensors):
    shape, kind, data = tensors["token_embd.weight"]
    tensors["token_embd.weight"] = shape, kind, data[:34] + np.float16("nan").tobytes() + data[36:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda *_: {"token_embd.weight": 32}, "overlap or leave a gap"),
        (lambda entries, _: entries.append(("llama.rope.freq_base", 2.0)), "two keys have one name"),
        (lambda entries, _: entries.append(("llama.rope.\ud800", 2.0)), "not UTF-8"),
        (lambda entries, _: entries.append(("general.alignment", 3)), "power of 2"),
        (with_nan_as_a_scale, "holds NaN"),
    ],
)
def test_a_file_of_llama_cpp(llama, change, message):
    with pytest.raises(FileFormatError, match=message):
        gg.pretrained.load(rewrite(llama, change))


def test_a_negative_count_of_one_expert(tmp_path):
    tensors = {"a.in_sum2": np.ones((2, 2), "f4"), "a.counts": np.array([[1], [-1]], "f4")}
    stored = {name: (x.shape, types()["f32"], x.tobytes()) for name, x in tensors.items()}
    (tmp_path / "i").write_bytes(layouts.gguf([("general.type", "imatrix")], stored))
    with pytest.raises(FileFormatError, match="negative"):
        gg.Importance.load(tmp_path / "i")


def test_a_huge_id_in_a_vocabulary(tmp_path):
    """With 2**31, the library aborted."""
    tiny.edit(checkpoints.gpt2(tmp_path), "vocab.json", s=10**4)
    with pytest.raises(FileFormatError, match="the id 10,000"):
        gg.pretrained.load(tmp_path)


def test_a_shard_whose_name_is_too_long(tmp_path):
    tiny.edit(checkpoints.llama(tmp_path), "model.safetensors.index.json", weight_map={"a": "x" * 300})
    with pytest.raises(MissingFileError, match="has no xxx"):
        gg.pretrained.load(tmp_path)


def edit_tokenizer(folder, **changes):
    model = json.loads((checkpoints.llama(folder) / "tokenizer.json").read_text("utf-8"))["model"]
    tiny.edit(folder, "tokenizer.json", model=model | changes)
    return folder


def test_a_tokenizer_that_makes_its_library_panic(tmp_path):
    with pytest.raises(FileFormatError, match="valid tokenizer"):
        gg.pretrained.load(edit_tokenizer(tmp_path, continuing_subword_prefix="a long prefix"))


def test_a_tokenizer_that_fails_only_on_some_texts(tmp_path):
    model = gg.pretrained.load(edit_tokenizer(tmp_path, unk_token="<none>"))
    with pytest.raises(FileFormatError, match=r"valid tokenizer.*<none>"):
        model.predict(["xyz"])


def test_a_renamed_layer_is_not_exported_for_llama_cpp(tmp_path):
    (model := gg.pretrained.load(checkpoints.llama(tmp_path))).get_layer("norm").name = "last"
    with pytest.raises(ArgumentError, match="no name for 'last/"):
        gg.pretrained.export_gguf(model, tmp_path / "m.gguf")


def test_inputs_whose_keys_are_no_texts():
    model = gg.Model({(1,): (x := gg.Input((2,))), (2,): (y := gg.Input((2,)))}, x + y)
    with pytest.raises(ArgumentError, match="no input of the model"):
        model.predict({"a": kinds.ROWS})


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    kinds.glm().save(path := tmp_path_factory.mktemp("glm") / "fit.gguf")
    return path.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["terms", [{"tuple": [0]}', '["terms", [{"tuple": [9]}', "a variable that the formula lacks"),
        ('["members", 1]', '["members", "1"]', "`members` must be"),
        ('["count", ', '["count", 1', "training rows"),
        ('["hidden", {"tuple": []}]', '["hidden", 3]', "options"),
        ('["column", "body_mass_g"]', '["nothing", {"tuple": ["column", "body_mass_g"]}]', "Cannot compute"),
    ],
)
def test_a_fit_that_contradicts_itself(glm, old, new, message, tmp_path):
    (path := tmp_path / "fit.gguf").write_bytes(glm)
    with pytest.raises(FileFormatError, match=message):
        gg.load_model(replace_in_document(path, old, new))


@pytest.mark.parametrize("length", [-1, 2**32, 2**62])
def test_a_setting_that_a_file_cannot_hold_is_named(length, tmp_path):
    with pytest.raises(FileFormatError, match=f"context_length is {length}"):
        container.write(str(tmp_path / "m.gguf"), "llama", {"llama.context_length": length}, {})
    assert not list(tmp_path.iterdir())
