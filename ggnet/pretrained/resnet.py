"""ResNet."""

from typing import Annotated, Any

from ggnet import layers as L
from ggnet.base import checks
from ggnet.base.checks import Count, Flag
from ggnet.graph import functions as f
from ggnet.graph.recomputing import recomputed
from ggnet.graph.tensor import Tensor
from ggnet.pretrained.blueprints import Blueprint, Request, pixels
from ggnet.pretrained.configs import layer_count

_UNITS = {
    "stem": "embedder.embedder",
    "stage_{}_block_{}/unit_{}": "encoder.stages.{}.layers.{}.layer.{}",
    "stage_{}_block_{}/shortcut": "encoder.stages.{}.layers.{}.shortcut",
}
NAMES: dict[str, Any] = {
    f"{ours}/{part}": f"{theirs}.{name}"
    for ours, theirs in _UNITS.items()
    for part, name in (("conv", "convolution"), ("norm", "normalization"))
}


class NormalizedConvolution(L.Layer):
    filters: Count
    size: Count
    stride: Count

    def build(self, input_shape: Any) -> None:
        padding = "same" if self.stride == 1 else "valid"
        self.conv = L.Conv2D(self.filters, self.size, self.stride, padding, use_bias=False, name="conv")
        self.norm = L.BatchNormalization(momentum=0.9, epsilon=1e-5, name="norm")
        self.conv.build(input_shape)
        self.norm.build((None, None, None, self.filters))

    def call(self, inputs: Tensor) -> Any:
        # With a stride, Keras's "same" pads after the image, and PyTorch on both sides.
        margin = self.size // 2 * (self.stride > 1)
        return self.norm(self.conv(f.pad(inputs, [(0, 0), *[(margin, margin)] * 2, (0, 0)]) if margin else inputs))


class Residual(L.Layer):
    #: The filters, size and stride of each convolution.
    units: Annotated[Any, checks.sequence(checks.per_axis(3, checks.count))]
    remat: Flag = False

    def build(self, input_shape: Any) -> None:
        self.path = [NormalizedConvolution(*one, name=f"unit_{number}") for number, one in enumerate(self.units)]
        widths, stride = [input_shape[-1], *(one[0] for one in self.units)], max(one[2] for one in self.units)
        for unit, width in zip(self.path, widths, strict=False):
            unit.build((None, None, None, width))
        self.shortcut = None
        if stride > 1 or widths[0] != widths[-1]:
            self.shortcut = NormalizedConvolution(widths[-1], 1, stride, name="shortcut")
            self.shortcut.build(input_shape)

    def call(self, inputs: Tensor) -> Any:
        return recomputed(self._sum, inputs) if self.remat else self._sum(inputs)

    def _sum(self, inputs: Tensor) -> Tensor:
        x = self.path[0](inputs)
        for unit in self.path[1:]:
            x = unit(f.relu(x))
        return f.relu(x + (self.shortcut(inputs) if self.shortcut else inputs))


def draw(request: Request) -> Blueprint:
    config = request.config
    config.require(hidden_act="relu")
    depths = config("depths", check=checks.sequence(layer_count))
    widths = config("hidden_sizes", check=checks.per_axis(len(depths), checks.integer(4)))
    is_basic = config("layer_type", "bottleneck", checks.one_of("basic", "bottleneck")) == "basic"

    images, x = pixels(request.checkpoint)
    x = L.ReLU(name="stem_relu")(NormalizedConvolution(config("embedding_size", 64), 7, 2, name="stem")(x))
    x = L.MaxPooling2D(3, 2, name="stem_pool")(L.ZeroPadding2D(1, name="stem_padding")(x))
    for stage, (depth, width) in enumerate(zip(depths, widths, strict=True)):
        for number in range(depth):
            stride = 2 if not number and (stage or config.flag("downsample_in_first_stage", False)) else 1
            first, second = (stride, 1) if config.flag("downsample_in_bottleneck", False) else (1, stride)
            bottleneck = (width // 4, 1, first), (width // 4, 3, second), (width, 1, 1)
            units = ((width, 3, stride), (width, 3, 1)) if is_basic else bottleneck
            x = Residual(units, request.remat, name=f"stage_{stage}_block_{number}")(x)
    plan = Blueprint(images, x, NAMES, "resnet.", ["*.num_batches_tracked"])
    if not request.task("ImageClassification") and request.head is None:
        return plan
    plan.outputs = L.GlobalAveragePooling2D(name="pool")(x)
    if request.head is None:
        return plan.with_head(request.label_count(), "classifier.1")
    plan.spare.append("classifier.*")
    return plan.with_head(request.head, None)
