"""ggnet: Keras-like neural networks, trained by ggml on the CPU or on any Vulkan GPU."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from ggnet import (
    activations,
    callbacks,
    constraints,
    datasets,
    errors,
    fits,  # noqa: F401 (it tells `load_model` how to open a fit)
    initializers,
    layers,
    losses,
    metrics,
    models,
    ops,
    optimizers,
    random,
    regularizers,
    utils,
)
from ggnet.backend.devices import describe as _describe_devices
from ggnet.backend.process import configure
from ggnet.base import absent as _absent
from ggnet.base import checks as _checks
from ggnet.base import later as _later
from ggnet.base import moved
from ggnet.base.policies import DTypePolicy
from ggnet.errors import GgnetError
from ggnet.graph.variable import Variable
from ggnet.initializers import Initializer
from ggnet.layers import Input, InputSpec, Layer
from ggnet.layers.symbolic import Symbol as KerasTensor
from ggnet.losses import Loss
from ggnet.metrics import Metric
from ggnet.models import Model, Sequential, load_model
from ggnet.networks.history import History
from ggnet.optimizers import Optimizer
from ggnet.regularizers import Regularizer
from ggnet.tracing.compiled import function
from ggnet.tracing.tape import GradientTape
from ggnet.tracing.transforms import grad, jvp, value_and_grad, vjp, vmap
from ggnet.training.trainer import Trainer
from ggnet.version import __version__

if TYPE_CHECKING:
    import pandas as pd

    from ggnet import backend, config, mixed_precision, preprocessing, pretrained, saving, tree
    from ggnet.diagnostics import diagnose, parity
    from ggnet.export import export_c, export_onnx
    from ggnet.fits.fit import Fit, dnn
    from ggnet.fits.validating import cv
    from ggnet.layers.remat import remat
    from ggnet.pretrained.lora import load_lora, lora, merge_lora, save_lora
    from ggnet.quant.importance import Importance, importance
    from ggnet.quant.mixing import mix, sensitivity
    from ggnet.quant.quantizing import quantization_report, quantize

#: These load on first use.
_LATER = {
    **dict.fromkeys(("diagnose", "parity"), "diagnostics"),
    **dict.fromkeys(("export_c", "export_onnx"), "export"),
    **dict.fromkeys(("Fit", "dnn"), "fits.fit"),
    "cv": "fits.validating",
    **dict.fromkeys(("Importance", "importance"), "quant.importance"),
    **dict.fromkeys(("mix", "sensitivity"), "quant.mixing"),
    **dict.fromkeys(("quantization_report", "quantize"), "quant.quantizing"),
    **dict.fromkeys(("load_lora", "lora", "merge_lora", "save_lora"), "pretrained.lora"),
    "remat": "layers.remat",
}
_later.register("ggnet.pretrained")

__all__ = [
    "DTypePolicy", "Fit", "GgnetError", "GradientTape", "History", "Importance", "Initializer", "Input", "InputSpec",
    "KerasTensor", "Layer", "Loss", "Metric", "Model", "Optimizer", "Regularizer", "Sequential", "Trainer", "Variable",
    "__version__", "activations", "backend", "callbacks", "config", "configure", "constraints", "cv", "datasets",
    "devices", "diagnose", "dnn", "errors", "export_c", "export_onnx", "function", "grad", "importance",
    "initializers", "jvp",
    "layers", "load_lora", "load_model", "lora", "losses", "merge_lora", "metrics", "mix", "mixed_precision", "models",
    "ops", "optimizers", "parity", "preprocessing", "pretrained", "quantization_report", "quantize", "random",
    "regularizers", "remat", "save_lora", "saving", "sensitivity", "tree", "utils", "value_and_grad", "vjp", "vmap",
]  # fmt: skip


sys.meta_path.append(moved.Finder())


def __getattr__(name: str) -> Any:
    if name in _LATER:
        return getattr(importlib.import_module(f"ggnet.{_LATER[name]}"), name)
    if name not in (*__dir__(), "diagnostics", "export"):
        raise _absent.refusal("ggnet", name, __all__)
    return importlib.import_module(f"ggnet.{name}")


def __dir__() -> list[str]:
    return [*__all__, "sklearn"]


def devices(*, retry: bool = False) -> "pd.DataFrame":
    """Lists the CPU and each Vulkan device.

    A Vulkan device is tried once, and the verdict is remembered. `retry` tries and times each again.

    Returns:
        A DataFrame with the columns `backend` (the name that `Model.to` takes), `available`, `name`, `kind`, `memory`
        in bytes, `detail`, `ggml` and `driver`. `detail` has the CPU kernels in use, or why Vulkan is missing or a
        device is refused.
    """
    import pandas as pd

    return pd.DataFrame(_describe_devices(_checks.checked("devices", "retry", retry, _checks.flag)))
