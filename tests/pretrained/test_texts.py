"""Texts and chats in `fit` and `generate`, and a pretrained model as any other."""

import copy
import pickle
import shutil
import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ggnet as gg
from ggnet import errors
from ggnet import layers as L
from ggnet.backend.program import Program
from ggnet.networks.preprocessor import preprocessor_of
from ggnet.pretrained import generation
from tests.helpers import assert_close, assert_same, integers, python, relative
from tests.pretrained import tiny
from tests.pretrained.tiny import CORPUS, chat

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    theirs = tiny.checkpoint(folder := tmp_path_factory.mktemp("llama"), "LlamaForCausalLM", tie_word_embeddings=True)
    return folder, theirs, tiny.add_tokenizer(folder)


@pytest.fixture
def model(made):
    (model := gg.pretrained.load(made[0])).compile("adamw")
    return model


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    tiny.checkpoint(folder := tmp_path_factory.mktemp("bert"), "BertForMaskedLM")
    tiny.add_word_pieces(folder)
    return folder


def mean_loss(theirs, rows):
    """Each row is a list of pieces: ids, and whether they count."""
    import torch

    losses = []
    for pieces in rows:
        ids, counts = np.concatenate([x for x, _ in pieces]), np.concatenate([[on] * len(x) for x, on in pieces])
        logs = torch.tensor(tiny.outputs_of(theirs, input_ids=ids[None])[0]).log_softmax(-1).numpy()
        losses += list(-logs[np.arange(len(ids) - 1), ids[1:]][counts[1:]])
    return np.mean(losses)


@pytest.mark.parametrize("batch_size", [1, 2, 32])
def test_the_loss_is_on_each_token_of_a_text_and_on_the_replies_of_a_chat(model, made, batch_size):
    _, theirs, tokenizer = made

    def pieces(*texts):
        return [(tokenizer.encode(text).ids, bool(number % 2)) for number, text in enumerate(texts) if text]

    rows = [
        CORPUS[0],
        {"Text": "hot"},
        chat("cat?", "The mat.", "dog?", "log"),
        {"prompt": "The cat", "completion": " sat"},
    ]
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    expected = [
        pieces("", f"{CORPUS[0]}<|im_end|>"),
        pieces("", "hot<|im_end|>"),
        pieces(turn("cat?"), "The mat.<|im_end|>", f"\n{turn('dog?')}", "log<|im_end|>"),
        pieces("The cat", " sat<|im_end|>"),
    ]
    assert_close(model.evaluate(rows, batch_size=batch_size, verbose=0), mean_loss(theirs, expected))


@pytest.mark.parametrize(
    ("template", "learnt"),
    [
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
            "{{ 'assistant: ' if add_generation_prompt }}",
            "hot\ncold\n",
        ),
        # As Mistral's, which moves the system's message to the last question.
        (
            tiny.TEMPLATE.replace(
                "{{ m.content }}", "{{ 'Be brief.' if loop.revindex < 3 and m.role == 'user' }}{{ m.content }}"
            ),
            "hot<|im_end|>cold<|im_end|>",
        ),
        # As Qwen3's, which thinks only in the last turn.
        (
            tiny.TEMPLATE.replace(
                "{{ m.content }}", "{{ '<t>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
            ),
            "hot<|im_end|><t>cold<|im_end|>",
        ),
        (
            tiny.TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content | trim }}{%- endgeneration -%}"),
            "hot<|im_end|>cold<|im_end|>",
        ),
    ],
)
def test_replies_under_other_templates(model, template, learnt):
    (tokens := preprocessor_of(model)).template = template
    ((ids, marks),) = tokens.encoded([chat("sun", "hot", "snow", "cold")], "targets")
    assert model.tokenizer.decode(ids[marks].tolist(), False).replace(" ", "") == learnt


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.append(1) }}",
        "{{ 'a' * 10**9 }}",
        "{% include 'x' %}",
    ],
)
def test_a_template_stays_in_its_sandbox(model, template):
    preprocessor_of(model).template = template
    with pytest.raises(errors.DataError, match="chat template fails"):
        model.generate(chat("Hi"))


def test_batches_are_padded_to_a_few_lengths(model, monkeypatch):
    lengths, build = set(), Program.__init__
    monkeypatch.setattr(
        Program,
        "__init__",
        lambda self, *a, **k: (lengths.update(x.shape[1:] for x in a[1][:1]), build(self, *a, **k))[1],
    )
    model.fit([tiny.token_ids(1, n)[0] for n in range(2, 66, 3)], batch_size=1, verbose=0)
    assert lengths == {(16,), (32,), (48,), (64,)}


