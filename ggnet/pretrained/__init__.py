"""Pretrained models from the Hugging Face hub, a folder or a file of llama.cpp's."""

from ggnet.pretrained.importing import load
from ggnet.pretrained.kinds import LanguageModel, Pretrained
from ggnet.pretrained.llama_export import export_gguf

__all__ = ["LanguageModel", "Pretrained", "export_gguf", "load"]
