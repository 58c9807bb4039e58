"""The Schur form of csrc/kernels/complex_schur.h for large matrices, from ATen's `eig`.

ATen has no Schur form, but a QR factorization of the eigenvectors gives Schur vectors. Those that come from
nearly dependent eigenvectors are wrong, which shows below the diagonal. So the leading columns that prove
right are kept, and the rest of the matrix is decomposed again. A few rounds are usual.
"""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .parts import diagonal, eye
from .small_eigenvalues import refine_small_eigenvalues

_BALANCING_SWEEPS, _ATTEMPTS = 100, 8


def _balancing(A: Tensor, floor: Tensor, widest: float) -> Tensor:
    """The powers of two of csrc/algorithms/norm_balance.h, as a column."""
    sizes, d = A.abs(), torch.ones_like(A.real[:, :1])
    diagonal(sizes).copy_(torch.maximum(floor, (sizes.sqrt() * sizes.sqrt().mT).amax(1)))
    for _ in range(_BALANCING_SWEEPS):
        scaled = sizes * (d.mT / d)
        # Half of the step that would balance a row, because all the rows move at once.
        steps = ((scaled.sum(1) / scaled.sum(0)).log2() / 4).nan_to_num(0, 0, 0)
        if steps.abs().max() < 0.25:
            break
        d = (d * steps.exp2().unsqueeze(1)).clamp(1 / widest, widest)
    return d.log2().round().exp2()


def _irreducible_blocks(A: Tensor) -> tuple[Tensor, list[int]]:
    """The order of the coordinates that makes A block triangular, and where those blocks end. Decomposed
    apart, a small one gets none of the rounding of a large one. Each is graded downwards, as in
    csrc/algorithms/graded_order.h."""
    reaches = (A != 0) | (eye(A, len(A)) != 0)
    while not (further := reaches.float() @ reaches.float() > 0).equal(reaches):
        reaches = further
    roots = A.abs().sqrt()
    sizes, by_size = (roots * roots.mT).amax(1).sort(descending=True, stable=True)
    by_size = by_size if 16 * sizes[-1] < sizes[0] else by_size.sort().values
    blocks = (reaches & reaches.mT).int().argmax(1) - len(A) * reaches.sum(1)
    keys, order = blocks[by_size].sort(stable=True)
    return by_size[order], keys.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()


def _turn(R: Tensor, Q: Tensor, part: slice, vectors: Tensor) -> None:
    """Changes that part of the coordinates to an orthonormal basis of the vectors, in their order."""
    turn = torch.linalg.qr(vectors).Q
    R[part, part.start :] = turn.mH @ R[part, part.start :]
    R[:, part] = R[:, part] @ turn
    Q[:, part] = Q[:, part] @ turn


def _deflate(R: Tensor, Q: Tensor, part: slice, tolerance: Tensor) -> int:
    """Brings at least one leading block of that part of R to Schur form. Returns how many columns it did."""
    block, generator = R[part, part], torch.Generator().manual_seed(0)
    if len(block) == 1:
        return 1
    for attempt in range(_ATTEMPTS):
        values, vectors = torch.linalg.eig(block)
        opens_pair = (values.imag > 0) & (not R.is_complex())
        if not R.is_complex():
            vectors = torch.where(values.imag < 0, vectors.imag, vectors.real)
        _turn(R, Q, part, vectors)
        stray = block.tril(-2) + (block.diagonal(-1) * ~opens_pair[:-1]).diag_embed(-1)
        right = (torch.linalg.vector_norm(stray, dim=0) <= tolerance * (attempt + 1)).cumprod(0).bool()
        if len(ends := (right & ~opens_pair).nonzero()):
            count = int(ends[-1]) + 1
            block[:, :count] -= stray[:, :count]
            return count
        # Only LAPACK's balancing can spoil the first vector, and in random coordinates it does little.
        _turn(R, Q, part, torch.randn(block.shape, dtype=R.dtype, device=R.device, generator=generator))
    raise torch.linalg.LinAlgError


