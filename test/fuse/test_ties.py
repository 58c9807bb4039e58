"""A hand-built matrix function has its gradient at a tie, whichever part of it is fused."""

import pytest
import torch
from hand_built import OPS, check_a_checkpoint, factors, of, projector, shares, with_values
from torch.func import grad

from torch_linalg_ext import fuse, linalg, scan

pytestmark = pytest.mark.filterwarnings("ignore::torch_linalg_ext.TieWarning")

VANISHING = of(lambda L: (L / 2).log())  # at the tie


def tied(op, count=4):
    """Exact ties at diagonal matrices, and rotated ones with gaps from 0 to 1,000 ulps."""
    ulps = torch.tensor([0, 1, 10, 100, 1000]).repeat(count)
    exact, near = (
        with_values(op, [2, 2, 5], count, rotated=False),
        with_values(op, [2, 2, 5], len(ulps), ulps=ulps),
    )
    operands = tuple(map(torch.cat, zip(exact.operands, near.operands, strict=True)))
    return near._replace(operands=operands, G=torch.cat([exact.G, near.G], 1))


def errors_of(problem, loss, whole, device="cpu"):
    """whole(G, *operands) is the loss, with the batch first in G."""
    leaves = [x.to(device, copy=True).requires_grad_() for x in problem.operands]
    gradients = torch.autograd.grad(whole(problem.G.transpose(0, 1).to(device), *leaves).sum(), leaves)
    return problem.judge(loss)([g.cpu() for g in gradients])


@pytest.mark.parametrize("op", OPS)
def test_the_whole_loss(backend, op):
    problem = tied(op)
    for loss in [VANISHING, *[projector, of(torch.sqrt)] * (not backend.emulated)]:

        def item(G, *operands, loss=loss):
            return loss(*factors(linalg, op, *operands), G)

        errors = errors_of(problem, loss, fuse(item, strict=True), backend.device)
        if op == "eig" and loss is not projector:  # Its tap has nothing of a value where f is exactly 0.
            assert shares(errors).wrong == 0 and shares(errors).right > (0.3 if loss is VANISHING else 0.9)
        else:
            assert errors.max() < 1e-3


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def mapped(function):
    return lambda *operands: [y[0] for y in torch.vmap(function)(*(x[None] for x in operands))]


@pytest.mark.parametrize(
    "call", [lambda function: function, compiled, mapped], ids=["plain", "compiled", "vmap"]
)
@pytest.mark.parametrize("op", OPS[:3])
def test_the_decomposition_alone(op, call):
    fused = call(fuse(lambda *operands: factors(linalg, op, *operands), strict=True))
    errors = errors_of(tied(op), VANISHING, lambda G, *operands: VANISHING(*fused(*operands), G.unbind(1)))
    assert errors.max() < 1e-3


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_decomposition_that_leaves_a_loop(is_inside):
    def item(G, A):
        _, (L, V) = scan(lambda A, _: (A, tuple(linalg.eigh(A))), (A + A.mT) / 2, None, length=2)
        return VANISHING(V[1], L[1], V[1].mT, G)

    problem = tied("eigh")
    if is_inside:
        gradient = fuse(grad(item, 1), strict=True)(problem.G.transpose(0, 1), *problem.operands)
        errors = problem.judge(VANISHING)([gradient])
    else:
        errors = errors_of(problem, VANISHING, fuse(item, strict=True))
    assert errors.max() < 1e-3


def test_values_are_parted_as_outside():
    A, fused = torch.eye(3).repeat(2, 1, 1), fuse(linalg.eigh, strict=True)
    assert (fused(A).eigenvalues == 1).all()
    A.requires_grad_()
    assert fused(A).eigenvalues.equal(linalg.eigh(A).eigenvalues)
    assert (fuse(linalg.eigvalsh, strict=True)(A) == 1).all()
    assert not fuse(linalg.matrix_logh, strict=True)(A).any()


def test_factors_that_leave_a_reentrant_checkpoint():
    def under_vmap(f):
        mapped = torch.func.vmap(fuse(f, strict=True))
        return lambda A: tuple(y[0] for y in mapped(A[None]))

    check_a_checkpoint("eigh", lambda f: fuse(f, strict=True))
    check_a_checkpoint("eigh", under_vmap)
