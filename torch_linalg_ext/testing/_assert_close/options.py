"""The settings of one `assert_close` call, and the default tolerances."""

from dataclasses import dataclass

import torch

# (rtol, atol), the values of torch.testing.assert_close. Other dtypes must be equal.
_DEFAULT_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex32: (1e-3, 1e-5),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `assert_close` that say how two items are compared."""

    allow_subclasses: bool
    rtol: float | None
    atol: float | None
    equal_nan: bool
    check_device: bool
    check_dtype: bool
    check_layout: bool
    check_stride: bool
    check_is_coalesced: bool
    allow_meta: bool

    def __post_init__(self) -> None:
        if (self.rtol is None) != (self.atol is None):
            raise ValueError(
                f"assert_close: give both rtol and atol or neither, got rtol={self.rtol} and atol={self.atol}"
            )
        for name, tolerance in (("rtol", self.rtol), ("atol", self.atol)):
            if tolerance is not None and not tolerance >= 0:
                raise ValueError(f"assert_close: {name} must be zero or more, got {tolerance}")

    def tolerances(self, *dtypes: torch.dtype) -> tuple[float, float]:
        """The caller's `(rtol, atol)`, or else the loosest defaults of `dtypes`."""
        if self.rtol is not None and self.atol is not None:
            return float(self.rtol), float(self.atol)
        defaults = [_DEFAULT_TOLERANCES.get(dtype, (0.0, 0.0)) for dtype in dtypes]
        return max(rtol for rtol, _ in defaults), max(atol for _, atol in defaults)
