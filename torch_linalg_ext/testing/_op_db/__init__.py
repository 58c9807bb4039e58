"""One `OpInfo` for every op: its samples, its wrong calls and a NumPy reference. Each file here lists
its own in `ENTRIES`.

Importing this package imports torch's test internals, which need NumPy and expecttest.
"""

import importlib
import pkgutil

from .entry import ExtOpInfo

__all__ = ["ExtOpInfo", "op_db"]

op_db: list[ExtOpInfo] = [
    entry
    for module in pkgutil.iter_modules(__path__)
    for entry in getattr(importlib.import_module(f"{__name__}.{module.name}"), "ENTRIES", ())
]
