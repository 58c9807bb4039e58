"""Losses assembled by hand from a decomposition, matrices with ties, and true derivatives by differences."""

from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from torch_linalg_ext import linalg

OPS = ["eigh", "svd", "generalized_eigh", "eig"]


def pencil_by_torch(A, B):
    whitening = torch.linalg.inv(torch.linalg.cholesky(B))
    L, V = torch.linalg.eigh(whitening @ A @ whitening.mH)
    return L, whitening.mH @ V


def factors(module, op, A, B=None):
    """(U, L, W), with L ascending, of which a matrix function is U f(L) W. An "untapped eig" has an inverse
    that `eig` cannot see."""
    if op == "svd":
        U, S, Vh = module.svd(A, full_matrices=False)
        return U.flip(-1), S.flip(-1), Vh.flip(-2)
    if op in ("eig", "untapped eig"):
        L, V = module.eig(A)
        W = (module if op == "eig" else torch.linalg).inv_ex(V).inverse
        order = L.real.argsort(stable=True)
        columns = order.unsqueeze(-2).expand_as(V)
        return V.gather(-1, columns), L.gather(-1, order), W.gather(-2, columns.mT)
    A = (A + A.mH) / 2
    if op == "eigh":
        L, V = module.eigh(A)
    else:
        B = torch.eye(A.shape[-1]) if B is None else (B + B.mH) / 2
        L, V = (linalg.generalized_eigh if module is linalg else pencil_by_torch)(A, B.to(A))
    return V, L, V.mH


def inner(X, G):
    return (X * G).real.sum((-2, -1))


def of(*functions):
    """A loss takes the factors and two cotangents."""
    return lambda U, L, W, G: sum(inner(U * f(L).unsqueeze(-2) @ W, G[k]) for k, f in enumerate(functions))


def plus_sum(loss, f):
    return lambda U, L, W, G: loss(U, L, W, G) + f(L).real.sum(-1)


def hencky(U, L, W, G):
    """The stress of a logarithmic strain, with its trace."""
    strain = L.log()
    return inner(U * (2 * strain + 1.5 * strain.sum(-1, keepdim=True)).unsqueeze(-2) @ W, G[0])


def last_vector(U, L, W, G):
    return inner(U[..., -1:] @ W[..., -1:, :], G[0])


def projector(U, L, W, G):
    return inner(U[..., :-1] @ W[..., :-1, :], G[0])


def widened(dtype):
    return torch.promote_types(dtype, torch.float64)


class Problem(NamedTuple):
    op: str
    operands: tuple
    G: torch.Tensor

    def loss(self, module, loss, *operands):
        return loss(*factors(module, self.op, *operands), self.G.to(operands[0]))

    def gradients(self, module, loss, device="cpu", create_graph=False):
        operands = [x.to(device, copy=True).requires_grad_() for x in self.operands]
        total = self.loss(module, loss, *operands).sum()
        return [g.detach().cpu() for g in torch.autograd.grad(total, operands, create_graph=create_graph)]

    def judge(self, loss, step=1e-5, floor=0):
        """A function of gradients that gives each matrix's error, along eight directions. It is relative to
        the true slopes, or to `floor` if they are less."""
        wide = [x.to(widened(x.dtype)) for x in self.operands]
        directions = [torch.randn(8, *x.shape, dtype=x.dtype) for x in wide]
        ahead, behind = (
            self.loss(torch.linalg, loss, *(x + h * E for x, E in zip(wide, directions, strict=True)))
            for h in (step, -step)
        )
        truth = (ahead - behind) / (2 * step)

        def errors(gradients):
            slopes = sum(inner(g.conj(), E) for g, E in zip(gradients, directions, strict=True))
            return (slopes - truth).norm(dim=0) / truth.norm(dim=0).clamp(min=floor)

        return errors


def with_values(op, values, count, dtype=torch.float32, *, rotated=True, ulps=0, rows=None):
    """The second value is moved by so many ulps. `rows` makes a tall matrix for svd."""
    n, wide = len(values), widened(dtype)
    values = torch.tensor(values, dtype=torch.float64).repeat(count, 1)
    values[:, 1] *= 1 + torch.as_tensor(ulps, dtype=torch.float64) * torch.finfo(dtype).eps

    def orthonormal(m):
        start = torch.randn(count, m, n, dtype=wide) if rotated else torch.eye(m, n, dtype=wide)
        return torch.linalg.qr(start.expand(count, m, n)).Q

    skew = torch.eye(n) + 0.25 * rotated * torch.randn(count, n, n, dtype=wide) / n**0.5
    left = right = orthonormal(n)
    if op == "svd":
        left = orthonormal(rows or n)
    elif op != "eigh":
        left = skew @ left
        right = left.inverse().mH if op.endswith("eig") else left
    A = (left * values.unsqueeze(-2) @ right.mH).to(dtype)
    operands = (A, (skew @ skew.mH).to(dtype)) if op == "generalized_eigh" else (A,)
    return Problem(op, operands, torch.randn(2, *A.shape, dtype=dtype))


class Shares(NamedTuple):
    right: float
    nan: float
    wrong: float


def shares(errors):
    """A gradient is right within 1%."""
    right, nan = errors < 0.01, errors.isnan()
    return Shares(*(x.double().mean().item() for x in (right, nan, ~(right | nan))))


def reentrant(function, A):
    return checkpoint(function, A, use_reentrant=True)


def check_a_checkpoint(op, translate, run=reentrant):
    """The factors leave a reentrant checkpoint, for a function that vanishes at their exact tie."""
    decompose = translate(lambda A: factors(linalg, op, A * 1))
    for value, f in ((1, torch.log), (2, lambda L: L - 2)):
        problem = with_values(op, [value, value, 5], 9, rotated=False)
        problem = problem._replace(operands=problem.operands[:1])
        A = problem.operands[0].clone().requires_grad_()
        of(f)(*run(decompose, A), problem.G).sum().backward()
        errors = problem.judge(of(f))([A.grad])
        assert not (errors > 0.01).any() if op == "eig" else errors.max() < 1e-3
