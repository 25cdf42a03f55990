"""The model that is being exported: its prediction as a graph, and the reasons why some of that cannot leave."""

from collections.abc import Sequence
from typing import Any

from ggnet.base import checks, tree
from ggnet.base.warning import warn
from ggnet.errors import ArgumentError
from ggnet.graph import trace
from ggnet.graph.tensor import Tensor, as_tensor
from ggnet.layers.host_calls import EXPORTED
from ggnet.layers.layer import Layer
from ggnet.layers.remat import unwrapped
from ggnet.layers.structure import title_of, walk
from ggnet.networks.network import Network, a_model
from ggnet.networks.preprocessor import preprocessor_of
from ggnet.networks.runtime import signature_of
from ggnet.networks.topology import names_of


class Refusal(Exception):
    """What follows a layer's name in the error."""


class Unexportable(ArgumentError):
    """Some of the model has no form in the export. The message lists all of that."""


class Subject:
    def __init__(self, owner: str, given: Any) -> None:
        model: Any = given if isinstance(given, Layer) else getattr(given, "model", given)
        self.model: Network = checks.checked(owner, "model", model, a_model)
        self.signature, self.preprocessor = signature_of(model), preprocessor_of(model)
        self.output_names = self.signature.output_names
        #: By their scopes, in the order of the calls.
        self.layers: dict[str, Layer] = {}
        self.refusals: list[str] = []

    def tracing(self) -> trace.Trace:
        def call(layer: Layer, args: Any, kwargs: Any) -> Any:
            self.layers.setdefault(trace.scope(), layer)
            return layer.call(*args, **kwargs)

        return trace.Trace(is_dry=True, is_sealed=True, call_layer=call, host=EXPORTED)

    def predicted(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        result = self.model.predict_step(tree.refill(self.signature.inputs, inputs))  # type: ignore[attr-defined]
        if len(outputs := list(map(as_tensor, tree.leaves(result)))) != len(self.output_names):
            self.output_names = names_of(result, "output")
        return outputs

    def path(self, scope: str) -> str:
        return unwrapped(scope, self.layers).removeprefix(f"{self.model.name}/")

    def paths(self) -> dict[Layer, str]:
        """Of all layers, called or not."""
        layers = {path[:-1]: layer for layer, path in walk(self.model).items()}
        return {layer: unwrapped(path, layers) or layer.name for path, layer in layers.items()}

    def title(self, scope: str) -> str:
        scope = scope.removesuffix(":backward")
        return f"{type(self.layers.get(scope, self.model)).__name__} {self.path(scope or self.model.name)!r}"

    def refuse(self, scope: str, why: object) -> None:
        """A layer's first reason is enough."""
        if not any(line.startswith(f"{self.title(scope)} ") for line in self.refusals):
            self.refusals.append(f"{self.title(scope)} {why}")

    def require_no_refusal(self, kind: str) -> None:
        if self.refusals:
            lines = "".join(f"\n- {refusal}" for refusal in dict.fromkeys(self.refusals))
            raise Unexportable(f"{title_of(self.model)} cannot be exported as {kind}, so no file was written.{lines}")

    def warn_of_state(self) -> None:
        if kept := [layer for layer in walk(self.model) if getattr(layer, "stateful", False)]:
            warn(f"{title_of(kept[0])} is stateful, but in the export each whole sequence starts from its first state.")
