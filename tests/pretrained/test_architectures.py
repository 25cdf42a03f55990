"""Each architecture and option against transformers, on the three paths."""

import functools

import numpy as np
import pytest

import ggnet as gg
from tests.helpers import assert_close, assert_same, integers
from tests.pretrained import tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*has no setting")]


def rope(kind, **numbers):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **numbers}}


TRAINED = {"original_max_position_embeddings": 16}
OF_TEXT = {
    "llama": ("LlamaForCausalLM", {}),
    "llama tied, bf16, sharded": (
        "LlamaForCausalLM",
        {"tie_word_embeddings": True, "dtype": "bfloat16", "shard": "20KB"},
    ),
    "llama biases, f16": (
        "LlamaForCausalLM",
        {"attention_bias": True, "mlp_bias": True, "dtype": "float16", "hidden_act": "gelu"},
    ),
    "llama head_dim": ("LlamaForCausalLM", {"head_dim": 12, "num_key_value_heads": 1, "rms_norm_eps": 0.1}),
    "llama linear": ("LlamaForCausalLM", rope("linear", factor=3.0) | {"num_key_value_heads": 4}),
    "llama dynamic": ("LlamaForCausalLM", rope("dynamic", factor=3.0)),
    "llama3": ("LlamaForCausalLM", rope("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0, **TRAINED)),
    "yarn": ("Qwen2ForCausalLM", rope("yarn", factor=4.0, **TRAINED)),
    "yarn options": (
        "LlamaModel",
        rope(
            "yarn", factor=4.0, beta_fast=2.0, beta_slow=0.2, truncate=False, mscale=2.0, mscale_all_dim=0.5, **TRAINED
        ),
    ),
    "llama classes": ("LlamaForSequenceClassification", {"num_labels": 3, "pad_token_id": 2}),
    "mistral": ("MistralForCausalLM", {"sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("Qwen3ForCausalLM", {"tie_word_embeddings": True, "attention_bias": True}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "gpt2 options": (
        "GPT2LMHeadModel",
        {
            "n_inner": 48,
            "scale_attn_weights": False,
            "scale_attn_by_inverse_layer_idx": True,
            "activation_function": "relu",
            "tie_word_embeddings": False,
            "layer_norm_epsilon": 0.1,
        },
    ),
    "bert": ("BertModel", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    "bert words": ("BertForPreTraining", {}),
    "bert classes": ("BertForSequenceClassification", {"num_labels": 3}),
    "bert tags": ("BertForTokenClassification", {"num_labels": 5, "pad_token_id": 3}),
    "distilbert words": ("DistilBertForMaskedLM", {"sinusoidal_pos_embds": True, "activation": "relu"}),
    "distilbert classes": ("DistilBertForSequenceClassification", {}),
    "distilbert answers": ("DistilBertForQuestionAnswering", {}),
    "roberta words": ("RobertaForMaskedLM", {"type_vocab_size": 1}),
    "roberta classes": ("XLMRobertaForSequenceClassification", {"num_labels": 1}),
}
OF_IMAGES = {
    "resnet": ("ResNetForImageClassification", {"num_labels": 5}, (33, 40)),
    "resnet strides": ("ResNetModel", {"downsample_in_first_stage": True, "downsample_in_bottleneck": True}, (32, 35)),
    "resnet basic": (
        "ResNetForImageClassification",
        {"layer_type": "basic", "num_channels": 1, "embedding_size": 16},
        (16, 16),
    ),
    "vit": ("ViTForImageClassification", {"num_labels": 5}, (16, 16)),
    "vit resized": ("ViTModel", {"qkv_bias": False, "hidden_act": "gelu_pytorch_tanh"}, (24, 13)),
    "dinov2": ("Dinov2Model", {"mlp_ratio": 2, "drop_path_rate": 0.2}, (12, 28)),
    "dinov2 gated": ("Dinov2ForImageClassification", {"use_swiglu_ffn": True}, (16, 16)),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(case):
        name, options, *_ = (OF_TEXT | OF_IMAGES)[case]
        return (folder := tmp_path_factory.mktemp("checkpoint")), tiny.checkpoint(folder, name, **options)

    return make


@pytest.mark.parametrize("case", OF_TEXT)
def test_text(case, made, backend):
    (folder, theirs), ids = made(case), tiny.token_ids()
    if (pad := theirs.config.pad_token_id) is not None:
        ids[1, 20:] = pad
    expected = tiny.outputs_of(theirs, input_ids=ids, attention_mask=ids != pad)
    assert_close(gg.pretrained.load(folder, backend=backend).predict(ids), expected, 2e-5)


@pytest.mark.parametrize("case", OF_IMAGES)
def test_images(case, made, backend):
    folder, theirs = made(case)
    images = integers(256, 2, *OF_IMAGES[case][2], theirs.config.num_channels).astype(np.uint8)
    options = {"interpolate_pos_encoding": True} if case.startswith("vit") else {}
    expected = tiny.outputs_of(theirs, pixel_values=tiny.as_pixels(images), **options)
    expected = expected.transpose(0, 2, 3, 1) if expected.ndim == 4 else expected
    assert_close(gg.pretrained.load(folder, backend=backend).predict(images), expected, 2e-5)


@pytest.mark.parametrize("case", ["llama3", "yarn", "qwen2", "llama linear"])
@pytest.mark.parametrize("newer", [None, {"rope_type": "default"}])
def test_the_keys_of_older_configs(case, newer, made, tmp_path):
    name, options = OF_TEXT[case]
    theirs = tiny.checkpoint(tmp_path, name, **options)
    scaling = {key.removeprefix("rope_"): x for key, x in theirs.config.rope_parameters.items()}
    tiny.edit(tmp_path, rope_parameters=newer, layer_types=None, rope_theta=scaling.pop("theta"), rope_scaling=scaling)
    assert_same(*(gg.pretrained.load(folder).predict(tiny.token_ids()) for folder in (tmp_path, made(case)[0])))


@pytest.mark.parametrize(
    "case", ["qwen3", "mistral", "gpt2", "bert classes", "roberta classes", "resnet", "dinov2 gated"]
)
def test_a_step_of_all_weights_equals_pytorchs(case, tmp_path, backend):
    import torch

    name, options, *size = (OF_TEXT | OF_IMAGES)[case]
    rates = ("hidden_dropout_prob", "attention_probs_dropout_prob", "resid_pdrop", "embd_pdrop", "attn_pdrop")
    theirs = tiny.checkpoint(tmp_path, name, **options, **dict.fromkeys(rates, 0.0)).train()
    x = integers(256, 4, *size[0], 3) if size else tiny.token_ids(4)
    y = (
        None
        if name.endswith(("LM", "LMHeadModel"))
        else np.array([0, 1, 1, 0], np.float32 if "roberta" in case else int)
    )
    inputs = {"pixel_values": torch.tensor(tiny.as_pixels(x))} if size else {"input_ids": torch.tensor(x)}
    (model := gg.pretrained.load(tmp_path, backend=backend)).compile(gg.optimizers.SGD(0.01))
    before = [weight.numpy() for weight in model.trainable_weights]
    (loss := theirs(**inputs, labels=torch.tensor(x if y is None else y)).loss).backward()
    assert_close(model.train_on_batch(x, y), loss.item())
    torch.optim.SGD(theirs.parameters(), 0.01).step()
    theirs.save_pretrained(tmp_path)
    ours, after = (
        [new.numpy() - old for new, old in zip(one.trainable_weights, before, strict=True)]
        for one in (model, gg.pretrained.load(tmp_path))
    )
    assert_close(ours, after, 1e-4)


@pytest.mark.parametrize("modes", [["cls"], ["max", "mean"], ["mean_sqrt_len_tokens", "weightedmean", "lasttoken"]])
def test_the_pooling_of_sentence_transformers(modes, tmp_path, backend):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tiny.checkpoint(base := tmp_path / "base", "BertModel")
    tiny.add_word_pieces(base)
    steps = [modules.Transformer(str(base), max_seq_length=20), modules.Pooling(32, pooling_mode=modes)]
    theirs = SentenceTransformer(modules=steps + [modules.Normalize()] * (len(modes) == 2), device="cpu")
    theirs.save(str(tmp_path / "all"), create_model_card=False)
    texts = ["The cat sat.", "", *tiny.CORPUS]
    model = gg.pretrained.load(tmp_path / "all", truncate=True, backend=backend)
    assert_close(model.predict(texts), theirs.encode(texts))


def test_pairs_of_texts_and_an_older_vocabulary(tmp_path):
    from transformers import AutoTokenizer

    theirs = tiny.checkpoint(tmp_path, "BertForSequenceClassification")
    tiny.add_word_pieces(tmp_path)
    pairs = [("The cát sat.", "a [MASK] dog"), ("x", "the longer second text")]
    encoded = AutoTokenizer.from_pretrained(tmp_path)(
        *map(list, zip(*pairs, strict=True)), padding=True, return_tensors="np"
    )
    assert_close(gg.pretrained.load(tmp_path).predict(pairs), tiny.outputs_of(theirs, **encoded))


def test_five_steps_of_lora_equal_pefts(tmp_path, backend):
    theirs = tiny.checkpoint(tmp_path, "LlamaForCausalLM", tie_word_embeddings=True)
    losses, adapters = tiny.follow_peft(gg.pretrained.load(tmp_path, backend=backend), theirs, tiny.token_ids(3), 4)
    assert losses[0, -1] < losses[0, 0] - 0.1
    assert_close(*losses)
    assert_close(*adapters, 1e-4)
