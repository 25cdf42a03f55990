"""Runs graphs on ggml. No other package touches ggml, and nothing unchecked reaches it.

As `gg.backend`, it also has the names of Keras's module.
"""

from ggnet.base import later

__all__: list[str] = []

later.serve(globals(), "ggnet.config", "ggnet.queries", "ggnet.older_ops")
