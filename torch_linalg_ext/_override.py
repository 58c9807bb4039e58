"""`override`: sends calls of torch's own functions to our ops.

Torch checks a call's keywords and Python types before it shows the call to a mode, and it takes the mode
off the stack while the mode runs, so our ops' own calls of torch.linalg do not come back here.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from . import linalg
from ._dispatch import native
from ._dispatch.dtypes import LOW_PRECISION, MATRIX_DTYPES
from ._dispatch.primitive import Primitive
from ._dispatch.results import Outs, deliver_all
from ._ops.isclose import allclose, isclose

_P = ParamSpec("_P")
_R = TypeVar("_R")

torch_types: Any = torch.return_types
_FIRST_OPERAND = ("input", "A", "a", "x", "x1")  # torch also takes NumPy's names for `input`


# Whether our kernels own a call. Each of these tests takes the call's arguments.


def owns(m: int, n: int, square_factor: bool = False) -> bool:
    longer = max(m, n)
    return (longer * longer if square_factor else m * n) <= 1024 >= longer


def _owns_tensor(x: Tensor) -> bool:
    # A subclass expects to see torch's function. Those that torch.export traces with do not mind.
    kind = type(x)
    known = kind is Tensor or kind is torch.nn.Parameter or kind in Primitive.subclass_handlers
    if not (known or torch.compiler.is_exporting()) or x.layout is not torch.strided:
        return False
    if torch.compiler.is_compiling():  # where no library can be loaded
        return x.is_cpu or x.is_cuda
    return native.backend_for(x) is not None and not torch.jit.is_tracing()


def _working_dtype(x: Tensor) -> torch.dtype:
    """Outside autocast torch rejects 16-bit floats, and callers may count on that."""
    dtype = x.dtype
    return torch.float32 if dtype in LOW_PRECISION and torch.is_autocast_enabled(x.device.type) else dtype


def _owns_matrix(A: Tensor, square_factor: bool = False) -> bool:
    if not _owns_tensor(A) or _working_dtype(A) not in MATRIX_DTYPES:
        return False
    shape = A.shape
    return len(shape) >= 2 and owns(shape[-2], shape[-1], square_factor)


def _owns_first(A: Tensor, *_: Any, driver: str | None = None, **__: Any) -> bool:
    return driver is None and _owns_matrix(A)


def _owns_system(A: Tensor, B: Tensor, **_: Any) -> bool:
    return _owns_matrix(A) and _owns_tensor(B) and _working_dtype(A) == _working_dtype(B)


def _owns_cholesky_solve(B: Tensor, input2: Tensor, *_: Any, **__: Any) -> bool:
    return _owns_system(input2, B)


def _owns_qr(A: Tensor, mode: str = "reduced", **_: Any) -> bool:
    return _owns_matrix(A) and (mode != "complete" or owns(A.shape[-2], A.shape[-2]))


def _owns_old_qr(A: Tensor, some: bool = True, **_: Any) -> bool:
    return _owns_qr(A, "reduced" if some else "complete")


def _owns_svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None, **_: Any) -> bool:
    return driver is None and _owns_matrix(A, full_matrices)


def _owns_old_svd(A: Tensor, some: bool = True, compute_uv: bool = True, **_: Any) -> bool:
    return _owns_matrix(A, compute_uv and not some)


def _owns_comparison(a: Tensor, other: Tensor, rtol: Any = 0, atol: Any = 0, *_: Any, **__: Any) -> bool:
    # Torch reads a tensor tolerance as a number, and compares a CPU scalar with a tensor on any device.
    numbers = not isinstance(rtol, Tensor) and not isinstance(atol, Tensor)
    return numbers and _owns_tensor(a) and _owns_tensor(other) and a.device == other.device


# The functions whose arguments or results differ from those of our own.


def _old_cholesky(A: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    return linalg.cholesky(A, upper=upper, out=out)


def _old_qr(A: Tensor, some: bool = True, *, out: Outs = None) -> Any:
    return torch_types.qr(tuple(linalg.qr(A, "reduced" if some else "complete", out=out)))


def _old_slogdet(A: Tensor, *, out: Outs = None) -> Any:
    return torch_types.slogdet(tuple(linalg.slogdet(A, out=out)))


def _old_svd(A: Tensor, some: bool = True, compute_uv: bool = True, *, out: Outs = None) -> Any:
    if compute_uv:
        U, S, Vh = linalg.svd(A, not some)
        V = Vh.mH.contiguous()  # as torch's is, so that callers can view it
    else:
        S = linalg.svdvals(A)
        *batch, m, n = A.shape
        U, V = (A.new_zeros((*batch, k, k), dtype=_working_dtype(A)) for k in (m, n))
    return torch_types.svd(deliver_all("svd", (U, S, V), out))


def _pinverse(A: Tensor, rcond: float = 1e-15) -> Tensor:
    return linalg.pinv(A, rcond)


def _logdet(A: Tensor) -> Any:
    sign, logabsdet = linalg.slogdet(A)
    return sign.log() + logabsdet if A.is_complex() else torch.where(sign < 0, torch.nan, logabsdet)


def _polar(A: Tensor, *, out: Outs = None) -> Any:
    return torch_types.linalg_polar(tuple(linalg.polar(A, out=out)))


class _Route(NamedTuple):
    is_owned: Callable[..., bool]
    function: Callable[..., Any]


_IN_LINALG = {
    "cholesky": _Route(_owns_first, linalg.cholesky),
    "cholesky_ex": _Route(_owns_first, linalg.cholesky_ex),
    "det": _Route(_owns_first, linalg.det),
    "eig": _Route(_owns_first, linalg.eig),
    "eigh": _Route(_owns_first, linalg.eigh),
    "eigvals": _Route(_owns_first, linalg.eigvals),
    "eigvalsh": _Route(_owns_first, linalg.eigvalsh),
    "inv": _Route(_owns_first, linalg.inv),
    "inv_ex": _Route(_owns_first, linalg.inv_ex),
    "matrix_sqrth": _Route(_owns_first, linalg.matrix_sqrth),
    "pinv": _Route(_owns_first, linalg.pinv),
    "polar": _Route(_owns_first, _polar),
    "qr": _Route(_owns_qr, linalg.qr),
    "slogdet": _Route(_owns_first, linalg.slogdet),
    "solve": _Route(_owns_system, linalg.solve),
    "solve_ex": _Route(_owns_system, linalg.solve_ex),
    "solve_triangular": _Route(_owns_system, linalg.solve_triangular),
    "svd": _Route(_owns_svd, linalg.svd),
    "svdvals": _Route(_owns_first, linalg.svdvals),
}
# Each of these is also a method of Tensor.
_IN_TORCH = {
    "allclose": _Route(_owns_comparison, allclose),
    "cholesky": _Route(_owns_first, _old_cholesky),
    "cholesky_solve": _Route(_owns_cholesky_solve, linalg.cholesky_solve),
    "det": _Route(_owns_first, linalg.det),
    "inverse": _Route(_owns_first, linalg.inv),
    "isclose": _Route(_owns_comparison, isclose),
    "logdet": _Route(_owns_first, _logdet),
    "pinverse": _Route(_owns_first, _pinverse),
    "qr": _Route(_owns_old_qr, _old_qr),
    "slogdet": _Route(_owns_first, _old_slogdet),
    "svd": _Route(_owns_old_svd, _old_svd),
}
# Not every supported torch has every name.
_ROUTES = {
    getattr(namespace, name): route
    for namespace, routes in ((torch.linalg, _IN_LINALG), (torch, _IN_TORCH), (Tensor, _IN_TORCH))
    for name, route in routes.items()
    if hasattr(namespace, name)
}


def _attempt(route: _Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Our result, or None if the call is left to torch."""
    if not args:
        args = tuple(value for name, value in kwargs.items() if name in _FIRST_OPERAND)
        kwargs = {name: value for name, value in kwargs.items() if name not in _FIRST_OPERAND}
    try:
        return route.function(*args, **kwargs) if route.is_owned(*args, **kwargs) else None
    except torch.linalg.LinAlgError:
        raise  # on a non-finite matrix torch may crash, or return finite numbers
    except (RuntimeError, TypeError):
        # Torch accepts a few arguments that we reject. For the rest it raises its own error.
        return None


