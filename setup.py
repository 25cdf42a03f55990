"""Builds ggml, and the CPU kernels once per instruction set. ctypes loads them; they hold no Python code."""

import os
import platform
import runpy
import subprocess
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

KERNELS = Path("ggnet/backend/cpu/kernels")
FLAGS = "-O3 -g0 -std=gnu11 -fopenmp-simd -ffp-contract=fast -fno-math-errno -fno-trapping-math -fvisibility=hidden"
HEADER_CRC = zlib.crc32((KERNELS / "kernels.h").read_bytes())
TARGETS = {"baseline": ""}
if os.environ.get("_PYTHON_HOST_PLATFORM", platform.machine()).lower().endswith(("x86_64", "amd64")):
    TARGETS["avx2"] = "-mavx2 -mfma"
    TARGETS["avx512"] = "-mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma -mprefer-vector-width=512"


class BuildLibraries(build_ext):
    def run(self):
        install_ggml = runpy.run_path("scripts/build_ggml.py")["install"]
        install_ggml(Path("." if self.inplace else self.build_lib, "ggnet/backend/lib"))
        super().run()

    def build_extension(self, ext):
        if platform.system() != "Windows":
            return super().build_extension(ext)
        # setuptools knows only Microsoft's compiler there, which lacks vector types. compiler-rt has the CPU test.
        path = Path(self.get_ext_fullpath(ext.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        options = "-shared", "--rtlib=compiler-rt", "-fuse-ld=lld", "-Wl,-noimplib", *ext.extra_compile_args
        if subprocess.run(["clang", *options, *ext.sources, "-o", path]).returncode:
            raise CompileError(f"clang could not build {ext.name}")

    def finalize_options(self):
        super().finalize_options()
        # The builds share the names of their object files.
        self.parallel = None


setup(
    ext_modules=[
        Extension(
            f"ggnet.backend.cpu.kernels._{name}",
            sources=sorted(map(str, KERNELS.glob("*.c"))),
            depends=sorted(map(str, KERNELS.glob("*.h"))),
            extra_compile_args=f"{FLAGS} {flags} -DHEADER_CRC={HEADER_CRC}u".split(),
            libraries=["m"],
            py_limited_api=True,
            # Without a suitable compiler, ggnet still installs and runs its portable path.
            optional=True,
        )
        for name, flags in TARGETS.items()
    ],
    cmdclass={"build_ext": BuildLibraries},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
