"""Data-parallel training that survives a restart: mpiexec -n 2 python examples/distributed_digits.py last.gguf

Kill it and run it again, and it goes on from the checkpoint.
"""

import os
import sys

from mpi4py import MPI
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ggnet as gg
from ggnet import layers as L

checkpoint = sys.argv[1] if len(sys.argv) > 1 else "last.gguf"
# Every rank loads all the data, and splits it alike.
images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)

if os.path.exists(checkpoint):
    model = gg.load_model(checkpoint)
    first_epoch = model.history.next_epoch
else:
    gg.utils.set_random_seed(0)
    model = gg.Sequential([gg.Input((64,)), L.Dense(128, "relu"), L.Dropout(0.2), L.Dense(10, "softmax")])
    model.compile(gg.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    first_epoch = 0

callbacks = [gg.callbacks.ModelCheckpoint(checkpoint)]
model.fit(x, y, batch_size=128, epochs=15, initial_epoch=first_epoch, callbacks=callbacks, distribute="mpi")
_, accuracy = gg.Trainer(model, 128, distribute="mpi").evaluate(x_test, y_test)
if MPI.COMM_WORLD.rank == 0:
    print(f"Test accuracy: {accuracy:.4f}")
