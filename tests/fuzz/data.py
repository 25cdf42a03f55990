"""The data of the scripts."""

import numpy as np

from ggnet.base import tree

VOCABULARY = 7
WORDS = "ant", "bee", "cat", "dog", "élan", "fox"
#: Float32 would make one of each pair of neighbours.
INTEGERS = 0, -5, 2**24, 2**24 + 1, 2**40, 2**40 + 1
#: What the layers on the host get, by its kind.
TOKENS = {"words": WORDS, "keys": INTEGERS, "texts": ("Ant, bee!", "fox", "cat  dog cat élan ant owl", "DOG's bee")}
_EDGES = 0, 1, -1, 2**24 + 1, -(2**24) - 1, 2**31 - 1, 1 - 2**31, 65535, 65536


def token_numbers(kind, shape, seed):
    return np.random.default_rng(seed).integers(0, len(TOKENS[kind]), shape)


def values(kind, shape, seed):
    """`shape` is an input's or an output's."""
    generator = np.random.default_rng(seed)
    if kind in TOKENS:
        return np.array(TOKENS[kind])[token_numbers(kind, shape, seed)]
    if kind == "ids":
        return generator.integers(0, VOCABULARY, shape)
    if kind == "int32":
        any_size = generator.integers(1 - 2**31, 2**31, shape) >> generator.choice([0, 0, 6, 16, 28], shape)
        return np.where(generator.random(shape) < 0.2, generator.choice(_EDGES, shape), any_size).astype(np.int32)
    if kind in ("labels", "one-hot"):
        labels = generator.integers(0, shape[-1], shape[:-1])
        return labels if kind == "labels" else np.eye(shape[-1])[labels]
    if kind in ("binary", "weights"):
        return generator.integers(0, 2 if kind == "binary" else 4, shape)
    x = generator.normal(size=shape).astype(np.float32)
    if kind == "bool":
        return x > 0
    return x * (generator.random((*shape[:-1], 1)) < 0.7) if kind == "padded" else x


def predicted_shape(model, x, index):
    return tree.leaves(model.predict(x, verbose=0))[index].shape
