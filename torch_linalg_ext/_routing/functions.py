"""The routes by torch's Python functions, which is how `override`, `fuse` and the backend see calls."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import private, routes
from .._dispatch.dtypes import LOW_PRECISION
from .._dispatch.inspection import PLAIN_TYPES
from .._dispatch.primitive import Primitive
from .gate import Gate
from .route import Route
from .table import ROUTES

NAMESPACE = "_torch_linalg_ext_override"
_LIBRARY = torch.library.Library(NAMESPACE, "DEF")

# The functions know some arguments by other names than the schemas, NumPy's among them.
_OTHER_NAMES = {"x2": "other", "axis": "dim", "keepdims": "keepdim"}
_NAMES_OF_FIRST = ("input", "a", "x", "x1")


def _kind_of(value: Any) -> str:
    return "Tensor" if isinstance(value, Tensor) else "str" if isinstance(value, str) else ""


class Overload:
    """One signature of a function of torch's, with its gate."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.result_type = getattr(torch.return_types, route.base, None)
        self._names = _OTHER_NAMES | dict.fromkeys(_NAMES_OF_FIRST, route.names[0])
        self._signature = inspect.Signature([_parameter(argument) for argument in route.arguments])
        declared = [
            str(argument.type).removeprefix("Optional[").removesuffix("]") for argument in route.arguments
        ]
        self._kinds = [kind if kind in ("Tensor", "str") else "" for kind in declared]
        self._positional = sum(not argument.kwarg_only for argument in route.arguments)
        # attempt(None, *values) returns None if the call is left to torch.
        self.attempt = Gate(route, self.around, lambda *_: None).kernel
        self.traceable = self._define()

    def gathered(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Every argument in the schema's order, whatever their types; None if their names do not fit."""
        if not kwargs and len(args) == len(self._kinds) == self._positional:
            return list(args)
        try:
            bound = self._signature.bind(
                *args, **{self._names.get(name, name): x for name, x in kwargs.items() if name != "out"}
            )
        except TypeError:
            return None
        return list(self.route.complete((), bound.arguments))

    def takes(self, values: Sequence[Any]) -> bool:
        """Torch has checked the types. These few tell its overloads apart."""
        return all(x is None or _kind_of(x) == kind for x, kind in zip(values, self._kinds, strict=True))

    def arguments(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As `traceable` takes them."""
        count = self._positional
        return tuple(values[:count]), dict(zip(self.route.names[count:], values[count:], strict=True))

    def traced(self, values: Sequence[Any]) -> Any:
        args, kwargs = self.arguments(values)
        return self.traceable(*args, **kwargs)

    def returned(self, result: Any) -> Any:
        return result if result is None or self.result_type is None else self.result_type(result)

    def around(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """A function's gate stands above autocast and the dispatch modes."""
        first, route = values[0], self.route
        may_be_cast = private.is_any_autocast_enabled() and (first.is_cpu or first.is_cuda)
        if may_be_cast and torch.is_autocast_enabled(first.device.type):
            if route.has_products:
                raise routes.Declined("autocast chooses its dtype")
            if route.widens:  # outside autocast torch rejects 16-bit floats, and callers may count on that
                values = [
                    x.float() if isinstance(x, Tensor) and x.dtype in LOW_PRECISION else x for x in values
                ]
        if route.has_products and private.has_watching_mode():
            raise routes.Declined("a dispatch mode expects torch's products")
        return function(values)

    def _define(self) -> Any:
        """An op with ATen's schema that passes the gate. Dynamo puts it in its graph unread, and it dissolves
        into our primitives or ATen's op when that graph is traced."""
        route = self.route
        schema = private.schema_text(route.aten).removeprefix("aten::")
        _LIBRARY.define(schema)

        @private.never_compiled
        def kernel(*given: Any, **keywords: Any) -> Any:
            result = self.attempt(None, *route.complete(given, keywords))
            return route.aten(*given, **keywords) if result is None else result

        name = schema[: schema.index("(")]
        for key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
            _LIBRARY.impl(name, kernel, key)
        packet = getattr(getattr(torch.ops, NAMESPACE), route.base)
        return getattr(packet, name.partition(".")[2] or "default")


def _parameter(argument: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if argument.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    return inspect.Parameter(argument.name, kind, default=default)


def _functions() -> dict[Any, list[Overload]]:
    functions: dict[Any, list[Overload]] = {}
    for route in ROUTES:
        overload, name = Overload(route), route.short_name
        homes = (torch, Tensor) if name == route.base else (torch.linalg,)
        found = [getattr(home, name) for home in homes if hasattr(home, name)]
        for function in [*found, *[Tensor.__matmul__] * (route.base == "matmul"), overload.traceable]:
            functions.setdefault(function, []).append(overload)
    return functions


FUNCTIONS = _functions()  # and the ops that stand for them in a traced graph


def bind(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Overload, list[Any]] | None:
    """The overload that a call means and its arguments, if it has a route."""
    for overload in FUNCTIONS.get(function, ()):
        values = overload.gathered(args, kwargs)
        if values is not None and overload.takes(values):
            return overload, values
    return None


def has_subclass(values: Sequence[Any]) -> bool:
    """A subclass expects to see torch's function. Those that tracers make do not mind."""
    for x in values:
        kind = type(x)
        if isinstance(x, Tensor) and not (
            kind in PLAIN_TYPES or kind in Primitive.subclass_handlers or kind in private.TRACING_TYPES
        ):
            return True
    return False
