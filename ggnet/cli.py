"""The `ggnet` command."""

import argparse
import functools
import json
import math
import os
import sys
from collections.abc import Sequence

from ggnet.backend import devices
from ggnet.base.machine import format_bytes
from ggnet.diagnostics import runner
from ggnet.errors import GgnetError
from ggnet.models import load_model
from ggnet.version import __version__


def _devices(options: argparse.Namespace) -> int:
    rows = devices.describe()
    if options.json:
        print(json.dumps(rows, indent=2))
        return 0
    print(f"ggnet {__version__}, ggml {rows[0]['ggml']}")
    for row in rows:
        found = (
            f"{row['name']} ({row['kind']}), {format_bytes(row['memory'])}," if row["available"] else "not available."
        )
        print(f"{row['backend']:9} {found} {row['detail']}")
    return 0


def _diagnose(options: argparse.Namespace) -> int:
    model = load_model(options.model, backend="cpu") if options.model else None
    arch = [name for group in options.arch or [] for name in group.split(",")]
    report = None if options.json else functools.partial(print, flush=True)
    results = runner.run(model, None, None, arch, options.backend, options.require_vulkan, options.timeout, report)
    if options.json:
        # JSON has no NaN.
        rows = [one._replace(value=None) if one.value and not math.isfinite(one.value) else one for one in results]
        print(json.dumps([row._asdict() for row in rows], indent=2))
    return int(any(result.status in ("FAIL", "ERROR") for result in results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ggnet", description="Check a ggnet installation.")
    parser.add_argument("--version", action="version", version=f"ggnet {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    listing = commands.add_parser("devices", help="list the devices, and say why Vulkan is missing if it is")
    listing.add_argument("--json", action="store_true", help="print JSON")
    listing.set_defaults(run=_devices)

    check = commands.add_parser("diagnose", help="take models through fit, save, load, freeze, resume and Vulkan")
    check.add_argument("model", nargs="?", help="a model file to check, on made-up data, in place of the built-in ones")
    check.add_argument("--arch", action="append", metavar="NAME[,NAME]", help="only these built-in architectures")
    check.add_argument("--backend", default="auto", help="where the steps run: auto, cpu, vulkan or vulkan:N")
    check.add_argument("--require-vulkan", action="store_true", help="a missing Vulkan device is an error, not a skip")
    check.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="the limit for one step (600)")
    check.add_argument("--json", action="store_true", help="print JSON")
    check.set_defaults(run=_diagnose)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a check fails, and 2 for bad arguments or files."""
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except GgnetError as error:
        print(f"ggnet: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Keep Python's last flush from complaining too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
