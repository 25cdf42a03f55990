"""NumPy-like functions for writing layers, losses and metrics. Gradients come for free.

Inside a layer's `call` or a traced function they build the graph, and on symbolic tensors they become steps of a
functional model. On plain arrays and lists they compute at once, and return NumPy arrays. There, true is 1.0;
`.numpy()` gives the bool or int32 that Keras has. Each such call compiles a small program, so put the calls of a loop
into a `gg.function`.

Elementwise functions broadcast as in NumPy, and a negative axis counts from the end. No size may be 0.
"""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from ggnet.base import absent, checks
from ggnet.errors import ArgumentTypeError
from ggnet.graph import custom
from ggnet.layers.operation import graph_functions, is_graph_function, published
from ggnet.layers.symbolic import symbols_in
from ggnet.tracing.function import run_or_trace

_EAGER = "ggnet.tracing.eager"
#: Keras's groups of the functions here. A namespace also has those that were entered under its name.
_NAMESPACES = {
    "image": "",
    "linalg": "cholesky cholesky_inverse det inv jvp lu_factor norm qr solve solve_triangular",
    "nn": "adaptive_average_pool adaptive_max_pool average_pool batch_normalization binary_crossentropy "
    "categorical_crossentropy celu conv conv_transpose ctc_decode ctc_loss depth_to_space depthwise_conv "
    "dot_product_attention elu fold gelu glu hard_shrink hard_sigmoid hard_silu hard_swish hard_tanh "
    "layer_normalization leaky_relu log_sigmoid log_softmax max_pool moments multi_hot normalize one_hot psnr relu "
    "relu6 rms_normalization selu separable_conv sigmoid silu soft_shrink softmax softplus softsign space_to_depth "
    "sparse_categorical_crossentropy sparse_plus sparse_sigmoid sparsemax squareplus swish tanh_shrink threshold "
    "unfold",
    "numpy": "",
}
#: `ops.numpy` has all that is neither in another group nor among these.
_NOT_NUMPY = (
    "associative_scan cast cdist cond convert_to_numpy convert_to_tensor custom_gradient dtype erf erfc erfinv "
    "extract_sequences fft fft2 fori_loop gated_delta ifft2 in_top_k irfft is_tensor istft logdet logsumexp map "
    "rearrange rfft rsqrt saturate_cast scan scatter scatter_update segment_max segment_min segment_prod segment_sum "
    "shape slice slice_update stft stop_gradient switch top_k unstack vectorized_map while_loop"
)


def where(condition: Any, x1: Any = None, x2: Any = None) -> Any:
    """`x1` where `condition` holds, else `x2`. All three broadcast. With neither, it is `nonzero(condition)`.

    Example:
        >>> ops.where([True, False], [1.0, 2.0], -1.0).tolist()
        [1.0, -1.0]
    """
    return _find("", "nonzero")(condition) if x1 is None and x2 is None else published("where")(condition, x1, x2)


def custom_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that gives the function `f` a gradient of your own. `f` takes tensors and returns `(output, grad)`.

    `grad(upstream)` takes the gradient of each output, and returns that of each positional argument. Weights that `f`
    reads by itself keep their usual gradient. It takes no symbolic tensors: use it in a `Lambda` or a layer's `call`.

    Example:
        >>> @ops.custom_gradient
        ... def straight_through(x):
        ...     return ops.floor(x), lambda upstream: upstream
        >>> float(gg.grad(straight_through)(2.5))
        1.0
    """
    checks.checked("custom_gradient", "f", f, checks.function)

    @functools.wraps(f)
    def with_own_gradient(*args: Any, **kwargs: Any) -> Any:
        if symbols_in((args, kwargs)):
            raise ArgumentTypeError(
                "A custom_gradient takes no symbolic tensors. Use it in a Lambda or a layer's `call`."
            )
        return run_or_trace(lambda: custom.call(f, args, kwargs))

    return with_own_gradient


def _names_in(namespace: str) -> list[str]:
    entered = [name.rpartition(".") for name in graph_functions()]
    plain = {"custom_gradient", *import_module(_EAGER).__all__, *(name for prefix, _, name in entered if not prefix)}
    if not namespace:
        return sorted([*plain, *_NAMESPACES])
    if namespace == "numpy":
        return sorted(plain.difference(*(text.split() for text in (_NOT_NUMPY, *_NAMESPACES.values()))))
    return sorted([*_NAMESPACES[namespace].split(), *(name for prefix, _, name in entered if prefix == namespace)])


def _find(namespace: str, name: str) -> Any:
    if name == "__all__":
        return _names_in(namespace)
    if not name.startswith("_"):
        if is_graph_function(key := f"{namespace}.{name}".lstrip(".")):
            return published(key)
        if name in (_names_in(namespace) if namespace else import_module(_EAGER).__all__):
            return getattr(sys.modules[__name__] if namespace else import_module(_EAGER), name)
    known = () if name.startswith("_") else _names_in(namespace)
    raise absent.refusal(f"{__name__}.{namespace}".rstrip("."), name, known)


def _namespace(name: str) -> ModuleType:
    """A module, so that `from ggnet.ops.nn import relu` works."""
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}", f"Keras's `ops.{name}`.")
    vars(module).update(__getattr__=functools.partial(_find, name), __dir__=functools.partial(_names_in, name))
    return module


image, linalg, nn, numpy = map(_namespace, _NAMESPACES)


def __getattr__(name: str) -> Any:
    return _find("", name)


def __dir__() -> list[str]:
    return _names_in("")
