"""`override`: sends this thread's calls of torch's functions along the routes.

Torch checks a call's keywords and Python types before it shows the call to a mode, and it takes the mode
off the stack while the mode runs, so our ops' own calls of torch.linalg do not come back here.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from .._dispatch import private, thread
from .._dispatch.dtypes import LOW_PRECISION
from .._dispatch.inspection import PLAIN_TYPES
from .._dispatch.primitive import Primitive
from . import checkpoints, enable, report
from .route import SUBCLASS, Route, is_simple_out
from .table import ROUTES

_P = ParamSpec("_P")
_R = TypeVar("_R")

NAMESPACE = "_torch_linalg_ext_override"
_LIBRARY = torch.library.Library(NAMESPACE, "DEF")

# Torch's Python functions know these arguments by other names too, NumPy's among them.
_SYNONYMS = {
    "self": ("input", "a", "x", "x1"),
    "input": ("a", "x", "x1"),
    "other": ("x2",),
    "dim": ("axis",),
    "keepdim": ("keepdims",),
}
PRODUCTS = ("matmul", "bmm", "baddbmm", "matrix_power")
_IN_CHECKPOINT = "a checkpoint would run it again outside override()"


def _attempt(route: Route, args: Sequence[Any], reason: str | None = None) -> Any:
    """Our result, or None if the call is left to torch."""
    if not reason and private.is_any_autocast_enabled() and _is_under_autocast(args[0]):
        if route.short_name in PRODUCTS:
            reason = "autocast chooses its dtype"
        elif route.widens:  # outside autocast torch rejects 16-bit floats, and callers may count on that
            args = [x.float() if isinstance(x, Tensor) and x.dtype in LOW_PRECISION else x for x in args]
    if not reason and route.short_name in PRODUCTS and private.has_watching_mode():
        reason = "a dispatch mode expects torch's products"
    return route.attempt(args, reason)


def _is_under_autocast(x: Tensor) -> bool:
    return (x.is_cpu or x.is_cuda) and torch.is_autocast_enabled(x.device.type)


def _define_traceable(route: Route) -> Any:
    """An op with ATen's schema that does what the mode does. Dynamo puts it in its graph unread, and it
    dissolves into our primitives or ATen's op when that graph is traced."""
    schema = private.schema_text(route.aten).removeprefix("aten::")
    _LIBRARY.define(schema)

    def kernel(*given: Any, **keywords: Any) -> Any:
        result = _attempt(route, route.complete(given, keywords))
        return route.aten(*given, **keywords) if result is None else result

    name = schema[: schema.index("(")]
    for key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
        _LIBRARY.impl(name, kernel, key)
    return getattr(getattr(getattr(torch.ops, NAMESPACE), route.base), name.partition(".")[2] or "default")


class _Parameter(NamedTuple):
    names: tuple[str, ...]
    kind: str  # "Tensor", "str", or "" for all others
    is_optional: bool
    is_keyword: bool
    has_default: bool
    default: Any

    def takes(self, value: Any) -> bool:
        if value is None:
            return self.is_optional
        return self.kind == (
            "Tensor" if isinstance(value, Tensor) else "str" if isinstance(value, str) else ""
        )


def _parameter(argument: Any) -> _Parameter:
    declared = str(argument.type)
    kind = declared.removeprefix("Optional[").removesuffix("]")
    return _Parameter(
        (argument.name, *_SYNONYMS.get(argument.name, ())),
        kind if kind in ("Tensor", "str") else "",
        declared.startswith("Optional["),
        argument.kwarg_only,
        argument.has_default_value(),
        argument.default_value,
    )


