"""The functions of `gg.ops` as the classes that stand for them in Keras's functional models."""

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np

from ggnet.base import tree
from ggnet.formats.keras.objects import Unsupported
from ggnet.layers.operation import graph_functions
from ggnet.networks.topology import Step

#: By module. A class's call takes the function's first argument, or as many as stand after the colon. Its config
#: takes the others. Those that need a tuple there are left out, since Keras reads it back as a list and then fails.
_CLASSES = {
    "core": """
        Cast ConvertToTensor SaturateCast Scatter:2 ScatterUpdate:3 Slice:2 SliceUpdate:3 StopGradient Unstack
    """,
    "linalg": """
        Cholesky CholeskyInverse Det Eig Eigh Inv Lstsq:2 LuFactor MatrixRank Norm Pinv Qr SVD Solve:2 SolveTriangular:2
    """,
    "math": """
        CDist:2 Erf Erfc Erfinv ExtractSequences FFT FFT2 IFFT2 IRFFT ISTFT InTopK:2 Logdet Logsumexp RFFT Rsqrt STFT
        SegmentMax:2 SegmentMin:2 SegmentProd:2 SegmentSum:2 TopK ViewAsComplex ViewAsReal
    """,
    "nn": """
        AveragePool BatchNorm:3 BinaryCrossentropy:2 CTCDecode:2 CTCLoss:4
        CategoricalCrossentropy:2 Celu Conv:2 ConvTranspose:2 DepthToSpace DepthwiseConv:2 DotProductAttention:6 Elu
        Fold Gelu Glu HardShrink HardSigmoid HardSilu HardTanh LayerNorm:3 LeakyRelu LogSigmoid LogSoftmax MaxPool
        Moments MultiHot Normalize OneHot PSNR:2 Polar:2 RMSNorm:2 Relu Relu6 Selu SeparableConv:3 Sigmoid Silu
        SoftShrink Softmax Softplus Softsign SpaceToDepth SparseCategoricalCrossentropy:2 SparsePlus SparseSigmoid
        Sparsemax Squareplus TanhShrink Threshold Unfold
    """,
    "numpy": """
        Absolute Add:2 All AllClose:2 Angle Any Append:2 Arccos Arccosh Arcsin Arcsinh Arctan Arctan2:2 Arctanh Argmax
        Argmin Argpartition Argsort ArraySplit Average Bincount BitwiseAnd:2 BitwiseInvert BitwiseLeftShift:2 BitwiseNot
        BitwiseOr:2 BitwiseRightShift:2 BitwiseXor:2 BroadcastTo Cbrt Ceil Clip Concatenate Conj Conjugate Copy Corrcoef
        Correlate:2 Cos Cosh CountNonzero Cross:2 Cumprod Cumsum Deg2rad Diag Diagflat Diagonal Diff Digitize:2 Divide:2
        DivideNoNan:2 Dot:2 Dsplit Dstack Einsum EmptyLike Equal:2 Exp Exp2 ExpandDims Expm1 Fabs Flip Fliplr Flipud
        Floor FloorDivide:2 Fmax:2 Fmin:2 Fmod:2 FullLike:2 Gcd:2 GetItem:2 Greater:2 GreaterEqual:2 Heaviside:2
        Histogram Hsplit Hstack Hypot:2 I0 Imag Inner:2 IsIn:2 Isclose:4 Isfinite Isinf Isnan Isneginf Isposinf Isreal
        Kron:2 Lcm:2 Ldexp:2 LeftShift:2 Less:2 LessEqual:2 Log Log10 Log1p Log2 Logaddexp:2 Logaddexp2:2 LogicalAnd:2
        LogicalNot LogicalOr:2 LogicalXor:2 Matmul:2 Max Maximum:2 Mean Median Meshgrid Min Minimum:2 Mod:2 Moveaxis
        Multiply:2 NanToNum Nanargmax Nanargmin Nancumprod Nancumsum Nanmax Nanmean Nanmedian Nanmin Nanpercentile:2
        Nanprod Nanquantile:2 Nanstd Nansum Nanvar Ndim Negative Nextafter:2 Nonzero NotEqual:2 OnesLike Outer:2 Pad
        Percentile:2 Power:2 Prod Ptp Quantile:2 Rad2deg Ravel Real Reciprocal Repeat Reshape RightShift:2 Roll
        Round SearchSorted:2 Select:3 Sign Signbit Sin Sinc Sinh Size Slogdet Sort Split Sqrt Square Squeeze Stack Std
        Subtract:2 Sum Swapaxes Take:2 TakeAlongAxis:2 Tan Tanh Tensordot:2 Tile Trace Transpose Trapezoid Tril Triu
        Trunc Unique UnravelIndex Vander Var Vdot:2 View Vsplit Vstack Where:3 ZerosLike
    """,
    "image": """
        AffineTransform:2 CropImages ElasticTransform ExtractPatches GaussianBlur HSVToRGB MapCoordinates:2 PadImages
        PerspectiveTransform:3 RGBToGrayscale RGBToHSV Resize SSIM:2 ScaleAndTranslate:4 SobelEdges
    """,
}
_RENAMED = {
    "abs": "absolute", "amax": "max", "amin": "min", "batch_normalization": "batchnorm", "hard_swish": "hardsilu",
    "layer_normalization": "layernorm", "rms_normalization": "rmsnorm", "swish": "silu", "true_divide": "divide",
}  # fmt: skip
#: What the call also takes, out of its turn.
_LATE_OPERANDS = {"average": ["weights"], "batch_normalization": ["offset", "scale"], "pad": ["constant_values"]}


