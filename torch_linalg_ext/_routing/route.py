"""A route from one of ATen's ops to a body of ours: whether a call takes it, and the call itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native, plan, private, routes, thread
from .._dispatch.inspection import PLAIN_TYPES, is_plain
from .._dispatch.kernel import Tensors
from .._dispatch.primitive import Primitive
from .._dispatch.shapes import likely_shape
from . import report
from .twins import FAILED, TWINS, unless_failed

SUBCLASS = "a tensor subclass"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NO_KERNELS = "we have no kernels for the device"
# The outputs whose empty `out` torch makes contiguous. The others get the strides of the usual result.
_FILLED_BY_ROWS = (("cholesky", 0), ("cholesky_solve", 0), ("svd", 2))


class _Reached(Exception):
    """A body has passed its checks and come to its first primitive."""


def _ask_plan(primitive: Primitive, *args: Any) -> Tensors:
    kernel = primitive.kernel
    if kernel is None or kernel.scheme(primitive.flags(args), *args[: len(primitive.ranks)]):
        raise _Reached
    raise routes.Declined(routes.SLOWER)


@functools.lru_cache(maxsize=4096)
def _decide(route: "Route", _circumstances: Any, *described: Any) -> str | None:
    """Runs the body on stand-ins for the tensors, unseen by any tracer, until it comes to a primitive.
    So whatever it raises is about the arguments, and none of a real call's errors is ever caught."""
    with private.disable_torch_function(), private.disable_dispatch_modes(), thread.on_torch():
        try:
            thread.current.is_asking = True
            args = [_stand_in(x) if isinstance(x, tuple) else x for x in described]
            if route.exception and route.exception[1](*args):
                return route.exception[0]
            route.body(_ask_plan, *args)
        except _Reached:
            return None
        except routes.Declined as reason:
            return str(reason)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            return f"we reject an argument ({error})"
        finally:
            thread.current.is_asking = False
    return "we have no kernel for these arguments"


def _stand_in(described: tuple[Any, ...]) -> Any:
    if len(described) != 3 or not isinstance(described[1], torch.dtype):
        return list(described)
    shape, dtype, device = described
    return torch.ones((), dtype=dtype, device=device).expand(shape)


def _takes_our_ops(x: Tensor) -> bool:
    """A subclass with a dispatch of its own knows only ATen's ops, unless it is a tracer's."""
    kind = type(torch.func.debug_unwrap(x))
    return (
        kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        or kind in private.TRACING_TYPES
        or kind in Primitive.subclass_handlers
    )


def _unless_failed(primitive: Primitive, compute: Callable[..., Tensors], args: tuple[Any, ...]) -> Tensors:
    outputs: Tensors | None = (
        unless_failed(primitive, compute, args) if primitive in TWINS else compute(*args)
    )
    if outputs is None:
        raise routes.Declined(FAILED)
    return outputs


def _direct(primitive: Primitive, *args: Any) -> Tensors:
    return _unless_failed(primitive, routes.substitutes.get(primitive, primitive).compute, args)


def _recorded(primitive: Primitive, *args: Any) -> Tensors:
    return _unless_failed(primitive, routes.substitutes.get(primitive, primitive).recorded, args)


def _dispatched(primitive: Primitive, *args: Any) -> Tensors:
    return TWINS.get(primitive, primitive)(*args)


def is_simple_out(args: Sequence[Any], outs: Sequence[Any]) -> bool:
    """Whether a call with `out` has no derivatives, for which torch has rules of its own."""
    tensors = [x for x in (*args, *outs) if isinstance(x, Tensor)]
    is_recorded = torch.is_grad_enabled() and private.any_requires_grad(*tensors)
    return all(map(is_plain, tensors)) and not is_recorded and not private.in_dual_level()


