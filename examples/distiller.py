"""A small network learns from a larger one's probabilities: a model with its own `call` and `compute_loss`."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ggnet as gg
from ggnet import layers as L
from ggnet import ops


class Distiller(gg.Model):
    def __init__(self, student, teacher, temperature=4.0, **kwargs):
        super().__init__(**kwargs)
        self.student, self.teacher, self.temperature = student, teacher, temperature
        teacher.trainable = False

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        ours, theirs = (ops.log_softmax(logits / self.temperature) for logits in (y_pred, self.teacher(x)))
        return self.temperature**2 * ops.mean(ops.sum(ops.exp(theirs) * (theirs - ours), axis=1))


def network(*widths):
    model = gg.Sequential([gg.Input((64,)), *(L.Dense(width, "relu") for width in widths), L.Dense(10)])
    model.compile(gg.optimizers.Adam(3e-3), gg.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


if __name__ == "__main__":
    gg.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
    teacher, student = network(256, 256), network(16)
    teacher.fit(x, y, epochs=30, verbose=0)
    before = np.mean(student.predict_classes(x_test) == y_test)

    # The student never sees a label.
    distiller = Distiller(student, teacher)
    distiller.compile(gg.optimizers.Adam(5e-3))
    distiller.fit(x, epochs=60, verbose=0)

    print(f"Teacher's test accuracy: {np.mean(teacher.predict_classes(x_test) == y_test):.3f}")
    print(f"Student's, before: {before:.3f}")
    print(f"Student's, after: {np.mean(student.predict_classes(x_test) == y_test):.3f}")
