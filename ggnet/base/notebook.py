"""Output that is HTML in a notebook, and text elsewhere."""

import sys
from collections.abc import Callable
from typing import Any


def as_plain_text(html: str) -> str:
    """Keeps a notebook from reading $ in a name as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def show(text: str, html: str, print_fn: Callable[[str], Any] | None) -> None:
    if print_fn is None and "ipykernel" in sys.modules and sys.modules["IPython"].get_ipython():
        sys.modules["IPython.display"].display({"text/html": html, "text/plain": text}, raw=True)
        return
    for line in text.split("\n"):
        (print_fn or print)(line)
