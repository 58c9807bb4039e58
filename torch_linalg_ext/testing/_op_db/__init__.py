"""One `OpInfo` for every op: its samples, its wrong calls and a NumPy reference.

Importing this package imports torch's test internals, which need NumPy and expecttest.
"""

from . import cholesky, closeness, constructors, eig, eigh, lu, matrix_functions, polar, qr, svd
from .entry import ExtOpInfo

__all__ = ["ExtOpInfo", "op_db"]

op_db: list[ExtOpInfo] = [
    entry
    for family in (closeness, constructors, lu, cholesky, qr, eigh, svd, eig, matrix_functions, polar)
    for entry in family.ENTRIES
]
