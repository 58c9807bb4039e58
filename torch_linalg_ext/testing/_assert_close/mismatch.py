"""The message for two tensors whose values differ. Only a failing comparison comes here."""

import torch
from torch import Tensor

from torch_linalg_ext._ops.isclose import isclose


def describe_difference(difference: float, name: str, tolerance: float, where: str = "") -> str:
    shown = str(difference) if isinstance(difference, int) else f"{difference:.6g}"
    return f"{shown}{where} ({name} is {tolerance:g})"


def describe_mismatch(
    subject: str, actual: Tensor, expected: Tensor, *, rtol: float, atol: float, equal_nan: bool
) -> str:
    """Counts the mismatches of two strided tensors of one shape, dtype and device, and finds the worst."""
    mismatched = ~isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=equal_nan).cpu()
    positions = mismatched.flatten().nonzero().squeeze(1)
    got, wanted = (tensor.cpu().flatten()[positions] for tensor in (actual, expected))

    is_integral = not (actual.is_floating_point() or actual.is_complex())
    wide = torch.complex128 if actual.is_complex() else torch.float64
    absolute = _integer_distance(got, wanted) if is_integral else (got.to(wide) - wanted.to(wide)).abs()
    relative = absolute / wanted.to(wide).abs()
    # argmax ranks NaN highest, which brings an unexpected NaN to the reader's attention.
    worst_absolute, worst_relative = int(absolute.argmax()), int(relative.argmax())
    greatest = (
        abs(got[worst_absolute].item() - wanted[worst_absolute].item())
        if is_integral
        else absolute[worst_absolute].item()
    )

    def where(k: int) -> str:
        index = _unravel(int(positions[k]), actual.shape)
        return f" at index {index}, got {got[k].item()}, expected {wanted[k].item()}"

    absolute_line = describe_difference(greatest, "atol", atol, where(worst_absolute))
    relative_line = describe_difference(relative[worst_relative].item(), "rtol", rtol, where(worst_relative))
    count, total = len(positions), actual.numel()
    return (
        f"{subject} are not {'close' if rtol or atol else 'equal'}.\n\n"
        f"Mismatches: {count} of {total} ({100 * count / total:.3g}%)\n"
        f"Greatest absolute difference: {absolute_line}\n"
        f"Greatest relative difference: {relative_line}"
    )


def _integer_distance(a: Tensor, b: Tensor) -> Tensor:
    """|a - b| in float64, rounded once. Subtracting 32-bit halves neither wraps around nor loses low bits."""
    is_uint64 = a.dtype == torch.uint64
    a, b = a.to(torch.int64), b.to(torch.int64)
    if is_uint64:  # Flipping the top bit maps the unsigned range onto the signed one, keeping distances.
        a, b = a ^ -(2**63), b ^ -(2**63)
    high, low = (a >> 32) - (b >> 32), (a & 0xFFFFFFFF) - (b & 0xFFFFFFFF)
    return (high.double() * 2.0**32 + low.double()).abs()


def _unravel(position: int, shape: torch.Size) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        position, remainder = divmod(position, size)
        index.append(remainder)
    return tuple(reversed(index))
