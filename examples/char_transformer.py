"""A character-level transformer, trained on a text file or on Python's own documentation topics."""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import ggnet as gg
from ggnet import layers as L

CONTEXT, BATCH = 64, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=Path)
parser.add_argument("--epochs", type=int, default=8)
options = parser.parse_args()
text = options.file.read_text("utf-8-sig", "replace") if options.file else "\n".join(topics.values())
# Python's topics repeat one another, which would put training text into the test.
text = " ".join(" ".join(dict.fromkeys(line.strip() for line in text.splitlines())).split())
if len(text) < 20 * CONTEXT:
    sys.exit(f"The text needs at least {20 * CONTEXT} characters, not counting repeated lines.")

gg.utils.set_random_seed(0)
alphabet, ids = np.unique(list(text), return_inverse=True)
split = int(0.9 * len(ids))
train = np.lib.stride_tricks.sliding_window_view(ids[:split], CONTEXT + 1)[:: CONTEXT // 2]
test = np.lib.stride_tricks.sliding_window_view(ids[split:], CONTEXT + 1)[::CONTEXT]

model = (
    gg.Sequential([gg.Input((None,))])
    >> L.Embedding(len(alphabet), 64)
    >> L.TransformerBlock(num_heads=4, causal=True, rope=True)
    >> L.TransformerBlock(num_heads=4, causal=True, rope=True)
    >> L.RMSNormalization()
    >> L.Dense(len(alphabet), "softmax")
)
steps = options.epochs * -(-len(train) // BATCH)
schedule = gg.optimizers.schedules.CosineDecay(0, steps, warmup_target=0.005, warmup_steps=steps // 20)
model.compile(gg.optimizers.AdamW(schedule, 0.1, global_clipnorm=1), "sparse_categorical_crossentropy")
model.fit(train[:, :-1], train[:, 1:], BATCH, options.epochs)

pairs = np.full((len(alphabet), len(alphabet)), 0.1)
np.add.at(pairs, (ids[: split - 1], ids[1:split]), 1)
bigram = -np.log2(pairs / pairs.sum(1, keepdims=True))[test[:, :-1], test[:, 1:]].mean()
print("Bits per character on the last tenth")
print(f"Transformer: {model.evaluate(test[:, :-1], test[:, 1:], verbose=0) / np.log(2):.3f}")
print(f"Baseline, pairs of characters: {bigram:.3f}")

stream, sample, generator = model.stream(), list(test[0, : CONTEXT // 2]), np.random.default_rng(0)
for _ in range(200):
    # The model never trained on more than CONTEXT characters, so a full stream starts again from its second half.
    if stream.position == CONTEXT:
        stream.reset()
    chunk = sample[-1:] if stream.position else sample[-CONTEXT // 2 :]
    chances = stream.feed([chunk])[0, -1].astype(float) ** 2
    sample.append(generator.choice(len(alphabet), p=chances / chances.sum()))
print("Sample:", "".join(alphabet[sample]))
