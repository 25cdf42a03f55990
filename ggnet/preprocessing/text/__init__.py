"""The word tools of `tensorflow.keras`. Unlike `layers.TextVectorization`, they are no part of a model or its file."""

from ggnet.base import later
from ggnet.preprocessing.tokenizing import Tokenizer, hashing_trick, one_hot, text_to_word_sequence, tokenizer_from_json

__all__ = ["Tokenizer", "hashing_trick", "one_hot", "text_to_word_sequence", "tokenizer_from_json"]

later.serve(globals())
