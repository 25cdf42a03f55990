"""`gg.dnn` and its verbs. The modules load on first use, since they need pandas."""

from typing import Any

from ggnet.base import later
from ggnet.models.model import AROUND_MODEL, Model


def _fit_from_file(model: Model, state: Any) -> Any:
    from ggnet.fits.fit import Fit
    from ggnet.fits.learnt import Learnt

    return Fit(Learnt.from_plain(model, state))


AROUND_MODEL["fit"] = _fit_from_file
# Files name its classes.
later.register("ggnet.tabular.ensemble")
