"""Small random checkpoints, as transformers writes them. It is imported only when a test needs it."""

import json
import re

import numpy as np

from tests.helpers import integers

WORDS = 320
_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _COMMON | {"vocab_size": WORDS, "intermediate_size": 64, "max_position_embeddings": 64}
_DECODER = _TEXT | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
SIZES = {
    **dict.fromkeys(("Llama", "Mistral", "Qwen2"), _DECODER),
    "Qwen3": _DECODER | {"head_dim": 16},
    "GPT2": {
        "vocab_size": WORDS,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 64,
        "bos_token_id": 0,
        "eos_token_id": 1,
    },
    **dict.fromkeys(("Bert", "Roberta", "XLMRoberta"), _TEXT),
    "DistilBert": {"vocab_size": WORDS, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]},
    "ViT": _COMMON | {"intermediate_size": 64, "image_size": 16, "patch_size": 4},
    "Dinov2": _COMMON | {"image_size": 16, "patch_size": 4},
}
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "The cat sat on the mat, and the dog sat on the log.",
    "In 1984 there were 12 cats; it's said that they're still there.",
    "user assistant system: the sun is hot and the snow is cold",
]


def checkpoint(folder, name, dtype="float32", shard="1GB", **options):
    """Saves a model of this class with every weight at random, and returns it."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    family = next(x for x in sorted(SIZES, key=len, reverse=True) if name.startswith(x))
    config = getattr(transformers, f"{family}Config")(**SIZES[family] | options)
    torch.manual_seed(0)
    model = getattr(transformers, name)(config).eval()
    for key, x in model.state_dict().items():
        if x.is_floating_point():
            is_factor = x.ndim == 1 and key.endswith(("weight", "running_var", "lambda1"))
            spread = x[0].numel() ** -0.5 if x.ndim > 1 else 0.3
            x.copy_((torch.rand_like(x) + 0.5 if is_factor else torch.randn_like(x) * spread).to(getattr(torch, dtype)))
    frequencies = {key: x.clone() for key, x in model.named_buffers() if "inv_freq" in key}
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    model.float()
    for key, x in frequencies.items():
        model.get_buffer(key).copy_(x)
    if hasattr(config, "num_channels"):
        count = config.num_channels
        write(folder, "preprocessor_config.json", {"image_mean": MEAN[:count], "image_std": DEVIATION[:count]})
    return model


def write(folder, name, value):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(value))


def edit(folder, name="config.json", **changes):
    write(folder, name, json.loads((folder / name).read_text()) | changes)


def add_tokenizer(folder, template=TEMPLATE):
    """Byte-level BPE, as SmolLM2's."""
    import tokenizers as t

    tokenizer = t.Tokenizer(t.models.BPE())
    tokenizer.pre_tokenizer = t.pre_tokenizers.Sequence(
        [t.pre_tokenizers.Digits(True), t.pre_tokenizers.ByteLevel(False)]
    )
    tokenizer.decoder = t.decoders.ByteLevel()
    trainer = t.trainers.BpeTrainer(
        vocab_size=WORDS - 2, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False,
        initial_alphabet=t.pre_tokenizers.ByteLevel.alphabet(),
    )  # fmt: skip
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": template}
    write(folder, "tokenizer_config.json", settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return tokenizer


def add_word_pieces(folder):
    """With no tokenizer.json, as in the older checkpoints."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", ",", ".", *letters]
    (folder / "vocab.txt").write_text("\n".join([*words, *(f"##{x}" for x in letters)]) + "\n")
    write(folder, "tokenizer_config.json", {"do_lower_case": True, "tokenizer_class": "BertTokenizer"})


def token_ids(rows=2, length=27, seed=0):
    return integers(WORDS - 5, rows, length, seed=seed) + 5


def outputs_of(model, **inputs):
    import torch

    with torch.no_grad():
        result = model(**{name: torch.as_tensor(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()})
    return (torch.stack([result[0], result[1]], -1) if hasattr(result, "start_logits") else result[0]).numpy()


def as_pixels(images, mean=MEAN, deviation=DEVIATION):
    count = images.shape[-1]
    return ((images / 255 - mean[:count]) / deviation[:count]).astype(np.float32).transpose(0, 3, 1, 2)


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def perplexities(model, llama_cpp, text, folder, context, *arguments):
    """ggnet's and llama.cpp's. That cuts the text into chunks, and scores the second half of each."""
    (folder / "text.txt").write_text(text := text.strip(), "utf-8")
    command = "perplexity", *arguments, "-f", folder / "text.txt", "-c", context, "-b", context, "-t", 1
    # It sometimes exits before its logging thread has written the last lines.
    found = next(
        filter(None, (re.search(r"Final estimate: PPL = ([0-9.]+) ", llama_cpp(*command)[1]) for _ in range(9)))
    )
    ids = model.tokenizer.encode(text).ids
    chunks = np.reshape(ids[: len(ids) // context * context], (-1, context))
    if ids != model.tokenizer.encode(text, add_special_tokens=False).ids:
        chunks[:, 0] = ids[0]
    model.compile("sgd")
    targets = np.where(np.arange(1, context) > context // 2, chunks[:, 1:], -1)
    loss = model.evaluate(chunks[:, :-1], targets, batch_size=4, verbose=0)
    return np.exp(loss), float(found[1])


def follow_peft(model, theirs, ids, rank=8, steps=5, rate=0.05):
    """Trains both from the same adapters. Gives each one's losses and each one's adapters."""
    import peft
    import torch

    import ggnet as gg

    gg.lora(model, rank, 16).compile(gg.optimizers.SGD(rate, momentum=0.9))
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=rank, lora_alpha=16, target_modules="all-linear")).train()
    pairs = []
    for number, block in enumerate(theirs.base_model.model.model.layers):
        for ours, part in (("attention", block.self_attn), ("mlp", block.mlp)):
            for name, linear in ((name, x) for name, x in part.named_children() if name.endswith("_proj")):
                layer = model.get_layer(f"block_{number}/{ours}/{name}")
                pairs += [
                    (layer.lora_kernel_a, linear.lora_A["default"].weight),
                    (layer.lora_kernel_b, linear.lora_B["default"].weight),
                ]
    assert len(pairs) == len(model.trainable_weights)
    for ours, weight in pairs:
        ours.assign(weight.detach().numpy().T)
    optimizer, losses = torch.optim.SGD([weight for _, weight in pairs], rate, momentum=0.9), []
    for _ in range(steps):
        (loss := theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append((model.train_on_batch(ids), loss.item()))
    # The second factors start at zero, so they are all that has been learnt.
    return np.transpose(losses), [[x.numpy() for x, _ in pairs[1::2]], [x.detach().numpy().T for _, x in pairs[1::2]]]
