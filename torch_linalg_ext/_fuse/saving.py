"""What a call saves for its backward pass, which needs every input, where torch's ops may need none.

A program may edit an input before then, as in `h += fused(h)`. Nothing tells of an edit before it happens,
and copying always would cost time and memory. So each calling line copies all its inputs until one backward
pass has shown which of them it edits, and only those from then on.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.inspection import PLAIN_TYPES, is_free_to_read
from .capture.places import users_call


def _may_copy(x: Tensor) -> bool:
    """Not an expanded tensor, whose copy could be huge."""
    return (
        type(x) in PLAIN_TYPES
        and not x.is_inference()
        and all(stride or size < 2 for size, stride in zip(x.shape, x.stride(), strict=True))
    )


class _Witness:
    """Of one call. It lives as long as that call's part of autograd's graph."""

    def __init__(
        self, edited: dict[Any, set[int]], line: Any, operands: dict[int, Tensor], copies: dict[int, Tensor]
    ) -> None:
        self._edited, self._line = edited, line
        self._copies = {i: x.detach() for i, x in copies.items()}
        self._versions = {i: (x.detach(), private.version(x)) for i, x in operands.items()}

    def _changed(self) -> set[int]:
        return {i for i, (x, version) in self._versions.items() if private.version(x) != version}

    def in_backward(self, gradient: Tensor) -> None:
        changed = self._changed()
        for i, (
            x,
            _,
        ) in self._versions.items():  # an edit through `data` or NumPy leaves the version as it was
            if is_free_to_read(x) and not torch.equal(x, self._copies[i]):
                changed.add(i)
        self._edited[self._line] = self._edited.get(self._line, set()) | changed
        self._versions, self._copies = {}, {}

    def __del__(self) -> None:
        if not self._changed():
            self._edited.setdefault(self._line, set())


class Copies:
    def __init__(self) -> None:
        self._edited: dict[Any, set[int]] = {}  # by the calling line, the places of the operands

    def are_needless(self) -> bool:
        edited = self._edited.get(users_call())
        return edited is not None and not edited

    def of(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """What a call that autograd records should take in their place."""
        if private.is_jit_tracing() or torch.compiler.is_compiling():
            return list(operands)
        edited = self._edited.get(line := users_call())
        places = range(len(operands)) if edited is None else edited
        originals = {i: operands[i] for i in places if _may_copy(operands[i])}
        copies = {i: x.clone() for i, x in originals.items()}
        if edited is None:
            # Autograd calls a hook only if it needs that tensor's gradient, so each has one.
            witness = _Witness(self._edited, line, originals, copies)
            copies |= {i: x.view_as(x) for i, x in enumerate(operands) if i not in copies and x.requires_grad}
            for x in filter(lambda x: x.requires_grad, copies.values()):
                x.register_hook(witness.in_backward)
        return [copies.get(i, x) for i, x in enumerate(operands)]


def past_checkpoint(captured: Sequence[Tensor], saved: Sequence[Tensor]) -> Any:
    """A context in which the constants and parameters that a function closes over are saved as they are.

    A checkpoint needs its second run to save the same tensors as its first. But the second may use another
    trace, in which a number has become an input, say."""
    hooks = private.checkpoint_hooks()
    if not (hooks and captured) or private.are_transforms_active():
        return contextlib.nullcontext()
    (pack, unpack), kept = hooks, {id(y) for x, y in zip(captured, saved, strict=True) if x.grad_fn is None}
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: (x, None) if id(x) in kept else (None, pack(x)),
        lambda pair: unpack(pair[1]) if pair[0] is None else pair[0],
    )
