"""A field is described once, by the string below it. `help` and the reference list it under "Args:" of each class."""

import ast
import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Documented = TypeVar("Documented", bound=Callable[..., Any])

_ARGS = re.compile(r"^Args:\n((?: {4}.*\n?)+)", re.MULTILINE)
_AFTER_ARGS = re.compile(r"^(?:Attributes|Returns|Raises|Shapes|Examples?):$|\Z", re.MULTILINE)


@functools.cache
def _described_in(cls: type) -> dict[str, str]:
    """Python drops the strings below fields, so they are read from the source."""
    if not inspect.get_annotations(cls):
        return {}
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except (OSError, TypeError):
        return {}
    found = {}
    for pair in itertools.pairwise(getattr(definition, "body", ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


def arguments_in(docstring: str) -> dict[str, str]:
    """The entries of its "Args:" section."""
    section = _ARGS.search(docstring)
    entries = re.findall(r"^ {4}(\*{0,2}\w+):(.*(?:\n {5}.*)*)", section[1] if section else "", re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


@functools.cache
def with_arguments(cls: type, docstring: str) -> str:
    """`docstring` with each argument in the signature's order. What it says of one wins over the field's own text."""
    fields = {name: text for base in reversed(cls.__mro__) for name, text in _described_in(base).items()}
    return _completed(docstring, inspect.signature(cls).parameters, fields)


def borrowing(source: Any, options: Iterable[str] = ()) -> Callable[[Documented], Documented]:
    """A decorator: arguments with no entry get that of `source`. `options` are those that come as `**options`."""

    def complete(target: Documented) -> Documented:
        names = [*inspect.signature(target).parameters, *options]
        target.__doc__ = _completed(target.__doc__ or "", names, arguments_in(inspect.getdoc(source) or ""))
        return target

    return complete


def _completed(docstring: str, names: Iterable[str], elsewhere: dict[str, str]) -> str:
    docstring = inspect.cleandoc(docstring)
    written = arguments_in(docstring)
    known = elsewhere | written
    entries = {name: known[name] for name in names if name in known} | written
    if not entries:
        return docstring
    wrap = textwrap.TextWrapper(110, " " * 4, " " * 8, break_long_words=False, break_on_hyphens=False).fill
    section = "\n".join(["Args:", *(wrap(f"{name}: {text}") for name, text in entries.items())])
    place = _ARGS.search(docstring) or _AFTER_ARGS.search(docstring)
    assert place is not None
    before, after = docstring[: place.start()], docstring[place.end() if written else place.start() :]
    return f"{before.rstrip()}\n\n{section}\n\n{after.lstrip()}".rstrip()


class Completed(str):
    """A class's `__doc__`. It gains its arguments when it is read, so that importing reads no source."""

    def __get__(self, instance: object, owner: type) -> str:
        return with_arguments(owner, str(self))
