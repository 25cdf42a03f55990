"""What the Vulkan loader says of each device. ggml calls a software driver a GPU, and does not name the driver."""

import contextlib
import ctypes
import os
import sys
from ctypes import c_char, c_char_p, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

_KINDS = {1: "integrated", 2: "discrete", 3: "virtual", 4: "software"}
_VULKAN_1_2 = 1 << 22 | 2 << 12
_PORTABILITY, _ENUMERATE_PORTABILITY = b"VK_KHR_portability_enumeration", 1
_INSTANCE_INFO, _PROPERTIES_2, _DRIVER_PROPERTIES = 1, 1000059001, 1000196000
_HEADER = ("type", c_uint32), ("next", c_void_p)


class Physical(NamedTuple):
    name: str
    kind: str
    #: Its name and version, in words.
    driver: str
    #: The numbers of the vendor, the device and the driver's version.
    numbers: tuple[int, int, int]


class _Application(ctypes.Structure):
    _fields_ = (
        *_HEADER, ("name", c_char_p), ("version", c_uint32), ("engine", c_char_p), ("engine_version", c_uint32),
        ("api", c_uint32),
    )  # fmt: skip


class _InstanceInfo(ctypes.Structure):
    _fields_ = (
        *_HEADER, ("flags", c_uint32), ("application", ctypes.POINTER(_Application)), ("layer_count", c_uint32),
        ("layers", c_void_p), ("extension_count", c_uint32), ("extensions", ctypes.POINTER(c_char_p)),
    )  # fmt: skip


class _Properties(ctypes.Structure):
    _fields_ = (
        *_HEADER, ("api", c_uint32), ("version", c_uint32), ("vendor", c_uint32), ("device", c_uint32),
        ("kind", c_uint32), ("name", c_char * 256), ("rest", c_uint64 * 128),
    )  # fmt: skip


class _Driver(ctypes.Structure):
    _fields_ = (*_HEADER, ("id", c_uint32), ("name", c_char * 256), ("info", c_char * 256), ("conformance", c_uint32))


def _paths() -> list[str]:
    if sys.platform == "win32":
        return ["vulkan-1.dll"]
    if sys.platform != "darwin":
        return ["libvulkan.so.1"]
    # The SDK, Homebrew and MacPorts lie outside the default search path.
    roots = [*map(os.environ.get, ("VULKAN_SDK", "HOMEBREW_PREFIX")), "/opt/homebrew", "/usr/local", "/opt/local"]
    return ["libvulkan.1.dylib", *(f"{root}/lib/libvulkan.1.dylib" for root in roots if root)]


def opened() -> ctypes.CDLL | None:
    for path in _paths():
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path)
    return None


def _instance(loader: ctypes.CDLL) -> c_void_p | None:
    plain = {"type": _INSTANCE_INFO, "application": ctypes.pointer(_Application(api=_VULKAN_1_2))}
    portable = {"flags": _ENUMERATE_PORTABILITY, "extension_count": 1, "extensions": (c_char_p * 1)(_PORTABILITY)}
    # MoltenVK is listed only on request, which an older loader refuses. ggml asks only on macOS, and its devices
    # must have the same numbers as ours.
    for fields in [plain | portable, plain] if sys.platform == "darwin" else [plain]:
        if not loader.vkCreateInstance(ctypes.byref(_InstanceInfo(**fields)), None, ctypes.byref(made := c_void_p())):
            return made
    return None


def _described(loader: ctypes.CDLL, handle: c_void_p) -> Physical:
    found, driver = _Properties(_PROPERTIES_2), _Driver(_DRIVER_PROPERTIES)
    loader.vkGetPhysicalDeviceProperties(handle, ctypes.byref(found, _Properties.api.offset))
    if found.api >= _VULKAN_1_2 and hasattr(loader, "vkGetPhysicalDeviceProperties2"):
        found.next = ctypes.addressof(driver)
        loader.vkGetPhysicalDeviceProperties2(handle, ctypes.byref(found))
    name, title, info = (text.decode(errors="replace").strip() for text in (found.name, driver.name, driver.info))
    words = f"{title} {info or f'version {found.version:#x}'}".strip()
    return Physical(name, _KINDS.get(found.kind, "virtual"), words, (found.vendor, found.device, found.version))


def physical_devices(loader: ctypes.CDLL) -> list[Physical]:
    if (instance := _instance(loader)) is None:
        return []
    count = c_uint32(64)
    handles = (c_void_p * count.value)()
    failed = loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0
    found = [] if failed else [_described(loader, c_void_p(handle)) for handle in handles[: count.value]]
    loader.vkDestroyInstance(instance, None)
    return found
