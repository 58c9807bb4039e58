"""How calls reach the kernels: the short path, shared matrices, the plan, and other people's types."""

import math
import typing

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import native, plan


def dominant(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype) + 3 * shape[-1] * torch.eye(shape[-1])


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda A: linalg.solve(A, A[..., 0]),
        lambda A: linalg.solve(A, A, left=False),
        lambda A: linalg.solve_triangular(A, A, upper=True, left=False),
        lambda A: linalg.cholesky(A, upper=True),
        lambda A: torch.ops.torch_linalg_ext.linalg_solve(A, A[..., 0]),
    ],
)
def test_a_reshaped_result_is_a_tensor_of_its_own(call, requires_grad):
    assert not call(dominant(2, 3, 3).requires_grad_(requires_grad)).detach_().requires_grad


def test_editing_a_result_does_not_spoil_the_gradient():
    A, b = dominant(2, 3, 3).requires_grad_(), torch.randn(2, 3, dtype=torch.float64)
    expected = torch.autograd.grad(torch.linalg.solve(A, b).mul(2).sum(), A)
    assert_close(torch.autograd.grad(linalg.solve(A, b).mul_(2).sum(), A), expected)


@pytest.mark.parametrize(
    "name", ["inv", "det", "slogdet", "cholesky", "qr", "pinv", "solve", "cholesky_solve", "solve_triangular"]
)
def test_a_parameter_and_its_gradient_take_kernels_alone(name):
    A = torch.nn.Parameter(dominant(5, 3, 3))
    arguments, options = (A, A) if "solve" in name else (A,), {"upper": True} if "triangular" in name else {}
    with plan.forced() as ran, torch.profiler.profile() as profile:
        outputs = getattr(linalg, name)(*arguments, **options)
        y = outputs[-1] if isinstance(outputs, tuple) else outputs
        torch.autograd.grad(y, A, y.detach())
    assert len(ran) == (3 if "det" in name else 2)
    names = {event.name for event in profile.events()}
    assert not any(
        name.startswith(("torch_linalg_ext::", "aten::mul", "aten::where", "aten::sum")) for name in names
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("a", "expanded"), [((), ()), ((1, 1), (1, 1)), ((3, 1), (3, 1)), ((3, 1), (3, 15))])
@pytest.mark.parametrize("columns", [1, 2])
def test_a_shared_matrix_is_factored_once(backend, a, expanded, columns, dtype):
    A, B = dominant(*a, 9, 9, dtype=dtype), torch.randn(3, 15, 9, columns, dtype=dtype)
    with plan.forced() as ran:
        X = linalg.solve(A.to(backend.device).expand(*expanded, 9, 9), B.to(backend.device))
    assert [call.kernel for call in ran][-2:] == ["lu_factor", "lu_solve"]
    assert not X._is_view()
    assert_close(X.cpu(), torch.from_numpy(np.linalg.solve(A.numpy(), B.numpy())))