def test_a_chat_is_learnt_on_a_quantized_base_and_survives_a_file(made, backend, tmp_path):
    model = gg.lora(gg.pretrained.load(made[0], quantize="q8_0", backend=backend))
    base = {name: x for name, x in model.named_weights().items() if "lora" not in name}
    model.compile(gg.optimizers.Adam(0.02), metrics=["accuracy"])
    rows = [chat("sun", "hot mat"), chat("snow", "cold dog")]
    history = model.fit(rows, epochs=60, verbose=0, validation_data=rows, validation_freq=60)
    assert history.history["val_accuracy"] == [1]
    assert model.generate([chat("sun"), chat("snow")], temperature=0) == ["hot mat", "cold dog"]
    assert_same(base, {name: model.named_weights()[name] for name in base})
    model.save(tmp_path / "m.gguf")
    assert gg.load_model(tmp_path / "m.gguf").generate(chat("snow"), temperature=0) == "cold dog"


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM", "GPT2LMHeadModel"])
def test_generate_equals_transformers(name, tmp_path, backend):
    import torch

    theirs = tiny.checkpoint(tmp_path, name, **{"sliding_window": 6} if "Mistral" in name else {})
    model = gg.pretrained.load(tmp_path, backend=backend)
    # Two chunks and a rest; one token; and a prompt whose last chunk would pass the context.
    for length in (40, 1, 60):
        ids = tiny.token_ids(1, length)
        expected = theirs.generate(torch.tensor(ids), max_length=min(length + 9, 64), do_sample=False)[
            0, length:
        ].tolist()
        found = model.generate(ids[0], 9, temperature=0).tolist()
        assert found[: len(expected)] == expected and len(found) == min(9, 65 - length)


def test_sampling_follows_temperature_and_top_p():
    logits = np.log(np.float32([0.1, 0.5, 0.05, 0.35]))
    for temperature, top_p, odds in [
        (1, 1, [2, 10, 1, 7]),
        (0.5, 1, [4, 100, 1, 49]),
        (1, 0.8, [0, 10, 0, 7]),
        (1, 0, [0, 1, 0, 0]),
    ]:
        sampler = generation.Sampler(1, temperature, top_p, 0, ())
        shares = np.bincount([sampler(logits) for _ in range(4000)], minlength=4) / 4000
        assert np.abs(shares - np.divide(odds, sum(odds))).max() < 0.025
        assert list(shares == 0) == [not x for x in odds]


def test_seeds_stops_and_threads(model):
    ids = tiny.token_ids(1, 5)[0]
    first = model.generate(ids, 20, seed=1).tolist()
    assert first == model.generate(ids, 20, seed=1).tolist() != model.generate(ids, 20, seed=2).tolist()
    assert model.generate(ids, 20, seed=1, stop=first[7]).tolist() == first[: first.index(first[7])]
    text = model.generate("The cat", 30, seed=3)
    word = next(text[n : n + 2] for n in range(5, len(text)) if text[n : n + 2].isascii())
    assert model.generate("The cat", 30, seed=3, stop=[word]) == text.partition(word)[0]
    assert model.generate("The cat", 0) == "" and model.generate("", 5, seed=0)

    results = []
    threads = [
        threading.Thread(target=lambda: results.append(model.generate(ids, 20, seed=1).tolist())) for _ in range(3)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert results == [first] * 3


def test_generate_follows_the_model_as_it_changes(model):
    before = model.generate("The cat", 8, temperature=0)
    gg.lora(model).compile(gg.optimizers.Adam(0.02))
    model.fit(["The cat sat on the log"], epochs=40, verbose=0)
    assert model.generate("The cat", 8, temperature=0) == " sat on the log" != before
    for same in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), gg.merge_lora(model)):
        assert same.generate("The cat", 8, temperature=0) == " sat on the log"


def test_all_kinds_of_rows_give_the_same(model, made):
    texts = ["The cat sat on the mat", "the dog"]
    expected = model.predict(texts)
    ids = [made[2].encode(text).ids for text in texts]
    for x in (
        np.array(texts),
        pd.Series(texts, [5, 3]),
        pd.DataFrame({"a": texts}),
        tuple(texts),
        ids,
        [{"text": x} for x in texts],
    ):
        assert_same(model.predict(x), expected)
    assert_close(model(texts), expected)
    assert_close(model.predict(texts[1]), expected[1:, : len(ids[1])])
    assert_close(model.predict(lambda: iter([(texts,)])), expected)


