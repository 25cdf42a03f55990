"""A tokenizer in llama.cpp's metadata and back: byte-level BPE ("gpt2"), or SentencePiece's BPE ("llama")."""

import json
import re
from typing import Any

import numpy as np

from ggnet.base import checks
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError
from ggnet.formats.blame import making_sense_of
from ggnet.pretrained.configs import Config
from ggnet.pretrained.extras import package
from ggnet.pretrained.tokens import Tokens

_NORMAL, _UNKNOWN, _CONTROL, _ADDED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
#: By llama.cpp's name for it: how a text is cut before BPE. "bytes" is the pattern of GPT-2.
_SPLITS = {
    "gpt-2": ["bytes"],
    "smollm": ["digits", "bytes"],
    "llama-bpe": [_WORDS % r"\p{N}{1,3}"],
    "qwen2": [_WORDS % r"\p{N}"],
}
_SAME_AS = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "falcon3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
_SPECIAL = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
#: llama.cpp stops at these, whatever the metadata says.
_ENDS = "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"


def _splits_of(step: Any) -> list[str]:
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            return [split for one in steps for split in _splits_of(one)]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["bytes"] * step.get("use_regex", True)
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return [pattern]
    return ["unknown"]


def metadata_of(tokens: Tokens, count: int) -> dict[str, Any]:
    """For a model with `count` rows in its embedding."""
    if tokens.definition is None:
        return {"tokenizer.ggml.model": "none"}
    tokenizer = tokens.tokenizer()
    whole = json.loads(tokenizer.to_str())
    bpe, added = whole["model"], {one["id"]: one["special"] for one in whole["added_tokens"]}
    pre = next((name for name, splits in _SPLITS.items() if splits == _splits_of(whole["pre_tokenizer"])), None)
    if bpe["type"] != "BPE" or not (pre or bpe["byte_fallback"]) or tokenizer.get_vocab_size() > count:
        raise ArgumentError(
            f"export_gguf: the tokenizer is none of {', '.join(_SPLITS)} and SentencePiece's BPE, or has more tokens "
            "than the model. llama.cpp would cut texts differently."
        )
    texts = [tokenizer.id_to_token(number) for number in range(count)]

    def kind(number: int, text: str | None) -> int:
        if text is None or (not pre and text == bpe["unk_token"]):
            return _UNUSED if text is None else _UNKNOWN
        if not pre and re.fullmatch("<0x[0-9A-F]{2}>", text):
            return _BYTE
        return _NORMAL if number not in added else _CONTROL if added[number] else _ADDED

    values: dict[str, Any] = {
        "model": "gpt2" if pre else "llama",
        "pre": pre or "default",
        "tokens": [f"[PAD{number}]" if text is None else text for number, text in enumerate(texts)],
        "token_type": np.array([kind(*pair) for pair in enumerate(texts)], np.int32),
        "add_bos_token": tokenizer.encode("a").ids[0] == tokens.start,
        "add_eos_token": tokenizer.encode("a").ids[-1] in tokens.stops,
    }
    if pre:
        values["merges"] = [" ".join(pair) for pair in bpe["merges"]]
    else:
        # llama.cpp joins the pair whose result has the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
        values["scores"] = -np.array([ranks.get(text, len(bpe["merges"])) for text in texts], np.float32)
        values["add_space_prefix"] = tokenizer.encode("a", add_special_tokens=False).tokens[0][0] == _SPACE
    ids = zip(("bos", "padding", "eos", "eot", "eom"), (tokens.start, tokens.pad, *tokens.stops), strict=False)
    values |= {f"{name}_token_id": number for name, number in ids if number is not None}
    template = {"tokenizer.chat_template": tokens.template} if tokens.template else {}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | template


def _byte_level(texts: list[str], merges: list[str], pre: str) -> Any:
    tokenizers = package("tokenizers")
    steps, pairs = tokenizers.pre_tokenizers, [tuple(merge.split(" ")) for merge in merges]
    words = {text: number for number, text in enumerate(texts)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, pairs, ignore_merges=pre == "llama-bpe"))
    cuts = [
        steps.Digits(True) if split == "digits" else steps.Split(tokenizers.Regex(split), "isolated")
        for split in _SPLITS[pre]
        if split != "bytes"
    ]
    last = steps.ByteLevel(add_prefix_space=False, use_regex="bytes" in _SPLITS[pre])
    tokenizer.pre_tokenizer, tokenizer.decoder = steps.Sequence([*cuts, last]), tokenizers.decoders.ByteLevel()
    return tokenizer


def _sentence_piece(texts: list[str], scores: Any, unknown: str | None, has_prefix: bool) -> Any:
    tokenizers, words = package("tokenizers"), {text: number for number, text in enumerate(texts)}
    ranked = (texts[number] for number in np.argsort(-np.asarray(scores), kind="stable"))
    pairs = [(x[:n], x[n:]) for x in ranked for n in range(1, len(x)) if x[:n] in words and x[n:] in words]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, pairs, unk_token=unknown, byte_fallback=True))
    into, back = tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = into.Sequence([*[into.Prepend(_SPACE)] * has_prefix, into.Replace(" ", _SPACE)])
    tokenizer.decoder = back.Sequence(
        [back.Replace(_SPACE, " "), back.ByteFallback(), back.Fuse(), back.Strip(" ", int(has_prefix))]
    )
    return tokenizer


def as_files(metadata: Config) -> dict[str, str]:
    """The files that a checkpoint of transformers would have for the same tokenizer."""
    own = Config({key.removeprefix("tokenizer.ggml."): x for key, x in metadata.values.items()}, metadata.where)
    model, pre = own("model", "none", checks.text), own("pre", "default", checks.text)
    if model != "llama" and (model != "gpt2" or (pre := _SAME_AS.get(pre, pre)) not in _SPLITS):
        if model not in ("none", "no_vocab"):
            warn(f"{own.where} has the tokenizer {model!r:.50} ({pre!r:.50}), which ggnet lacks. Give it ids.")
        return {}
    tokenizers, texts = package("tokenizers"), own("tokens", check=checks.instance_of(list, "a list"))
    an_id = checks.integer(0, len(texts) - 1)
    special = {
        f"{name}_token": texts[n]
        for name, key in _SPECIAL.items()
        if (n := own(f"{key}_token_id", None, an_id)) is not None
    }
    starts = own.flag("add_bos_token", model == "llama" or pre == "llama-bpe") and "bos_token" in special
    with making_sense_of(own.where, "tokenizer"):
        if model == "llama":
            kinds = dict(zip(own.values["token_type"].tolist(), texts, strict=True))
            tokenizer = _sentence_piece(
                texts, own.values["scores"], kinds.get(_UNKNOWN), own.flag("add_space_prefix", True)
            )
        else:
            tokenizer = _byte_level(texts, own.values["merges"], pre)
        tokenizer.add_tokens([
            tokenizers.AddedToken(text, special=bool(kind != _ADDED), normalized=False)
            for text, kind in zip(texts, own.values["token_type"], strict=True)
            if kind in (_UNKNOWN, _CONTROL, _ADDED)
        ])  # fmt: skip
        if starts:
            first = {"id": "bos", "ids": [own.values["bos_token_id"]], "tokens": [special["bos_token"]]}
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing("bos $A", "bos $A $B:1", [first])
    ends = [*(own(f"{name}_token_id", None, an_id) for name in ("eot", "eom")), *map(tokenizer.token_to_id, _ENDS)]
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(special | {"chat_template": own("tokenizer.chat_template", None, str)}),
        "generation_config.json": json.dumps({"eos_token_id": [number for number in ends if number is not None]}),
    }
