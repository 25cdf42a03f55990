"""Detect a voice in noise with Conv1D and GRU, prune the model, export it as C, and run that frame by frame.

The data is made up: band energies of drifting noise, with bursts of a weak voice. It needs a C compiler, `cc`.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

import ggnet as gg
from ggnet import layers as L

BANDS, FRAMES = 16, 60
random = np.random.default_rng(0)


def recordings(count, frames):
    is_voice = (random.random((count, frames, 1)) < 0.05).cumsum(1) % 2
    pitch = random.uniform(3, 5, (count, 1, 1))
    harmonics = 1 + np.cos(2 * np.pi * np.arange(BANDS) / pitch)
    noise = random.normal(0, 1, (count, frames, BANDS)) + random.normal(0, 0.05, (count, frames, 1)).cumsum(1)
    return (noise + 0.6 * is_voice * harmonics).astype(np.float32), is_voice


def accuracy(probabilities):
    return np.mean((probabilities.ravel() > 0.5) == y_test.ravel())


(x, y), (x_test, y_test) = recordings(1024, FRAMES), recordings(200, FRAMES)
baseline = LogisticRegression().fit(x.reshape(-1, BANDS), y.ravel())
print("Share of test frames that are right")
print(f"Baseline, logistic regression: {accuracy(baseline.predict(x_test.reshape(-1, BANDS))):.3f}")

gg.utils.set_random_seed(0)
model = gg.Sequential(
    [
        gg.Input((None, BANDS)),
        L.Conv1D(32, 3, padding="causal", activation="tanh", name="conv"),
        L.GRU(48, return_sequences=True, name="gru"),
        L.Dense(1, "sigmoid", name="voice"),
    ]
)
model.compile(gg.optimizers.Adam(0.005), "binary_crossentropy")
model.fit(x, y, epochs=5, verbose=0)
print(f"Dense: {accuracy(model.predict(x_test)):.3f}")
model.fit(x, y, epochs=10, verbose=0, callbacks=[gg.callbacks.BlockPruning(0.25)])
wanted = model.predict(x_test)
print(f"Pruned: {accuracy(wanted):.3f}")

with tempfile.TemporaryDirectory() as folder:
    dense = gg.export_c(model, folder, "vad")
    report = gg.export_c(model, folder, "vad", quantize=True, sparse=True)
    program, main = Path(folder, "vad"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-std=c99", "-O2", "-I", folder, main, f"{program}.c", "-lm", "-o", program], check=True)
    got = np.array([subprocess.check_output([program], input=one.tobytes()).split() for one in x_test], float)

print(f"Pruned, int8, in C: {accuracy(got):.3f}")
print(f"Largest difference between C and predict: {np.abs(got - wanted[..., 0]).max():.4f}")
print(f"Bytes, dense floats: {dense['bytes'].sum()}")
print(f"Bytes, pruned and int8: {report['bytes'].sum()}")
print(report.to_string(index=False))
