"""The pseudoinverse."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.checks import check_broadcast, check_matrix, check_square, checked_tolerance
from .._dispatch.failure import MASKED, Policy
from .._dispatch.kernel import Tensors
from .._dispatch.operator import Operator, Run, fallible_operator
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .pseudoinverse import PINV, TRUNCATED_PINV, exceeds_rounding

Tolerance = float | Tensor | None


def _tolerance(op: str, A: Tensor, name: str, value: float | Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=A.dtype.to_real(), device=A.device)
    tolerance = checked_tolerance(op, "A", A, name, value, A.dtype.to_real())
    check_broadcast(op, "batch shapes", **{"A": A.shape[:-2], name: value.shape})
    return tolerance


def tolerances(op: str, A: Tensor, atol: Tolerance, rtol: Tolerance) -> tuple[Tensor, Tensor]:
    """The absolute and the relative cut-off for A's singular values, with torch's defaults."""
    absolute = _tolerance(op, A, "atol", 0.0 if atol is None else atol)
    if rtol is None:  # as in torch: rounding's level, unless atol is given and positive
        rounding = torch.finfo(A.dtype).eps * torch.sym_max(A.shape[-2], A.shape[-1])
        rtol = rounding if atol is None else (absolute <= 0).to(absolute.dtype) * rounding
    relative = _tolerance(op, A, "rtol", rtol)
    if absolute.ndim > 0 and relative.ndim > 0:
        check_broadcast(op, "shapes", atol=absolute.shape, rtol=relative.shape)
    return absolute, relative


def _invert(
    run: Run, op: str, policy: Policy, A: Tensor, atol: Tolerance, rtol: Tolerance, hermitian: bool
) -> Tensors:
    (check_square if hermitian else check_matrix)(op, A)
    truncates = isinstance(atol, Tensor) or atol or isinstance(rtol, Tensor) or exceeds_rounding(A, rtol or 0)
    X, info = run(
        TRUNCATED_PINV if truncates else PINV, A, *tolerances(op, A, atol, rtol), hermitian, *policy
    )
    if policy[1] == MASKED and X.shape[:-2] != A.shape[:-2]:  # `info` describes A alone
        zero = _tolerance(op, A, "atol", 0.0)
        _, info = run(PINV, A.detach(), zero, zero, hermitian, *policy)
    return X, info


def _invert_by_rcond(
    run: Run, op: str, policy: Policy, A: Tensor, rcond: Tolerance, hermitian: bool
) -> Tensors:
    return _invert(run, op, policy, A, None, rcond, hermitian)


# A call takes the first overload that fits, and a tensor of one element would pass for a float.
_OVERLOADS = {
    ".atol_rtol_tensor": "*, Tensor? atol=None, Tensor? rtol=None",
    ".atol_rtol_float": "*, float? atol=None, float? rtol=None",
    ".rcond_tensor": "Tensor rcond",
    "": "float rcond",
}
_PLAIN_OPS: dict[str, Operator] = {}
_EX_OPS: dict[str, Operator] = {}
for _name, _parameters in _OVERLOADS.items():
    _PLAIN_OPS[_name], _EX_OPS[_name] = fallible_operator(
        f"linalg_pinv{_name}(Tensor self, {_parameters}, bool hermitian=False) -> Tensor result",
        _invert_by_rcond if "rcond" in _parameters else _invert,
    )


def _call(
    ops: dict[str, Operator], A: Tensor, rcond: Tolerance, atol: Tolerance, rtol: Tolerance, *options: bool
) -> Any:
    if rcond is not None:
        if atol is not None or rtol is not None:
            raise TypeError(f"{ops[''].name}: give either rcond, or atol and rtol, but not both")
        rtol = rcond
    return call_with_tolerances(ops, A, atol, rtol, *options)


def call_with_tolerances(
    ops: dict[str, Operator], A: Tensor, atol: Tolerance, rtol: Tolerance, *options: bool
) -> Any:
    """Calls the overload that takes the tolerances as numbers, or the one that takes tensors."""
    if not isinstance(atol, Tensor) and not isinstance(rtol, Tensor):
        return ops[".atol_rtol_float"](A, atol, rtol, *options)
    device = getattr(A, "device", None)  # the op checks A's type
    atol, rtol = (
        torch.full((), float(x), dtype=torch.float64, device=device) if isinstance(x, numbers.Real) else x
        for x in (atol, rtol)
    )
    return ops[".atol_rtol_tensor"](A, atol, rtol, *options)


@result_type()
class PinvEx(NamedTuple):
    result: Tensor
    info: Tensor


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
    return deliver_as(PinvEx, "linalg.pinv_ex", results, out)


def _routed(name: str) -> None:
    @routes.alias(f"linalg_pinv{name}", level="above autograd")
    def body(run: Run, A: Tensor, *options: Any) -> Any:
        """Torch's ends with a product, whose dtype autocast chooses."""
        X, device = _PLAIN_OPS[name].body(run, A, *options), A.device.type
        is_cast = X.dtype == torch.float32 and torch.is_autocast_enabled(device)
        return X.to(torch.get_autocast_dtype(device)) if is_cast else X


for _name in _OVERLOADS:
    _routed(_name)


@routes.alias("pinverse")
def _pinverse(run: Run, A: Tensor, rcond: float) -> Any:
    return _PLAIN_OPS[""].body(run, A, rcond, False)
