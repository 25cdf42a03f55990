"""Finding ggml's libraries, and the cache that the build keeps. `make check-wheels` tries them on other CPUs."""

import os
import platform
import runpy
import sys
from pathlib import Path

import pytest

from ggnet import errors
from ggnet.backend import libraries
from tests.helpers import ROOT, python

#: From the best, with the flags that Linux lists for a CPU that runs it.
VARIANTS = {
    "cooperlake": {"avx512bw", "avx512_vnni", "avx512_bf16"},
    "cascadelake": {"avx512bw", "avx512_vnni"},
    "skylakex": {"avx512bw"},
    "alderlake": {"avx2", "avx_vnni"},
    "haswell": {"avx2", "fma", "bmi2"},
    "sandybridge": {"avx"},
    "x64": set(),
}


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads x86's flags in /proc")
def test_the_best_variant_for_this_cpu_is_chosen():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    built = os.environ.get("GGNET_CPUS", "").split() or VARIANTS
    best = next(name for name, needed in VARIANTS.items() if needed <= flags and name in built)
    assert libraries.library_path("cpu").name == f"ggnet-ggml-cpu-{best}.so"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_training_on_the_cpu_loads_one_openmp_and_no_vulkan():
    code = """
        import ctypes
        mlp(backend="cpu").fit(normal(4, 6), normal(4, 3), verbose=0)
        ctypes.CDLL("libgomp.so.1")
        print(*{line.split("/")[-1] for line in open("/proc/self/maps") if "/" in line})
    """
    loaded = python(code).stdout.split()
    assert [name.partition(".")[0] for name in loaded if "gomp" in name or "vulkan" in name] == ["libgomp"]


@pytest.mark.parametrize("part", ["base", "cpu"])
def test_a_checkout_that_was_not_built_says_what_to_run(part, monkeypatch, tmp_path):
    monkeypatch.setattr(libraries, "_FOLDER", tmp_path)
    assert libraries.library_path(part) is None
    with pytest.raises(errors.BackendError, match="pip install -e"):
        libraries.library.__wrapped__(part)


@pytest.mark.filterwarnings("error")
def test_an_upgrade_that_loses_vulkan_says_how_to_get_it_back(monkeypatch, tmp_path):
    (tmp_path / "ggml/lib").mkdir(parents=True)
    (tmp_path / "ggml/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "_FOLDER", tmp_path)
    assert libraries.library_path("vulkan") is None
    (tmp_path / "ggml/lib/libggml-vulkan.so").touch()
    with pytest.warns(UserWarning, match="scripts/install-vulkan-ggml"):
        assert libraries.library_path("vulkan") is None


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Installs with the compiler played, and returns the parts that were built and those that were installed."""
    monkeypatch.setenv("GGNET_CACHE", str(tmp_path / "cache"))
    for name in ("GGNET_GGML", "GGNET_VULKAN"):
        monkeypatch.delenv(name, raising=False)
    real = runpy.run_path(str(ROOT / "scripts/build_ggml.py"))["install"]

    def install(**environment):
        def build(parts):
            built.extend(parts)
            for part in parts:
                (folder := real.__globals__["_cached"](part)).mkdir(parents=True)
                (folder / part).touch()

        built = []
        with monkeypatch.context() as patch:
            patch.setitem(real.__globals__, "_build", build)
            for name, value in environment.items():
                patch.setenv(name, str(value))
            real(tmp_path / "lib")
        return built, sorted(path.name for path in (tmp_path / "lib").iterdir())

    return install


def test_each_part_is_built_once_and_reinstalling_keeps_vulkan(install):
    assert install() == (["cpu"], ["cpu"])
    assert install(GGNET_VULKAN=1) == (["vulkan"], ["cpu", "vulkan"])
    assert install() == ([], ["cpu", "vulkan"])
    assert install(GGNET_VULKAN=0) == ([], ["cpu"])
    assert install(CXX="another") == (["cpu"], ["cpu"])
    assert install(CXX="a third", GGNET_VULKAN=1) == (["vulkan", "cpu"], ["cpu", "vulkan"])


def test_bad_settings_stop_the_install_and_leave_the_libraries(install, tmp_path):
    install()
    for name, value in ("GGNET_VULKAN", "yes"), ("GGNET_GGML", tmp_path):
        with pytest.raises(SystemExit, match=name):
            install(**{name: value})
    assert (tmp_path / "lib/cpu").exists()
