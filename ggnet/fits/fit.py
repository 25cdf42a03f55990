"""`gg.dnn`, and the fit that it returns."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ggnet.base import checks, docstrings, notebook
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
    """Fits a formula to a raw data frame, and picks the family, the network, the schedule and the stopping point.

    Text, dates and gaps need no preparation. One message says what was done to the table.

    Args:
        formula: As in R, such as "price ~ . - id" or "y ~ a * b + log(c)". Nothing is evaluated as Python.
        data: A frame from pandas, polars, pyarrow or any other library that narwhals reads.
        family: "gaussian", "binomial", "multinomial", "ordinal", "poisson", "nbinom", "gamma", "tweedie", "quantile",
            or "cox" for `Surv(time, event)`. "auto" goes by the response. Whole numbers that stand for classes need
            `factor(y)`.
        hidden: "auto" trains five networks, each without one fold of the rows, and averages them. Sizes such as
            `(64, 64)` give one plain network, and `()` a GLM.
        seed: Fixes the folds, the first weights and the batches.
        weights: A column's name, which `.` then leaves out, or a value per row.
        verbose: 0 hides the notes and the progress bar, but no warning.
        model: In place of `hidden`, your own model, or a function `(n_inputs, n_outputs)` that makes one. It is trained
            in place, with its optimizer if it has one, and the family's loss. It ends in no activation, or for classes
            in a softmax or sigmoid.
        epochs: All of them run, and the best one is kept. None chooses from the data.
        batch_size: The rows in each step. None chooses from the data.
        learning_rate: Where the cosine schedule starts. None chooses from the number of inputs.
        quantile: The quantile that the family "quantile" predicts. None is 0.5.
        power: That of the family "tweedie", between 1 and 2. None is 1.5.
        na_action: For gaps in the predictors: "impute" gives a number the median and a flag, and a category a level of
            its own; "drop" leaves those rows out; "raise" refuses them.
        strict: Turns what would be mended into errors: True, or some of "gaps", "levels", "columns", "text" and "fit".
        backend: The device, as in `Model.to`.

    Returns:
        A `Fit`.

    Example:
        >>> penguins = gg.datasets.penguins()
        >>> fit = gg.dnn("body_mass_g ~ flipper_length_mm", penguins, hidden=(), verbose=0)
        >>> fit.family, fit.coef()["estimate"].round().tolist()
        ('gaussian', [-5781.0, 50.0])
        >>> list(fit.predict(penguins.head(3), interval=0.9))
        ['fit', 'lower', 'upper']
    """
    options = {name: value for name, value in locals().items() if name in Settings._fields}
    frame, settings = weighted(data, Settings().changed("dnn", options | unknown))
    return Fit(Learnt.of(checks.checked("dnn", "formula", formula, checks.text), frame, settings), frame)


class Fit:
    """A formula that is fitted to a table. `gg.dnn` makes it, from what it has `learnt` and the `frame`.

    Attributes:
        scores: The errors on held-out rows, by name. Those rows also choose when to stop, so the scores are a little
            hopeful; those of `gg.cv` are not.
        notes: What was done to the table.
        formula: The formula, as text.
        family: The family's name.
        classes: The response's classes, or None.
        history: The `History` of the training.
        model: An ordinary model that takes frames.
    """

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
        """Predicts the response of each row.

        Args:
            data: A frame, whose columns are found by name. None is the training rows.
            interval: A share such as 0.9, for a numeric response. The bounds come from held-out residuals, and on
                average hold that share of new responses, if the rows are like the training rows.

        Returns:
            A Series on the response's scale; for classes, a frame with a probability for each; for cox, the risk
            relative to an average row. With an `interval`, a frame of `fit`, `lower` and `upper`.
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
        """A Series with the likeliest class of each row of the frame `data`, or with None of the training rows."""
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
        """How much the error on held-out rows rises when a column is shuffled, largest first.

        Each column is shuffled `repeats` times. None gives from 1 to 20, the more the fewer rows there are.

        Returns:
            A DataFrame of `importance` and `std_error`, with a row for each column.
        """
        repeats = checks.checked("importance", "repeats", repeats, checks.optional(checks.count))
        return explaining.importance(self._learnt, repeats)

    def effects(self) -> pd.DataFrame:
        """Each number's average slope, and each level's average difference from the first, in the data's units.

        It describes the model, not causes, from up to 5,000 rows and a column's 20 commonest levels. A date's slope is
        per day. For a single network, the first call trains four more.

        Returns:
            A DataFrame by column, of `estimate`, `std_error`, `spread`, `contrast` and, past two classes, `class`.
            `std_error` is the uncertainty of the average, and `spread` the standard deviation among the rows.
        """
        return explaining.effects(self._learnt)

    def partial(self, column: str, points: int = 25) -> explaining.Partial:
        """The mean prediction as `column` varies: over its levels, or over up to `points` of its quantiles.

        Returns:
            A frame with a `plot()`, indexed by those values, of `estimate`, `std_error` and `spread`, as in `effects`.
        """
        return explaining.partial(self._learnt, column, checks.checked("partial", "points", points, checks.integer(2)))

    @docstrings.borrowing(dnn, Settings._fields)
    def update(self, formula: str | None = None, data: Any = None, **options: Any) -> "Fit":
        """A new fit with changes. Its `options` are those of `gg.dnn`, and any that is not given stays as it was.

        Args:
            formula: In one such as ". ~ . - depth", a dot is that side of the present formula. None keeps it.
            data: Another frame. None keeps the rows; a loaded fit has only the columns that it used.
        """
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
        """Print the fit, its notes and residuals, and a GLM's coefficients or a network's important columns.

        `print_fn` takes the text in place of `print`. A notebook gets HTML.
        """
        learnt = self._learnt
        residuals = self.residuals() if learnt.kept and not self.classes else None
        parts = list(printing.full(learnt, residuals, self.importance() if learnt.kept and not learnt.glm else None))
        notebook.show(printing.as_text(parts), printing.as_html(parts), print_fn)

    def plot(self) -> Any:
        """A matplotlib figure: the training curve, held-out predictions against what happened, and the importance."""
        from ggnet.fits import figures

        return figures.overview(self._learnt, self.importance())

    def save(self, filepath: PathLike, overwrite: bool = True, *, data: bool = True) -> None:
        """Writes one GGUF file for `gg.load_model`. By default, it holds the training rows.

        Args:
            filepath: The file to write.
            overwrite: With False, a file that exists raises `FileAccessError`.
            data: Whether the file holds the training rows of the columns that the fit uses. Without them, the loaded
                fit only predicts and prints.
        """
        from ggnet.formats.gguf.model_file import save_model

        state = self._learnt.to_plain(checks.checked("save", "data", data, checks.flag))
        save_model(self.model, filepath, overwrite, around={"fit": state})

    def __repr__(self) -> str:
        return printing.as_text(list(printing.brief(self._learnt)))

    def _repr_html_(self) -> str:
        return printing.as_html(list(printing.brief(self._learnt)))
