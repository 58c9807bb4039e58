"""The fused program that is exported in this folder, in version 1 of its format."""

import torch

from torch_linalg_ext import fuse


def inputs(batch):
    x = torch.arange(batch * 12, dtype=torch.float64).square().sin().view(batch, 4, 3)
    return x[:, 0], x[:, 1:] @ x[:, 1:].mT + torch.eye(3), torch.arange(batch) % 3


def item(x, P, i, weight):
    J = torch.func.jacrev(lambda x: torch.stack([x.norm(), torch.atan2(x[1], x[0]), x.prod()]))(x)
    y = torch.linalg.solve(J @ P @ J.mT + torch.eye(3), weight * x).clone()
    y[1:] += torch.linalg.eigvalsh(P)[:2].log()
    z = torch.complex(y, x).exp() * torch.linalg.cholesky(P).diagonal().gather(0, i[None])
    return torch.where(y > 0, y, torch.linalg.svdvals(J)), z.abs().cumsum(0), y.argmax()


class Program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -1.0, 2.0], dtype=torch.float64))
        self.fused = fuse(item, (0, 0, 0, None), strict=True)

    def forward(self, x, P, i):
        return self.fused(x, P, i, self.weight)
