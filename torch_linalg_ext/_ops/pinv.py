"""The pseudoinverse."""

import numbers
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native, private
from .._dispatch.autograd import Call
from .._dispatch.failure import MASKED, PLAIN, Fallible, ex_arguments
from .._dispatch.operator import Operator, Run
from .._dispatch.ownership import owns
from .._dispatch.primitive import Spec, Tensors
from .algebra import H, hermitian_part, mm, spare_unused
from .checks import (
    check_broadcast,
    check_matrix,
    check_square,
    checked_tolerance,
)
from .handover import by_aten, lower_hermitian, one_by_one_on_failure
from .results import Out, Outs, PinvEx, deliver, deliver_all

Tolerance = float | Tensor | None

_HERMITIAN = 1  # a flag of csrc/kernels/pinv.h


def _derivative(A: Tensor, X: Tensor, dA: Tensor) -> Any:
    """dX = -X dA X + X X^H dA^H (I - A X) + (I - X A) dA^H X^H X, for X = pinv(A) of constant rank (Golub
    and Pereyra, "The differentiation of pseudo-inverses...", 1973). No product is larger than A."""
    if A.shape[-2] < A.shape[-1]:
        return _derivative(A.mT, X.mT, dA.mT).mT
    P = mm(X, dA)
    off_range = H(dA) - mm(H(dA), A, X)
    null = H(P) - mm(X, A, H(P))
    return mm(X, H(X), off_range) + mm(null - P, X)


class _Pinv(Fallible):
    schema = (
        "_linalg_pinv(Tensor A, Tensor atol, Tensor rtol, bool hermitian, str caller, int mode)"
        " -> (Tensor, Tensor)"
    )
    ranks = (2, 0, 0)
    output_ranks = (2,)
    saved_ranks = (2, 2)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [((A.shape[-1], A.shape[-2]), A.dtype), ((), torch.int32)]

    def attempt(self, flags: int, A: Tensor, atol: Tensor, rtol: Tensor, hermitian: bool) -> Tensors:
        if owns(*A.shape[-2:]) and (backend := native.backend_for(A)):
            X, _, _, info = native.run(backend, "pinv", flags | _HERMITIAN * hermitian, A, atol, rtol)
            return X, info

        def pinv(A: Tensor, atol: Tensor, rtol: Tensor) -> Tensors:
            with private.disable_autocast():
                return (torch.linalg.pinv(A, atol=atol, rtol=rtol, hermitian=hermitian),)

        A = A.expand(*self.batch_shape((A, atol, rtol)), *A.shape[-2:])
        read = lower_hermitian if hermitian else None
        return by_aten(lambda A: one_by_one_on_failure(pinv, A, atol, rtol), A, read)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], outputs[0]

    def jvp(self, call: Call, dA: Tensor, *_: None) -> Tensors:
        A, X = call.saved
        if call.options[0]:
            A, dA = _mirrored(A), hermitian_part(dA)
        return (_derivative(A, X, dA),)

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        A, X = call.saved
        hermitian = call.options[0]
        gA = hermitian_part(_derivative(_mirrored(A), X, gX)) if hermitian else _derivative(H(A), H(X), gX)
        return (spare_unused(gA, (gX, 2)),)


def _mirrored(A: Tensor) -> Tensor:
    """The Hermitian matrix that A's lower triangle stands for, differentiated as A's Hermitian part."""
    below = torch.ones(A.shape[-2:], dtype=torch.bool, device=A.device).tril()
    fixed = A.detach()
    change = torch.where(fixed.isfinite(), A - fixed, 0)
    return hermitian_part(torch.where(below, fixed, H(fixed)) + change)


_PINV = _Pinv()


def _tolerance(op: str, A: Tensor, name: str, value: float | Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=A.dtype.to_real(), device=A.device)
    tolerance = checked_tolerance(op, "A", A, name, value, A.dtype.to_real())
    check_broadcast(op, "batch shapes", **{"A": A.shape[:-2], name: value.shape})
    return tolerance