def _triangularized(R: Tensor, Q: Tensor) -> tuple[Tensor, Tensor]:
    """The complex Schur form of a real one, with a rotation for each 2x2 block."""
    T, Q = R.to(torch.complex128), Q.to(torch.complex128)
    top = R.diagonal(-1).nonzero()
    if R.is_complex() or len(top) == 0:
        return T, Q
    pair = torch.cat([top, top + 1], 1)
    block = pair.unsqueeze(2), pair.unsqueeze(1)
    # Without its mean, a block's rounding is small beside the gap between its eigenvalues.
    mean = diagonal(R[block]).mean(-1, keepdim=True)
    centered = R[block] - mean.expand(-1, 2).diag_embed()
    values, vectors = torch.linalg.eig(centered)
    c, s = vectors[..., 0].unbind(1)
    rotations = torch.stack([c, -s.conj(), s, c.conj()], 1).view(-1, 2, 2)
    turn = eye(T, len(T))
    turn[block] = rotations
    T = turn.mH @ T @ turn
    T[block] = rotations.mH @ centered.to(T.dtype) @ rotations
    T[pair, pair] = values + mean
    return T.triu(), Q @ turn


def _decompose(A: Tensor, ulp: float, balanced: bool, floor: float, as_given: bool) -> Tensors:
    """T, V and W for one finite matrix in double precision, of which `ulp` is the accuracy."""
    scale = torch.frexp(A.abs().max()).exponent.clamp(-1000, 1000).double().exp2()
    widest = 2.0**32 if ulp > 1e-10 else 2.0**256
    d = _balancing(A / scale, floor / scale, widest) if balanced else torch.ones_like(A.real[:, :1])
    A, corner = A / scale * (d.mT / d), A[0, 0].real / scale
    center = corner * (2 * torch.linalg.matrix_norm(A - corner * eye(A, len(A)), torch.inf) < corner.abs())
    B = A - center * eye(A, len(A))
    order, ends = _irreducible_blocks(B)
    R, Q, first = B[order][:, order], eye(A, len(A))[:, order], 0
    for end in ends:
        size = torch.linalg.matrix_norm(R[first:end, first:end])
        while first < end:
            first += _deflate(R, Q, slice(first, end), size * max(4 * torch.finfo(A.dtype).eps, ulp / len(A)))
    T, Q = _triangularized(R, Q)

    # The kernel's rule for eigenvalues that only rounding keeps off an axis.
    sizes = B.abs()
    weights = torch.minimum(sizes.sum(0), sizes.sum(1)).unsqueeze(1)
    shares = (weights / torch.maximum(weights, weights.mT)).nan_to_num(0)
    level = torch.minimum((sizes * shares).sum(1), (sizes.mT * shares).sum(1)) @ Q.abs().square()
    noise = 3 * ulp * torch.maximum(level, diagonal(T).abs()) * ((Q != 0).sum(0) > 1)
    if center == 0:
        refine_small_eigenvalues(B, T, Q, noise, ulp, as_given)
    values = diagonal(T).add_(center)
    values.real.masked_fill_(values.real.abs() <= noise, 0)
    values.imag.masked_fill_((values.imag.abs() <= noise) & (values.real <= 0), 0)
    return T * scale, Q * d, Q / d


def complex_schur(A: Tensor, balanced: bool, beside_identity: bool, as_given: bool = False) -> Tensors:
    """T, V and W for a batch on the CPU."""
    n, ulp = A.shape[-1], torch.finfo(A.dtype).eps
    matrices = A.reshape(A.shape[:-2].numel(), n, n).to(torch.promote_types(A.dtype, torch.float64))
    factors = A.new_full((3, *matrices.shape), torch.nan, dtype=A.dtype.to_complex())
    for position, matrix in enumerate(matrices):
        if n > 0 and matrix.isfinite().all():
            try:
                form = _decompose(matrix, ulp, balanced, float(beside_identity), as_given)
                factors[:, position] = torch.stack(form)
            except torch.linalg.LinAlgError:
                factors[:, position] = 1  # a T that is not triangular stands for no convergence
    return tuple(factor.reshape(A.shape).clone() for factor in factors)