class OpClass(NamedTuple):
    module: str
    name: str
    operands: int


class OpCall(NamedTuple):
    cls: OpClass
    config: dict[str, Any]
    args: list[Any]


@functools.cache
def _classes() -> dict[str, OpClass]:
    rows = ((module, *word.partition(":")) for module, words in _CLASSES.items() for word in words.split())
    activations = {
        f"activations.{x.lower()}": OpClass("keras.src.activations.activations", x, 1) for x in ("Mish", "ReLU")
    }
    return activations | {
        "image." * (module == "image") + name.lower(): OpClass(f"keras.src.ops.{module}", name, int(count or 1))
        for module, name, _, count in rows
    }


def class_for(function: str) -> OpClass | None:
    plain = function.removeprefix("nn.").removeprefix("linalg.")
    return _classes().get(_RENAMED.get(plain) or plain.replace("_", ""))


def _index(key: Any) -> Any:
    """A file has only lists, and Keras takes the outer one for a tuple."""
    return list(map(tree.arrays_in, key if isinstance(key, tuple) else (key,)))


def call_of(function: str, step: Step) -> OpCall:
    if (cls := class_for(function)) is None:
        raise Unsupported(f"Keras has no step for ops.{function}.")
    bound = inspect.signature(graph_functions()[function]).bind(*step.args, **step.kwargs)
    bound.apply_defaults()
    config = dict(bound.arguments)
    if function == "einsum":
        return OpCall(cls, {"subscripts": config["subscripts"]}, list(bound.args[1:]))
    config |= config.pop("kwargs", {})
    if "pool_size" in config:
        config["strides"] = config["strides"] or config["pool_size"]
    if "data_format" in config:
        config["data_format"] = config["data_format"] or "channels_last"
    if function == "multi_hot":
        config["num_classes"] = config.pop("num_tokens") or config["num_classes"]
    operands = [*list(config)[: cls.operands], *_LATE_OPERANDS.get(function, ())]
    args = [config.pop(name) for name in operands]
    if function == "get_item":
        args[1] = _index(args[1])
    elif function == "meshgrid":
        args = list(args[0])
    else:
        args = list(map(tree.arrays_in, args))
    for name, value in config.items():
        if any(isinstance(leaf, tree.Slot) for leaf in tree.leaves(value)):
            raise Unsupported(f"Keras's files cannot hold a tensor for `{name}` of ops.{function}.")
        config[name] = value.tolist() if isinstance(value, np.ndarray) else value
    if config.get("dtype") is not None:
        config["dtype"] = str(getattr(config["dtype"], "__name__", config["dtype"]))
    return OpCall(cls, config, args)
