"""The modules that sentence-transformers puts behind an encoder."""

from ggnet import layers as L
from ggnet.base import checks
from ggnet.errors import FileFormatError
from ggnet.pretrained.blocks import Pool
from ggnet.pretrained.blueprints import Blueprint, Request
from ggnet.pretrained.configs import Config

_OLDER_KEYS = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"


def _modes(pooling: Config) -> list[str]:
    older = [
        mode for mode, key in zip(Pool.MODES, _OLDER_KEYS, strict=True) if pooling.flag(f"pooling_mode_{key}", False)
    ]
    modes = pooling("pooling_mode", older or "mean", checks.one_or_many(checks.one_of(*Pool.MODES)))
    return [modes] if isinstance(modes, str) else list(modes)


def add_pooling(plan: Blueprint, request: Request) -> bool:
    """False unless the checkpoint is one of sentence-transformers' that gives embeddings."""
    checkpoint = request.checkpoint
    where = f"modules.json of {checkpoint.name}"
    listed = Config({"modules": checkpoint.json("modules.json")}, where)
    modules = listed("modules", (), checks.sequence(lambda one: Config(one, where)))
    kinds = [one("type", check=checks.text).rpartition(".")[2] for one in modules]
    if kinds in ([], ["Transformer"]):
        return False
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise FileFormatError(f"{where} lists {kinds!r:.200}. ggnet honours a Transformer, Pooling and Normalize.")
    checkpoint.settings("config_sentence_transformers.json").require(default_prompt_name=None)
    path = f"{modules[1]('path', check=checks.text)}/config.json"
    if checkpoint.text(path) is None:
        raise FileFormatError(f"{checkpoint.name} lacks {path}, which its modules.json names.")
    plan.outputs = Pool(_modes(checkpoint.settings(path)), name="pool")(plan.outputs)
    # A new head would learn slowly from so short a vector.
    if "Normalize" in kinds and not request.head:
        plan.outputs = L.UnitNormalization(name="unit_length")(plan.outputs)
    longest = checkpoint.settings("sentence_bert_config.json")("max_seq_length", None)
    longest = longest or checkpoint.settings("tokenizer_config.json")("model_max_length", None, checks.positive)
    plan.context = int(min(filter(None, (plan.context, longest))))
    return True
