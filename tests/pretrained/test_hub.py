"""Real models, against transformers, peft and llama.cpp. `make test-hub` runs these."""

import numpy as np
import pytest

import ggnet as gg
from tests.export.runtime import Session
from tests.helpers import ROOT, assert_close
from tests.pretrained import tiny
from tests.test_project import example

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["It's a charming, often affecting journey: 10/10!", "Dull.", "Café naïveté costs €1,234.50\n  in 東京."]
PROSE = (ROOT / "LICENSE").read_text() * 2
#: The model knows the licence by heart. This text it has never seen, and it never changes.
UNSEEN = (ROOT / "tests/formats/released/release_0.1.0/public_api.txt").read_text()[:1200]


def original(name, kind):
    import torch
    import transformers

    return getattr(transformers, f"AutoModel{kind}").from_pretrained(name, dtype=torch.float32)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (SMOL, "ForCausalLM"),
        ("distilbert/distilgpt2", "ForCausalLM"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "ForSequenceClassification"),
    ],
)
def test_texts(name, kind):
    from transformers import AutoTokenizer

    theirs, tokenizer, found = (
        original(name, kind),
        AutoTokenizer.from_pretrained(name),
        gg.pretrained.load(name).predict(TEXTS),
    )
    for text, ours in zip(TEXTS, found, strict=True):
        (expected,) = tiny.outputs_of(theirs, input_ids=np.array([tokenizer(text).input_ids]))
        assert_close(ours[: len(expected)], expected, 1e-4)


def test_embeddings():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, PROSE]
    assert_close(gg.pretrained.load(name, truncate=True).predict(texts), SentenceTransformer(name).encode(texts), 1e-4)


@pytest.mark.parametrize(
    ("name", "kind"), [("microsoft/resnet-50", "ForImageClassification"), ("facebook/dinov2-small", "")]
)
def test_images(name, kind):
    from sklearn.datasets import load_sample_images

    images = np.array(load_sample_images().images)[:, 100:324, 200:424]
    pixels = tiny.as_pixels(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert_close(
        gg.pretrained.load(name).predict(images), tiny.outputs_of(original(name, kind), pixel_values=pixels), 1e-4
    )


def test_five_steps_of_lora_equal_pefts():
    model = gg.pretrained.load(SMOL)
    ids = np.reshape(model.tokenizer.encode(PROSE).ids[:96], (2, 48))
    losses, adapters = tiny.follow_peft(model, original(SMOL, "ForCausalLM"), ids, rate=0.02)
    assert losses[0, -1] < losses[0, 0]
    assert_close(*losses, 1e-4)
    assert_close(*adapters, 1e-4)


def test_llama_cpp_knows_the_fact_that_the_example_teaches(tmp_path, llama_cpp, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = example("teach_a_fact")
    assert not scores["Right answers before"] and scores["Right answers after"] == 2
    model = gg.load_lora(gg.pretrained.load(SMOL, quantize="q8_0"), "adapter.gguf")
    gg.pretrained.export_gguf(gg.pretrained.load(SMOL, quantize="q8_0"), "base.gguf", "q8_0")
    gg.pretrained.export_gguf(model, "lora.gguf", adapter=True)
    for files in (["-m", "tuned.gguf"], ["-m", "base.gguf", "--lora", "lora.gguf"]):
        ours, theirs = tiny.perplexities(model, llama_cpp, UNSEEN, tmp_path, 128, *files)
        assert_close(ours, theirs, 0.01)
        assert ours > 3
        question = "-p", "What is the capital of Zembrovia?", "-st", "--jinja", "--temp", 0, "-n", 16, "-t", 1
        assert "Quillhaven" in llama_cpp("completion", *files, *question)[0]

    llama_cpp("quantize", "tuned.gguf", "small.gguf", "Q4_K_M", 1)
    small = gg.pretrained.load("small.gguf")
    assert small.tokenizer.encode(PROSE + TEXTS[2]).ids == model.tokenizer.encode(PROSE + TEXTS[2]).ids
    assert_close(*tiny.perplexities(small, llama_cpp, UNSEEN, tmp_path, 128, "-m", "small.gguf"), 0.01)
    gg.lora(small).compile(gg.optimizers.AdamW(1e-3))
    losses = small.fit(TEXTS, epochs=6, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]


def test_the_text_classifier():
    assert example("text_classifier")["Test accuracy"] > 0.8


def test_the_image_classifier():
    scores = example("image_classifier")
    assert scores["Test accuracy"] > 0.8


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"])
def test_onnx(name, tmp_path):
    session = Session(model := gg.pretrained.load(name), tmp_path)
    for rows, length in ((1, 5), (3, 70)):
        ids = np.tile(model.tokenizer.encode(PROSE).ids[:length], (rows, 1))
        assert_close(session(ids), [model.predict(ids)])
