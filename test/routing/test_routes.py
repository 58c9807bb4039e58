"""Every route, under enable() and override(), against torch's own function on the op table's samples."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import torch_linalg_ext
from routing import enabled
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext._routing.route import unannounced_levels
from torch_linalg_ext.testing._op_db import op_db

pytestmark = pytest.mark.filterwarnings(r"ignore:torch\.\w+ is deprecated")


def in_torch(op):
    name = op.name.removeprefix("linalg.")
    homes = (torch.linalg, torch) if op.name != name and op.name != "linalg.polar" else (torch.linalg,)
    return (
        getattr(torch, name)
        if op.name == name
        else next((getattr(x, name) for x in homes if hasattr(x, name)), None)
    )


MIRRORED = [op for op in op_db if in_torch(op) and op.name not in ("complex", "polar")]


WAYS = pytest.mark.parametrize("routed", [enabled, torch_linalg_ext.override], ids=["enable", "override"])


def outputs_of(op, sample):
    result = in_torch(op)(sample.input, *sample.args, **sample.kwargs)
    return result, [torch.as_tensor(y) for y in (result if isinstance(result, tuple) else (result,))]


def samples_of(op, dtype):
    """Those that torch takes, with its results."""
    for sample in op.sample_inputs("cpu", dtype, small_inputs_only=True):
        with contextlib.suppress(RuntimeError, TypeError):
            yield sample, *outputs_of(op, sample)


def layout(y):
    return [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1 and y.numel()]


@WAYS
@pytest.mark.parametrize("op", MIRRORED, ids=lambda op: op.name)
def test_results_have_torchs_values_types_and_strides(op, routed):
    cases = [case for dtype in (torch.float64, torch.complex128) for case in samples_of(op, dtype)]
    with routed(), plan.forced(insist=True), torch_linalg_ext.report() as calls:
        results = [outputs_of(op, sample) for sample, *_ in cases]
    assert any(row.ours for row in calls.rows)
    for (sample, expected, expected_outputs), (actual, outputs) in zip(cases, results, strict=True):
        assert type(actual) is type(expected)
        assert [(y.shape, y.dtype) for y in outputs] == [(y.shape, y.dtype) for y in expected_outputs]
        if op.name not in ("linalg.lstsq", "linalg.matmul"):  # whose results torch cuts from larger ones
            assert list(map(layout, outputs)) == list(map(layout, expected_outputs)), sample.name
        if (op.traits and op.traits.phase_free) or "eig" in op.name:
            outputs, expected_outputs = (
                [y.abs().flatten().sort().values for y in op.comparable(*ys)]
                for ys in (outputs, expected_outputs)
            )
        assert_close(outputs, expected_outputs, equal_nan=True)


def factor(dtype=torch.float64):
    X = torch.randn(2, 3, 3, dtype=dtype)
    return torch.linalg.cholesky(X @ X.mH + torch.eye(3))


@WAYS
@pytest.mark.parametrize(
    "function",
    [
        lambda L, B: torch.cholesky_solve(B, L),
        lambda L, B: torch.cholesky_solve(B, L.mH, upper=True),
        lambda L, B: torch.cholesky_inverse(L) @ B,
        lambda L, B: torch.linalg.pinv(L + L.mH.detach(), hermitian=True) @ B,
        lambda L, B: torch.linalg.solve_triangular(L, B, upper=False),
        lambda L, B: torch.linalg.cholesky(L + L.mH + 9 * torch.eye(3)) @ B,
        lambda L, B: torch.linalg.eigvalsh(L + L.mH.detach())[..., None] * B,
    ],
    ids=["cholesky_solve", "upper", "cholesky_inverse", "pinv", "solve_triangular", "cholesky", "eigvalsh"],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradients_of_the_triangle_that_is_not_read_are_torchs(function, dtype, routed):
    inputs = factor(dtype).requires_grad_(), torch.randn(2, 3, 2, dtype=dtype, requires_grad=True)

    def gradients():
        loss = function(*inputs).sin().real.sum()
        return [torch.autograd.grad(loss, inputs, retain_graph=True, create_graph=x) for x in (False, True)]

    expected = gradients()
    with routed():
        assert_close(gradients(), expected)


@WAYS
@pytest.mark.parametrize(
    "function",
    [
        lambda L: torch.cholesky_solve(torch.ones(3, 1, dtype=L.dtype), L),
        lambda L: torch.linalg.pinv(L + L.mH.detach(), hermitian=True),
    ],
    ids=["cholesky_solve", "pinv"],
)
def test_tangents_of_the_triangle_that_is_not_read_are_torchs(function, routed):
    L = factor()
    tangent = torch.randn_like(L)
    expected = torch.func.jvp(function, (L,), (tangent,))
    with routed(), torch_linalg_ext.report() as calls:
        assert_close(torch.func.jvp(function, (L,), (tangent,)), expected)
    assert any(row.ours for row in calls.rows)


@WAYS
def test_gradient_of_cholesky_solve_is_full_where_torchs_is(routed):
    L = torch.eye(2, requires_grad=True)
    with routed(), torch_linalg_ext.report() as calls:
        torch.cholesky_solve(torch.ones(2, 1), L).sum().backward()
    assert L.grad.tolist() == [[-2, -2 if torch.__version__ < "2.16" else 0], [-2, -2]]
    assert [row.ours for row in calls.rows] == [1]


@WAYS
def test_values_that_are_easy_for_lapack_stay_with_torch_for_that_call_alone(routed):
    general = torch.randn(16, 36, 36, dtype=torch.float64)
    diagonal = general.diagonal(0, 1, 2).diag_embed()
    unsorted = torch.linalg.eigvals(diagonal)
    with routed():
        for _ in range(2):
            assert (torch.linalg.eigvals(general).real.diff() >= -1e-12).all()  # our order
            assert torch.equal(torch.linalg.eigvals(diagonal), unsorted)


@WAYS
def test_eigvals_of_nan_are_nan_where_torch_would_corrupt_memory(routed):
    A = torch.randn(3, 4, 4)
    expected = torch.linalg.eigvals(A)
    A[1], expected[1] = torch.nan, complex(torch.nan, torch.nan)
    with routed():
        torch.testing.assert_close(torch.linalg.eigvals(A), expected, equal_nan=True)


@WAYS
def test_report_counts_each_call_once_with_its_reason(routed):
    A, large = torch.randn(500, 3, 3), torch.randn(130, 130)
    with routed():
        torch.linalg.inv(A)
        with torch_linalg_ext.report() as calls, torch_linalg_ext.override():
            for _ in range(2):
                torch.linalg.inv(A)
            torch.linalg.inv(large)
            torch.bmm(A, A)
            torch.bmm(large[None], large[None])
            torch.bmm(A.int(), A.int())
            with pytest.raises(RuntimeError, match="square"):
                torch.linalg.det(A[..., :2])
        torch.linalg.inv(A)
    assert [row[:5] for row in calls.rows] == [
        ("bmm", ((500, 3, 3),) * 2, "float32", 1, 0),
        ("bmm", ((1, 130, 130),) * 2, "float32", 0, 1),
        ("bmm", ((500, 3, 3),) * 2, "int32", 0, 1),
        ("linalg.det", ((500, 3, 2),), "float32", 0, 1),
        ("linalg.inv", ((500, 3, 3),), "float32", 2, 0),
        ("linalg.inv", ((130, 130),), "float32", 0, 1),
    ]
    summary, _, *lines = str(calls).splitlines()
    assert "3 calls were ours, and 4 stayed" in summary
    for line, why in zip(
        lines, ["500x3x3, 500x3x3", "as fast", "dtype", "square", "2  ", "as fast"], strict=True
    ):
        assert why in line


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_every_backend_writes_column_major_results(backend, dtype):
    for n, k in [(3, 3), (3, 1), (9, 4), (4, 35)]:
        A = torch.randn(35 if n == 3 else 3, n, n, dtype=dtype) + n * torch.eye(n)
        B = torch.randn(len(A), n, k, dtype=dtype)
        expected = torch.linalg.solve(A, B), torch.linalg.inv(A), *torch.linalg.qr(B)
        A, B = A.to(backend.device), B.to(backend.device)
        with torch_linalg_ext.override(), plan.forced() as ran:
            actual = torch.linalg.solve(A, B), torch.linalg.inv(A), *torch.linalg.qr(B)
        assert [x.backend for x in ran] == [backend.name] * 3
        assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_device=False)
        assert list(map(layout, actual)) == list(map(layout, expected))


@WAYS
@pytest.mark.parametrize(
    "function",
    [
        lambda A, B: torch.triangular_solve(B, A),
        lambda A, B: torch.triangular_solve(B, A[0], upper=False, transpose=True, unitriangular=True),
        lambda A, B: (torch.matrix_exp(A) @ B, A.matrix_power(-1)),
    ],
    ids=["triangular_solve", "transposed", "matrix_exp"],
)
def test_older_names_have_torchs_values_and_gradients(function, routed):
    inputs = [torch.randn(2, 3, k, dtype=torch.complex128, requires_grad=True) for k in (3, 2)]

    def results():
        outputs = function(*inputs)
        return *outputs, *torch.autograd.grad(sum(y.abs().sum() for y in outputs), inputs)

    expected = results()
    with routed(), torch_linalg_ext.report() as calls:
        assert_close(results(), expected)
    assert any(row.ours for row in calls.rows if "mm" not in row[0] and "matmul" not in row[0])


@WAYS
@pytest.mark.parametrize("batch", [(4,), (2, 4)], ids=str)
def test_a_batch_of_solved_vectors_has_torchs_strides(batch, routed):
    A, B = torch.eye(3) + 0.1 * torch.randn(*batch, 3, 3), torch.randn(*batch, 3)

    def results():
        solve, solve_ex = torch.linalg.solve, torch.linalg.solve_ex
        return solve(A, B), solve(A, B.flatten()[:3]), solve(A, B, out=torch.empty(0)), *solve_ex(A, B)

    expected = results()
    with routed():
        for _ in range(2):
            assert_close(results(), expected, check_stride=True)


@WAYS
def test_a_compiled_graph_that_opens_forward_mode_keeps_its_tangents(routed):
    def tangent(A):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(torch.linalg.inv(forward_ad.make_dual(A, A))).tangent

    A = torch.eye(3) + 0.1 * torch.randn(5, 3, 3)
    expected = -torch.linalg.inv(A)
    try:
        with routed():
            torch.linalg.inv(A)
            compiled = torch.compile(tangent, backend="eager", fullgraph=True)
            for _ in range(2):
                assert_close(compiled(A), expected)
    finally:
        unannounced_levels.clear()
