"""Models of users' own, and fits of tables, for both exporters."""

import numpy as np
import pandas as pd

import ggnet as gg
from ggnet import layers as L
from ggnet import ops
from ggnet.base import tree
from tests.fits import samples
from tests.graph.keras_ops import CASES, inputs_of
from tests.helpers import assert_close
from tests.models.subclassed import LeakyCell, Net

OPS = [name for name in CASES if inputs_of(name)]


def with_function(function, shape=(None, 4)):
    return gg.Sequential([gg.Input(shape), L.Dense(4), L.Lambda(function, name="it")])


def sinusoids(x):
    return x + np.sin(np.arange(x.shape[1])[:, None] / 10.0 ** np.arange(4))


def causal(x):
    scores = x @ ops.swapaxes(x, 1, 2) / np.sqrt(x.shape[1])
    return ops.softmax(scores + np.triu(np.full(scores.shape[1:], -1e9), 1)) @ x


def smoothed(x):
    def step(carry, row):
        level = 0.8 * carry[0] + row / (carry[1] + 1)
        return (level, carry[1] + 1), level

    return ops.swapaxes(ops.scan(step, (x[:, 0], np.int32(0)), ops.swapaxes(x, 0, 1), reverse=True)[1], 0, 1)


class Tied(L.Layer):
    def build(self, shape):
        self.inner = L.Dense(8, "tanh")
        self.scale = self.add_weight((shape[-1],), "ones")

    def call(self, x):
        return self.inner(x) @ ops.transpose(self.inner.kernel) * self.scale


class Residual(gg.Model):
    def __init__(self):
        super().__init__()
        self.convolution, self.gru = L.Conv1D(4, 3, padding="same"), L.GRU(4, return_sequences=True)

    def call(self, x):
        return {"steps": (h := x + self.convolution(x)), "state": self.gru(h)}


class Doubling(gg.Sequential):
    def predict_step(self, data):
        return 2 * self(data)


def built(model, *shape):
    model.predict(np.zeros((2, *shape)))
    return model


def adapted():
    model = gg.Sequential([gg.Input((None, 4)), L.Conv1D(4, 2), L.TransformerBlock(2), L.Dense(8)])
    gg.lora(model, rank=2)
    return model


