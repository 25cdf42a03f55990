"""Every error is a `GgnetError` and also the built-in exception that fits it."""

__all__ = [
    "ArgumentError", "ArgumentTypeError", "BackendError", "DataError", "FileAccessError", "FileFormatError",
    "GgnetError", "MissingExtraError", "MissingFileError", "NonFiniteError", "OutOfMemoryError", "ShapeError",
    "StateError",
]  # fmt: skip


class GgnetError(Exception):
    """The base of all errors that ggnet raises."""


class ArgumentError(GgnetError, ValueError):
    """An argument has a value that cannot be used."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument is unknown, missing or of the wrong type."""


class ShapeError(GgnetError, ValueError):
    """Shapes do not fit together."""


class DataError(GgnetError, ValueError):
    """Data holds values that cannot be used, such as NaN or a label out of range."""


class StateError(GgnetError, ValueError, RuntimeError):
    """An object is not ready for the call: not built, not compiled, or closed."""


class NonFiniteError(GgnetError, ValueError, FloatingPointError):
    """The loss or a gradient is not finite. The step was not applied."""


class BackendError(GgnetError, RuntimeError):
    """A device is missing or cannot run the model."""


class OutOfMemoryError(GgnetError, MemoryError):
    """The host or a device has too little memory."""


class FileFormatError(GgnetError, ValueError, OSError):
    """A file is foreign, damaged or too new."""


class FileAccessError(GgnetError, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileAccessError, FileNotFoundError):
    """A file or its folder does not exist."""


class MissingExtraError(GgnetError, ImportError):
    """A feature needs an optional package that is not installed."""
