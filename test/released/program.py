"""The program that version 0.1.0 exported into this folder, as it was and after decomposition."""

import torch

from torch_linalg_ext import complex, isclose, linalg, polar


def inputs():
    A = torch.arange(18, dtype=torch.float64).square().sin().view(2, 3, 3)
    return A, A @ A.mT + torch.eye(3)


def calls(linalg, A, P, matrix_function):
    """Every output is free of signs and order, so torch.linalg gives the same."""
    L = linalg.cholesky(P)
    return [
        linalg.solve(A, P),
        linalg.solve_ex(A, P[..., 0])[0],
        linalg.inv(A),
        linalg.det(A),
        *linalg.slogdet(A),
        L,
        linalg.solve_triangular(L, A, upper=False),
        *linalg.qr(A),
        linalg.qr(A, "reduced" if linalg is torch.linalg else "r")[1],
        linalg.eigh(P)[1].square(),
        linalg.eigvalsh(P),
        linalg.svd(A)[0].square(),
        linalg.svdvals(A),
        linalg.pinv(A),
        linalg.eig(A)[0].abs().sum(-1),
        linalg.eigvals(A).abs().sum(-1),
        *map(matrix_function, ("sqrt", "log", "exp")),
    ]


class Program(torch.nn.Module):
    def forward(self, A, P):
        shared = calls(linalg, A, P, lambda name: getattr(linalg, f"matrix_{name}h")(P))
        own = [
            linalg.matrix_powh(P, 2.0),
            linalg.cholesky_solve(A, linalg.cholesky(P)),
            linalg.nearest_rotation(P),
            isclose(A, A.mT),
            complex(A, P),
            polar(A, P),
        ]
        return shared, own, linalg.polar(P), linalg.eigh_ex(P)
