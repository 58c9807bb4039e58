"""A result overflows only where the answer does, and flushing denormals loses only what is denormal."""

import contextlib
import math

import numpy as np
import pytest
import torch

import torch_linalg_ext
from torch_linalg_ext import linalg
from torch_linalg_ext.testing import errors, op_db

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def assert_entries(actual, expected, rtol=1e-5):
    np.testing.assert_allclose(actual.detach().cpu().numpy(), np.asarray(expected), rtol=rtol, atol=0)


def padded(A, n):
    return torch.block_diag(A, torch.eye(n - len(A), dtype=A.dtype))


def det_and_gradient(A):
    A = A.clone().requires_grad_()
    determinant = linalg.det(A)
    return determinant, torch.autograd.grad(determinant.real, A)[0]


@pytest.mark.parametrize("n", [4, 9, 150])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_det_and_its_gradient_with_pivots_out_of_range(backend, dtype, n):
    big = 1e20 if dtype.to_real() == torch.float32 else 1e160
    for entries in ([big, big, 1 / big, 1 / big], [1 / big, 1 / big, big, big]):
        A = padded(torch.tensor(entries, dtype=dtype).diag(), n)
        determinant, gradient = det_and_gradient(A.to(backend.device))
        assert_entries(determinant, 1, 1e-4)
        assert_entries(gradient, (1 / A.diagonal()).diag(), 1e-4)


@pytest.mark.parametrize("n", [3, 9, 150])
@pytest.mark.parametrize(("dtype", "big"), [(torch.float32, 3e38), (torch.float64, 1.5e308)], ids=str)
def test_det_where_elimination_grows_out_of_range(backend, dtype, big, n):
    A = padded(torch.tensor([[1, big, 0], [-1, big, 0], [0, 0, 1e-10]], dtype=dtype), n).to(backend.device)
    assert_entries(linalg.det(A), 2e-10 * big)
    assert_entries(linalg.slogdet(A).logabsdet, math.log(2e-10 * big))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("n", [3, 6])
def test_the_gradient_of_det_in_wild_units(backend, n, dtype):
    """The determinant itself is often out of range."""
    rows, columns = (10 ** (18 * torch.rand(19, n, dtype=torch.float64) - 9) for _ in range(2))
    A = (torch.randn(19, n, n, dtype=dtype) * rows[:, :, None] * columns[:, None]).to(dtype)
    wide = A.to(torch.complex128 if dtype.is_complex else torch.float64)
    expected = (torch.linalg.det(wide)[:, None, None] * torch.linalg.inv(wide)).mH
    gradient = torch.stack([det_and_gradient(a.to(backend.device))[1] for a in A]).cpu()
    in_range = expected.abs() < 1e37
    assert in_range.any() and gradient[in_range].isfinite().all()
    found = errors.relative_errors(gradient, expected)  # NaN where the truth is out of range
    assert (found < 1e-3).sum() > 10 and not (found >= 1e-3).any()


@pytest.mark.parametrize("n", [3, 9])
def test_pinv_of_values_far_apart(backend, n):
    A = padded(torch.tensor([1e20, 1e-20, 0]).diag(), n).to(backend.device)
    assert_entries(linalg.pinv(A, rtol=0), padded(torch.tensor([1e-20, 1e20, 0]).diag(), n))


@pytest.mark.parametrize("hermitian", [False, True])
def test_pinv_of_values_far_apart_through_aten(hermitian):
    A = torch.stack([padded(torch.tensor([1e20, 1e-20, 0]).diag(), 150)] * 2)
    X = linalg.pinv(A, rtol=torch.tensor([0, 1e-30]), hermitian=hermitian)
    assert_entries(X[0], padded(torch.tensor([1e-20, 1e20, 0]).diag(), 150))
    assert_entries(X[1], padded(torch.tensor([1e-20, 0, 0]).diag(), 150))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_pinv_of_columns_in_units_through_aten(dtype):
    A, units = torch.randn(200, 90, dtype=dtype), torch.randint(-50, 50, (90,)).exp2()
    expected = torch.linalg.pinv(A)
    torch.testing.assert_close(linalg.pinv(A * units, rtol=0) * units[:, None], expected)
    torch.testing.assert_close(linalg.pinv((A * units).mT, rtol=0) * units, expected.mT)


def test_pinv_overflows_only_in_the_entries_that_do(backend):
    X = linalg.pinv(torch.tensor([1, 1e-40]).diag().to(backend.device), rtol=0)
    assert X.tolist() == [[1, 0], [0, math.inf]]


@contextlib.contextmanager
def flushing():
    """The setting is the calling thread's own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor does not flush denormals")
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def test_complex_division_by_a_huge_number_while_flushing(backend):
    A = torch.tensor([[3e37 + 0j]], device=backend.device)
    with flushing():
        inverse, solution = linalg.inv(A), linalg.solve(A, torch.ones_like(A))
    assert_entries(inverse, [[1 / 3e37]])
    assert_entries(solution, [[1 / 3e37]])


def test_isclose_on_every_float16_while_flushing(backend):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).to(backend.device)
    expected = [torch.isclose(every.double(), every.roll(1).double(), 2**-6, atol) for atol in (0, 2**-23)]
    with flushing():
        actual = [torch_linalg_ext.isclose(every, every.roll(1), 2**-6, atol) for atol in (0, 2**-23)]
        apart = torch_linalg_ext.isclose(
            *torch.tensor([6e-8, 5e-5], dtype=torch.float16, device=backend.device)
        )
    assert all(map(torch.equal, actual, expected)) and not apart


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "op", [op for op in op_db if op.traits and not op.name.endswith("_ex")], ids=lambda op: op.name
)
def test_flushing_changes_no_result_that_is_clear_of_the_denormals(backend, op, dtype):
    if dtype not in op.dtypes:
        pytest.skip("not a dtype of this op")
    info = torch.finfo(dtype)
    scales = [
        1,
        info.tiny / info.eps**2 * 2**10,
        info.tiny**0.5,
        info.tiny**-0.5,
        info.max * info.eps,
        info.max / 2**9,
    ]
    scales = torch.tensor(scales, dtype=dtype.to_real())[:, None, None]

    def results(A):
        arguments = list(op.traits.arguments(A))
        for place in op.traits.scaled or [next(k for k, x in enumerate(arguments) if x.shape == A.shape)]:
            arguments[place] = arguments[place] * scales.to(A.device)
        found = op.op(*arguments, **op.traits.options)
        found = [found] if isinstance(found, torch.Tensor) else found
        return [y.cpu() for y in found if (y.is_floating_point() or y.is_complex()) and y.numel() > 0]

    for n in (3, 7):
        A = op.traits.from_gaussian(torch.randn(len(scales), n, n, dtype=dtype)).to(backend.device)
        expected = results(A)
        with flushing():
            actual = results(A)
        for y, right in zip(actual, expected, strict=True):
            sizes = right.abs().reshape(len(A), -1).amax(-1)
            clear = (sizes > 1000 * info.tiny) & (sizes <= info.max)
            assert (errors.relative_errors(y, right)[clear] < 1e-3).all()
