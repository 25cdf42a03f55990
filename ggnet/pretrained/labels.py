"""The preprocessor of a pretrained classifier, which knows its classes by name."""

import copy
from typing import Annotated, Any, Self

import numpy as np

from ggnet.base import checks, names
from ggnet.base.configurable import Configurable
from ggnet.data.arrays import to_numpy
from ggnet.data.strings import is_text, to_str
from ggnet.errors import ArgumentTypeError, DataError, FileFormatError
from ggnet.graph.tensor import Array
from ggnet.layers.structure import title_of
from ggnet.networks.network import Network


class Labels(Configurable):
    """It passes inputs on as they are."""

    labels: Annotated[tuple[str, ...], checks.sequence(checks.text)] = ()
    _family = "preprocessor"
    response_scaling = formula = None
    changes_values = describes_output = False
    takes_arrays = True

    def claim(self, model: Network, x: Any, only_warns: bool) -> Any:
        return None

    def answers(self, x: Any) -> bool:
        return False

    def examples(self, model: Network, given: Any) -> tuple[Any, ...]:
        if given.data is not None or isinstance(given.x, str):
            raise ArgumentTypeError(f"{title_of(model)} takes a list of rows, and no formula, path or single text.")
        return given.x, self._numbered(given.y) if is_text(given.y) else given.y, given.sample_weight

    def _numbered(self, y: Any) -> Array:
        numbers, values = {name: number for number, name in enumerate(self.labels)}, to_numpy(y, "y")
        if not numbers:
            raise DataError(
                '`y` holds text, but the classes have no names. Give them some: load(..., head=["no", "yes"]).'
            )
        items = [to_str(label) if isinstance(label, bytes) else label for label in values.ravel().tolist()]
        for row, label in enumerate(items):
            if label not in numbers:
                raise DataError(
                    f"Row {row} of `y` has the unknown class {label!r:.100}. {names.suggest(str(label), numbers)}"
                )
        return np.reshape([numbers[label] for label in items], values.shape)

    def with_labels(self, labels: tuple[str, ...]) -> Self:
        vars(other := copy.copy(self))["labels"] = labels
        return other

    def for_inputs_only(self) -> Self:
        return self.with_labels(())

    def lent(self, has_same_output: bool) -> Self:
        return self if has_same_output else self.for_inputs_only()

    def require_fit(self, width: Any) -> None:
        if self.labels and width[-1:] != (len(self.labels),):
            raise FileFormatError(
                f"The model has {len(self.labels)} names of classes for outputs of the shape {width}."
            )

    def to_plain(self) -> Self:
        return self

    def __str__(self) -> str:
        return f"Classes: {', '.join(self.labels[:6])}{', ...' * (len(self.labels) > 6)}" * bool(self.labels)
