"""The norms that need singular values. The other orders are sums and maxima, and stay with torch."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.checks import as_number, check_choice, check_dense, check_matrix
from .._dispatch.failure import MASKED, PLAIN, Policy
from .._dispatch.kernel import Tensors
from .._dispatch.operator import Run, fallible_operator, in_float32, operator
from .._dispatch.primitive import on_batches
from .._dispatch.replay import then
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._formulas.masking import unless_failed
from .svd import SVDVALS

Order = float | str
Dims = int | Sequence[int] | None

_SPECTRAL_ORDERS = (2, -2, "nuc")


def _is_spectral(order: Any) -> bool:
    return (
        isinstance(order, (int, str, numbers.Real, torch.SymInt, torch.SymFloat))
        and order in _SPECTRAL_ORDERS
    )


def from_singular_values(
    run: Run, policy: Policy, A: Tensor, function: Callable[[Tensor], Tensor]
) -> Tensors:
    """A function of each matrix's singular values, and `info`."""
    values, info = SVDVALS.with_info(run, A, policy)
    if policy[1] != MASKED:
        return then(lambda S: on_batches(function, (1,), S), values), info
    return unless_failed(policy, info, lambda S: on_batches(function, (1,), S), values), info


def _reduced(S: Tensor, order: Order | None) -> Tensor:
    """The norm, from the singular values. Tied extremes share the gradient, as in torch."""
    return S.sum(-1) if order == "nuc" else S.amax(-1) if order == 2 else S.amin(-1)


def _matrix_dims(op: str, A: Tensor, dim: Sequence[int]) -> tuple[int, int]:
    if A.ndim < 2:
        raise RuntimeError(f"{op}: A must have at least 2 dimensions, but got shape {tuple(A.shape)}")
    if len(dim) != 2:
        raise RuntimeError(f"{op}: dim must name two dimensions, but got {tuple(dim)}")
    if not all(-A.ndim <= d < A.ndim for d in dim):
        raise IndexError(f"{op}: dim {tuple(dim)} is out of range for A of shape {tuple(A.shape)}")
    if dim[0] % A.ndim == dim[1] % A.ndim:
        raise RuntimeError(f"{op}: dim must name two different dimensions, but got {tuple(dim)}")
    return dim[0] % A.ndim, dim[1] % A.ndim


