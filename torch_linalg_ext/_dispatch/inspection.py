"""What may be done with a tensor without going through the dispatcher."""

import cmath

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import native, private
from .direct import DIRECT

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))

# The one test of whether a call is plain. For its tensors it returns WATCHED, DIRECT or RECORDED (direct.py).
way_of = native.functions.way


def is_plain(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor with real values, which no transform or tracer watches."""
    return (
        type(tensor) in PLAIN_TYPES and not private.is_subclass_like(tensor) and not private.is_jit_tracing()
    )


def has_tangent(tensor: Tensor) -> bool:
    return private.is_forward_grad_enabled() and unpack_dual(tensor, level=0)[1] is not None


def are_unwatched(*tensors: Tensor | None) -> bool:
    """Whether they are plain and carry no derivative, so that a kernel may be called on them directly.

    Unlike `way_of`, it may be asked beneath a compiled graph, which starts forward mode without saying so.
    """
    if way_of(*tensors) != DIRECT:
        return False
    return not private.is_forward_grad_enabled() or not any(x is not None and has_tangent(x) for x in tensors)


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph, where values cannot be read."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether code may branch on the values: that neither waits for a GPU nor misleads a tracer."""
    return tensor.is_cpu and is_plain(tensor)


def is_finite(tensor: Tensor) -> bool:
    """True only if every entry is finite. Entries whose sum overflows may make it false as well."""
    verdict: bool = native.functions.all_finite(tensor)
    return cmath.isfinite(tensor.detach().sum().item()) if verdict is NotImplemented else verdict