#: Each takes (rows, length, 4), at any length from 6 on.
OWN = {
    "mean over the length": lambda: with_function(lambda x: ops.sum(x, 1) / x.shape[1] + ops.var(x, 1)),
    "shifted": lambda: with_function(lambda x: x[:, 1:] - x[:, :-1] + x[:, -1:]),
    "the last few": lambda: with_function(lambda x: ops.concatenate([x[:, -200:], x[:, :150], x[:, 1::2]], 1)),
    "a mean of the last few": lambda: with_function(lambda x: ops.mean(x[:, -50:], 1) + ops.mean(x[:, :3000], 1)),
    "a limited count": lambda: with_function(lambda x: ops.sum(x, 1) / min(x.shape[1], 64)),
    "a least length": lambda: with_function(lambda x: ops.pad(x, [(0, 0), (0, max(32 - x.shape[1], 0)), (0, 0)])),
    "a short window": lambda: with_function(lambda x: x * ops.mean(x[:, : min(x.shape[1], 25)], 1, True)),
    "a log of small chances": lambda: with_function(lambda x: ops.log(ops.sigmoid(x - 20))),
    "bits": lambda: with_function(lambda x: x + ops.bitwise_and(ops.cast(9 * x, "int32"), 5)),
    "halves": lambda: with_function(lambda x: x[:, : x.shape[1] // 2]),
    "running sums": lambda: with_function(lambda x: ops.cumsum(x, 1) / ops.arange(1, x.shape[1] + 1)[:, None]),
    "evenly spaced": lambda: with_function(lambda x: x * np.linspace(-1, 1, x.shape[1])[:, None]),
    "sinusoids": lambda: with_function(sinusoids),
    "causal": lambda: with_function(causal),
    "a loop": lambda: with_function(smoothed),
    "a counted loop": lambda: with_function(lambda x: ops.fori_loop(0, 3, lambda i, h: ops.tanh(h + i), x)),
    "a gradient": lambda: with_function(gg.grad(lambda x: ops.sum(ops.sin(x[:, ::2]) * ops.max(x, 1, True)))),
    "a cell": lambda: gg.Sequential([gg.Input((None, 4)), L.RNN(LeakyCell(3), True)]),
    "tied": lambda: gg.Sequential([gg.Input((None, 4)), Tied()]),
    "a subclass": lambda: built(Net(), 9, 4),
    "a residual subclass": lambda: built(Residual(), 9, 4),
    "its own predict_step": lambda: Doubling([gg.Input((None, 4)), L.Dense(2)]),
    "adapters": adapted,
    "remat": lambda: gg.Sequential([gg.Input((None, 4)), gg.remat(L.Dense(3, "gelu"))]),
}


def model_of_op(name):
    """A row is one call of the op. Gives the model and two rows."""
    arrays = [np.asarray(x) for x in inputs_of(name)]
    inputs = [gg.Input((1, *x.shape)) for x in arrays]

    def rows(xs):
        results = gg.vmap(lambda *row: tree.leaves(CASES[name][0](ops, *(x[0] for x in row))))(*xs)
        return [y[:, None] for y in results]

    return gg.Model(inputs, L.Lambda(rows)(inputs)), [np.stack([x[None]] * 2) for x in arrays]


def raw_table():
    """With gaps, dates, rare levels, numbers that are far from 0, and a column of many levels."""
    d, random = samples.table(), np.random.default_rng(1)
    d["when"] = pd.Timestamp("2021-03-01") + pd.to_timedelta(random.integers(0, 900 * 24, len(d)), "h")
    d["place"], d["zone"] = 47.61 + random.normal(0, 0.05, len(d)), random.choice([98001, 98002, 98117], len(d))
    d["shop"] = [f"shop {n}" for n in random.zipf(1.5, len(d))]
    d["day"], d["colour"] = (
        random.integers(20230101, 20230106, len(d)),
        random.choice(["Red ", "RED", " blue Sky", "Blue sky", "é"], len(d)),
    )
    for name in ("a", "g", "when"):
        d.loc[random.random(len(d)) < 0.05, name] = None
    return d


TERMS = (
    "poly(b, 3) + scale(place) + log(a, 2) + I(g == 'q') + factor(zone) + cut(b, 3) + ifelse(b > 2, 'hi', 'lo') + "
    "g:b + I(a^2 - b %% 2) + pmin(a, 50) + is.na(a) + I(g %in% c('p', 'r')) + I(zone == 98001 & b < 2.5) + round(b, 1)"
)
FITS = {
    **{family: (formula, {"family": family}) for family, formula in samples.FORMULAS.items()},
    "raw columns": ("number ~ a + g + when + place + shop + flag + grade", {}),
    "a raw GLM": ("count ~ a + g * b + when + shop + offset(log(years))", {"family": "poisson", "hidden": ()}),
    "calls": (f"number ~ {TERMS}", {"hidden": (8,)}),
    "spellings": ("number ~ colour + ifelse(flag, 'yes', 'no') + ifelse(a > 50, g, colour)", {"hidden": ()}),
    "shares": ("cbind(hits, misses) ~ a + g", {"hidden": (), "na_action": "drop"}),
    "no terms": ("number ~ 1", {"hidden": ()}),
    "a model of one's own": (
        "kind ~ a + g", {"model": lambda _, units: gg.Sequential([L.Dense(8, "tanh"), L.Dense(units, "softmax")])},
    ),
}  # fmt: skip


def fitted(name):
    """The fit, and new rows, of which one has a new level."""
    (formula, options), d = FITS[name], raw_table()
    fit = gg.dnn(formula, d[:300], **(samples.GLM if options.get("hidden") == () else samples.QUICK) | options)
    new = d[300:].copy()
    new.loc[301, "g"] = "never seen"
    return fit, new


def answers(fit, frame):
    return np.reshape(fit.predict(frame).to_numpy(), (len(frame), -1))


def assert_same_answers(ours, theirs, tolerance=1e-5):
    assert np.array_equal(np.isnan(ours), np.isnan(theirs)) and not np.isnan(theirs).all()
    assert_close(np.nan_to_num(ours), np.nan_to_num(theirs), tolerance)


def days(dates):
    return (dates - pd.Timestamp(0)) / pd.Timedelta(days=1)
