"""Each public name says what it does and names each argument, and its examples give what they show."""

import doctest
import inspect
import pydoc
import re

import numpy as np
import pytest

import ggnet as gg
from ggnet.base.docstrings import arguments_in, borrowing, with_arguments
from tests.test_public_api import everything


def by_object():
    """An object with several names is checked under its first."""
    found = {}
    for name, value in everything().items():
        if callable(value) or isinstance(value, property):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


PUBLIC = by_object()


def docstring(value):
    """A class must have its own. A method may inherit one."""
    return inspect.cleandoc(value.__doc__ or "") if isinstance(value, type) else inspect.getdoc(value) or ""


def unexplained(value):
    """The arguments that have no entry under "Args:" and are not in backticks in the text."""
    if isinstance(value, property) or (isinstance(value, type) and issubclass(value, BaseException)):
        return []
    text = docstring(value)
    named = {x.lstrip("*") for x in arguments_in(text)} | set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", text))))
    parameters = inspect.signature(value).parameters
    return [name for name in parameters if name not in {*named, "self", "unknown"} and name[0] != "_"]


def test_every_public_name_has_a_docstring():
    assert [name for name, value in PUBLIC.items() if not docstring(value)] == []


def test_every_argument_is_explained():
    assert {name: missing for name, value in PUBLIC.items() if (missing := unexplained(value))} == {}


def test_every_layer_gives_its_shapes():
    layers = {name: x for name, x in PUBLIC.items() if isinstance(x, type) and issubclass(x, gg.Layer)}
    # A model's shapes are those of what is put into it.
    plain = {name: x for name, x in layers.items() if x is not gg.Layer and not issubclass(x, gg.Model)}
    assert [name for name, layer in plain.items() if "\nShapes:\n" not in docstring(layer)] == []


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if ">>>" in docstring(value)])
def test_the_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gg.utils.clear_session()
    names = {"gg": gg, "L": gg.layers, "ops": gg.ops, "np": np, "__name__": "example"}
    example, report = doctest.DocTestParser().get_doctest(docstring(PUBLIC[name]), names, name, None, 0), []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example, out=report.append).failed, "".join(report)


def test_help_shows_own_and_inherited_fields_in_the_order_of_the_signature():
    shown = pydoc.render_doc(gg.layers.Dense, renderer=pydoc.plaintext)
    places = [shown.index(x) for x in ("Args:", "units: The size", "use_bias: Whether", "Shapes:", "Example:")]
    assert places == sorted(places)
    assert gg.layers.Dense(2).__doc__ == gg.layers.Dense.__doc__


def test_an_entry_in_the_docstring_wins_over_the_field():
    text = with_arguments(gg.layers.Dense, "Short.\n\nArgs:\n    use_bias: Mine,\n        on two lines.\n\nLast words.")
    assert [*arguments_in(text)][:3] == ["units", "activation", "use_bias"]
    assert arguments_in(text)["use_bias"] == "Mine, on two lines."
    assert text.startswith("Short.\n\nArgs:\n") and text.endswith("\n\nLast words.")


def test_an_unexplained_argument_is_found():
    def function(x, axis, keepdims):
        """Sums `x` over an axis.

        Args:
            keepdims: Whether it stays.
        """

    assert unexplained(function) == ["axis"]


def test_cv_and_update_list_every_option_of_dnn():
    options = inspect.signature(gg.dnn).parameters.keys() - {"unknown"}
    for function in (gg.cv, gg.Fit.update):
        shown = arguments_in(inspect.getdoc(function))
        assert options <= shown.keys()
        assert shown["hidden"] == arguments_in(inspect.getdoc(gg.dnn))["hidden"]


def test_only_the_arguments_that_it_takes_and_does_not_describe_are_borrowed():
    def source(a, b, c, d):
        """Adds.

        Args:
            a: First.
            b: Second.
            c: Third.
            d: Fourth.
        """

    @borrowing(source, ["d"])
    def target(b, a, **options):
        """Subtracts.

        Args:
            a: Its own.
        """

    assert target.__doc__ == "Subtracts.\n\nArgs:\n    b: Second.\n    a: Its own.\n    d: Fourth."
