"""svd, svdvals and pinv."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .. import accuracy
from .entry import (
    Case,
    ExtOpInfo,
    Wrong,
    conjugate,
    ex_form,
    from_triangle,
    hermitian_input,
    matrix_errors,
    non_finite_errors,
    pivot_phase,
    projector,
    rectangular_cases,
)
from .operands import Array, adjoint, general, indefinite, literal, ones, tolerance
from .traits import Traits


def _svd(A: Array, full_matrices: bool = True, driver: str | None = None) -> tuple[Array, Array, Array]:
    U, S, Vh = np.linalg.svd(A, full_matrices)
    k = S.shape[-1]
    phase = pivot_phase(adjoint(Vh))
    U[..., :k] /= phase[..., :k]
    return U, S, Vh * phase.mT


def _split(
    U: torch.Tensor, S: torch.Tensor, Vh: torch.Tensor, *info: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """A determines only the span of the vectors that complete U or V."""
    k = S.shape[-1]
    spans = (projector(vectors[..., k:]) for vectors in (U, Vh.mT) if vectors.shape[-1] > k)
    return U[..., :k], S, Vh[..., :k, :], *spans, *info


def _phase_free(op: Callable[..., Any], A: torch.Tensor, **kwargs: object) -> tuple[torch.Tensor, ...]:
    U, S, Vh, *spans = _split(*op(A, **kwargs))
    anchor = Vh.sum(-1, keepdim=True)
    return U * anchor.mT, S, Vh * conjugate(anchor), *spans


def _pinv(
    A: Array,
    rcond: float | Array | None = None,
    hermitian: bool = False,
    atol: float | Array | None = None,
    rtol: float | Array | None = None,
) -> Array:
    rtol = rtol if rcond is None else rcond
    atol = np.asarray(0.0 if atol is None else atol)
    if rtol is None:
        rtol = np.where(atol > 0, 0, np.finfo(A.dtype).eps * max(A.shape[-2:]))
    U, S, Vh = np.linalg.svd(from_triangle(A) if hermitian else A, full_matrices=False)
    kept = np.maximum(atol, rtol * S.max(-1, initial=0))[..., None] < S
    return np.asarray(adjoint(Vh) * (kept / np.where(kept, S, 1))[..., None, :] @ adjoint(U))


def _pinv_overload(kwargs: Mapping[str, object]) -> str:
    has_tensor = any(isinstance(value, torch.Tensor) for value in kwargs.values())
    if "rcond" in kwargs:
        return "rcond_tensor" if has_tensor else "default"
    return "atol_rtol_tensor" if has_tensor else "atol_rtol_float"


def _pinv_input(op: Callable[..., Any], A: torch.Tensor, **kwargs: object) -> Any:
    return hermitian_input(op, A, **kwargs) if kwargs.get("hermitian") else op(A, **kwargs)


_SVD = ExtOpInfo(
    "linalg.svd",
    traits=Traits(
        "general",
        options={"full_matrices": False},
        tall=True,
        wide=True,
        ratio=accuracy.svd_ratio,
        limit=accuracy.LIMITS["svd"],
        phase_free=((0, -2), (2, -1)),
    ),
    ref=_svd,
    cases=[
        *rectangular_cases(general, full_matrices=False),
        *(Case(general(*shape)).small() for shape in [(4, 2), (2, 4)]),
        *(
            Case(general(*shape), full_matrices=True)
            for shape in [(3, 3), (19, 5, 3), (8, 9), (0, 3), (3, 0), (0, 3, 2), (3, 40), (35, 33)]
        ),
        Case(general(3, 3), driver="gesvd"),
    ],
    errors=[*matrix_errors(), *non_finite_errors()],
    fields=("U", "S", "Vh"),
    comparable=_split,
    gradcheck_wrapper=_phase_free,
)

# The singular values of a sample of order 3 are near 1/2, 1 and 2, so these tolerances drop none, one, two or
# all of them. The derivative assumes that what is dropped is zero, which finite differences do not.
_PINV = ExtOpInfo(
    "linalg.pinv",
    traits=Traits("general", tall=True, wide=True, ratio=accuracy.pinv_ratio, limit=accuracy.LIMITS["pinv"]),
    ref=_pinv,
    cases=[
        *rectangular_cases(general),
        Case(indefinite(3, 3), hermitian=True).small(),
        *(Case(indefinite(*shape), hermitian=True) for shape in [(19, 4, 4), (0, 0), (33, 33)]),
        Case(general(2, 3, 2), atol=tolerance([0.1, 0.2]), rtol=tolerance(0.1)).small(),
        Case(general(3, 3), rcond=0.1),
        Case(general(2, 3, 3), rcond=tolerance([0.1, 0])),
        Case(literal([[1, 0, 0], [0, 0, 0]])).not_smooth(),
        Case(literal(np.zeros((3, 2)))).not_smooth(),
        Case(general(19, 3, 3), rcond=0.35).not_smooth(),
        Case(general(19, 4, 3), atol=1.4).not_smooth(),
        Case(general(3, 4), atol=0.7, rtol=0.7).not_smooth(),
        Case(general(3, 3, 3), rcond=tolerance([0.1, 0.35, 0.7])).not_smooth(),
        Case(general(2, 4, 3, 3), atol=tolerance([0, 0.7, 1.4, 3])).not_smooth(),
        Case(general(2, 2, 3, 3), atol=tolerance([0, 0.7]), rtol=tolerance([[0.0], [0.7]])).not_smooth(),
        Case(indefinite(19, 3, 3), rtol=0.35, hermitian=True).not_smooth(),
        Case(general(2, 400, 3), rtol=tolerance([0.35, 0.7])).not_smooth(),
    ],
    errors=[
        *matrix_errors(),
        Wrong(Case(ones(2, 3), hermitian=True), r"\bA\b.*square"),
        Wrong(Case(ones(3, 3), atol=ones().to(torch.complex64)), "atol"),
        Wrong(Case(ones(2, 3, 3), rtol=tolerance([0, 0, 0])), "rtol"),
        *non_finite_errors(),
    ],
    overload=_pinv_overload,
    gradcheck_wrapper=_pinv_input,
)

_SVDVALS = ExtOpInfo(
    "linalg.svdvals",
    traits=Traits("general", tall=True, wide=True),
    ref=lambda A, driver=None: _svd(A, full_matrices=False)[1],
    cases=[*rectangular_cases(general), Case(general(3, 3), driver="gesvd")],
    errors=_SVD.errors,
)

ENTRIES = [
    _SVD,
    # With no phase check in the way, the derivatives are checked on the vectors as returned.
    ex_form(_SVD, gradcheck_wrapper=lambda op, A, **kwargs: _split(*op(A, **kwargs))),
    _SVDVALS,
    ex_form(_SVDVALS, ["S"]),
    _PINV,
    ex_form(_PINV, ["result"]),
]
