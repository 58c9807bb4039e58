"""Compares the values of two strided tensors of one shape, whatever their dtypes and devices."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_linalg_ext._ops.isclose import allclose

from .mismatch import describe_mismatch

# Inputs that need converting are converted this many elements at a time, which bounds the temporaries
# at 1 MiB each and still amortises the cost of a call.
_BLOCK_ELEMENTS = 2**16

# torch.promote_types refuses to mix these with other integers. The replacements are NumPy's.
_PROMOTABLE = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.float64}


def value_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of the numbers that a tensor stands for."""
    return torch.float32 if tensor.is_quantized else tensor.dtype


def find_mismatch(
    subject: str, actual: Tensor, expected: Tensor, *, rtol: float, atol: float, equal_nan: bool
) -> str | None:
    """None if the values are close; otherwise a message about `subject`."""
    dtype = _common_dtype(value_dtype(actual), value_dtype(expected))
    device = actual.device if actual.device == expected.device else torch.device("cpu")

    def convert(tensor: Tensor) -> Tensor:
        return (tensor.dequantize() if tensor.is_quantized else tensor).to(device, dtype)

    if actual.dtype == expected.dtype == dtype and actual.device == expected.device:
        close = allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=equal_nan)
    else:
        close = all(
            allclose(convert(a), convert(b), rtol=rtol, atol=atol, equal_nan=equal_nan)
            for a, b in _blocks(actual, expected)
        )
    if close:
        return None
    return describe_mismatch(
        subject, convert(actual), convert(expected), rtol=rtol, atol=atol, equal_nan=equal_nan
    )


def _common_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    a, b = _comparable(a), _comparable(b)
    if a == b:
        return a
    if any(dtype.is_floating_point or dtype.is_complex for dtype in (a, b)):
        return _comparable(torch.promote_types(a, b))
    if not a.is_signed and not b.is_signed:
        return max(a, b, key=lambda dtype: (dtype.itemsize, dtype != torch.bool))
    return torch.promote_types(_PROMOTABLE.get(a, a), _PROMOTABLE.get(b, b))


def _comparable(dtype: torch.dtype) -> torch.dtype:
    """A dtype that isclose takes and that holds every value of `dtype`."""
    if dtype == torch.complex32:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def _blocks(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views that tile the two tensors."""
    if a.numel() <= _BLOCK_ELEMENTS or not (_can_slice(a) and _can_slice(b)):
        yield a, b
        return
    dim = next(dim for dim, size in enumerate(a.shape) if size > 1)
    half = a.shape[dim] // 2
    for start, length in ((0, half), (half, a.shape[dim] - half)):
        yield from _blocks(a.narrow(dim, start, length), b.narrow(dim, start, length))


def _can_slice(tensor: Tensor) -> bool:
    """False for quantized tensors with a scale per channel or several values to a byte."""
    return not tensor.is_quantized or (
        tensor.qscheme() == torch.per_tensor_affine and tensor.dtype not in (torch.quint4x2, torch.quint2x4)
    )
