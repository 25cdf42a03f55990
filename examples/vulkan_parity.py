"""Train one model on the CPU and on Vulkan, from the same start, and print how far the two differ."""

import copy
import sys

import numpy as np

import ggnet as gg
from ggnet import layers as L


def difference(ours, theirs):
    a, b = (np.concatenate([np.ravel(array) for array in arrays]) for arrays in (ours, theirs))
    return np.abs(a - b).max() / np.abs(b).max()


gg.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(128, 8, 8, 2))
y = x[..., 0].mean((1, 2)) > 0

cpu = (
    gg.Sequential([gg.Input((8, 8, 2))])
    >> L.Conv2D(8, 3, activation="tanh")
    >> L.BatchNormalization()
    >> L.AveragePooling2D(2)
    >> L.Reshape((9, 8))
    >> L.TransformerBlock(num_heads=2, dropout=0.1)
    >> L.GRU(8)
    >> L.Dense(1, "sigmoid")
)
cpu.compile(gg.optimizers.SGD(0.05, momentum=0.9), "binary_crossentropy", backend="cpu")
try:
    gpu = copy.deepcopy(cpu).to("vulkan")
except gg.errors.BackendError as error:
    sys.exit(str(error))

print(f"Comparing cpu with {gpu.backend} ({gg.devices().set_index('backend').loc[gpu.backend, 'name']})")
print(f"gradients    {difference(*(gg.Trainer(model).gradients(x, y).values() for model in (gpu, cpu))):.1e}")
losses = [model.fit(x, y, epochs=3, verbose=0).history["loss"] for model in (gpu, cpu)]
print(f"losses       {difference(*losses):.1e}")
print(f"weights      {difference(gpu.get_weights(), cpu.get_weights()):.1e}")
print(f"predictions  {difference(gpu.predict(x), cpu.predict(x)):.1e}")
