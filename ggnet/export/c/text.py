"""Users' names and numbers, as C can hold them."""

import itertools
import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from ggnet.base import checks

#: With the longest suffix, this stays inside the 63 characters that C promises to tell apart.
_LONGEST = 32
#: A header of one of these names would hide the system's, once its folder is on the include path.
_SYSTEM_HEADERS = (
    "alloca assert complex ctype endian errno features fenv float inttypes iso646 limits locale malloc math memory "
    "pthread sched setjmp signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib stdnoreturn string "
    "strings tgmath threads time uchar unistd wchar wctype"
).split()


def identifier(name: str, fallback: str) -> str:
    """ASCII letters and digits with single underscores between them, since C and C++ reserve other underscores."""
    plain = "".join(x for x in unicodedata.normalize("NFKD", name) if not unicodedata.combining(x))
    words = re.findall(r"[A-Za-z0-9]+", plain)
    if not words or words[0][0].isdigit():
        words.insert(0, fallback)
    return "_".join(words)[:_LONGEST].rstrip("_")


def model_name(value: Any) -> str:
    if identifier(checks.text(value), "model") != value:
        raise checks.Expected(
            f"a C identifier of up to {_LONGEST} letters, digits and inner underscores, such as {default_name(value)!r}"
        )
    if value.lower() in _SYSTEM_HEADERS:
        raise checks.Expected(f"other than the name of the system's header {value.lower()}.h")
    return str(value)


def default_name(name: str) -> str:
    name = identifier(name, "model")
    return f"{name}_model" if name.lower() in _SYSTEM_HEADERS else name


class Names:
    """Hands out identifiers that differ even in upper case, which is how macros spell them."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {name.lower() for name in reserved}

    def claim(self, stem: str, forms: Iterable[str] = ("{}",)) -> str:
        """`stem`, with a number if needed, such that it is free in each of the `forms`."""
        patterns = list(forms)
        for number in itertools.count(1):
            candidate = stem if number == 1 else f"{stem}_{number}"
            wanted = {pattern.format(candidate).lower() for pattern in patterns}
            if not wanted & self._taken:
                break
        self._taken |= wanted
        return candidate


def comment(*paragraphs: str) -> str:
    """Any text as a comment that it can neither end nor leave."""
    lines = []
    for paragraph in paragraphs:
        plain = re.sub(r"[^ -~]", lambda match: ascii(match[0])[1:-1], paragraph)
        # The third pair starts a trigraph.
        plain = re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", plain)
        lines += textwrap.wrap(plain, 110, break_on_hyphens=False) or [""]
    return "/* " + "\n   ".join(lines).replace("\n   \n", "\n\n") + " */"


def literal(value: float) -> str:
    """A float32. Nine digits always read back exactly."""
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    digits = f"{value:.9g}"
    return f"{digits}f" if "." in digits or "e" in digits else f"{digits}.0f"


def number(value: Any) -> str:
    """`value`, rounded to float32, as an operand."""
    with np.errstate(over="ignore"):
        digits = literal(float(np.float32(value)))
    return f"({digits})" if digits.startswith("-") else digits
