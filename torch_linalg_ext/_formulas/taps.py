"""Shows eig's backward pass what the inverse of its vectors has received.

For a loss of V f(L) V^-1, autograd adds the cotangents that reach V from either side, and at a tie they
cancel. Nothing of the function is left in their sum. So `eig` has a hidden output, its *tap*, which is zero
and has no derivative. Where `inv` or `solve` finds C = V^-1 B of that very V, it sends the tap gC C^H, which
is one side alone. csrc/algorithms/tapped_turns.h reads the gradient from it. V's own cotangent stays whole.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._dispatch import private
from .._dispatch.autograd import Call
from .._dispatch.inspection import are_unwatched
from .._dispatch.kernel import Tensors
from .._dispatch.replay import then
from .algebra import H, mm
from .higher_order import Identity

_TAPS = WeakIdKeyDictionary()  # of each V: its tap, and its version


def keep_tap(V: Tensor, tap: Tensor | None) -> None:
    """With None, an inverse of V is tapped by V.detach(), in whose place a compiler may put the real tap."""
    _TAPS[V] = tap, private.version(V)


def _is_kept(V: Tensor) -> bool:
    return V in _TAPS and _TAPS[V][1] == private.version(V)


def tap_of(V: Tensor) -> Tensor | None:
    return _TAPS[V][0] if _is_kept(V) else None


def with_tap_of(V: Tensor, copy: Tensor) -> Tensor:
    """`copy`, which is V in another layout."""
    if (tap := tap_of(V)) is not None:
        keep_tap(copy, tap)
    return copy


def tap_operands(Y: Tensor | None, V: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """For the turns: the tap's cotangent, and |V^H| |V^-H|, by which its entries have entered V^H gV."""
    if Y is None:
        return V.new_zeros(V.shape[-2:]), V.real.new_zeros(V.shape[-2:])
    return Y, mm(inverse.detach().abs(), V.detach().abs()).mT


class _Tapped(Identity):
    """X, which is V^-1 B if `left`, and else what V^-1 is about to multiply from the right."""

    schema = "_linalg_tapped(Tensor X, Tensor tap, bool left) -> Tensor"
    ranks = (2, 2)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        (X,), (left,) = call.saved, call.options
        return g, None if not call.needed[1] else mm(g, H(X)) if left else mm(H(X), g)

    def jvp(self, call: Call, dX: Tensor | None, _: Tensor | None) -> Tensors:
        (X,) = call.saved
        return (torch.zeros_like(X) if dX is None else dX.expand_as(X).clone(),)


TAPPED = _Tapped()


def tapped(V: Tensor, X: Tensor, *, left: bool = True) -> Any:
    """X, as a step of a body that inverts V."""
    if not V.is_complex() or are_unwatched(V):
        return X

    def through_tap(V: Tensor, X: Tensor) -> Any:
        # A checkpoint must save the same tensors in both runs, and in one V may be an unpacked copy.
        if not (_is_kept(V) or private.saved_tensors_hook()):
            return X
        tap = tap_of(V)
        return TAPPED(X, V.detach() if tap is None else tap, left)[0]

    return then(through_tap, V, X)
