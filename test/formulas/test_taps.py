"""`V f(L) V^-1` from `eig` has its gradient at a tie, wherever our `inv` or `solve` is given that V."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from hand_built import Problem, of, plus_sum, projector, shares, with_values
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_linalg_ext import fuse, linalg, override, report
from torch_linalg_ext._dispatch import plan

pytestmark = pytest.mark.filterwarnings("ignore::torch_linalg_ext.TieWarning")

QUOTIENTS = {
    "inv": lambda module, B, V: B @ module.inv(V),
    "inv_ex": lambda module, B, V: B @ module.inv_ex(V).inverse,
    "from the right": lambda module, B, V: module.solve(V, B, left=False),
    "from the left": lambda module, B, V: B @ module.solve(V, torch.eye(3, dtype=V.dtype).expand_as(V)),
}


def exponential(module, quotient=QUOTIENTS["inv"]):
    def by_hand(A):
        L, V = module.eig(A)
        return quotient(module, V * L.exp().unsqueeze(-2), V).real

    return by_hand


def pulled_back(function, A, G):
    A = A.clone().requires_grad_()
    return torch.autograd.grad(function(A), A, G.to(A))[0]


def tied(count):
    problem = with_values("eig", [1, 1, 3], count)
    A, G = problem.operands[0], problem.G[0]
    A[:2], G[0] = torch.eye(3), 1
    return A, G


def errors(found, A, G):
    expected = pulled_back(torch.matrix_exp, A.double(), G)
    return (found - expected).norm(dim=(-2, -1)) / expected.norm(dim=(-2, -1))


def assert_right(found, A, G):
    result = shares(errors(found, A, G))
    assert result.right > 0.95 and result.wrong == 0 and errors(found, A, G)[:2].max() < 1e-3


@pytest.mark.parametrize("quotient", QUOTIENTS)
def test_every_way_to_invert_and_its_replay(quotient):
    for _ in range(3):
        A, G = tied(40)
        assert_right(pulled_back(exponential(linalg, QUOTIENTS[quotient]), A, G), A, G)


def test_the_raw_ops():
    (A, G), ops = tied(40), torch.ops.torch_linalg_ext
    assert_right(
        pulled_back(exponential(SimpleNamespace(eig=ops.linalg_eig, inv=ops.linalg_inv)), A, G), A, G
    )


def test_the_stored_op_without_a_tap_still_divides_by_the_gaps():
    X, g = torch.randn(5, 3, 3, dtype=torch.complex64), torch.randn(5, 3, dtype=torch.complex64)
    L = torch.tensor([1, 2 + 1j, 4]).expand(5, 3)
    found, _ = torch.ops.torch_linalg_ext._linalg_general_turns(X, X.abs(), L, g, 1e-6 * L.abs(), True, "eig")
    quotients = X / (L.unsqueeze(-2) - L.unsqueeze(-1)).conj()
    assert_close(found, torch.where(torch.eye(3) > 0, g.diag_embed(), quotients))


TRANSLATIONS = {
    "eager": lambda f: f,
    "vmap": vmap,
    "fuse": lambda f: fuse(f, strict=True),
    "compile": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    "our backend": lambda f: torch.compile(f, fullgraph=True, backend="torch_linalg_ext"),
}


@pytest.mark.parametrize("translation", [*TRANSLATIONS, "grad"])
def test_unedited_code(translation):
    (A, G), function = tied(600), exponential(torch.linalg, lambda _, B, V: B @ V.inverse())
    with override():
        if translation == "grad":
            found = grad(lambda A: (function(A) * G).sum())(A)
        else:
            found = pulled_back(TRANSLATIONS[translation](function), A, G)
    assert_right(found, A, G)


@pytest.mark.parametrize("quotient", ["inv", "from the right"])
def test_a_region_of_our_backend(quotient):
    (A, G), function = tied(600), TRANSLATIONS["our backend"](exponential(linalg, QUOTIENTS[quotient]))
    with report() as calls:
        assert_right(pulled_back(function, A, G), A, G)
    assert len(calls.regions) == 1


@pytest.mark.parametrize("hooks", ["checkpoint", "copies"])
def test_a_checkpoint_whose_second_run_has_other_vectors(hooks):
    def inner(L, V):
        return (V * L.exp().unsqueeze(-2) @ linalg.inv(V)).real

    def outer(A):
        return checkpoint(inner, *linalg.eig(A), use_reentrant=False)

    def whole(A):
        if hooks == "checkpoint":
            return checkpoint(outer, A, use_reentrant=False)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return outer(A)

    A, G = tied(20)
    assert_right(pulled_back(whole, A, G), A, G)


def test_inference_mode_with_grad_mode_on():
    A = torch.randn(4, 3, 3, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        for function in (vmap(exponential(linalg)), exponential(linalg), linalg.matrix_exp):
            assert_close(function(A), A.matrix_exp(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("ulps", [0, 10, 30, 100])
def test_a_function_that_is_steep_beside_its_values(backend, ulps):
    """Two fast oscillators."""
    block, count = (
        torch.tensor([[-0.1, 100], [-100, -0.1]], dtype=torch.float64),
        4 if backend.emulated else 50,
    )
    Q = torch.linalg.qr(torch.randn(count, 4, 4, dtype=torch.float64)).Q
    A = (Q @ torch.block_diag(block, block * (1 + ulps * 2**-23)) @ Q.mT).float()
    G = torch.randn(count, 4, 4)
    assert errors(pulled_back(exponential(linalg), A.to(backend.device), G).cpu(), A, G).max() < 0.01


@pytest.mark.parametrize("path", [contextlib.nullcontext, lambda: plan.forced(plan.ATEN)])
def test_a_slight_penalty_on_the_inverse_is_not_dropped(path):
    problem = with_values("eig", [1, 1, 3], 200, ulps=1000)

    def loss(U, L, W, G):
        return of(torch.exp)(U, L, W, G) + 1e-4 * (W * W.conj()).real.sum((-2, -1))

    with path():
        found = problem.judge(loss, step=1e-8)(problem.gradients(linalg, loss))
    assert (found < 0.03).double().mean() > 0.97


@pytest.mark.parametrize("values", [[0, 1e-7, -1], [1e-3, 1.0001e-3, 1]])
def test_small_near_values_and_a_cotangent_of_one_column(values):
    A, G = torch.tensor(values).diag().repeat(50, 1, 1), torch.randn(50, 3, 3) * torch.eye(3)[0]
    assert shares(errors(pulled_back(exponential(linalg), A, G), A, G)).wrong == 0


def test_a_solution_that_is_propagated():
    """x(t) = V exp(L t) V^-1 x(0), whose cotangent has rank one."""
    (A, _), (x, g) = tied(40), torch.randn(2, 40, 3)

    def propagated(A):
        L, V = linalg.eig(A)
        return (V @ (L.exp() * linalg.solve(V, x.to(V))).unsqueeze(-1)).squeeze(-1).real

    assert_right(pulled_back(propagated, A, g), A, g.unsqueeze(-1) * x.unsqueeze(-2))


def test_reordered_vectors_are_not_taken_for_the_original():
    A, G = tied(40)

    def swapped(A):
        L, V = linalg.eig(A)
        V = V.flip(-1)
        return (V * L.flip(-1).exp().unsqueeze(-2) @ linalg.inv(V)).real

    assert shares(errors(pulled_back(swapped, A, G), A, G)).wrong == 0


def test_the_tap_changes_no_gradient_away_from_ties():
    A = torch.randn(4, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(exponential(linalg), A, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(exponential(linalg), A)


@pytest.mark.parametrize("op", ["eig", "untapped eig"])
def test_sparse_cotangents_at_diagonal_matrices(op):
    for values in ([1, 1], [1, 1, 3], [2, 2, 2]):
        problem = with_values(op, values, 300, rotated=False)
        problem = problem._replace(G=problem.G.round() * (torch.rand(problem.G.shape) < 0.5))
        if 3 in values:
            loss = plus_sum(projector, torch.log)
            assert shares(problem.judge(loss, floor=1)(problem.gradients(linalg, loss))).right == 1
        for loss in [of(torch.sqrt), of(torch.log)]:
            found = shares(problem.judge(loss, floor=1)(problem.gradients(linalg, loss)))
            assert found.wrong == 0 and (found.right > 0.8 or op != "eig")


@pytest.mark.parametrize("op", ["eig", "untapped eig"])
@pytest.mark.parametrize("n", [3, 4, 6])
def test_each_entry_at_an_equicorrelation_matrix(op, n):
    """A tied vector may be exactly zero in that entry."""
    problem = Problem(op, ((torch.eye(n) + 0.5).repeat(n * n, 1, 1),), torch.eye(n * n).view(1, -1, n, n))
    found = shares(problem.judge(of(torch.log), floor=0.1)(problem.gradients(linalg, of(torch.log))))
    assert found.right == 1 if op == "eig" else found.wrong == 0


def test_the_tap_does_not_keep_the_vectors_alive():
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        V = linalg.eig(torch.eye(3, requires_grad=True)).eigenvectors
        assert_close(linalg.inv(V) @ V, torch.eye(3, dtype=V.dtype))
        reference = weakref.ref(V)
        del V
        assert reference() is None
