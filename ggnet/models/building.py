"""How a model that is not drawn gets its weights and its signature: from its first call."""

from typing import Any

from ggnet.base import checks, tree
from ggnet.base.configurable import overridden
from ggnet.graph.dtypes import FLOAT, STRING
from ggnet.graph.tensor import Tensor
from ggnet.layers.shapes import open_shape
from ggnet.layers.structure import title_of
from ggnet.layers.symbolic import Spec, infer, symbol_of
from ggnet.models.hooks import Steps
from ggnet.networks.runtime import is_ready, runtime_of
from ggnet.networks.topology import Signature


def _specs_of(shapes: Any, owner: str) -> Any:
    if isinstance(shapes, dict):
        return {key: _specs_of(shape, owner) for key, shape in shapes.items()}
    if isinstance(shapes, list | tuple) and shapes and isinstance(shapes[0], list | tuple | dict):
        return [_specs_of(shape, owner) for shape in shapes]
    return Spec(checks.checked(owner, "input_shape", shapes, open_shape))


def _spec_of(x: Tensor) -> Spec:
    return Spec((None, *x.shape[1:]) if x.ndim else (), None, STRING if x.dtype == STRING else FLOAT)


class SelfBuilding(Steps):
    _signature: Signature | None = None

    @property
    def _io_signature(self) -> Signature | None:
        return self._signature

    def build(self, input_shape: Any) -> None:
        """Makes the weights, by tracing `call` on inputs of `input_shape`: a shape, or a list or dict of shapes."""

        if overridden(type(self), "build", "call") == ["call"]:
            self._build_for(_specs_of(input_shape, title_of(self)))

    def _ensure_built(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_drawn or overridden(type(self), "build"):
            super()._ensure_built(args, kwargs)

    def _build_for(self, shapes: Any) -> None:
        run = self.predict_step if overridden(type(self), "call", "predict_step") == ["predict_step"] else self
        outputs = infer(run, [tree.transform(lambda spec: symbol_of(spec, self), shapes)], {})
        vars(self).update(_signature=Signature.of(shapes, outputs), built=True)

    def _call_on_tensors(self, *args: Any, **kwargs: Any) -> Any:
        if self._signature and args:
            args = self._signature.in_order(args[0]), *args[1:]
        outputs = super()._call_on_tensors(*args, **kwargs)
        self.built, takes_data = True, all(isinstance(x, Tensor) and x.ndim for x in tree.leaves(args))
        if self._io_signature is None and takes_data and len(args) == 1 and kwargs.keys() <= {"training", "mask"}:
            vars(self)["_signature"] = Signature.of(*tree.transform(_spec_of, (args[0], outputs)))
        return outputs

    def _unbuild(self) -> None:
        super()._unbuild()
        vars(self).pop("_signature", None)
        runtime_of(self).forget()

    def count_params(self) -> int:
        """The number of values in all weights."""
        return sum(weight.size for weight in self.weights) if is_ready(self) else super().count_params()
