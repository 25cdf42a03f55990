"""Finding Vulkan devices, and saying why there are none."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ggnet.backend import ggml, libraries
from ggnet.backend.process import Process
from ggnet.errors import BackendError

_GGML_INTEGRATED_GPU = 2
_INSTALL_DRIVER = (
    "Install your GPU's Vulkan driver. On Debian and Ubuntu: apt install libvulkan1 mesa-vulkan-drivers "
    "(AMD, Intel and a software driver), or NVIDIA's own driver. On macOS: brew install vulkan-loader molten-vk."
)
_INSTALL_BUILD = (
    "This ggnet was built without Vulkan. Give pip install a wheel from `make wheels`, or in a ggnet checkout run "
    "`scripts/install-vulkan-ggml python`, or `make vulkan` for its .venv. See docs/install.md."
)
# Unless these are set, ggml rounds the float32 operands of a matrix product to 16 or 8 bits.
_TRUE_F32 = {f"GGML_VK_DISABLE_{name}": "1" for name in ("F16", "COOPMAT", "COOPMAT2", "INTEGER_DOT_PRODUCT")}


class Adapter(NamedTuple):
    handle: int
    description: str
    kind: str
    #: As in `loader.Physical`.
    driver: str = ""
    numbers: tuple[int, ...] = ()

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        ggml.backend_dev_memory(self.handle, ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value


class Survey(NamedTuple):
    adapters: list[Adapter]
    why_none: str = ""
    forks: int = 0


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """ggml takes its options from the environment, once. Child processes must not inherit them."""
    added = variables.keys() - os.environ.keys()
    os.environ.update({name: variables[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _adapters() -> list[Adapter]:
    from ggnet.backend.gpu import loader

    if libraries.library_path("vulkan") is None:
        raise BackendError(_INSTALL_BUILD)
    if (library := loader.opened()) is None:
        raise BackendError(f"The Vulkan loader is missing. {_INSTALL_DRIVER}")
    if not (physical := loader.physical_devices(library)):
        raise BackendError(f"No Vulkan device was found. {_INSTALL_DRIVER}")
    kinds = {one.name: one.kind for one in physical}
    # ggml hides all but real GPUs unless they are asked for by number.
    has_gpu = not {"discrete", "integrated"}.isdisjoint(kinds.values())
    visible = {} if has_gpu else {"GGML_VK_VISIBLE_DEVICES": ",".join(map(str, range(len(physical))))}
    try:
        with _environment(visible):
            registry = ggml.backend_vk_reg()
    except OSError as error:
        raise BackendError(f"ggml's Vulkan library does not load ({error}). {_INSTALL_DRIVER}") from None
    adapters = []
    for index in range(ggml.backend_reg_dev_count(registry) if registry else 0):
        handle = ggml.backend_reg_dev_get(registry, index)
        name = ggml.backend_dev_description(handle).decode(errors="replace")
        guess = "integrated" if ggml.backend_dev_type(handle) == _GGML_INTEGRATED_GPU else "virtual"
        # Of two drivers that give a card the same name, ggml does not tell which it took.
        alike = dict.fromkeys(one for one in physical if one.name == name)
        driver, numbers = " or ".join(one.driver for one in alike), tuple(n for one in alike for n in one.numbers)
        adapters.append(Adapter(handle, name, kinds.get(name, guess), driver, numbers))
    if not adapters:
        raise BackendError(
            f"ggml can use none of the Vulkan devices ({', '.join(kinds)}): it needs Vulkan 1.2 with 16-bit storage, "
            f"and GGML_VK_VISIBLE_DEVICES must not hide them. {_INSTALL_DRIVER}"
        )
    return adapters


@functools.cache
def _first_survey() -> Survey:
    try:
        return Survey(_adapters(), forks=Process.forks)
    except BackendError as error:
        return Survey([], str(error))


def survey() -> Survey:
    found = _first_survey()
    if found.adapters and found.forks != Process.forks:
        return Survey([], 'Vulkan does not survive a fork. Start worker processes with the "spawn" method.')
    return found


def start(adapter: Adapter) -> int:
    """A ggml backend on the adapter."""
    Process.vulkan_started = True
    with _environment({} if Process.matmul_precision == "f16" else _TRUE_F32):
        handle: int = ggml.backend_dev_init(adapter.handle, None)
    if not handle:
        raise BackendError(f"The Vulkan device {adapter.description} did not start.")
    return handle
