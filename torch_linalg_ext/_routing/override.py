"""`override`: sends this thread's calls of torch's functions along the routes.

Torch checks a call's keywords and Python types before it shows the call to a mode, and it takes the mode
off the stack while the mode runs, so our ops' own calls of torch.linalg do not come back here.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from .._dispatch import private
from .._dispatch.routes import Declined
from . import enable, gate, reruns
from .functions import FUNCTIONS, Overload, bind, has_subclass
from .route import SUBCLASS

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _as_tuple(out: Any) -> tuple[Tensor, ...]:
    return (out,) if isinstance(out, Tensor) else tuple(out)


def _refusal(values: Sequence[Any]) -> str | None:
    if has_subclass(values):
        return SUBCLASS
    if private.is_jit_tracing():
        return "torch.jit.trace is recording"
    return "a backward pass may run it again, outside override()" if reruns.may_run_twice() else None


def _routed(overload: Overload, values: list[Any], out: Any) -> Any:
    """Our result, or None if the call is left to torch."""
    if reason := _refusal(values):

        def refuse(*_: Any) -> NoReturn:
            raise Declined(reason)

        return gate.attempt(overload.route, refuse, values)  # which a report counts
    if out is None:
        return overload.attempt(None, *values)
    return gate.filled(overload.route, overload.around, values, _as_tuple(out))


def _traced(overload: Overload, values: list[Any], out: Any) -> Any:
    if out is not None and any(x.numel() == 0 or x.requires_grad for x in _as_tuple(out)):
        return None  # Dynamo cannot follow a resize
    if has_subclass(values) or reruns.is_possible:
        return None
    result = overload.traced(values)
    return result if out is None else overload.route.fill(result, _as_tuple(out))


def _is_overridden() -> bool:
    """Whether this thread is in a block. The question goes down its modes as a call would."""
    return has_torch_function_unary(None) and handle_torch_function(_is_overridden, ())


class _Override(TorchFunctionMode):
    """It has no state, and torch keeps a stack of modes for each thread, so one instance can be shared."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in FUNCTIONS and not enable.is_enabled:
            kwargs = kwargs or {}
            if found := bind(func, args, kwargs):
                overload, values = found
                result = (_traced if is_dynamo_compiling() else _routed)(overload, values, kwargs.get("out"))
                if result is not None:
                    return overload.returned(result)
                if not is_dynamo_compiling():
                    return gate.by_torch(func, *args, **kwargs)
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
            if not is_compiling() and _is_overridden():
                return function(*args, **kwargs)
            with _Override():
                return function(*args, **kwargs)

        return overridden


def override() -> _Override:
    """A context manager and decorator, inside which this thread's calls of torch go to our kernels.

    It covers the functions of `torch.linalg` that we have, their older aliases and Tensor methods
    (`inverse`, `det`, `svd`, ...), `matmul`, `bmm`, `baddbmm`, `isclose` and `allclose`. A call stays with
    torch where torch is as fast, where we reject an argument, and in a checkpoint or an
    `autograd.Function`. The others have our signs, order and ties. `enable` reaches further.
    """
    return _Override()
