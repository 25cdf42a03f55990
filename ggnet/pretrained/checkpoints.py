"""A model's files as transformers has them, in a folder or on the hub. Only text and safetensors are read."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ggnet.backend.packed import TensorType
from ggnet.base import files
from ggnet.errors import FileAccessError, FileFormatError, MissingFileError
from ggnet.graph.tensor import Array, Shape
from ggnet.pretrained.configs import Config
from ggnet.pretrained.extras import package

_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
_SMALL_FILES = [
    "config.json", "generation_config.json", "preprocessor_config.json", _INDEX,
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    "vocab.txt", "vocab.json", "merges.txt",
    "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "*_Pooling/config.json",
]  # fmt: skip


@contextlib.contextmanager
def from_hub(name: str) -> Iterator[Any]:
    hub, errors = package("huggingface_hub"), package("huggingface_hub.errors")
    try:
        yield hub
    except errors.GatedRepoError as error:
        raise FileAccessError(f"{name} is gated. Ask for access on its page, and log in: hf auth login") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise MissingFileError(
            f"{name} is no folder or file here, and the hub has no such model or revision. "
            "If it is private, log in: hf auth login"
        ) from error
    except errors.RemoteEntryNotFoundError:
        raise
    except Exception as error:
        # Whatever its HTTP library raises.
        raise FileAccessError(
            f"{name} is no folder or file here, is not in the hub's cache, and could not be downloaded. "
            f"Check the name and the network. {type(error).__name__}: {str(error).strip():.300}"
        ) from error


class Checkpoint:
    """What the architectures read. Tensors have the names and layouts of transformers."""

    name: str
    config: Config

    def json(self, name: str) -> Any:
        """One of its other files, or None."""

    def text(self, name: str) -> str | None:
        """As `json`."""

    def settings(self, name: str) -> Config:
        return Config(self.json(name) or {}, f"{name} of {self.name}")

    def shapes(self) -> dict[str, Shape]:
        raise NotImplementedError

    def read(self, name: str, rows: slice = slice(None), axis: int = 0) -> Array:
        """In float32."""
        raise NotImplementedError

    def quantized_as(self, name: str) -> TensorType | None:
        """The type of a tensor that comes in ggml's blocks. `blocks` then gives its bytes."""

    def blocks(self, name: str, rows: slice = slice(None)) -> Array:
        raise NotImplementedError


class Folder(Checkpoint):
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        if not (path / "config.json").is_file():
            is_adapter = (path / "adapter_config.json").exists()
            hint = "It is an adapter of peft's: merge it into its base there." if is_adapter else ""
            raise MissingFileError(
                f"{name} has no config.json. {hint or 'To load a GGUF file that is in it, add the name of that file.'}"
            )
        self.config = self.settings("config.json")

    def text(self, name: str) -> str | None:
        # `Path.is_file` raises for a name that is too long.
        if not os.path.isfile(path := self.path / self._inside(name)):
            return None
        with files.explained(str(path), "read"):
            try:
                return path.read_text("utf-8-sig")
            except UnicodeError as error:
                raise FileFormatError(f"{name} of {self.name} is not UTF-8: {error}.") from None

    def json(self, name: str) -> Any:
        text = self.text(name)
        try:
            return None if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FileFormatError(f"{name} of {self.name} is not JSON: {error}.") from None

    def _inside(self, name: Any) -> str:
        if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
            raise FileFormatError(f"{self.name} names the file {name!r:.200}, which is outside its folder.")
        return name

    def _fetch(self, name: str) -> Path | None:
        return path if os.path.isfile(path := self.path / name) else None

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        """For a short while, since all that has been read from an open file stays mapped."""
        package("ml_dtypes")  # which gives NumPy its bfloat16
        safetensors = package("safetensors")
        try:
            with files.explained(str(path), "read"), safetensors.safe_open(path, "np") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise FileFormatError(f"{path} is truncated or damaged: {error}.") from None

    @functools.cached_property
    def _places(self) -> dict[str, tuple[Path, Shape, str]]:
        shards = Config(self.settings(_INDEX).values.get("weight_map", {}), f"`weight_map` of {self.name}").values
        places: dict[str, tuple[Path, Shape, str]] = {}
        for shard in dict.fromkeys(map(self._inside, shards.values())) or [_WEIGHTS]:
            if (path := self._fetch(shard)) is None:
                why = (
                    " A pickle such as pytorch_model.bin can run code, so ggnet never opens one. "
                    "Convert it: load it in transformers, and call save_pretrained."
                )
                raise MissingFileError(f"{self.name} has no {shard}.{'' if shards else why}")
            with self._opened(path) as file:
                parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                places |= {name: (path, tuple(x.get_shape()), x.get_dtype()) for name, x in parts.items()}
        return places

    def shapes(self) -> dict[str, Shape]:
        return {name: place[1] for name, place in self._places.items()}

    def read(self, name: str, rows: slice = slice(None), axis: int = 0) -> Array:
        path, _, kind = self._places[name]
        if kind not in ("F64", "F32", "F16", "BF16"):
            raise FileFormatError(
                f"{self.name} holds {name!r} as {kind}. Use the model's float weights, or a GGUF file."
            )
        with self._opened(path) as file:
            return np.asarray(file.get_slice(name)[(*[slice(None)] * axis, rows)], np.float32)


class OnHub(Folder):
    """The weights are downloaded only when they are asked for."""

    def __init__(self, name: str, revision: str | None) -> None:
        with from_hub(name) as hub:
            folder = hub.snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=_no_bar())
        super().__init__(Path(folder), name)

    def _fetch(self, name: str) -> Path | None:
        # A snapshot's folder is named after its commit.
        return super()._fetch(name) or downloaded(self.name, name, self.path.name)


def _no_bar() -> Any:
    class NoBar(package("tqdm").tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    return NoBar


def downloaded(repository: str, name: str, revision: str | None) -> Path | None:
    with contextlib.suppress(package("huggingface_hub.errors").RemoteEntryNotFoundError), from_hub(repository) as hub:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    return None