def _invert(
    run: Run, op: str, A: Tensor, atol: Tolerance, rtol: Tolerance, hermitian: bool, caller: str, mode: int
) -> Tensors:
    (check_square if hermitian else check_matrix)(op, A)
    absolute = _tolerance(op, A, "atol", 0.0 if atol is None else atol)
    if rtol is None:  # as in torch: rounding's level, unless atol is given and positive
        rounding = torch.finfo(A.dtype).eps * torch.sym_max(A.shape[-2], A.shape[-1])
        rtol = rounding if atol is None else (absolute <= 0).to(absolute.dtype) * rounding
    relative = _tolerance(op, A, "rtol", rtol)
    if absolute.ndim > 0 and relative.ndim > 0:
        check_broadcast(op, "shapes", atol=absolute.shape, rtol=relative.shape)
    X, info = run(_PINV, A, absolute, relative, hermitian, caller, mode)
    if mode == MASKED and X.shape[:-2] != A.shape[:-2]:  # `info` describes A alone
        zero = _tolerance(op, A, "atol", 0.0)
        _, info = run(_PINV, A.detach(), zero, zero, hermitian, caller, mode)
    return X, info


def _define(overload: str, parameters: str, ex: bool) -> Operator:
    """One of ATen's four overloads. Those with `rcond` take it as `rtol`."""
    op = "linalg.pinv_ex" if ex else "linalg.pinv"
    has_rcond = "rcond" in parameters

    def body(run: Run, A: Tensor, *args: Any) -> Any:
        args = (None, *args) if has_rcond else args
        atol, rtol, hermitian, *check_errors = args
        if ex:
            return _invert(run, op, A, atol, rtol, hermitian, *ex_arguments(op, *check_errors))
        return _invert(run, op, A, atol, rtol, hermitian, op, PLAIN)[0]

    signature = f"{op.replace('.', '_')}{overload}(Tensor self, {parameters}, bool hermitian=False"
    if ex:
        signature += f"{', *' * has_rcond}, bool check_errors=False"
    return Operator(f"{signature}) -> {'(Tensor result, Tensor info)' if ex else 'Tensor'}", body, ("A",))


# A call takes the first overload that fits, and a tensor of one element would pass for a float.
_OVERLOADS = {
    ".atol_rtol_tensor": "*, Tensor? atol=None, Tensor? rtol=None",
    ".atol_rtol_float": "*, float? atol=None, float? rtol=None",
    ".rcond_tensor": "Tensor rcond",
    "": "float rcond",
}
_PLAIN_OPS = {name: _define(name, parameters, ex=False) for name, parameters in _OVERLOADS.items()}
_EX_OPS = {name: _define(name, parameters, ex=True) for name, parameters in _OVERLOADS.items()}


def _call(
    ops: dict[str, Operator], A: Tensor, rcond: Tolerance, atol: Tolerance, rtol: Tolerance, *options: bool
) -> Any:
    if rcond is not None:
        if atol is not None or rtol is not None:
            raise TypeError(f"{ops[''].name}: give either rcond, or atol and rtol, but not both")
        rtol = rcond
    if not isinstance(atol, Tensor) and not isinstance(rtol, Tensor):
        return ops[".atol_rtol_float"](A, atol, rtol, *options)
    device = getattr(A, "device", None)  # the op checks A's type
    atol, rtol = (
        torch.full((), float(x), dtype=torch.float64, device=device) if isinstance(x, numbers.Real) else x
        for x in (atol, rtol)
    )
    return ops[".atol_rtol_tensor"](A, atol, rtol, *options)


def pinv(
    input: Tensor,
    rcond: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    out: Out = None,
) -> Tensor:
    """The pseudoinverse. Singular values at or below max(atol, rtol * the largest) count as zero.

    The tolerances are numbers, or tensors that broadcast with the batch; `rcond` is another name for
    `rtol`. `atol` defaults to 0, and `rtol` to max(m, n) ulp, or to 0 where `atol` is positive. With
    `hermitian`, only the lower triangle is read. A non-finite matrix raises `LinAlgError`.
    """
    return deliver("linalg.pinv", _call(_PLAIN_OPS, input, rcond, atol, rtol, hermitian), out)


def pinv_ex(
    input: Tensor,
    rcond: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    check_errors: bool = False,
    out: Outs = None,
) -> PinvEx:
    """`pinv` that returns `(result, info)` instead of raising."""
    results = _call(_EX_OPS, input, rcond, atol, rtol, hermitian, check_errors)
    return PinvEx(*deliver_all("linalg.pinv_ex", results, out))
