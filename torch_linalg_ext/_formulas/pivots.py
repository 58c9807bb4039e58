"""The permutation P of A = P L U, given by LAPACK's pivots."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.primitive import Primitive


class _Permute(Primitive):
    """P^T B, or with `undo` P B."""

    schema = "_linalg_lu_permute(Tensor B, Tensor pivots, bool undo) -> Tensor"
    kernel = Kernel("lu_permute")
    spares_unused = False

    def by_aten(self, B: Tensor, pivots: Tensor, undo: bool) -> Tensors:
        (m, k), count = B.shape[-2:], pivots.shape[-1]
        batch = self.batch_shape((B, pivots))
        if count == 0:
            return (B.expand(*batch, m, k).clone(),)
        shaped = torch.empty((), dtype=torch.float32, device=B.device).expand(*pivots.shape[:-1], m, count)
        rows = torch.lu_unpack(shaped, pivots.clamp(1, m), unpack_data=False)[0].argmax(-1 if undo else -2)
        return (B.expand(*batch, m, k).gather(-2, rows.unsqueeze(-1).expand(*batch, m, k)),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[1:]

    def jvp(self, call: Call, dB: Tensor, _: None) -> Tensors:
        return self(dB, *call.saved, *call.options)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        return self(g, *call.saved, not call.options[0])


PERMUTE = _Permute()


def pivoted(B: Tensor, pivots: Tensor) -> Any:
    """P^T B: the rows in the order in which the factorization takes them."""
    return PERMUTE(B, pivots, False)[0]


def unpivoted(B: Tensor, pivots: Tensor) -> Any:
    """P B."""
    return PERMUTE(B, pivots, True)[0]
