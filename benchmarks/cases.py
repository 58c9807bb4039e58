"""What is measured: the ops, the shapes that each takes, and their seeded inputs."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_linalg_ext
from torch_linalg_ext.testing import op_db

Shape = tuple[int, int]

DTYPES = ("float32", "float64", "complex64", "complex128")
PASSES = ("forward", "backward")  # "backward" is forward plus backward.
CORE_OPS = ("solve", "inv", "cholesky", "qr", "eigh", "svd", "pinv", "eig")
SKINNY_SHAPES = ((8, 3), (32, 8), (100, 3), (3, 60))
ELEMENT = (1, 1)  # The shape of a case of an elementwise op, whose batch counts elements.

# Longer batches repeat at most this many distinct matrices, far more than a branch predictor can learn.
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
    threads: int = 0  # torch's, and so ours; 0 for its default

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
        if self.threads:
            words.append(f"on {self.threads} thread{'s' * (self.threads > 1)}")
        return " ".join(words)


def usual_batch(shape: Shape, device: str) -> int:
    """The batch at which the bars are set: a power of two that holds about as many entries at every size."""
    entries, longest = (2**24, 2**20) if device == "cuda" else (2**19, 2**15)
    return min(longest, 2 ** int(math.log2(max(1, entries // math.prod(shape)))))


def close_pair(A: Tensor) -> tuple[Tensor, ...]:
    """Close everywhere but not equal, so that no comparison can stop early."""
    values = A.flatten()
    return values, values * (1 + 2 * torch.finfo(A.dtype).eps)


@dataclass(frozen=True)
class Op:
    """`ours` and `in_torch` take the tensors that `operands` makes from a batch of Gaussian matrices."""

    operands: Callable[[Tensor], tuple[Tensor, ...]]
    ours: Callable[..., Any]
    in_torch: Callable[..., Any] | None
    entry: Any = None  # of op_db; None for an elementwise op
    is_torchs: bool = True  # whether torch has the op itself

    @property
    def elementwise(self) -> bool:
        return self.entry is None


def from_entry(entry: Any) -> Op:
    """An op of the table, as its traits describe it."""
    traits, name = entry.traits, entry.name.removeprefix("linalg.")
    sample = traits.arguments(torch.eye(1))
    constants = [(place, x) for place, x in enumerate(sample) if not isinstance(x, Tensor)]

    def operands(A: Tensor) -> tuple[Tensor, ...]:
        return tuple(x for x in traits.arguments(traits.from_gaussian(A)) if isinstance(x, Tensor))

    def on_tensors(function: Callable[..., Any] | None) -> Any:
        def call(*tensors: Any) -> Any:
            arguments = list(tensors)
            for place, x in constants:
                arguments.insert(place, x)
            return function(*arguments, **traits.options)

        return function and (call if constants else partial(function, **traits.options))

    own = getattr(torch.linalg, name, None) or getattr(torch.linalg, name.removesuffix("_ex"), None)
    theirs = traits.in_torch or own
    return Op(operands, on_tensors(entry.op), on_tensors(theirs), entry, inspect.isbuiltin(theirs))


OPS = {entry.name.removeprefix("linalg."): from_entry(entry) for entry in op_db if entry.traits} | {
    "isclose": Op(close_pair, torch_linalg_ext.isclose, torch.isclose),
    "allclose": Op(close_pair, torch_linalg_ext.allclose, torch.allclose),
    "assert_close": Op(close_pair, torch_linalg_ext.testing.assert_close, torch.testing.assert_close),
}
PLAIN_OPS = tuple(name for name in OPS if not name.endswith("_ex"))


def is_defined(case: Case) -> bool:
    """Whether the op takes this shape, dtype and direction."""
    entry = OPS[case.op].entry
    if entry is None:
        return case.direction == "forward"
    differentiable = case.direction == "forward" or entry.supports_autograd
    return differentiable and getattr(torch, case.dtype) in entry.dtypes and entry.traits.takes(*case.shape)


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
SHARED = "one A"  # for the whole batch of right-hand sides


def make_operands(case: Case, device: str) -> tuple[Tensor, ...]:
    """The operands that every library gets, row-major unless the case asks for a strided one."""
    torch.manual_seed(0)
    distinct = min(case.batch, DISTINCT_MATRICES, max(1, 2**22 // math.prod(case.shape)))
    first, *rest = OPS[case.op].operands(torch.randn(distinct, *case.shape, dtype=getattr(torch, case.dtype)))
    if case.data in AWKWARD_DATA:
        first = AWKWARD_DATA[case.data](first)
    index = torch.arange(case.batch, device=device) % distinct
    first, *rest = (
        operand.to(device)[index[:1] if case.data == SHARED and operand is first else index].contiguous()
        for operand in (first, *rest)
    )
    if case.data == STRIDED:
        first = torch.stack([first, first], dim=-1)[..., 0]
    return tuple(operand.squeeze(0) for operand in (first, *rest))


def make_cotangents(op: str, outputs: list[Tensor]) -> list[Tensor]:
    """Random cotangents, less the part that a loss would have only if it depended on a vector's phase."""
    torch.manual_seed(1)
    cotangents = [torch.randn(out.shape, dtype=out.dtype, device=out.device) for out in outputs]
    for index, dim in OPS[op].entry.traits.phase_free:
        V, gV = outputs[index].detach(), cotangents[index]
        if V.is_complex():
            turning = (V.conj() * gV).sum(dim, keepdim=True).imag / V.abs().square().sum(dim, keepdim=True)
            cotangents[index] = gV - 1j * V * turning
    return cotangents
