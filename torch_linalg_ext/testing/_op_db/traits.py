"""What the generic tests and the benchmark need to know of a matrix op, beyond its samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Traits:
    """An `_ex` form shares its plain form's.

    Attributes:
        matrices: The kind of matrix that the op is defined on. Of a "triangular" one it reads the lower part.
        arguments: The op's positional arguments, given a batch of such matrices. It draws no random numbers,
            and each matrix's arguments depend on that matrix alone.
        options: Keyword arguments that go with them.
        tall, wide: Whether the op takes such shapes as well as squares.
        in_torch: What a user of torch calls with the same arguments, if not the function of the same name.
        ratio: ratio(*arguments, *outputs) is each matrix's residual in LAPACK's units, which must stay below
            `limit` on well-conditioned matrices at every size.
        phase_free: For each output that holds unit vectors of arbitrary phase, its index and the dimension
            along a vector.
        scaled: The arguments that may share any factor, if not the first with the matrix's shape.
    """

    matrices: Literal["general", "hermitian", "definite", "triangular"]
    arguments: Callable[[Tensor], tuple[Any, ...]] = lambda A: (A,)
    options: Mapping[str, Any] = field(default_factory=dict)
    tall: bool = False
    wide: bool = False
    in_torch: Callable[..., Any] | None = None
    ratio: Callable[..., Tensor] | None = None
    limit: float = 30.0
    phase_free: tuple[tuple[int, int], ...] = ()
    scaled: tuple[int, ...] = ()

    def takes(self, m: int, n: int) -> bool:
        return m == n or (self.tall if m > n else self.wide)

    def from_gaussian(self, A: Tensor) -> Tensor:
        """Matrices of the op's kind, made from ones with normal entries."""
        if self.matrices == "general":
            return A
        if self.matrices != "hermitian":
            A = A @ A.mH / max(A.shape[-1], 1) + torch.eye(A.shape[-1], device=A.device)
        A = (A + A.mH) / 2
        return torch.linalg.cholesky(A).contiguous() if self.matrices == "triangular" else A


def column(A: Tensor) -> Tensor:
    """One right-hand side for each matrix."""
    entries = torch.arange(A.shape[-2], device=A.device, dtype=A.dtype.to_real()).cos().unsqueeze(-1)
    return entries.expand(*A.shape[:-1], 1).to(A.dtype).contiguous()


def with_column(A: Tensor) -> tuple[Tensor, Tensor]:
    return A, column(A)
