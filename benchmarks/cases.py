"""What is measured: the ops, the shapes that each takes, and their seeded inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, int]

DTYPES = ("float32", "float64", "complex64", "complex128")
PASSES = ("forward", "backward")  # "backward" is forward plus backward.
CORE_OPS = ("solve", "inv", "cholesky", "qr", "eigh", "svd", "pinv", "eig")
SKINNY_SHAPES = ((8, 3), (32, 8), (100, 3), (3, 60))
ELEMENT = (1, 1)  # The shape of a case of an elementwise op, whose batch counts elements.

# Longer batches repeat this many distinct matrices, far more than a branch predictor can learn.
DISTINCT_MATRICES = 2**15
# One matrix in this many is hard in the "slow" inputs: one in each of the widest SIMD packs.
SLOW_PERIOD = 16


@dataclass(frozen=True)
class Case:
    """One cell of the benchmark. A batch of 1 is a single matrix, with no batch dimension."""

    op: str
    shape: Shape
    dtype: str
    batch: int
    direction: str = "forward"
    data: str = "random"

    @property
    def size(self) -> str:
        return "elements" if OPS[self.op].elementwise else f"{self.shape[0]}x{self.shape[1]}"

    @property
    def entries(self) -> int:
        return self.batch * math.prod(self.shape)

    @property
    def operand_bytes(self) -> int:
        """The size of the first operand."""
        dtype: torch.dtype = getattr(torch, self.dtype)
        return self.entries * dtype.itemsize

    def __str__(self) -> str:
        words = [self.op, self.dtype, f"{self.batch:,}", self.size]
        if not OPS[self.op].elementwise:
            words.insert(-1, "of")
        if self.direction == "backward":
            words.append("fwd+bwd")
        if self.data != "random":
            words.append(f"({self.data})")
        return " ".join(words)


def usual_batch(shape: Shape, device: str) -> int:
    """The batch at which the bars are set: a power of two that holds about as many entries at every size."""
    entries, longest = (2**24, 2**20) if device == "cuda" else (2**19, 2**15)
    return min(longest, 2 ** int(math.log2(max(1, entries // math.prod(shape)))))


# Each of these makes an op's operands from a batch of Gaussian matrices.


def general(A: Tensor) -> tuple[Tensor, ...]:
    return (A,)


def hermitian(A: Tensor) -> tuple[Tensor, ...]:
    return ((A + A.mH) / 2,)


def positive_definite(A: Tensor) -> tuple[Tensor, ...]:
    n = A.shape[-1]
    return hermitian(A @ A.mH / n + torch.eye(n))


def system(A: Tensor) -> tuple[Tensor, ...]:
    return A, torch.randn_like(A[..., :1])


def triangular_system(A: Tensor) -> tuple[Tensor, ...]:
    return system(torch.linalg.cholesky(*positive_definite(A)))


def close_pair(A: Tensor) -> tuple[Tensor, ...]:
    """Close everywhere but not equal, so that no comparison can stop early."""
    values = A.flatten()
    return values, values * (1 + 2 * torch.finfo(A.dtype).eps)


@dataclass(frozen=True)
class Op:
    operands: Callable[[Tensor], tuple[Tensor, ...]]
    tall: bool = False
    wide: bool = False
    real_only: bool = False
    elementwise: bool = False
    # For each output that holds unit vectors of arbitrary phase: its index, and the dimension along a vector.
    phase_free: tuple[tuple[int, int], ...] = ()


OPS = {
    "solve": Op(system),
    "inv": Op(general),
    "det": Op(general),
    "slogdet": Op(general),
    "cholesky": Op(positive_definite),
    "cholesky_solve": Op(triangular_system),
    "solve_triangular": Op(triangular_system),
    "qr": Op(general, tall=True, wide=True),
    "eigh": Op(hermitian, phase_free=((1, -2),)),
    "eigvalsh": Op(hermitian),
    "svd": Op(general, tall=True, wide=True, phase_free=((0, -2), (2, -1))),
    "svdvals": Op(general, tall=True, wide=True),
    "pinv": Op(general, tall=True, wide=True),
    "eig": Op(general, phase_free=((1, -2),)),
    "eigvals": Op(general),
    "matrix_sqrth": Op(positive_definite),
    "matrix_logh": Op(positive_definite),
    "matrix_exph": Op(hermitian),
    "matrix_powh": Op(positive_definite),
    "apply_spectral": Op(hermitian),
    "polar": Op(general, tall=True),
    "nearest_rotation": Op(general, real_only=True),
    "isclose": Op(close_pair, elementwise=True),
    "allclose": Op(close_pair, elementwise=True),
    "assert_close": Op(close_pair, elementwise=True),
}
PLAIN_OPS = tuple(OPS)
OPS |= {f"{name}_ex": OPS[name] for name in ("solve", "inv", "cholesky", "eigh", "svd", "pinv", "eig")}


def is_defined(case: Case) -> bool:
    """Whether the op takes this shape, dtype and direction."""
    op, (rows, columns) = OPS[case.op], case.shape
    if op.elementwise:
        return case.direction == "forward"
    if op.real_only and case.dtype.startswith("complex"):
        return False
    return rows == columns or (op.tall if rows > columns else op.wide)


# Each of these turns an op's first operand into an awkward one of the same kind.


def half_denormal(A: Tensor) -> Tensor:
    """Denormals in a chequerboard off the diagonal, which keeps a matrix positive definite."""
    odd = (torch.arange(A.shape[-2])[:, None] + torch.arange(A.shape[-1])) % 2 == 1
    return torch.where(odd, all_denormal(A), A)


def all_denormal(A: Tensor) -> Tensor:
    return A * torch.finfo(A.dtype).tiny / 16


def with_slow(A: Tensor, slow: Tensor, *, rotate: bool) -> Tensor:
    A, slow = A.clone(), slow.to(A.dtype)
    if rotate:
        Q = torch.linalg.qr(torch.randn_like(A[::SLOW_PERIOD])).Q
        slow = Q @ slow @ Q.mH
    A[::SLOW_PERIOD] = slow
    return A


def slow_graded(A: Tensor) -> Tensor:
    """A spectrum that falls geometrically from 1 to ulp takes Jacobi methods the most sweeps."""
    spectrum = torch.finfo(A.dtype).eps ** torch.linspace(0, 1, A.shape[-1])
    return with_slow(A, spectrum.diag(), rotate=True)


def slow_cyclic(A: Tensor) -> Tensor:
    """On a cyclic permutation, QR iteration stalls until it takes an exceptional shift."""
    return with_slow(A, torch.eye(A.shape[-1]).roll(1, 0), rotate=False)


def slow_defective(A: Tensor) -> Tensor:
    """On a rotated Jordan block, QR iteration converges only linearly."""
    n = A.shape[-1]
    return with_slow(A, torch.eye(n) + torch.ones(n - 1).diag(1), rotate=True)


AWKWARD_DATA = {
    "half denormal": half_denormal,
    "all denormal": all_denormal,
    "graded 1 in 16": slow_graded,
    "cyclic 1 in 16": slow_cyclic,
    "defective 1 in 16": slow_defective,
}
STRIDED = "strided"


def make_operands(case: Case, device: str) -> tuple[Tensor, ...]:
    """The operands that every library gets, row-major unless the case asks for a strided one."""
    torch.manual_seed(0)
    distinct = min(case.batch, DISTINCT_MATRICES)
    first, *rest = OPS[case.op].operands(torch.randn(distinct, *case.shape, dtype=getattr(torch, case.dtype)))
    if case.data in AWKWARD_DATA:
        first = AWKWARD_DATA[case.data](first)
    index = torch.arange(case.batch, device=device) % distinct
    first, *rest = (operand.to(device)[index].contiguous() for operand in (first, *rest))
    if case.data == STRIDED:
        first = torch.stack([first, first], dim=-1)[..., 0]
    return tuple(operand.squeeze(0) for operand in (first, *rest))


def make_cotangents(op: str, outputs: list[Tensor]) -> list[Tensor]:
    """Random cotangents, less the part that a loss would have only if it depended on a vector's phase."""
    torch.manual_seed(1)
    cotangents = [torch.randn(out.shape, dtype=out.dtype, device=out.device) for out in outputs]
    for index, dim in OPS[op].phase_free:
        V, gV = outputs[index].detach(), cotangents[index]
        if V.is_complex():
            cotangents[index] = gV - 1j * V * (V.conj() * gV).sum(dim, keepdim=True).imag
    return cotangents
