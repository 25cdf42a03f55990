"""The diagnostic runner: takes models through fit, save, load and the rest, and reports each step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ggnet.models import Model
from ggnet.tabular.routing import Given

if TYPE_CHECKING:
    import pandas as pd

    from ggnet.fits.fit import Fit


def diagnose(
    model: "Model | Fit | None" = None,
    x: Any = None,
    y: Any = None,
    *,
    arch: str | Sequence[str] | None = None,
    backend: str = "auto",
    require_vulkan: bool = False,
    timeout: float = 600,
    verbose: bool = True,
) -> "pd.DataFrame":
    """Check this installation on the built-in architectures, or on a copy of your own model.

    The steps are fit, load, trainer, freeze, resume, gradient, quantize, vulkan, stream, c and onnx. They run in
    other processes, so a driver that crashes or hangs cannot take this one down: that step is an ERROR, and the rest
    go on. Nothing is left on disk.

    Args:
        model: A model, or a fit of `gg.dnn`. It is never changed. None checks the built-in architectures.
        x: Inputs or a data frame, as for `fit`, of which 32 rows are used. None makes some up, except for a model
            with steps of its own, which needs yours.
        y: The targets. None makes some up, unless the model finds them in `x` by its formula.
        arch: The name of a built-in architecture, or a list of names, to check only those. It cannot go with `model`.
        backend: Where the steps run: "cpu", "vulkan" or "vulkan:N". With "auto" they run on the CPU, and the step
            vulkan takes the best device. With "cpu" that step skips.
        require_vulkan: Whether a missing Vulkan device is an ERROR, and not a SKIP.
        timeout: How many seconds to wait for one step.
        verbose: Whether to print a line for each step as it ends, and then a summary.

    Returns:
        A data frame with a row for each step of each model, and the columns architecture, step, status, value and
        detail. The status is PASS, FAIL, ERROR, or SKIP where a step does not apply. The value is the number that
        was measured, or NaN. The detail says what that number is, or gives the error, or the reason to skip.

    Raises:
        ArgumentError: For an unknown architecture or backend, or for data without a model. A step that fails raises
            nothing.
    """
    import pandas as pd

    from ggnet.diagnostics import runner

    results = runner.run(model, x, y, arch, backend, require_vulkan, timeout, print if verbose else None)
    return pd.DataFrame(results).astype({"value": float})


def parity(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    data: Any = None,
    backend: str | None = None,
    batch_size: int | None = None,
) -> "pd.DataFrame":
    """Compare a copy of the model on Vulkan and on the CPU, layer by layer, on the first batch of `x` and `y`.

    Each layer gets the CPU's inputs and incoming gradient on both, so a fault shows only where it is. With data that
    `fit` would take, the batch runs in training mode. Without targets, only outputs are compared.

    Args:
        model: The model, which is never changed. It must be compiled for gradients to be compared.
        x: Inputs, a data frame or a formula, as for `fit`.
        y: The targets, if `x` does not hold them.
        data: The data frame, if `x` is a formula.
        backend: "vulkan" or "vulkan:N"; or "cpu", which compares ggnet's kernels with stock ggml ops. None is the
            model's own Vulkan device, or else the best one.
        batch_size: How many of the first rows to use. None is 32.

    Returns:
        A data frame with a row for each output, gradient and update of a running statistic, and the columns layer,
        quantity, error and status. The error is the largest difference over the largest value. The status is PASS
        up to 1e-4 (0.05 for the output from quantized weights) and FAIL beyond. It is ERROR if the CPU gives NaN or
        the device cannot run the layer. `attrs["first"]` is the first layer that diverges, or None.

    Raises:
        BackendError: If there is no such Vulkan device.

    Example:
        >>> model = gg.Sequential([gg.Input((4,)), L.Dense(1, name="head")])
        >>> model.compile("adam", "mse")
        >>> table = gg.parity(model, np.eye(4), np.ones(4), backend="cpu")
        >>> table.query("layer == 'head'")["quantity"].tolist()
        ['output', 'bias gradient', 'kernel gradient']
        >>> table.attrs["first"] is None
        True
    """
    import pandas as pd

    from ggnet.diagnostics import comparison

    rows = comparison.compare(model, Given(x, y, data=data), backend, batch_size)
    table = pd.DataFrame(rows, columns=list(comparison.Row._fields))
    table.attrs["first"] = first = comparison.first_to_diverge(rows)
    # The corner of the printed table.
    table.columns.name = first and f"first to diverge: {first}"
    return table
