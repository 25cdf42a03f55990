"""Figures. This is the only module that imports matplotlib."""

import io
import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggnet.errors import MissingExtraError, StateError

try:
    from matplotlib import pyplot, ticker
except ImportError:
    raise MissingExtraError("Plots need matplotlib. Install it: pip install matplotlib") from None

BLUE, ORANGE, _FROZEN, INK = "#1f77b4", "#e8710a", "#e4e4e4", "#444444"
#: Each log's epochs and values.
Logs = Mapping[str, tuple[Sequence[int], Sequence[Any]]]


def rendered(figure: Any, kind: str, dpi: float | None = None) -> bytes:
    """The contents of an image file. It closes the figure."""
    figure.savefig(picture := io.BytesIO(), format=kind, dpi=dpi)
    pyplot.close(figure)
    return picture.getvalue()


def shown_once(figure: Any) -> Any:
    """A notebook draws open figures by itself, and would draw a returned one a second time."""

    def display() -> None:
        sys.modules["IPython.display"].display({"image/png": rendered(figure, "png")}, raw=True)

    if "ipykernel" in sys.modules:
        figure._ipython_display_ = display
    return figure


def new_figure(across: float, down: float = 1) -> Any:
    return pyplot.figure(figsize=(4.4 * across, 3.3 * down), layout="constrained")


def panel(figure: Any, place: tuple[int, int, int], title: str, x_label: str, y_label: str = "") -> Any:
    axes = figure.add_subplot(*place)
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def draw_curves(axes: Any, logs: Logs, name: str) -> None:
    """The epoch with the least validation loss is marked."""
    for key, label, colour in ((name, "training", BLUE), (f"val_{name}", "validation", ORANGE)):
        if key in logs:
            epochs, values = logs[key]
            lines = axes.plot(np.add(epochs, 1), values, color=colour, marker="o" * (len(epochs) <= 15), markersize=4)
            lines[0].set_label(label)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    epochs, losses = logs.get("val_loss", ([], []))
    if f"val_{name}" in logs:
        if np.ndim(losses) == 1 and np.isfinite(losses).sum() > 1:
            best = epochs[int(np.nanargmin(losses))] + 1
            axes.vlines(best, 0, 1, INK, ":", label=f"best epoch: {best}", transform=axes.get_xaxis_transform())
        axes.legend(edgecolor="none", framealpha=0.6)


def history(logs: Logs) -> Any:
    drawable = {name: log for name, log in logs.items() if np.asarray(log[1]).dtype.kind in "biuf"}
    panels = [name for name in drawable if name.removeprefix("val_") == name or name[4:] not in drawable]
    if not panels:
        raise StateError("The history has no epochs to plot.")
    across = min(len(panels), 3)
    down = math.ceil(len(panels) / across)
    figure = new_figure(across, down)
    for number, name in enumerate(panels, 1):
        draw_curves(panel(figure, (down, across, number), name, "epoch"), drawable, name)
    return shown_once(figure)


def graph(boxes: Sequence[tuple[str, bool, Sequence[int]]], is_sideways: bool = False) -> Any:
    """Each box has its text, whether it is frozen, and the earlier boxes that feed it."""
    # An arrow that skips rows gets a place of its own in each, so that it never runs behind a box.
    rows: dict[int, list[int]] = defaultdict(list)
    depths: list[int] = []
    for _, _, sources in boxes:
        depths.append(max((depths[source] + 1 for source in sources), default=0))
    parents: list[list[int]] = [[] for _ in boxes]
    for target, (_, _, sources) in enumerate(boxes):
        for source in dict.fromkeys(sources):
            while depths[source] + 1 < depths[target]:
                depths.append(depths[source] + 1)
                parents.append([source])
                source = len(depths) - 1
            parents[target].append(source)
    for node, depth in enumerate(depths):
        rows[depth].append(node)

    # A box's sizes across the flow and along it, and the distance between rows.
    width = 0.5 + 0.075 * max(len(line) for text, _, _ in boxes for line in text.splitlines())
    breadth, half, step = (0.8, width / 2 - 0.15, width + 0.1) if is_sideways else (width, 0.22, 0.8)
    across: dict[int, float] = {}
    for depth in sorted(rows):
        ordered = sorted(
            rows[depth], key=lambda node: sum(across[x] for x in parents[node]) / max(len(parents[node]), 1)
        )
        widths = np.array([breadth if node < len(boxes) else 0.3 for node in ordered])
        boxed = sum(width for node, width in zip(ordered, widths, strict=True) if node < len(boxes))
        across |= dict(zip(ordered, np.cumsum(widths) - widths / 2 - boxed / 2, strict=True))

    def point(side: float, forward: float) -> tuple[float, float]:
        return (forward, side) if is_sideways else (side, forward)

    first, last = min(across.values()) - breadth / 2, max(across.values()) + breadth / 2
    (left, top), (right, bottom) = point(first, -step / 2), point(last, step * (len(rows) - 0.5))
    figure = pyplot.figure(figsize=point(last - first, min(step * len(rows), 300)))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, top))
    axes.axis("off")
    for node, depth in enumerate(depths):
        x, y = across[node], step * depth
        for parent in parents[node]:
            arrow = {"arrowstyle": "-|>" if node < len(boxes) else "-", "color": INK, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", point(x, y - half), point(across[parent], y - step + half), arrowprops=arrow)
        if node >= len(boxes):
            axes.plot(*zip(point(x, y - half), point(x, y + half), strict=True), color=INK, linewidth=1)
            continue
        text, is_frozen, _ = boxes[node]
        style = {"boxstyle": "round,pad=0.45", "facecolor": _FROZEN if is_frozen else "#dcebf7", "edgecolor": INK}
        axes.text(*point(x, y), text, ha="center", va="center", fontsize=9, bbox=style, parse_math=False)
    return shown_once(figure)
