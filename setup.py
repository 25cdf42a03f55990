"""Builds the CPU kernels once per instruction set. ctypes loads them; they hold no Python code."""

import platform
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("ggnet/backend/cpu/kernels")
FLAGS = "-O3 -g0 -std=gnu11 -fopenmp-simd -ffp-contract=fast -fno-math-errno -fno-trapping-math -fvisibility=hidden"
TARGETS = {"baseline": ""}
if platform.machine().lower() in ("x86_64", "amd64"):
    TARGETS["avx2"] = "-mavx2 -mfma"
    TARGETS["avx512"] = "-mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma -mprefer-vector-width=512"


class BuildKernels(build_ext):
    def get_export_symbols(self, ext):
        return []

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
            extra_compile_args=f"{FLAGS} {flags}".split(),
            define_macros=[("HEADER_CRC", f"{zlib.crc32((KERNELS / 'kernels.h').read_bytes())}u")],
            libraries=[] if platform.system() == "Windows" else ["m"],
            py_limited_api=True,
            # Without a suitable compiler, ggnet still installs and runs its portable path.
            optional=True,
        )
        for name, flags in TARGETS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
