"""Finds the equations that are singular although their Schur forms do not show it.

An eigenvalue of a matrix that is far from normal is off by many ulps, and so is a pivot that should be zero.
The solution is then huge, but so are some right ones. One step of refinement in extra precision tells them
apart: it estimates the solution's error, which for a singular equation is the whole of it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch.failure import INFO_OUTSIDE_DOMAIN
from .._dispatch.kernel import OMIT_CLEAN_INFO, Kernel, Tensors
from .._dispatch.shapes import per_matrix
from .._fallbacks import schur_factor
from .._fallbacks.handover import nan_of
from .._fallbacks.precision import split_product, widened
from .algebra import H, diagonal, mm
from .schur import Form, fragile_forms, is_from_double

Options = tuple[bool, bool, bool]  # discrete, lower_a, lower_b

_TRIANGULAR, _GROWTH = Kernel("schur_sylvester"), Kernel("schur_growth")
_SUSPECT_ULPS = 256  # as in that kernel
_WORST_ERROR = 0.25


def flags_of(options: Options) -> int:
    return sum(bit for bit, on in zip(_TRIANGULAR.bits.values(), options, strict=True) if on)


def solve_triangular(Ta: Tensor, Tb: Tensor, C: Tensor, options: Options, flags: int = 0) -> Tensors:
    return _TRIANGULAR(flags | flags_of(options), Ta, Tb, C) or schur_factor.sylvester(Ta, Tb, C, *options)


def _probe(Ta: Tensor, Tb: Tensor, discrete: bool) -> Tensor:
    """The right-hand side of csrc/kernels/schur_growth.h."""
    a, b = (T.abs().amax((-2, -1), keepdim=True) for T in (Ta, Tb))
    i, j = (torch.arange(T.shape[-1], device=T.device) for T in (Ta, Tb))
    pattern = 1 + 1 / (2 + i[:, None] + 3 * j) - (i[:, None] + j) % 3 + ((i[:, None] + 2 * j) % 4 - 1.4) * 1j
    return ((a * b).clamp(min=1) if discrete else torch.maximum(a, b)) * pattern.to(Ta.dtype)


def residual(A: Tensor, B: Tensor, C: Tensor, X: Tensor, discrete: bool) -> Any:
    return C - X + mm(A, X, B) if discrete else C - mm(A, X) - mm(X, B)


def long_residual(A: Tensor, B: Tensor, C: Tensor, X: Tensor, discrete: bool) -> Any:
    """In extra precision."""
    A, B = A.to(X.dtype), B.to(X.dtype)
    if X.dtype.to_real() == torch.float32:
        return residual(widened(A), widened(B), widened(C), widened(X), discrete).to(X.dtype)
    left, left_tail = split_product(A, X)
    right, right_tail = split_product(left if discrete else X, B)
    if discrete:
        return (right - X) + (right_tail + mm(left_tail, B)) + C
    return C - (left + right) - (left_tail + right_tail)


def residual_of(A: Tensor, form: Form) -> Any:
    """What must be added to T to make the form exact."""
    return mm(H(form.W), long_residual(A, -form.T, torch.zeros_like(form.V), form.V, False))


def _has_lost_a_pivot(A: Tensor, form: Form, other: Form) -> Tensor | bool:
    """A tiny eigenvalue that came out far too large stalls a refinement, whose steps then look small."""
    fragile = None if is_from_double(A) else fragile_forms(A, form.T, torch.finfo(A.dtype).eps)
    if fragile is None:
        return False
    pivots = (diagonal(form.T).unsqueeze(-1) + diagonal(other.T).unsqueeze(-2)).abs().amin(-1)
    return fragile & (diagonal(residual_of(A, form)).abs() > _WORST_ERROR * pivots).any(-1)


def _has_no_digit(A: Tensor, B: Tensor, *forms: Tensor, options: Options) -> Tensor:
    a, b = Form(*forms[:3]), Form(*forms[3:])
    probe = _probe(a.T, b.T, options[0])
    Y, _ = solve_triangular(a.T, b.T, probe, options)
    rest = long_residual(A, B, mm(a.V, probe, H(b.W)), mm(a.V, Y, H(b.W)), options[0])
    error, _ = solve_triangular(a.T, b.T, mm(H(a.W), rest, b.V), options)
    lost = error.abs().amax((-2, -1)) > _WORST_ERROR * Y.abs().amax((-2, -1))
    return lost if options[0] else lost | _has_lost_a_pivot(A, a, b) | _has_lost_a_pivot(B, b, a)


def refusing_singular(
    outputs: Tensors,
    A: Tensor,
    B: Tensor,
    a: Form,
    b: Form,
    options: Options,
    may_wait: bool,
    mended: Callable[[Tensor, Any, Tensor], Tensors] = lambda X, info, _: (X, info),
) -> Tensors:
    """X and `info`, with a failure where the equation of A and B is singular. A GPU that `may_wait` is asked
    whether any is suspect; otherwise it checks them all. If it is known that there are some,
    `mended` gets the outputs and the mask of the suspects, and returns better outputs."""
    X, info = outputs
    if X.numel() == 0:
        return X, info
    if not (growth := _GROWTH(flags_of(options) | OMIT_CLEAN_INFO, a.T, b.T)):
        Y, _ = solve_triangular(a.T, b.T, _probe(a.T, b.T, options[0]), options)
        singular = Y.abs().amax((-2, -1)) > 1 / (_SUSPECT_ULPS * torch.finfo(Y.dtype).eps)
    elif growth[-1] is None:
        return X, info
    else:
        singular = growth[-1] != 0
    if not (X.is_cpu or may_wait):
        singular = singular & _has_no_digit(A, B, *a, *b, options=options)
    elif singular.any():
        X, info = mended(X, info, singular)
        suspects = [x.expand(*singular.shape, -1, -1)[singular] for x in (A, B, *a, *b)]
        singular = singular.masked_scatter(singular, _has_no_digit(*suspects, options=options))
    else:
        return X, info
    code = (singular.int() * INFO_OUTSIDE_DOMAIN).expand(X.shape[:-2])
    info = code.contiguous() if info is None else torch.where(info == 0, code, info)
    return X.masked_fill(per_matrix(singular, 2), nan_of(X)), info
