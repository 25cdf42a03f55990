"""How many of Keras's names ggnet has. `python -m tests.test_keras_names` writes docs/keras-missing.md."""

import functools
import importlib
import os

import pytest

import ggnet as gg
from ggnet.base.absent import ABSENT, DROPPED
from tests.helpers import ROOT, python

PAGE = ROOT / "docs/keras-missing.md"
PLACES = (
    ",layers,ops,ops.nn,ops.numpy,ops.image,ops.linalg,activations,losses,metrics,optimizers,optimizers.schedules,"
    "initializers,regularizers,constraints,callbacks,random,utils,datasets,preprocessing,preprocessing.image,"
    "preprocessing.sequence,models,saving,backend,config,mixed_precision,tree,Layer,Model"
).split(",")
GOALS = {"layers": 75, "ops": 70, "optimizers": 60, "metrics": 85}
GOALS |= dict.fromkeys(("losses", "activations", "initializers", "constraints"), 90)


def at(root, place):
    return functools.reduce(getattr, filter(None, place.split(".")), root)


def ours(place):
    return {"Layer": gg.layers.Identity(), "Model": gg.Sequential()}.get(place) or at(gg, place)


def names_of_keras(place):
    import keras

    return [name for name in dir(at(keras, place)) if not name.startswith("_")]


def missing(place):
    owner = ours(place)
    return [name for name in names_of_keras(place) if not (name in dir(owner) or hasattr(owner, name))]


def listed(table, place):
    return sorted(name for group in table.get(place, {}) for name in group.split())


def page():
    def title(place):
        return f"`keras.{place}`".replace(".`", "`")

    counts = [(place, len(names_of_keras(place)), len(missing(place))) for place in PLACES]
    lines = [
        "# Keras's names that ggnet lacks",
        "",
        "Counted against Keras 3.15.1, aliases included, by `python -m tests.test_keras_names`, which writes this.",
        "A missing name raises an `AttributeError` with the advice below.",
        "",
        "| where | ggnet has | of |",
        "|---|---|---|",
        *(f"| {title(place)} | {total - lacking} | {total} |" for place, total, lacking in counts),
    ]
    for heading, table in (("Keras 3", ABSENT), ("Keras 2's, which Keras 3 dropped too", DROPPED)):
        lines += ["", f"## {heading}", "", "| where | names | instead |", "|---|---|---|"]
        for place, groups in table.items():
            for group, advice in groups.items():
                if not (place == "Model" and group in table.get("Layer", ())) and not place.startswith("ops."):
                    lines.append(f"| {title(place)} | {', '.join(f'`{name}`' for name in group.split())} | {advice} |")
    return "\n".join(lines) + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_each_missing_name_says_so(place):
    absent = missing(place)
    assert 100 * (1 - len(absent) / len(names_of_keras(place))) >= GOALS.get(place, 1)
    assert listed(ABSENT, place) == absent or (place.startswith("ops.") and {*absent} <= {*listed(ABSENT, "ops")})
    for name in [*absent, *listed(DROPPED, place)]:
        with pytest.raises(AttributeError, match=rf"^Keras (has|2 had) `.*{name}`, but ggnet does not\. \S"):
            getattr(ours(place), name)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["losses", "metrics", "layers"])
def test_the_names_that_only_tensorflow_keras_has(place):
    from keras._tf_keras import keras as older

    theirs = getattr(older, place)
    extra = {name for name in dir(theirs) if name[0] != "_"} - {*names_of_keras(place)}
    assert extra
    for name in extra - {*listed(DROPPED, place)}:
        assert getattr(ours(place), name) is getattr(ours(place), getattr(theirs, name).__name__)


def test_the_reductions_of_tensorflow_keras():
    def loss(name):
        return gg.losses.MeanAbsoluteError(getattr(gg.losses.Reduction, name))([[1], [3]], [[0.0], [0.0]]).tolist()

    assert [loss(name) for name in ("NONE", "SUM", "SUM_OVER_BATCH_SIZE", "AUTO")] == [[1, 3], 4, 2, 2]


@pytest.mark.slow
def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == page(), "Run python -m tests.test_keras_names"


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("from ggnet.applications.vgg16 import VGG16", "gg.pretrained"),
        ("from ggnet import applications", "gg.pretrained"),
        ("from ggnet.layers import JaxLayer", "Keras has `layers.JaxLayer`"),
        ("from ggnet.backend import conv2d", "Keras 2 had"),
        ("from ggnet.layers import Dnese", "cannot import name"),
    ],
)
def test_imports_say_so_too(statement, message):
    with pytest.raises(ImportError, match=message):
        exec(statement)


def test_other_names_get_the_nearest():
    with pytest.raises(AttributeError, match="Did you mean 'RandomFlip'"):
        _ = gg.layers.RandomFlips
    with pytest.raises(AttributeError, match="not compiled"):
        _ = gg.Sequential().loss


@pytest.mark.parametrize("place", [place for place in PLACES[1:] if place[0].islower()])
def test_each_module_imports_as_keras_does(place):
    assert importlib.import_module(f"ggnet.{place}") is at(gg, place)
    exec(f"from ggnet.{place} import *", found := {})
    assert found.keys() - {"__builtins__"} == {*at(gg, place).__all__}


@pytest.mark.slow
def test_importing_ggnet_loads_none_of_the_late_modules():
    code = "import sys, ggnet; from ggnet.base import later; print(sorted({*later._known} & {*sys.modules}))"
    needed_anyway = ["ggnet.base.custom_objects", "ggnet.base.serializing", "ggnet.data.indexed"]
    assert python(code).stdout.strip() == str(needed_anyway)


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    PAGE.write_text(page(), "utf-8")
