"""TensorFlow's way to ask for gradients."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from ggnet.base import checks, tree
from ggnet.base.warning import users_line
from ggnet.errors import ArgumentTypeError, StateError
from ggnet.graph import autodiff, trace
from ggnet.graph import functions as f
from ggnet.graph.bodies import tensors_in
from ggnet.graph.tensor import Before, Tensor, as_tensor
from ggnet.graph.variable import Variable
from ggnet.tracing.transforms import alike, pulled, require_scalar, vmap


class _Unrecorded:
    def __init__(self) -> None:
        #: The serials between which the tape ran.
        self.spans: list[list[float]] = []

    def __contains__(self, x: Any) -> bool:
        return not any(start < x.serial < stop for start, stop in self.spans)


def _tensors(value: Any, what: str) -> list[Tensor]:
    for leaf in (leaves := tree.leaves(value)):
        if not isinstance(leaf, Tensor):
            raise ArgumentTypeError(
                f"GradientTape: {what} must be tensors or variables, got {leaf!r:.100}. Make one with "
                f"gg.ops.convert_to_tensor inside the traced function, and compute with that.{users_line()}"
            )
        as_tensor(leaf)  # which refuses one from an earlier trace
    return leaves


class GradientTape:
    """Records what is computed in its `with` block, inside a `train_step`, a `call` or a `gg.function`.

    It works only in such a trace. What was computed outside its block is constant. Recording costs nothing, so every
    tape is persistent and watches every tensor, whatever `persistent` and `watch_accessed_variables` say.

    Example:
        >>> @gg.function
        ... def slope(x):
        ...     with gg.GradientTape() as tape:
        ...         y = x * x
        ...     return tape.gradient(y, x)
        >>> float(slope(3.0))
        6.0
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._unrecorded = _Unrecorded()

    @staticmethod
    def _trace() -> trace.Trace:
        if (current := trace.active()) is None:
            raise StateError(
                "A GradientTape works only inside a traced function. Put this code in a function under "
                f"@gg.function or in a model's `train_step`, or use gg.value_and_grad.{users_line()}"
            )
        return current

    def __enter__(self) -> Self:
        self._trace().tapes.append(self)
        self._unrecorded.spans.append([Before().serial, math.inf])
        return self

    def __exit__(self, *error: object) -> None:
        self._trace().tapes.remove(self)
        self._unrecorded.spans[-1][1] = Before().serial

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """A `with` block inside the tape's. What is computed in it counts as constant."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def watch(self, tensor: Any) -> None:
        """Checks that a gradient can be taken by `tensor`. The tape watches every tensor anyway."""
        _tensors(tensor, "what it watches")

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: str = "none"
    ) -> Any:
        """The gradient of `target`, nested like `sources`.

        Args:
            target: What was computed in the block. By variables, it must be a scalar, where TensorFlow would sum it. By
                other tensors, such as a batch of inputs, it is summed.
            sources: A tensor or a variable, or several in any nesting.
            output_gradients: A weight for each value of `target`, which may then have any shape.
            unconnected_gradients: For a source that the target does not depend on, "none" gives None, and "zero" gives
                zeros.
        """
        self._trace()
        checks.checked("gradient", "unconnected_gradients", unconnected_gradients, checks.one_of("none", "zero"))
        xs, ys = _tensors(sources, "`sources`"), tensors_in(target)
        if output_gradients is not None:
            cotangents = alike(output_gradients, target, "GradientTape: `output_gradients`")
        else:
            for y in ys if any(isinstance(x, Variable) for x in xs) else ():
                require_scalar(y, "The gradient by weights", "give `output_gradients`. TensorFlow takes the sum")
            cotangents = [f.ones(y.shape) for y in ys]
        if any(y.inputs and y in self._unrecorded for y in ys) and not set(ys) <= set(xs):
            raise StateError(f"The target was computed outside the tape. Move it into the `with` block.{users_line()}")
        gradients = pulled(ys, cotangents, xs, self._unrecorded)
        return tree.refill(sources, autodiff.filled(gradients, xs) if unconnected_gradients == "zero" else gradients)

    def jacobian(self, target: Any, sources: Any) -> Any:
        """Each value of `target` by each value of a source, in their two shapes joined. It is nested like `sources`."""
        y = as_tensor(target)
        return tree.transform(lambda x: f.reshape(self._rows(y, x, 0), y.shape + x.shape), sources)

    def batch_jacobian(self, target: Any, source: Any) -> Any:
        """The Jacobian of each row of `target` by that row of `source`, where the rows do not affect each other."""
        y = as_tensor(target)
        return f.reshape(f.swapaxes(self._rows(y, source, 1), 0, 1), y.shape + source.shape[1:])

    def _rows(self, y: Tensor, x: Tensor, kept: int) -> Any:
        """One gradient for each place in `y` behind its first `kept` axes."""
        places = f.arange(math.prod(y.shape[kept:]))
        units = f.reshape(f.cast(f.equal(places, places[:, None]), "float32"), (-1, *y.shape[kept:]))
        return vmap(lambda unit: self.gradient(y, x, f.broadcast_to(unit, y.shape), "zero"))(units)
