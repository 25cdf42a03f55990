"""The packages of the `pretrained` extra, which load on first use."""

import importlib
from typing import Any

from ggnet.errors import MissingExtraError


def package(name: str) -> Any:
    try:
        module = importlib.import_module(name)
    except ImportError:
        raise MissingExtraError(
            f"This needs {name.partition('.')[0]}. Install all that pretrained models need: "
            "pip install huggingface_hub jinja2 ml_dtypes safetensors 'tokenizers<1'"
        ) from None
    if name == "tokenizers" and not module.__version__.startswith("0."):
        raise MissingExtraError(
            f"tokenizers {module.__version__} has another interface than ggnet uses. Run: pip install 'tokenizers<1'"
        )
    return module
