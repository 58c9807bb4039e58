"""What may be done with a tensor without going through the dispatcher."""

import torch
from torch import Tensor

from . import native, private


def is_plain(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor with real values, which no transform or tracer watches."""
    return type(tensor) is Tensor and not private.is_subclass_like(tensor) and not private.is_jit_tracing()


def has_tangent(tensor: Tensor) -> bool:
    return private.is_forward_grad_enabled() and private.unpack_dual(tensor, 0)[1] is not None


def is_unwatched(tensor: Tensor) -> bool:
    """Whether it is plain and carries no derivative, so that a kernel may be called on it directly."""
    return (
        is_plain(tensor)
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not has_tangent(tensor)
    )


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph, where values cannot be read."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether code may branch on the values: that neither waits for a GPU nor misleads a tracer."""
    return tensor.is_cpu and is_plain(tensor)


def kernels_for(*tensors: Tensor | None) -> native.Backend | None:
    """The library for a fused derivative of these tensors. None if it must come from the formula instead,
    because it may be traced or differentiated again."""
    present = [x for x in tensors if x is not None]
    return native.backend_for(present[0]) if all(map(is_unwatched, present)) else None
