"""Argument checks. Every message names the op, the argument and what was received."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .dtypes import MATRIX_DTYPES
from .inspection import is_free_to_read
from .shapes import broadcast_shapes


def check_dense(op: str, name: str, x: Tensor) -> None:
    if x.layout is not torch.strided or x.is_nested:
        kind = "a nested tensor" if x.is_nested else f"layout {x.layout}"
        raise NotImplementedError(f"{op}: {name} must be a dense tensor, but got {kind}")


def check_matrix(op: str, A: Tensor, name: str = "A") -> None:
    check_dense(op, name, A)
    if A.ndim < 2:
        raise RuntimeError(f"{op}: {name} must have at least 2 dimensions, but got shape {tuple(A.shape)}")
    if A.dtype not in MATRIX_DTYPES:
        # torch raises this RuntimeError, or its subclass, depending on the op.
        raise NotImplementedError(
            f"{op}: {name} must be a floating point or complex tensor, but got {A.dtype}"
        )


def check_square(op: str, A: Tensor, name: str = "A") -> None:
    if (
        A.is_nested
        or A.layout is not torch.strided
        or A.dtype not in MATRIX_DTYPES
        or len(shape := A.shape) < 2
    ):
        check_matrix(op, A, name)
    elif shape[-1] != shape[-2]:
        raise RuntimeError(f"{op}: {name} must be a batch of square matrices, but got shape {tuple(shape)}")


def check_same_device(op: str, first_name: str, first: Tensor, name: str, x: Tensor) -> None:
    if not (first.is_cpu and x.is_cpu) and first.device != x.device:
        raise RuntimeError(
            f"{op}: {first_name} and {name} must be on the same device, "
            f"but {first_name} is on {first.device} and {name} is on {x.device}"
        )


def check_alike(op: str, first_name: str, first: Tensor, name: str, x: Tensor) -> None:
    """x must be dense, with the dtype and device of `first`."""
    check_dense(op, name, x)
    if first.dtype != x.dtype:
        raise RuntimeError(
            f"{op}: {first_name} and {name} must have the same dtype, "
            f"but {first_name} is {first.dtype} and {name} is {x.dtype}"
        )
    check_same_device(op, first_name, first, name, x)


def check_broadcast(op: str, what: str, **shapes: Sequence[int]) -> torch.Size:
    """The broadcast of the named shapes."""
    try:
        return broadcast_shapes(*shapes.values())
    except RuntimeError:
        listed = " and ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise RuntimeError(f"{op}: the {what} of {listed} do not broadcast") from None


def check_system(op: str, A: Tensor, B: Tensor, left: bool, name: str = "A") -> None:
    """B must be a batch of right-hand sides for the square matrices A."""
    a, b = A.shape, B.shape
    if len(b) < 2:
        raise RuntimeError(
            f"{op}: B must have at least 2 dimensions, but got shape {tuple(b)}{_hint(a, b, left)}"
        )
    if a[-1] != b[-2 if left else -1]:
        raise RuntimeError(
            f"{op}: incompatible shapes of {name} {tuple(a)} and B {tuple(b)} "
            f"for the equation {'AX' if left else 'XA'} = B{_hint(a, b, left)}"
        )
    if len(a) > 2 and len(b) > 2 and not (len(a) == len(b) == 3 and a[0] == b[0]):
        try:
            broadcast_shapes(a[:-2], b[:-2])
        except RuntimeError:
            raise RuntimeError(
                f"{op}: the batches of {name} {tuple(a)} and B {tuple(b)} do not broadcast{_hint(a, b, left)}"
            ) from None


def _hint(a: Sequence[int], b: Sequence[int], left: bool) -> str:
    """Advice for a B that would fit as a batch of vectors."""
    pairs = zip(a[-3::-1], b[-2::-1], strict=False)
    if not b or b[-1] != a[-1] or any(x != y and x != 1 and y != 1 for x, y in pairs):
        return ""
    return f"; if B holds vectors, pass {'B[..., None]' if left else 'B[..., None, :]'}"


def check_choice(op: str, name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise RuntimeError(f"{op}: {name} must be one of {', '.join(map(repr, choices))}, but got {value!r}")


def checked_tolerance(
    op: str, operand_name: str, operand: Tensor, name: str, value: Tensor, dtype: torch.dtype
) -> Tensor:
    """A tolerance tensor, as a constant of the given dtype on the operand's device."""
    check_dense(op, name, value)
    if value.is_complex():
        raise RuntimeError(f"{op}: {name} must be real, but got {value.dtype}")
    if value.ndim > 0:
        check_same_device(op, operand_name, operand, name, value)
    elif not operand.is_cpu and is_free_to_read(value):  # a copy to the GPU would wait for it
        return torch.full((), value.item(), dtype=dtype, device=operand.device)
    return value.detach().to(operand.device, dtype)


def as_number(value: Any) -> Any:
    """torch's functions take a tensor of no dimensions in the place of a number."""
    return value.item() if isinstance(value, Tensor) and value.ndim == 0 else value
