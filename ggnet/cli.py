"""The `ggnet` command."""

import argparse
import functools
import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ggnet.backend import devices
from ggnet.backend.packed import PACKED_TYPES
from ggnet.base import tree
from ggnet.base.codec import UnknownObjectError
from ggnet.base.machine import format_bytes
from ggnet.diagnostics import benchmark, comparison, runner, samples
from ggnet.diagnostics.workloads import STANDARD
from ggnet.errors import GgnetError
from ggnet.export import export_c, export_onnx
from ggnet.formats.loading import load_model
from ggnet.quant import on_disk
from ggnet.quant.quantizing import quantization_report, quantize
from ggnet.version import __version__


def _model_in(path: str, compile: bool = True) -> Any:
    """Of a fit, only the model."""
    return load_model(path, None, compile, "cpu", around={})


def _print_json(value: Any) -> None:
    # JSON has no NaN.
    print(
        json.dumps(
            tree.transform(lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, value), indent=2
        )
    )


def _devices(options: argparse.Namespace) -> int:
    rows = devices.describe(options.retry)
    if options.json:
        _print_json(rows)
        return 0
    print(f"ggnet {__version__}, ggml {rows[0]['ggml']}")
    for row in rows:
        facts = [f"{row['name']} ({row['kind']})", row["driver"], format_bytes(row["memory"])] if row["name"] else []
        detail = row["detail"] if row["available"] else f"not available. {row['detail']}"
        print(f"{row['backend']:9} {', '.join(filter(None, [*facts, detail]))}")
    return 0


def _diagnose(options: argparse.Namespace) -> int:
    model = _model_in(options.model) if options.model else None
    arch = [name for group in options.arch or [] for name in group.split(",")]
    report = None if options.json else functools.partial(print, flush=True)
    results = runner.run(model, None, None, arch, options.backend, options.require_vulkan, options.timeout, report)
    if options.json:
        _print_json([result._asdict() for result in results])
    return int(any(result.status in ("FAIL", "ERROR") for result in results))


