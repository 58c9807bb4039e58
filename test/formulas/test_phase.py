"""The phase check of complex vectors, and the derivatives on the paths that skip it."""

import pytest
import torch
from torch.autograd import gradcheck
from torch.func import grad, jvp, vjp, vmap
from torch.testing._internal.two_tensor import TwoTensor

from torch_linalg_ext import linalg
from torch_linalg_ext.testing import assert_close

NAMES = ["eig", "eigh", "svd"]


def vectors(name, A):
    result = getattr(linalg, name)(
        A.tril(-1) + A.tril(-1).mT.conj_physical() + A.diagonal(0, -2, -1).real.diag_embed()
        if "eigh" in name
        else A
    )
    return result.Vh if "svd" in name else result.eigenvectors


def turning_loss(name):
    return lambda A: vectors(name, A).imag.sum() + vectors(name, A).real.sum()


def matrix(*shape):
    return torch.randn(*shape, dtype=torch.complex128, requires_grad=True)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("n", [3, 9, 33])
@pytest.mark.parametrize("name", NAMES)
def test_a_loss_of_the_phase_raises_on_plain_tensors(backend, name, n, create_graph):
    A = matrix(n, n).to(backend.device)
    with pytest.raises(RuntimeError, match=f"linalg.{name}: .*phase"):
        torch.autograd.grad(turning_loss(name)(A), A, create_graph=create_graph)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_large_invariant_loss_passes(backend, name, create_graph):
    A = torch.randn(50, 4, 4, dtype=torch.complex64, device=backend.device, requires_grad=True)
    loss = 2**20 * (vectors(name, A).abs() * torch.rand(4, 4, device=backend.device)).sum()
    assert torch.autograd.grad(loss, A, create_graph=create_graph)[0].isfinite().all()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", NAMES)
def test_a_non_finite_cotangent_passes(name, value, create_graph):
    A = matrix(3, 3)
    V = vectors(name, A)
    (gA,) = torch.autograd.grad(V, A, torch.full_like(V, complex(1, value)), create_graph=create_graph)
    assert not gA.isfinite().all()


@pytest.mark.parametrize("shape", [(3, 3), (6, 6), (3, 2), (2, 3)])
@pytest.mark.parametrize("name", NAMES)
def test_ex_forms_differentiate_the_vectors_that_they_return(backend, name, shape):
    A = matrix(*(shape if name == "svd" else shape[:1] * 2)).detach().to(backend.device).requires_grad_()

    def outputs(A):
        return linalg.svd_ex(A)[:3] if name == "svd" else vectors(f"{name}_ex", A)

    assert gradcheck(outputs, A, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("name", NAMES)
def test_subclass_like_tensors_skip_the_check(name):
    A = matrix(3, 3)
    (expected,) = torch.autograd.grad(turning_loss(f"{name}_ex")(A), A)
    loss = turning_loss(name)
    assert_close(grad(loss)(A), expected)
    assert_close(vjp(loss, A)[1](torch.ones((), dtype=torch.float64))[0], expected)
    (batched,) = torch.autograd.grad(loss(A), A, torch.ones(2, dtype=torch.float64), is_grads_batched=True)
    assert_close(batched, expected.expand(2, 3, 3))
    pair = TwoTensor(A.detach(), A.detach().clone()).requires_grad_()
    assert_close(torch.autograd.grad(loss(pair), pair)[0].a, expected)


def test_nested_transforms_of_eig_skip_the_check():
    A, cotangents = matrix(3, 3).detach(), matrix(2, 3, 3).detach()

    def pull(name):
        return lambda A, g: vjp(lambda A: vectors(name, A), A)[1](g)[0]

    def nestings(f):
        return (
            vmap(lambda g: f(A, g))(cotangents),
            vmap(lambda g: vjp(lambda A: f(A, g), A)[1](g)[0])(cotangents),
            vmap(lambda g: jvp(lambda A: f(A, g), (A,), (g,))[1])(cotangents),
        )

    assert_close(nestings(pull("eig")), nestings(pull("eig_ex")))


def test_the_backward_op_checks_when_asked():
    backward = torch.ops.torch_linalg_ext.linalg_eig_backward
    L, V = linalg.eig(matrix(3, 3).detach())
    with pytest.raises(RuntimeError, match="phase"):
        backward(None, 1j * V, L, V)
    unchecked = backward(None, 1j * V, L, V, check_phase=False)
    assert_close(vmap(lambda g: backward(None, g, L, V))(1j * V[None])[0], unchecked)


@pytest.mark.parametrize("shape", [(3, 3), (1, 1, 3, 3)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("name", ["cholesky", "eigh"])
def test_gradients_of_ops_on_one_triangle_are_hermitian(name, upper, dtype, shape):
    A = torch.randn(shape, dtype=dtype)
    A = (A @ A.mH + torch.eye(3)).requires_grad_()
    outputs = (
        [linalg.cholesky(A, upper=upper)] if name == "cholesky" else linalg.eigh(A, "U" if upper else "L")
    )
    sum((y.abs() * torch.rand(y.shape)).sum() for y in outputs).backward()
    assert A.grad.abs().max() > 0.01 and torch.equal(A.grad, A.grad.mH)
