"""eig for the shapes that go to ATen, with our order and signs, and with the vectors repaired."""

import math

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .gaps import tie_tolerance
from .grading import Routine, can_widen, with_care_for
from .handover import one_by_one_on_failure
from .parts import diagonal, eye
from .precision import exact_product, widened
from .signs import orient

_BALANCING_STEPS = 200
_SPOILED_ULPS = 16  # in a vector's residual; LAPACK's tests allow 20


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


def _residuals(A: Tensor, L: Tensor, V: Tensor) -> Tensor:
    """Of each vector, in units of A's norm, which must be moderate."""
    lengths = V.abs().sum(-2) * A.abs().sum(-2).amax(-1, keepdim=True)
    return (exact_product(A.to(V.dtype), V) - V * L.unsqueeze(-2)).abs().sum(-2) / lengths


def _repaired(A: Tensor, value: Tensor, x: Tensor, acceptable: float) -> Tensor:
    """The steps of csrc/algorithms/inverse_iteration.h, for one column in double precision."""
    LU, pivots, _ = torch.linalg.lu_factor_ex(A - value * eye(A, len(A)))
    diagonal(LU).masked_fill_(diagonal(LU) == 0, 2.0**-100)
    start, least = x, _residuals(A, value[None], x)
    for attempt in range(2):
        if attempt:
            start = torch.arange(2, len(A) + 2, device=A.device).sqrt().to(x.dtype).unsqueeze(1)
            start = torch.linalg.lu_solve(LU, pivots, start, adjoint=True)
        y = torch.linalg.lu_solve(LU, pivots, start / start.abs().max())
        y = y / y.abs().max()
        if least > acceptable and (achieved := _residuals(A, value[None], y)) < least:
            x, least = y / torch.linalg.vector_norm(y), achieved
    return x


def _repair_vectors(A: Tensor, L: Tensor, V: Tensor) -> None:
    """Replaces the vectors that LAPACK's balancing has spoiled. It scales only uneven rows and columns."""
    sizes = A.abs()
    rows, columns = sizes.sum(-1), sizes.sum(-2)
    if not (torch.maximum(rows, columns) > 2 * torch.minimum(rows, columns)).any():
        return
    largest, acceptable = sizes.amax((-2, -1), keepdim=True), _SPOILED_ULPS * torch.finfo(A.dtype).eps
    is_real, A, L = not A.is_complex(), A / largest, L / largest.squeeze(-1)
    spoiled = (_residuals(A, L, V) > acceptable) & ((L.imag >= 0) | (not is_real))
    for *index, j in spoiled.nonzero().tolist():
        matrix, value, vectors = A[tuple(index)], L[(*index, j)], V[tuple(index)]
        x = _repaired(widened(matrix.to(V.dtype)), widened(value), widened(vectors[:, j : j + 1]), acceptable)
        vectors[:, j : j + 1] = x
        if is_real and value.imag > 0:
            vectors[:, j + 1] = vectors[:, j].conj()


def large_eig(A: Tensor) -> Tensors:
    L, V, info = _solved(torch.linalg.eig, A)
    if can_widen(A):
        _repair_vectors(A, L, V)
    order = _order(L, not A.is_complex())
    V = V.mT.gather(-2, order.unsqueeze(-1).expand(V.shape)).mT
    return L.gather(-1, order), orient(V)[0], info


def large_eigvals(A: Tensor) -> Tensors:
    L, info = _solved(lambda A: (torch.linalg.eigvals(A),), A)
    return L.gather(-1, _order(L, not A.is_complex())), info