def _print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> str:
        text = f"{value:.6g}" if isinstance(value, float) else str(value)
        # A name comes from a file, and must not steer the terminal.
        return text if text.isprintable() else ascii(text)

    lines = [list(rows[0]), *([cell(value) for value in row.values()] for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _report(options: argparse.Namespace, rows: Sequence[Mapping[Any, Any]], last_line: str = "") -> int:
    if options.json:
        _print_json(rows)
    else:
        _print_table(rows)
        print(last_line, end="\n" if last_line else "")
    return 0


def _parity(options: argparse.Namespace) -> int:
    model = _model_in(options.model)
    given = samples.read(model, options.data) if options.data else samples.made_up(model)
    rows = comparison.compare(model, given, options.backend, options.batch_size)
    first = comparison.first_to_diverge(rows)
    _report(options, [row._asdict() for row in rows], f"First to diverge: {first!r}" if first else "All agree.")
    return int(first is not None)


def _benchmark(options: argparse.Namespace) -> int:
    models = [name for group in options.models or [] for name in group.split(",")]
    run, results = benchmark.Benchmark(options.backend, models, options.seconds), []
    if not options.json:
        facts = (benchmark.table_row(*pair) for pair in run.setup().items())
        print(benchmark.table_head("ggnet benchmark", ""), *facts, sep="\n", end="\n\n")
        print(benchmark.table_head(*run.columns.values()), flush=True)
    for result in run.results():
        results.append(result)
        if not options.json:
            print(run.markdown(result), flush=True)
    if options.json:
        _print_json({"setup": run.setup(), "results": results})
    else:
        print("\nTimes are per training step with Adam, through `fit`. Parity is the largest relative error.")
    return int(any(result["status"] in ("FAIL", "ERROR") for result in results))


def _inspect(options: argparse.Namespace) -> int:
    metadata, tensors = on_disk.inspect(options.file)
    rows = [tensor._asdict() for tensor in tensors]
    if options.json:
        _print_json({"metadata": metadata, "tensors": rows})
        return 0
    _print_table([{"key": key, "value": value} for key, value in metadata.items()])
    print()
    count, size = sum(math.prod(x.shape) for x in tensors), sum(x.bytes for x in tensors)
    return _report(options, rows, f"{len(rows)} tensors, {count:,} values, {format_bytes(size)}")


def _quantize(options: argparse.Namespace) -> int:
    on_disk.require_new_output(options.output, options.model, options.importance)
    model = _model_in(options.model)
    # Reversed, so that the first of two equal patterns counts.
    overrides = dict(options.override) | dict(reversed(options.override))
    small = quantize(model, options.type, options.importance, overrides)
    small.save(options.output, include_optimizer=False)
    before, after = (format_bytes(sum(weight.nbytes for weight in one.weights)) for one in (model, small))
    return _report(options, quantization_report(small).to_dict("records"), f"Weights: {before} -> {after}")


def _mix(options: argparse.Namespace) -> int:
    return _report(
        options, [swap._asdict() for swap in on_disk.mix(options.a, options.b, options.output, options.regex)]
    )


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _export_c(options: argparse.Namespace) -> int:
    model = _model_in(options.model, compile=False)
    quantize, sparse = options.quantize_layers or options.quantize, options.sparse_layers or options.sparse
    others = {"style": options.style, "struct": options.struct, "window": options.window}
    report = export_c(model, options.folder, options.name, quantize, sparse, **others)
    return _report(options, report.to_dict("records"))


def _export_onnx(options: argparse.Namespace) -> int:
    export_onnx(_model_in(options.model, compile=False), options.output, opset_version=options.opset_version)
    return _report(options, [{"file": options.output, "bytes": os.path.getsize(options.output)}])


def _finetune(options: argparse.Namespace) -> int:
    from ggnet.pretrained.finetuning import finetune

    return _report(options, [finetune(options)])


def _override(text: str) -> tuple[str, str]:
    pattern, equals, kind = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected REGEX=TYPE, such as 'head/=q8_0', got {text!r}")
    return pattern, kind


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ggnet", description="Check a ggnet installation, and work on model files.")
    parser.add_argument("--version", action="version", version=f"ggnet {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        added.add_argument("--json", action="store_true", help="print JSON")
        added.set_defaults(run=run)
        return added

    listing = command("devices", _devices, "list the devices, and say why Vulkan is missing or refused if it is")
    listing.add_argument("--retry", action="store_true", help="try and time each Vulkan device again")

    check = command("diagnose", _diagnose, "check models in training, in files, on Vulkan, as streams and as exports")
    check.add_argument("model", nargs="?", help="a model file to check, on made-up data, in place of the built-in ones")
    check.add_argument("--arch", action="append", metavar="NAME[,NAME]", help="only these built-in architectures")
    check.add_argument("--backend", default="auto", help="where the steps run: auto, cpu, vulkan or vulkan:N")
    check.add_argument("--require-vulkan", action="store_true", help="a missing Vulkan device is an error, not a skip")
    check.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="the limit for one step (600)")

    parity = command("parity", _parity, "compare each layer's output and gradients on Vulkan and on the CPU")
    parity.add_argument("model", help="a ggnet or Keras model")
    parity.add_argument("data", nargs="?", help="a .npz file with x and y, a .npy file or a .csv table; else made up")
    parity.add_argument("--backend", default="vulkan", help="vulkan, vulkan:N, or cpu for the kernels against ggml's")
    parity.add_argument("--batch-size", type=int, metavar="ROWS", help="how many of the first rows to use (32)")

    timing = command("benchmark", _benchmark, "time training steps on Vulkan and on the CPU, and print a table")
    timing.add_argument("--backend", help="vulkan, vulkan:N or cpu; by default Vulkan if there is a device")
    timing.add_argument("--models", action="append", metavar="NAME[,NAME]", help=f"only these of {', '.join(STANDARD)}")
    timing.add_argument("--seconds", type=float, default=60, help="the limit for all models together (60)")

    command("inspect", _inspect, "list the metadata and tensors of any GGUF file").add_argument("file")

    shrink = command("quantize", _quantize, "write a model with its weight matrices in a smaller type")
    shrink.add_argument("model", help="a ggnet or Keras model")
    shrink.add_argument("output")
    shrink.add_argument("type", help=", ".join(PACKED_TYPES))
    shrink.add_argument("--importance", metavar="FILE", help="an importance matrix, as GGUF or imatrix.dat")
    shrink.add_argument(
        "--override", action="append", default=[], type=_override, metavar="REGEX=TYPE",
        help="another type, or f32, for the weights whose names match; may be repeated",
    )  # fmt: skip

    mix = command("mix", _mix, "write the GGUF file A with those tensors of B whose names match")
    for name in ("a", "b", "output", "regex"):
        mix.add_argument(name, metavar=name.upper())

    tune = command("finetune", _finetune, "train LoRA adapters on a pretrained model; run it again to resume")
    tune.add_argument("model", help="a name on the Hugging Face hub, a folder, or a GGUF file of llama.cpp's")
    tune.add_argument(
        "data", help='JSON Lines, each with "messages", "prompt" and "completion", or "text" and any "label"'
    )
    tune.add_argument("output", help="a GGUF file: llama.cpp's for the Llama family, and otherwise ggnet's")
    tune.add_argument(
        "--quantize",
        type=str.lower,
        choices=PACKED_TYPES,
        metavar="TYPE",
        help="hold the base in this type, such as q4_0",
    )
    tune.add_argument(
        "--type",
        type=str.lower,
        choices=[*PACKED_TYPES, "f32"],
        default="f16",
        metavar="TYPE",
        help="of llama.cpp's file (f16)",
    )
    tune.add_argument("--adapter", action="store_true", help="write the adapters alone")
    tune.add_argument("--targets", metavar="REGEX", help="adapt only the layers whose paths match")
    tune.add_argument("--truncate", action="store_true", help="cut an example that is past the context length")
    tune.add_argument("--backend", default="auto", help="auto, cpu, vulkan or vulkan:N")
    numbers = {
        "rank": 8,
        "alpha": 16.0,
        "epochs": 3,
        "batch-size": 4,
        "learning-rate": 5e-4,
        "seed": 0,
        "backup-steps": 20,
    }
    for name, default in numbers.items():
        tune.add_argument(f"--{name}", type=type(default), default=default, metavar="N", help=f"({default:g})")

    export = command("export-c", _export_c, "write a model as NAME.h and NAME.c")
    export.add_argument("model", help="a ggnet or Keras model")
    export.add_argument("folder")
    export.add_argument("--name", help="a C identifier; the model's name by default")
    export.add_argument("--quantize", action="store_true", help="store the matrices as int8")
    export.add_argument("--sparse", action="store_true", help="leave out blocks of zeros")
    for flag in ("quantize", "sparse"):
        export.add_argument(f"--{flag}-layers", type=_names, metavar="NAME[,NAME]", help=f"--{flag}, for these alone")
    export.add_argument("--style", default="standalone", help="opus writes the weights for Opus's and RNNoise's builds")
    export.add_argument("--struct", help="with --style opus, the name of the model's type")
    export.add_argument("--window", type=int, metavar="N", help="causal attention sees only the latest N frames")

    export = command("export-onnx", _export_onnx, "write a model as an ONNX file")
    export.add_argument("model", help="a ggnet or Keras model")
    export.add_argument("output")
    export.add_argument(
        "--opset-version", type=int, metavar="N", help="by default the lowest from 18 on that the ops need"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a check fails, and 2 for bad arguments or files."""
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except UnknownObjectError as error:
        print(
            f"ggnet: The model uses your own {error.name!r}, which only Python can supply: "
            "load it with gg.load_model(path, custom_objects=...), and go on there.",
            file=sys.stderr,
        )
        return 2
    except GgnetError as error:
        print(f"ggnet: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Keep Python's last flush from complaining too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
