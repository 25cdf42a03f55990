"""Wrote the files of version 2 of the format: python -m tests.formats.released.make_kinds

Files of a version that is released are never written again.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

import ggnet as gg
from ggnet.formats.gguf.archive import FORMAT_VERSION
from tests.formats.released import kinds
from tests.formats.released.make import listed
from tests.fuzz.damage import checkpoints


def pretrained():
    with tempfile.TemporaryDirectory() as folder:
        return gg.pretrained.load(checkpoints.llama(Path(folder)))


def main():
    folder = Path(__file__).with_name(f"version_{FORMAT_VERSION}")
    folder.mkdir()
    gg.utils.set_random_seed(0)
    expected = {}
    for name, use in kinds.USES.items():
        if name == "adapter":
            gg.save_lora(made := kinds.lora(), folder / "adapter.gguf")
        else:
            (made := pretrained() if name == "pretrained" else getattr(kinds, name)()).save(folder / f"{name}.gguf")
        # From what was saved, and not from what loads.
        expected[name] = [np.asarray(x) for x in use(made)]
    (folder / "expected.json").write_text(json.dumps(listed(expected)) + "\n")


if __name__ == "__main__":
    main()
