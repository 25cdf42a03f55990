"""Which training data is a table, and which goes to the model as arrays. It loads pandas only for a table."""

from typing import TYPE_CHECKING, Any, NamedTuple

from ggnet.base import checks
from ggnet.base.warning import warn
from ggnet.data.arrays import column_names, is_pandas, to_numpy
from ggnet.errors import StateError
from ggnet.layers.structure import title_of
from ggnet.networks.network import Network
from ggnet.networks.prediction import takes_rows
from ggnet.networks.preprocessor import frame_in, lone, preprocessor_for, preprocessor_of, raw_data, set_preprocessor
from ggnet.networks.runtime import known_signature

if TYPE_CHECKING:
    from ggnet.tabular.tables import Table


class Given(NamedTuple):
    """Data as the user passed it."""

    x: Any = None
    y: Any = None
    sample_weight: Any = None
    data: Any = None
    na_action: str = "drop"


def knows_encoding(model: Network) -> bool:
    return preprocessor_of(model) is not None and preprocessor_of(model).describes_output


def _holds_text(value: Any) -> bool:
    return value is not None and to_numpy(value, "x").dtype.kind in "OSU"


def name_columns(model: Network, frame: Any) -> None:
    """Its numbers go to the model as they are, so all there is to learn is their order."""
    from ggnet.tabular.encoding import Encoding
    from ggnet.tabular.formulas import Factor

    if len(set(known := column_names(frame))) == len(known):
        terms = [(Factor(name),) for name in known]
        set_preprocessor(model, Encoding(None, list(terms), {}, describes_output=False, takes_arrays=True))


def routed(model: Network, given: Given, may_learn: bool) -> "Table | Given":
    """A table, or data that goes to the model as arrays."""
    checks.checked("fit", "na_action", given.na_action, checks.one_of("drop", "raise"))
    if hasattr(design := preprocessor_for(model, given.x), "examples"):
        return Given(*design.examples(model, given))
    if not (isinstance(given.x, str) or given.data is not None):
        encoding, may_be_table = preprocessor_of(model), may_learn and takes_rows(model)
        frame = frame_in(model, given.x) if may_learn and encoding is None else raw_data(model, given.x)
        if frame is None:
            if may_learn and encoding and encoding.scaling is not None:
                set_preprocessor(model, None)
                warn(f"{title_of(model)} trains on arrays, so it gives up the encoding that came with its layers.")
            return given
        outputs = signature.output_names if (signature := known_signature(model)) else ()
        y, weights = lone(given.y, outputs), lone(given.sample_weight, outputs)
        if encoding is None and not (may_be_table and (is_pandas(given.x) or _holds_text(frame) or _holds_text(y))):
            name_columns(model, frame)
            return given._replace(x=frame)
        has_no_response = encoding and encoding.takes_arrays and not encoding.describes_output
        if has_no_response and not (may_be_table and encoding.scaling is not None):
            return given._replace(x=encoding.encode(frame))
        given = given._replace(x=frame, y=y, sample_weight=weights)
    if not (knows_encoding(model) or may_learn):
        raise StateError(
            f"{title_of(model)} has not been fitted on a data frame in its present form, so it cannot score one."
        )
    from ggnet.tabular.tables import Table

    return Table(model, *given)
