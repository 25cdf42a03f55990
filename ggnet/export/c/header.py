"""The text of `<name>.h`."""

from ggnet.export.c.constants import Weights
from ggnet.export.c.interface import Interface, Port
from ggnet.export.c.text import comment
from ggnet.models import Model
from ggnet.version import __version__


def write(model: Model, interface: Interface, weights: Weights) -> str:
    name, upper = interface.name, interface.name.upper()
    parts = [
        comment(f"The model {model.name!r}, exported by ggnet {__version__}. Compile {name}.c as C99, and link libm."),
        f"#ifndef {upper}_H\n#define {upper}_H",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *(_port(upper, port, "Input") for port in interface.inputs),
        *(_port(upper, port, "Output") for port in interface.outputs),
        f"#define {upper}_OK 0\n"
        f"#define {upper}_NOT_FINITE (-1) /* an input holds NaN or infinity */\n"
        f"#define {upper}_BAD_ID (-2) /* a token id is out of range, or not whole */\n"
        f"#define {upper}_BAD_LENGTH (-3) /* `length` is below 1, or too long to index with an int */",
        _state(interface),
        *_functions(interface),
        "/* The weights by name, up to an entry whose name is null. `type` is 0 for float, 1 for int and 3 for int8,\n"
        "   and `size` is in bytes. */\n"
        f"typedef struct {name}_array {{\n    const char *name;\n    int type;\n    int size;\n    const void *data;\n"
        f"}} {name}_array;\nextern const {name}_array {name}_arrays[];",
        *_layer_macros(upper, weights),
        "#ifdef __cplusplus\n}\n#endif",
        "#endif",
    ]
    return "\n\n".join(parts) + "\n"


def _port(upper: str, port: Port, kind: str) -> str:
    shape = (port.length, *port.shape) if port.is_sequence else port.shape
    about = [f"{kind} {port.end.name!r}: floats of shape {shape}, the last axis fastest."]
    if port.end.columns:
        about.append("The model was fitted on a data frame. These are its columns, unscaled; true is 1 and false is 0.")
        about += [f"{port.name}[{number}]: {column}" for number, column in enumerate(port.end.columns)]
    sizes = {"SIZE": port.size}
    if port.is_sequence:
        sizes = {"LENGTH": port.length, "SIZE": port.length * port.size} if port.length else {}
        sizes |= {"FRAME_SIZE": port.size} | ({"MAX_FRAMES": port.most} if kind == "Output" else {})
    return "\n".join([comment(*about), *(f"#define {upper}_{port.name.upper()}_{end} {n}" for end, n in sizes.items())])


def _state(interface: Interface) -> str:
    fields = []
    if not interface.why_no_frames:
        about = "the frames that the latest call wrote to each output; 1 for all of an output without time"
        fields.append(f"int written[{len(interface.outputs)}]; /* {about} */")
    if interface.counters:
        fields.append(f"int counters[{interface.counters}];")
    if interface.memory:
        fields.append(f"float memory[{interface.memory}];")
    fields.append(f"float scratch[{max(interface.scratch, 1)}];")
    about = comment(
        "All the memory that the model writes, so on a small device make it static. Each thread and each stream "
        "needs its own. It holds no pointer, and a copy is a snapshot."
    )
    name = f"{interface.name}_state"
    return "\n".join([about, f"typedef struct {name} {{", *(f"    {field}" for field in fields), f"}} {name};"])


def _functions(interface: Interface) -> list[str]:
    name, upper = interface.name, interface.name.upper()
    about_run = f"Predict for one example. Returns {upper}_OK or an error. No output may overlap an input."
    run = f"int {name}_run({interface.parameters(length=interface.takes_length)});"
    reset = f"void {name}_reset({name}_state *state);"
    if interface.why_no_frames:
        return [
            comment("Clear the state. This model carries nothing from call to call.") + f"\n{reset}",
            comment(about_run) + f"\n{run}",
            comment(f"There is no {name}_frame, because {interface.why_no_frames}") + f"\n#define {upper}_HAS_FRAME 0",
        ]
    if interface.takes_length:
        about_run += " Sequences have `length` frames. An output's are at most `length` times its MAX_FRAMES."
    about_frame = (
        "Take the next frame of each sequence, and all of any other input. An output with time gets from 0 to its "
        "MAX_FRAMES new frames; one without gets its value for the sequence so far, once there is one. Returns "
        "state->written[0], or an error, after which the stream can go on as if the call had not been made."
    )
    if interface.fails_late:
        about_frame += f" Not so after {upper}_BAD_ID, because this model computes ids from its state: reset it."
    return [
        comment("Start a new sequence. A state that is all zeros has been reset.") + f"\n{reset}",
        comment(f"{about_run} It resets the state first, and leaves it at the sequence's end.") + f"\n{run}",
        comment(about_frame) + f"\n#define {upper}_HAS_FRAME 1\nint {name}_frame({interface.parameters()});",
    ]


def _layer_macros(upper: str, weights: Weights) -> list[str]:
    parts, short = [], []
    for path, stem, macros in weights.macros:
        sizes = {f"{stem.upper()}_{end}": size for end, size in macros.items()}
        if sizes:
            parts.append(
                "\n".join([comment(f"Layer {path!r}"), *(f"#define {upper}_{x} {n}" for x, n in sizes.items())])
            )
        short += [
            f"#ifndef {x}\n#define {x} {n}\n#else\n#undef {x}\n#define {x} (ambiguous add_the_model_name)\n#endif"
            for x, n in sizes.items()
        ]
    about = comment("The same under Opus's names. One that two included models share is an error to use.")
    return [*parts, "\n".join([about, *short])] if short else []
