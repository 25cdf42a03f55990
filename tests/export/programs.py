"""Many exported models in one C program, which is compiled strictly and with the sanitizers."""

import os
import shlex
import subprocess

import numpy as np

from ggnet.base import tree
from ggnet.diagnostics.c_driver import Driver, macros_in, main_for  # noqa: F401
from ggnet.export import export_c

CC = shlex.split(os.environ.get("CC", "cc"))
STRICT = "-Wall -Wextra -Werror -pedantic -Wshadow -Wvla -Wdouble-promotion".split()
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all".split()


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


class Exported(Driver):
    def __init__(self, model, folder, name, **options):
        self.model, self.report = model, export_c(model, folder, name, **options)
        super().__init__(folder, name)

    def run(self, arguments, data):
        return output_of(self.program, *arguments, data=data)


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
    program = compiled(folder, main_for(exported.values()))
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
