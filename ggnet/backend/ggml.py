"""The ggml functions that ggnet calls."""

import ctypes
from typing import Any

from ggnet.backend.libraries import library

F32, I32, TYPE_COUNT = 0, 26, 42
POOL_MAX, POOL_MEAN = 0, 1
PRECISION_F32, FLAG_PARAMETER = 10, 4


class Tensor(ctypes.Structure):
    """The start of `struct ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("parameters", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("sources", ctypes.c_void_p * 10),
        ("viewed", ctypes.c_void_p),
        ("view_offset", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
    )


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


class CpuTraits(ctypes.Structure):
    _fields_ = (("from_float", ctypes.c_void_p), ("dot", ctypes.c_void_p), ("other_type", ctypes.c_int))


_TYPES: dict[str, Any] = {
    "c": ctypes.POINTER(CpuTraits),
    "t": ctypes.POINTER(TypeTraits),
    "p": ctypes.c_void_p,
    "i": ctypes.c_int,
    "l": ctypes.c_int64,
    "z": ctypes.c_size_t,
    "f": ctypes.c_float,
    "b": ctypes.c_bool,
    "s": ctypes.c_char_p,
    "v": None,
}


class ContextParameters(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


_UNARY = """abs cos exp expm1 floor gelu_erf log mean relu sgn sigmoid sin soft_max softplus sqrt step sum_rows tanh
trunc"""
_BINARY = "add cpy div get_rows mul mul_mat reglu_split repeat_back sub"
# The result's type, then the arguments'.
_SIGNATURES = {
    **dict.fromkeys(_UNARY.split(), "ppp"),
    **dict.fromkeys(_BINARY.split(), "pppp"),
    "backend_buffer_clear": "vpi",
    "backend_buffer_free": "vp",
    "backend_buffer_get_base": "pp",
    "backend_buffer_get_size": "zp",
    "backend_buft_alloc_buffer": "ppz",
    "backend_buft_get_max_size": "zp",
    "backend_cpu_buffer_from_ptr": "ppz",
    "backend_cpu_init": "p",
    "backend_cpu_set_n_threads": "vpi",
    "backend_cpu_set_threadpool": "vpp",
    "backend_dev_description": "sp",
    "backend_dev_init": "ppp",
    "backend_dev_memory": "vppp",
    "backend_dev_type": "ip",
    "backend_get_default_buffer_type": "pp",
    "backend_graph_compute": "ipp",
    "backend_graph_compute_async": "ipp",
    "backend_graph_plan_compute": "ipp",
    "backend_graph_plan_create": "ppp",
    "backend_graph_plan_free": "vpp",
    "backend_reg_dev_count": "zp",
    "backend_reg_dev_get": "ppz",
    "backend_supports_op": "bpp",
    "backend_synchronize": "vp",
    "backend_tensor_alloc": "ippp",
    "backend_tensor_get": "vppzz",
    "backend_tensor_set": "vppzz",
    "backend_view_init": "ip",
    "backend_vk_reg": "p",
    "build_forward_expand": "vpp",
    "clamp": "pppff",
    "conv_2d_direct": "ppppiiiiii",
    "conv_2d_dw_direct": "ppppiiiiii",
    "conv_transpose_2d_p0": "ppppi",
    "free": "vp",
    "get_rows_back": "ppppp",
    "get_type_traits": "ti",
    "get_type_traits_cpu": "ci",
    "graph_overhead_custom": "zzb",
    "im2col": "ppppiiiiiibi",
    "mul_mat_set_prec": "vpi",
    "new_graph_custom": "ppzb",
    "new_tensor_4d": "ppillll",
    "norm": "pppf",
    "opt_step_adamw": "ppppppp",
    "pool_2d": "pppiiiiiff",
    "quantize_chunk": "zipplllp",
    "rms_norm": "pppf",
    "rms_norm_back": "ppppf",
    "scale_bias": "pppff",
    "set_rows": "ppppp",
    "soft_max_ext": "ppppff",
    "soft_max_ext_back": "ppppff",
    "tensor_overhead": "z",
    "threadpool_new": "pp",
    "threadpool_params_init": "vpi",
    "version": "s",
}


def _bind(code: ctypes.CDLL, name: str) -> Any:
    function = code[f"ggml_{name}"]
    if name == "init":
        function.restype, function.argtypes = ctypes.c_void_p, [ContextParameters]
    else:
        function.restype, *arguments = (_TYPES[letter] for letter in _SIGNATURES[name])
        function.argtypes = arguments
    return function


def __getattr__(name: str) -> Any:
    """`ggml.add` is `ggml_add`, bound on first use."""
    if name != "init" and name not in _SIGNATURES:
        raise AttributeError(name)
    in_cpu = name in ("threadpool_new", "get_type_traits_cpu") or (
        name.startswith("backend_cpu_") and "buffer" not in name
    )
    part = "vulkan" if name == "backend_vk_reg" else "cpu" if in_cpu else "base"
    globals()[name] = function = _bind(library(part), name)
    return function
