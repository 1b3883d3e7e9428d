"""GGUF surgery and serving: the operations of the `graft` command, as typed functions.

They never print or exit. Bad input raises a GraftError, which has a `message` and a `hint`.
Each name is imported on first use, so importing the package costs little.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
