"""isclose and allclose against NumPy and exact rational arithmetic, on every code path."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from torch_linalg_ext import allclose, isclose
from torch_linalg_ext._fallbacks.isclose import isclose_by_aten

nan, inf = math.nan, math.inf
INTEGERS = [
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(params=["kernel", "without a kernel"])
def close(request, backend):
    def compare(a, b, rtol=1e-5, atol=1e-8, equal_nan=False):
        a, b = a.to(backend.device), b.to(backend.device)
        if request.param != "kernel":
            return isclose_by_aten(a, b, rtol, atol, equal_nan).cpu()
        result = isclose(a, b, rtol, atol, equal_nan)
        assert allclose(a, b, rtol, atol, equal_nan) is bool(result.all())
        return result.cpu()

    return compare


@pytest.mark.parametrize(
    ("a", "b", "dtype", "rtol", "atol", "expected"),
    [
        (10**9 + 20, 10**9, torch.int64, 0, 1, False),
        (1.0078125, 1, torch.bfloat16, 0, 0.0078, False),
        (4e4, -4e4, torch.float16, 3, 1e-8, True),
        (True, False, torch.bool, 0, 1, True),
        (True, False, torch.bool, 0, 0.5, False),
        (3e38, -3e38, torch.float32, 10, inf, False),
        (3e200 + 4e200j, 0, torch.complex128, 0, 5.0001e200, True),
        (3e30 + 4e30j, 0, torch.complex64, 0, 4.9999e30, False),
        (3e-200 + 4e-200j, 0, torch.complex128, 0, 4.9e-200, False),
    ],
)
def test_pairs_that_a_narrow_type_gets_wrong(close, a, b, dtype, rtol, atol, expected):
    assert close(torch.tensor(a, dtype=dtype), torch.tensor(b, dtype=dtype), rtol, atol).item() is expected


@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64, torch.complex128])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_complex_number_is_nan_when_either_part_is(close, dtype):
    a = torch.tensor([complex(nan, 0), complex(1, 1), complex(inf, nan), complex(inf, 1)]).to(dtype)
    b = torch.tensor([complex(0, nan), complex(1, nan), complex(nan, nan), complex(inf, 1)]).to(dtype)
    assert close(a, b, 0, 0, equal_nan=True).tolist() == [True, False, True, True]
    assert close(a, b, 0, 0).tolist() == [False, False, False, True]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_differences_are_exact(close, dtype):
    limits = torch.iinfo(dtype)
    values = [
        limits.min,
        limits.min + 1,
        0,
        1,
        2,
        limits.max // 2,
        limits.max - 3,
        limits.max - 1,
        limits.max,
    ]
    a, b = torch.tensor(values, dtype=dtype).unsqueeze(1), torch.tensor(values, dtype=dtype)
    for rtol, atol in [(0, 0), (0, 1), (0, 2.5), (0.5, 0), (0, float(limits.max)), (0, 2.0**64), (0, inf)]:
        expected = [
            [atol == inf or abs(x - y) <= Fraction(atol + rtol * abs(y)) for y in values] for x in values
        ]
        assert close(a, b, rtol, atol).tolist() == expected, (rtol, atol)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("equal_nan", [False, True])
def test_floats_agree_with_the_definition(close, dtype, equal_nan):
    limits = torch.finfo(dtype)
    special = [
        0,
        -0.0,
        inf,
        -inf,
        nan,
        limits.max,
        -limits.max,
        limits.tiny,
        limits.tiny * limits.eps,
        1,
        1.01,
    ]
    values = torch.cat([torch.tensor(special, dtype=dtype), torch.randn(60).to(dtype)])
    x = values.to(torch.promote_types(dtype, torch.float32)).numpy()
    for rtol, atol in [(0, 0), (0.3, 0), (0, 0.3), (1e-2, 1e-2)]:
        with np.errstate(all="ignore"):
            gap = abs(x[:, None] - x)
            expected = (x[:, None] == x) | (np.isfinite(gap) & (gap <= atol + rtol * abs(x)))
        expected |= equal_nan & np.isnan(x[:, None]) & np.isnan(x)
        assert np.array_equal(close(values.unsqueeze(1), values, rtol, atol, equal_nan).numpy(), expected)


def test_every_position_of_a_long_tensor_is_compared(close):
    a = torch.randn(70_001)
    for position in (0, 1023, 1024, 35_000, 70_000):
        b = a.clone()
        b[position] += 1
        assert (~close(a, b)).nonzero().tolist() == [[position]]


def test_views_in_many_dimensions(close):
    shape = (2, 3, 2, 3, 2, 3, 2)
    a, b = (torch.randint(2, shape) + 1j * torch.randint(-1, 2, shape) for _ in range(2))
    views = [
        lambda x: x,
        lambda x: x.permute(6, 5, 4, 3, 2, 1, 0),
        lambda x: x.conj(),
        lambda x: x[:1, :, :1, :, :1].expand(shape),
        lambda x: torch._neg_view(x.conj()),
    ]
    for left, right in itertools.product(views, views):
        x, y = left(a), right(b)
        assert np.array_equal(close(x, y).numpy(), x.numpy(force=True) == y.numpy(force=True))


def test_tolerance_tensors_broadcast(backend):
    a, b = (torch.randn(5, 300, dtype=torch.float64) for _ in range(2))
    rtol, atol = torch.rand(2, 5, 1), torch.rand(300, dtype=torch.float64)
    expected = np.abs((a - b).numpy()) <= atol.numpy() + rtol.numpy() * np.abs(b.numpy())
    assert np.array_equal(
        isclose(*(x.to(backend.device) for x in (a, b, rtol, atol))).cpu().numpy(), expected
    )
