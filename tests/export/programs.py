"""Many exported models in one C program, which is compiled strictly and with the sanitizers."""

import os
import re
import shlex
import subprocess

import numpy as np

from ggnet.base import tree
from ggnet.export import export_c

CC = shlex.split(os.environ.get("CC", "cc"))
STRICT = "-Wall -Wextra -Werror -pedantic -Wshadow -Wvla -Wdouble-promotion".split()
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all".split()

# Every buffer has its exact size, and the state starts as NaN, so a stray access shows.
PRELUDE = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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


def compiled(folder, main):
    """The program made of `main` and all the C in `folder`."""
    (folder / "main.c").write_text(main)
    flags = ["-std=c99", *STRICT, *SANITIZERS, *shlex.split(os.environ.get("CFLAGS", ""))]
    done = subprocess.run([*CC, *flags, *folder.glob("*.c"), "-lm", "-o", folder / "main"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[:5000]
    return folder / "main"


def output_of(program, *arguments, data=b""):
    # LeakSanitizer cannot work under some debuggers and containers, and the models allocate nothing.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run([program, *map(str, arguments)], input=data, capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()[:5000]
    return done.stdout


def macros_in(header):
    return {name: int(value) for name, value in re.findall(r"#define (\w+) \(?(-?\d+)", header)}


class Exported:
    """One model. All that is known of its C comes from the header, as for a user."""

    def __init__(self, model, folder, name, **options):
        self.model, self.name = model, name
        self.report = export_c(model, folder, name, **options)
        self.header = (folder / f"{name}.h").read_text()
        self.macros = {key.removeprefix(f"{name.upper()}_"): value for key, value in macros_in(self.header).items()}
        self.has_frame = bool(self.macros["HAS_FRAME"])
        self.has_flush = f"{name}_flush(" in self.header
        signature = re.search(rf"int {name}_run\((.*)\);", self.header)[1]
        self.takes_length = "int length" in signature
        self.inputs, self.outputs = (re.findall(rf", {kind} \*(\w+)", signature) for kind in ("const float", "float"))

    def _macro(self, port, end):
        return self.macros.get(f"{port.upper()}_{end}")

    def driver(self):
        name, frame = self.name, lambda port: self._macro(port, "FRAME_SIZE")

        def call(function, length):
            """On new buffers for `length` frames."""
            lines = []
            ports = [x for x in self.inputs if not (function == "flush" and frame(x))] + self.outputs
            for port in ports:
                size = self._macro(port, "SIZE")
                if frame(port) and (function != "run" or self.takes_length):
                    held = (function != "frame" and self._macro(port, "FLUSH_FRAMES")) or 0
                    size = f"({length} * {self._macro(port, 'MAX_FRAMES') or 1} + {held}) * {frame(port)}"
                make = f"take({size})" if port in self.inputs else f"spoilt(sizeof(float) * {size})"
                lines.append(f"float *{port} = {make};")
            arguments = [
                *ports[: -len(self.outputs)],
                *["length"] * (function == "run" and self.takes_length),
                *self.outputs,
            ]
            lines.append(f"int status = {name}_{function}(state, {', '.join(arguments)}); report(status);")
            for number, port in enumerate(self.outputs):
                written = f"state->written[{number}]" if self.has_frame else "1"
                lines.append(f"give({port}, status < 0 ? 0 : {written} * {frame(port) or self._macro(port, 'SIZE')});")
            return "\n".join([*lines, *(f"free({port});" for port in ports)])

        by_frames = f"""
            {name}_reset(state);
            for (int t = 0; t < length; t++) {{
                {name}_state *copy = memcpy(spoilt(sizeof *state), state, sizeof *state);
                free(state);
                state = copy;
                memset(state->scratch, 255, sizeof state->scratch);
                {call("frame", 1)}
            }}
            {call("flush", 0) if self.has_flush else ""}"""
        return f"""
            #include "{name}.h"
            static void drive_{name}(int by_frames, int rows, int length) {{
                {name}_state *state = spoilt(sizeof *state);
                (void)length;
                for (int row = 0; row < rows; row++) {{
                    if (by_frames) {{ {by_frames if self.has_frame else ""} }} else {{ {call("run", "length")} }}
                }}
                free(state);
            }}"""

    def calls(self, x, by_frames):
        """Per row and call: the status, then what was written to each output."""
        arrays = [np.asarray(one, np.float32) for one in (x if isinstance(x, list) else [x])]
        timed = [bool(self._macro(port, "FRAME_SIZE")) for port in self.inputs]
        rows, length = len(arrays[0]), arrays[timed.index(True)].shape[1] if any(timed) else 1
        count = length + self.has_flush if by_frames else 1
        data = b"".join(
            (one[row, t : t + 1] if by_frames and is_timed else one[row]).tobytes()
            for row in range(rows)
            for t in range(count)
            for one, is_timed in zip(arrays, timed, strict=True)
        )
        words = np.frombuffer(output_of(self.program, self.name, int(by_frames), rows, length, data=data), np.int32)
        parts = []
        while words.size:
            parts.append(words[1 : 1 + words[0]].view(np.float32))
            words = words[1 + words[0] :]
        rest = iter(parts)
        return [[[int(next(rest)[0]), *(next(rest) for _ in self.outputs)] for _ in range(count)] for _ in range(rows)]

    def predict(self, x, by_frames=False):
        """Each output as (rows, values)."""
        rows = self.calls(x, by_frames)
        assert all(call[0] >= 0 for row in rows for call in row)

        def whole(port, parts):
            return (
                np.concatenate(parts) if self._macro(port, "FRAME_SIZE") else [part for part in parts if part.size][-1]
            )

        return [
            np.stack([whole(port, [call[number] for call in row]) for row in rows])
            for number, port in enumerate(self.outputs, 1)
        ]


def expected(model, x):
    return [
        y.reshape(len(y), -1) for y in tree.leaves(model.predict(x[0] if isinstance(x, list) and len(x) == 1 else x))
    ]


def link(folder, models):
    """`models` is {label: model or (model, options)}. Gives {label: Exported}."""
    exported = {}
    for number, (label, given) in enumerate(models.items()):
        model, options = given if isinstance(given, tuple) else (given, {})
        exported[label] = Exported(model, folder, f"m{number}", **options)
    choices = "".join(
        f'if (!strcmp(argv[1], "{one.name}")) drive_{one.name}(atoi(argv[2]), atoi(argv[3]), atoi(argv[4]));\n'
        for one in exported.values()
    )
    main = f"\nint main(int argc, char **argv) {{\n{choices}return argc != 5;\n}}\n"
    program = compiled(folder, PRELUDE + "".join(one.driver() for one in exported.values()) + main)
    for one in exported.values():
        one.program = program
    return exported


def randomized(model, spread=0.5):
    """With no weight at a value, such as a bias of 0, that would hide a mistake."""
    random = np.random.default_rng(1)
    for weight in model.weights:
        values = weight.numpy() + spread * random.normal(size=weight.shape) / (1 if weight.ndim < 2 else 3)
        weight.assign(np.abs(values) + 0.1 if "variance" in weight.name else values)
    return model