def test_a_frames_columns_go_by_name(model):
    for rows in (
        [{"completion": " sat", "prompt": "The cat"}],
        [{"id": "a", "Text": "hot"}],
        [{"messages": chat("a", "b")}],
    ):
        for frame in (pd.DataFrame(rows), pl.DataFrame(rows)):
            assert model.evaluate(frame, verbose=0) == model.evaluate(rows, verbose=0)


def test_quantizing_while_loading_equals_quantizing_after(model, made):
    options = {"overrides": {"embedding": "q8_0", "down": "f32"}}
    direct, after = gg.pretrained.load(made[0], quantize="q4_0", **options), gg.quantize(model, "q4_0", **options)
    assert_same(direct.get_weights(), after.get_weights())
    assert gg.quantization_report(direct).round(9).equals(gg.quantization_report(after).round(9))
    assert [x.trainable for x in direct.weights] == [x.trainable for x in after.weights]


def test_it_is_a_normal_model(model, capsys):
    model.summary()
    assert "block_1 (Block)" in (shown := capsys.readouterr().out) and "Takes chats, texts or token ids" in shown
    lengths = [len(model.tokenizer.encode(text).ids) for text in CORPUS]
    importance = gg.importance(model, CORPUS, verbose=0)
    assert set(importance.counts.values()) == {sum(lengths)} and len(importance) == 14
    small, expected = gg.quantize(model, "q4_0", importance), model.predict(CORPUS)
    mixed, _ = gg.mix(small, model, "block_|embedding")
    assert relative(mixed.predict(CORPUS), expected) == 0 < relative(small.predict(CORPUS), expected)

    cut = gg.Model(model.input, model.get_layer("block_0").output)
    assert cut.predict(CORPUS).shape == (3, max(lengths), 32)
    ids, stream = tiny.token_ids(), model.stream(2)
    assert_close(np.concatenate([stream.feed(ids[:, :9]), stream.feed(ids[:, 9:])], 1), model.predict(ids))

    frozen = model.freeze("block_0").get_layer("block_0").get_weights()
    with gg.Trainer(model) as trainer:
        snapshot = trainer.snapshot()
        model.fit(CORPUS, validation_split=0.3, sample_weight=[1, 2, 3], verbose=0)
        assert_same(model.get_layer("block_0").get_weights(), frozen)
        assert relative(model.predict(CORPUS), expected) > 1e-3
        trainer.restore(snapshot)
    assert_same(model.predict(CORPUS), expected)


def test_parity_and_diagnose(model, vulkan_device):
    assert set(gg.parity(gg.lora(model), CORPUS).status) == {"PASS"}
    ids = tiny.token_ids(16, 9)
    assert set(gg.diagnose(model, ids[:, :-1], ids[:, 1:], verbose=0).status) <= {"PASS", "SKIP"}


def test_a_saved_model_needs_no_checkpoint_and_resumes_exactly(made, tmp_path):
    folder = shutil.copytree(made[0], tmp_path / "checkpoint")
    (model := gg.lora(gg.pretrained.load(folder, quantize="q4_0"))).compile("adamw")
    shutil.rmtree(folder)
    model.fit(CORPUS, batch_size=2, verbose=0)
    model.save(tmp_path / "m.gguf")
    code = """
        (model := gg.load_model(sys.argv[1])).fit(sys.argv[2:], batch_size=2, epochs=2, initial_epoch=1, verbose=0)
        model.save(sys.argv[1])
        assert not {"torch", "transformers", "huggingface_hub", "safetensors"} & sys.modules.keys()
    """
    python(code, tmp_path / "m.gguf", *CORPUS)
    model.fit(CORPUS, batch_size=2, epochs=2, initial_epoch=1, verbose=0)
    assert_same(gg.load_model(tmp_path / "m.gguf").get_weights(), model.get_weights())


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_new_head_learns_names_of_classes_beside_the_adapters(encoder, quantize, tmp_path):
    texts, labels = ["the cat sat", "a cat", "big dog", "the dog, a dog"], ["cat", "cat", "dog", "dog"]
    model = gg.lora(gg.pretrained.load(encoder, head=["dog", "cat"], quantize=quantize), 2, targets="q_proj|v_proj")
    assert {x.path.split("/")[0] for x in model.trainable_weights} == {"q_proj", "v_proj", "head"}
    model.compile(gg.optimizers.Adam(0.02), metrics=["accuracy"])
    model.fit(texts, labels, epochs=60, verbose=0, class_weight={0: 2.0})
    assert np.take(model.labels, model.predict_classes(texts)).tolist() == labels
    gg.save_lora(model, tmp_path / "a.gguf")
    other = gg.load_lora(gg.pretrained.load(encoder, head=2, quantize=quantize), tmp_path / "a.gguf")
    assert_same(other.predict(texts), model.predict(texts))
    with pytest.raises(errors.DataError, match="Row 1 of `y` has the unknown class 'Cat'"):
        model.fit(texts[:2], ["dog", "Cat"])


