"""The one way in which a reader says that a file makes no sense."""

import contextlib
from collections.abc import Iterator

from ggnet.base.codec import UnknownObjectError
from ggnet.errors import BackendError, FileAccessError, FileFormatError, GgnetError, OutOfMemoryError

#: What making sense of a malformed description can raise.
MALFORMED = ArithmeticError, AttributeError, LookupError, RecursionError, StopIteration, TypeError, ValueError
#: These say what is wrong already.
_CLEAR = BackendError, FileAccessError, FileFormatError, OutOfMemoryError, UnknownObjectError


def _is_from_rust(error: BaseException) -> bool:
    """A library such as `tokenizers` raises a bare `Exception`, or a panic that is none."""
    return type(error) is Exception or type(error).__name__ == "PanicException"


@contextlib.contextmanager
def making_sense_of(path: str, what: str = "model", keeps_own_errors: bool = False) -> Iterator[None]:
    """What goes wrong inside this block becomes a `FileFormatError`.

    `keeps_own_errors` is for a block in which one of ggnet's errors may be the caller's fault.
    """
    try:
        yield
    except BaseException as error:
        if isinstance(error, GgnetError if keeps_own_errors else _CLEAR):
            raise
        if isinstance(error, MemoryError):
            raise OutOfMemoryError(f"The {what} that {path} describes needs more memory than there is.") from None
        if not (isinstance(error, MALFORMED) or _is_from_rust(error)):
            raise
        why = f"{type(error).__name__}: {error!s:.1000}"
        raise FileFormatError(f"{path} does not describe a valid {what}. {why}") from error
