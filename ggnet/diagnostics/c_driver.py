"""A `main` around exported C. All that it knows of a model comes from the header, as for a user."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggnet.graph.tensor import Array

# Every buffer has its exact size, and the state starts as NaN, so a stray access shows.
_PRELUDE = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif
static void *spoilt(size_t bytes) { return memset(malloc(bytes), 255, bytes); }
static float *take(int count) {
    float *x = spoilt(sizeof(float) * count);
    if (fread(x, sizeof(float), count, stdin) != (size_t)count) exit(2);
    return x;
}
static void give(const float *y, int count) {
    fwrite(&count, sizeof count, 1, stdout);
    fwrite(y, sizeof(float), count, stdout);
}
static void report(float status) { give(&status, 1); }
"""
_MAIN = """
int main(int argc, char **argv) {
#ifdef _WIN32
_setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
"""
#: The status of one call, and then what it wrote to each output.
Call = list[Any]


class Rejected(Exception):
    """The C code gave an error's code. The message is its name, such as "BAD_ID"."""


def compiler() -> list[str] | None:
    """The command in `CC`, or else the first of the usual ones. None if it is not installed."""
    named = shlex.split(os.environ.get("CC", ""), posix=os.name == "posix")
    return next((x for x in ([named] if named else [["cc"], ["gcc"], ["clang"]]) if shutil.which(x[0])), None)


def macros_in(header: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"#define (\w+) \(?(-?\d+)", header)}


class Driver:
    """For one exported model. A subclass says how the program is run."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self.header = name, (folder / f"{name}.h").read_text()
        self.macros = {key.removeprefix(f"{name.upper()}_"): value for key, value in macros_in(self.header).items()}
        self.has_frame = bool(self.macros["HAS_FRAME"])
        self.has_flush = f"{name}_flush(" in self.header
        (signature,) = re.findall(rf"^int {name}_run\((.*)\);", self.header, re.MULTILINE)
        self.takes_length = "int length" in signature
        self.inputs, self.outputs = (re.findall(rf", {kind} \*(\w+)", signature) for kind in ("const float", "float"))

    def run(self, arguments: Sequence[str], data: bytes) -> bytes:
        """What the program writes when it reads `data`."""
        raise NotImplementedError

    def _macro(self, port: str, end: str) -> int:
        return self.macros.get(f"{port.upper()}_{end}", 0)

    def _frame(self, port: str) -> int:
        return self._macro(port, "FRAME_SIZE")

    def _call(self, function: str, length: object) -> str:
        """On new buffers for `length` frames."""
        lines, inputs = [], [x for x in self.inputs if not (function == "flush" and self._frame(x))]
        for port in inputs + self.outputs:
            size = str(self._macro(port, "SIZE"))
            if self._frame(port) and (function != "run" or self.takes_length):
                held = self._macro(port, "FLUSH_FRAMES") * (function != "frame")
                size = f"({length} * {self._macro(port, 'MAX_FRAMES') or 1} + {held}) * {self._frame(port)}"
            make = f"take({size})" if port in inputs else f"spoilt(sizeof(float) * {size})"
            lines.append(f"float *{port} = {make};")
        arguments = [*inputs, *["length"] * (function == "run" and self.takes_length), *self.outputs]
        lines.append(f"int status = {self.name}_{function}(state, {', '.join(arguments)}); report(status);")
        for number, port in enumerate(self.outputs):
            written = f"state->written[{number}]" if self.has_frame else "1"
            lines.append(
                f"give({port}, status < 0 ? 0 : {written} * {self._frame(port) or self._macro(port, 'SIZE')});"
            )
        return "\n".join([*lines, *(f"free({port});" for port in inputs + self.outputs)])

    def source(self) -> str:
        name = self.name
        by_frames = f"""
            {name}_reset(state);
            for (int t = 0; t < length; t++) {{
                {name}_state *copy = memcpy(spoilt(sizeof *state), state, sizeof *state);
                free(state);
                state = copy;
                memset(state->scratch, 255, sizeof state->scratch);
                {self._call("frame", 1)}
            }}
            {self._call("flush", 0) if self.has_flush else ""}"""
        return f"""
            #include "{name}.h"
            static void drive_{name}(int by_frames, int rows, int length) {{
                {name}_state *state = spoilt(sizeof *state);
                (void)length;
                for (int row = 0; row < rows; row++) {{
                    if (by_frames) {{ {by_frames if self.has_frame else ""} }} else {{ {self._call("run", "length")} }}
                }}
                free(state);
            }}"""

    def calls(self, x: Any, by_frames: bool) -> list[list[Call]]:
        """Those of each row. `x` is an array, or a list with one for each input."""
        arrays = [np.asarray(one, np.float32) for one in (x if isinstance(x, list) else [x])]
        timed = [bool(self._frame(port)) for port in self.inputs]
        rows, length = len(arrays[0]), arrays[timed.index(True)].shape[1] if any(timed) else 1
        count = length + self.has_flush if by_frames else 1
        data = b"".join(
            (one[row, t : t + 1] if by_frames and is_timed else one[row]).tobytes()
            for row in range(rows)
            for t in range(count)
            for one, is_timed in zip(arrays, timed, strict=True)
        )
        words = np.frombuffer(self.run([self.name, str(int(by_frames)), str(rows), str(length)], data), np.int32)
        parts = []
        while words.size:
            parts.append(words[1 : 1 + words[0]].view(np.float32))
            words = words[1 + words[0] :]
        rest = iter(parts)
        return [[[int(next(rest)[0]), *(next(rest) for _ in self.outputs)] for _ in range(count)] for _ in range(rows)]

    def predict(self, x: Any, by_frames: bool = False) -> list[Array]:
        """Each output as (rows, values)."""
        rows = self.calls(x, by_frames)
        if (status := min(call[0] for row in rows for call in row)) < 0:
            raise Rejected(next((name for name, value in self.macros.items() if value == status), status))

        def whole(port: str, parts: list[Array]) -> Array:
            return np.concatenate(parts) if self._frame(port) else next((x for x in parts[::-1] if x.size), parts[0])

        return [
            np.stack([whole(port, [call[number] for call in row]) for row in rows])
            for number, port in enumerate(self.outputs, 1)
        ]


def main_for(drivers: Iterable[Driver]) -> str:
    """The text of one program for all these models."""
    sources = {one.name: one.source() for one in drivers}
    choices = "".join(
        f'if (!strcmp(argv[1], "{name}")) drive_{name}(atoi(argv[2]), atoi(argv[3]), atoi(argv[4]));\n'
        for name in sources
    )
    return f"{_PRELUDE}{''.join(sources.values())}{_MAIN}{choices}return argc != 5;\n}}\n"
