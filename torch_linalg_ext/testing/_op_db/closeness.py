"""isclose and allclose."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.random import Generator

from .entry import COMPLEX_DTYPES, REAL_DTYPES, Case, ExtOpInfo, Wrong
from .operands import Array, Shape, family, literal, ones, tolerance

_INTEGER_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _draw_palette(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
    """So few values that two independent draws pair each with each: equal, near, far and extreme."""
    if dtype is torch.bool:
        return rng.choice([False, True], shape)
    if dtype in _INTEGER_DTYPES:
        limits = torch.iinfo(dtype)
        return rng.choice([limits.min, 0, 1, 3, 100, 111, limits.max - 2, limits.max], shape)
    # With rtol = 0.1, 100 is close to 111 but 111 is not close to 100.
    real = rng.choice([0, 1e-9, 1, 1 + 2**-20, -1, 100, 111, np.inf, -np.inf, np.nan], shape)
    if not dtype.is_complex:
        return real
    values = np.array(real, dtype=complex)
    values.imag = rng.choice([0, 0, 0, 0, 0.3, np.inf, np.nan], shape)
    return values


palette = family(_draw_palette)


def _isclose(
    a: Array, b: Array, rtol: float | Array = 1e-5, atol: float | Array = 1e-8, equal_nan: bool = False
) -> Array:
    if a.dtype.kind in "biu":
        # Python's integers neither round nor wrap, and they compare exactly with floats.
        a, b = a.astype(object), b.astype(object)
        rtol, atol = np.asarray(rtol).astype(object), np.asarray(atol).astype(object)
        return np.asarray(np.abs(a - b) <= atol + rtol * np.abs(b), dtype=bool)
    with np.errstate(invalid="ignore"):
        distance = np.abs(a - b)
        within = np.isfinite(distance) & (distance <= atol + rtol * np.abs(b))
    return np.asarray((a == b) | within | (equal_nan & np.isnan(a) & np.isnan(b)))


def _overload(kwargs: Mapping[str, object]) -> str:
    return "Tensor" if isinstance(kwargs.get("rtol"), torch.Tensor) else "default"


_CASES = [
    Case(palette(2, 5), palette(2, 5), rtol=0.1, atol=0.5).small(),
    Case(
        palette(4, 3), palette(3), rtol=tolerance([0, 0.1, 0.3]), atol=tolerance([[0.0], [0.5], [1.5], [7.0]])
    ).small(),
    Case(palette(), palette()),
    Case(palette(), palette(37), rtol=tolerance(0.1), atol=tolerance(0), equal_nan=True),
    Case(palette(), palette(), rtol=tolerance([0, 0.1]), atol=tolerance(0)),
    Case(palette(0), palette(0)),
    Case(palette(3, 1), palette(2, 1, 0)),
    Case(palette(1031), palette(1031)),
    Case(palette(1031), palette(1031), rtol=0.1, atol=0.0),
    Case(palette(1031), palette(1031), rtol=0.0, atol=1.5, equal_nan=True),
    Case(palette(1031), palette(1031), rtol=0.0, atol=0.0, equal_nan=True),
    Case(palette(37, 1), palette(2, 1, 41), rtol=0.1),
    Case(palette(7, 37).strided(), palette(7, 37), rtol=0.1),
    # Close everywhere; the same but for the NaNs; and everywhere but at the very end.
    Case(palette(67).on_stream(0), palette(67).on_stream(0), equal_nan=True),
    Case(palette(67).on_stream(0), palette(67).on_stream(0)),
    Case(ones(67), literal([1] * 66 + [0])),
]

_ERRORS = [
    Wrong(Case(ones(3), ones(3).to(torch.float64)), "other"),
    Wrong(Case(ones(3), ones(4)), "other"),
    Wrong(Case(ones(3), ones(3), rtol=-1.0), "rtol"),
    Wrong(Case(ones(3), ones(3), atol=-1.0), "atol"),
    Wrong(Case(ones(3), ones(3), rtol=tolerance([0, 0]), atol=tolerance(0)), "rtol"),
]

ENTRIES = [
    ExtOpInfo(
        name,
        ref=ref,
        cases=_CASES,
        errors=_ERRORS,
        dtypes=_INTEGER_DTYPES + REAL_DTYPES + COMPLEX_DTYPES,
        overload=_overload,
        supports_autograd=False,
        supports_out=False,
    )
    for name, ref in [
        ("isclose", _isclose),
        ("allclose", lambda *args, **kwargs: _isclose(*args, **kwargs).all()),
    ]
]