@pytest.mark.parametrize("saved", [None, "q8_0"])
@pytest.mark.parametrize("loaded", [None, "q8_0"])
def test_an_adapters_file_brings_the_head_and_its_classes(encoder, saved, loaded, tmp_path):
    def made(classes, kind):
        model = gg.pretrained.load(encoder, head=pd.Series(classes).unique())
        return gg.quantize(model, "f32", overrides={"head": kind}) if kind else model

    (model := gg.lora(made(["a", "b"], saved))).compile(gg.optimizers.Adam(0.02))
    model.fit(["cat", "dog"], ["a", "b"], class_weight={"a": 2}, verbose=0)
    gg.save_lora(model.freeze(), tmp_path / "a.gguf")
    other = gg.load_lora(made(["b", "a"], loaded), tmp_path / "a.gguf")
    assert other.labels == ["a", "b"]
    assert_same(other.get_weights(), model.get_weights())


def test_sources_of_texts(model):
    for rows in (CORPUS[:2], [chat("a", "b"), chat("c", "d")], [{"text": "a"}, {"text": "the cat"}]):
        assert_close(model.evaluate(iter([rows]), verbose=0), model.evaluate(rows, verbose=0))
    assert_close(
        model.evaluate(gg.utils.Dataset.from_tensor_slices(CORPUS).batch(2), verbose=0),
        model.evaluate(CORPUS, verbose=0),
    )


def test_targets_for_each_token_may_differ_in_length(model):
    rows = [tiny.token_ids(1, length)[0] for length in (5, 20)]
    expected = model.evaluate(rows, verbose=0)
    model.compile("sgd", gg.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert model.evaluate([x[:-1] for x in rows], [x[1:] for x in rows], verbose=0) == expected
    with pytest.raises(errors.ShapeError, match="Row 0 of `x` has 5 tokens"):
        model.evaluate(rows, [x[1:] for x in rows])


def test_a_chat_may_open_with_the_assistant(model):
    (tokens := preprocessor_of(model)).template = "{{ messages[0].role }}" + tiny.TEMPLATE
    ((ids, marks),) = tokens.encoded([chat("", "hot", "snow", "cold")[1:]], "targets")
    assert model.tokenizer.decode(ids[marks].tolist(), False) == "hot<|im_end|>cold<|im_end|>"


def test_a_clone_has_the_adapters_and_the_tokenizer(model):
    clone = gg.models.clone_model(gg.lora(model))
    assert [x.trainable for x in clone.weights] == [x.trainable for x in model.weights]
    clone.set_weights(model.get_weights())
    assert_same(clone.predict(CORPUS), model.predict(CORPUS))


def test_padding_changes_no_row(encoder, made):
    texts = ["a", "the cat sat, " * 5, "the dog"]
    for folder in (encoder, made[0]):
        model = gg.pretrained.load(folder, head=0)
        assert_close(model.predict(texts), np.concatenate([model(text) for text in texts]))
    longer = gg.Sequential([model, L.Dense(2)])
    assert longer.predict(texts).shape == (3, 2)


def test_an_image_classifier_on_a_frozen_base(tmp_path):
    tiny.checkpoint(tmp_path, "ResNetForImageClassification")
    model = gg.lora(gg.pretrained.load(tmp_path, head=["dark", "light"], quantize="q8_0"), 2)
    labels, statistics = np.arange(8) % 2, model.get_layer("stem").get_weights()
    images = integers(100, 8, 16, 16, 3) + 150 * labels[:, None, None, None]
    model.compile(gg.optimizers.Adam(0.01))
    model.fit(images, np.take(model.labels, labels), epochs=25, verbose=0)
    model.save(tmp_path / "m.gguf")
    assert_same((loaded := gg.load_model(tmp_path / "m.gguf")).predict_classes(images), labels)
    assert loaded.labels == ["dark", "light"]
    assert_same(model.get_layer("stem").get_weights()[-4:], statistics[-4:])
