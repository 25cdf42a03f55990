"""Damage to bytes and to JSON, in a file of any format."""

import copy
import json
import random
import struct

import numpy as np

from ggnet.base.configurable import BUILT_IN

NUMBERS = 0, 1, 2, 3, 7, 32, -1, -2, 255, 10**4, 10**7, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63, 2**64 - 1
VALUES = (
    *NUMBERS, 10**30, -(10**30), 10**400, 0.5, -0.5, -1e30, 1e300, float("nan"), None, True, False, "", "a", "a/b",
    "..", "\0", "\ud800", "x" * 300, "relu", "same", "int32", [], [[]], {}, [0], [None], [2, 2], [-1, -1],
    [[1, 2], [3]], [10**6] * 3,
)  # fmt: skip
OF_GGNET = (
    "q4_0", "padded_rows", {"tuple": []}, {"tuple": [10**9, 10**9]}, {"float": "nan"}, {"float": "x"}, {"dict": []},
    {"dict": [[[], 1]]}, {"array": [[1], 2]}, {"array": ["a"]}, {"array": []}, {"array": [1.0]}, {"slot": 0},
    {"slot": -1}, {"slot": 99}, {"same_as": 0}, {"same_as": 1}, {"slice": [0, 0, 0]}, {"function": "ops.relu"},
    {"custom_function": "eval"},
)  # fmt: skip
OF_KERAS = "Dense", "Functional", "Sequential", "function", "__numpy__", {"class_name": "__lambda__", "config": {}}
#: Among them NaN and infinity, as float32 and as float16.
_PATTERNS = b"\xff\xff\xff\xff", b"\0\0\x80\x7f", b"\0\x7c", b"\0\x7e", b"\xff\x7b", b"\0\0\0\0", b"\x01", b"\x80"


class Dice(random.Random):
    """It also keeps the story of what was done."""

    def __init__(self, seed):
        super().__init__(seed)
        self.story = []

    def tell(self, where, what):
        self.story.append(f"{where}: {what!a:.200}")

    def times(self):
        return range(self.choice([1, 1, 1, 1, 2, 4]))


def of_bytes(data, dice, aims=()):
    """Cuts, flips and splices. `aims` are the offsets where they fall most often."""
    data = bytearray(data)
    for _ in dice.times():
        at = int(dice.choice(aims)) if len(aims) and dice.random() < 0.8 else dice.randrange(len(data) or 1)
        number, other = struct.pack("<Q", dice.choice(NUMBERS) % 2**64), dice.randrange(len(data) or 1)
        flipped, piece = bytes(x ^ 1 << dice.randrange(8) for x in data[at : at + 1]), data[other : other + 24]
        overwritten = [(len(x), x) for x in (*[flipped] * 6, number, number[:4], dice.choice(_PATTERNS), piece)]
        count, patch = dice.choice([*overwritten, (0, piece), (dice.choice([1, 32]), b""), (len(data), b"")])
        dice.tell(f"{count} bytes at {at}", bytes(patch))
        data[at : at + count] = patch
    return bytes(data)


def of_values(data, dice):
    """A tensor's bytes, of the same length."""
    at, patch = 2 * dice.randrange(len(data) // 2 or 1), dice.choice([*_PATTERNS, dice.randbytes(4)])
    dice.tell(f"its values at {at}", patch)
    return (data[:at] + patch + data[at + len(patch) :])[: len(data)]


def of_shape(shape, dice):
    """Most have as many values as before."""
    size, changed = int(np.prod(shape)), list(shape or [1])
    changed[dice.randrange(len(changed))] = abs(dice.choice(NUMBERS))
    return tuple(dice.choice([shape[::-1], (1, *shape), (*shape, 1), (size,), (), (0, *shape), changed]))


def _place(value, dice):
    """A container and a key in it. A long list of numbers counts for little more than a short one."""

    def places(value, path):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        is_flat = len(keys) > 8 and not any(isinstance(value[key], dict | list) for key in keys)
        is_table = is_flat and len({type(value[key]) for key in keys}) == 1
        for key in dice.sample(keys, 8) if is_table else keys:
            yield value, key, (*path, key)
            if isinstance(value[key], dict | list):
                yield from places(value[key], (*path, key))

    return dice.choices(list(places(value, ())) or [([None], 0, ())], k=2)


def of_json(text, dice, others=(), parts=()):
    """`others` are values that mean something in this format. `parts` are the keys to stay under."""
    document = json.loads(text)
    for _ in dice.times():
        part = dice.choice([key for key in parts if key in document] or [None])
        (parent, key, path), (other, other_key, _) = _place(view := {part: document[part]} if part else document, dice)
        old, chance = parent[key], dice.random()
        if chance < 0.1:
            del parent[key]
        elif chance < 0.15 and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(old))
        elif key == "class":
            parent[key] = dice.choice(sorted(BUILT_IN))
        elif type(old) in (int, float) and chance < 0.7:
            parent[key] = dice.choice([*NUMBERS, *[old + 1, old - 1, 2 * old] * 3])
        else:
            parent[key] = copy.deepcopy(other[other_key] if chance > 0.8 else dice.choice([*VALUES, *others]))
        dice.tell("/".join(map(str, path)), "removed" if chance < 0.1 else parent[key])
        if part:
            document = {name: view.get(name, x) for name, x in document.items() if name != part or view}
    return json.dumps(document)
