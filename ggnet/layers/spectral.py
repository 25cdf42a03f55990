"""Spectral normalisation of another layer's kernel."""

from typing import Annotated, Any

from ggnet import initializers
from ggnet.base import checks
from ggnet.errors import ArgumentError
from ggnet.graph import functions as f
from ggnet.graph import trace
from ggnet.graph.tensor import Tensor, as_tensor
from ggnet.graph.variable import Variable
from ggnet.layers.structure import title_of
from ggnet.layers.wrappers import Wrapper

__all__ = ["SpectralNormalization"]


class SpectralNormalization(Wrapper):
    """In training, `layer` runs with its kernel or its embeddings divided by their largest singular value.

    In inference it uses the kernel as it is stored. As in Keras on JAX, a model's steps do not store the divided
    kernel. A direct call on arrays with `training=True` does, so make one before you predict.

    Shapes:
        input: that of `layer`
        output: that of `layer`
        weights: those of `layer`, and `vector_u` (1, the kernel's last size), which does not train
    """

    power_iterations: Annotated[int, checks.integer(1, 1000)] = 1
    """How often each training call refines its estimate of the singular value."""

    def build(self, input_shape: Any = None) -> None:
        super().build(input_shape)
        kernel = getattr(self.layer, "kernel", getattr(self.layer, "embeddings", None))
        if not isinstance(kernel, Variable):
            raise ArgumentError(
                f"{title_of(self)} needs a layer with a `kernel` or `embeddings`, got {title_of(self.layer)}."
            )
        self.kernel, start = kernel, initializers.TruncatedNormal(stddev=0.02)
        # Keras lists it among the wrapper's own weights too, in `weights` and in files.
        self._weights.append(kernel)
        self.vector_u = self.add_weight((1, kernel.shape[-1]), start, trainable=False, name="vector_u")

    def call(self, inputs: Tensor, training: bool = False) -> Any:
        if not training:
            return self.layer(inputs)
        current, kernel = trace.current(), self._normalized()
        if not current.is_sealed:
            self.kernel.assign(kernel)
            return self.layer(inputs)
        # For this call alone, and so that the gradient passes the division.
        before, current.updates[self.kernel] = current.updates.get(self.kernel), kernel
        try:
            return self.layer(inputs)
        finally:
            del current.updates[self.kernel]
            current.updates |= {} if before is None else {self.kernel: before}

    def _normalized(self) -> Tensor:
        """It also moves `vector_u` on. A kernel of zeros leaves both as they are."""
        matrix, u = f.reshape(self.kernel, (-1, self.vector_u.size)), as_tensor(self.vector_u)
        fixed = f.stop_gradient(matrix)
        for _ in range(self.power_iterations):
            v = _unit(f.matmul(u, f.transpose(fixed)))
            u = _unit(f.matmul(v, fixed))
        is_zero = f.all(f.equal(fixed, 0))
        self.vector_u.assign(f.where(is_zero, self.vector_u, u))
        return f.divide(self.kernel, f.sum(f.matmul(v, matrix) * u) + is_zero)


def _unit(x: Tensor) -> Tensor:
    return f.normalize(x, None, 1e-7)
