"""Limits on a model's description, checked before anything is built from it, and before it is saved."""

from typing import Any

from ggnet.errors import FileFormatError

MOST_DOCUMENT_BYTES = 64 << 20
#: Of lists and dicts. A model inside a model adds up to six levels.
MOST_NESTING = 200
#: Building a model runs its layers, so a layer counts once for each use in each model around it.
MOST_LAYER_CALLS = 50_000


def require_within_limits(document: Any, path: str) -> None:
    calls_by_id, total = dict[Any, int](), 0

    def beyond(what: str) -> FileFormatError:
        return FileFormatError(f"The model of {path} is past the limit of {what} for a file.")

    def calls_in(value: dict[str, Any] | list[Any], depth: int) -> int:
        nonlocal total
        if depth > MOST_NESTING:
            raise beyond(f"{MOST_NESTING} levels of nesting")
        items = value.values() if isinstance(value, dict) else value
        calls = sum(calls_in(item, depth + 1) for item in items if isinstance(item, dict | list))
        if isinstance(value, dict) and "same_as" in value:
            return calls + calls_by_id.get(value["same_as"], 0)
        if isinstance(value, dict) and "config" in value:
            total += calls
            if total > MOST_LAYER_CALLS:
                raise beyond(f"{MOST_LAYER_CALLS:,} uses of layers")
            calls_by_id[value.get("id")] = calls = calls + 1
        return calls

    calls_in(document, 0)
