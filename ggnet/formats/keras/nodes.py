"""A functional model's calls, from any version of Keras, in today's form and numbering."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_RECURRENT = "GRU", "LSTM", "RNN", "Bidirectional", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"


def safe_name(name: str) -> str:
    """Keras 2 allowed slashes, as in DenseNet's "conv1/conv"."""
    return name.replace("/", "_")


def _tensor(name: str, call: int, index: int) -> dict[str, Any]:
    return {"class_name": "__keras_tensor__", "config": {"keras_history": [safe_name(name), call, index]}}


def _of_keras_2(entry: dict[str, Any], node: Any, names: set[str]) -> dict[str, Any]:
    """There, each tensor of the first argument is [layer, call, output, the other arguments]."""
    kwargs: dict[str, Any] = {}

    def convert(data: Any) -> Any:
        match data:
            case [str(name), int(call), value, *rest] if name == "_CONSTANT_VALUE" or safe_name(name) in names:
                for others in rest:
                    kwargs.update(convert(others))
                return value if name == "_CONSTANT_VALUE" else _tensor(name, call, value)
            case {"start": _, "stop": _, "step": _}:
                return {"class_name": "__slice__", "config": data}
            case dict():
                return {key: convert(item) for key, item in data.items()}
            case list():
                return [convert(item) for item in data]
        return data

    first = convert(node)
    if isinstance(first, list) and node and not isinstance(node[0], str):
        if entry["class_name"].endswith(_RECURRENT) and len(first) > 1:
            first, kwargs["initial_state"] = first[0], first[1:]
        elif len(first) == 1 and entry["class_name"] not in ("Concatenate", "TensorFlowOpLayer"):
            (first,) = first
    return {"args": [first], "kwargs": kwargs | ({"use_causal_mask": True} if entry.get("is_causal") else {})}


def _used(data: Any) -> Iterator[list[Any]]:
    match data:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": list(history)}}:
            yield history
        case dict() | list():
            for branch in data.values() if isinstance(data, dict) else data:
                yield from _used(branch)


def _ends(data: Any) -> Iterator[list[Any]]:
    match data:
        case [str(name), int(), int()]:
            data[0] = safe_name(name)
            yield data
        case dict() | list():
            for branch in data.values() if isinstance(data, dict) else data:
                yield from _ends(branch)


def rewrite(config: dict[str, Any], is_keras_2: bool) -> None:
    """Afterwards each layer's calls count from 0, in the calls and at the model's ends."""
    entries = [entry for entry in config["layers"] if isinstance(entry.get("inbound_nodes"), list)]
    names, used, ends = {entry["name"] for entry in entries}, defaultdict(list), defaultdict(list)
    for entry in entries:
        calls = entry["inbound_nodes"]
        calls[:] = [x if isinstance(x, dict) and "args" in x else _of_keras_2(entry, x, names) for x in calls]
        for history in _used(calls):
            used[history[0]].append(history)
    for history in _ends([config["input_layers"], config["output_layers"]]):
        ends[history[0]].append(history)

    # A nested model's calls count from 1: always in Keras 2, and in Keras 3 at the ends, if it is functional.
    for entry in entries:
        inner, last = used[entry["name"]], ends[entry["name"]]
        is_functional = isinstance(entry["config"], dict) and "input_layers" in entry["config"]
        start = min((x[1] for x in inner + last), default=0) if is_keras_2 else entry.get("first_call", 0)
        for history in last:
            history[1] -= start + (is_functional and not is_keras_2)
        # Early versions of Keras 3 also count the calls in other models.
        others = sorted(set(range(len(entry["inbound_nodes"]))) - {x[1] for x in last})
        numbers = sorted({x[1] for x in inner})
        ranks = dict(zip(numbers, others, strict=True)) if len(numbers) == len(others) else {}
        for history in inner:
            history[1] = ranks.get(history[1], history[1] - start)
