"""solve and inv, by LU factorization with partial pivoting."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch import native
from .._dispatch.autograd import Call
from .._dispatch.failure import PLAIN, QUIET, Fallible, ex_arguments
from .._dispatch.inspection import kernels_for
from .._dispatch.operator import Run, operator
from .._dispatch.ownership import COLUMNS_AT_A_TIME, owns
from .._dispatch.primitive import Spec, Tensors
from .algebra import H, mm, spare_unused, total
from .checks import check_alike, check_square, check_system
from .handover import by_aten
from .results import Out, Outs, deliver, deliver_all, torch_types


class _ByLu(Fallible):
    raises_on_non_finite = False
    output_ranks = (2,)

    def cause(self, code: int) -> str:
        return f"the input matrix is singular (pivot {code} is zero)"


class _Solve(_ByLu):
    schema = "_linalg_solve(Tensor A, Tensor B, str caller, int mode) -> (Tensor, Tensor)"
    ranks = saved_ranks = (2, 2)

    def specs(self, A: Tensor, B: Tensor, *_: Any) -> list[Spec]:
        return [(B.shape[-2:], A.dtype), ((), torch.int32)]

    def attempt(self, flags: int, A: Tensor, B: Tensor) -> Tensors:
        n = A.shape[-1]
        if owns(n, n) and (backend := native.backend_for(A)):
            X, _, _, info = native.run(backend, "solve", flags, A, B)
            return X, info
        batch = self.batch_shape((A, B))

        def solve_matrices(A: Tensor) -> Tensors:
            # With the whole batch shape, B cannot be mistaken for vectors.
            X, info = torch.linalg.solve_ex(A, B.expand(*batch, *B.shape[-2:]))
            return X, info.expand(batch)

        return by_aten(solve_matrices, A)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], outputs[0]

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        # gB = A^-H gX and gA = -gB X^H (Giles, "Collected matrix derivative results", 2008).
        A, X = call.saved
        n, k = X.shape[-2:]
        if call.needed[0] and owns(n, n) and k <= COLUMNS_AT_A_TIME and (backend := kernels_for(A, X, gX)):
            return tuple(native.run(backend, "solve_backward", 0, H(A), gX, X)[:2])
        gB = solve_quietly(H(A), gX)
        gA = mm(-gB, H(X)) if call.needed[0] else None
        return spare_unused(gA, (gX, 2)), spare_unused(gB, (gX, 2))

    def jvp(self, call: Call, dA: Tensor | None, dB: Tensor | None) -> Tensors:
        A, X = call.saved
        return (solve_quietly(A, total(dB, mm(dA, -X))),)


class _Inv(_ByLu):
    schema = "_linalg_inv(Tensor A, str caller, int mode) -> (Tensor, Tensor)"
    ranks = saved_ranks = (2,)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype), ((), torch.int32)]

    def attempt(self, flags: int, A: Tensor) -> Tensors:
        n = A.shape[-1]
        if owns(n, n) and (backend := native.backend_for(A)):
            X, _, _, info = native.run(backend, "inv", flags, A)
            return X, info
        return by_aten(torch.linalg.inv_ex, A)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs[:1]

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        (X,) = call.saved
        return (spare_unused(-mm(H(X), gX, H(X)), (gX, 2)),)

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        (X,) = call.saved
        return (-mm(X, dA, X),)


SOLVE, _INV = _Solve(), _Inv()


def solve_quietly(A: Tensor, B: Tensor) -> Any:
    return SOLVE(A, B, *QUIET)[0]


def invert_quietly(A: Tensor) -> Any:
    return _INV(A, *QUIET)[0]


def _solve_system(run: Run, op: str, A: Tensor, B: Tensor, left: bool, caller: str, mode: int) -> Tensors:
    check_square(op, A)
    check_alike(op, "A", A, "B", B)
    vectors = B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1])
    if vectors:
        if not left:
            raise RuntimeError(
                f"{op}: B of shape {tuple(B.shape)} holds vectors, which left=False does not support; "
                "pass B.unsqueeze(-2)"
            )
        B = B.unsqueeze(-1)
    check_system(op, A, B, left)
    if not left:
        A, B = A.mT, B.mT

    # `info` describes A alone. Where B's batch is the larger, or is empty, A is checked by itself.
    batch = A.shape[:-2]
    own_info = None
    if B.ndim > 2 and B.shape[:-2] != batch:
        own_info = run(SOLVE, A.detach(), A.detach().narrow(-1, 0, 0), caller, mode)[1]
    X, info = run(SOLVE, A, B, caller, mode)
    X = X.squeeze(-1) if vectors else X if left else X.mT
    return X, info if own_info is None else own_info


@operator("linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor", ("A", "B"))
def _solve(run: Run, A: Tensor, B: Tensor, left: bool) -> Any:
    return _solve_system(run, "linalg.solve", A, B, left, "linalg.solve", PLAIN)[0]


@operator(
    "linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False)"
    " -> (Tensor result, Tensor info)",
    ("A", "B"),
)
def _solve_ex(run: Run, A: Tensor, B: Tensor, left: bool, check_errors: bool) -> Tensors:
    return _solve_system(run, "linalg.solve_ex", A, B, left, *ex_arguments("linalg.solve_ex", check_errors))


@operator("linalg_inv(Tensor A) -> Tensor")
def _inv(run: Run, A: Tensor) -> Any:
    check_square("linalg.inv", A)
    return run(_INV, A, "linalg.inv", PLAIN)[0]


@operator("linalg_inv_ex(Tensor A, *, bool check_errors=False) -> (Tensor inverse, Tensor info)")
def _inv_ex(run: Run, A: Tensor, check_errors: bool) -> Tensors:
    check_square("linalg.inv_ex", A)
    return run(_INV, A, *ex_arguments("linalg.inv_ex", check_errors))


def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Out = None) -> Tensor:
    """X with A X = B, or with X A = B if `left` is false. The batches broadcast.

    B holds vectors if it has one dimension or the shape `A.shape[:-1]`, and matrices otherwise.
    A singular matrix raises `LinAlgError`; a non-finite one gives NaN.
    """
    return deliver("linalg.solve", _solve(A, B, left), out)


def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False, out: Outs = None) -> Any:
    """`solve` that returns `(result, info)` instead of raising. `info` has A's batch shape."""
    return torch_types.linalg_solve_ex(
        deliver_all("linalg.solve_ex", _solve_ex(A, B, left, check_errors), out)
    )


def inv(A: Tensor, *, out: Out = None) -> Tensor:
    """The inverse. A singular matrix raises `LinAlgError`; a non-finite one gives NaN."""
    return deliver("linalg.inv", _inv(A), out)


def inv_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> Any:
    """`inv` that returns `(inverse, info)` instead of raising."""
    return torch_types.linalg_inv_ex(deliver_all("linalg.inv_ex", _inv_ex(A, check_errors), out))
