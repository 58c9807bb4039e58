"""A cut-off that drops more than rounding: `pinv` and `lstsq` have the derivatives of what they return."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

from torch_linalg_ext import fuse, linalg, override
from torch_linalg_ext._dispatch import plan

CUT = 0.3
CALLS = {
    "rtol": lambda A, B: linalg.pinv(A, rtol=CUT) @ B,
    "atol": lambda A, B: linalg.pinv_ex(A, atol=torch.tensor(CUT)).result @ B,
    "raw pinv": lambda A, B: torch.ops.torch_linalg_ext.linalg_pinv(A, CUT) @ B,
    "raw lstsq": lambda A, B: torch.ops.torch_linalg_ext.linalg_lstsq(A, B, CUT)[0],
    "lstsq": lambda A, B: linalg.lstsq(A, B, CUT).solution,
}
# Ties on each side of the cut, a zero beside a dropped value, and nothing dropped.
SPECTRA = [[1, 0.5, 0.25, 0.1], [1, 1, 0.2, 0.2], [1, 0.6, 0.2, 0], [1, 0.8, 0.6, 0.4]]
over_calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def system(m, n, dtype=torch.float64):
    U, V = (torch.linalg.qr(torch.randn(len(SPECTRA), k, 4, dtype=dtype)).Q for k in (m, n))
    A = U * torch.tensor(SPECTRA, dtype=torch.float64)[:, None].to(dtype) @ V.mH
    return A.requires_grad_(), torch.randn(len(A), m, 2, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("m", "n"), [(4, 4), (6, 4), (4, 5)])
@over_calls
def test_derivatives_beside_differences(call, m, n, dtype):
    inputs = system(m, n, dtype)
    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_a_hermitian_matrix_with_both_signs():
    V = torch.linalg.qr(torch.randn(4, 4, dtype=torch.complex128)).Q
    A = (V * torch.tensor([1, -0.5, 0.25, -0.2]) @ V.mH).requires_grad_()

    def inverse(A):
        return linalg.pinv((A + A.mH) / 2, rtol=CUT, hermitian=True)

    assert gradcheck(inverse, A, check_forward_ad=True) and gradgradcheck(inverse, A, fast_mode=True)


@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e15])
@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("name", ["rtol", "lstsq"])
def test_single_precision_beside_numpy(backend, name, m, scale):
    A, B = (x.detach() for x in system(m, 4))
    E = torch.randn_like(A)
    ahead, behind = (
        (np.linalg.pinv((A + h * E).numpy(), CUT) @ B.numpy()).sum((1, 2)) for h in (1e-7, -1e-7)
    )
    single = (A * scale).float().to(backend.device).requires_grad_()
    CALLS[name](single, (B * scale).to(single)).sum().backward()
    slopes = (single.grad.cpu().double() * E).sum((1, 2)) * scale
    assert_close(slopes, torch.from_numpy(ahead - behind) / 2e-7, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("error:fuse")
@pytest.mark.parametrize(("name", "m"), [("rtol", 5), ("atol", 5), ("lstsq", 5), ("lstsq", 300)])
def test_fused_compiled_and_transformed(name, m):
    call, (A, B) = CALLS[name], system(m, 4)
    (expected,) = torch.autograd.grad(call(A, B).sum(), A)
    for way in (fuse(call), torch.compile(call, backend="aot_eager", fullgraph=True), vmap(call)):
        assert_close(torch.autograd.grad(way(A, B).sum(), A)[0], expected)
    assert_close(vmap(grad(lambda A, B: call(A, B).sum()))(A, B), expected)
    assert_close(jvp(lambda A: call(A, B).sum(), (A,), (expected,))[1], expected.square().sum())


def test_a_routed_lstsq_follows_its_cut_off():
    """Torch's gradient ignores it."""
    with override(), plan.forced(insist=True):
        assert gradcheck(lambda A, B: torch.linalg.lstsq(A, B, CUT).solution, system(5, 4), fast_mode=True)


def test_a_routed_pinv_keeps_torchs_gradient():
    A, B = (x.detach().repeat(20, 1, 1).requires_grad_() for x in system(5, 4))

    def gradient():
        return torch.autograd.grad((torch.linalg.pinv(A, rtol=CUT) @ B).sum(), A)

    expected = gradient()
    with override():
        assert_close(gradient(), expected)
