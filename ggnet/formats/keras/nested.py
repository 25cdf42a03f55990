"""The weights of a `.keras` or `.weights.h5` file: folders named after attributes, and in a list after classes.

Which way leads to a shared layer, and how folders are numbered, depends on Keras's version. So the file's own folders
are followed.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ggnet.base import tree
from ggnet.formats.keras import zipped
from ggnet.formats.keras.weights import Layout, Matches
from ggnet.layers import IntegerLookup, Layer
from ggnet.layers.structure import own_weights
from ggnet.layers.vocabularies import WithVocabulary
from ggnet.networks.network import Network

Folder = dict[str, "Folder"]
#: The names that Keras has had for the list of the layers inside one.
_LAYERS = "layers", "layer_checkpoint_dependencies", "self_tracked_trackables", "operations"
_LOOKUP = re.compile(r"(_lookup|text_vectorization)(_\d+)?/vars$")


def _folders(keys: Iterable[str]) -> Folder:
    root: Folder = {}
    for key in keys:
        folder = root
        for part in key.split("/"):
            folder = folder.setdefault(part, {})
    return root


def _belongs_to_training(key: str) -> bool:
    """A nested model that was compiled has these beside its layers."""
    return any(part.endswith(("optimizer", "metrics")) for part in key.split("/"))


class _Finder:
    def __init__(self, layout: Layout, keys: Iterable[str]) -> None:
        self._layout = layout
        self.root = _folders(key for key in keys if not _belongs_to_training(key))
        #: Each with a "/" after it.
        self.paths: dict[Layer, str] = {}
        #: The folders of attributes that hold no layers here, such as metrics.
        self.passed: list[str] = []

    def _is_wanted(self, value: Any) -> bool:
        """Whether it holds weights or vocabularies that have not been found."""
        pending = [x for x in tree.leaves(value) if isinstance(x, Layer)]
        while pending:
            if (layer := pending.pop()) not in self.paths:
                if own_weights(layer) or isinstance(layer, WithVocabulary):
                    return True
                pending += self._layout.inside(layer)
        return False

    def visit(self, value: Any, folder: Folder, path: str) -> None:
        if isinstance(value, list | tuple | dict):
            self._items(value.values() if isinstance(value, dict) else value, folder, path)
        elif not isinstance(value, Layer):
            self.passed.append(path)
        elif value not in self.paths:
            self.paths[value] = path
            attributes = {name.lstrip("_"): x for name, x in reversed(self._layout.attributes(value))}
            for name in sorted(folder, key=lambda name: name.lstrip("_") in _LAYERS):
                if name.lstrip("_") in _LAYERS:
                    self.visit(self._layout.inside(value), folder[name], f"{path}{name}/")
                elif name.lstrip("_") in attributes:
                    self.visit(attributes[name.lstrip("_")], folder[name], f"{path}{name}/")

    def _items(self, items: Iterable[Any], folder: Folder, path: str) -> None:
        numbered = defaultdict(list)
        for name in folder:
            numbered[name].append((0, name))
            if found := re.fullmatch(r"(.+)_(\d{1,9})", name):
                numbered[found[1]].append((int(found[2]), name))
        queues = {stem: sorted(names, reverse=True) for stem, names in numbered.items()}
        for item in items:
            if self._is_wanted(item) and (queue := queues.get(self._layout.stem(item))):
                _, name = queue.pop()
                self.visit(item, folder[name], f"{path}{name}/")


def match(model: Network, layout: Layout, saved: zipped.Saved, matches: Matches) -> None:
    """None may be missing, of another shape, or left over."""
    stored, remaining = saved.stored, dict(saved.stored.arrays)
    finder = _Finder(layout, [*stored.arrays, *saved.vocabularies, *filter(_LOOKUP.search, stored.names)])
    finder.visit(model, finder.root, "")
    siblings: dict[tuple[str, type], dict[str, str | None]] = {}
    for layer in layout.layers(model):
        folder = finder.paths.get(layer)
        if folder is not None:
            parent = folder[:-1].rpartition("/")[0]
            siblings.setdefault((parent, type(layer)), {})[layer.name] = stored.names.get(f"{folder}vars")
        if isinstance(layer, WithVocabulary) and (text := saved.vocabularies.get(folder or "")):
            tokens: list[Any] = text.removesuffix("\n").split("\n")
            tokens = list(map(int, tokens)) if isinstance(layer, IntegerLookup) else tokens
            matches.vocabularies[layer] = tokens, stored.arrays.get(f"{folder}vars/idf_weights")
        for index, weight in enumerate(own_weights(layer)):
            # A recurrent layer of Keras's keeps its weights in a cell.
            keys = [key for inner in ("", "cell/") if (key := f"{folder}{inner}vars/{index}") in remaining]
            if keys:
                matches.add(weight, keys[0], remaining.pop(keys[0]))
            else:
                matches.misfit(f"{matches.path} lacks the weight {matches.title(weight)!r} of shape {weight.shape}.")
    for names in siblings.values():
        matches.note_order(names)
    passed = tuple(finder.passed)
    for key in remaining:
        is_of_a_layer = key.partition("/")[0].lstrip("_") in _LAYERS and not key.endswith("/idf_weights")
        if is_of_a_layer and not _belongs_to_training(key) and not key.startswith(passed):
            matches.misfit(f"{matches.path} has more weights than the model: {key!r:.200} has no counterpart.")
