"""Programs rely on what each release's public_api.txt lists. Those files are never written again.

tests/public_api.txt has today's names, so that none is added by accident: `python -m tests.test_public_api` writes it.
"""

import argparse
import ast
import functools
import inspect
import re
from pathlib import Path

import pytest

import ggnet as gg
import ggnet.sklearn
from ggnet import cli
from ggnet.graph.variable import Variable
from ggnet.layers.stream_state import StreamState
from ggnet.models.functional import Functional

PINNED = Path(__file__).with_name("public_api.txt")
RELEASED = sorted(PINNED.parent.glob("formats/released/*/public_api.txt"))
#: What users meet without importing it.
HANDED_OUT = {
    "weight": (Variable, "assign assign_add dtype name ndim numpy shape size trainable"),
    "stream": (StreamState, "positions refuse state"),
}
#: Their members are listed under their modules.
SHORTCUTS = {f"ggnet.{name}" for name in ("Initializer", "Loss", "Metric", "Optimizer", "Regularizer")}


def members(cls):
    """Those that it does not inherit from another public class. Fields are in the signature."""
    if cls is gg.KerasTensor:
        return []
    if cls is Variable:
        return sorted([*HANDED_OUT["weight"][1].split(), "assign_sub", "value"])
    names = {}
    # `gg.Model(...)` gives a Functional.
    for base in (Functional if cls is gg.Model else cls).__mro__:
        if (cls is not gg.Model and base is Functional) or (base is not cls and base in PUBLIC_CLASSES):
            break
        if base.__module__.startswith("ggnet."):
            names |= {name: None for name in vars(base) if name not in inspect.get_annotations(base)}
    inherited = {name for base in cls.__mro__[1:] if base in PUBLIC_CLASSES for name in dir(base)}
    own = [name for name in names if not name.startswith(("_", "set_fit_", "set_score_"))]
    return sorted(name for name in own if name not in inherited or cls in (gg.Model, gg.Sequential))


def exported(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield from exported(value) if inspect.ismodule(value) else [(f"{module.__name__}.{name}", value)]


EXPORTED = dict([*exported(gg), *exported(gg.sklearn)])
PUBLIC_CLASSES = {value for value in EXPORTED.values() if isinstance(value, type)}


def everything():
    found, seen = {}, set()
    for name, value in EXPORTED.items():
        found[name] = value
        if isinstance(value, type) and value not in seen and name not in SHORTCUTS:
            seen.add(value)
            found |= {
                f"{name}.{member}": getattr(Functional if value is gg.Model else value, member)
                for member in members(value)
            }
    for title, (cls, names) in HANDED_OUT.items():
        found |= {f"{title}.{name}": getattr(cls, name) for name in names.split()}
    return found


def described(name, value):
    if isinstance(value, type) and issubclass(value, Exception):
        return f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    if not callable(value) or value in (gg.Importance, gg.KerasTensor, gg.models.StreamSnapshot):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if not one.name.startswith(("_", "self"))]
    return f"{name}{inspect.Signature(bare)}"


def commands():
    (choice,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in choice.choices.items():
        for action in parser._actions[1:]:
            yield f"$ ggnet {command} {' '.join(action.option_strings) or action.dest} (default {action.default!r})"


def listing():
    return [*sorted(described(name, value) for name, value in everything().items()), *commands()]


def parameters_in(line):
    """The positional names, the default of each name, and whether it takes `*args` and `**kwargs`."""
    found = ast.parse(f"def f({line.partition('(')[2].replace('<factory>', '...')}: ...").body[0].args
    positional = [x.arg for x in found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [x.arg for x in found.kwonlyargs]
    by_name = {name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)}
    return positional, by_name, bool(found.vararg), bool(found.kwarg and found.kwarg.arg != "unknown")


def is_kept(old, lines):
    """Whether every use of the line `old` means the same under `lines`."""
    name, mark = re.match(r"(.*?)(\(| < |$)", old).groups()
    new = next((line for line in lines if line.startswith(name + mark)), None)
    if old in lines or new is None or not mark or old.startswith("$"):
        return old in lines
    if mark == " < ":
        return set(old.partition(mark)[2].split(", ")) <= {base.__name__ for base in EXPORTED[name].__mro__}
    (places, defaults, *open_ends), (new_places, new_defaults, *new_open_ends) = map(parameters_in, (old, new))
    return (
        new_places[: None if open_ends[0] else len(places)] == places
        and all(key in new_defaults and value in (None, new_defaults[key]) for key, value in defaults.items())
        and all(value for key, value in new_defaults.items() if key not in defaults)
        and all(now or not before for before, now in zip(open_ends, new_open_ends, strict=True))
    )


@pytest.mark.parametrize("release", RELEASED, ids=lambda path: path.parent.name)
def test_what_was_released_is_kept(release):
    today = listing()
    assert [line for line in release.read_text("utf-8").splitlines() if not is_kept(line, today)] == []


def test_a_break_is_told_from_an_addition():
    old = "f(a, b=1, *, c=2)"
    assert all(is_kept(old, [new]) for new in ("f(a, b=1, d=0, *, c=2)", "f(a=0, b=1, c=2, *, e=3)"))
    breaks = "g(a, b=1, *, c=2)", "f(a, d=0, b=1, *, c=2)", "f(a, *, b=1, c=2)", "f(a, b=2, *, c=2)", "f(a, b=1)"
    assert not any(is_kept(old, [new]) for new in (*breaks, "f(a, b=1, *, c=2, d)"))


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert listing() == PINNED.read_text("utf-8").splitlines(), "Run python -m tests.test_public_api"


def test_positions_and_defaults_are_those_of_keras():
    import keras

    def positional(signature):
        return [x.name for x in signature.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD and x.name != "self"]

    found = set()
    for name, value in everything().items():
        theirs = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split(".")[1:], keras)
        if not (name.startswith("ggnet.") and callable(value) and callable(theirs)) or value is gg.KerasTensor:
            continue
        ours, theirs = map(inspect.signature, (value, theirs.__init__ if isinstance(theirs, type) else theirs))
        found |= {f"{name} {a} {b}" for a, b in zip(positional(ours), positional(theirs), strict=False) if a != b}
        for key in ours.parameters.keys() & theirs.parameters.keys() - {"name"}:
            a, b = (signature.parameters[key].default for signature in (ours, theirs))
            if b not in (None, inspect.Parameter.empty, a) and a != (b,):
                found.add(f"{name} {key}={a}")
    assert found == {
        # These warn.
        "ggnet.ops.normalize epsilon order",
        "ggnet.ops.nn.normalize epsilon order",
        "ggnet.ops.unstack axis num",
        # These refuse what Keras takes there.
        "ggnet.layers.InputLayer batch_shape sparse",
        "ggnet.Model.export format=None",
        "ggnet.metrics.BinaryAccuracy threshold dtype",
        # These mean the same, or change no number.
        "ggnet.Layer.compute_mask mask previous_mask",
        # These are as in Keras on TensorFlow.
        *(f"ggnet.Model.{name}_step data state" for name in ("train", "test", "predict")),
        "ggnet.losses.deserialize config name",
        "ggnet.ops.stop_gradient x variable",
        "ggnet.Model.summary show_trainable=True",
    }


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing()) + "\n", "utf-8")
