"""The devices that programs run on, and the choice between them."""

import ctypes
import functools
import re
import sys
from collections import defaultdict
from typing import Any

from ggnet.backend import ggml
from ggnet.backend.gpu import verdicts, vulkan
from ggnet.backend.process import LOCK, Process, kernels_in_use, thread_count
from ggnet.base import machine
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError, BackendError, OutOfMemoryError

#: "auto" leaves a model with fewer multiply-adds per row on the CPU, where a step has no launch costs,
#: and does not even look for a GPU.
GPU_WORTHY_WORK = 10_000_000
_PREFERENCE = ("discrete", "integrated", "virtual", "software")


class Device:
    """The CPU. Devices live as long as the process: ggml has no clean way to shut one down."""

    name = "cpu"
    is_cpu = True
    buffer_limit = sys.maxsize

    def backend(self, threads: int, seat: int = 0) -> int:
        """Those with different `seat`s may run at once."""
        return _cpu_backend(threads, seat)

    def allocate(self, size: int) -> int:
        """A ggml buffer of `size` bytes. The CPU's buffers wrap NumPy arrays instead."""
        raise NotImplementedError

    def free(self, buffer: int) -> None:
        ggml.backend_buffer_free(buffer)

    def require_usable(self) -> None:
        """Raise unless the device can be used from this process."""

    def require_memory(self, size: int, what: str) -> None:
        machine.require_memory(size, what)

    def out_of_memory(self, size: int, what: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{what} needs {machine.format_bytes(size)} on {self.name}, which is more than the device can give. "
            'Use a smaller batch, a smaller model or backend="cpu".'
        )


@functools.cache
def _cpu_backend(threads: int, seat: int) -> int:
    handle: int = ggml.backend_cpu_init()
    ggml.backend_cpu_set_n_threads(handle, threads)
    # Without a pool of its own, a ggml built without OpenMP starts new threads for every run.
    parameters = ctypes.create_string_buffer(1024)
    ggml.threadpool_params_init(parameters, threads)
    ggml.backend_cpu_set_threadpool(handle, ggml.threadpool_new(parameters))
    Process.threads_started |= threads > 1
    return handle


class VulkanDevice(Device):
    is_cpu = False

    def __init__(self, index: int) -> None:
        self.name = f"vulkan:{index}"
        self.adapter = vulkan.survey().adapters[index]
        self._handle = vulkan.start(self.adapter)
        self._buffer_type = ggml.backend_get_default_buffer_type(self._handle)
        self.buffer_limit = ggml.backend_buft_get_max_size(self._buffer_type) // 4
        # Mesa 22's software driver follows the stale bindings that ggml leaves in its descriptor sets, and
        # corrupts the heap if their buffers are gone. So its buffers are never freed, only used again.
        self._spare = defaultdict[int, list[int]](list) if self.adapter.kind == "software" else None

    def allocate(self, size: int) -> int:
        rounded = size
        if self._spare is not None:
            rounded = 1 << (size - 1).bit_length() if size <= 4 * self.buffer_limit else size
            if self._spare[rounded]:
                return self._spare[rounded].pop()
        if not (buffer := ggml.backend_buft_alloc_buffer(self._buffer_type, rounded)):
            raise self.out_of_memory(size, "One buffer")
        return int(buffer)

    def free(self, buffer: int) -> None:
        if self._spare is None:
            super().free(buffer)
        else:
            self._spare[ggml.backend_buffer_get_size(buffer)].append(buffer)

    def backend(self, threads: int, seat: int = 0) -> int:
        return self._handle

    def require_usable(self) -> None:
        if why := vulkan.survey().why_none:
            raise BackendError(why)

    def require_memory(self, size: int, what: str) -> None:
        self.require_usable()
        if self.adapter.kind != "discrete":
            machine.require_memory(size, what)
        if size > self.adapter.memory()[1]:
            raise self.out_of_memory(size, what)


CPU = Device()
_vulkan_device = functools.cache(VulkanDevice)


