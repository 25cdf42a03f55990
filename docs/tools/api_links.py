"""A Sphinx extension: it fits docstrings to the site, and leads each public name to its entry."""

import functools
import inspect
import re
from collections import defaultdict
from typing import Any

import api_pages
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from sphinx.util.nodes import make_refnode

from ggnet.base.docstrings import arguments_in

#: How the pages spell the start of a name.
SPELLINGS = {
    "ggnet.": ["ggnet.", "gg."],
    "ggnet.layers.": ["L."],
    "ggnet.ops.": ["ops."],
    "ggnet.Layer.": ["model.", "layer."],
    "ggnet.Model.": ["model."],
    "ggnet.Fit.": ["fit."],
    "ggnet.pretrained.LanguageModel.": ["model."],
}


@functools.cache
def entry_by_spelling() -> dict[str, str]:
    """A class's bare name counts too, if only one has it."""
    found, classes = {}, defaultdict(set)
    for name, entry in api_pages.entry_of().items():
        for start, spellings in SPELLINGS.items():
            found |= {spelling + name.removeprefix(start): entry for spelling in spellings if name.startswith(start)}
        if (last := name.rpartition(".")[2])[0].isupper():
            classes[last].add(entry)
    return found | {last: entries.pop() for last, entries in classes.items() if len(entries) == 1}


def enter_other_names(app: Sphinx, doctree: nodes.document) -> None:
    domain = app.env.domains.python_domain
    for name, others in api_pages.other_names().items():
        if (entry := domain.objects.get(name)) and entry.docname == app.env.docname:
            for other in others:
                domain.objects[other] = entry._replace(aliased=True)


def require_every_name(app: Sphinx, env: BuildEnvironment) -> None:
    if missing := sorted({*api_pages.NAMES} - env.domains.python_domain.objects.keys()):
        logging.getLogger(__name__).warning("The API reference lacks %s", ", ".join(missing))


def link_code(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    objects = app.env.domains.python_domain.objects
    for code in [*doctree.findall(nodes.literal)]:
        entry = objects.get(entry_by_spelling().get(code.astext().partition("(")[0], ""))
        if entry and may_link(code, entry.node_id):
            link = make_refnode(app.builder, docname, entry.docname, entry.node_id, [])
            code.replace_self(link)
            link += code


def may_link(node: nodes.Element, target: str) -> bool:
    """Not in a link or a title, nor in the entry that it would lead to."""
    while node := node.parent:
        is_target = isinstance(node, addnodes.desc) and target in node[0]["ids"]
        if is_target or isinstance(node, nodes.reference | nodes.title):
            return False
    return True


def drop_common_arguments(app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """Those that all layers or all optimizers take stand in the base class's entry alone."""
    if kind == "class" and (base := api_pages.common_base(value)):
        text, common = "\n".join(lines), arguments_in(inspect.getdoc(base) or "")
        for key, meaning in arguments_in(text).items():
            if common.get(key) == meaning and key != "learning_rate":
                text = re.sub(rf"^ {{4}}{key}:.*\n( {{5}}.*\n)*", "", f"{text}\n", count=1, flags=re.MULTILINE)
        lines[:] = re.sub(r"^Args:\n(?! )", "", text, flags=re.MULTILINE).splitlines()


def state_no_type(app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """Napoleon takes what stands before a colon for the type of an attribute or a result, so give an empty one."""
    if lines and lines[0] and kind in ("attribute", "property"):
        lines[0] = f": {lines[0]}"
    if "Returns:" in lines:
        first = lines.index("Returns:") + 1
        lines[first] = f"    : {lines[first].lstrip()}"


def setup(app: Sphinx) -> None:
    for edit in (drop_common_arguments, state_no_type):
        app.connect("autodoc-process-docstring", edit, priority=400)  # before napoleon
    app.connect("doctree-read", enter_other_names)
    app.connect("env-check-consistency", require_every_name)
    app.connect("doctree-resolved", link_code)
