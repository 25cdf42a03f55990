"""Checkpoints and data that cannot be used, each refused by name before any weight is read or changed."""

import shutil

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet.pretrained.checkpoints import Folder
from tests.helpers import assert_same, python
from tests.pretrained import tiny
from tests.pretrained.tiny import chat

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tiny.checkpoint(folder := tmp_path_factory.mktemp("llama"), "LlamaForCausalLM")
    tiny.add_tokenizer(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def unread(monkeypatch):
    monkeypatch.setattr(Folder, "read", lambda *_: pytest.fail("A tensor was read."))


def change_tensors(folder, change):
    from safetensors.numpy import load_file, save_file

    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'. ggnet has llama, "),
        ({"model_type": None, "architecture": "resnet18"}, "architecture 'resnet18'"),
        ({"vocab_size": None}, "lacks `vocab_size`"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "Pass `head`"),
        ({"hidden_act": "xielu"}, "hidden_act='xielu', which ggnet cannot honour"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "32"}, "hidden_size='32'"),
        ({"num_hidden_layers": 10**9}, "at most 1000"),
        ({"num_hidden_layers": 3}, "lacks the tensor 'layers.2.input_layernorm.weight'"),
        ({"num_hidden_layers": 1}, "9 tensors that its config gives no use, such as 'model.layers.1."),
        ({"intermediate_size": 48}, r"in the shape \(64, 32\), but its config needs \(48, 32\)"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"model_type": "bert", "is_decoder": True}, "is_decoder"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_a_config(folder, unread, changes, message):
    tiny.edit(folder, **changes)
    with pytest.raises(errors.FileFormatError, match=message):
        gg.pretrained.load(folder)


def test_a_model_that_is_too_large_is_refused_before_its_weights_are_looked_for(folder):
    (folder / "model.safetensors").unlink()
    tiny.edit(folder, hidden_size=2**17, intermediate_size=2**20, num_hidden_layers=20)
    with pytest.raises(errors.OutOfMemoryError, match=r'needs 3.\.. TB of memory.*quantize="q4_0"'):
        gg.pretrained.load(folder)


