"""Importing this module makes every op take DTensors.

The matrices of a batch are independent, so each process runs a primitive on its own part of the batch.
Autograd records that local call, and the derivative formulas never see a DTensor.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

if not torch.distributed.is_available():
    raise ImportError("torch_linalg_ext.distributed needs a build of torch that has torch.distributed.")

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ._dispatch.failure import ANY_PHASE, PLAIN, Fallible
from ._dispatch.kernel import Tensors
from ._dispatch.primitive import Primitive
from ._dispatch.shapes import broadcast_shapes

__all__: list[str] = []


class _WithDefinedGradient(torch.autograd.Function):
    """The identity. It turns a gradient of None, which `redistribute` cannot take, into zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class _Operand:
    """A DTensor as a batch of items of the given rank. Batch axes count from the right, as -1, -2, ..."""

    def __init__(self, x: Tensor, rank: int, mesh: DeviceMesh) -> None:
        if not isinstance(x, DTensor):
            if x.ndim > 0:
                raise RuntimeError(
                    f"torch_linalg_ext: got a DTensor and a plain tensor of shape {tuple(x.shape)}; "
                    "make both DTensors, for example with distribute_tensor"
                )
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        if x.device_mesh != mesh:
            raise RuntimeError(
                f"torch_linalg_ext: DTensors must be on the same mesh, but got {mesh} and {x.device_mesh}"
            )
        self.tensor = x
        self.batch = x.shape[: x.ndim - rank]

    def spans(self, axis: int, batch: Sequence[int]) -> bool:
        """Whether it has this axis of the whole batch, and is not broadcast along it."""
        return -axis <= len(self.batch) and self.batch[axis] == batch[axis]

    def sharded_axis(self, mesh_dim: int, batch: Sequence[int]) -> int | None:
        placement = self.tensor.placements[mesh_dim]
        if type(placement) is not Shard:
            return None
        axis = placement.dim - len(self.batch)
        return axis if axis < 0 and self.spans(axis, batch) else None

    def local(self, axes: Sequence[int | None], batch: Sequence[int]) -> Any:
        """This process's part, when each dimension of the mesh splits the given axis of the batch."""
        placements: list[Placement] = []
        of_gradient: list[Placement] = []
        for axis in axes:
            is_split = axis is not None and self.spans(axis, batch)
            placements.append(Shard(len(self.batch) + axis) if axis and is_split else Replicate())
            # An operand that all shards share gets a term of its gradient from each.
            of_gradient.append(placements[-1] if axis is None or is_split else Partial())
        if self.tensor.placements == tuple(placements):
            return self.tensor.to_local(grad_placements=of_gradient)
        moved = self.tensor.redistribute(placements=placements)
        return _WithDefinedGradient.apply(moved.to_local(grad_placements=of_gradient))


def _axis_to_split(operands: Sequence[_Operand], mesh_dim: int, batch: Sequence[int]) -> int | None:
    """That of the largest operand whose batch is already split, so that the least data moves."""
    by_size = sorted(operands, key=lambda operand: -operand.tensor.numel())
    axes = (operand.sharded_axis(mesh_dim, batch) for operand in by_size)
    return next((axis for axis in axes if axis is not None), None)


def _from_parts(y: Tensor, mesh: DeviceMesh, axes: Sequence[int | None], batch: Sequence[int]) -> DTensor:
    placements = [Replicate() if axis is None else Shard(len(batch) + axis) for axis in axes]
    # Shards may be uneven, so the whole shape cannot be inferred from this part's.
    shape = torch.Size((*batch, *y.shape[len(batch) :]))
    stride = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(y.resolve_conj().contiguous(), mesh, placements, shape=shape, stride=stride)


def _all_of_parts(flag: Tensor, mesh: DeviceMesh, axes: Sequence[int | None]) -> Tensor:
    placements = [Replicate() if axis is None else Partial("min") for axis in axes]
    parts = DTensor.from_local(flag.int(), mesh, placements)
    return parts.redistribute(placements=[Replicate()] * mesh.ndim).bool()


def _run_on_shards(primitive: Any, args: tuple[Any, ...]) -> Tensors:
    """Runs a primitive, or anything else that has `ranks` and treats the items of a batch one by one."""
    mesh = next(x.device_mesh for x in args if isinstance(x, DTensor))
    given = enumerate(zip(args, primitive.ranks, strict=False))
    operands = {position: _Operand(x, rank, mesh) for position, (x, rank) in given if x is not None}
    batch = broadcast_shapes(*(operand.batch for operand in operands.values()))
    axes = [_axis_to_split(list(operands.values()), mesh_dim, batch) for mesh_dim in range(mesh.ndim)]

    local = [operands[i].local(axes, batch) if i in operands else x for i, x in enumerate(args)]
    if isinstance(primitive, Fallible) and local[-1] == PLAIN:
        local[-1] = ANY_PHASE  # as for every tensor subclass
    outputs = primitive(*local)

    if getattr(primitive, "reduces", False):
        return (_all_of_parts(outputs[0], mesh, axes),)
    return tuple(y if y is None else _from_parts(y, mesh, axes, batch) for y in outputs)


Primitive.subclass_handlers[DTensor] = _run_on_shards
