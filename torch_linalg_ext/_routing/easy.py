"""Values on which LAPACK beats our kernels, whatever the batch.

It skips the steps that a diagonal matrix does not need, and it has no slower method for graded ones. A pack
takes every step that any of its lanes might need.
"""

from collections.abc import Callable

from torch import Tensor

from .._dispatch.inspection import is_free_to_read
from .._fallbacks.grading import has_graded_variables


def is_worth_a_look(A: Tensor) -> bool:
    """At smaller sizes a look at the values would cost about what it could save."""
    return A.shape[-1] > 32 and is_free_to_read(A)


def _is_graded(A: Tensor) -> bool:
    """As Gram matrices of low rank are."""
    return bool(has_graded_variables(A).any())


def _is_diagonal(A: Tensor) -> bool:
    """Judged by two rows of each matrix, since reading all would take as long as LAPACK does."""
    return not A[..., -1, :-1].count_nonzero() and not A[..., 0, 1:].count_nonzero()


EASY_FOR_TORCH: dict[str, Callable[[Tensor], bool]] = {
    **dict.fromkeys(("linalg_eig", "linalg_eigvals", "linalg_lstsq", "linalg_qr"), _is_diagonal),
    "linalg_eigh": _is_graded,
    "linalg_eigvalsh": lambda A: _is_diagonal(A) or _is_graded(A),
}
