"""Pickles name the modules of their classes, so a module that has moved still imports under its old name."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from ggnet.base import absent

MOVED = {
    "ggnet.callbacks.files": "ggnet.callbacks.writers",
    "ggnet.data.encoding": "ggnet.tabular.encoding",
    "ggnet.data.formulas": "ggnet.tabular.formulas",
    "ggnet.formats.imatrix": "ggnet.formats.gguf.imatrix",
    "ggnet.graph.activations": "ggnet.graph.nonlinear",
    "ggnet.layers.streaming": "ggnet.layers.stream_state",
    "ggnet.models.runtime": "ggnet.networks.runtime",
    "ggnet.models.stream": "ggnet.streaming.stream",
    "ggnet.models.topology": "ggnet.networks.topology",
    "ggnet.training.history": "ggnet.networks.history",
    "ggnet.training.objective": "ggnet.networks.objective",
}


class Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package, last = name.rpartition(".")[::2]
        # Python would put its own words in the place of the AttributeError's.
        if package.partition(".")[0] == "ggnet" and (why := absent.explanation(package, last)):
            raise ImportError(why)
        return ModuleSpec(name, cast(Any, self)) if name in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
