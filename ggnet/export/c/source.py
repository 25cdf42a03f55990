"""The text of `<name>.c`."""

import re
from collections.abc import Sequence
from importlib import resources

from ggnet.errors import ArgumentError
from ggnet.export.c import text
from ggnet.export.c.constants import Matrix, Weights
from ggnet.export.c.interface import Interface
from ggnet.graph.tensor import Array

_PARAGRAPHS = resources.files("ggnet.export.c").joinpath("runtime.c").read_text("ascii").strip().split("\n\n")[1:]
#: Each definition, by its name.
_RUNTIME = {re.findall(r"^(?:static \w+|\}) (gg_\w+)", part, re.MULTILINE)[0]: part for part in _PARAGRAPHS}
#: Those with an underscore, as every name that comes from a user has.
RUNTIME_NAMES = [*_RUNTIME, "gg_advance", "gg_bad_id", "gg_not_finite", "is_last"]
#: Per NumPy type: C's, its number in the table, and the values to a line.
_TYPES = {"float32": ("float", 0, 8), "int32": ("int", 1, 16), "int8": ("int8_t", 3, 16)}
_LARGEST = 2**31 - 1


def write(interface: Interface, weights: Weights) -> str:
    name, upper = interface.name, interface.name.upper()
    largest = max(4 * interface.scratch, 4 * interface.memory, *(values.nbytes for values in weights.arrays.values()))
    if largest > _LARGEST:
        raise ArgumentError(f"export_c: the model needs an array of {largest:,} bytes, but the limit is {_LARGEST:,}.")
    matrices = [one for both in weights.matrices.values() for one in both if f"&{one.name}_matrix," in interface.body]
    table = [
        f'    {{"{key}", {_TYPES[values.dtype.name][1]}, {f"sizeof {key}" if values.size else 0}, {key}}},'
        for key, values in weights.arrays.items()
    ]
    parts = [
        text.comment(f"Exported by ggnet. {name}.h says how to call it."),
        "#include <float.h>\n#include <limits.h>\n#include <math.h>\n#include <stdint.h>\n#include <string.h>",
        f'#include "{name}.h"',
        f"enum {{ gg_not_finite = {upper}_NOT_FINITE, gg_bad_id = {upper}_BAD_ID }};",
        *_runtime_for(interface.body),
        *(_array(key, values) for key, values in weights.arrays.items()),
        *map(_matrix, matrices),
        "\n".join([f"const {name}_array {name}_arrays[] = {{", *table, "    {NULL, 0, 0, NULL}", "};"]),
        _function(f"void {name}_reset({name}_state *state)", "memset(state, 0, sizeof *state);"),
        *_functions(interface),
    ]
    return "\n\n".join(parts) + "\n"


def _runtime_for(body: str) -> list[str]:
    """Only what is called, because compilers warn of the rest."""
    code, used = re.sub(r"/\*.*?\*/", "", body, flags=re.DOTALL), []
    for name, part in reversed(_RUNTIME.items()):
        if re.search(rf"\b{name}\b", code):
            code += part
            used.append(part)
    return used[::-1]


def _array(name: str, values: Array) -> str:
    kind, _, width = _TYPES[values.dtype.name]
    # C has no empty arrays.
    items = values.ravel().tolist() or [0]
    show = text.literal if kind == "float" else str
    lines = (", ".join(map(show, items[start : start + width])) for start in range(0, len(items), width))
    return f"static const {kind} {name}[{len(items)}] = {{\n    " + ",\n    ".join(lines) + "\n};"


def _matrix(matrix: Matrix) -> str:
    ends = "weights_float", "weights_int8", "scale", "weights_idx", "weights_diag"
    pointers = ", ".join(f"{matrix.name}_{end}" if end in matrix.parts else "NULL" for end in ends)
    return f"static const gg_matrix {matrix.name}_matrix = {{\n    {pointers}, {matrix.inputs}, {matrix.outputs}\n}};"


def _function(signature: str, *statements: str, body: str = "") -> str:
    return "\n".join([signature, "{", *([body] if body else []), *(f"    {line}" for line in statements), "}"])


def _functions(interface: Interface) -> Sequence[str]:
    name, upper = interface.name, interface.name.upper()
    # Names without an underscore, so that no parameter can hide an array.
    inputs = [f"in{number}" for number in range(len(interface.inputs))]
    outputs = [f"out{number}" for number in range(len(interface.outputs))]
    parameters = interface.parameters(inputs + outputs)
    run = f"int {name}_run({interface.parameters(inputs + outputs, interface.takes_length)})"
    if interface.why_no_frames:
        return [_function(run, f"return {upper}_OK;", body=interface.body)]

    length = next(port.length for port in interface.inputs if port.is_sequence) or "length"
    widest = max(port.size * port.most for port in (*interface.inputs, *interface.outputs) if port.is_sequence)
    frames = [
        f"{x} + {port.size} * t" if port.is_sequence else x for x, port in zip(inputs, interface.inputs, strict=True)
    ]
    return [
        text.comment("One frame. Its results go after those that `written` counts.")
        + "\n"
        + _function(f"static int gg_advance({parameters}, int is_last)", f"return {upper}_OK;", body=interface.body),
        _function(
            f"int {name}_frame({parameters})",
            "memset(state->written, 0, sizeof state->written);",
            f"const int status = gg_advance({', '.join(['state', *inputs, *outputs])}, 1);",
            "return status ? status : state->written[0];",
        ),
        _function(
            run,
            *[f"if (length < 1 || length > INT_MAX / {widest}) return {upper}_BAD_LENGTH;"] * interface.takes_length,
            f"{name}_reset(state);",
            f"for (int t = 0; t < {length}; t++) {{",
            f"    const int status = gg_advance({', '.join(['state', *frames, *outputs])}, t == {length} - 1);",
            "    if (status) return status;",
            "}",
            f"return {upper}_OK;",
        ),
    ]
