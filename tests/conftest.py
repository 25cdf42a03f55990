import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import ggnet as gg
from ggnet.backend.cpu import kernels
from ggnet.backend.gpu import vulkan

os.environ["KERAS_BACKEND"] = "jax"
# The oracle's programs are small and run a few times, so compiling them is nearly all of their cost.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
# The tests' processes outnumber the cores, so none may spin while it waits.
os.environ.update(OPENBLAS_NUM_THREADS="1", MPIR_CVAR_CH4_PROGRESS_THROTTLE="1")
# A trace makes thousands of objects and little garbage.
gc.set_threshold(50_000)

# Any misuse of Vulkan, in any process, ends it with SIGTRAP.
VALIDATION = {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation", "VK_LAYER_SETTINGS_PATH": str(Path(__file__).parent)}

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("short", settings.get_profile("quick"), max_examples=12)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1500, derandomize=False)
settings.load_profile(os.environ.get("GGNET_HYPOTHESIS", "quick"))


def pytest_configure(config):
    """Verdicts on devices stay out of the user's cache. The workers of xdist inherit the folder, and share a trial."""
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="ggnet-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["GGNET_CACHE"] = cache.name
        if os.environ.get("GGNET_REQUIRE_VULKAN"):
            os.environ.update(VALIDATION)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"vulkan_device", "tensorflow"} & {*item.fixturenames} or "vulkan" in item.name.partition("[")[2]:
            item.add_marker("slow")


@pytest.fixture(autouse=True, scope="module")
def nothing_old_to_scan():
    """The oracles' modules and caches are millions of objects, which each full collection would walk again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_settings():
    gg.utils.set_random_seed(0)
    yield
    gg.configure(threads="auto", cpu_kernels=True, matmul_precision="f32")


@pytest.fixture
def vulkan_device():
    """Skips without Vulkan, unless GGNET_REQUIRE_VULKAN is set, as it is in CI."""
    if why := vulkan.survey().why_none:
        (pytest.fail if os.environ.get("GGNET_REQUIRE_VULKAN") else pytest.skip)(f"No Vulkan: {why.split('. ')[0]}")
    return "vulkan"


@pytest.fixture(scope="session")
def tensorflow():
    """Runs a script where Keras 3 is on TensorFlow and `tf_keras` exists, and gives what it printed."""
    python = Path(sys.prefix, "tensorflow/bin/python")
    if not python.exists():
        (pytest.fail if os.environ.get("GGNET_REQUIRE_TENSORFLOW") else pytest.skip)("Run `make tensorflow`.")

    def run(*arguments):
        environment = os.environ | {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": str(Path(__file__).parent.parent)}
        del environment["XLA_FLAGS"]  # they are for JAX's version of XLA
        done = subprocess.run([python, *map(str, arguments)], env=environment, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run


@pytest.fixture(scope="session")
def llama_cpp():
    """Runs one of llama.cpp's programs, and gives what it printed and what it logged."""
    if not (folder := Path(sys.prefix, "llama/bin")).exists():
        (pytest.fail if os.environ.get("GGNET_REQUIRE_LLAMA_CPP") else pytest.skip)("Run `make llama-cpp`.")

    def run(name, *arguments):
        # It is built with Vulkan, which is not what is being tested.
        environment = {key: x for key, x in os.environ.items() if not key.startswith(("VK_", "GGML_VK_"))}
        command = [folder / f"llama-{name}", *map(str, arguments)]
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=600)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")

    return run


@pytest.fixture(params=["tuned", "portable", "vulkan"])
def backend(request):
    """Each of the three execution paths, as a backend name."""
    if request.param == "vulkan":
        return request.getfixturevalue("vulkan_device")
    assert kernels.library() is not None, "The CPU kernels are not built."
    gg.configure(cpu_kernels=request.param == "tuned")
    return "cpu"
