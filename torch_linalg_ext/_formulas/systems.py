"""The gradient of the matrix of a linear system A X = B, whose derivative has saved A and X."""

from typing import Any

from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.unused import spare_unused
from .algebra import H, mm

_LEAST_SHARED = 1 << 14  # entries in all the gradients that autograd would otherwise have to sum


def _is_shared(call: Call) -> bool:
    """Whether one plain matrix serves a batch of right-hand sides so long that it pays to know."""
    A, X = call.saved
    if not call.unwatched or X.ndim == 2 or A.shape[:-2].numel() != 1:
        return False
    return bool(X.shape[:-2].numel() > 1 and X.shape[:-1].numel() * A.shape[-1] >= _LEAST_SHARED)


def wants_each_gradient(call: Call) -> bool:
    """Whether a backward kernel should give every system its own gradient of A."""
    return call.needed[0] and not _is_shared(call)


def matrix_gradient(call: Call, gX: Tensor, gB: Tensor) -> Any:
    """-gB X^H. For a shared A it is summed as it is made, by laying the systems side by side."""
    X = call.saved[1]
    if not _is_shared(call):
        return mm(-gB, H(X))
    # The sum would mix the systems, so those that are not used must first lose their NaNs.
    used: list[Any] = [spare_unused(Y, 2, [(gX, 2)]) for Y in (gB, X)]
    gB, X = (Y.mT.flatten(0, -2) for Y in used)
    return -mm(gB.mT, X.conj()).view(call.saved[0].shape)
