"""Programs rely on what public_api.txt lists. Lines may be added or gain optional arguments; none may go.

After such a change, `python -m tests.test_public_api` writes the file again.
"""

import argparse
import inspect
from pathlib import Path

import ggnet as gg
import ggnet.sklearn
from ggnet import cli
from ggnet.graph.variable import Variable
from ggnet.layers.streaming import StreamState

PINNED = Path(__file__).with_name("public_api.txt")
#: What users meet without importing it.
HANDED_OUT = {
    "weight": (Variable, "assign assign_add dtype name ndim numpy shape size trainable"),
    "stream": (StreamState, "positions refuse state"),
}


def members(cls):
    """Those that it does not inherit from another public class. Fields are in the signature."""
    names = {}
    for base in cls.__mro__:
        if base is not cls and base in PUBLIC_CLASSES:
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
        if isinstance(value, type) and value not in seen:
            seen.add(value)
            found |= {f"{name}.{member}": getattr(value, member) for member in members(value)}
    for title, (cls, names) in HANDED_OUT.items():
        found |= {f"{title}.{name}": getattr(cls, name) for name in names.split()}
    return found


def described(name, value):
    if isinstance(value, type) and issubclass(value, Exception):
        return f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    if not callable(value) or value in (gg.Importance, gg.models.StreamSnapshot):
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


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert listing() == PINNED.read_text("utf-8").splitlines(), "Run python -m tests.test_public_api"


def test_every_public_name_has_a_docstring():
    def is_documented(value):
        # A class must have its own. A method may inherit one.
        return value.__doc__ if isinstance(value, type) else inspect.getdoc(value)

    needs_one = {name: value for name, value in everything().items() if callable(value) or isinstance(value, property)}
    assert [name for name, value in needs_one.items() if not is_documented(value)] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing()) + "\n", "utf-8")
