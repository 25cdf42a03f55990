"""The models of `ggnet benchmark`, and more of the same kinds."""

import importlib.util
import runpy
from pathlib import Path

# Read as a file: importing ggnet would count towards the peers' start-up time and memory.
_shared = runpy.run_path(str(Path(importlib.util.find_spec("ggnet").origin).parent / "diagnostics" / "workloads.py"))
CLASSES, STANDARD, Workload = _shared["CLASSES"], _shared["STANDARD"], _shared["Workload"]

#: Sizes that suit no vector width or tile.
ODD = {
    "tiny-50": Workload("mlp", (30,), 25, (50, 50), 2000, goal=8),
    "mlp-300": Workload("mlp", (500,), 100, (300, 100), 60),
    "cnn-rgb-same": Workload("cnn", (30, 30, 3), 50, (20, 50), 20, padding="same"),
    "lstm-100": Workload("lstm", (50, 30), 50, (100,), 12),
    "gru-300": Workload("gru", (30, 50), 50, (300,), 8),
    "transformer-100": Workload("transformer", (50, 100), 25, (5, 300), 12),
}

ALL = STANDARD | ODD
