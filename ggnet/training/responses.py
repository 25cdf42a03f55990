"""Whether a numeric response may be standardised for training without changing what is being fitted."""

import numpy as np

from ggnet.errors import DataError
from ggnet.graph.tensor import Array
from ggnet.layers import ELU, Dropout, Flatten, Identity, LeakyReLU, ReLU, Reshape, Softmax
from ggnet.losses import Loss
from ggnet.models.model import Model
from ggnet.training.objective import endings_of
from ggnet.training.programs import is_on_differences

_PROBED_ROWS = 256
#: Of the predictions that a loss is tried on, in deviations of the response: their bias and their noise.
_PROBES = (0, 1), (0, 0.1), (1, 0.5), (-2, 0.5), (0.5, 3)


def _ends_with_activation(model: Model) -> bool:
    for layer in reversed(model.layers):
        if isinstance(layer, Model):
            return _ends_with_activation(layer)
        if not isinstance(layer, Dropout | Flatten | Identity | Reshape):
            has_activation = getattr(layer, "activation", None) not in (None, "linear")
            return has_activation or isinstance(layer, ELU | LeakyReLU | ReLU | Softmax)
    return False


def limits_its_output(model: Model) -> bool:
    """An activation at the end sets the output's range on purpose, which a scaled response would leave."""
    return _ends_with_activation(model) or endings_of(model)[0] not in (None, "linear")


def allows_scaling(loss: Loss | None, responses: Array) -> bool:
    """A loss of the user's is tried on some of the `responses`: standardising must only multiply it by a constant.

    That holds for a quantile loss, and not for a Poisson loss or a relative error.
    """
    if loss is None or is_on_differences(loss):
        return True
    rows = np.linspace(0, len(responses) - 1, min(len(responses), _PROBED_ROWS)).astype(int)
    y = responses[rows].astype(np.float32)
    centre, scale = y.mean(0, float), float(y.std(0, float).mean()) or 1
    generator, ratios = np.random.default_rng(0), []
    for bias, spread in _PROBES:
        guess = (y + scale * generator.normal(bias, spread, y.shape)).astype(np.float32)
        try:
            own, scaled = loss(y, guess), loss((y - centre) / scale, (guess - centre) / scale)
        except DataError:
            return False
        with np.errstate(all="ignore"):
            ratios.append(np.float64(own) / scaled)
    return bool(np.isfinite(ratios).all() and ratios[0] > 0 and np.allclose(ratios, ratios[0], 1e-3, 0))
