"""Shared tables, sums over the items, and long tensors."""

import pytest
import torch
from torch.nn import functional

from torch_linalg_ext import fuse, linalg, scan, set_fusing

from .oracle import assert_agree, check, definite, gradients, on, randn

pytestmark = pytest.mark.costly(2)

GATHERS = {
    "index": lambda table, i: table[i] * table[-1 - i[:1], 1:2],
    "two indices": lambda table, i: table[i, i % 3] + table.T[i[0] % 3, i],
    "index_select": lambda table, i: table.index_select(0, i).sin(),
    "gather": lambda table, i: table.gather(0, i[:3, None].expand(3, 2)),
    "embedding": lambda table, i: functional.embedding(i.view(2, 2), table, padding_idx=1),
    "0-d": lambda table, i: table[i[0]] * table[i[1], 2] + table[None, i[2], ..., [0, 1, 1]],
    "of a function of it": lambda table, i: (table.sin() - table.mean(0))[i],
    "in a loop": lambda table, i: scan(lambda c, k: ((c * table[k]).tanh(), c), table[i[0]], i)[1],
}


def beside_eager_mode(fn, *args, in_dims=0, out_dims=0, ulps=2000):
    args = [x.detach().requires_grad_(x.is_floating_point() or x.is_complex()) for x in args]
    inputs, fused = [x for x in args if x.requires_grad], fuse(fn, in_dims, out_dims, strict=True)
    actual = fused(*args)
    with set_fusing(False):
        expected = fused(*args)
    assert_agree((actual, gradients(actual, inputs)), (expected, gradients(expected, inputs)), ulps)


