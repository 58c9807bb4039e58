"""eig for the shapes that go to ATen, with our order and signs."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .._formulas import spectrum
from .handover import one_by_one_on_failure


def _tamed(A: Tensor) -> Tensor:
    """A without the entries whose squares underflow beside the largest one's. They are far below the
    backward error, and can crash LAPACK's iteration."""
    if A.numel() == 0:
        return A
    sizes = A.abs()
    negligible = sizes.amax((-2, -1), keepdim=True) * torch.finfo(A.dtype).tiny ** 0.5
    return torch.where(sizes < negligible, 0, A)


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
    tolerance = spectrum.tie_tolerance(L)
    parts, order = L.real.sort(stable=True)
    # Usually the only ties are a real matrix's pairs, which LAPACK returns in our order.
    if (parts.diff() <= tolerance).sum() == ((L.imag > 0).sum() if real else 0):
        return order
    by_real = _clusters(L.real, torch.zeros_like(L.real), tolerance)
    by_size = _clusters(L.imag.abs(), by_real, tolerance)
    return _sorted_by(L.real, by_size if real else 2 * by_size + (L.imag < -tolerance))


def large_eig(A: Tensor) -> Tensors:
    L, V, info = one_by_one_on_failure(torch.linalg.eig, _tamed(A))
    order = _order(L, not A.is_complex())
    V = V.mT.gather(-2, order.unsqueeze(-1).expand(V.shape)).mT
    return L.gather(-1, order), spectrum.orient(V)[0], info


def large_eigvals(A: Tensor) -> Tensors:
    L, info = one_by_one_on_failure(lambda A: (torch.linalg.eigvals(A),), _tamed(A))
    return L.gather(-1, _order(L, not A.is_complex())), info
