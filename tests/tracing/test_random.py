"""`gg.random`, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import special, stats

import ggnet as gg
from ggnet import layers as L
from ggnet import ops, random
from tests.helpers import assert_close, assert_same, normal

N = (5000,)
LOGITS = np.float32([[0, 2, -np.inf, 1, -1]])
CASES = {
    "truncated_normal": (lambda seed: random.truncated_normal(N, 1, 3, seed=seed), stats.truncnorm(-2, 2, 1, 3)),
    **{f"gamma {a}": (lambda seed, a=a: random.gamma(N, a, seed=seed), stats.gamma(a)) for a in (0.2, 1, 7.5, 1e6)},
    "beta": (lambda seed: random.beta(N, 0.5, 3, seed=seed), stats.beta(0.5, 3)),
    "binomial": (lambda seed: random.binomial((1500,), 6, 0.3, seed=seed), stats.binom(6, 0.3)),
    "binomial of many": (lambda seed: random.binomial((500,), 300, 0.9, seed=seed), stats.binom(300, 0.9)),
    "randint": (lambda seed: random.randint(N, -3, 4, seed=seed), stats.randint(-3, 4)),
    "randint wide": (lambda seed: random.randint(N, -9, 2**31 - 999, seed=seed), stats.randint(-9, 2**31 - 999)),
    "randint lowest bits": (lambda seed: random.randint(N, 0, 2**30, seed=seed) % 8, stats.randint(0, 8)),
    "categorical": (
        lambda seed: random.categorical(LOGITS, N[0], seed=seed)[0],
        stats.rv_discrete(values=(range(5), special.softmax(LOGITS[0].astype(float)))),
    ),
    "dropout": (lambda seed: random.dropout(ops.full(N, 0.7), 0.3, seed=seed) > 0.999, stats.bernoulli(0.7)),
    "shuffle": (lambda seed: random.shuffle(ops.arange(2000), seed=seed)[:500], stats.randint(0, 2000)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_distribution(name, backend):
    draw, expected = CASES[name]
    values = np.sort(gg.function(lambda: draw(1), backend=backend)())
    shares = np.searchsorted(values, values, "right") / len(values)
    # Kolmogorov's bound for a level of 0.1%.
    assert np.abs(shares - expected.cdf(values)).max() < 1.95 / np.sqrt(len(values))
    assert expected.support()[0] <= values[0] <= values[-1] <= expected.support()[1]


def everything(seed, x):
    return [
        random.truncated_normal(x.shape, seed=seed),
        random.gamma(x.shape, 0.7, seed=seed),
        random.beta(x.shape, 2, x * x + 1, seed=seed),
        random.binomial(x.shape, 3, 0.5, seed=seed),
        random.randint(x.shape, 0, 9, seed=seed),
        random.categorical(x, x.shape[1], seed=seed),
        random.shuffle(x, 1, seed=seed),
        random.dropout(x, 0.5, seed=seed),
    ]


def test_a_generator_gives_the_same_values_on_arrays_and_on_each_path(backend):
    x, first, second = normal(3, 5), random.SeedGenerator(3), random.SeedGenerator(3)
    traced = gg.function(lambda x: everything(first, x), backend=backend)
    runs = [traced(x), traced(x)]
    assert_close(runs, [everything(second, x), everything(second, x)])
    assert not any(np.array_equal(a, b) for a, b in zip(*runs, strict=True))


class Noisy(L.Layer):
    def __init__(self, counts, **kwargs):
        super().__init__(**kwargs)
        self.generator = random.SeedGenerator(5) if counts else None

    def call(self, x):
        return sum(everything(self.generator, ops.stop_gradient(x)), x)


@pytest.mark.parametrize("counts", [False, True])
def test_a_run_resumes_exactly(counts, tmp_path):
    model, x = gg.Sequential([gg.Input((4,)), L.Dense(4), Noisy(counts)]), normal(8, 4)
    model.compile("adam", "mse")
    model.fit(x, x, batch_size=4, verbose=0)
    model.save(tmp_path / "m.gguf")
    resumed = gg.load_model(tmp_path / "m.gguf", custom_objects={"Noisy": Noisy})
    for one in (model, resumed):
        one.fit(x, x, batch_size=4, epochs=2, initial_epoch=1, verbose=0)
    assert_same(resumed.get_weights(), model.get_weights())


def test_types_shapes_and_ends():
    x = np.arange(12, dtype=np.int32).reshape(6, 2)
    assert_same(np.sort(shuffled := random.shuffle(x, seed=1), 0), x)
    assert_same(shuffled[:, 1] - shuffled[:, 0], np.ones(6))
    assert shuffled.dtype == random.randint((), 0, 5).dtype == random.categorical(LOGITS, 1).dtype == np.int32
    assert random.normal((2,), 0, 1, "float16").dtype == np.float16
    assert random.uniform(ops.array([2, 3]), dtype="float64").shape == (2, 3)
    assert_same(random.binomial((3,), [9, 9, 0], [0, 1, 0.5]), np.array([0, 9, 0]))
    assert_same([random.dropout(x, 0), random.dropout(x, 1.0)], [x, 0 * x])
    assert_same(np.ptp(random.dropout(np.ones((20, 3)), 0.5, (None, 1)), axis=1), np.zeros(20))
    assert np.isfinite(random.beta(N, 1e-3, 1e-3)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.randint((2,), 3, 3), "must be below"),
        (lambda: random.randint((2,), 0, 2**40), "int32"),
        (lambda: random.gamma((2,), [1, -1]), "`alpha` must be a positive"),
        (lambda: random.gamma((2,), [1, 1, 1]), "broadcast"),
        (lambda: random.binomial((2,), 5, 1.5), "from 0 to 1"),
        (lambda: random.categorical([0.0, 1.0], 2), r"\(batch, classes\)"),
        (lambda: random.dropout([1.0], 2), "from 0 to 1"),
        (lambda: random.shuffle([1.0], seed="a"), "`seed`"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(gg.GgnetError, match=message):
        call()
