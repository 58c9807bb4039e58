"""isclose on a device for which we have no kernel: csrc/algorithms/closeness.h in ATen's ops."""

import torch
from torch import Tensor

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def isclose_by_aten(
    a: Tensor, b: Tensor, rtol: float | Tensor, atol: float | Tensor, equal_nan: bool
) -> Tensor:
    if not a.is_floating_point() and not a.is_complex():
        return _integers_close(a, b, rtol, atol)
    a, b = (x.to(_WIDER.get(x.dtype, x.dtype)) for x in (a, b))
    gap = (a - b).abs()
    close = (a == b) | (gap.isfinite() & (gap <= atol + rtol * b.abs()))
    return close | (a.isnan() & b.isnan()) if equal_nan else close


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """The upper and lower 32 bits, as int64."""
    bits = x.view(torch.int64) if x.dtype == torch.uint64 else x.long()
    upper = bits >> 32
    return upper & 0xFFFFFFFF if x.dtype == torch.uint64 else upper, bits & 0xFFFFFFFF


def _integers_close(a: Tensor, b: Tensor, rtol: float | Tensor, atol: float | Tensor) -> Tensor:
    # The gap needs 65 bits, so it is held as two doubles, each of which is exact.
    (a_upper, a_lower), (b_upper, b_lower) = _halves(a), _halves(b)
    upper, lower = (a_upper - b_upper).double() * 2.0**32, (a_lower - b_lower).double()
    sign = (upper + lower).sign()
    allowed = (atol + rtol * b.double().abs()).floor()
    return (sign == 0) | (sign * lower <= allowed - sign * upper)
