"""A model keeps the noise that it was saved with."""

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.errors import FileFormatError
from ggnet.networks.runtime import runtime_of
from tests.helpers import assert_close, assert_same, mlp, normal, state_of


class Noisy(L.Layer):
    def call(self, x):
        return x * gg.random.uniform(x.shape, seed=7)


def saved_with(edition, model, path):
    runtime_of(model).random.edition = edition
    model.save(path)
    return gg.load_model(path, {"Noisy": Noisy})


def test_the_first_edition_gives_the_values_of_release_0_1_0(backend, tmp_path):
    x = gg.Input((3,))
    model = gg.Model(x, [noisy := Noisy()(x), L.Dropout(0.4, seed=7)(noisy, training=True)])
    uniform, dropped = saved_with(1, model, tmp_path / "m.gguf").to(backend).predict(np.ones((2, 3)))
    assert (uniform * 2**24).tolist() == [[589331, 7294313, 13884525], [6344621, 451513, 5536231]]
    assert_close(dropped * 0.6, uniform * [1, 1, 0])


def test_a_trainer_takes_on_the_noise_of_the_snapshot_that_it_restores(backend, tmp_path):
    x, y = normal(8, 6), normal(8, 3)
    old = saved_with(1, mlp(L.Dropout(0.5)), tmp_path / "m.gguf").to(backend)
    trainer = gg.Trainer(mlp(L.Dropout(0.5), backend=backend))
    trainer.step(x, y)
    trainer.restore(old)
    assert trainer.step(x, y) == gg.Trainer(old).step(x, y)
    assert_same(state_of(trainer.model), state_of(old))


def test_an_unknown_edition_is_refused(tmp_path):
    with pytest.raises(FileFormatError, match="edition 3"):
        saved_with(3, mlp(), tmp_path / "m.gguf")
