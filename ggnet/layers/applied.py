"""What models from Keras's files need beside the public layers: parts of `keras.applications`, and Keras 2's rules."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

from ggnet import initializers
from ggnet.base import checks
from ggnet.base.checks import Count, Number, Rate
from ggnet.base.codec import FUNCTIONS
from ggnet.graph import functions as f
from ggnet.graph.primitives import with_mask
from ggnet.graph.tensor import Tensor
from ggnet.layers.core import Dropout
from ggnet.layers.layer import Layer
from ggnet.layers.merging import Concatenate, Dot, Merge
from ggnet.layers.symbolic import OpenShape, symbols_in


def hard_sigmoid_of_keras_2(x: Any) -> Tensor:
    """Its slope is 1/5, and that of Keras 3 is 1/6."""
    return f.clip(f.multiply(x, 0.2) + 0.5, 0.0, 1.0)


FUNCTIONS["activations.hard_sigmoid_of_keras_2"] = hard_sigmoid_of_keras_2


class MergeOfKeras2(Layer):
    """Merges padding like any other value. A step is real only if it is real in every input."""

    layer: Annotated[Merge, checks.instance_of(Merge, "a merging layer")]
    _takes_list = True

    def call(self, inputs: Sequence[Tensor]) -> Any:
        return self.layer([with_mask(x, None) for x in inputs])

    def compute_mask(self, inputs: Sequence[Tensor], mask: Any) -> Any:
        masks = [one for one in mask or () if one is not None]
        return functools.reduce(f.logical_and, masks) if masks else None


def merges_otherwise(layer: Any, inputs: Any) -> bool:
    """Whether Keras 2 would treat the padding of these symbols otherwise than `layer` does."""
    masked = [x for x in symbols_in(inputs) if x.spec.mask_shape]
    if not masked or not isinstance(layer, Merge) or isinstance(layer, Dot):
        return False
    return not isinstance(layer, Concatenate) or layer.axis in (-1, masked[0].ndim - 1)


class LayerScale(Layer):
    """ConvNeXt's learned factor for each channel."""

    init_values: Number
    projection_dim: Count

    def build(self, input_shape: OpenShape) -> None:
        self.gamma = self.add_weight((self.projection_dim,), initializers.Constant(self.init_values), name="gamma")

    def call(self, inputs: Tensor) -> Tensor:
        return f.multiply(inputs, self.gamma)


class StochasticDepth(Layer):
    """ConvNeXt's dropout of whole rows."""

    drop_path_rate: Rate

    def build(self, input_shape: OpenShape) -> None:
        self.dropout = Dropout(self.drop_path_rate, noise_shape=(None, *[1] * (len(input_shape) - 1)))

    def call(self, inputs: Tensor) -> Any:
        return self.dropout(inputs)


class CustomScaleLayer(Layer):
    """InceptionResNetV2's sum of a shortcut and a scaled branch."""

    scale: Number
    _takes_list = True

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        shortcut, branch = inputs
        return f.add(shortcut, branch * self.scale)


OF_APPLICATIONS = {cls.__name__: cls for cls in (LayerScale, StochasticDepth, CustomScaleLayer)}
