"""The pages of the API reference, from the pinned public names. An object with several names gets one entry."""

import contextlib
import functools
import inspect
import io
import re
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import ggnet
from ggnet import cli
from ggnet.base.configurable import Computed
from ggnet.layers.stream_state import StreamState
from ggnet.models.functional import Functional

PINNED = (Path(__file__).parents[2] / "tests/public_api.txt").read_text("utf-8").splitlines()
NAMES = [re.split(r"[( ]", line)[0] for line in PINNED if not line.startswith("$")]
COMMANDS = [*dict.fromkeys(line.split()[2] for line in PINNED if line.startswith("$"))]
STREAM = "ggnet.layers.stream_state.StreamState"
#: What users meet without importing it.
HANDED_OUT = {"weight": "ggnet.Variable", "stream": STREAM}
#: Of an object's names, the one in the earliest of these modules heads its entry. Any other comes first.
LESSER_HOMES = "ggnet.ops ggnet ggnet.layers ggnet.models ggnet.saving ggnet.mixed_precision ggnet.utils".split()
LESSER_HOMES += "ggnet.preprocessing ggnet.preprocessing.image ggnet.preprocessing.sequence".split()
LESSER_HOMES += "ggnet.ops.nn ggnet.ops.numpy ggnet.backend".split()
#: An entry goes on the first page whose pattern matches "<its name, less ggnet.> <the module that defines it>".
#: What none matches gets a page for its module.
TOPICS = {
    "Tables": {"gg.dnn and its fits": r".* ggnet\.fits", "scikit-learn estimators": r"sklearn\."},
    "Models": {
        "Model": r"Model ",
        "Drawing and copying models": r"(Sequential|Input|KerasTensor|models\.clone_model|utils\.plot_model) ",
        "Pretrained models and LoRA": r".* ggnet\.pretrained",
        "Saving and loading": r"saving\.|(models\.)?(load_model|save_model|model_from_json) ",
        "Quantization": r".* ggnet\.quant",
        "Streams": r".* ggnet\.(streaming|layers\.stream_state)",
        "Exports": r"export_",
    },
    "Layers": {
        "Layer": r"(Layer|InputSpec|layers\.(de)?serialize) ",
        "Core layers": r"layers\.(.*Dense|.*Embedding|Masking|Identity|Lambda|Wrapper|InputLayer) ",
        "Recurrent layers": r"layers\.(.*(RNN|LSTM|GRU)|Bidirectional|TimeDistributed)",
        "Convolution": r"layers\.\w*Conv",
        "Pooling": r"layers\.\w*Pooling",
        "Attention": r"layers\..*(attention|delta_net)$",
        "Resizing and augmenting images": r"layers\..*\.images\.",
        "Text, categories and scaling": r".*(categories|hashing|lookups|vectorization|layers.preprocessing|_space)$",
        "Normalisation": r"layers\.\w+Normalization",
        "Dropout and noise": r"layers\.(Dropout|.*regularization$)",
        "Activation layers": r"layers\..*activation$",
        "Merging": r"layers\..*merging$",
        "Reshaping": r"layers\.(Crop|ZeroPad|UpSamp|.*reshaping$)",
        "Sound": r"layers\..*spectrograms$",
    },
    "Training": {
        "Trainer and History": r"(Trainer|History|utils\.Progbar) ",
        "Callbacks": r"callbacks\.",
        "Schedules": r"optimizers\.schedules\.",
        "Optimizers": r"optimizers\.",
        "Losses": r"losses\.[A-Z]",
        "Losses as functions": r"losses\.",
        "Metrics at thresholds": r"metrics\..*(confusion|iou|operating_points)$",
        "Metrics": r"metrics\.[A-Z]",
        "Metrics as functions": r"metrics\.",
        "Initializers": r"initializers\.",
        "Regularizers and constraints": r"(regularizers|constraints)\.",
    },
    "Data": {
        "Datasets and pipelines": r"utils\.(\w*[Dd]ataset|pad_sequences)",
        "Data sets and downloads": r"datasets\.|utils\.get_file",
        "Image files": r".*image_files$",
        "Older preprocessing": r"preprocessing\.",
    },
    "Tensors": {
        "Functions, derivatives and variables": r"(Variable|remat) |\w+ ggnet\.tracing",
        "Activations": r"activations\.",
        "Random tensors": r"random\.",
        "Ops: arithmetic": r"ops\..*arithmetic$",
        "Ops: other elementwise functions": r"ops\..*(pointwise|transcendental|bitwise)$",
        "Ops: making and shaping": r"ops\..*(shaping|making|casts)$",
        "Ops: arranging and indexing": r"ops\..*(arranging|indexing|picking|scattering)$",
        "Ops: statistics and sorting": r"ops\..*(summaries|ordering)$",
        "Ops: linear algebra and Fourier": r"ops\..*(products|linear_algebra|fourier)$",
        "Ops: images": r"ops\.image\.",
        "Ops: parts of networks": r"ops\..*(nonlinear|gating|neural|sliding|alignment|delta)$",
        "Ops: loops, branches and values": r"ops\.",
    },
    "The rest": {
        "Devices and diagnostics": r"(devices|configure|diagnose|parity|__version__) ",
        "Errors": r"errors\.",
        "Policies and settings": r"(config|mixed_precision)\.|DTypePolicy",
    },
}


@functools.cache
def value_of(name: str) -> Any:
    owner, _, last = name.rpartition(".")
    if name in ("ggnet", STREAM):
        return StreamState if owner else ggnet
    # `gg.Model(...)` gives a Functional.
    return getattr(Functional if value_of(owner) is ggnet.Model else value_of(owner), last)


