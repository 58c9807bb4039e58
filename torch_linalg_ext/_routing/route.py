"""A route from one of ATen's ops to a body of ours: whether a call takes it, and the call itself."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native, plan, private, routes, thread
from .._dispatch.direct import DIRECT, RECORDED, WATCHED
from .._dispatch.dtypes import LOW_PRECISION
from .._dispatch.failure import Fallible
from .._dispatch.inspection import has_tangent, way_of
from .._dispatch.kernel import ROUTED, Tensors
from .._dispatch.operator import in_float32
from .._dispatch.primitive import IF_CLEAN, UNLESS_FAILED, Primitive
from .._dispatch.replay import Recording, then
from .._dispatch.shapes import likely_shape
from .._formulas.taps import with_tap_of
from .easy import EASY_FOR_TORCH, is_worth_a_look
from .twins import TWINS, unless_failed

SUBCLASS = "a tensor subclass"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NO_KERNELS = "we have no kernels for the device"
_CUT_OFFS = ("rcond", "tol", "atol", "rtol")  # which need not have the matrix's dtype
# The outputs whose empty `out` torch makes contiguous. The others get the strides of the usual result.
_FILLED_BY_ROWS = (
    ("cholesky", 0),
    ("cholesky_solve", 0),
    ("svd", 2),
    ("matrix_power", 0),
    ("linalg_matrix_power", 0),
)
_VECTORS_AS_MATRIX = ("linalg_solve", "linalg_solve_ex")  # torch lays out their batch of vectors as one

# Not empty once forward mode has been compiled. Such a graph opens its level without telling Python, so
# from then on a call that seems plain may have tangents.
unannounced_levels: set[bool] = set()


class _Reached(Exception):
    """A body has passed its checks and come to its first primitive."""


def _ask_plan(primitive: Primitive, *args: Any) -> Tensors:
    kernel = primitive.kernel
    if kernel is None or kernel.scheme(primitive.flags(args) | ROUTED, *args[: len(primitive.ranks)]):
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
        raise routes.Failed
    return outputs


def _direct(primitive: Primitive, *args: Any) -> Tensors:
    return _unless_failed(primitive, routes.substitutes.get(primitive, primitive).compute, args)


def _recorded(primitive: Primitive, *args: Any) -> Tensors:
    return _unless_failed(primitive, routes.substitutes.get(primitive, primitive).recorded, args)


def _dispatched(primitive: Primitive, *args: Any) -> Tensors:
    return TWINS.get(primitive, primitive)(*args)


def _replayable(recording: Recording, primitive: Primitive, *args: Any) -> Tensors:
    # What `unless_failed` looks for.
    conditions = (IF_CLEAN | UNLESS_FAILED * isinstance(primitive, Fallible)) * (primitive in TWINS)
    run = functools.partial(
        recording.run, routes.substitutes.get(primitive, primitive), conditions=conditions
    )
    return _unless_failed(primitive, run, args)


def _substituted(primitive: Primitive, *args: Any) -> Tensors:
    return routes.substitutes.get(primitive, primitive)(*args)


_RUNS = {DIRECT: _direct, RECORDED: _recorded, WATCHED: _dispatched}


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]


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
        self.has_products = self.short_name in ("matmul", "bmm", "baddbmm", "matrix_power")
        self.is_product = self.has_products and self.short_name != "matrix_power"
        self.compares = self.base in ("isclose", "allclose")
        self._is_easy = EASY_FOR_TORCH.get(self.base)
        self.arguments = private.schema_arguments(aten)
        self.names = [argument.name for argument in self.arguments]
        self.tensor_names = {x.name for x in self.arguments if "Tensor" in str(x.type)}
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

    def take(self, args: Sequence[Any], recording: Recording | None = None) -> Any:
        """Our result. It raises `Declined` to leave the call to torch."""
        if reason := self.refusal(args):
            raise routes.Declined(reason)
        return self.run(args, recording)

    def insisting(self, args: Sequence[Any]) -> Any:
        """`take` even where torch is as fast, for a tracer. It raises for what we reject."""
        if self.exception and self.exception[1](*args):
            raise routes.Declined(self.exception[0])
        return self.run(args)

    def per_item(self, args: Sequence[Any]) -> Any:
        """For `fuse`: torch's cut-offs and gradients, but our layouts, 16-bit floats and failures."""
        ends = (i for i, x in enumerate(args) if not isinstance(x, Tensor) or self.names[i] in _CUT_OFFS)
        count = next(ends, len(args))
        if not self.widens or all(x.dtype not in LOW_PRECISION for x in args[:count]):
            return self.body(_substituted, *args)
        operands = dict(zip(self.names, args[:count], strict=False))
        return in_float32(self.name, lambda *wide: self.body(_substituted, *wide, *args[count:]), **operands)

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

    def run(self, args: Sequence[Any], recording: Recording | None = None) -> Any:
        """A call that has no refusal. It may still be declined, for its strides or its values."""
        tensors = tensors_among(args)
        if self._is_easy and is_worth_a_look(tensors[0]):
            if recording:
                recording.reads_values()
            if self._is_easy(tensors[0].detach()):
                raise routes.DeclinedForValues("torch is as fast on such values")
        run: Any = functools.partial(_replayable, recording) if recording else _RUNS[way_of(*tensors)]
        if unannounced_levels:
            if recording:
                recording.reads_values()
            if any(map(has_tangent, tensors)):
                run = _dispatched
        if self._is_column_major is None or (self.has_products and not self._is_column_major(*args)):
            return self.body(run, *args)
        # The kernels can write that layout at no cost. The rest is copied.
        current = thread.current
        previous, current.column_major = current.column_major, run is not _dispatched
        try:
            result = self.body(run, *args)
        finally:
            current.column_major = previous
        return self.laid_out(result, args, tensors)

    def laid_out(self, result: Any, args: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        """With torch's strides."""
        if self._is_column_major is None:
            return result
        by_columns, depth = self._is_column_major(*args), max([x.ndim for x in tensors])
        if depth > 2 and self.base in _VECTORS_AS_MATRIX:
            depth = (result if isinstance(result, Tensor) else result[0]).ndim
        if isinstance(result, Tensor):
            return _laid_out(result, depth, by_columns)
        return tuple([_laid_out(y, depth, by_columns) for y in result])


def _laid_out(y: Tensor, depth: int, by_columns: bool) -> Tensor:
    """An output with torch's strides. It holds matrices if it has as many dimensions as the arguments."""
    if y.ndim < depth or not by_columns:
        return y.contiguous()
    if private.is_subclass_like(y):
        return y if type(y) in Primitive.subclass_handlers else with_tap_of(y, y.mT.contiguous().mT)
    *_, row_stride, column_stride = y.stride()
    *_, rows, columns = y.shape
    if (row_stride == 1 or rows < 2) and (column_stride == rows or columns < 2):
        return y
    strides = (*[math.prod(y.shape[dim:]) for dim in range(1, y.ndim - 1)], 1, rows)
    copied: Tensor = then(lambda y: with_tap_of(y, y.new_empty_strided(y.shape, strides).copy_(y)), y)
    return copied
