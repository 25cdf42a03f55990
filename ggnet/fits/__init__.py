"""`gg.dnn` and its verbs. The modules load on first use, since they need pandas."""

from typing import Any

from ggnet.models.model import AROUND_MODEL, Model
from ggnet.tabular import ensemble  # noqa: F401 (files name its classes)


def _fit_from_file(model: Model, state: Any) -> Any:
    from ggnet.fits.fit import Fit
    from ggnet.fits.learnt import Learnt

    return Fit(Learnt.from_plain(model, state))


AROUND_MODEL["fit"] = _fit_from_file
