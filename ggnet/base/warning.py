"""Warnings that point at the user's line, however deep inside ggnet they arise."""

import sys
import traceback
import warnings


def warn(message: str) -> None:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())]
    level = next((depth for depth, name in enumerate(modules, 1) if name.partition(".")[0] != "ggnet"), 1)
    warnings.warn(message, stacklevel=level)
