"""Each kind of workload in PyTorch. A function takes the shape of a row, the number of classes and the sizes."""

import torch
from torch import nn
from torch.nn import functional


class Apply(nn.Module):
    """`function(x, *parts)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def _channels_first():
    """Only the axes move: in memory the channels stay last."""
    return Apply(lambda x: x.permute(0, 3, 1, 2))


def _residual(inner, shortcut=None):
    return Apply(lambda x, inner, shortcut: inner(x) + shortcut(x), inner, shortcut or nn.Identity())


def _normed(channels, filters, size, stride=1, groups=1):
    return nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(filters)


def mlp(shape, classes, *widths):
    for width, units in zip((*shape, *widths), widths, strict=False):
        yield from (nn.Linear(width, units), nn.ReLU(inplace=True))
    yield nn.Linear(widths[-1], classes)


def cnn(shape, classes, *widths, padding="valid"):
    layers = [_channels_first()]
    for channels, filters in zip((shape[-1], *widths), widths, strict=False):
        convolution = nn.Conv2d(channels, filters, 3, padding=int(padding == "same"))
        layers += [convolution, nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    layers.append(Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1)))
    return *layers, nn.Linear(nn.Sequential(*layers)(torch.zeros(1, *shape)).shape[1], classes)


def transformer(shape, classes, *sizes):
    options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
    yield from (nn.TransformerEncoderLayer(shape[-1], *sizes, **options) for _ in range(2))
    yield from (Apply(lambda x: x.mean(1)), nn.Linear(shape[-1], classes))


def lstm(shape, classes, units, kind=nn.LSTM):
    return kind(shape[-1], units, batch_first=True), Apply(lambda result: result[0][:, -1]), nn.Linear(units, classes)


def gru(shape, classes, units):
    return lstm(shape, classes, units, nn.GRU)


def resnet(shape, classes, *widths):
    yield from (_channels_first(), *_normed(shape[-1], widths[0], 3), nn.ReLU(inplace=True))
    for channels, filters in zip((widths[0], *widths), widths, strict=False):
        stride = 1 if filters == channels else 2
        inner = *_normed(channels, filters, 3, stride), nn.ReLU(inplace=True), *_normed(filters, filters, 3)
        shortcut = None if stride == 1 else nn.Sequential(*_normed(channels, filters, 1, 2))
        yield from (_residual(nn.Sequential(*inner), shortcut), nn.ReLU(inplace=True))
    yield from (Apply(lambda x: x.mean((2, 3))), nn.Linear(widths[-1], classes))


def mobilenet(shape, classes, *widths):
    yield from (_channels_first(), *_normed(shape[-1], widths[0], 3, 2), nn.ReLU6(inplace=True))
    for channels, filters in zip((widths[0], *widths), widths, strict=False):
        keeps, wide = filters == channels, 6 * channels
        inner = nn.Sequential(
            *_normed(channels, wide, 1), nn.ReLU6(inplace=True),
            *_normed(wide, wide, 3, 2 - keeps, wide), nn.ReLU6(inplace=True),
            *_normed(wide, filters, 1),
        )  # fmt: skip
        yield _residual(inner) if keeps else inner
    yield from (Apply(lambda x: x.mean((2, 3))), nn.Linear(widths[-1], classes))


def unet(shape, classes, groups, *widths):
    def block(channels, filters):
        for given in (channels, filters):
            yield from (nn.Conv2d(given, filters, 3, padding=1), nn.GroupNorm(groups, filters), nn.SiLU())

    def level(channels, filters, *deeper):
        yield from block(channels, filters)
        if deeper:
            below = nn.MaxPool2d(2), *level(filters, *deeper), nn.ConvTranspose2d(deeper[0], filters, 2, 2)
            yield Apply(lambda x, below: torch.cat([below(x), x], 1), nn.Sequential(*below))
            yield from block(2 * filters, filters)

    head = nn.Conv2d(widths[0], classes, 1), Apply(lambda x: x.permute(0, 2, 3, 1))
    return _channels_first(), *level(shape[-1], *widths), *head


def _blocks(width, heads, count, is_causal):
    def attend(x):
        q, k, v = x.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(1, 2).flatten(2)

    for _ in range(count):
        for inner in (
            (nn.Linear(width, 3 * width), Apply(attend), nn.Linear(width, width)),
            (nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)),
        ):
            yield _residual(nn.Sequential(nn.LayerNorm(width), *inner))
    yield nn.LayerNorm(width)


def gpt(shape, classes, words, width, heads, blocks):
    positions = Apply(lambda x, table: x + table.weight, nn.Embedding(*shape, width))
    return nn.Embedding(words, width), positions, *_blocks(width, heads, blocks, True), nn.Linear(width, classes)


def attention(shape, classes, heads, blocks):
    return *_blocks(shape[-1], heads, blocks, False), Apply(lambda x: x.mean(1)), nn.Linear(shape[-1], classes)


def text(shape, classes, words, width, units):
    return nn.Embedding(words, width), *lstm((width,), classes, units)


def embedding(shape, classes, words, width, units):
    return nn.Embedding(words, width), nn.Flatten(), *mlp((shape[0] * width,), classes, units)


def tabular(shape, classes, *widths):
    for width, units in zip((*shape, *widths), widths, strict=False):
        yield from (nn.Linear(width, units), nn.BatchNorm1d(units), nn.ReLU(inplace=True), nn.Dropout(0.1))
    yield nn.Linear(widths[-1], classes)
