"""Random formulas, valid and not. GGNET_FUZZ multiplies the number of rounds."""

import os
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser

import ggnet as gg
from ggnet import layers as L
from ggnet.tabular import formulas
from tests.fuzz.arguments import Dice
from tests.helpers import integers, normal, python

pytestmark = pytest.mark.slow


ROUNDS = int(300 * float(os.environ.get("GGNET_FUZZ", 1)))
ROWS = 12
FRAME = pd.DataFrame(
    {name: normal(ROWS, seed=seed) for seed, name in enumerate(["y", "a", "b", "c d", "é.1", "log", "v0"])}
    | {"size": 1 + integers(3, ROWS), "kind": list("pqr") * 4, "flag": [True, False] * 6}
)
ATOMS = "a", "b", "`c d`", "é.1", "log", "v0", "size", "kind", "flag", ".", "C(size)", "log(size)", "sqrt(abs(`c d`))"
SCRAPS = (
    *"~+-*/:^()[]{}`'\"|%\\,.=!@#$;\n\t\0 0129é²\u0663\ud800", "**", "%in%", "``", "()", "1.5", "1e9", "-1", "^0",
    "C(", "log(", "exp(exp(exp(exp(size))))", "log(a)", "log(kind)", "(a - a)", "(-a)", "lambda", "missing", "a.b",
    "^a", "y",
)  # fmt: skip
#: Each would call `tripwire` if it ran.
CODE = (
    "{0}", "{{{0}}}", "I({0})", "C({0})", "log({0})", "C(a, levels={0})", "poly(a, degree={0})", "a[{0}]", "`{0}`",
    "Q({0})", "f'{{{0}}}'", "log(a).f({0})", "log(a)({0})", "(lambda: {0})()",
)  # fmt: skip


def expression(d, atoms, depth=3):
    if not depth or d.chance(0.25):
        return d.choice(atoms)
    left, right = expression(d, atoms, depth - 1), expression(d, atoms, depth - 1)
    if d.chance(0.1):
        return f"({left}){d.pick('^', ' ** ')}{d.randint(1, 3)}"
    text = f"{left}{d.pick(' + ', '+', ' - ', ':', ' * ', ' / ')}{right}"
    return f"({text})" if d.chance() else text


def formula(d):
    text = f"{d.pick('y', 'y', 'abs(y)')} ~ {expression(d, ATOMS, 2)}"
    for _ in range(d.pick(0, 0, 1, 1, 2, 5)):
        code = d.choice(CODE).format(d.pick("tripwire()", "__import__('builtins').tripwire()"))
        start = d.randint(0, len(text))
        text = (
            text[:start] + d.pick(d.choice(SCRAPS), d.choice(SCRAPS), "", f" + {code}") + text[start + d.pick(0, 1) :]
        )
    return text


@pytest.mark.filterwarnings("error", "ignore:In a formula", "ignore:The formula has no term")
def test_a_formula_fits_or_is_refused_and_never_runs(monkeypatch):
    tripped, outcomes = [], Counter()
    monkeypatch.setattr("builtins.tripwire", lambda: tripped.append(True), raising=False)
    for seed in range(ROUNDS):
        text, model = formula(Dice(seed)), gg.Sequential([L.Dense(1)])
        model.compile("sgd", "mse")
        try:
            model.fit(text, data=FRAME, verbose=0)
        except gg.GgnetError:
            outcomes["refused"] += 1
        except Exception as error:
            pytest.fail(f"{text!r} raised {error!r}")
        else:
            assert np.isfinite(model.predict(FRAME).to_numpy()).all(), text
            outcomes["fitted"] += 1
        assert not tripped, text
    assert min(outcomes["fitted"], outcomes["refused"]) > ROUNDS / 4


@pytest.mark.filterwarnings("ignore:In a formula", "ignore:The formula has no term")
def test_the_terms_and_their_order_are_formulaics():
    compared = 0
    for seed in range(ROUNDS):
        text = f"y ~ {expression(Dice(seed), 'abcde.')}"
        try:
            parsed = DefaultFormulaParser().get_terms(text, context={"__formulaic_variables_available__": "abcde"})
        except (FormulaicError, TypeError):
            continue
        if expected := [str(term) for term in parsed.rhs if str(term) != "1"]:
            assert [":".join(map(str, term)) for term in formulas.parse(text, list("yabcde")).terms] == expected, text
            compared += 1
    assert compared > ROUNDS / 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's caps")
def test_formulas_past_the_limits_are_refused_quickly_and_those_within_fit():
    code = """
        import resource, time, pandas as pd, pytest
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (100, 100))
        names = [f"x{index}" for index in range(3000)]
        wide = pd.DataFrame(normal(40, 3001), columns=["y", *names])
        narrow = wide.iloc[:, :41]

        def fit(text, frame):
            model = gg.Sequential([L.Dense(1)])
            model.compile("sgd", "mse")
            model.fit("y ~ " + text, data=frame, verbose=0)
            return model.input_shape[1]

        assert fit(" + ".join(names), wide) == fit(".", wide) == 3000
        assert fit("*".join(names[:16]), narrow) == 2**16 - 1
        assert fit(".^2", wide.iloc[:, :301]) == 300 * 301 // 2
        assert fit("(" * 32 + "abs(" * 32 + "x0" + ")" * 64, narrow) == 1
        for text, frame, message in [
            ("x0 + " * 10**7 + "x1", narrow, "100,000 characters"),
            ("(" * 40_000 + "x0" + ")" * 40_000, narrow, "32 levels"),
            ("(" * 33 + "x0" + ")" * 33, narrow, "32 levels"),
            ("abs(" * 19_000 + "x0" + ")" * 19_000, narrow, "32 levels"),
            ("x0" + "^1" * 40_000, narrow, "100 dots and powers"),
            ("*".join(names[:40]), narrow, "100,000 terms"),
            (".^9", narrow, "1, 2 or 3"),
            (". " * 40_000, narrow, "100 dots and powers"),
            (".^3", wide, "100,000 terms"),
            ("((.^2)^2)^2", narrow, "100,000 terms"),
            (".:.:.:.:.", narrow, "100,000 terms"),
            (".^2", wide, "100,000 terms"),
            (" + ".join("." * 100), wide, "100,000 terms"),
            ("." + "/x0" * 20_000, narrow, "16 columns"),
            (":".join(names[:17]), narrow, "16 columns"),
            (".^99", narrow, "cannot hold '99'"),
            ("x0" + ":-x0" * 20_000, narrow, "Cannot read"),
            ("x0 " * 30_000, narrow, "needs an operator"),
            ("z" * 90_000, wide, "no column"),
            (":".join(f"C({name})" for name in names[:4]), narrow, "2,560,000 numbers per row"),
            (":".join(f"C({name})" for name in names[:16]), narrow, "limit is 1,000,000"),
        ]:
            start = time.process_time()
            with pytest.raises(gg.GgnetError, match=message) as refusal:
                fit(text, frame)
            assert time.process_time() - start < 3, text[:50]
            assert len(str(refusal.value)) < 600
    """
    python(code, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