def test_a_tied_head_must_be_a_copy_of_the_embedding(folder):
    tiny.edit(folder, tie_word_embeddings=True)
    with pytest.raises(errors.FileFormatError, match="is no copy of the embedding"):
        gg.pretrained.load(folder)
    change_tensors(folder, lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"].copy()}))
    assert "head/kernel" not in gg.pretrained.load(folder).named_weights()


def test_a_decoder_that_gives_embeddings(folder, unread):
    tiny.write(folder, "modules.json", [{"type": f"models.{x}"} for x in ("Transformer", "Pooling")])
    with pytest.raises(errors.FileFormatError, match="pools a decoder"):
        gg.pretrained.load(folder)


def test_no_pickle_is_opened_and_no_code_runs(folder):
    (folder / "own.py").write_text("raise SystemExit")
    tiny.edit(folder, auto_map={"AutoModelForCausalLM": "own.Model"})
    with pytest.warns(UserWarning, match="code, which does not run"):
        gg.pretrained.load(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.warns(UserWarning), pytest.raises(errors.MissingFileError, match="never opens one"):
        gg.pretrained.load(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_file_that_is_cut_short(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(errors.FileFormatError, match=r"not JSON|damaged|valid tokenizer"):
        gg.pretrained.load(folder)


@pytest.mark.parametrize(
    ("shard", "message"), [("../x.safetensors", "outside its folder"), ("b.safetensors", "has no b.")]
)
def test_a_shard_that_is_not_there(folder, shard, message):
    tiny.write(folder, "model.safetensors.index.json", {"weight_map": {"a": "model.safetensors", "b": shard}})
    with pytest.raises(OSError, match=message):
        gg.pretrained.load(folder)


@pytest.mark.parametrize("quantize", [None, "q4_0"])
@pytest.mark.parametrize(("value", "message"), [(np.float32("nan"), "NaN"), (np.int8(1), "as I8")])
def test_a_tensor_that_holds_no_weights(folder, quantize, value, message):
    change_tensors(folder, lambda x: x.update({"lm_head.weight": np.full((tiny.WORDS, 32), value)}))
    with pytest.raises(gg.GgnetError, match=message):
        gg.pretrained.load(folder, quantize=quantize)


def test_no_network(tmp_path):
    code = "gg.pretrained.load('someone/some-model')"
    done = python(code, check=False, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "FileAccessError: someone/some-model is no folder or file here, is not in the hub's cache" in done.stderr


def test_the_extra_is_named_and_ids_need_no_tokenizer(folder, tmp_path):
    gg.pretrained.load(folder).save(tmp_path / "m.gguf")
    code = """
        sys.modules.update(dict.fromkeys(["tokenizers", "safetensors", "huggingface_hub", "jinja2"]))
        print(gg.load_model(sys.argv[1]).predict([[5, 6]]).shape)
        gg.pretrained.load(sys.argv[2])
    """
    done = python(code, tmp_path / "m.gguf", folder, check=False)
    assert done.stdout == "(1, 2, 320)\n" and "MissingExtraError: This needs tokenizers" in done.stderr


def test_a_tokenizers_package_with_another_interface_is_refused(folder, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(gg.errors.MissingExtraError, match="pip install 'tokenizers<1'"):
        gg.pretrained.load(folder)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("./nowhere", {}, "does not exist"),
        ("nowhere.gguf", {}, "does not exist"),
        ("{}/model.safetensors", {}, "Give the folder"),
        ("{}/..", {}, "has no config.json"),
        ("{}", {"quantize": "q7"}, "`quantize` must be"),
        ("{}", {"head": ["a", "a"]}, "different names"),
        ("{}", {"head": -1}, "`head` must be"),
        ("{}", {"overrides": {"nothing": "q8_0"}}, "matches no weight matrix"),
        ("{}", {"revision": "v2"}, "is for a model on the hub"),
    ],
)
def test_arguments(original, unread, source, options, message):
    with pytest.raises(gg.GgnetError, match=message):
        gg.pretrained.load(source.format(original), **options)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("cat " * 100, "In row 1 of `x`: It has 10. tokens, past the model's context length of 64"),
        (chat("Hi"), "In row 1 of `x`: It has nothing to learn"),
        ("", "nothing to learn"),
        (("sun?", "hot"), "a pair of texts. Write it as"),
        (None, "must be a text"),
        (float("nan"), "must be a text"),
        ("\ud800", "In row 1 .* surrogates"),
        ({"conversations": []}, 'needs a "text", "messages"'),
        ([{"role": "robot", "content": "x"}], "has the role 'robot'"),
        ([{"role": "user", "content": None}], "Message 1 needs"),
        ([5, 320], "from 0 to 319, but row 1 has 320"),
        ([5, 1.5], "must be a text"),
    ],
)
def test_a_bad_row_changes_nothing(original, row, message):
    (model := gg.pretrained.load(original)).compile("adamw")
    before = model.get_weights()
    with pytest.raises(errors.DataError, match=message):
        model.fit(["The cat", row], batch_size=1, shuffle=False, verbose=0)
    assert_same(model.get_weights(), before)


def test_past_the_context(original):
    model, ids = gg.pretrained.load(original), tiny.token_ids(2, 70)
    for call in (model.predict, model, model.generate):
        with pytest.raises(errors.DataError, match="70 tokens, past the model's context length of 64"):
            call(ids)
    cutting = gg.pretrained.load(original, truncate=True)
    assert_same(cutting.predict(ids), model.predict(ids[:, :64]))
    assert_same(cutting.generate(ids[0], 20, 0), model.generate(ids[0, -45:], 20, 0))
    assert len(cutting.generate(ids[0], 20, 0)) == 20


def test_text_needs_a_tokenizer_and_a_chat_a_template(folder):
    tiny.edit(folder, "tokenizer_config.json", chat_template=None)
    with pytest.raises(errors.DataError, match="no chat template"):
        gg.pretrained.load(folder).generate(chat("Hi"))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(errors.StateError, match="takes only token ids"):
        gg.pretrained.load(folder).predict(["Hi"])


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"top_p": 2}, {"max_tokens": 1.5}, {"stop": [""]}, {"seed": -1}]
)
def test_the_arguments_of_generate(original, options):
    with pytest.raises(errors.ArgumentError, match=f"`{next(iter(options))}` must be"):
        gg.pretrained.load(original).generate("Hi", **options)


def test_a_module_of_sentence_transformers_that_is_not_honoured(tmp_path):
    tiny.checkpoint(tmp_path, "BertModel")
    tiny.write(tmp_path, "modules.json", [{"type": f"models.{x}"} for x in ("Transformer", "Pooling", "Dense")])
    with pytest.raises(errors.FileFormatError, match="'Dense'"):
        gg.pretrained.load(tmp_path)
