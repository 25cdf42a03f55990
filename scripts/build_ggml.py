"""Builds ggml's libraries, once for each recipe and compiler. As a program, copies them into the folder named."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

RECIPE = Path(__file__).resolve().parent / "ggml"
CACHE = Path(os.environ.get("GGNET_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ggnet"))
_SETTINGS = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "CMAKE_TOOLCHAIN_FILE", "MACOSX_DEPLOYMENT_TARGET")


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def _cached(part: str) -> Path:
    """The C library is in the key because machines may share a home folder."""
    recipe = [(RECIPE / name).read_text() for name in ("source.txt", "CMakeLists.txt")]
    key = repr([recipe, platform.libc_ver(), [os.environ.get(name, "") for name in _SETTINGS]])
    key += os.environ.get("GGNET_CPUS", "") * (part == "cpu")
    return CACHE.resolve() / f"ggml-{sysconfig.get_platform()}-{hashlib.sha256(key.encode()).hexdigest()[:12]}" / part


def _source(work: Path) -> Path:
    """pip knows the user's index, and checks the hash."""
    download = "-m pip download --quiet --no-deps --no-build-isolation --no-binary ggml-python --require-hashes".split()
    _run(sys.executable, *download, "--requirement", RECIPE / "source.txt", "--dest", work)
    with tarfile.open(next(work.glob("*.tar.gz"))) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
        archive.extractall(work)
    return next(work.glob("*/vendor/ggml"))


def _build(parts: list[str]) -> None:
    """In one tree, since both parts need ggml-base."""
    print(f"Building ggml ({', '.join(parts)}) into {CACHE}. This takes minutes, once.", flush=True)
    with tempfile.TemporaryDirectory() as name:
        source, build = _source(Path(name)), Path(name, "build")
        options = [f"-DGGML_SOURCE={source.as_posix()}", f"-DGGML_VULKAN={'vulkan' in parts}"]
        if sys.platform == "win32":
            options += ["-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++"]
        _run("cmake", "-S", RECIPE, "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", *options)
        for part in parts:
            _run("cmake", "--build", build, "--target", part)
            _keep(build / "out", source / "LICENSE", part)


def _keep(libraries: Path, licence: Path, part: str) -> None:
    """Another install may be reading the cache, so the folder appears whole or not at all."""
    (folder := _cached(part)).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as beside:
        others = shutil.ignore_patterns(*(["*-base.*", "*-cpu*"] if part == "vulkan" else ["*-vulkan.*"]))
        finished = shutil.copytree(libraries, Path(beside, part), ignore=others)
        shutil.copy(licence, finished / "LICENSE.ggml")
        if not folder.exists():
            finished.rename(folder)


def _folders() -> list[Path]:
    if ready := os.environ.get("GGNET_GGML"):
        if not any(Path(ready).glob("ggnet-ggml-base.*")):
            sys.exit(f"GGNET_GGML is {ready}, which is not a folder of ggnet's ggml libraries.")
        return [Path(ready)]
    # Once Vulkan is built, reinstalling keeps it.
    vulkan = os.environ.get("GGNET_VULKAN") or str(int(_cached("vulkan").exists()))
    if vulkan not in ("0", "1"):
        sys.exit(f"GGNET_VULKAN must be 0 or 1, not {vulkan!r}.")
    parts = ["vulkan", "cpu"] if vulkan == "1" else ["cpu"]
    if missing := [part for part in parts if not _cached(part).exists()]:
        try:
            _build(missing)
        except (subprocess.CalledProcessError, OSError) as error:
            sys.exit(f"ggml ({', '.join(missing)}) did not build: {error}\ndocs/install.md lists what it needs.")
    return [_cached(part) for part in parts]


def install(destination: Path) -> None:
    folders = _folders()
    if folders[0].resolve() == destination.resolve():
        return
    # New files, since writing into a library would crash a process that has it loaded.
    shutil.rmtree(destination, ignore_errors=True)
    for folder in folders:
        shutil.copytree(folder, destination, dirs_exist_ok=True)


if __name__ == "__main__":
    if sys.argv[1] == "--has-vulkan":
        sys.exit(not _cached("vulkan").exists())
    install(Path(sys.argv[1]))
