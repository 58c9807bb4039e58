"""What a call saves for its backward pass, which needs every input, where torch's ops may need none.

A program may edit an input before then, as in `h += fused(h)`. Nothing tells of an edit before it happens,
and one through `data`, NumPy or a batch norm leaves no mark. So small inputs are always copied, and so is a
batch that NumPy can reach. Copying all the large ones would cost time and memory: each chain of calling lines
does that until one backward pass has shown which of them it edits, and copies only those from then on.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.inspection import PLAIN_TYPES, is_free_to_read
from .capture.places import users_calls

_MOST_ALWAYS_COPIED = 1 << 16  # entries


def _stored(x: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, whose copy could be huge."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())] if 0 in x.stride() else x


def _may_copy(x: Tensor) -> bool:
    """A copy without the repeats would give all their gradients to the first."""
    return not x.requires_grad or _stored(x).shape == x.shape


def _copy(x: Tensor) -> Tensor:
    return x.clone() if (own := _stored(x)).shape == x.shape else own.clone().expand(x.shape)


def _is_lent_to_numpy(x: Tensor) -> bool:
    return is_free_to_read(x) and not (x.untyped_storage().resizable() or x.is_shared())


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
        for i, (x, _) in self._versions.items():  # not every edit changes the version
            if is_free_to_read(x) and not torch.equal(x, self._copies[i]):
                changed.add(i)
        self._edited[self._line] = self._edited.get(self._line, set()) | changed
        self._versions, self._copies = {}, {}

    def __del__(self) -> None:
        if not self._changed():
            self._edited.setdefault(self._line, set())


class Copies:
    def __init__(self) -> None:
        self._edited: dict[Any, set[int]] = {}  # by the calling lines, the places of the large operands

    def of(self, operands: Sequence[Tensor], shared: Sequence[bool]) -> list[Tensor]:
        """What a call that autograd records should take in their place."""
        saved, large = list(operands), {}
        if private.is_jit_tracing() or torch.compiler.is_compiling():
            return saved
        for i, x in enumerate(operands):
            if type(x) not in PLAIN_TYPES or x.is_inference():
                continue
            if x.numel() <= _MOST_ALWAYS_COPIED:
                saved[i] = x.clone()
            elif not _may_copy(x):
                continue
            elif _stored(x).numel() <= _MOST_ALWAYS_COPIED or (not shared[i] and _is_lent_to_numpy(x)):
                saved[i] = _copy(x)
            else:
                large[i] = x
        if not large:
            return saved
        edited = self._edited.get(lines := (users_calls(), *large))
        copies = {i: _copy(x) for i, x in large.items() if edited is None or i in edited}
        saved = [copies.get(i, x) for i, x in enumerate(saved)]
        if edited is None:
            # Autograd calls a hook only if it needs that tensor's gradient, so each has one.
            witness = _Witness(self._edited, lines, large, copies)
            for i, x in enumerate(saved):
                if x.requires_grad:
                    saved[i] = x.view_as(x) if x is operands[i] else x
                    saved[i].register_hook(witness.in_backward)
        return saved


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
