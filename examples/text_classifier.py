"""Fits a text classifier on a pretrained encoder: from which module of Python's library is this docstring?

The texts come with Python, so only the model is downloaded.
"""

import importlib
import inspect

from sklearn.model_selection import train_test_split

import ggnet as gg

MODULES = ["argparse", "decimal", "logging", "statistics", "tarfile", "threading"]


def summaries(module):
    """The first 16 words of the docstring of each of its functions, classes and methods."""
    members = [x for x in vars(module).values() if getattr(x, "__module__", "") == module.__name__]
    members += [x for owner in members if inspect.isclass(owner) for x in vars(owner).values() if callable(x)]
    return {" ".join(x.__doc__.split()[:16]) for x in members if isinstance(x.__doc__, str)}


# A batch is padded to its longest text, so a few long ones would take most of the time.
pairs = sorted((text, name) for name in MODULES for text in summaries(importlib.import_module(name)))
texts, labels = zip(*pairs, strict=True)
texts, test_texts, labels, test_labels = train_test_split(texts, labels, stratify=labels, random_state=0)

gg.utils.set_random_seed(0)
model = gg.lora(gg.pretrained.load("sentence-transformers/all-MiniLM-L6-v2", head=MODULES, remat=False))
model.compile(gg.optimizers.AdamW(2e-3), metrics=["accuracy"])
model.fit(texts, labels, batch_size=16, epochs=3)

print("Baseline, the commonest module", max(map(test_labels.count, MODULES)) / len(test_labels))
print("Test accuracy", model.evaluate(test_texts, test_labels, verbose=0)[1])
for text in ("Wait until the lock is free.", "Unpack the archive into a folder."):
    print(text, "->", model.labels[model.predict_classes(text)[0]])