@pytest.mark.parametrize("rows", [5, 40, 70_000])
@pytest.mark.parametrize("name", GATHERS)
def test_a_gather_and_its_gradient(backend, name, rows):
    if backend.emulated and rows != 40:
        pytest.skip("one size is enough for generated code")
    table, index = on(backend, randn(rows, 3), torch.randint(min(rows, 50), (45, 4)) * (rows // 50 or 1))
    beside_eager_mode(GATHERS[name], table, index, in_dims=(None, 0))


def test_a_gather_is_as_short_for_any_table():
    fused = fuse(lambda table, i: table[i], (None, 0))
    lengths = {
        len(fused.program(randn(rows, 3), torch.zeros(1, 4).long()).splitlines()) for rows in (200, 10**6)
    }
    assert len(lengths) == 1 and max(lengths) < 60


@pytest.mark.parametrize("name", ["index", "index_select", "gather", "embedding", "0-d"])
def test_a_bad_index_gets_torchs_error(name):
    index = torch.zeros(40, 4).long()
    index[33] = 10**12
    with pytest.raises((IndexError, RuntimeError), match=r"Batch element 33.*(out of|range)"):
        fuse(GATHERS[name], (None, 0), strict=True)(randn(500, 3), index)


def test_a_0d_index_assigns():
    def item(A, i):
        B = A.clone()
        B[i] = 0
        B[1:, i] += A[0, 0]
        return B

    A, i = randn(6, 3, 3), torch.tensor([0, 1, 2, -1, -2, -3])
    assert_agree(
        fuse(item, strict=True)(A, i), torch.stack([item(*pair) for pair in zip(A, i.tolist(), strict=True)])
    )


def forces(x, corners, stiffness):
    edges = x[corners[1:]] - x[corners[0]]
    pulls = stiffness * edges * edges.norm(dim=1, keepdim=True)
    f = torch.cat([pulls.sum(0, keepdim=True), -pulls])
    counts = torch.zeros(len(x), dtype=torch.int32, device=x.device).index_add(
        0, corners, torch.ones_like(corners).int()
    )
    return torch.zeros_like(x).index_add(0, corners, f), edges.square().sum(), counts, f, stiffness > 0


@pytest.mark.parametrize("vertices", [4, 30, 5000])
def test_sums_over_the_items(backend, vertices):
    corners = (torch.randint(vertices, (150, 1)) + torch.arange(4)) % vertices
    x, corners, stiffness = on(backend, randn(vertices, 3), corners, randn(150))
    beside_eager_mode(
        forces, x, corners, stiffness, in_dims=(None, 0, 0), out_dims=("sum", "sum", "sum", 0, "sum")
    )


def test_a_scattered_sum_is_never_formed_for_each_item_and_has_the_same_bits_on_any_threads():
    vertices = 1_000_000
    x, corners = torch.randn(vertices, 3), torch.randint(2000, (100_000, 4))
    fused = fuse(
        lambda corners: torch.zeros(vertices, 3).index_add(0, corners, x[corners].sin()),
        out_dims="sum",
        strict=True,
    )
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3, 3):
            torch.set_num_threads(count)
            results.append(fused(corners))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(results[0], y) for y in results)
    expected = (
        torch.zeros(vertices, 3).double().index_add(0, corners.flatten(), x[corners.flatten()].sin().double())
    )
    torch.testing.assert_close(results[0], expected.float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("zeros", [torch.zeros_like, lambda x: x.new_zeros(x.shape)])
def test_zeros_in_the_shape_of_a_shared_table_are_not_formed_either(zeros):
    x, corners = randn(1000, 3), torch.randint(1000, (5, 4))
    fused = fuse(lambda i, x: zeros(x).index_add(0, i, x[i].sin()), (0, None), "sum", strict=True)
    expected = torch.zeros_like(x).index_add(0, corners.flatten(), x[corners.flatten()].sin())
    assert_agree(fused(corners, x), expected)
    assert "0 loops" in fused.program(corners, x).partition("\n")[0]


def test_a_summed_output_under_transforms():
    x, W = randn(7, 3), randn(200, 3)

    def loss(transform):
        return lambda W: transform(lambda x: (W @ x).sin())(x).square().sum()

    ours, theirs = (
        loss(lambda fn: fuse(fn, out_dims="sum", strict=True)),
        loss(lambda fn: lambda x: torch.vmap(fn)(x).sum(0)),
    )
    for transform in (
        torch.func.grad,
        lambda f: lambda W: torch.func.jvp(torch.func.grad(f), (W,), (W,)),
        lambda f: lambda W: torch.vmap(f)(torch.stack([W, -W])),
    ):
        assert_agree(transform(ours)(W), transform(theirs)(W))


def edited(signal, points, A):
    y = torch.stack([signal, signal * 2], 1)
    y[1:, 0] -= signal[:-1]
    y[::2] = A[0, :2]
    y[[3, 5], 1] = 0
    return y


LONG = {
    "scores": lambda signal, points, A: ((points @ A.T - points).square().sum(1) / 9).clamp(max=1).sum(),
    "moments": lambda signal, points, A: (
        signal.mean(),
        signal.var(),
        signal.norm(),
        signal.max(0),
        signal.argmin(),
        (signal > 0).sum(),
        (1 + signal / 50).prod(),
    ),
    "normal equations": lambda signal, points, A: linalg.solve(
        (J := points * signal[:, None]).T @ J, J.T @ signal
    ),
    "rows": lambda signal, points, A: (
        (points @ A).softmax(1),
        (points @ A[0]).log_softmax(0),
        points.T * signal,
    ),
    "differences": lambda signal, points, A: (
        signal.diff(n=2),
        signal.cumsum(0),
        signal.flip(0)[::3],
        signal.roll(5),
        functional.pad(signal, (2, 1), value=3.0),
    ),
    "reshaped": lambda signal, points, A: (
        signal.sin().view(2, -1).sum(0),
        (points @ A).flatten()[7:300],
        torch.cat([A, points]),
    ),
    "edited": edited,
    "constants": lambda signal, points, A: (
        (torch.linspace(0, 1, len(signal), device=A.device, dtype=A.dtype) * A[0, 0]).exp()
        - signal * torch.arange(len(signal), device=A.device)
    ),
    "many matrices": lambda signal, points, A: linalg.det(A + points[:, None] * signal[:, None, None]),
    "many columns": lambda signal, points, A: linalg.solve(A, (points * signal[:, None]).T),
    "histogram": lambda signal, points, A: A.new_zeros(6).index_add(
        0, (signal.abs() * 2).long().clamp(max=5), signal
    ),
    "permuted": lambda signal, points, A: signal.exp()[
        torch.arange(len(signal), device=A.device) ** 2 % len(signal)
    ],
    "interpolated": lambda signal, points, A: signal[
        torch.searchsorted(points[:, 0].detach().abs().cumsum(0), A[0].detach().abs() * 50).clamp(max=299)
    ],
    "wide layer": lambda signal, points, A: (points @ A[0]).tanh() @ points,
    "complex": lambda signal, points, A: (torch.polar(signal.abs(), points[:, 0]) * A[0, 0]).sum().abs(),
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_dimension_becomes_a_loop(backend, name):
    args = on(backend, randn(11, 300), randn(300, 3), definite(11, 3))
    check(LONG[name], *args, in_dims=(0, None, 0), ulps=20_000)
    assert len(fuse(LONG[name], (0, None, 0)).program(*args).splitlines()) < 300


def test_a_long_sum_in_float64_keeps_its_digits_and_its_infinities():
    points = torch.full((200_000,), 0.1, dtype=torch.float64)
    x = torch.tensor([1, 3, torch.inf, -1e308, torch.nan], dtype=torch.float64)
    actual = fuse(lambda x: (points * x).sum(), strict=True)(x)
    torch.testing.assert_close(actual, 0.1 * x * 200_000, rtol=3e-16, atol=0, equal_nan=True)


def test_a_long_sum_in_float32_keeps_its_digits():
    points, x = 1 + torch.rand(200_000), torch.rand(5)
    torch.testing.assert_close(
        fuse(lambda x: (points * x).sum(), strict=True)(x),
        (points * x[:, None]).double().sum(1).float(),
        rtol=2e-7,
        atol=0,
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("rank", [7, 4])
def test_lstsq_of_a_tall_matrix(rank, dtype):
    def fit(U, V, b):
        return torch.linalg.lstsq(U @ V, b).solution

    U, V, b = randn(3, 200, rank, dtype=dtype), randn(3, rank, 7, dtype=dtype), randn(3, 200, 2, dtype=dtype)
    check(fit, U, V, b, oracle=lambda U, V, b: torch.linalg.pinv(U @ V, rtol=1e-10) @ b, ulps=10**6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_long_fit_finds_its_rank_in_any_units(dtype):
    t = torch.arange(30_000, dtype=dtype)
    A = torch.stack([torch.stack([t**0, t, last], 1) for last in (1e-20 * t.sin(), 0.1 * t, 0 * t, t / 0)])
    fused = fuse(lambda A: linalg.lstsq(A, 500 + 0.25 * t)[::2], strict=True)
    solution, rank = fused(A)
    assert rank.tolist() == [3, 2, 2, 0]
    expected = torch.tensor([[500, 0.25], [500, 0.25 / 1.01], [500, 0.25], [torch.nan] * 2], dtype=dtype)
    torch.testing.assert_close(solution[:, :2], expected, rtol=1e-4, atol=0, equal_nan=True)


def test_work_that_no_item_affects_runs_once_even_if_it_cannot_be_fused():
    A, x = definite(60).requires_grad_(), randn(5, 60).requires_grad_()
    fused = fuse(lambda x: torch.linalg.inv(A)[:3] @ x * torch.fft.rfft(A[0, :4]).abs(), strict=True)
    actual, expected = fused(x), x @ torch.linalg.inv(A)[:3].T * torch.fft.rfft(A[0, :4]).abs()
    assert_agree((actual, gradients(actual, [A, x])), (expected, gradients(expected, [A, x])))
    assert fused.program(x).startswith("once, in eager mode: ")
