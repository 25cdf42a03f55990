"""Train a model on Vulkan, and then compare each layer's output and gradients with the CPU's."""

import sys

import numpy as np

import ggnet as gg
from ggnet import layers as L

gg.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(128, 8, 8, 2))
y = x[..., 0].mean((1, 2)) > 0

model = (
    gg.Sequential([gg.Input((8, 8, 2))])
    >> L.Conv2D(8, 3, activation="tanh")
    >> L.BatchNormalization()
    >> L.AveragePooling2D(2)
    >> L.Reshape((9, 8))
    >> L.TransformerBlock(num_heads=2, dropout=0.1)
    >> L.GRU(8)
    >> L.Dense(1, "sigmoid")
)
try:
    model.compile(gg.optimizers.SGD(0.05, momentum=0.9), "binary_crossentropy", backend="vulkan")
except gg.errors.BackendError as error:
    sys.exit(str(error))
model.fit(x, y, epochs=3, verbose=0)

device = gg.devices().set_index("backend").loc[model.backend]
print(f"Comparing the CPU with {device['name']} ({device['driver']})")
table = gg.parity(model, x, y)
print(table.to_string())
for kind in ("output", "input gradient", "gradient", "update"):
    print(f"Largest error in any {kind}: {table['error'][table['quantity'].str.endswith(kind)].max():.1e}")
if first := table.attrs["first"]:
    sys.exit(f"The first layer to diverge is {first}.")
