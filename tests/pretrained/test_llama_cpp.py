"""Files for llama.cpp and from it, and `ggnet finetune`, on small random models."""

import json

import numpy as np
import pytest

import ggnet as gg
from ggnet import errors
from ggnet.cli import main
from ggnet.formats.gguf import container
from ggnet.pretrained import llama_vocabulary
from tests.helpers import assert_close, assert_same, normal
from tests.pretrained import tiny
from tests.pretrained.test_architectures import TRAINED, rope
from tests.pretrained.tiny import CORPUS, chat

pytestmark = pytest.mark.slow

TEXT = " ".join(CORPUS * 4)
HARD = "  It's 12345 o'clock:\n\n\tnaïve 猫 🐈, DON'T  stop<|im_end|>the end "
CASES = {
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "biases": ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "linear": ("MistralForCausalLM", rope("linear", factor=3.0) | {"sliding_window": None}),
    "llama3": ("LlamaForCausalLM", rope("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0, **TRAINED)),
    "qwen2": ("Qwen2ForCausalLM", rope("yarn", factor=4.0, **TRAINED)),
    "qwen3": ("Qwen3ForCausalLM", {}),
}


def loaded(folder, case="llama", **options):
    tiny.checkpoint(folder, CASES[case][0], **CASES[case][1] | options)
    tiny.add_tokenizer(folder)
    return gg.pretrained.load(folder)


def adapted(model):
    for number, weight in enumerate(gg.lora(model, 4, 6).trainable_weights):
        weight.assign(0.25 * normal(*weight.shape, seed=number))
    return model


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_the_same_model_back(case, tmp_path):
    model = adapted(loaded(tmp_path, case))
    gg.pretrained.export_gguf(model, tmp_path / "m.gguf", "f32")
    back = gg.pretrained.load(tmp_path / "m.gguf")
    assert_close(back.predict([HARD]), model.predict([HARD]))
    assert back.generate(chat("Hi"), 9, seed=0) == model.generate(chat("Hi"), 9, seed=0)


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_runs_the_model_and_the_adapter(case, tmp_path, llama_cpp):
    model, export = loaded(tmp_path, case), gg.pretrained.export_gguf
    export(model, base := tmp_path / "base.gguf")
    plain = tiny.perplexities(model, llama_cpp, TEXT, tmp_path, 48, "-m", base)
    gg.lora(model, 4, 6, "proj|embedding|head" if case == "qwen3" else None).compile(gg.optimizers.Adam(0.01))
    model.fit(CORPUS, epochs=15, verbose=0)
    export(model, merged := tmp_path / "merged.gguf", "bf16" if case == "biases" else "f32")
    export(model, adapter := tmp_path / "adapter.gguf", adapter=True)
    for arguments in (["-m", merged], ["-m", base, "--lora", adapter]):
        ours, theirs = tiny.perplexities(model, llama_cpp, TEXT, tmp_path, 48, *arguments)
        assert_close(ours, theirs, 3e-3)
    assert_close(*plain, 3e-3)
    assert ours < 0.8 * plain[0]


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M", "IQ4_XS"])
def test_a_file_from_llama_quantize_loads_and_trains(kind, tmp_path, llama_cpp):
    gg.pretrained.export_gguf(loaded(tmp_path, hidden_size=256, intermediate_size=256), tmp_path / "m.gguf")
    llama_cpp("quantize", tmp_path / "m.gguf", path := tmp_path / "small.gguf", kind, 1)
    model = gg.pretrained.load(path)
    assert {"Q4_0": "q4_0", "Q4_K_M": "q4_k", "IQ4_XS": "q8_0"}[kind] in set(gg.quantization_report(model).type)
    assert_close(*tiny.perplexities(model, llama_cpp, TEXT, tmp_path, 48, "-m", path), 0.01)
    gg.lora(model).compile(gg.optimizers.Adam(0.005))
    losses = model.fit(CORPUS, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


def test_quantized_weights_pass_through_unchanged(tmp_path):
    model = gg.quantize(loaded(tmp_path), "q4_0")
    gg.pretrained.export_gguf(model, tmp_path / "m.gguf", "q4_0")
    assert_same(gg.pretrained.load(tmp_path / "m.gguf").predict(CORPUS), model.predict(CORPUS))
    assert_same(gg.pretrained.load(tmp_path / "m.gguf", quantize="f32").get_weights(), model.get_weights())
    # Its rows are too short for blocks of 256.
    gg.pretrained.export_gguf(model, tmp_path / "m.gguf", "q6_k")
    assert set(gg.quantization_report(gg.pretrained.load(tmp_path / "m.gguf")).type) == {"q8_0", "f32"}


@pytest.mark.parametrize("pre", ["gpt-2", "smollm", "llama-bpe", "qwen2", "pieces"])
def test_llama_cpp_cuts_texts_into_the_same_tokens(pre, tmp_path, llama_cpp):
    import tokenizers as t

    loaded(tmp_path)
    tokenizer = t.Tokenizer(t.models.BPE(byte_fallback=pre == "pieces"))
    if pre == "pieces":
        tokenizer.pre_tokenizer = t.pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
        extra = {"special_tokens": ["<|im_start|>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256))]}
    else:
        tokenizer.pre_tokenizer = llama_vocabulary._byte_level([], [], pre).pre_tokenizer
        extra = {
            "special_tokens": ["<|im_start|>", "<|im_end|>"],
            "initial_alphabet": t.pre_tokenizers.ByteLevel.alphabet(),
        }
    corpus = [*CORPUS, *["123 12345 DON'T:\n\n"] * 5 * (pre != "pieces")]
    tokenizer.train_from_iterator(corpus, t.trainers.BpeTrainer(vocab_size=tiny.WORDS, show_progress=False, **extra))
    whole = json.loads(tokenizer.to_str())
    whole["model"]["ignore_merges"], whole["added_tokens"][2:] = pre == "llama-bpe", []
    tiny.write(tmp_path, "tokenizer.json", whole)
    gg.pretrained.export_gguf(model := gg.pretrained.load(tmp_path), path := tmp_path / "m.gguf")
    (tmp_path / "text").write_text(text := f"{CORPUS[1]}{HARD}".partition("<" if pre == "pieces" else "\0")[0], "utf-8")
    theirs = json.loads(llama_cpp("tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape")[0])
    back = gg.pretrained.load(path).tokenizer
    assert theirs == model.tokenizer.encode(text).ids == back.encode(text).ids
    assert back.decode(theirs, False) == text


@pytest.mark.filterwarnings("ignore:An adapter's file")
def test_what_cannot_be_exported(tmp_path):
    export, path = gg.pretrained.export_gguf, tmp_path / "m.gguf"
    tiny.checkpoint(tmp_path / "gpt2", "GPT2LMHeadModel")
    for model, options, message in [
        (gg.pretrained.load(tmp_path / "gpt2"), {}, "Llama family"),
        (loaded(tmp_path, hidden_act="relu"), {}, "the activation 'relu'"),
        (loaded(tmp_path), {"adapter": True}, "no adapters"),
        (gg.lora(loaded(tmp_path), targets="embedding"), {"adapter": True}, "also the head"),
        (loaded(tmp_path), {"type": "q3"}, "`type` must be"),
    ]:
        with pytest.raises(errors.ArgumentError, match=message):
            export(model, path, **options)
    model.get_layer("block_1/mlp/up_proj").kernel.assign(np.full((32, 64), 1e6))
    with pytest.raises(errors.DataError, match="f16 cannot hold"):
        export(model, path)
    assert not list(tmp_path.glob("*.gguf*"))


def test_files_that_cannot_be_loaded(tmp_path):
    path, model = tmp_path / "m.gguf", gg.lora(loaded(tmp_path))
    for write, message in [
        (lambda: model.save(path), "gg.load_model"),
        (lambda: gg.pretrained.export_gguf(model, path, adapter=True), "only an adapter"),
        (lambda: container.write(str(path), "gemma3", {}, {}), "architecture 'gemma3'"),
        (lambda: container.write(str(path), "llama", {"llama.expert_count": 8}, {}), "expert_count=8"),
        (lambda: container.write(str(path), "llama", {"split.count": 2}, {}), "split"),
    ]:
        write()
        with pytest.raises(errors.FileFormatError, match=message):
            gg.pretrained.load(path)


def finetune(folder, lines, *options, output="out.gguf"):
    (folder / "data.jsonl").write_bytes(
        lines if isinstance(lines, bytes) else "\n".join(map(json.dumps, lines)).encode()
    )
    return main(["finetune", *map(str, (folder, folder / "data.jsonl", folder / output, *options))])


def test_finetune_resumes_where_it_was_stopped(tmp_path, monkeypatch, capsys):
    loaded(tmp_path)
    rows = [{"messages": chat("sun", "hot mat")}, {"text": "The cat sat"}, chat("snow", "cold")]
    options = "--quantize", "Q8_0", "--epochs", 40, "--batch-size", 2, "--learning-rate", 0.02, "--backup-steps", 25
    assert finetune(tmp_path, rows, *options, output="whole.gguf") == 0
    assert gg.pretrained.load(tmp_path / "whole.gguf").generate(chat("sun"), temperature=0) == "hot mat"

    save = gg.callbacks.BackupAndRestore._save
    with monkeypatch.context() as patch:
        patch.setattr(
            gg.callbacks.BackupAndRestore, "_save", lambda self: (save(self), exec("raise KeyboardInterrupt"))
        )
        assert finetune(tmp_path, rows, *options) == 130
    capsys.readouterr()
    untidy = b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, rows)).encode() + b"\r\n"
    assert finetune(tmp_path, untidy, *options) == 0
    shown = capsys.readouterr()
    assert "Resuming from" in shown.err and "Epoch 13/40" in shown.out and "Epoch 12/40" not in shown.out
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert not list(tmp_path.glob("*.backup"))


def test_finetune_fits_a_classifier(tmp_path, capsys):
    tiny.checkpoint(tmp_path, "BertModel")
    tiny.add_word_pieces(tmp_path)
    rows = [{"text": "the cat", "label": "cat"}, {"Text": "big dog", "Label": "dog"}]
    assert finetune(tmp_path, rows, "--epochs", 60, "--learning-rate", 0.02, "--json") == 0
    assert json.loads(capsys.readouterr().out)[0]["for"] == "ggnet"
    model = gg.load_model(tmp_path / "out.gguf")
    assert np.take(model.labels, model.predict_classes(["big dog", "the cat"])).tolist() == ["dog", "cat"]


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (b'{"text": "a"}\n\n{"text": }', [], "Line 3 of"),
        (b'{"text": "a"}\n\n{"txt": "b"}', [], "In line 3 of"),
        ('{"text": "a"}'.encode("utf-16"), [], "not UTF-8"),
        (b"\n", [], "has no examples"),
        ([{"text": "a"}, {"text": "cat " * 99}], [], "In line 2 of"),
        ([{"text": "a", "label": "x"}, {"text": "b"}], [], "Line 2 of"),
        (chat("a", "b"), [], "In line 1 of"),
        ([7, 8], [], "In line 1 of"),
        ([{"text": "a"}], ["--batch-size", 0], "--batch-size"),
        ([{"text": "a"}], ["--adapter", "--targets", "embedding", "--backup-steps", 1], "also the head"),
    ],
)
def test_finetune_refuses(tmp_path, capsys, lines, options, message):
    loaded(tmp_path)
    assert finetune(tmp_path, lines, *options) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out.gguf*"))
