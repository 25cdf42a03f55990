"""Tiny folders as transformers writes them, with tokenizers of a few dozen tokens. Importing it would take too long."""

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from ggnet.layers.structure import quantizable, weights_by_name
from ggnet.pretrained import importing, tensors
from ggnet.pretrained.checkpoints import Folder
from tests.helpers import normal
from tests.pretrained.tiny import write

TEXT = "the cat sat"
_PIECES, _MERGES = [*"aceh st", "at", "th", "the", " c"], [("a", "t"), ("t", "h"), ("th", "e"), (" ", "c")]
_BLOCK = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 6}
_TEXT = _BLOCK | {"vocab_size": 16, "max_position_embeddings": 16}
_PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25], "rescale_factor": 0.004, "do_normalize": True}
_LABELS = {"id2label": {"0": "no", "1": "yes"}}


def _vocabulary(special, space):
    words = {text.replace(" ", space): number for number, text in enumerate([*special, *_PIECES])}
    return words, [tuple(x.replace(" ", space) for x in pair) for pair in _MERGES]


def _finish(folder, config, dtype="float32", shards=1):
    """With the tensors that ggnet asks for. The tests of the architectures hold those to transformers."""
    write(folder, "config.json", config)
    (model, plan), arrays = importing._drawn(checkpoint := Folder(folder, "tiny"), None, False, False), {}
    for number, (path, weight) in enumerate(weights_by_name(model).items()):
        stored = tensors.stored_as(plan.names, path)
        values = 0.5 * normal(
            *tensors._Source(checkpoint, stored, weight, quantizable(model).get(weight)).shape(), seed=number
        )
        arrays[stored.name] = np.abs(values, out=values, where="running_var" in stored.name).astype(dtype)
    files = ["model.safetensors"] if shards == 1 else [f"model-{number}.safetensors" for number in range(shards)]
    places = {name: files[number % shards] for number, name in enumerate(arrays)}
    for file in files:
        save_file({name: x for name, x in arrays.items() if places[name] == file}, folder / file)
    if shards > 1:
        write(folder, "model.safetensors.index.json", {"metadata": {"total_size": 1}, "weight_map": places})
    return folder


def llama(folder, is_byte_level=True, shards=2, **options):
    if is_byte_level:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(*_vocabulary(["<unk>", "<s>", "</s>"], "Ġ")))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
    else:
        words, merges = _vocabulary(["<unk>", "<s>", "</s>"], "▁")
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, merges, unk_token="<unk>", byte_fallback=True))
        tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    write(
        folder,
        "tokenizer_config.json",
        {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template},
    )
    write(folder, "generation_config.json", {"eos_token_id": [2], "bos_token_id": 1})
    rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0, "original_max_position_embeddings": 8}
    config = _TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 1}
    config |= {"rms_norm_eps": 1e-5, "hidden_act": "silu", "tie_word_embeddings": True, "rope_parameters": rope}
    return _finish(folder, config | options, shards=shards)


def gpt2(folder):
    words, merges = _vocabulary(["<|endoftext|>"], "Ġ")
    write(folder, "vocab.json", words)
    write(folder, "added_tokens.json", {"<pad>": len(words)})
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, merges)]), "utf-8")
    sizes = {"vocab_size": 16, "n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 16, "resid_pdrop": 0.1}
    return _finish(folder, sizes | {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "float16")


def bert(folder):
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncat\ns\n##at\n")
    write(folder, "tokenizer_config.json", {"do_lower_case": True, "model_max_length": 12})
    write(folder, "special_tokens_map.json", {"unk_token": "[UNK]", "pad_token": "[PAD]"})
    write(folder, "modules.json", [{"type": f"models.{x}", "path": f"1_{x}"} for x in ("Transformer", "Pooling")])
    write(folder, "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    config = _TEXT | {"model_type": "bert", "architectures": ["BertModel"], "type_vocab_size": 2, "pad_token_id": 0}
    return _finish(folder, config | {"layer_norm_eps": 1e-12}, ml_dtypes.bfloat16)


def resnet(folder):
    write(folder, "preprocessor_config.json", _PIXELS)
    config = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic", "num_channels": 3}
    return _finish(
        folder, config | _LABELS | {"model_type": "resnet", "architectures": ["ResNetForImageClassification"]}
    )


def vit(folder):
    write(folder, "preprocessor_config.json", _PIXELS)
    config = _BLOCK | _LABELS | {"image_size": 8, "patch_size": 4, "qkv_bias": True}
    return _finish(folder, config | {"model_type": "vit", "architectures": ["ViTForImageClassification"]})
