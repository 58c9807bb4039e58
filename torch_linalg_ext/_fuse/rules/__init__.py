"""How ATen's ops act on arrays of scalars. An op without a rule is decomposed, by torch's own table."""

from . import elementwise, indexing, reductions
from .table import RULES, Step

__all__ = ["RULES", "Step", "elementwise", "indexing", "reductions"]
