"""The short way through a call that is like the one before it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native, plan, private
from . import operator
from .suspension import autocasts
from .tracing.trace import Trace


def _circumstances(args: Sequence[Tensor]) -> list[Any]:
    described: list[Any] = [(x.shape, x.dtype, x.device) for x in args]
    described += (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        autocasts(),
        native.for_cpu,
        plan.precompiler,
    )
    return described


class Repeat:
    """Of a call whose arguments are plain tensors with the batch first, and whose program runs whole."""

    def __init__(self, trace: Trace, args: Sequence[Tensor], count: int) -> None:
        self._trace, self._count = trace, count
        self._before = _circumstances(args)
        self._shared = [i for i in range(len(args)) if trace.shared[i]]

    def __call__(self, fn: Any, args: Sequence[Any]) -> Any:
        """NotImplemented unless the same program is right."""
        if not operator.is_direct(args) or _circumstances(args) != self._before:
            return NotImplemented
        trace = self._trace
        captured = trace.tensors([fn, *map(args.__getitem__, self._shared)], args)
        if isinstance(captured, str) or (captured and not operator.is_direct(captured)):
            return NotImplemented
        operands = [*args, *captured]
        if torch.is_grad_enabled() and private.any_requires_grad(*operands):
            if private.checkpoint_hooks():
                return NotImplemented
            operands = trace.to_save(operands)
        return trace.packed(operator.directly(trace.program, operands, trace.summed, self._count))
