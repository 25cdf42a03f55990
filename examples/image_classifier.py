"""Fits an image classifier on a pretrained base: DINOv2 learns scikit-learn's digits from 200 of them."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ggnet as gg

digits = load_digits()
# Colour images from 0 to 255, of 4 x 4 patches. The model normalises them.
images = gg.ops.image.resize(digits.images[..., None] * (255 / 16), (56, 56)).repeat(3, -1)
x, x_test, y, y_test = train_test_split(
    np.asarray(images), digits.target, train_size=200, test_size=300, random_state=0
)

gg.utils.set_random_seed(0)
model = gg.pretrained.load("facebook/dinov2-small", head=10, remat=False)

# First the new head alone, so that its random start does not disturb the base.
model.freeze().unfreeze("head")
model.compile(gg.optimizers.AdamW(3e-3), metrics=["accuracy"])
model.fit(x, y, batch_size=20, epochs=4)
print("With the head alone", model.evaluate(x_test, y_test, verbose=0)[1])

gg.lora(model, rank=8, alpha=16)
model.compile(gg.optimizers.AdamW(gg.optimizers.schedules.CosineDecay(5e-4, 80)), metrics=["accuracy"])
model.fit(x, y, batch_size=20, epochs=8)
print("Test accuracy", model.evaluate(x_test, y_test, verbose=0)[1])