class Overload:
    """One signature of a function of torch's."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.parameters = [_parameter(argument) for argument in route.arguments]
        self.positional = sum(not parameter.is_keyword for parameter in self.parameters)
        self.traceable = _define_traceable(route)
        self.result_type = getattr(torch.return_types, route.base, None)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """Every argument in the schema's order, if the call has this signature."""
        values = self.gathered(args, kwargs)
        if values is None:
            return None
        for parameter, value in zip(self.parameters, values, strict=True):
            if not parameter.takes(value):
                return None
        return values

    def gathered(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`bind`, whatever their types."""
        if len(args) > self.positional:
            return None
        values, named = list(args), int("out" in kwargs)
        for parameter in self.parameters[len(args) :]:
            found = [kwargs[name] for name in parameter.names if name in kwargs] if kwargs else []
            if not found and not parameter.has_default:
                return None
            values.append(found[0] if found else parameter.default)
            named += len(found)
        return values if named == len(kwargs) else None

    def arguments(self, values: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As `traceable` takes them."""
        pairs = list(zip(self.parameters, values, strict=True))
        return (
            tuple([value for parameter, value in pairs if not parameter.is_keyword]),
            {parameter.names[0]: value for parameter, value in pairs if parameter.is_keyword},
        )

    def traced(self, values: list[Any]) -> Any:
        args, kwargs = self.arguments(values)
        return self.traceable(*args, **kwargs)

    def returned(self, result: Any, out: Any) -> Any:
        """None if torch is to fill `out`."""
        if out is not None and result is not None:
            result = self.route.fill(result, _as_tuple(out))
        return result if result is None or self.result_type is None else self.result_type(result)


def _as_tuple(out: Any) -> tuple[Tensor, ...]:
    return (out,) if isinstance(out, Tensor) else tuple(out)


def _functions() -> dict[Any, list[Overload]]:
    functions: dict[Any, list[Overload]] = {}
    for route in ROUTES:
        overload, name = Overload(route), route.short_name
        homes = (torch, Tensor) if name == route.base else (torch.linalg,)
        found = [getattr(home, name) for home in homes if hasattr(home, name)]
        for function in [*found, Tensor.__matmul__] if route.base == "matmul" else found:
            functions.setdefault(function, []).append(overload)
    return functions


_FUNCTIONS = _functions()
_TRACEABLES = {overload.traceable: [overload] for some in _FUNCTIONS.values() for overload in some}


def overloads_of(function: Any) -> list[Overload]:
    """Of a function of torch's, or of the op that stands for it in a graph that was traced in the mode."""
    return _FUNCTIONS.get(function) or _TRACEABLES.get(function, [])


def has_subclass(values: Sequence[Any]) -> bool:
    """A subclass expects to see torch's function. Those that tracers make do not mind."""
    for x in values:
        kind = type(x)
        if isinstance(x, Tensor) and not (
            kind in PLAIN_TYPES or kind in Primitive.subclass_handlers or kind in private.TRACING_TYPES
        ):
            return True
    return False


def _is_overridden() -> bool:
    """Whether a call would be routed now. The question goes down this thread's modes as a call would."""
    return has_torch_function_unary(None) and handle_torch_function(_is_overridden, ())


class _Override(TorchFunctionMode):
    """It never changes, and torch keeps a stack of modes for each thread, so one instance can be shared."""

    def __init__(self) -> None:
        # Dynamo traces a checkpoint once for both runs, so what it traces needs no position.
        self._start = None if is_dynamo_compiling() else checkpoints.position()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _FUNCTIONS and not enable.is_enabled:
            for overload in _FUNCTIONS[func]:
                values = overload.bind(args, kwargs or {})
                if values is None:
                    continue
                route = self._traced if is_dynamo_compiling() else self._routed
                out = kwargs.get("out") if kwargs else None
                result = overload.returned(route(overload, values, out), out)
                if result is not None:
                    return result
                if not is_dynamo_compiling() and report.listening:
                    return report.uncounted(func, *args, **(kwargs or {}))
                break
        elif func is _is_overridden:
            return (self._start or checkpoints.OUTSIDE) == checkpoints.position()
        return func(*args, **kwargs) if kwargs else func(*args)

    def _routed(self, overload: Overload, values: list[Any], out: Any) -> Any:
        reason = None
        if thread.current.wants_torch:
            return None
        if has_subclass(values):
            reason = SUBCLASS
        elif out is not None and not is_simple_out(values, _as_tuple(out)):
            reason = "it has `out`, and derivatives or a transform"
        elif private.is_jit_tracing():
            reason = "torch.jit.trace is recording"
        elif checkpoints.has_begun_since(self._start or checkpoints.OUTSIDE, overload.route.short_name):
            reason = _IN_CHECKPOINT
        return _attempt(overload.route, values, reason)

    def _traced(self, overload: Overload, values: list[Any], out: Any) -> Any:
        if out is not None and any(x.numel() == 0 or x.requires_grad for x in _as_tuple(out)):
            return None  # Dynamo cannot follow a resize
        if has_subclass(values) or (self._start is not None and checkpoints.is_inside_any):
            return None
        return overload.traced(values)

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
    torch where torch is as fast, where we reject an argument, and in a checkpoint that began inside the
    block. The others have our signs, order and ties. `enable` reaches further.
    """
    return _Override()
