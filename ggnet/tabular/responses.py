"""Whether a numeric response may be standardised for training without changing what is being fitted."""

import math

import numpy as np

from ggnet.errors import DataError
from ggnet.graph.tensor import Array
from ggnet.layers import ELU, Dropout, Flatten, Identity, LeakyReLU, ReLU, Reshape, Softmax
from ggnet.losses import Loss
from ggnet.metrics.scoring import is_on_differences
from ggnet.networks.network import Network
from ggnet.networks.objective import endings_of
from ggnet.tabular.encoding import Scaling

_PROBED_ROWS = 256
#: Of the predictions that a loss is tried on, in deviations of the response: their bias and their noise.
_PROBES = (0, 1), (0, 0.1), (1, 0.5), (-2, 0.5), (0.5, 3)


def _ends_with_activation(model: Network) -> bool:
    for layer in reversed(model.layers):
        if isinstance(layer, Network):
            return _ends_with_activation(layer)
        if not isinstance(layer, Dropout | Flatten | Identity | Reshape):
            has_activation = getattr(layer, "activation", None) not in (None, "linear")
            return has_activation or isinstance(layer, ELU | LeakyReLU | ReLU | Softmax)
    return False


def limits_its_output(model: Network) -> bool:
    """An activation at the end sets the output's range on purpose, which a scaled response would leave."""
    return _ends_with_activation(model) or endings_of(model)[0] not in (None, "linear")


def _value(loss: Loss, y_true: Array, y_pred: Array) -> float:
    try:
        return float(loss(y_true, y_pred))
    except DataError:
        return math.nan


def _sample(responses: Array) -> tuple[Array, float]:
    """Some rows, and their deviation. The rows are rounded as a loss gets them, so that differences are exact."""
    rows = np.linspace(0, len(responses) - 1, min(len(responses), _PROBED_ROWS)).astype(int)
    y = responses[rows].astype(np.float32)
    return y, float(y.std(0, float).mean()) or 1


def predicts_the_response(loss: Loss | None, responses: Array) -> bool:
    """Whether the loss is least where the output is the response. Under a Poisson loss it is the logarithm."""
    if loss is None or is_on_differences(loss):
        return True
    y, scale = _sample(responses)
    least = _value(loss, y, y)
    others = (_value(loss, y, y + step * scale) for step in (-2, -0.5, -0.1, 0.1, 0.5, 2))
    return math.isfinite(least) and not any(other < least - 1e-5 * abs(least) for other in others)


def is_indifferent(loss: Loss | None, responses: Array, scales: bool) -> bool:
    """Whether centring the `responses`, or with `scales` standardising them, only multiplies the loss."""
    if loss is None or is_on_differences(loss):
        return True
    (y, scale), generator = _sample(responses), np.random.default_rng(0)
    centre, unit = y.mean(0, float), scale if scales else 1
    guesses = [(y + scale * generator.normal(bias, noise, y.shape)).astype(np.float32) for bias, noise in _PROBES]
    own = np.array([_value(loss, y, guess) for guess in guesses])
    moved = np.array([_value(loss, (y - centre) / unit, (guess - centre) / unit) for guess in guesses])
    with np.errstate(all="ignore"):
        return bool(np.allclose(own / np.abs(own).max(), moved / np.abs(moved).max(), 1e-3, 0))


def divisor_of(loss: Loss | None, responses: Array, scaling: Scaling) -> float | None:
    """None if the loss can train on the standardised response.

    Otherwise it trains in the response's own units, divided by this, so that a learning rate means about the same.
    """
    if loss is None or is_indifferent(loss, responses, scales=True):
        return None
    # From the scaling alone, so that a resumed run finds the same.
    y = np.tile(scaling.centre, (2, 1))
    rise = 4 * (_value(loss, y, y + scaling.scale * [[-0.5], [0.5]]) - _value(loss, y, y))
    return rise if 0 < rise < math.inf else 1
