"""Proves that a graph is linear in some of its inputs, so that it may run on the parts of a sum in turn."""

from collections.abc import Iterable
from typing import Any

from ..._dispatch import private
from ..._dispatch.dtypes import MATRIX_DTYPES
from ..graph import HALVES, Graph, encode, is_view

_FINE = [None, *encode([*HALVES, *MATRIX_DTYPES])]  # a cast to these only rounds
_ZEROS = {"zeros", "zeros_like", "new_zeros", "zero"}
_SHAPED_LIKE = {"ones_like", "full_like", "new_ones", "new_full"}
_PRODUCTS = {"mul", "mm", "bmm", "mv", "dot", "linalg_cross"}  # linear in any one operand
_SUMS = {"add", "sub", "cat", "stack", "copy", "complex"}  # in all of them at once
_SCATTERS = {"index_add", "index_put", "scatter_add"}  # in the first and the last at once
_SOLVES = {"_linalg_solve", "_linalg_solve_triangular", "_linalg_cholesky_solve"}  # in the second
# In the first, while any others are fixed.
_MAPS = {"clone", "_to_copy", "neg", "div", "sum", "mean", "cumsum", "trace", "tril", "triu", "diag_embed"}
_MAPS |= {"flip", "roll", "repeat", "index", "index_select", "gather", "squeeze", "_conj_physical"}


def _is_linear_call(name: str, args: list[Any], given: list[bool]) -> bool:
    """`given` says which of the tensors among the arguments are linear."""
    if name in _PRODUCTS:
        return sum(given) == 1
    if name in _SUMS:
        return all(given) and (name not in ("add", "sub") or len(given) == 2 or 0 in args[:2])
    if name in _SCATTERS:
        return given[0] and given[-1] and sum(given) == 2
    if name in _SOLVES:
        return given == [False, True]
    if name == "where":
        return given == [False, True, True]
    is_map = name in _MAPS or (name == "masked_fill" and args[2] == 0)
    return is_map and given[0] and not any(given[1:])


def is_linear(graph: Graph, inputs: Iterable[int]) -> bool:
    """False may also mean that it has an op which is not listed here."""
    linear = set(inputs)  # by the values that own their memory
    for (op, reads, makes), (_, args, kwargs, *_) in zip(graph.nodes, graph.stored["nodes"], strict=True):
        name = private.op_name(op)[0].removesuffix("_") if op else ""
        given = [graph.owners[value] in linear for value in reads]
        is_fine = kwargs.get("dtype") in _FINE
        if is_fine and (name in _ZEROS or (name == "scalar_tensor" and args[0] == 0)):
            linear.update(value for value in makes if graph.owners[value] == value)
        elif any(given) and not is_view(op) and name not in _SHAPED_LIKE:
            is_mixed = private.mutates(op) and not given[0]
            if (
                is_mixed
                or not is_fine
                or kwargs.get("rounding_mode")
                or not _is_linear_call(name, args, given)
            ):
                return False
            linear.update(makes)
    return all(graph.owners[value] in linear for value in graph.returned)
