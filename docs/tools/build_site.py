"""Builds the site into build/docs/html. Any warning fails it.

Sphinx reads a copy of the pages, beside which the generated ones can stand outside the repository.
"""

import argparse
import os
import re
import shutil
from pathlib import Path

import api_pages
from sphinx.cmd.build import build_main

TOOLS = Path(__file__).resolve().parent
DOCS, ROOT = TOOLS.parent, TOOLS.parents[1]
BUILD = ROOT / "build/docs"
SOURCE = BUILD / "source"
#: Each file of the repository that becomes a page, and the page.
PAGES = {
    **{path: SOURCE / path.relative_to(DOCS) for path in DOCS.rglob("*.md")},
    **{path: SOURCE / "examples" / f"{path.stem}.md" for path in ROOT.glob("examples/*.py")},
    ROOT / "CHANGELOG.md": SOURCE / "changelog.md",
    ROOT / "CONTRIBUTING.md": SOURCE / "taking-part.md",
}
#: The pages that these list stand below them in the sidebar.
LISTS = DOCS / "how-to/index.md", DOCS / "reference.md"


def relinked(path: Path) -> str:
    """A page's links work in the repository. Here they lead to a page, or else to the file as a download."""

    def moved(link: re.Match[str]) -> str:
        target = (path.parent / link[1]).resolve()
        return f"]({Path(os.path.relpath(PAGES.get(target, target), PAGES[path].parent)).as_posix()}"

    return re.sub(r"\]\((?!https?:)([\w./-]+)(?=[#)])", moved, path.read_text("utf-8"))


def page_of(path: Path) -> str:
    if path.suffix == ".py":
        return f"---\norphan: true\n---\n# examples/{path.name}\n\n```python\n{path.read_text('utf-8')}```\n"
    if path.parent.name == "tutorials":
        return f"{relinked(path)}\nThis page is also a notebook: {{nb-download}}`{path.stem}.ipynb`.\n"
    if path in LISTS:
        listed = re.findall(r"^- \[.*?\]\((.*?)\.md\)", path.read_text("utf-8"), re.MULTILINE)
        return "\n".join([relinked(path), "```{toctree}", ":hidden:", "", *listed, "```\n"])
    return relinked(path)


def write_source() -> None:
    wanted = {page: page_of(path) for path, page in PAGES.items()}
    wanted |= {SOURCE / "api" / name: text for name, text in api_pages.pages().items()}
    for stale in {*SOURCE.rglob("*.*")} - wanted.keys():
        stale.unlink()
    for page, text in wanted.items():
        # Sphinx reads again only what has been written.
        if not page.exists() or page.read_text("utf-8") != text:
            page.parent.mkdir(parents=True, exist_ok=True)
            page.write_text(text, "utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", action="store_true", help="go on from the last build, and its tutorials' output")
    parser.add_argument("--no-tutorials", action="store_true", help="do not run the tutorials, so need no network")
    options = parser.parse_args()
    if not options.keep:
        shutil.rmtree(BUILD, ignore_errors=True)
    write_source()
    mode = "off" if options.no_tutorials else "cache"
    flags = ["--quiet", "--fail-on-warning", "--conf-dir", TOOLS, "--doctree-dir", BUILD / "doctrees"]
    status = build_main([*map(str, (*flags, "--define", f"nb_execution_mode={mode}", SOURCE, BUILD / "html"))])
    if not status:
        print(f"The site is in {BUILD / 'html/index.html'}")
    return status


if __name__ == "__main__":
    raise SystemExit(main())
