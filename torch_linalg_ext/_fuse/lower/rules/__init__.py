"""How ATen's ops act on arrays of scalars. An op without a rule is decomposed, by torch's own table."""

from . import elementwise, indexing, moves, products, reductions, scans, special
from .table import RULES, Call

__all__ = ["RULES", "Call", "elementwise", "indexing", "moves", "products", "reductions", "scans", "special"]
