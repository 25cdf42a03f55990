"""The preprocessor of a model with layers that run on the host. It runs them on the data, ahead of the network."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ggnet.backend.process import LOCK
from ggnet.base import tree
from ggnet.base.configurable import overridden
from ggnet.base.watching import Opaque
from ggnet.data.arrays import as_pandas, column_names, is_frame, is_nest
from ggnet.data.dataset import Dataset
from ggnet.data.prepared import Prepared
from ggnet.data.strings import as_strings, is_text
from ggnet.errors import ArgumentError, DataError
from ggnet.graph.dtypes import STRING
from ggnet.graph.tensor import Tensor, as_tensor, placeholder
from ggnet.graph.trace import Trace
from ggnet.layers.host_calls import Plan, offer
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import require_numbers
from ggnet.networks.prediction import Encoded, batch_specs, checked_inputs, undoing_build
from ggnet.networks.runtime import has_own_steps, signature_of

if TYPE_CHECKING:
    from ggnet.networks.network import Network

_MOST_PLANS = 16
#: Traces a model on its inputs, and gives what the device would compute.
Tracer = Callable[[Sequence[Tensor]], Any]


class _Raw(NamedTuple):
    model: "Network"
    x: Any


def _with_stand_ins(value: Any, what: str) -> Any:
    """The same nest, with a `Prepared` for each array of strings."""
    if isinstance(value, Mapping):
        return {key: _with_stand_ins(item, f"{what}[{key!r}]") for key, item in value.items()}
    if is_nest(value):
        return type(value)(_with_stand_ins(item, f"{what}[{number}]") for number, item in enumerate(value))
    return Prepared.standing_for(as_strings(value, f"`{what}`")) if is_text(value) else value


def _by_input(model: "Network", x: Any) -> Any:
    """A frame that has a column for each input gives those."""
    names = model._io_signature.input_names if model._io_signature else ()
    if not (is_frame(x) and names and (len(names) > 1 or names[0] in column_names(x))):
        return x
    return {name: column for name, column in as_pandas(x).rename(columns=str).items() if name in names}


class HostSteps(Opaque):
    """It holds nothing that a file needs: all follows from the model's layers."""

    response_scaling = formula = None
    changes_values = describes_output = False

    def __init__(self) -> None:
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()

    def claim(self, model: "Network", x: Any, only_warns: bool) -> Any:
        # `model(x)` is traced on the data itself, which the layers then read at once.
        return None if only_warns or isinstance(x, Encoded) else _Raw(model, x)

    def encode(self, raw: _Raw, skips_gaps: bool = False) -> Encoded:
        model: Any = raw.model

        def predictions(inputs: Sequence[Tensor]) -> Any:
            x = tree.refill(signature_of(model).inputs, inputs)
            own = overridden(type(model), "call", "predict_step")
            runs = [model] * (model._is_drawn or "call" in own) + [model.predict_step] * ("predict_step" in own)
            return [run(x) for run in runs]

        with undoing_build(model):
            x = _by_input(model, raw.x)
            arrays = checked_inputs(model, x if model._io_signature else _with_stand_ins(x, "x"), keeps_types=True)
            specs = batch_specs(model, Dataset(arrays), 0)
            return Encoded(self.completed(model, arrays, [spec[1] for spec in specs], [predictions], "call"))

    def completed(
        self, model: "Network", arrays: dict[str, Any], dtypes: Sequence[str], tracers: Sequence[Tracer], key: Hashable
    ) -> dict[str, Any]:
        """`arrays`, and then what the host makes of them. One of the `tracers` must succeed."""
        Dataset(arrays)  # which checks the numbers of rows
        values = [x.strings if isinstance(x, Prepared) else np.asarray(x) for x in arrays.values()]
        key = key, tuple(dtypes), tuple((x.shape, x.dtype == object) for x in values)
        with LOCK:
            if (plan := self._plans.get((key, model._runtime.variant(model)))) is None:
                plan = _plan(values, dtypes, tracers)
                results = plan.results(values)
                self._plans[key, model._runtime.variant(model)] = plan
                if len(self._plans) > _MOST_PLANS:
                    self._plans.popitem(last=False)
                return arrays | results
        return arrays | plan.results(values)

    def examples(self, model: "Network", given: Any) -> tuple[Any, ...]:
        if given.data is not None or isinstance(given.x, str):
            raise ArgumentError(
                f"{title_of(model)} reads its data with layers of its own, so it takes no formula. "
                "Give it arrays or lists, in a dict by input if it has several."
            )
        if has_own_steps(model):
            return _with_stand_ins(_by_input(model, given.x), "x"), _with_stand_ins(given.y, "y"), given.sample_weight
        return given.x if isinstance(given.x, Encoded) else self.encode(_Raw(model, given.x)), *given[1:3]

    def answers(self, x: Any) -> bool:
        return False

    def for_inputs_only(self) -> None:
        """Another model gets its own, with its first data."""

    def lent(self, has_same_output: bool) -> None:
        """As `for_inputs_only`."""

    def to_plain(self) -> None:
        """The layers hold their vocabularies."""

    def __str__(self) -> str:
        return ""

    def __reduce__(self) -> tuple[Any, ...]:
        return HostSteps, ()


def _plan(values: Sequence[Any], dtypes: Sequence[str], tracers: Sequence[Tracer]) -> Plan:
    pairs = zip(values, dtypes, strict=True)
    inputs = [placeholder(x.shape, dtype, STRING if x.dtype == object else None) for x, dtype in pairs]
    plan, errors = Plan(inputs, values), []
    for tracer in tracers:
        try:
            with Trace(is_dry=True, host=plan).active() as trace:
                results = [as_tensor(y) for y in tree.leaves(tracer(offer(inputs)))]
                require_numbers([*results, *trace.updates.values(), *(x.value for x in trace.penalties)])
        except DataError:
            raise
        except Exception as error:
            errors.append(error)
    if len(errors) == len(tracers):
        raise errors[0]
    return plan
