"""A user's own function of Hermitian matrices. This file samples it, for spectral_map.py."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch.checks import check_square
from .._dispatch.direct import WATCHED
from .._dispatch.failure import MASKED, PLAIN, QUIET, Policy
from .._dispatch.inspection import are_unwatched, way_of
from .._dispatch.kernel import Tensors
from .._dispatch.operator import in_float32
from .._dispatch.primitive import on_batches
from .._fallbacks.gaps import tie_tolerance
from .._formulas.congruence import congruence
from .._formulas.sampled_function import Function, SampledFunction, jet, plain_jet, slope
from .eigh import EIGH
from .spectral_map import SPECTRAL_MAP, is_finite
from .sylvester import ResultEx

# Where an _ex form looks for a point of fn's domain, to stand in for an eigenvalue outside it.
_STAND_INS = (0.5, 2.0**-10, 2.0**10, -0.5, -(2.0**10))


def _checked(op: str, fn: Function) -> Function:
    def evaluate(x: Tensor) -> Tensor:
        y = fn(x.clone())  # fn may work in place
        if not isinstance(y, Tensor):
            raise TypeError(f"{op}: fn must return a tensor, but returned {type(y).__name__}")
        if y.shape != x.shape or not y.is_floating_point():
            raise RuntimeError(
                f"{op}: fn must be elementwise and real, but for {x.dtype} of shape {tuple(x.shape)} "
                f"it returned {y.dtype} of shape {tuple(y.shape)}"
            )
        return y.to(x.dtype)

    return evaluate


def _apply_plainly(A: Tensor, fn: Function, policy: Policy) -> Tensors | None:
    """The short way, for plain tensors outside any transform. None if an eigenvalue needs mending."""
    L, V, status = EIGH.compute(A, *QUIET) if are_unwatched(A) else EIGH.recorded(A, *QUIET)
    if status is not None and status.any():
        return None
    fixed, V, status = L.detach(), V.detach(), A.new_zeros(A.shape[:-2], dtype=torch.int32)
    values = fn(fixed)
    if not is_finite(values):
        return None
    if are_unwatched(A, values):
        return congruence(V, values), status
    moving = plain_jet(fn, L)
    if not is_finite(moving[1]):
        return None
    derivatives = plain_jet(fn, fixed)[1:] if values.requires_grad else [x.detach() for x in moving[1:]]
    weights = SampledFunction(fixed, values, *derivatives).first()
    return SPECTRAL_MAP.recorded(A, values, weights, V, torch.stack((L, *moving), -2), status, *policy)


def _is_regular(fn: Function, x: Tensor) -> Tensor:
    return fn(x).isfinite() & slope(fn, x).isfinite()


def _stand_in(fn: Function, L: Tensor) -> Tensor:
    """A point at which fn is regular, for each eigenvalue."""
    points = torch.stack([torch.full_like(L, x) for x in _STAND_INS])
    chosen = points[0]
    for point, regular in zip(points.unbind(), _is_regular(fn, points).unbind(), strict=True):
        chosen = torch.where(regular, point, chosen)
    return chosen


def _apply(A: Tensor, fn: Function, policy: Policy) -> Tensors:
    is_plain = not torch.compiler.is_compiling() and A.is_cpu and way_of(A) != WATCHED
    if is_plain and (outputs := _apply_plainly(A, fn, policy)):
        return outputs
    L, V, status = EIGH(A, *QUIET)
    if status is None:
        status = A.new_zeros(A.shape[:-2], dtype=torch.int32)

    # An eigenvalue that is zero up to rounding, where fn or its slope is not finite, is held at zero: this is
    # the square root on a singular matrix. fn is differentiated at another point in its place, and likewise
    # for a failed matrix of an _ex form, so that no NaN reaches the gradients of fn's parameters.
    fixed, tolerance = L.detach(), tie_tolerance(L)
    irregular = ~_is_regular(fn, fixed)
    held = irregular & (fixed.abs() <= tolerance)
    given = fn(torch.where(held, 0, fixed)).detach()
    if policy[1] == MASKED:
        failed = (status != 0) | ~given.isfinite().all(-1)
        replaced, stand_in = held | failed.unsqueeze(-1), _stand_in(fn, fixed)
    else:
        replaced, stand_in = held, torch.where(tolerance > 0, tolerance, 1)

    def sampled(L: Tensor) -> Any:
        values, *derivatives = jet(fn, torch.where(replaced, stand_in, L))
        slopes, curvatures = (torch.where(replaced, 0, x) for x in derivatives)
        return torch.where(held, 0, L), (torch.where(replaced, given, values), slopes, curvatures)

    (fixed, still), (L, moving) = sampled(fixed), sampled(L)
    weights = SampledFunction(fixed, *still).first()
    return SPECTRAL_MAP(A, still[0], weights, V.detach(), torch.stack((L, *moving), -2), status, *policy)


def _run(op: str, A: Tensor, fn: Function, policy: Policy) -> Any:
    if not isinstance(A, Tensor):
        raise TypeError(f"{op}: A must be Tensor, but got {type(A).__name__}")
    if not callable(fn):
        raise TypeError(f"{op}: fn must be callable, but got {type(fn).__name__}")

    def checked(A: Tensor) -> Any:
        check_square(op, A)
        return on_batches(lambda A: tuple(_apply(A, _checked(op, fn), policy)), (2,), A)

    return in_float32(op, checked, A=A)


def apply_spectral(A: Tensor, fn: Function) -> Tensor:
    """V fn(L) V^H for Hermitian matrices A = V L V^H, of which the lower triangle is read.

    `fn` maps a real tensor of any shape elementwise, with differentiable torch operations. Tensors that it
    closes over get gradients. An eigenvalue at which it is not finite raises `LinAlgError`. First and second
    derivatives are exact at repeated eigenvalues; near them their errors peak at about ulp^(4/5) and
    ulp^(2/3).
    """
    result: Tensor = _run("linalg.apply_spectral", A, fn, ("linalg.apply_spectral", PLAIN))[0]
    return result


def apply_spectral_ex(A: Tensor, fn: Function, *, check_errors: bool = False) -> ResultEx:
    """`apply_spectral` that returns `(result, info)` instead of raising."""
    op = "linalg.apply_spectral_ex"
    return ResultEx(*_run(op, A, fn, (op if check_errors else "", MASKED)))
