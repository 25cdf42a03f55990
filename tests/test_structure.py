"""Rules for the source that ruff and import-linter cannot state. `make lint` runs them too."""

import ast
import functools
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "ggnet"
#: Those of `NamedTuple` and `os`, which are public.
NOT_OURS = {"_replace", "_asdict", "_fields", "_exit"}


@functools.cache
def modules(root):
    return [
        (
            path.relative_to(root),
            path.relative_to(root).parts[0].removesuffix(".py"),
            ast.parse(path.read_text("utf-8")),
        )
        for path in sorted(root.rglob("*.py"))
    ]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NOT_OURS


def name_of(node):
    return node.id if isinstance(node, ast.Name) else None


def is_own(node):
    """A subclass may use and override what it inherits."""
    return name_of(node) in ("self", "cls") or (isinstance(node, ast.Call) and name_of(node.func) == "super")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node.value):
            yield node.attr


def used_in(tree):
    """Names that are taken from another object, also through `getattr` and its kin."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_own(node.value):
            yield node.attr, node.lineno
        elif isinstance(node, ast.Call) and name_of(node.func) in ("getattr", "hasattr", "setattr"):
            yield str(getattr(node.args[1], "value", "")), node.lineno
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith(("__dict__", ")")):
            yield str(getattr(node.slice, "value", "")), node.lineno


def trespasses(root=SOURCE):
    owners, found = defaultdict(set), []
    for _, package, tree in modules(root):
        for name in defined_in(tree):
            owners[name].add(package)
    for path, package, tree in modules(root):
        uses = [(name, line) for name, line in used_in(tree) if owners[name] and package not in owners[name]]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and f"{node.module}.".split(".")[:2] != ["ggnet", package]:
                uses += [(alias.name, node.lineno) for alias in node.names]
        found += [f"{path}:{line} {name}" for name, line in uses if is_private(name)]
    return found


def test_no_package_touches_the_private_names_of_another():
    assert trespasses() == []


def test_a_trespass_is_found(tmp_path):
    (tmp_path / "a.py").write_text("class A:\n    def _hidden(self): ...\n")
    lines = "x._hidden()", "getattr(x, '_hidden')", "vars(x)['_hidden']", "from ggnet.a import _other", "self._hidden()"
    (tmp_path / "b.py").write_text("\n".join(lines))
    assert sorted(trespasses(tmp_path)) == ["b.py:1 _hidden", "b.py:2 _hidden", "b.py:3 _hidden", "b.py:4 _other"]


def test_only_the_record_of_built_in_classes_reads_the_name_of_a_module():
    def reads_one(node):
        is_attribute = isinstance(node, ast.Attribute) and node.attr == "__module__" and isinstance(node.ctx, ast.Load)
        return is_attribute or (isinstance(node, ast.Constant) and node.value == "__module__")

    assert [str(path) for path, _, tree in modules(SOURCE) for x in ast.walk(tree) if reads_one(x)] == [
        "base/watching.py"
    ]


def test_no_two_files_share_a_name():
    names = [path.name for path in SOURCE.rglob("*.py") if path.stem != "__init__"]
    assert {name for name in names if names.count(name) > 1} == set()
