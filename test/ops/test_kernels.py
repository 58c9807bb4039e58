"""Every op on every backend and scheme, as its entry's traits describe it."""

import math

import pytest
import torch
from torch.testing import assert_close

from torch_linalg_ext._dispatch import native, plan
from torch_linalg_ext._dispatch.kernel import Kernel
from torch_linalg_ext._fallbacks import signs

from .harness import MATRIX_OPS, OPS, as_tuple, call_on, inexact, matrices_for, note, random_like

over_ops = pytest.mark.parametrize(
    "op", [op for op in MATRIX_OPS if not op.name.endswith("_ex")], ids=lambda op: op.name
)
# A thread's size and a team's, which on the CPU are unrolled and looped; then a tall and a wide shape.
SHAPES = [(3, 3), (9, 9), (7, 4), (4, 7)]


def widest_dtype(op):
    return torch.complex128 if torch.complex128 in op.dtypes else torch.float64


def gradients_of(op, A, create_graph):
    """Of the squared moduli, which have no phase."""
    arguments = [
        x.clone().requires_grad_() if isinstance(x, torch.Tensor) and inexact([x]) else x
        for x in op.traits.arguments(A)
    ]
    outputs = [y for y in as_tuple(op.op(*arguments, **op.traits.options)) if y.requires_grad]
    cotangents = [y.detach() * w.real for y, w in zip(outputs, random_like(outputs), strict=True)]
    leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    return torch.autograd.grad(outputs, leaves, cotangents, create_graph=create_graph, materialize_grads=True)


@over_ops
def test_kernels_agree_with_aten_and_the_formulas(backend, op):
    for dtype in {torch.float64, widest_dtype(op)}:
        for shape in filter(lambda shape: op.traits.takes(*shape), SHAPES):
            A = matrices_for(op, 5 if backend.emulated else 19, *shape, dtype=dtype).to(backend.device)
            with plan.forced(plan.ATEN):
                expected = [call_on(op, A.cpu())]
                if op.supports_autograd:
                    expected.append(gradients_of(op, A.cpu(), create_graph=True))
            with plan.forced(insist=True) as ran:  # a short batch of products would be torch's
                actual = [call_on(op, A)]
                if op.supports_autograd:
                    actual += [gradients_of(op, A, create_graph) for create_graph in (False, True)]
                    expected.append(expected[-1])
            with note(dtype, shape, ran):
                assert {call.backend for call in ran} == {backend.name}
                assert_close(actual, expected, rtol=1e-7, atol=1e-7, check_device=False)


@pytest.mark.parametrize(("m", "n"), SHAPES)
@pytest.mark.parametrize(("discrete", "lower_a", "lower_b"), [(0, 0, 0), (0, 1, 0), (1, 0, 1), (1, 1, 1)])
def test_the_triangular_sylvester_kernel_solves_the_kronecker_system(
    backend, m, n, discrete, lower_a, lower_b
):
    """No op reaches it at these sizes."""
    A, B, C = (torch.randn(19, *shape, dtype=torch.complex128) for shape in [(m, m), (n, n), (m, n)])
    A, B = (X.triu() / 4 + 2 * torch.eye(X.shape[-1]) for X in (A, B))
    A, B = A.mH if lower_a else A, B.mH if lower_b else B
    left, right = (
        torch.einsum("bik,lj->bijkl", A, torch.eye(n, dtype=A.dtype)).reshape(19, m * n, m * n),
        torch.einsum("ik,blj->bijkl", torch.eye(m, dtype=A.dtype), B).reshape(19, m * n, m * n),
    )
    system = torch.eye(m * n) - left @ right if discrete else left + right
    flags = discrete + 2 * lower_a + 4 * lower_b
    Y, info = Kernel("schur_sylvester")(flags, *(X.to(backend.device) for X in (A, B, C)))
    assert not info.any()
    assert_close(Y.cpu().flatten(1), torch.linalg.solve(system, C.flatten(1)), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("n", [3, 9])
def test_those_ops_reach_every_kernel_under_both_gpu_schemes(n):
    with plan.forced("emulator") as ran:
        for op in MATRIX_OPS:
            for m in {n, n + op.traits.tall}:
                A = matrices_for(op, 2, m, n, dtype=torch.float64)
                call_on(op, A)
                if op.supports_autograd:
                    gradients_of(op, A, create_graph=False)
        A = torch.randn(2, n, n, dtype=torch.float64)
        assert_close(OPS["linalg.lstsq"].op(A, A, 1e-10).solution, torch.eye(n).expand_as(A).double())
        for name in (
            "linalg.eigh",
            "linalg.eig",
            "linalg.lu",
            "linalg.solve",
        ):  # whose formulas have kernels of their own
            op, A = OPS[name], matrices_for(OPS[name], 2, n, n, dtype=torch.float64)
            gradients_of(op, A, create_graph=True)
        # Only an equation too large for one kernel's shared memory takes its triangular step alone.
        op, A = OPS["linalg.solve_sylvester"], torch.randn(1, 32, 32, dtype=torch.float64)
        A, B, Q = op.traits.arguments(A)
        X = op.op(A, B, Q)
        assert_close(A @ X + X @ B, Q)
        # And only the CPU orients ATen's vectors by a kernel.
        V = torch.randn(2, n, n, dtype=torch.complex128)
        oriented = signs.orient(V)
        with plan.forced(plan.ATEN):
            assert_close(oriented, signs.orient(V))
    assert {call.kernel for call in ran} == set(native.cpu.signatures)
    assert ("thread" if n == 3 else "team") in {call.scheme for call in ran}


@pytest.mark.parametrize(
    "op", [op for op in MATRIX_OPS if op.traits.ratio and not op.name.endswith("_ex")], ids=lambda op: op.name
)
def test_residuals_on_both_sides_of_the_plan(op):
    for dtype in (torch.float32, widest_dtype(op)):
        for shape in [(5, 5), (33, 33), (70, 70), (300, 9), (9, 300)]:
            if op.traits.takes(*shape):
                A = matrices_for(op, 3, *shape, dtype=dtype)
                for insist in (False, True):
                    with plan.forced(insist=insist), note(dtype, shape, insist):
                        ratio = op.traits.ratio(*op.traits.arguments(A), *call_on(op, A))
                        assert ratio.max() < op.traits.limit


@pytest.mark.parametrize("n", [3, 9, 33])
@pytest.mark.parametrize("op", [op for op in MATRIX_OPS if op.name.endswith("_ex")], ids=lambda op: op.name)
def test_a_non_finite_matrix_fails_alone_and_passes_no_gradient(op, n):
    clean = matrices_for(op, 3, n, n, dtype=torch.float64)
    A = clean.clone()
    A[1, -1, 0] = math.nan
    (*outputs, info), (*expected, _) = call_on(op, A), call_on(op, clean)
    assert info.ne(0).tolist() == [False, True, False]
    assert all(y[1].isnan().all() for y in inexact(outputs) if y.numel())
    assert_close([y[::2] for y in outputs], [y[::2] for y in expected])
    if op.supports_autograd:
        for gradient in gradients_of(op, A, create_graph=False):
            assert gradient.isfinite().all() and not gradient[1].any()


@over_ops
def test_results_are_not_views(op):
    for n, requires_grad in [(3, False), (3, True), (33, False), (33, True)]:
        A = matrices_for(op, 2, n, n, dtype=torch.float32)
        outputs = call_on(op, torch.nn.Parameter(A) if requires_grad else A)
        assert not any(y._is_view() for y in outputs)
