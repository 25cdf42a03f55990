"""The text of `<name>.c`."""

import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

from ggnet.errors import ArgumentError
from ggnet.export.c import text
from ggnet.export.c.constants import Matrix, Weights
from ggnet.export.c.interface import Frames, Interface
from ggnet.graph.tensor import Array

_PARAGRAPHS = resources.files("ggnet.export.c").joinpath("runtime.c").read_text("ascii").strip().split("\n\n")[1:]
#: Each definition, by its name.
_RUNTIME = {re.findall(r"^(?:static [\w ]+|\}) (gg_\w+)", part, re.MULTILINE)[0]: part for part in _PARAGRAPHS}
#: Those with an underscore, as every name that comes from a user has.
RUNTIME_NAMES = [
    *_RUNTIME,
    "gg_advance",
    "gg_clocks",
    "gg_end",
    "gg_bad_id",
    "gg_bad_length",
    "gg_not_finite",
    "is_last",
]
#: Per NumPy type: C's, its number in the table, and the values to a line.
TYPES = {"float32": ("float", 0, 8), "int32": ("int", 1, 16), "int8": ("", 3, 16)}
_LARGEST = 2**31 - 1
#: The length of a sequence that has not ended.
_ENDLESS = "1LL << 40"


def write(interface: Interface, weights: Weights) -> str:
    name, upper, frames = interface.ends.name, interface.ends.name.upper(), interface.frames
    _require_room(4 * interface.scratch, 4 * (frames.memory if frames else 0))
    functions = _functions(interface)
    parts = [
        text.comment(f"Exported by ggnet. {name}.h says how to call it."),
        "#include <float.h>\n#include <limits.h>\n#include <math.h>\n#include <stdint.h>\n#include <string.h>",
        f'#include "{name}.h"',
        f"enum {{ {', '.join(f'gg_{x.lower()} = {upper}_{x}' for x in ('NOT_FINITE', 'BAD_ID', 'BAD_LENGTH'))} }};",
        *_runtime_for("".join(functions)),
        *arrays(weights, f"const {name}_array {name}_arrays[]", "int8_t"),
        *(_matrix(one) for one in weights.matrices.values() if f"&{one.name}_matrix," in interface.body),
        function(f"void {name}_reset({name}_state *state)", "memset(state, 0, sizeof *state);"),
        *functions,
    ]
    return "\n\n".join(parts) + "\n"


def _require_room(*sizes: int) -> None:
    if (largest := max(sizes)) > _LARGEST:
        raise ArgumentError(f"export_c: the model needs an array of {largest:,} bytes, but the limit is {_LARGEST:,}.")


def arrays(weights: Weights, table: str, byte: str) -> list[str]:
    """The definitions, and then the `table` of them all. `byte` is the type of int8."""
    _require_room(0, *(values.nbytes for values in weights.arrays.values()))
    rows = [
        f'    {{"{key}", {TYPES[values.dtype.name][1]}, {f"sizeof {key}" if values.size else 0}, {key}}},'
        for key, values in weights.arrays.items()
    ]
    definitions = [_array(key, values, byte) for key, values in weights.arrays.items()]
    return [*definitions, "\n".join([f"{table} = {{", *rows, "    {NULL, 0, 0, NULL}", "};"])]


def _runtime_for(body: str) -> list[str]:
    """Only what is called, because compilers warn of the rest."""
    code, used = re.sub(r"/\*.*?\*/", "", body, flags=re.DOTALL), []
    for name, part in reversed(_RUNTIME.items()):
        if re.search(rf"\b{name}\b", code):
            code += part
            used.append(part)
    return used[::-1]


def _array(name: str, values: Array, byte: str) -> str:
    kind, _, width = TYPES[values.dtype.name]
    # C has no empty arrays.
    items = values.ravel().tolist() or [0]
    show = text.literal if kind == "float" else str
    lines = (", ".join(map(show, items[start : start + width])) for start in range(0, len(items), width))
    return f"static const {kind or byte} {name}[{len(items)}] = {{\n    " + ",\n    ".join(lines) + "\n};"


