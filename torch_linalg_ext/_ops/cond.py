"""Condition numbers."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.checks import as_number, check_choice, check_matrix, check_square
from .._dispatch.direct import WATCHED
from .._dispatch.failure import INFO_NON_FINITE, MASKED, QUIET, Policy
from .._dispatch.inspection import is_finite, way_of
from .._dispatch.kernel import Tensors
from .._dispatch.operator import Run, fallible_operator
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._dispatch.shapes import per_matrix
from .._formulas.masking import CHECK_FINITE, unless_failed
from .norms import Order, from_singular_values
from .solve import INV

_ORDERS = (None, 2, -2, 1, -1, math.inf, -math.inf, "fro", "nuc")


def _ratio(S: Tensor, order: Order | None) -> Tensor:
    """The extreme singular values' ratio, which is a constant where the least is zero."""
    if S.shape[-1] == 0:
        return S.sum(-1)
    largest, least = S.select(-1, 0), S.select(-1, -1)
    if order != -2 and S.is_cpu and way_of(S) != WATCHED:
        ratio = largest / least
        if is_finite(ratio):
            return ratio
        if not ratio.requires_grad:  # no failed matrix is left, so a NaN is 0 / 0
            return ratio.nan_to_num_(math.inf, math.inf)
    singular = least == 0
    if order == -2:
        return least / torch.where(singular, 1, largest)
    return torch.where(singular, math.inf, largest / torch.where(singular, 1, least))


def _by_inverse(run: Run, policy: Policy, A: Tensor, order: Order) -> Tensors:
    """|A| |A^-1|. A singular matrix is no failure here: its condition number is infinite."""
    inverse, code = run(INV, A, "", MASKED)
    if A.shape[-1] == 0:
        return inverse.real.sum((-2, -1)), code
    info = torch.where(code == INFO_NON_FINITE, code, 0)
    if policy[0] and policy[1] == MASKED:
        (info,) = run(CHECK_FINITE, A.detach(), *policy)
    unbounded = ~inverse.isfinite().all(-1).all(-1)

    def size(X: Tensor) -> Tensor:
        X = torch.where(per_matrix(unbounded, 2), 1, X)
        # The sum of squares would leave the range long before the norm does.
        largest = X.detach().abs().amax((-2, -1), keepdim=True)
        if order == "nuc":
            norm = from_singular_values(run, QUIET, X / largest, lambda S: S.sum(-1))[0]
        else:
            norm = torch.linalg.matrix_norm(X / largest, order)
        return norm * largest.squeeze(-1).squeeze(-1)

    product = torch.where(unbounded, math.inf, size(A) * size(inverse))
    return unless_failed(("", MASKED), info, lambda x: x, product), info


def _condition(run: Run, op: str, policy: Policy, A: Tensor, order: Order | None) -> Tensors:
    check_choice(op, "p", order, _ORDERS)
    if order is None or order in (2, -2):
        check_matrix(op, A)
        return from_singular_values(run, policy, A, lambda S: _ratio(S, order))
    check_square(op, A)
    return _by_inverse(run, policy, A, order)


# Each has a plain and an _ex form.
_BY_NUMBER = fallible_operator("linalg_cond(Tensor self, Scalar? p=None) -> Tensor result", _condition)
_BY_NAME = fallible_operator("linalg_cond.p_str(Tensor self, str p) -> Tensor result", _condition)


@result_type()
class CondEx(NamedTuple):
    result: Tensor
    info: Tensor


def cond(input: Tensor, p: Order | None = None, *, out: Out = None) -> Tensor:
    """|A| |A^-1| in `matrix_norm`'s order `p`, which is infinite for a singular matrix.

    Order 2, the default, is the largest singular value over the least, and -2 is the reciprocal; these two
    take any shape. For them a non-finite matrix raises `LinAlgError`, and for the others it gives NaN.
    """
    plain, _ = _BY_NAME if isinstance(p, str) else _BY_NUMBER
    return deliver("linalg.cond", plain(input, as_number(p)), out)


def cond_ex(input: Tensor, p: Order | None = None, *, check_errors: bool = False, out: Outs = None) -> CondEx:
    """`cond` that returns `(result, info)` instead of raising."""
    _, ex = _BY_NAME if isinstance(p, str) else _BY_NUMBER
    return deliver_as(CondEx, "linalg.cond_ex", ex(input, as_number(p), check_errors), out)


routes.composed(_BY_NUMBER[0], _BY_NAME[0])
