"""The data for `ggnet parity`: from a file, or made up."""

import zipfile
from typing import Any

import numpy as np

from ggnet.base import files
from ggnet.diagnostics import cases
from ggnet.errors import FileFormatError, GgnetError
from ggnet.models import Model
from ggnet.networks.objective import Objective
from ggnet.networks.preprocessor import set_preprocessor
from ggnet.networks.runtime import runtime_of, signature_of
from ggnet.tabular.routing import Given


def made_up(model: Model) -> Given:
    """As `diagnose` makes it. The model is changed so that it takes those arrays."""
    case = cases.from_user(model, None, None)
    set_preprocessor(model, None)
    if not isinstance(runtime_of(model).objective, Objective):
        model.compile("adam", "mse")
    return Given(case.x, case.y)


def _named(model: Model, arrays: dict[str, Any], path: str) -> Given:
    ends = signature_of(model)
    x = arrays.pop("x") if "x" in arrays else {name: arrays.pop(name) for name in ends.input_names if name in arrays}
    y = arrays.pop("y") if "y" in arrays else {name: arrays.pop(name) for name in ends.output_names if name in arrays}
    if arrays or (isinstance(x, dict) and not x):
        raise FileFormatError(
            f"{path} must hold `x` and perhaps `y`, or arrays named as the inputs {ends.input_names} and the outputs "
            f"{ends.output_names}. {f'It also has {list(arrays)}.' if arrays else 'It has no inputs.'}"
        )
    return Given(x, None if isinstance(y, dict) and not y else y)


def read(model: Model, path: str) -> Given:
    try:
        with files.explained(path, "read"):
            if path.lower().endswith(".csv"):
                import pandas as pd

                with open(path, "rb") as file:
                    return Given(pd.read_csv(file))
            if isinstance(found := np.load(path), np.ndarray):
                return Given(found)
            with found:
                return _named(model, dict(found), path)
    except GgnetError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise FileFormatError(f"{path} is not a .npz or .npy file of numbers, or a .csv table.") from None
