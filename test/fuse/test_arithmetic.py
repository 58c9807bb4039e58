"""Each op of a fused function rounds to its own dtype, as torch's does."""

import math

import mpmath
import pytest
import torch

from torch_linalg_ext import fuse

from .oracle import assert_same_bits, check, on, randn


def test_the_values_that_torch_gives(backend):
    def cases(a, b, z, zero, wide, k, integers, near, huge, lost):
        return {
            "difference of squares": (a * a - b * b).sqrt(),
            "sum of products": (torch.stack([a, a, a, a]) * torch.stack([b, -b, b, -b])).sum(),
            "distance to itself": (near * near).sum() * 2 - 2 * (near[None] @ near[:, None])[0, 0],
            "cut": (1 - z**2).sqrt(),
            "cut of a conjugate": (z.conj() - 6).sqrt(),
            "zero": torch.atan2(zero + 0.0, -torch.ones_like(zero)),
            "negative zero": zero * 3,
            "floor": ((a + 0.4) * 10).floor() + 0 * wide,
            "integers": integers
            @ (
                integers * torch.tensor([1, -1, 1], device=k.device)
                + torch.tensor([0, -1, 1], device=k.device)
            ),
            "integer zero": 1 / (-k),
            "var": near.var(),
            "std": huge.std(),
            "cumsum": lost.cumsum(0)[-1],
        }

    given = [
        0.3,
        0.3,
        2 + 0j,
        -0.0,
        None,
        0,
        [4097, 4096, 0],
        [1e7, 1e7 + 1, 1e7 + 1],
        [1e20, 3e20],
        [1e8, 1, -1e8],
    ]
    inputs = on(backend, *(torch.ones(1).double() if x is None else torch.tensor([x]) for x in given))
    found = {name: y.item() for name, y in fuse(cases, strict=True)(*inputs).items()}
    assert math.copysign(1, found.pop("negative zero")) == -1
    assert found == pytest.approx(
        {
            **{"difference of squares": 0, "sum of products": 0, "distance to itself": 0, "cut": 3**0.5 * 1j},
            **{
                "cut of a conjugate": 2j,
                "zero": math.pi,
                "floor": 7,
                "integers": 4097,
                "integer zero": math.inf,
            },
            **{"var": 1 / 3, "std": 2**0.5 * 1e20, "cumsum": 1},
        },
        rel=1e-6,
        abs=0,
    )


@pytest.mark.parametrize("name", ["index_add", "index_copy"])
def test_a_negative_index_does_not_wrap_where_torchs_does_not(name):
    fused = fuse(lambda x, i: getattr(x, name)(0, i, x[:1]), strict=True)
    with pytest.raises((IndexError, RuntimeError), match=r"Batch element 1.*(out of|range)"):
        fused(randn(2, 3), torch.tensor([[2], [-1]]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_integers_are_integers(backend, dtype):
    def functions(x, y):
        divisor = torch.where((y == 0) | (y == -1), 3, y)
        return [
            *(
                x + y,
                x - y,
                x * y,
                -x,
                x.abs(),
                x & y,
                x | y,
                x ^ y,
                ~x,
                x << y,
                x >> y,
                x**3,
                x ** (y & 7),
                x.sign(),
            ),
            *(
                x // divisor,
                x % divisor,
                x.fmod(divisor),
                x.div(divisor, rounding_mode="trunc"),
                x % 8,
                x / y,
            ),
            *(
                x.maximum(y),
                x.clamp(2, 100),
                x < y,
                x == y,
                x.float(),
                x.double(),
                x.to(torch.int8),
                x.bool(),
            ),
            *(torch.stack([x, y]).sum(), torch.stack([x, y]).prod(dtype=dtype), torch.stack([x, y]).argmax()),
        ]

    limits = torch.iinfo(dtype)
    values = torch.tensor([0, 1, -1, 2, 3, -7, 8, 63, 64, 2**24 + 1, 2**53 + 1, limits.max, limits.min]).to(
        dtype
    )
    x, y = on(backend, *torch.cartesian_prod(values, values).T)
    assert_same_bits(fuse(functions, strict=True)(x, y), torch.vmap(functions)(x, y))


def test_an_integers_division_by_zero_raises():
    with pytest.raises(RuntimeError, match=r"Batch element 2.*ZeroDivision"):
        fuse(lambda x, y: x // y, strict=True)(torch.arange(4), torch.tensor([1, 2, 0, 3]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_floats_are_computed_in_float32_and_rounded(backend, dtype):
    def functions(x, y, wide):
        return x + y, x * y - x, x / y, x * 0.1, x.abs().sqrt(), wide.to(dtype).float(), x > y, x * wide

    wide = torch.randn(500) * 10 ** (torch.rand(500) * 16 - 10)
    wide[:6] = torch.tensor([65519.9, 65520, -0.0, math.inf, math.nan, 3.4e38])
    inputs = on(backend, wide.to(dtype), wide.flip(0).to(dtype), wide)
    assert_same_bits(fuse(functions, strict=True)(*inputs), functions(*inputs))
    check(
        lambda A: torch.linalg.inv(A) @ A[0],
        *on(backend, (randn(5, 2, 2) + 3 * torch.eye(2)).to(dtype)),
        oracle=lambda A: (torch.linalg.inv(A.float()) @ A[0].float()).to(dtype),
        ulps=4,
    )


def test_special_functions_against_mpmath():
    y = torch.tensor([1e-300, 1e-5, 0.3, -0.5, 0.9, 1 - 1e-9, -1 + 2**-53], dtype=torch.float64)
    with mpmath.workdps(40):
        assert fuse(torch.erfinv, strict=True)(y).tolist() == pytest.approx(
            [float(mpmath.erfinv(x)) for x in y.tolist()], rel=2e-15, abs=0
        )
        x = torch.tensor([1e-8, 0.3, 1, 7.7, 1e9, -0.4, -12.3], dtype=torch.float64)
        for order in (0, 1, 2, 5):
            expected = [float(mpmath.polygamma(order, point)) for point in x.tolist()]
            assert fuse(torch.polygamma, (None, 0), strict=True)(order, x).tolist() == pytest.approx(
                expected, rel=1e-13, abs=0
            )
    check(lambda x: (x.abs().lgamma(), x.tanh().erfinv()), randn(20, 2))
