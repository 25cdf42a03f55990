"""`gg.dnn`, and the fit that it returns."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ggnet.base import checks, notebook
from ggnet.errors import ArgumentError, StateError
from ggnet.fits import explaining, printing
from ggnet.fits.learnt import WEIGHTS, Learnt, frame_of, weighted
from ggnet.fits.likelihood import Likelihood
from ggnet.fits.options import Settings
from ggnet.graph.tensor import Array
from ggnet.models import Model
from ggnet.models.model import PathLike
from ggnet.tabular import planning


def dnn(
    formula: str,
    data: Any,
    family: str = "auto",
    hidden: str | int | Sequence[int] = "auto",
    seed: int | None = None,
    weights: Any = None,
    verbose: int | str = "auto",
    *,
    model: Model | Callable[[int, int], Model] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    quantile: float | None = None,
    power: float | None = None,
    na_action: str = "impute",
    strict: bool | str | Collection[str] = False,
    backend: str = "auto",
    **unknown: Any,
) -> "Fit":
    """Fit a formula such as "price ~ . - id" to a raw data frame. It needs no options.

    `family` is gaussian, binomial, multinomial, poisson, nbinom, gamma, tweedie (of a `power`, by default 1.5),
    ordinal, quantile (at a `quantile`, by default 0.5) or cox. `weights` is a column's name or a value per row.
    `hidden=(64, 64)` gives a plain network, `hidden=()` a GLM, and `model` takes your own, which is trained in place.

    `na_action` is "impute", "drop" or "raise". `strict` turns what would be mended into errors: True, or some of
    "gaps", "levels", "columns", "text" and "fit".
    """
    options = {name: value for name, value in locals().items() if name in Settings._fields}
    frame, settings = weighted(data, Settings().changed("dnn", options | unknown))
    return Fit(Learnt.of(checks.checked("dnn", "formula", formula, checks.text), frame, settings), frame)


class Fit:
    """What `gg.dnn` returns. `scores` has its errors on held-out rows, and `notes` what was done to the table."""

    def __init__(self, learnt: Learnt, frame: pd.DataFrame | None = None) -> None:
        self._learnt, self._frame = learnt, frame
        self._design, self._outcome = learnt.design, learnt.design.outcome
        self.model, self.history = learnt.model, learnt.history
        self.formula, self.family = learnt.design.formula, learnt.design.outcome.name
        self.scores, self.notes = learnt.scores, learnt.notes
        #: None unless the response has classes.
        self.classes = self._outcome.labels or None

    def __getstate__(self) -> dict[str, Any]:
        """Without the columns that the fit does not use."""
        return vars(self) | {"_frame": None}

    def _means(self, data: Any) -> tuple[Array, Any]:
        if data is None:
            (clean, index, *_), count = self._learnt.rows, self._learnt.count
            table, offset = self._design.table(clean, count), self._outcome.offset_in(clean, count)
        else:
            (table, offset), index = self._design.read(frame := frame_of(data)), frame.index
        return self._design.means(self._learnt.links(table), offset), index

    def predict(self, data: Any = None, interval: float | None = None) -> Any:
        """A Series on the response's scale; for classes, a frame of probabilities; for cox, the relative risk.

        With an `interval` such as 0.9, a frame of fit, lower and upper, which holds that share of new responses.
        """
        calibration = self._learnt.calibration
        if checks.checked("predict", "interval", interval, checks.optional(checks.share)) and calibration is None:
            raise ArgumentError(f"`interval` needs a response that is a number, but the family is {self.family}.")
        means, index = self._means(data)
        if interval and calibration:
            lower, upper = calibration.bounds(means[:, 0], interval, self._outcome.family.link)
            return pd.DataFrame({"fit": means[:, 0], "lower": lower, "upper": upper}, index)
        frame = self._outcome.framed(means, index)
        return frame if self.classes else frame.iloc[:, 0]

    def predict_classes(self, data: Any = None) -> Any:
        """The likeliest class of each row."""
        return self._design.classes_in(self.predict(data), lambda chances: chances.argmax(1))

    def fitted(self) -> Any:
        """The predictions for the training rows."""
        return self.predict()

    def residuals(self) -> Any:
        """The response less the fitted value. For more than two classes a frame, and for cox, martingale residuals."""
        fitted, clean = self.fitted(), self._learnt.rows.clean
        if self.family == "cox":
            t = self._outcome.targets(clean)
            slopes = Likelihood(self._outcome).slopes(t, (np.log(fitted.to_numpy())[:, None] - t.offset)[..., None])
            return pd.Series(-slopes[:, 0, 0] / t.weight[:, 0], fitted.index, name=self._outcome.response.text)
        observed = self._outcome.observed(clean)
        if self.classes and len(self.classes) > 2:
            return (observed[:, None] == np.arange(len(self.classes))) - fitted
        return (observed - (fitted.iloc[:, 1] if self.classes else fitted)).rename(self._outcome.response.text)

    def coef(self) -> pd.DataFrame:
        """A GLM's estimate, std_error, statistic and p_value for each term, on the scale of the link."""
        if self._learnt.glm is None:
            raise StateError("A network has no coefficients. Use `effects()`, or fit a GLM: `update(hidden=())`.")
        return self._learnt.glm.frame()

    def importance(self, repeats: int | None = None) -> pd.DataFrame:
        """How much the error on held-out rows rises when a column is shuffled, largest first."""
        repeats = checks.checked("importance", "repeats", repeats, checks.optional(checks.count))
        return explaining.importance(self._learnt, repeats)

    def effects(self) -> pd.DataFrame:
        """Each number's average slope, and each level's average difference from the first, in the data's units.

        `std_error` is the uncertainty of the average, and `spread` the standard deviation among the rows.
        """
        return explaining.effects(self._learnt)

    def partial(self, column: str, points: int = 25) -> explaining.Partial:
        """The mean prediction as one column varies, as a frame with a `plot()`."""
        return explaining.partial(self._learnt, column, checks.checked("partial", "points", points, checks.integer(2)))

    def update(self, formula: str | None = None, data: Any = None, **options: Any) -> "Fit":
        """A new fit with changes. In a formula such as ". ~ . - depth", a dot is that side of the present one."""
        learnt, design = self._learnt, self._design
        checks.checked("update", "formula", formula, checks.optional(checks.text))
        if is_restored := data is None and self._frame is None:
            data = pd.DataFrame({x: design.readers[x].restored(y) for x, y in learnt.rows.clean.items()})
            if learnt.rows.cases is not None:
                # This stands for the columns that told the table's cells apart, and that the fit did not use.
                keys = [name for name in data if name != design.outcome.weights]
                data["(cell)"] = data.groupby(keys, dropna=False, observed=True).cumcount()
            data, formula = data.set_axis(learnt.rows.labels), formula or ". ~ ."
        frame, settings = weighted(
            self._frame if data is None else data, learnt.fresh_settings().changed("update", options)
        )
        if settings.weights == WEIGHTS and WEIGHTS not in frame:
            raise ArgumentError("The fit had a weight for each row, so new `data` needs `weights`, or weights=None.")
        try:
            formula = self.formula if formula is None else planning.updated(design, formula, frame)
        except ArgumentError as error:
            hint = " A loaded fit has only the columns that it used. For others, pass `data`." * is_restored
            raise ArgumentError(f"{error}{hint}") from None
        return Fit(Learnt.of(formula, frame, settings), frame)

    def summary(self, *, print_fn: Callable[[str], Any] | None = None) -> None:
        """Print the fit, its notes and residuals, and a GLM's coefficients or a network's important columns."""
        learnt = self._learnt
        residuals = self.residuals() if learnt.kept and not self.classes else None
        parts = list(printing.full(learnt, residuals, self.importance() if learnt.kept and not learnt.glm else None))
        notebook.show(printing.as_text(parts), printing.as_html(parts), print_fn)

    def plot(self) -> Any:
        """A matplotlib figure: the training curve, held-out predictions against what happened, and the importance."""
        from ggnet.fits import figures

        return figures.overview(self._learnt, self.importance())

    def save(self, filepath: PathLike, overwrite: bool = True, *, data: bool = True) -> None:
        """Write one GGUF file for `gg.load_model`. It holds the training rows' used columns, unless `data` is False."""
        from ggnet.formats.gguf.model_file import save_model

        state = self._learnt.to_plain(checks.checked("save", "data", data, checks.flag))
        save_model(self.model, filepath, overwrite, around={"fit": state})

    def __repr__(self) -> str:
        return printing.as_text(list(printing.brief(self._learnt)))

    def _repr_html_(self) -> str:
        return printing.as_html(list(printing.brief(self._learnt)))
