"""NumPy-like functions for writing layers, losses and metrics. Gradients come for free.

Inside a layer's `call` they build the graph, on symbolic tensors they become steps of a functional
model, and on plain arrays they return arrays. There, true is 1.0.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ggnet.base import checks, names
from ggnet.base.codec import FUNCTIONS
from ggnet.errors import ArgumentTypeError
from ggnet.graph import custom
from ggnet.layers.operation import graph_functions, is_graph_function
from ggnet.layers.symbolic import symbols_in
from ggnet.tracing.function import run_or_trace

_OWN = "custom_gradient ndim shape".split()
#: Keras's groups of the functions here. A namespace also has those that were entered under its name.
_NAMESPACES = {
    "image": "",
    "linalg": "cholesky cholesky_inverse det eigh inv jvp lstsq lu_factor matrix_rank norm pinv qr solve "
    "solve_triangular svd",
    "nn": "adaptive_average_pool adaptive_max_pool average_pool batch_normalization binary_crossentropy "
    "categorical_crossentropy celu conv conv_transpose ctc_decode ctc_loss depth_to_space depthwise_conv "
    "dot_product_attention elu fold gelu glu hard_shrink hard_sigmoid hard_silu hard_swish hard_tanh "
    "layer_normalization leaky_relu log_sigmoid log_softmax max_pool moments multi_hot normalize one_hot psnr relu "
    "relu6 rms_normalization selu separable_conv sigmoid silu soft_shrink softmax softplus softsign space_to_depth "
    "sparse_categorical_crossentropy sparse_plus sparse_sigmoid sparsemax squareplus swish tanh_shrink threshold "
    "unfold",
}


def shape(x: Any) -> tuple[Any, ...]:
    """The shape of `x`. Inside `call`, every size is a number."""
    return tuple(x.shape)


def ndim(x: Any) -> int:
    """The number of axes of `x`."""
    return len(x.shape)


def custom_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator for a function of tensors that returns `(output, grad)`.

    `grad(upstream)` takes the gradient of each output, and returns that of each positional argument. Weights that `f`
    reads by itself keep their usual gradient.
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
    plain = [*_OWN, *(name for prefix, _, name in entered if not prefix)]
    if not namespace:
        return sorted([*plain, *_NAMESPACES])
    shared = set(_NAMESPACES[namespace].split()) & set(plain)
    return sorted([*shared, *(name for prefix, _, name in entered if prefix == namespace)])


def _find(namespace: str, name: str) -> Any:
    if name == "__all__":
        return _names_in(namespace)
    if not name.startswith("_"):
        if is_graph_function(key := f"{namespace}.{name}".lstrip(".")):
            return FUNCTIONS[f"ops.{key}"]
        if name in _names_in(namespace):
            return getattr(sys.modules[__name__], name)
    advice = "" if name.startswith("_") else names.suggest(name, _names_in(namespace))
    raise AttributeError(f"{f'gg.ops.{namespace}'.rstrip('.')} has no function {name!r}. {advice}")


def _namespace(name: str) -> ModuleType:
    """A module, so that `from ggnet.ops.nn import relu` works."""
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}", f"Keras's `ops.{name}`.")
    vars(module).update(__getattr__=functools.partial(_find, name), __dir__=functools.partial(_names_in, name))
    return module


image, linalg, nn = map(_namespace, _NAMESPACES)


def __getattr__(name: str) -> Any:
    return _find("", name)


def __dir__() -> list[str]:
    return _names_in("")
