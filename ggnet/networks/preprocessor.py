"""The one slot for what happens on the host, between a user's data and the network. Every entry point passes it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from ggnet.base.warning import warn
from ggnet.data.arrays import is_frame
from ggnet.data.strings import holds_text
from ggnet.errors import ArgumentError
from ggnet.graph.dtypes import STRING
from ggnet.graph.tensor import Array
from ggnet.layers.structure import host_types_of, may_read_text, own_weights, title_of, walk

if TYPE_CHECKING:
    from ggnet.networks.network import Network

_MOST_INPUTS = 100


class Preprocessor(Protocol):
    """It is saved with the model. `str` of it is a line of the summary."""

    @property
    def response_scaling(self) -> Any:
        """How the responses were standardised, so that logs can be in their own units; or None."""

    @property
    def changes_values(self) -> bool:
        """False if it only puts the inputs in order."""

    def claim(self, model: "Network", x: Any, only_warns: bool) -> Any:
        """The raw data that `x` is or holds; None if the network takes `x` as it is. Raises if neither."""

    def encode(self, raw: Any, skips_gaps: bool = False) -> Any:
        """The network's inputs."""

    def answers(self, x: Any) -> bool:
        """Whether the outputs for `x` come from `answer`, and not as the network's arrays."""

    def answer(self, model: "Network", raw: Any, run: Callable[[Any], Any], count: int | None = None) -> Any:
        """The predictions for the first `count` rows. `run` gives the network's outputs for its inputs."""

    def classes_in(self, answer: Any, choose: Callable[[Array], Array]) -> Any:
        """The labels of the columns that `choose` picks."""

    def for_inputs_only(self) -> Self:
        """For a model whose last layers change."""

    def lent(self, has_same_output: bool) -> Self:
        """For another model that is drawn with the same layers."""

    def to_plain(self) -> dict[str, Any]:
        """What a file holds."""


def preprocessor_of(model: "Network") -> Any:
    return model._runtime.preprocessor


def set_preprocessor(model: "Network", preprocessor: Preprocessor | None) -> None:
    model._runtime.preprocessor = preprocessor
    # So that another model that uses these layers can tell that raw columns will not do.
    for layer in walk(model) if preprocessor and preprocessor.changes_values else ():
        vars(layer)["_has_met_encoding"] = True


def _needs_host(model: "Network", x: Any) -> bool:
    """A model that is not drawn may hold a layer for text that its `call` does not use, or make one in `build`."""
    types, signature = model._runtime.host_types(model), model._io_signature
    if "int64" in types or (types and model._is_drawn):
        return True
    if signature:
        return any(spec.dtype == STRING for spec in signature.input_specs)
    return not isinstance(x, str) and bool(types or not is_frame(x)) and holds_text(x) and may_read_text(model)


def preprocessor_for(model: "Network", x: Any) -> Any:
    """As `preprocessor_of`. A model with layers that run on the host gets the one that runs them."""
    if model._runtime.preprocessor is None and _needs_host(model, x):
        from ggnet.networks.host_steps import HostSteps

        model._runtime.preprocessor = HostSteps()
    return model._runtime.preprocessor


def refuse_host_layers(model: "Network", what: str) -> None:
    """For what takes only the network."""
    if _needs_host(model, None):
        first = next((title_of(layer) for layer in walk(model) if host_types_of(layer)), "the reading of its strings")
        raise ArgumentError(
            f"{what} cannot take {title_of(model)}, because {first} runs on the host. "
            "Draw a model that starts behind it, and give that the layer's results."
        )


def raw_data(model: "Network", x: Any, only_warns: bool = False) -> Any:
    """None for data that the network takes as it is."""
    if (preprocessor := preprocessor_for(model, x)) is not None:
        return preprocessor.claim(model, x, only_warns)
    if type(x) is not np.ndarray and any(map(is_frame, x.values() if isinstance(x, Mapping) else _few(x))):
        _warn_of_raw_columns(model)
    return None


def complete_inputs(model: "Network", x: Any) -> Any:
    """The network's inputs for the rows of `x` that have no gap."""
    return x if (raw := raw_data(model, x)) is None else preprocessor_of(model).encode(raw, skips_gaps=True)


def lone(value: Any, names: Sequence[str]) -> Any:
    """For a model with one input or output: the table or array that a list or a dict holds for it."""
    items = list(value.values()) if isinstance(value, Mapping) and list(value) == list(names) else value
    return items[0] if isinstance(items, list | tuple) and len(items) == 1 and hasattr(items[0], "shape") else value


def frame_in(model: "Network", x: Any) -> Any:
    """The frame, of any library, that `x` is or holds for the model's one input; or None."""
    x = lone(x, model._io_signature.input_names if model._io_signature else ())
    return x if is_frame(x) else None


def _few(x: Any) -> Sequence[Any]:
    """The arrays of a list of inputs, but not all the rows of a long list."""
    return x[:_MOST_INPUTS] if isinstance(x, list | tuple) else [x]


def _warn_of_raw_columns(model: "Network") -> None:
    for layer in walk(model):
        if own_weights(layer) and "_has_met_encoding" in vars(layer):
            return warn(
                f"{title_of(layer)} was fitted on encoded columns, but {title_of(model)} has no encoding and passes "
                "them on raw. After the fit, draw it from the fitted model's input: "
                "gg.Model(fitted.input, layer.output)."
            )
