"""`Model` and its kinds, and what every caller gets from the one `Function`."""

import copy
import gc
import importlib
import pickle
import pkgutil
import sys
import weakref

import numpy as np
import pytest

import ggnet as gg
from ggnet import layers as L
from ggnet.backend import scratch
from ggnet.base import moved
from ggnet.base.watching import Watched, is_built_in
from ggnet.layers.symbolic import Spec, symbol_of
from ggnet.models.functional import Functional
from ggnet.networks import prediction
from ggnet.networks.topology import Signature
from tests.helpers import assert_close, assert_same, mlp, normal


class Drawn(gg.Model):
    def __init__(self, units):
        x = gg.Input((6,))
        super().__init__(x, L.Dense(units)(x))


class Wider(Drawn):
    def __init__(self):
        super().__init__(9)


def test_a_model_without_its_own_call_is_functional():
    x = gg.Input((6,))
    plain = gg.Model(x, L.Dense(2)(x))
    assert (type(plain), plain.name.partition("_")[0]) == (Functional, "model")
    assert repr(plain).startswith("<Model 'model")
    for model in (plain, Wider(), Drawn(2), mlp()):
        twin = pickle.loads(pickle.dumps(model))
        assert isinstance(model, Functional) and isinstance(model, gg.Model) and type(twin) is type(model)
        assert_same(twin.predict(normal(3, 6)), model.predict(normal(3, 6)))


def test_symbols_pickle_and_need_only_what_the_first_release_gave_them():
    x = gg.Input((6,))
    y = L.Dense(2)(x)
    model, (first, last) = gg.Model(x, y), pickle.loads(pickle.dumps((x, y)))
    assert (set(vars(first)), set(vars(first.call))) == (
        {"call", "index", "spec", "shape"},
        {"layer", "args", "kwargs", "specs"},
    )
    assert_same(gg.Model(first, last).predict(normal(3, 6)), model.predict(normal(3, 6)))


def test_training_needs_no_graph_of_layers():
    """All that `fit`, `evaluate` and `predict` ask of a model is its `call` and its signature."""

    class NoGraph(gg.Model):
        _io_signature = Signature()

        def __init__(self, hidden, head):
            super(gg.Model, self).__init__()
            self.hidden, self.head, self.built, ends = hidden, head, True, self._io_signature
            ends.inputs, ends.outputs, ends.input_names, ends.output_names = 0, 0, ["x"], ["y"]
            ends.set_specs(*(symbol_of(Spec((None, width)), self) for width in (6, 3)))

        def call(self, inputs):
            return self.head(self.hidden(inputs))

    chain, x, y = mlp(), normal(40, 6), normal(40, 3)
    other = NoGraph(*copy.deepcopy(chain.layers))
    other.compile("adam", "mse")
    assert not isinstance(other, Functional)
    results = [
        [
            model.fit(x, y, 8, shuffle=False, verbose=0).history["loss"],
            model.evaluate(x, y, verbose=0),
            model.predict(x),
        ]
        for model in (chain, other)
    ]
    assert_same(*results)


def test_adding_a_layer_takes_the_same_work_however_many_there_are():
    def calls_to_add(model):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            model.add(L.Dense(2))
        finally:
            sys.setprofile(None)
        return len(events)

    model = gg.Sequential([gg.Input((2,)), L.Dense(2), L.Dense(2)])
    early = calls_to_add(model)
    for _ in range(2000):
        model.add(L.Identity())
    assert min(calls_to_add(model) for _ in range(3)) < 1.2 * early
    assert model.predict(normal(1, 2)).shape == (1, 2)


def test_a_mask_lasts_from_one_call_on_arrays_to_the_next():
    embedding, pool = L.Embedding(3, 1, mask_zero=True), L.GlobalAveragePooling1D()
    embedding.build()
    embedding.set_weights([[[7], [1], [1]]])
    vectors = embedding([[1, 0, 0]])
    assert isinstance(vectors, np.ndarray)
    assert pool(vectors).tolist() == pool(L.Dropout(0.5)(vectors)).tolist() == [[1]]
    assert gg.Sequential([pool])(gg.Sequential([embedding])([[1, 0, 0]])).tolist() == [[1]]
    assert_close(gg.losses.MeanAbsoluteError()(np.zeros((1, 3, 1)), vectors), np.array(1))
    # As in Keras, what NumPy makes of it is plain data.
    assert pool(vectors + 0).tolist() == [[5]]


def wide():
    return gg.Sequential([gg.Input((None, 8)), L.Dense(700, "gelu"), L.Dense(700, "gelu"), L.GlobalMaxPooling1D()])


def test_functions_share_the_scratch_memory_of_the_largest(backend, monkeypatch):
    # Apart from the models that other tests have left.
    monkeypatch.setattr(scratch, "_live", weakref.WeakSet())
    model, x = wide().to(backend), normal(2, 90, 8)
    lengths = 20, 30, 45, 90, 60, 20, 45
    results = [model.predict(x[:, :length]) for length in lengths]
    programs = [prediction.predictor(model, ((length, 8),), 2).program for length in lengths]
    (shared,) = {program._scratch for program in programs}
    assert shared._sizes == programs[3]._needs
    assert_same(results[5:], [results[0], results[2]])
    assert_close(results[4], model(x[:, :60]))


def test_a_small_model_does_not_keep_a_large_one_s_scratch_alive(monkeypatch):
    # Apart from the models that other tests have left.
    monkeypatch.setattr("ggnet.backend.scratch._live", weakref.WeakSet())
    large, small = wide(), mlp()
    large.predict(normal(8, 3000, 8))
    memory = weakref.ref(prediction.predictor(large, ((3000, 8),), 8).program._scratch)
    small.predict(normal(2, 6))
    del large
    gc.collect()
    assert memory() is None


def test_training_goes_on_while_the_scratch_grows_under_it():
    x, y, bystander = normal(64, 6), normal(64, 3), mlp(L.Dense(50))
    plain, disturbed = (gg.utils.set_random_seed(0) or mlp(L.Dense(50)) for _ in range(2))
    grow = gg.callbacks.LambdaCallback(on_train_batch_end=lambda step, _: bystander(normal(30 << step, 6)))
    plain.fit(x, y, 8, verbose=0)
    disturbed.fit(x, y, 8, verbose=0, callbacks=[grow])
    assert_same(disturbed.get_weights(), plain.get_weights())


@pytest.mark.parametrize("old", moved.MOVED)
def test_a_module_that_moved_imports_under_its_old_name(old):
    assert importlib.import_module(old) is importlib.import_module(moved.MOVED[old])


def test_every_class_of_ggnet_counts_as_built_in():
    """One in a module that loads late would be taken for a user's. Only that of `diagnose` is meant to be."""
    users = set()
    for module in pkgutil.walk_packages(gg.__path__, "ggnet."):
        if not module.name.rpartition(".")[2].startswith("_"):
            classes = [x for x in vars(importlib.import_module(module.name)).values() if isinstance(x, type)]
            users |= {(module.name, x.__name__) for x in classes if issubclass(x, Watched) and not is_built_in(x)}
    assert users == {("ggnet.diagnostics.architectures", "_Subclass")}
    assert not is_built_in(Drawn)