@pytest.mark.parametrize("n", [9, 40])
def test_a_shared_matrix_fails_for_all_its_systems(n):
    A = dominant(3, 1, n, n)
    A[1, :, :, 2], A[2, :, 0, -1] = 0, math.inf
    with plan.forced(insist=True):
        X, info = linalg.solve_ex(A.expand(3, 5, n, n), torch.ones(3, 5, n, 1, dtype=A.dtype))
    assert info.tolist() == [[0] * 5, [3] * 5, [linalg.INFO_NON_FINITE] * 5]
    assert X[0].isfinite().all() and X[1:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(
    "solve",
    [
        lambda module, A, B: module.solve(A, B),
        lambda module, A, B: module.solve_triangular(A, B, upper=True),
        lambda module, A, B: (torch if module is torch.linalg else module).cholesky_solve(B, A.tril()),
    ],
)
def test_the_gradient_of_a_shared_matrix_leaves_out_unused_systems(solve, dtype):
    A, B = dominant(8, 8, dtype=dtype).requires_grad_(), torch.randn(400, 8, 2, dtype=dtype)
    B[0] = math.nan
    B.requires_grad_()
    G = torch.randn_like(B[1:])
    expected = torch.autograd.grad(solve(torch.linalg, A, B[1:]), (A, B), G)
    assert_close(torch.autograd.grad(solve(linalg, A, B)[1:], (A, B), G), expected)


@pytest.mark.parametrize(
    ("count", "shape", "insist", "ours"),
    [
        (1, (32, 32), False, True),
        (1, (1024, 1), False, True),
        (1, (64, 64), False, False),
        (64, (64, 64), False, True),
        (1, (1000, 4), True, True),
        (1, (128, 128), True, True),
        (16, (129, 129), True, False),
    ],
)
def test_the_plan_weighs_size_against_batch(count, shape, insist, ours):
    if ours and count > 1 and native.cpu.name == "baseline":
        pytest.skip("four lanes do not beat LAPACK at this size")
    with plan.forced(insist=insist) as ran:
        linalg.qr(torch.randn(count, *shape))
    assert [call.backend != plan.ATEN for call in ran] == [ours]


class Diagonal:
    """Like a LinearOperator, it knows some of torch's functions and none of their options."""

    def __init__(self, entries):
        self.entries = entries

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        handlers = {
            torch.linalg.solve: lambda A, B: B / A.entries[:, None],
            torch.linalg.inv: lambda A: cls(1 / A.entries),
        }
        if func not in handlers:
            raise NotImplementedError(f"{func} is not implemented")
        return handlers[func](*args, **kwargs or {})


def test_an_object_that_knows_torchs_function_gets_it():
    A = Diagonal(torch.tensor([2.0, 4.0]))
    assert linalg.solve(A, torch.ones(2, 1)).tolist() == [[0.5], [0.25]]
    assert linalg.inv(A).entries.tolist() == [0.5, 0.25]
    with pytest.raises(NotImplementedError):
        linalg.det(A)


@pytest.mark.parametrize(("b", "advice"), [((4, 3), True), ((5, 1, 3), True), ((4, 2), False)])
def test_a_shape_error_shows_whole_shapes_and_advises_on_vectors(b, advice):
    with pytest.raises(RuntimeError, match=r"A \(5, 4, 3, 3\) and B \(\d, \d") as error:
        linalg.solve(torch.ones(5, 4, 3, 3), torch.ones(b))
    assert ("B[..., None]" in str(error.value)) == advice


def test_public_functions_have_real_return_types():
    functions = {name: getattr(linalg, name) for name in linalg.__all__ if name.islower()}
    assert [name for name, f in functions.items() if typing.get_type_hints(f)["return"] is typing.Any] == []


@pytest.mark.parametrize(
    "call",
    [
        linalg.cholesky,
        linalg.qr,
        linalg.lu,
        linalg.lu_factor,
        linalg.cond,
        linalg.matrix_rank,
        lambda A: linalg.lu(A[..., :2]),
        lambda A: linalg.lu(A * 0),
        lambda A: linalg.cond(A * 0),
        lambda A: linalg.matrix_rank(A[..., :2] @ A[..., :2, :]),
        lambda A: linalg.lu_solve(*linalg.lu_factor(A), A[..., :2]),
        lambda A: linalg.matrix_power(A, 5),
        lambda A: linalg.matrix_norm(A, -2),
        lambda A: linalg.norm(A, "nuc", (-2, -1)),
        lambda A: linalg.cholesky_solve(A[..., :2], A),
        lambda A: linalg.solve_triangular(A, A[..., :2], upper=True),
        lambda A: linalg.solve_triangular(A, A[..., :2], upper=False),
    ],
)
def test_the_shortcut_for_one_matrix_gives_what_a_batch_gives(call):
    for A in (dominant(3, 3), dominant(9, 9).mT, dominant(40, 40), torch._neg_view(-dominant(4, 4))):
        assert_close(call(A), torch.utils._pytree.tree_map(lambda y: y[0], call(A[None])))
