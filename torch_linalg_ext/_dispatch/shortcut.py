"""For the few ops that torch finishes, on one matrix, in less time than our argument checks take."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import native, plan
from .kernel import OMIT_CLEAN_INFO, Kernel
from .private import in_dual_level, is_function_mode_enabled, is_jit_tracing, is_subclass_like

_REAL = (torch.float32, torch.float64)


def shortcut(kernel: Kernel, flags: int, *operands: Tensor) -> tuple[Tensor, ...] | None:
    """The kernel's outputs and then None, if this is an ordinary call on one real matrix and it succeeds.

    The library checks the operands against the kernel's signature. Whatever it refuses, or reports as
    failed, gives None here, so that the op's body can say why. The flags must not add outputs.
    """
    if is_compiling() or in_dual_level() or is_function_mode_enabled() or is_jit_tracing():
        return None
    for x in operands:
        if type(x) is not Tensor or x.requires_grad or is_subclass_like(x):
            return None
    first = operands[0]
    if first.ndim != 2 or not first.is_cpu or first.dtype not in _REAL:
        return None
    if plan.record is not None or plan.precompiler is not None:
        return None
    op, request = native.cpu.kernels[kernel.name]
    try:
        outputs = op(request | kernel.fixed_flags | flags | OMIT_CLEAN_INFO, *operands)
    except RuntimeError:
        return None
    return outputs if outputs[kernel.info_place] is None and outputs[0] is not None else None