def _converted(op: str, A: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or not (A.is_floating_point() or A.is_complex()):
        return A
    if dtype.is_complex != A.is_complex() or torch.promote_types(A.dtype, dtype) != dtype:
        kind = "complex" if A.is_complex() else "real"
        raise RuntimeError(f"{op}: dtype must be {kind} and as wide as A's {A.dtype}, but got {dtype}")
    return A.to(dtype)


def _spectral_norm(
    run: Run,
    op: str,
    policy: Policy,
    A: Tensor,
    order: Order,
    dim: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype | None,
) -> Tensors:
    check_dense(op, "A", A)
    dims = _matrix_dims(op, A, dim)
    is_empty = A.shape[dims[0]] == 0 or A.shape[dims[1]] == 0
    if is_empty and order == -2:
        raise IndexError(f"{op}: A of shape {tuple(A.shape)} has no least singular value")

    def reduce(S: Tensor) -> Tensor:
        return _reduced(S, "nuc" if is_empty else order)

    def measure(A: Tensor) -> Tensors:
        check_matrix(op, A)
        matrices = A if dims == (A.ndim - 2, A.ndim - 1) else A.movedim(dims, (-2, -1))
        norm, info = from_singular_values(run, policy, matrices, reduce)
        if keepdim:
            norm = norm.unsqueeze(min(dims)).unsqueeze(max(dims)).clone()
        return (norm,) if info is None else (norm, info)

    norm, *info = in_float32(op, measure, A=_converted(op, A, dtype))
    return norm, *(info or [None])


def _measure(
    run: Run,
    op: str,
    policy: Policy,
    A: Tensor,
    order: Order,
    dim: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype | None,
) -> Tensors:
    if policy[1] == MASKED:
        check_choice(op, "ord", order, _SPECTRAL_ORDERS)
    elif not _is_spectral(order):
        return torch.linalg.matrix_norm(A, order, dim, keepdim, dtype=dtype), None
    return _spectral_norm(run, op, policy, A, order, dim, keepdim, dtype)


def _measure_any(
    run: Run, A: Tensor, order: Order | None, dim: Dims, keepdim: bool, dtype: torch.dtype | None
) -> Any:
    dims = range(A.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    if order is None or not _is_spectral(order) or len(dims) != 2:
        return torch.linalg.norm(A, order, dim, keepdim, dtype=dtype)
    return _spectral_norm(run, "linalg.norm", ("linalg.norm", PLAIN), A, order, dims, keepdim, dtype)[0]


_OPTIONS = "bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"
# Each has a plain and an _ex form. Only the orders that we compute widen 16-bit floats.
_BY_NUMBER, _BY_NAME = (
    fallible_operator(f"linalg_matrix_norm{head}, int[] dim=[-2, -1], {_OPTIONS} result", _measure, ())
    for head in ("(Tensor self, Scalar ord", '.str_ord(Tensor self, str ord="fro"')
)
_norm_by_number, _norm_by_name = (
    operator(f"linalg_norm{head}, int[1]? dim=None, {_OPTIONS}", ())(_measure_any)
    for head in ("(Tensor self, Scalar? ord=None", ".ord_str(Tensor self, str ord")
)


def _renamed(op: str, dim: Any, keepdim: bool, numpy_names: dict[str, Any]) -> tuple[Any, bool]:
    """`dim` and `keepdim`, which torch also takes as `axis` and `keepdims`."""
    for name in numpy_names:
        if name not in ("axis", "keepdims"):
            raise TypeError(f"{op}: got an unexpected keyword argument {name!r}")
    return numpy_names.get("axis", dim), numpy_names.get("keepdims", keepdim)


@result_type()
class MatrixNormEx(NamedTuple):
    result: Tensor
    info: Tensor


def matrix_norm(
    input: Tensor,
    ord: Order = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Out = None,
    **numpy_names: Any,
) -> Tensor:
    """The norm of the matrices along `dim`, as in torch.

    Orders 2, -2 and "nuc" are the largest, the least and the sum of the singular values; for them a
    non-finite matrix raises `LinAlgError`.
    """
    dim, keepdim = _renamed("linalg.matrix_norm", dim, keepdim, numpy_names)
    if not _is_spectral(ord):
        return torch.linalg.matrix_norm(input, ord, dim, keepdim, dtype=dtype, out=out)
    plain, _ = _BY_NAME if isinstance(ord, str) else _BY_NUMBER
    return deliver("linalg.matrix_norm", plain(input, ord, dim, keepdim, dtype), out)


def matrix_norm_ex(
    input: Tensor,
    ord: Order,
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    check_errors: bool = False,
    out: Outs = None,
) -> MatrixNormEx:
    """`matrix_norm` of order 2, -2 or "nuc", which returns `(result, info)` instead of raising."""
    _, ex = _BY_NAME if isinstance(ord, str) else _BY_NUMBER
    results = ex(input, as_number(ord), dim, keepdim, dtype, check_errors)
    return deliver_as(MatrixNormEx, "linalg.matrix_norm_ex", results, out)


def norm(
    input: Tensor,
    ord: Order | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Out = None,
    **numpy_names: Any,
) -> Tensor:
    """The norm of vectors or matrices, as in torch. The matrix norms are those of `matrix_norm`."""
    dim, keepdim = _renamed("linalg.norm", dim, keepdim, numpy_names)
    if not _is_spectral(ord):
        return torch.linalg.norm(input, ord, dim, keepdim, dtype=dtype, out=out)
    op = _norm_by_name if isinstance(ord, str) else _norm_by_number
    return deliver("linalg.norm", op(input, ord, [dim] if isinstance(dim, int) else dim, keepdim, dtype), out)


routes.composed(_BY_NUMBER[0], _BY_NAME[0], _norm_by_number, _norm_by_name)
