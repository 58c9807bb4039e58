"""solve and inv, by LU factorization with partial pivoting."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_alike, check_square, check_system
from .._dispatch.failure import QUIET, Fallible, Policy
from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import COLUMN_MAJOR, INSIST, Kernel, Tensors
from .._dispatch.operator import Run, fallible_operator, torchs_if_finite, unviewed
from .._dispatch.replay import then
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._dispatch.shapes import per_matrix
from .._fallbacks.handover import by_aten, large_lu_factor, nan_of
from .._fallbacks.precision import substituting
from .._formulas.algebra import H, mm, total
from .._formulas.systems import matrix_gradient, wants_each_gradient
from .._formulas.taps import tapped

_SOLVE_BACKWARD, _INV_BACKWARD = Kernel("solve_backward"), Kernel("inv_backward")
_FACTOR, _SUBSTITUTE = Kernel("lu_factor"), Kernel("lu_solve")
_LEAST_REUSED = 6  # a smaller matrix is factored again in less time than its factors are fetched


class _ByLu(Fallible):
    raises_on_non_finite = False

    def cause(self, code: int) -> str:
        return f"the input matrix is singular (pivot {code} is zero)"


class _Solve(_ByLu):
    schema = "_linalg_solve(Tensor A, Tensor B, str caller, int mode) -> (Tensor, Tensor)"
    kernel = Kernel("solve")
    saved_ranks = (2, 2)
    adjoint = 0  # the option of the kernel that substitutes
    only_launches = True  # or it launches on views, which no replay follows

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        A, B = args
        if B.ndim > 2 and A.shape[-1] >= _LEAST_REUSED and (outputs := self._by_shared_factors(A, B)):
            return outputs
        return super().planned(flags, args)

    def _by_shared_factors(self, A: Tensor, B: Tensor) -> Tensors | None:
        """Factors a broadcast or expanded A once. None if A is neither, or if the plan prefers ATen."""
        if 0 in (steps := A.stride()[:-2]):
            distinct = A[tuple(slice(None if step else 1) for step in steps)]
        elif A.shape[:-2] == B.shape[:-2]:
            return None
        else:
            distinct = A
        batch = self.batch_shape((A, B))
        if distinct.shape[:-2].numel() >= batch.numel():
            return None
        B = B.expand(*batch, *B.shape[-2:])
        if not _SUBSTITUTE.scheme(INSIST * (B.shape[-1] < 8 <= batch.numel()), distinct, None, B):
            return None
        LU, pivots, info = _FACTOR(0, distinct) or large_lu_factor(distinct)
        if B.shape[-1] == 1 and LU.shape[:-2].numel() == 1:
            # As columns of one system, the vectors share each load of the factors.
            n = B.shape[-2]
            outputs = _SUBSTITUTE(
                INSIST | COLUMN_MAJOR | self.adjoint, LU.reshape(n, n), pivots.view(n), B.reshape(-1, n).mT
            )
            outputs = outputs and (outputs[0].mT.view(B.shape).detach(),)
        else:
            outputs = _SUBSTITUTE(INSIST | self.adjoint, LU, pivots, B)
        if not outputs:  # a GPU's kernel did not compile
            return None
        (X,) = outputs
        if not is_free_to_read(info) or info.any():
            X.masked_fill_(per_matrix(info != 0, 2), nan_of(X))
        return X, info.expand(batch).contiguous()

    def by_aten(self, A: Tensor, B: Tensor) -> Tensors:
        batch = self.batch_shape((A, B))

        def solve_matrices(A: Tensor) -> Tensors:
            # With the whole batch shape, B cannot be mistaken for vectors.
            X, info = substituting(torch.linalg.solve_ex, A, B.expand(*batch, *B.shape[-2:]))
            return X, info.expand(batch)

        return by_aten(solve_matrices, A)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], outputs[0]

    def fused_vjp(self, call: Call, gX: Tensor) -> Tensors | None:
        A, X = call.saved
        return _SOLVE_BACKWARD(0, A, gX, X) if wants_each_gradient(call) else None

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        # gB = A^-H gX and gA = -gB X^H (Giles, "Collected matrix derivative results", 2008).
        gB, _ = _SOLVE_ADJOINT(call.saved[0], gX, *QUIET)
        return matrix_gradient(call, gX, gB) if call.needed[0] else None, gB

    def jvp(self, call: Call, dA: Tensor | None, dB: Tensor | None) -> Tensors:
        A, X = call.saved
        return self(A, total(dB, mm(dA, -X)), *QUIET)[:1]


class _SolveAdjoint(_Solve):
    """X with A^H X = B, by the factors of A itself (csrc/algorithms/lu_adjoint.h)."""

    schema = _Solve.schema.replace("solve", "solve_adjoint")
    kernel = Kernel("solve_adjoint")
    adjoint = _SUBSTITUTE.bits["adjoint"]

    def by_aten(self, A: Tensor, B: Tensor) -> Tensors:
        return by_aten(lambda A: substituting(solve_adjoint_by_torch, A, B), A)

    def fused_vjp(self, call: Call, gX: Tensor) -> None:
        return None

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        A, X = call.saved
        gB, _ = SOLVE(A, gX, *QUIET)
        return mm(-X, H(gB)) if call.needed[0] else None, gB

    def jvp(self, call: Call, dA: Tensor | None, dB: Tensor | None) -> Tensors:
        A, X = call.saved
        return self(A, total(dB, None if dA is None else mm(H(dA), -X)), *QUIET)[:1]


def solve_adjoint_by_torch(A: Tensor, B: Tensor) -> Tensors:
    LU, pivots, info = torch.linalg.lu_factor_ex(A)
    X = torch.linalg.lu_solve(LU, pivots, B, adjoint=True)
    return X, info.expand(X.shape[:-2])


class _Inv(_ByLu):
    schema = "_linalg_inv(Tensor A, str caller, int mode) -> (Tensor, Tensor)"
    kernel = Kernel("inv")
    saved_ranks = (2,)

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(lambda A: substituting(torch.linalg.inv_ex, A), A)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs[:1]

    def fused_vjp(self, call: Call, gX: Tensor) -> Tensors | None:
        return _INV_BACKWARD(0, *call.saved, gX)

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        (X,) = call.saved
        return (-mm(H(X), gX, H(X)),)

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        (X,) = call.saved
        return (-mm(X, dA, X),)


SOLVE, _SOLVE_ADJOINT, INV = _Solve(), _SolveAdjoint(), _Inv()


def invert_quietly(A: Tensor) -> Any:
    return INV(A, *QUIET)[0]


def _as_columns(B: Tensor) -> Tensor:
    return B.unsqueeze(-1)


def _as_vectors(X: Tensor) -> Tensor:
    return unviewed(X.squeeze(-1))


def _solve_system(run: Run, op: str, policy: Policy, A: Tensor, B: Tensor, left: bool) -> Tensors:
    check_square(op, A)
    check_alike(op, "A", A, "B", B)
    vectors = B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1])
    if vectors:
        if not left:
            raise RuntimeError(
                f"{op}: B of shape {tuple(B.shape)} holds vectors, which left=False does not support; "
                "pass B[..., None, :]"
            )
        B = then(_as_columns, B)
    check_system(op, A, B, left)
    if not left:
        A, B = A.mT, tapped(A, B, left=False).mT

    # `info` describes A alone. Where B's batch is the larger, or is empty, A is checked by itself.
    batch = A.shape[:-2]
    own_info = None
    if B.ndim > 2 and B.shape[:-2] != batch:
        own_info = run(SOLVE, A.detach(), A.detach().narrow(-1, 0, 0), *policy)[1]
    X, info = run(SOLVE, A, B, *policy)
    X = tapped(A, X) if left else X
    X = then(_as_vectors, X) if vectors else X if left else unviewed(X.mT)
    return X, info if own_info is None else own_info


def _invert(run: Run, op: str, policy: Policy, A: Tensor) -> Tensors:
    check_square(op, A)
    X, info = run(INV, A, *policy)
    return tapped(A, X), info


_solve, _solve_ex = fallible_operator(
    "linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor result", _solve_system, ("A", "B")
)
_inv, _inv_ex = fallible_operator("linalg_inv(Tensor A) -> Tensor inverse", _invert)


@result_type("linalg_solve_ex")
class SolveEx(NamedTuple):
    result: Tensor
    info: Tensor


@result_type("linalg_inv_ex")
class InvEx(NamedTuple):
    inverse: Tensor
    info: Tensor


def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Out = None) -> Tensor:
    """X with A X = B, or with X A = B if `left` is false. The batches broadcast.

    B holds vectors if it has one dimension or the shape `A.shape[:-1]`, and matrices otherwise.
    A singular matrix raises `LinAlgError`; a non-finite one gives NaN.
    """
    return deliver("linalg.solve", _solve(A, B, left), out)


def solve_ex(
    A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False, out: Outs = None
) -> SolveEx:
    """`solve` that returns `(result, info)` instead of raising. `info` has A's batch shape."""
    return deliver_as(SolveEx, "linalg.solve_ex", _solve_ex(A, B, left, check_errors), out)


def inv(A: Tensor, *, out: Out = None) -> Tensor:
    """The inverse. A singular matrix raises `LinAlgError`; a non-finite one gives NaN."""
    return deliver("linalg.inv", _inv(A), out)


def inv_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> InvEx:
    """`inv` that returns `(inverse, info)` instead of raising."""
    return deliver_as(InvEx, "linalg.inv_ex", _inv_ex(A, check_errors), out)


torchs_if_finite(_solve, _inv)
routes.column_major(_inv, _inv_ex, routes.alias("inverse")(_inv.body))
routes.column_major(_solve, _solve_ex, when=lambda A, B, left, *_: left)
