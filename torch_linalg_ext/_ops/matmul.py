"""matmul, and the batched products that routing takes from torch."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._dispatch import native, plan, private, routes, thread
from .._dispatch.checks import check_same_device
from .._dispatch.direct import DIRECT
from .._dispatch.dtypes import MATRIX_DTYPES
from .._dispatch.inspection import PLAIN_TYPES, way_of
from .._dispatch.kernel import AT_ONCE, Kernel
from .._dispatch.operator import Run, operator, unviewed
from .._dispatch.primitive import Primitive
from .._dispatch.replay import then
from .._dispatch.results import Out, deliver
from .._dispatch.shapes import LONG_BATCH, broadcast_shapes, likely_shape
from .._formulas.algebra import MATMUL

_NAME = "linalg.matmul"

_KERNEL = Kernel("matmul")
_IF_FASTER, _FOLDED, _BY_COLUMNS = (_KERNEL.bits[option] for option in ("if_faster", "folded", "by_columns"))


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested


def _is_under_autocast(x: Tensor) -> bool:
    kind = x.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _check(A: Tensor, B: Tensor) -> None:
    a, b = A.shape, B.shape
    if not a or not b:
        raise RuntimeError(
            f"{_NAME}: input and other must have at least 1 dimension, but got {tuple(a)} and {tuple(b)}"
        )
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise RuntimeError(
            f"{_NAME}: the shapes of input {tuple(a)} and other {tuple(b)} cannot be multiplied"
        )
    check_same_device(_NAME, "input", A, "other", B)
    if A.dtype != B.dtype and not _is_under_autocast(A):
        raise RuntimeError(
            f"{_NAME}: input and other must have the same dtype, but got {A.dtype} and {B.dtype}"
        )
    if len(a) > 2 and len(b) > 2 and not (len(a) == len(b) == 3 and a[0] == b[0]):
        try:
            broadcast_shapes(a[:-2], b[:-2])
        except RuntimeError:
            raise RuntimeError(
                f"{_NAME}: the batches of input {tuple(a)} and other {tuple(b)} do not broadcast"
            ) from None


def _flags(A: Tensor, B: Tensor) -> int:
    """What the plan needs to know of the layouts. A tracer's strides are not to be relied on."""
    is_traced = private.is_subclass_like(A) or private.is_subclass_like(B)
    if B.ndim < 3:
        return _IF_FASTER | _FOLDED * (A.ndim > 2 and (is_traced or A.is_contiguous()))
    return _IF_FASTER | _BY_COLUMNS * (is_traced or B.stride(-1) > 1)


def _mapped(x: Tensor) -> int:
    """How many items vmap hides behind each one that x shows."""
    return math.prod(likely_shape(torch.func.debug_unwrap(x))) // max(math.prod(likely_shape(x)), 1)


def _refusal(A: Tensor, B: Tensor) -> str | None:
    """Why torch is to multiply these, if it is."""
    backend = native.backend_for(A)
    if backend is None or A.dtype not in MATRIX_DTYPES or B.dtype != A.dtype:
        return "we have no kernel for the dtype"
    a, b = likely_shape(A), likely_shape(B)
    m, n, k = a[-2] if len(a) > 1 else 1, a[-1], b[-1] if len(b) > 1 else 1
    batch = math.prod(a[:-2] if a[:-2] == b[:-2] or len(b) < 3 else broadcast_shapes(a[:-2], b[:-2]))
    if type(A) in Primitive.subclass_handlers:
        batch = LONG_BATCH  # torch would gather some shardings that we keep
    elif private.are_transforms_active():
        batch *= LONG_BATCH if thread.current.is_asking else max(_mapped(A), _mapped(B))
    flags = _flags(A, B) | AT_ONCE * (max(len(a), len(b)) > 2 and way_of(A, B) == DIRECT)
    if flags & _FOLDED and B.requires_grad and torch.is_grad_enabled():
        return routes.SLOWER  # its gradient is one large product too
    return None if _KERNEL.scheme_of(backend, flags, A.dtype, m, n, k, batch) else routes.SLOWER


def _multiply(run: Run, A: Tensor, B: Tensor) -> Any:
    if A.ndim > 1 and B.ndim > 1:
        return run(MATMUL, A, B)[0]
    (C,) = run(MATMUL, A if A.ndim > 1 else A.unsqueeze(0), B if B.ndim > 1 else B.unsqueeze(1))
    C = C if A.ndim > 1 else C.squeeze(-2)
    return unviewed(C if B.ndim > 1 else C.squeeze(-1))


def native_request() -> tuple[int, int]:
    """For the library's own `bmm`: the request, and its flag for a B that is stored by columns."""
    return native.cpu.kernels[_KERNEL.name][1] | _IF_FASTER | AT_ONCE, _BY_COLUMNS


@operator("linalg_matmul(Tensor self, Tensor other) -> Tensor", widened=())
def _matmul(run: Run, A: Tensor, B: Tensor) -> Any:
    if _is_dense(A) and _is_dense(B):
        _check(A, B)
        is_cast = private.is_any_autocast_enabled() and _is_under_autocast(A)
        reason = "autocast" if is_cast else _refusal(A, B)
        if not reason:
            return _multiply(run, A, B)
    return then(torch.matmul, A, B)


def matmul(input: Tensor, other: Tensor, *, out: Out = None) -> Tensor:
    """`torch.matmul`, by our kernel where that is faster: on batches of small or skinny matrices.

    Everything else is torch's own product: integers, 16-bit floats, autocast, sparse and large matrices.
    """
    if type(input) in PLAIN_TYPES and type(other) in PLAIN_TYPES and out is None and not is_compiling():
        try:
            if (
                input.ndim < 3
                and other.ndim < 3
                and not private.are_transforms_active()
                and not plan.insisting
            ):
                return torch.matmul(input, other)
        except RuntimeError:
            pass  # the op names the fault
    return deliver(_NAME, _matmul(input, other), out)


@routes.alias("matmul", "linalg_matmul", widens=False)
def _routed_matmul(run: Run, A: Tensor, B: Tensor) -> Any:
    _check(A, B)
    if reason := _refusal(A, B):
        raise routes.Declined(reason)
    return _multiply(run, A, B)


@routes.alias("bmm", level="beneath autograd", widens=False)
def _bmm(run: Run, A: Tensor, B: Tensor) -> Any:
    if A.ndim != 3 or B.ndim != 3 or A.shape[0] != B.shape[0]:
        raise routes.Declined("the operands are not two batches of one length")
    return _routed_matmul(run, A, B)


@routes.alias("baddbmm", level="beneath autograd", widens=False)
def _baddbmm(run: Run, C: Tensor, A: Tensor, B: Tensor, beta: Any, alpha: Any) -> Any:
    shape = (*A.shape[:-1], *B.shape[-1:])
    if C.dtype != A.dtype or broadcast_shapes(C.shape, shape) != shape:
        raise routes.Declined("the term to add has another dtype or shape")
    # At a zero factor torch ignores what it multiplies, NaN included, but keeps it in the graph.
    if alpha == 0 or (beta == 0 and C.requires_grad) or isinstance(alpha * beta, complex) > A.is_complex():
        raise routes.Declined("a factor is zero, or does not fit the dtype")
    product = _bmm(run, A, B)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (C if beta == 1 else C * beta)
