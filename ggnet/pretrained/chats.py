"""Chat messages as the text that a model was trained on. Templates come from checkpoints, so they run in a sandbox."""

import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from ggnet.errors import DataError, GgnetError
from ggnet.pretrained.extras import package

Chat = list[dict[str, Any]]
_ROLES = "system", "developer", "user", "assistant", "tool"
_LONGEST = 1 << 24
_MARK = "\ue000"


def checked_chat(messages: Any) -> Chat:
    if not isinstance(messages, list | tuple | np.ndarray) or not len(messages):
        raise DataError(f"A chat is a list of messages, got {messages!r:.100}.")
    chat = []
    for number, given in enumerate(messages, 1):
        message = {str(key).lower(): x for key, x in given.items()} if isinstance(given, Mapping) else {}
        if not isinstance(message.get("content"), str) or not isinstance(role := message.get("role"), str):
            raise DataError(f'Message {number} needs a "role" and a "content" that are text, got {given!r:.200}.')
        if role.strip().lower() not in _ROLES:
            raise DataError(f"Message {number} has the role {role!r:.50}. The roles are {', '.join(_ROLES)}.")
        chat.append(message | {"role": role.strip().lower()})
    return chat


def _refuse(why: Any) -> NoReturn:
    raise DataError(f"The model's chat template refuses these messages: {why!s:.300}")


@functools.lru_cache(8)
def _compiled(template: str) -> Any:
    class Sandbox(package("jinja2.sandbox").ImmutableSandboxedEnvironment):  # type: ignore[misc]
        intercepted_binops = frozenset(["*", "**"])

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            sizes = [abs(x) if isinstance(x, int | float) else len(x) for x in (left, right)]
            if sizes[0] * sizes[1] > (_LONGEST if operator == "*" else 1000):
                raise OverflowError("it computes too large a value")
            return super().call_binop(context, operator, left, right)

    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    # transformers' own tag marks the replies, and renders what it holds.
    plain = re.sub(
        r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})", lambda x: x[1] + ("endif" if x[2] else "if true"), template
    )
    return sandbox.from_string(plain)


def rendered(template: str, special: Mapping[str, str], chat: Chat, awaits_reply: bool) -> str:
    try:
        return str(_compiled(template).render(special, messages=chat, add_generation_prompt=awaits_reply))
    except GgnetError:
        raise
    except Exception as error:
        raise DataError(f"The model's chat template fails. {type(error).__name__}: {error!s:.300}") from None


def _common(a: str, b: str) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def replies(template: str, special: Mapping[str, str], chat: Chat, text: str) -> Iterator[tuple[int, int]]:
    """Where each of the assistant's turns starts and ends in the rendered `text`.

    A template may write a turn differently once another follows it. So a mark in place of the reply finds it.
    """
    render = functools.partial(rendered, template, special)
    for number in (number for number, message in enumerate(chat) if message["role"] == "assistant"):
        marked = [*chat[:number], chat[number] | {"content": _MARK}, *chat[number + 1 :]]
        head, found, tail = render(marked, False).rpartition(_MARK)
        prompt, closing = (
            render(chat[:number], True) if number else head,
            render(marked[: number + 1], False).rpartition(_MARK)[2],
        )
        start, end = (
            len(prompt) if text.startswith(prompt) else _common(head, text),
            len(text) - _common(tail[::-1], text[::-1]),
        )
        if found:
            yield start, end + _common(closing, text[end:])
