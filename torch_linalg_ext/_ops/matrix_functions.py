"""The root, logarithm, exponential and powers of Hermitian matrices."""

import math

from torch import Tensor

from .._dispatch.checks import check_broadcast, check_dense, check_same_device, check_square
from .._dispatch.failure import Policy
from .._dispatch.kernel import Tensors
from .._dispatch.operator import Operator, Run, fallible_operator
from .._dispatch.results import Out, Outs, deliver, deliver_as
from .._formulas.decomposition import first_info
from .eigh import EIGH
from .hermitian_function import HERMITIAN_FUNCTION
from .sylvester import ResultEx


def _apply(run: Run, policy: Policy, A: Tensor, function: str, p: Tensor | float) -> Tensors:
    L, V, status = run(EIGH, A.detach(), *policy)
    p = p if isinstance(p, Tensor) else L.new_full((), p)
    X, info = run(HERMITIAN_FUNCTION, A, L, V, p, function, *policy)
    return X, first_info(policy, status, info)


def _operators(name: str, function: str, p: float = 0.0) -> tuple[Operator, Operator]:
    def body(run: Run, op: str, policy: Policy, A: Tensor) -> Tensors:
        check_square(op, A)
        return _apply(run, policy, A, function, p)

    return fallible_operator(f"linalg_{name}(Tensor self) -> (Tensor result)", body)


def _power(run: Run, op: str, policy: Policy, A: Tensor, p: float) -> Tensors:
    check_square(op, A)
    if not math.isfinite(p):
        raise RuntimeError(f"{op}: p must be finite, but got {p}")
    return _apply(run, policy, A, "sqrt" if p == 0.5 else "power", float(p))


def _tensor_power(run: Run, op: str, policy: Policy, A: Tensor, p: Tensor) -> Tensors:
    check_square(op, A)
    check_dense(op, "p", p)
    if p.is_complex():
        raise RuntimeError(f"{op}: p must be real, but got {p.dtype}")
    if p.ndim > 0:
        check_same_device(op, "A", A, "p", p)
        check_broadcast(op, "batch shapes", A=A.shape[:-2], p=p.shape)
    return _apply(run, policy, A, "power", p.to(A.device, A.dtype.to_real()))


_sqrth, _sqrth_ex = _operators("matrix_sqrth", "sqrt", 0.5)
_logh, _logh_ex = _operators("matrix_logh", "log")
_exph, _exph_ex = _operators("matrix_exph", "exp")
_powh, _powh_ex = fallible_operator("linalg_matrix_powh(Tensor self, float p) -> (Tensor result)", _power)
_tensor_powh, _tensor_powh_ex = fallible_operator(
    "linalg_matrix_powh.Tensor(Tensor self, Tensor p) -> (Tensor result)", _tensor_power
)


def matrix_sqrth(A: Tensor, *, out: Out = None) -> Tensor:
    """The square root of Hermitian positive semidefinite matrices, of which the lower triangle is read.

    An eigenvalue that is negative by more than rounding raises `LinAlgError`. Derivatives of every order
    are exact at repeated positive eigenvalues; between two zeros, an infinite one is taken as zero.
    """
    return deliver("linalg.matrix_sqrth", _sqrth(A), out)


def matrix_sqrth_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`matrix_sqrth` that returns `(result, info)` instead of raising."""
    return deliver_as(ResultEx, "linalg.matrix_sqrth_ex", _sqrth_ex(A, check_errors), out)


def matrix_logh(A: Tensor, *, out: Out = None) -> Tensor:
    """The logarithm of Hermitian positive definite matrices, of which the lower triangle is read.

    An eigenvalue that is not positive raises `LinAlgError`. First and second derivatives are exact at
    repeated ones.
    """
    return deliver("linalg.matrix_logh", _logh(A), out)


def matrix_logh_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`matrix_logh` that returns `(result, info)` instead of raising."""
    return deliver_as(ResultEx, "linalg.matrix_logh_ex", _logh_ex(A, check_errors), out)


def matrix_exph(A: Tensor, *, out: Out = None) -> Tensor:
    """The exponential of Hermitian matrices, of which the lower triangle is read.

    First and second derivatives are exact at repeated eigenvalues.
    """
    return deliver("linalg.matrix_exph", _exph(A), out)


def matrix_exph_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`matrix_exph` that returns `(result, info)` instead of raising."""
    return deliver_as(ResultEx, "linalg.matrix_exph_ex", _exph_ex(A, check_errors), out)


def matrix_powh(A: Tensor, p: float | Tensor, *, out: Out = None) -> Tensor:
    """The power p of Hermitian matrices, of which the lower triangle is read.

    p is a number, or a real tensor that broadcasts with the batch and gets a gradient. A fractional p needs
    positive semidefinite matrices, and a negative p nonsingular ones; others raise `LinAlgError`. First and
    second derivatives are exact at repeated eigenvalues.
    """
    return deliver("linalg.matrix_powh", (_tensor_powh if isinstance(p, Tensor) else _powh)(A, p), out)


def matrix_powh_ex(A: Tensor, p: float | Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`matrix_powh` that returns `(result, info)` instead of raising. `info` has the result's batch shape."""
    op = _tensor_powh_ex if isinstance(p, Tensor) else _powh_ex
    return deliver_as(ResultEx, "linalg.matrix_powh_ex", op(A, p, check_errors), out)
