"""What may be done with a tensor without going through the dispatcher."""

import torch
from torch import Tensor

from . import private

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


def is_plain(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor with real values, which no transform or tracer watches."""
    return (
        type(tensor) in PLAIN_TYPES and not private.is_subclass_like(tensor) and not private.is_jit_tracing()
    )


def has_tangent(tensor: Tensor) -> bool:
    return private.is_forward_grad_enabled() and private.unpack_dual(tensor, 0)[1] is not None


def are_unwatched(*tensors: Tensor, is_eager: bool = False) -> bool:
    """Whether they are plain and carry no derivative, so that a kernel may be called on them directly.

    With `is_eager` the caller is not in a compiled graph, so only Python can have started forward mode.
    """
    grad_enabled, may_be_dual = torch.is_grad_enabled(), not is_eager or private.in_dual_level()
    for x in tensors:
        if type(x) not in PLAIN_TYPES or private.is_subclass_like(x):
            return False
        if (grad_enabled and x.requires_grad) or (may_be_dual and has_tangent(x)):
            return False
    return not private.is_jit_tracing()


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph, where values cannot be read."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether code may branch on the values: that neither waits for a GPU nor misleads a tracer."""
    return tensor.is_cpu and is_plain(tensor)
