"""eig for the shapes that go to ATen, with our order and signs."""

import math

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .._formulas import spectrum
from .._formulas.ties import tie_tolerance
from .grading import Routine, can_widen, with_care_for
from .handover import one_by_one_on_failure

_BALANCING_STEPS = 200


def _negligible(logarithms: Tensor, dtype: torch.dtype) -> Tensor:
    """Which entries, given by their logarithms, have squares that underflow beside the largest one's."""
    return logarithms < logarithms.amax((-2, -1), keepdim=True) + math.log2(torch.finfo(dtype).tiny) / 2


def _balanced(logarithms: Tensor) -> Tensor:
    """The same after a diagonal similarity that gives each row about the largest entry of its column."""
    for _ in range(_BALANCING_STEPS):
        # Half of the step that would do it, because all rows move at once.
        steps = ((logarithms.amax(-1) - logarithms.amax(-2)) / 4).nan_to_num(0, 0, 0)
        if steps.abs().max() < 0.5:
            break
        logarithms = logarithms + steps.unsqueeze(-2) - steps.unsqueeze(-1)
    return logarithms


def _tamed(A: Tensor) -> Tensor:
    """A without the entries off the diagonal that are negligible both before and after balancing."""
    logarithms = A.abs().log2()
    negligible = _negligible(logarithms, A.dtype) & _negligible(_balanced(logarithms), A.dtype)
    return torch.where(negligible & ~torch.eye(A.shape[-1], dtype=torch.bool, device=A.device), 0, A)


def _solved(routine: Routine, A: Tensor) -> Tensors:
    """Entries whose squares underflow beside the largest one's can crash LAPACK's iteration. No entry of a
    single-precision matrix is that small in double precision."""
    if not can_widen(A):
        return one_by_one_on_failure(routine, A)

    def guarded(A: Tensor) -> Tensors:
        sizes = A.abs()
        tiny = sizes < sizes.amax((-2, -1), keepdim=True) * torch.finfo(A.dtype).tiny ** 0.5
        wild = (tiny & (sizes > 0)).flatten(-2).any(-1)
        return with_care_for(wild, lambda A: routine(_tamed(A)), routine, A)

    return one_by_one_on_failure(guarded, A)


def _sorted_by(*keys: Tensor) -> Tensor:
    """The indices of a stable sort, with the last key the most significant."""
    order = keys[0].argsort(stable=True)
    for key in keys[1:]:
        order = order.gather(-1, key.gather(-1, order).argsort(stable=True))
    return order


def _clusters(key: Tensor, within: Tensor, tolerance: Tensor) -> Tensor:
    """Numbers the chains of tied keys within each earlier cluster, in ascending order."""
    order = _sorted_by(key, within)
    key, within = key.gather(-1, order), within.gather(-1, order)
    starts = (key.diff(prepend=key[..., :1]) > tolerance) | (within.diff(prepend=within[..., :1]) != 0)
    return torch.empty_like(order).scatter_(-1, order, starts.cumsum(-1))


def _order(L: Tensor, real: bool) -> Tensor:
    """The order of csrc/algorithms/eigenvalue_order.h."""
    tolerance = tie_tolerance(L)
    parts, order = L.real.sort(stable=True)
    # Usually the only ties are a real matrix's pairs, which LAPACK returns in our order.
    if (parts.diff() <= tolerance).sum() == ((L.imag > 0).sum() if real else 0):
        return order
    by_real = _clusters(L.real, torch.zeros_like(L.real), tolerance)
    by_size = _clusters(L.imag.abs(), by_real, tolerance)
    return _sorted_by(L.real, by_size if real else 2 * by_size + (L.imag < -tolerance))


def large_eig(A: Tensor) -> Tensors:
    L, V, info = _solved(torch.linalg.eig, A)
    order = _order(L, not A.is_complex())
    V = V.mT.gather(-2, order.unsqueeze(-1).expand(V.shape)).mT
    return L.gather(-1, order), spectrum.orient(V)[0], info


def large_eigvals(A: Tensor) -> Tensors:
    L, info = _solved(lambda A: (torch.linalg.eigvals(A),), A)
    return L.gather(-1, _order(L, not A.is_complex())), info
