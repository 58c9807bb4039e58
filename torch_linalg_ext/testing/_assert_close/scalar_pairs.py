"""The pairs for None, booleans and numbers."""

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any

import torch

from torch_linalg_ext._ops.isclose import allclose

from .mismatch import describe_difference
from .pair import Pair
from .types import is_numpy, type_name

_DTYPES: dict[type, torch.dtype] = {int: torch.int64, float: torch.float64, complex: torch.complex128}
_INT64 = range(-(2**63), 2**63)


class NonePair(Pair):
    """None is close to None alone."""

    @classmethod
    def accepts(cls, actual: Any, expected: Any) -> bool:
        return actual is None or expected is None

    def compare(self) -> None:
        if self.actual is not None:
            self.fail(f"Expected None, got {type_name(self.actual)}.")
        if self.expected is not None:
            self.fail(f"Expected {type_name(self.expected)}, got None.")


class BooleanPair(Pair):
    """Python and NumPy booleans, which must be equal whatever the tolerances."""

    @classmethod
    def accepts(cls, actual: Any, expected: Any) -> bool:
        return all(isinstance(item, bool) or is_numpy(item, "bool_") for item in (actual, expected))

    def compare(self) -> None:
        if self.actual != self.expected:
            self.fail(f"Booleans differ: got {self.actual}, expected {self.expected}.")


class NumberPair(Pair):
    """Python and NumPy numbers. `int`, `float` and `complex` stand for the widest dtype of their kind."""

    @classmethod
    def accepts(cls, actual: Any, expected: Any) -> bool:
        return _kind(actual) is not None and _kind(expected) is not None

    def compare(self) -> None:
        actual, expected = _as_builtin(self.actual), _as_builtin(self.expected)
        if self.options.check_dtype and type(actual) is not type(expected):
            self.fail(f"Numbers differ in type: got {type_name(actual)}, expected {type_name(expected)}.")
        dtypes = _DTYPES[type(actual)], _DTYPES[type(expected)]
        rtol, atol = self.options.tolerances(*dtypes)
        dtype = torch.promote_types(*dtypes)

        if dtype == torch.int64 and not (actual in _INT64 and expected in _INT64):
            # No dtype holds these, so isclose's formula is evaluated in rationals.
            close = math.isinf(rtol + atol) or (
                abs(actual - expected) <= Fraction(atol) + Fraction(rtol) * abs(expected)
            )
        else:
            a, b = (torch.tensor(number, dtype=dtype, device="cpu") for number in (actual, expected))
            close = allclose(a, b, rtol=rtol, atol=atol, equal_nan=self.options.equal_nan)
        if close:
            return

        absolute, relative = _differences(actual, expected)
        self.fail(
            f"Numbers are not {'close' if rtol or atol else 'equal'}: got {actual}, expected {expected}.\n\n"
            f"Absolute difference: {describe_difference(absolute, 'atol', atol)}\n"
            f"Relative difference: {describe_difference(relative, 'rtol', rtol)}"
        )


def _kind(item: object) -> type | None:
    if isinstance(item, bool) or is_numpy(item, "timedelta64"):  # Both derive from an integer class.
        return None
    for builtin, numpy_class in ((int, "integer"), (float, "floating"), (complex, "complexfloating")):
        if isinstance(item, builtin) or is_numpy(item, numpy_class):
            return builtin
    return None


def _as_builtin(number: object) -> Any:
    kind = _kind(number)
    assert kind is not None
    return kind(number)


def _differences(actual: Any, expected: Any) -> tuple[float, float]:
    """The absolute and relative differences, without the OverflowError of `abs` and `/` on huge numbers."""
    difference = actual - expected
    if isinstance(difference, int):
        return abs(difference), float(abs(Decimal(difference) / expected)) if expected else math.inf
    absolute = math.hypot(difference.real, difference.imag)
    return absolute, absolute / math.hypot(expected.real, expected.imag) if expected else math.inf