def _matrix(matrix: Matrix) -> str:
    ends = "weights_float", "weights_int8", "scale", "weights_idx", "weights_diag"
    inputs, outputs = matrix.linear.shape
    pointers = ", ".join(f"{matrix.name}_{end}" if end in matrix.parts else "NULL" for end in ends)
    return f"static const gg_matrix {matrix.name}_matrix = {{\n    {pointers}, {inputs}, {outputs}\n}};"


def function(signature: str, *statements: str, body: str = "") -> str:
    return "\n".join([signature, "{", *([body] if body else []), *(f"    {line}" for line in statements), "}"])


def _functions(interface: Interface) -> list[str]:
    # Names without an underscore, so that no parameter can hide an array.
    names = [f"in{n}" for n in range(len(interface.inputs))], [f"out{n}" for n in range(len(interface.outputs))]
    run = f"int {interface.ends.name}_run({interface.parameters(names, interface.takes_length)})"
    body = "    " + " ".join(f"(void){x};" for x in names[0]) + f"\n{interface.body}"
    if interface.frames is None:
        return [function(run, "return 0;", body=body)]
    return list(_frame_functions(interface, interface.frames, names, run, body))


def _frame_functions(interface: Interface, frames: Frames, names: Any, run: str, body: str) -> Iterator[str]:
    name, count, inputs = interface.ends.name, len(frames.clocks), list(zip(names[0], interface.inputs, strict=True))

    def call(callee: str, frame: str | None, *others: str) -> str:
        """`frame` is the argument for a sequence, as a format; None leaves it out."""
        given = [(frame or "").format(x, port.size) if port.is_sequence else x for x, port in inputs]
        return f"{callee}({', '.join(filter(None, ['state', *given, *names[1], *others]))})"

    def counted(signature: str, work: str) -> str:
        start, end = "memset(state->written, 0, sizeof state->written);", "return status ? status : state->written[0];"
        return function(signature, start, f"const int status = {work};", end)

    def loop(condition: str, work: str) -> str:
        lines = f"for (int t = 0; {condition}; t++) {{", f"const int status = {work};", "if (status) return status;"
        return "\n        ".join(lines) + "\n    }"

    yield function("static void gg_clocks(long long fed, long long *counts)", *frames.clocks)
    start = [
        f"long long from[{count}], to[{count}], last[{count}];",
        "gg_clocks(state->position, from);",
        "gg_clocks(state->position + 1, to);",
        "gg_clocks(end, last);",
        "(void)is_last;",
    ]
    about = text.comment("One frame of a sequence of `end`. Its results go after those that `written` counts.")
    signature = f"{about}\nstatic int gg_advance({interface.parameters(names)}, long long end, int is_last)"
    yield function(signature, "state->position++;", "return 0;", body="".join(f"    {x}\n" for x in start) + body)
    yield counted(f"int {name}_frame({interface.parameters(names)})", call("gg_advance", "{}", _ENDLESS, "1"))
    if frames.delay:
        fits = [f"long long last[{count}];", "gg_clocks(end, last);", f"if (!({frames.ending})) return gg_bad_length;"]
        yield function(
            f"static int gg_end({interface.parameters(names, is_flush=True)})",
            "const long long end = state->position;",
            *fits * bool(frames.ending),
            loop(f"end && t < {frames.delay}", call("gg_advance", "NULL", "end", f"t == {frames.delay - 1}")),
            "state->position = 0;",
            "memset(state->memory, 0, sizeof state->memory);",
            "return 0;",
        )
        yield counted(f"int {name}_flush({interface.parameters(names, is_flush=True)})", call("gg_end", None))
    sequences = [port for port in (*interface.inputs, *interface.outputs) if port.is_sequence]
    length, widest = sequences[0].length or "length", max(x.size * (x.most + x.held_back) for x in sequences)
    yield function(
        run,
        *[f"if (length < 1 || length > INT_MAX / {widest}) return gg_bad_length;"] * interface.takes_length,
        f"{name}_reset(state);",
        loop(f"t < {length}", call("gg_advance", "{} + {} * t", _ENDLESS, f"t == {length} - 1")),
        f"return {call('gg_end', None) if frames.delay else 0};",
    )
