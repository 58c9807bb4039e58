"""Tracers and ways of calling that the table of ops does not reach."""

import io

import numpy as np
import pytest
import torch

from torch_linalg_ext import isclose, linalg
from torch_linalg_ext.testing import assert_close


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, A):
        return self.function(A)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("n", [3, 33])
@pytest.mark.parametrize("tracer", ["jit", "fx"])
def test_older_tracers_record_our_ops(tracer, n):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    trace = torch.jit.trace if tracer == "jit" else lambda f, _: torch.fx.symbolic_trace(f)

    def function(A):
        return linalg.polar(A).U * linalg.eigh(A).eigenvalues + linalg.inv(A)

    traced, A = trace(function, torch.randn(n, n)), torch.randn(n, n)
    assert "linalg_polar" in traced.code and torch.equal(traced(A), function(A))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch cannot export forward-mode AD")
@pytest.mark.parametrize("fn", [torch.exp, torch.sqrt, lambda x: 1 / (1 + x * x)])
def test_apply_spectral_exports_with_its_gradient(fn):
    module, A = Calls(lambda A: linalg.apply_spectral(A, fn)), torch.eye(3).repeat(2, 1, 1)
    stored = io.BytesIO()
    torch.export.save(torch.export.export(module, (2 * A,)), stored)
    loaded = torch.export.load(stored).module()
    A.requires_grad_()
    assert_close(*(torch.autograd.grad(f(A).sum(), A) for f in (loaded, module)))


def test_pinv_keeps_the_matrix_size_symbolic():
    size = torch.export.Dim("size", min=2)
    program = torch.export.export(Calls(linalg.pinv), (torch.randn(5, 3),), dynamic_shapes=({0: size},))
    A = torch.randn(9, 3)
    assert torch.equal(program.module()(A), linalg.pinv(A))


def test_a_tensor_of_one_element_is_not_taken_for_a_number():
    one, zero = torch.ones(()), torch.zeros(1, 1)
    assert torch.ops.torch_linalg_ext.isclose(one, one, zero, zero).shape == (1, 1)
    A = torch.tensor([4.0, 1.0]).diag()
    X = torch.vmap(lambda t: torch.ops.torch_linalg_ext.linalg_pinv(A, atol=t))(torch.tensor([0.5, 2.0]))
    assert X.diagonal(0, -2, -1).tolist() == [[0.25, 1], [0.25, 0]]


def test_tolerances_of_mixed_kinds():
    result, info = linalg.pinv_ex(torch.eye(2), atol=np.float32(0.5), rtol=torch.tensor([0.5, 2.0]))
    assert result[:, 0, 0].tolist() == [1, 0] and info.shape == ()
    with pytest.raises(TypeError, match="isclose"):
        isclose(1.0, torch.ones(()), atol=torch.zeros(()))
