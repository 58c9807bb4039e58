"""The numerical rank."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.checks import check_matrix, check_square
from .._dispatch.direct import DIRECT
from .._dispatch.failure import Policy
from .._dispatch.inspection import way_of
from .._dispatch.kernel import Tensors
from .._dispatch.operator import Operator, Run, detached, fallible_operator
from .._dispatch.replay import then
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .eigh import EIGVALSH
from .pinv import Tolerance, call_with_tolerances, tolerances
from .svd import SVDVALS

_SHORT = 512  # values


def _count(
    run: Run, op: str, policy: Policy, A: Tensor, atol: Tolerance, rtol: Tolerance, hermitian: bool
) -> Tensors:
    (check_square if hermitian else check_matrix)(op, A)
    absolute, relative = tolerances(op, A, atol, rtol)
    values, info = run(EIGVALSH if hermitian else SVDVALS, detached(A), *policy)
    count = functools.partial(_count_values, None if atol is rtol is None else absolute, relative, hermitian)
    is_constant = not isinstance(atol, Tensor) and not isinstance(rtol, Tensor)
    return then(count, values) if is_constant else count(values), info


def _count_values(absolute: Tensor | None, relative: Tensor, hermitian: bool, values: Tensor) -> Tensor:
    if values.shape[-1] == 0:
        largest = values.sum(-1)
    elif hermitian:
        largest, values = torch.maximum(-values.select(-1, 0), values.select(-1, -1)), values.abs()
    else:
        largest = values.select(-1, 0)
    cut_off = relative * largest if absolute is None else torch.maximum(absolute, relative * largest)
    if values.is_cpu and way_of(values, cut_off) == DIRECT:
        if cut_off.ndim == 0:
            return torch.count_nonzero(values > cut_off)
        # ATen sums short rows slowly, so a batch of full rank is spared that.
        if not hermitian and values.numel() > _SHORT and (is_full := values.select(-1, -1) > cut_off).all():
            return torch.full_like(is_full, values.shape[-1], dtype=torch.int64)
    return (values > cut_off.unsqueeze(-1)).sum(-1)


def _count_above(run: Run, op: str, policy: Policy, A: Tensor, tol: Tolerance, hermitian: bool) -> Tensors:
    return _count(run, op, policy, A, tol, 0.0, hermitian)


# A call takes the first overload that fits, and a tensor of one element would pass for a float.
_OVERLOADS = {
    ".atol_rtol_tensor": "Tensor input, *, Tensor? atol=None, Tensor? rtol=None",
    ".atol_rtol_float": "Tensor self, *, float? atol=None, float? rtol=None",
    ".tol_tensor": "Tensor input, Tensor tol",
    "": "Tensor self, float tol",
}
_PLAIN_OPS: dict[str, Operator] = {}
_EX_OPS: dict[str, Operator] = {}
for _name, _parameters in _OVERLOADS.items():
    _PLAIN_OPS[_name], _EX_OPS[_name] = fallible_operator(
        f"linalg_matrix_rank{_name}({_parameters}, bool hermitian=False) -> Tensor rank",
        _count if "atol" in _parameters else _count_above,
    )


def _call(
    ops: dict[str, Operator], A: Tensor, tol: Tolerance, atol: Tolerance, rtol: Tolerance, *options: bool
) -> Any:
    if tol is None:
        return call_with_tolerances(ops, A, atol, rtol, *options)
    if atol is not None or rtol is not None:
        raise TypeError(f"{ops[''].name}: give either tol, or atol and rtol, but not both")
    return ops[".tol_tensor" if isinstance(tol, Tensor) else ""](A, tol, *options)


@result_type()
class MatrixRankEx(NamedTuple):
    rank: Tensor
    info: Tensor


def matrix_rank(
    input: Tensor,
    tol: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    out: Out = None,
) -> Tensor:
    """How many singular values exceed max(atol, rtol * the largest).

    `atol`, `rtol` and `hermitian` are as in `pinv`, and `tol` stands for `atol` with an `rtol` of zero.
    A non-finite matrix raises `LinAlgError`.
    """
    return deliver("linalg.matrix_rank", _call(_PLAIN_OPS, input, tol, atol, rtol, hermitian), out)


def matrix_rank_ex(
    input: Tensor,
    tol: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    check_errors: bool = False,
    out: Outs = None,
) -> MatrixRankEx:
    """`matrix_rank` that returns `(rank, info)` instead of raising. A failed matrix has rank 0."""
    results = _call(_EX_OPS, input, tol, atol, rtol, hermitian, check_errors)
    return deliver_as(MatrixRankEx, "linalg.matrix_rank_ex", results, out)


routes.composed(*_PLAIN_OPS.values())