def is_member(name: str) -> bool:
    return name.partition(".")[0] in HANDED_OUT or isinstance(value_of(name.rpartition(".")[0]), type)


def rank(name: str) -> tuple[bool, int, str]:
    module, _, last = name.rpartition(".")
    home = LESSER_HOMES.index(module) if module in LESSER_HOMES else -1
    return last != getattr(value_of(name), "__name__", last), home, name


@functools.cache
def entry_of() -> dict[str, str]:
    """For each public name, the name that heads its entry."""
    twins = defaultdict(list)
    for name in NAMES:
        if not is_member(name):
            twins[id(value_of(name))].append(name)
    entries = {name: min(names, key=rank) for names in twins.values() for name in names}
    for owner, _, last in (name.rpartition(".") for name in NAMES if is_member(name)):
        entries[f"{owner}.{last}"] = f"{HANDED_OUT.get(owner) or entries[owner]}.{last}"
    return entries


@functools.cache
def other_names() -> dict[str, list[str]]:
    found = defaultdict(list)
    for name, entry in entry_of().items():
        if name != entry:
            found[entry].append(name)
    return dict(found)


def member_text(name: str) -> str:
    value, last = value_of(name), name.rpartition(".")[2]
    if isinstance(value, Computed):
        return f".. py:property:: {last}\n\n{textwrap.indent(inspect.getdoc(value) or '', '   ')}\n"
    kind = "property" if isinstance(value, property) else "method" if callable(value) else "attribute"
    return f".. auto{kind}:: {last}\n"


def entry_text(name: str) -> str:
    value = value_of(name)
    module, _, last = name.rpartition(".")
    parts = []
    if isinstance(value, type):
        is_error = issubclass(value, Exception)
        head = (
            f"autoexception:: {module}::{last}\n   :show-inheritance:" if is_error else f"autoclass:: {module}::{last}"
        )
        head += "()" * (value in (StreamState, ggnet.KerasTensor, ggnet.models.StreamSnapshot))
        bases = [entry for base in value.__mro__[1:] if (entry := class_entries().get(base))]
        if base := common_base(value):
            parts.append(f"It also has the arguments and members of `{class_entries()[base]}`.\n")
        elif bases and not is_error:
            parts.append(f"It also has the members of `{bases[0]}`.\n")
    else:
        head = (
            f"autofunction:: {module}::{last}"
            if callable(value)
            else f"py:data:: {name}\n   :module:\n   :value: {value!r}"
        )
    if name in other_names():
        parts.append(f"Also named {', '.join(f'`{other}`' for other in other_names()[name])}.\n")
    parts += [member_text(entry) for entry in sorted({*entry_of().values()}) if entry.rpartition(".")[0] == name]
    return "\n".join([f".. {head}\n", *(textwrap.indent(part, "   ") for part in parts)])


@functools.cache
def class_entries() -> dict[type, str]:
    return {value: name for name in entry_of().values() if isinstance(value := value_of(name), type)}


def common_base(cls: type) -> type | None:
    bases = () if issubclass(cls, ggnet.Model) else (ggnet.Layer, ggnet.Optimizer)
    return next((base for base in bases if base in cls.__mro__[1:]), None)


def topic_of(name: str) -> tuple[str, str]:
    described = f"{name.removeprefix('ggnet.')} {getattr(inspect.unwrap(value_of(name)), '__module__', '')}"
    found = (
        (part, title) for part in TOPICS for title, pattern in TOPICS[part].items() if re.match(pattern, described)
    )
    return next(found, ("The rest", name.rpartition(".")[0].replace("ggnet", "gg")))


def help_of(*command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return text.getvalue()


def titled(title: str, *parts: str, line: str = "=") -> str:
    return "\n".join([f"{title}\n{line * len(title)}\n", *parts])


def link_to(name: str) -> str:
    """All data sets have a `load_data`, so those keep their module's name."""
    short = name.removeprefix("ggnet.datasets.") if ".datasets." in name else name.rpartition(".")[2]
    return f":py:obj:`{short} <{name}>`"


def slug(title: str) -> str:
    return re.sub(r"\W+", "-", title.lower())


def pages() -> dict[str, str]:
    """The text of each page, by its file's name. Each part has a page that lists its topics."""
    topics: dict[str, dict[str, list[str]]] = {part: {title: [] for title in TOPICS[part]} for part in TOPICS}
    entries = {STREAM, *(entry for name, entry in entry_of().items() if not is_member(name))}
    # The functions of `gg` itself lead their pages.
    for name in sorted(entries, key=lambda name: (isinstance(value_of(name), type) or name.count(".") > 1, name)):
        part, title = topic_of(name)
        topics[part].setdefault(title, []).append(name)
    found = {}
    for number, (part, titles) in enumerate(topics.items(), 1):
        found |= {f"{slug(title)}.rst": titled(title, *map(entry_text, names)) for title, names in titles.items()}
        lists = [f":doc:`{slug(title)}`\n   {', '.join(map(link_to, names))}\n" for title, names in titles.items()]
        tree = ".. toctree::\n   :hidden:\n\n" + "".join(f"   {slug(title)}\n" for title in titles)
        found[f"part-{number}.rst"] = titled(part, *lists, tree)
    sections = [titled(f"ggnet {x}", "::\n", textwrap.indent(help_of(x), "   "), line="-") for x in COMMANDS]
    return found | {"part-of-the-shell.rst": titled("The command line", *sections)}
