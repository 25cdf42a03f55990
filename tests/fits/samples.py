"""A seeded table with a response for every family."""

import numpy as np
import pandas as pd

#: For tests that need a network, but no good one.
QUICK = {"epochs": 3, "verbose": 0, "backend": "cpu"}
GLM = {"hidden": (), "verbose": 0, "backend": "cpu"}


def table(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"a": rng.normal(50, 10, rows), "b": rng.uniform(1, 3, rows), "g": rng.choice([*"pqr"], rows)})
    d["years"], d["w"] = rng.uniform(0.5, 2, rows), rng.integers(1, 4, rows)
    eta = 0.06 * (d.a - 50) - 0.5 * (d.b - 2) + 0.7 * (d.g == "q")
    d["eta"], mean = eta, np.exp(eta)
    d["number"] = 100 + 10 * eta + rng.normal(0, 3, rows)
    d["flag"] = rng.random(rows) < 1 / (1 + np.exp(-eta))
    d["hits"] = rng.binomial(tries := rng.integers(1, 9, rows), 1 / (1 + np.exp(-eta)))
    d["misses"] = tries - d.hits
    d["kind"] = np.array([*"xyz"])[(np.outer(eta, [0, 1.5, -1.5]) + rng.gumbel(size=(rows, 3))).argmax(1)]
    d["count"], d["clumped"] = rng.poisson(mean * d.years), rng.poisson(3 * mean * rng.gamma(2, 0.5, rows))
    d["size"], d["cost"] = 50 * mean * rng.gamma(4, 0.25, rows), rng.gamma(2 * rng.poisson(mean), 30)
    d["grade"] = pd.cut(
        2 * eta + rng.logistic(size=rows), [-99, -1, 0.5, 2, 99], labels=["poor", "fair", "good", "best"]
    )
    lives, ends = rng.exponential(20 / mean), rng.exponential(50, rows)
    d["time"], d["died"] = np.ceil(np.minimum(lives, ends)), (lives <= ends).astype(int)
    return d


FORMULAS = {
    "gaussian": "number ~ a + b + g",
    "binomial": "flag ~ a + b + g",
    "multinomial": "kind ~ a + b + g",
    "poisson": "count ~ a + b + g + offset(log(years))",
    "nbinom": "clumped ~ a + b + g",
    "gamma": "size ~ a + b + g",
    "tweedie": "cost ~ a + b + g",
    "ordinal": "grade ~ a + b + g",
    "quantile": "number ~ a + b + g",
    "cox": "Surv(time, died) ~ a + b + g",
}
