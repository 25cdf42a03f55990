"""The text of `<name>.h`."""

from collections.abc import Iterator

from ggnet.export.c.constants import Weights
from ggnet.export.c.interface import Interface
from ggnet.export.c.text import comment
from ggnet.version import __version__


def write(model: str, interface: Interface, weights: Weights) -> str:
    name, upper = interface.ends.name, interface.ends.name.upper()
    parts = [
        comment(f"The model {model!r}, exported by ggnet {__version__}. Compile {name}.c as C99, and link libm."),
        f"#ifndef {upper}_H\n#define {upper}_H",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *_ports(interface),
        f"#define {upper}_OK 0\n"
        f"#define {upper}_NOT_FINITE (-1) /* an input holds NaN or infinity */\n"
        f"#define {upper}_BAD_ID (-2) /* a token id is out of range, or not whole */\n"
        f"#define {upper}_BAD_LENGTH (-3) /* the model does not take a sequence of this length */",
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


def _ports(interface: Interface) -> Iterator[str]:
    ends = interface.ends
    for side, (kind, ports) in enumerate((("Input", interface.inputs), ("Output", interface.outputs))):
        for port, title, label in zip(ports, ends.titles[side], ends.labels[side], strict=True):
            shape = (port.length, *port.shape) if port.is_sequence else port.shape
            about = comment(f"{kind} {title!r}: floats of shape {shape}, the last axis fastest.", *ends.notes[side])
            sizes = {"SIZE": port.size}
            if port.is_sequence:
                sizes = {"LENGTH": port.length, "SIZE": port.length * port.size} if port.length else {}
                sizes |= {"FRAME_SIZE": port.size} | ({"MAX_FRAMES": port.most} if side else {})
                sizes |= {"FLUSH_FRAMES": port.held_back} if side else {}
            yield "\n".join(
                [about, *(f"#define {f'{ends.name}_{label}'.upper()}_{end} {n}" for end, n in sizes.items())]
            )


def _state(interface: Interface) -> str:
    fields = []
    if frames := interface.frames:
        about = "the frames that the latest call wrote to each output; 1 for all of an output without time"
        fields += [
            f"int written[{len(interface.outputs)}]; /* {about} */",
            "long long position; /* the frames taken */",
        ]
        fields += [f"float memory[{frames.memory}];"] * bool(frames.memory)
    fields.append(f"float scratch[{max(interface.scratch, 1)}];")
    about = comment(
        "All the memory that the model writes, so on a small device make it static. Each thread and each stream "
        "needs its own. It holds no pointer, and a copy is a snapshot."
    )
    name = f"{interface.ends.name}_state"
    return "\n".join([about, f"typedef struct {name} {{", *(f"    {field}" for field in fields), f"}} {name};"])


def _functions(interface: Interface) -> list[str]:
    name, upper = interface.ends.name, interface.ends.name.upper()
    about_run = f"Predict for one example. Returns {upper}_OK or an error. No output may overlap an input."
    run = f"int {name}_run({interface.parameters(length=interface.takes_length)});"
    reset = f"void {name}_reset({name}_state *state);"
    if not (frames := interface.frames):
        return [
            comment("Clear the state. This model carries nothing from call to call.") + f"\n{reset}",
            comment(about_run) + f"\n{run}",
            comment(f"There is no {name}_frame, because {interface.why_no_frames}") + f"\n#define {upper}_HAS_FRAME 0",
        ]
    if interface.takes_length:
        about_run += " Sequences have `length` frames. An output has at most `length` * MAX_FRAMES + FLUSH_FRAMES."
    about_frame = (
        "Take the next frame of each sequence, and all of any other input. An output with time gets from 0 to its "
        "MAX_FRAMES new frames; one without gets its value for the sequence so far, once there is one. Returns "
        "state->written[0], or an error, after which the stream can go on as if the call had not been made."
    )
    if frames.fails_late:
        about_frame += f" Not so after {upper}_BAD_ID, because this model computes ids from its state: reset it."
    about_flush = (
        "End the sequence: give each output the frames that were held back, at most its FLUSH_FRAMES, and start anew. "
        f"Returns as {name}_frame does."
    )
    if frames.ending:
        about_flush += f' Strided "same" padding fits only some lengths. After any other, it is {upper}_BAD_LENGTH.'
    flush = comment(about_flush) + f"\nint {name}_flush({interface.parameters(is_flush=True)});"
    ending = "ends with a flush" if frames.delay else "leaves it at the sequence's end"
    return [
        comment("Start a new sequence. A state that is all zeros has been reset.") + f"\n{reset}",
        comment(f"{about_run} It resets the state first, and {ending}.") + f"\n{run}",
        comment(about_frame) + f"\n#define {upper}_HAS_FRAME 1\nint {name}_frame({interface.parameters()});",
        comment("The most frames by which an output lags, because it needs later ones.")
        + f"\n#define {upper}_LATENCY {frames.delay}",
        *[flush] * bool(frames.delay),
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
