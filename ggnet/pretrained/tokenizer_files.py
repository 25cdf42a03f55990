"""What a checkpoint says about its tokens."""

from typing import Any

from ggnet.base import checks
from ggnet.formats.blame import making_sense_of
from ggnet.pretrained.checkpoints import Checkpoint
from ggnet.pretrained.configs import Config
from ggnet.pretrained.extras import package
from ggnet.pretrained.tokens import parsed_tokenizer, require_dense_ids

_BERT = {"unk_token": "[UNK]", "sep_token": "[SEP]", "cls_token": "[CLS]", "pad_token": "[PAD]", "mask_token": "[MASK]"}
_USUAL = {
    "bert": _BERT,
    "distilbert": _BERT,
    "gpt2": dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>"),
    "roberta": {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"},
}
_ids = checks.one_or_many(checks.integer())


def _from_vocabulary(checkpoint: Checkpoint, settings: Config, special: dict[str, str]) -> Any:
    """For the older checkpoints, which have no tokenizer.json."""
    kind, tokenizers = checkpoint.config.values["model_type"], package("tokenizers")
    if kind.endswith("bert") and (text := checkpoint.text("vocab.txt")):
        words = {word: number for number, word in enumerate(text.removesuffix("\n").split("\n"))}
        return tokenizers.BertWordPieceTokenizer(
            words,
            lowercase=settings.flag("do_lower_case", True),
            strip_accents=settings("strip_accents", None, checks.flag),
            handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
            **{name: special[name] for name in _BERT},
        )
    if kind not in ("gpt2", "roberta") or not (text := checkpoint.text("merges.txt")):
        return None
    merges = [tuple(line.split(" ")) for line in text.split("\n") if line and not line.startswith("#version")]
    words = checkpoint.json("vocab.json")
    tokenizer = tokenizers.ByteLevelBPETokenizer(
        words, merges, add_prefix_space=settings.flag("add_prefix_space", False)
    )
    tokenizer.add_special_tokens([text for text in special.values() if text in words])
    if kind == "roberta":
        tokenizer.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True)] * ("<mask>" in words))
        ends = [(special[name], words[special[name]]) for name in ("sep_token", "cls_token")]
        tokenizer.post_processor = tokenizers.processors.RobertaProcessing(*ends, add_prefix_space=False)
    return tokenizer


def _definition(checkpoint: Checkpoint, settings: Config, special: dict[str, str]) -> str | None:
    if text := checkpoint.text("tokenizer.json"):
        return text
    if not any(map(checkpoint.text, ("vocab.txt", "merges.txt"))):
        return None
    with making_sense_of(checkpoint.name, "vocabulary"):
        if (tokenizer := _from_vocabulary(checkpoint, settings, special)) is None:
            return None
        require_dense_ids(tokenizer)
        added = checkpoint.settings("added_tokens.json").values
        tokenizer.add_tokens(
            [text for text in sorted(added, key=added.__getitem__) if tokenizer.token_to_id(text) is None]
        )
        return str(tokenizer.to_str())


def _template(checkpoint: Checkpoint, settings: Config) -> str | None:
    given = checkpoint.text("chat_template.jinja") or settings.values.get("chat_template")
    if isinstance(given, list):
        given = next(
            (one.get("template") for one in given if isinstance(one, dict) and one.get("name") == "default"), None
        )
    return given if isinstance(given, str) and given else None


def token_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The arguments of `Tokens` that a checkpoint gives, and the id of its `separator`."""
    config, settings = checkpoint.config, checkpoint.settings("tokenizer_config.json")
    kind = config.values["model_type"].removeprefix("xlm-")
    given = {**_USUAL.get(kind, {}), **checkpoint.settings("special_tokens_map.json").values, **settings.values}
    texts = {
        name: x.get("content") if isinstance(x, dict) else x for name, x in given.items() if name.endswith("_token")
    }
    special = {name: text for name, text in texts.items() if isinstance(text, str)}
    definition = _definition(checkpoint, settings, special)
    tokenizer = definition and parsed_tokenizer(definition, checkpoint.name)
    generation = checkpoint.settings("generation_config.json")

    def ids(name: str) -> list[int]:
        found = [tokenizer.token_to_id(special[f"{name}_token"])] if tokenizer and f"{name}_token" in special else []
        for place in (config, generation):
            listed = place(f"{name}_token_id", (), _ids)
            found += [listed] if isinstance(listed, int) else listed
        return list(dict.fromkeys(x for x in found if x is not None and 0 <= x < config("vocab_size")))

    usual_pad = {"bert": [0], "distilbert": [0], "roberta": [1]}.get(kind, ids("eos"))
    return {
        "definition": definition,
        "template": _template(checkpoint, settings),
        "special": special,
        "pad": next(iter(ids("pad") + usual_pad), None),
        "start": next(iter(ids("bos")), None),
        "stops": ids("eos"),
        "separator": next(iter(ids("sep")), None),
        "lowers": checkpoint.settings("sentence_bert_config.json").flag("do_lower_case", False),
    }