def check_name(backend: Any) -> str:
    if not isinstance(backend, str) or not re.fullmatch(r"auto|cpu|vulkan(:[0-9]{1,9})?", backend):
        raise ArgumentError(f'`backend` must be "auto", "cpu", "vulkan" or "vulkan:N", got {backend!r}.')
    return backend


def _by_preference(adapters: list[vulkan.Adapter]) -> list[int]:
    """The ranks on one host take the devices of a kind in turn."""
    order: list[int] = []
    for kind in _PREFERENCE:
        if alike := [index for index, adapter in enumerate(adapters) if adapter.kind == kind]:
            first = Process.local_rank % len(alike)
            order += alike[first:] + alike[:first]
    return order


def _automatic(work: float) -> Device:
    (adapters, _, _), reasons = vulkan.survey(), []
    for index in _by_preference(adapters):
        if (adapter := adapters[index]).kind == "software":
            break
        try:
            if not (why := verdicts.refusal(index, adapter) or verdicts.slowness(index, adapter, work)):
                return _vulkan_device(index)
        except BackendError as error:
            why = str(error)
        reasons.append(why)
    if reasons:
        warn(f'backend="auto" uses the CPU. {" ".join(reasons)} Naming a backend silences this.')
    return CPU


def _named(backend: str) -> Device:
    adapters, why_none, _ = vulkan.survey()
    order = [int(backend.partition(":")[2])] if ":" in backend else _by_preference(adapters)
    if adapters and order[0] >= len(adapters):
        known = ", ".join(f"vulkan:{number} ({x.description})" for number, x in enumerate(adapters))
        raise BackendError(f"There is no device {backend!r}. The Vulkan devices are: {known}.")
    reasons: list[str] = []
    for index in order if adapters else ():
        if not (why := verdicts.refusal(index, adapters[index])):
            if reasons:
                warn(f"backend={backend!r} uses vulkan:{index} ({adapters[index].description}). {' '.join(reasons)}")
            return _vulkan_device(index)
        reasons.append(why)
    raise BackendError(f"backend={backend!r} is not available. {why_none or ' '.join(reasons)}")


def choose(backend: str, work: float = 0) -> Device:
    """The device for a backend name. `work`, the model's multiply-adds per row, guides "auto"."""
    if check_name(backend) == "cpu" or (backend == "auto" and work < GPU_WORTHY_WORK):
        return CPU
    with LOCK:
        return _automatic(work) if backend == "auto" else _named(backend)


def _vulkan_row(index: int, adapter: vulkan.Adapter, retry: bool) -> tuple[Any, ...]:
    why = verdicts.refusal(index, adapter, retry)
    detail = why or f"matmul precision: {'f16' if Process.matmul_precision == 'f16' else 'f32'}"
    if retry and not why and adapter.kind != "software":
        detail += f". {verdicts.slowness(index, adapter, GPU_WORTHY_WORK, again=True)}".rstrip(". ")
    return f"vulkan:{index}", not why, adapter.description, adapter.kind, adapter.memory()[1], detail, adapter.driver


def describe(retry: bool = False) -> list[dict[str, Any]]:
    """One row per device, and one that says why Vulkan is missing when it is. `retry` drops earlier verdicts."""
    library = kernels_in_use()
    detail = f"threads: {thread_count()}, kernels: {library.name if library else 'portable'}"
    rows: list[tuple[Any, ...]] = [("cpu", True, machine.processor(), "cpu", machine.total_memory(), detail, "")]
    with LOCK:
        adapters, why_none, _ = vulkan.survey()
        rows += [_vulkan_row(index, adapter, retry) for index, adapter in enumerate(adapters)]
    if why_none:
        rows.append(("vulkan", False, "", "", 0, why_none, ""))
    columns, version = ("backend", "available", "name", "kind", "memory", "detail"), ggml.version().decode()
    return [dict(zip(columns, row, strict=True), ggml=version, driver=driver) for *row, driver in rows]