def _is_overridden() -> bool:
    """Whether calls reach an override now. The question goes down this thread's modes as a call would."""
    return has_torch_function_unary(None) and handle_torch_function(_is_overridden, ())


class _Override(TorchFunctionMode):
    """It has no state, and torch keeps a stack of modes for each thread, so one instance can be shared."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _ROUTES:
            result = _attempt(_ROUTES[func], args, kwargs or {})
            if result is not None:
                return result
        elif func is _is_overridden:
            return True
        return func(*args, **kwargs) if kwargs else func(*args)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        deferring = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if any(test(function) for test in deferring):
            raise TypeError(
                "override: a generator or coroutine runs after its call has returned, so it cannot be "
                "decorated; put `with override():` around the code that drives it"
            )

        @functools.wraps(function, updated=())
        def overridden(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            # Every torch call passes through every mode, so a recursive function must not pile them up.
            if not torch.compiler.is_compiling() and _is_overridden():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return overridden


def override() -> _Override:
    """A context manager and decorator, inside which this thread's calls of torch go to our kernels.

    It covers the functions of `torch.linalg` that we have, their older aliases and Tensor methods
    (`inverse`, `det`, `svd`, ...), `isclose` and `allclose`. A call whose shape, dtype or device our kernels
    do not own, or whose arguments they reject, runs on torch as usual. The others have our order, signs,
    failures and derivatives at ties.
    """
    return _Override()