class Route:
    def __init__(
        self,
        aten: Any,
        body: Callable[..., Any],
        level: routes.Level,
        widens: bool,
        exception: tuple[str, routes.Condition] | None,
        is_column_major: routes.Condition | None,
    ) -> None:
        self.aten, self.body, self.level, self.widens = aten, body, level, widens
        self.exception, self._is_column_major = exception, is_column_major
        self.base = aten.name().removeprefix("aten::").partition(".")[0]
        self.name, self.short_name = (
            self.base.replace("linalg_", "linalg."),
            self.base.removeprefix("linalg_"),
        )
        self.arguments = private.schema_arguments(aten)
        self.names = [argument.name for argument in self.arguments]
        self._defaults = [argument.default_value for argument in self.arguments]

    def complete(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """Every argument in the schema's order. The dispatcher leaves out those that have their defaults."""
        count = len(given)
        if not keywords:
            return (*given, *self._defaults[count:])
        return (*given, *map(keywords.get, self.names[count:], self._defaults[count:]))

    def refusal(self, args: Sequence[Any]) -> str | None:
        """Why torch keeps this call, if it does."""
        described: list[Any] = []
        device = backend = None
        for x in args:
            if not isinstance(x, Tensor):
                if isinstance(x, _SYMBOLIC):
                    return "an argument is symbolic"
                described.append(tuple(x) if isinstance(x, list) else x)
                continue
            if x.layout is not torch.strided or x.is_nested:
                return "the tensor is not dense"
            if device is None:
                device, backend = x.device, native.backend_for(x)
            elif x.device != device:
                return "the tensors are on different devices"
            if not private.is_subclass_like(x):
                described.append((x.shape, x.dtype, device))
            elif _takes_our_ops(x):
                described.append((likely_shape(x), x.dtype, device))
            else:
                return SUBCLASS
        if backend is None:
            return _NO_KERNELS
        return _decide(self, (backend, plan.insisting, private.are_transforms_active()), *described)

    def attempt(self, args: Sequence[Any], reason: str | None = None) -> Any:
        """Our result, or None if the call is left to torch, as it is if there is a `reason` already."""
        result = None
        reason = reason or self.refusal(args)
        try:
            if not reason:
                result = self._run(args)
        except routes.Declined as declined:  # for what the stand-ins did not show, such as strides
            reason = str(declined)
        finally:
            if report.listening:
                report.record(self.name, args, reason)
        return result

    def insisting(self, args: Sequence[Any]) -> Any:
        """Our result even where torch is as fast, for a tracer. It raises for what we reject."""
        if self.exception and self.exception[1](*args):
            raise routes.Declined(self.exception[0])
        return self._run(args)

    def fill(self, result: Any, outs: Sequence[Tensor]) -> Any:
        """`outs`, holding our result. None leaves the call to torch, as for another dtype or shape."""
        results = (result,) if isinstance(result, Tensor) else result or ()
        if [(y.dtype, y.device) for y in results] != [(out.dtype, out.device) for out in outs]:
            return None
        pairs = list(zip(results, outs, strict=True))
        if any(out.shape != y.shape and out.numel() for y, out in pairs):
            return None
        for place, (y, out) in enumerate(pairs):
            if out.shape != y.shape:
                out.resize_(y.shape)
                if (self.base, place) not in _FILLED_BY_ROWS:
                    out.as_strided_(y.shape, torch.empty_like(y, device="meta").stride())
            out.copy_(y)
        return outs[0] if len(outs) == 1 else tuple(outs)

    def _run(self, args: Sequence[Any]) -> Any:
        run, depth = _direct, 0
        for x in args:
            if isinstance(x, Tensor):
                depth = max(depth, x.ndim)
                if type(x) not in PLAIN_TYPES or private.is_subclass_like(x):
                    run = _dispatched
                elif run is _direct and x.requires_grad and torch.is_grad_enabled():
                    run = _recorded
        if private.in_dual_level() or private.are_transforms_active() or private.is_function_mode_enabled():
            run = _dispatched
        if self._is_column_major is None:
            return self.body(run, *args)
        # The kernels can write that layout at no cost. The rest is copied.
        current = thread.current
        previous, current.column_major = current.column_major, run is not _dispatched
        try:
            result = self.body(run, *args)
        finally:
            current.column_major = previous
        by_columns = self._is_column_major(*args)
        if isinstance(result, Tensor):
            return _laid_out(result, depth, by_columns)
        return tuple([_laid_out(y, depth, by_columns) for y in result])


def _laid_out(y: Tensor, depth: int, by_columns: bool) -> Tensor:
    """An output with torch's strides. It holds matrices if it has as many dimensions as the arguments."""
    if y.ndim < depth or not by_columns:
        return y.contiguous()
    if private.is_subclass_like(y):
        return y if type(y) in Primitive.subclass_handlers else y.mT.contiguous().mT
    *_, row_stride, column_stride = y.stride()
    *_, rows, columns = y.shape
    if (row_stride == 1 or rows < 2) and (column_stride == rows or columns < 2):
        return y
    order = (*range(depth - 2), depth - 1, depth - 2)
    return torch.empty_permuted(y.shape, order, dtype=y.dtype, device=y.device).copy_(y)
