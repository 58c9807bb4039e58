"""`fuse`, and the function that it returns."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._dispatch import private
from . import arguments, compiled, execution, operator, stages, subclasses
from .capture.kinds import is_trusted
from .form.listing import listing
from .gpu.run import dense_source
from .limits import DependsOnStrides, Unsupported
from .repeat import Repeat
from .saving import past_checkpoint
from .suspension import autocasts, current
from .tracing.backward import kept_true
from .tracing.history import History, code_of, history_for
from .tracing.trace import Settings, Trace, Traced
from .unfused import by_torch, by_vmap, for_debugging, switch

_Result = TypeVar("_Result", covariant=True)


class _Refused(NamedTuple):
    """A call that torch.vmap must make."""

    error: Exception | None  # to report
    replaced: dict[int, Any]  # by id, what stands for the arguments that a trace has drawn from


def _users_mode() -> str:
    """The name of a function mode that is neither torch's nor ours, if one is active."""
    kinds = map(type, private.function_modes())
    return next((kind.__name__ for kind in kinds if not is_trusted(kind.__module__)), "")


class Fused(Generic[_Result]):
    """What `fuse` returns."""

    fused_parts = ("_fn", "_in_dims", "_settings")  # all that the trace of a caller need watch
    _owners: tuple[type, ...] = (type,)  # a first argument of such a class is `self` or `cls`

    def __init__(self, fn: Callable[..., _Result], in_dims: Any, out_dims: Any, strict: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._in_dims = fn, in_dims
        self._settings = Settings(str(getattr(fn, "__name__", type(fn).__name__)), out_dims, strict)
        self._histories: dict[Any, History] = {}
        self._repeat: Repeat | None = None
        self._reported: set[str] = set()
        self._key = compiled.register(self)

    def __call__(self, *args: Any, **kwargs: Any) -> _Result:
        if not (kwargs or torch.compiler.is_dynamo_compiling()) and switch.is_on:
            result = self._repeated(args)
            if result is not NotImplemented:
                return result
        in_dims = self._dims_for(args)
        given = arguments.flatten(args, kwargs, in_dims)
        if given is not None and switch.is_on:
            if torch.compiler.is_dynamo_compiling():
                result = compiled.call(self, given)
            else:  # inside another fused function, torch.vmap joins that trace
                result = NotImplemented if current.recorder else self._call(given)
            if type(result) is _Refused:
                return self._unfused(result, in_dims, args, kwargs)
            if result is not NotImplemented:
                return result
        if given is not None and not switch.is_on:
            return for_debugging(self._fn, in_dims, self._settings.out_dims, args, kwargs)
        return by_vmap(self._fn, in_dims, self._settings.out_dims, *args, **kwargs)

    def _unfused(self, refused: _Refused, in_dims: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        error, replaced = refused
        if replaced:
            leaves, structure = private.tree_flatten(args)
            args = private.tree_unflatten([replaced.get(id(x), x) for x in leaves], structure)
            kwargs = {name: replaced.get(id(x), x) for name, x in kwargs.items()}
        run = by_torch if isinstance(error, DependsOnStrides) else by_vmap
        result = run(self._fn, in_dims, self._settings.out_dims, *args, **kwargs)
        if error:  # only now, since torch.vmap raises if the function is at fault
            self._report(error, stacklevel=3)
        return result

    @private.never_compiled
    def _repeated(self, args: Sequence[Any]) -> Any:
        return NotImplemented if self._repeat is None else self._repeat(self._fn, args)

    @private.never_compiled
    def _call(self, given: arguments.Arguments) -> Any:
        if private.is_function_mode_enabled() and (mode := _users_mode()):
            cause = Unsupported(f"the mode {mode} may change the calls in it", "call it outside that mode")
            return _Refused(cause, {})
        trace, captured, undo, _ = self._find(given)
        operands = [*given.tensors, *captured]
        if refusal := trace.refusal(operands):
            if self._settings.strict and isinstance(refusal, Unsupported):
                self._report(refusal)
            return _Refused(refusal, undo())
        operands = list(map(subclasses.plain, operands))
        try:
            if torch.is_grad_enabled():
                operands, run = trace.to_save(operands), functools.partial(self._run, trace, given)
                with past_checkpoint(captured, operands[len(given.tensors) :]):
                    outputs = kept_true(trace, operands, run) if trace.backwards else run(operands)
            else:
                outputs = self._run(trace, given, operands)
        except Exception as error:
            if not (trace.handles_errors and (hasattr(error, "is_an_items") or hasattr(error, "place"))):
                raise
            return _Refused(None, undo())  # so that the function's own `except` sees it
        return _Refused(None, undo()) if outputs is None else trace.packed(outputs)

    def _run(self, trace: Trace, given: arguments.Arguments, operands: list[Tensor]) -> Sequence[Tensor]:
        program, summed, is_direct = trace.program, trace.summed, operator.is_direct(operands)
        split = stages.split(program, trace.shared, summed, operands[trace.shared.index(False)].device)
        if split is None:
            if (
                is_direct
                and given.is_as_passed
                and trace.guard
                and not (trace.handles_errors or trace.contiguous or trace.backwards)
            ):
                self._repeat = Repeat(trace, given.tensors, given.count)
            return operator.call(program, operands, summed, given.count)
        if not (is_direct or split.error):  # the op splits it, beneath the transforms and tracers
            return operator.call(program, operands, summed, None)
        if split.error and self._settings.strict:
            self._report(split.error)
        outputs = split.run(operator.call, program, operands, summed, (given.count,))
        if split.error:  # only now, since torch.vmap raises if the function is at fault
            self._report(split.error, stacklevel=4)
        return outputs

    def _find(self, given: arguments.Arguments) -> Traced:
        roots, device = [self._fn, *given.others], None
        for x, leaf in zip(given.tensors, filter(None, given.leaves), strict=False):
            if leaf[2]:
                roots.append(x)
            elif device is None:
                device = x.device
        mode = private.default_device_mode() if private.is_function_mode_enabled() else None
        signature = (
            given.leaves,
            given.structure,
            device,
            torch.compiler.is_exporting(),
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            autocasts(),
            mode and mode.device,
        )
        history = self._histories.get(signature)
        if history is None:
            history = history_for((code_of(self._fn), repr(self._settings), signature), self._settings)
            self._histories = dict([*list(self._histories.items())[-63:], (signature, history)])
        traced = history.find(roots, given, device)  # type: ignore[arg-type]
        if history.streak and not history.has_warned and history.is_restless() and not traced.trace.error:
            history.has_warned = True
            warnings.warn(
                f"fuse: {self._settings.name} is traced at every call, which is right but slower, because "
                f"{history.cause}. Do that outside the function, and pass the result in as a tensor.",
                stacklevel=4,
            )
        return traced

    def _report(self, error: Exception, stacklevel: int = 2) -> None:
        name, _, strict = self._settings
        if strict or str(error) not in self._reported:
            self._reported.add(str(error))
            execution.report(name, strict, error, stacklevel + 1)

    def _forms(self, args: Any, kwargs: dict[str, Any], on_gpu: bool = False) -> list[Any]:
        """Of the parts that a call runs; None for one that torch runs."""
        in_dims = self._dims_for(args)
        given = arguments.flatten(args, kwargs, in_dims)
        if given is None:
            raise ValueError(
                f"fuse: the arguments of {self._settings.name} do not match in_dims={self._in_dims}"
            )
        trace, captured, *_ = self._find(given)
        device = torch.device("cuda") if on_gpu else given.tensors[given.shared().index(False)].device
        split = trace.program and stages.split(trace.program, trace.shared, trace.summed, device)
        if error := trace.refusal([*given.tensors, *captured]) or (split and split.error):
            execution.report(self._settings.name, True, error)
        if split:
            return split.forms(trace.summed)
        has_backward = torch.is_grad_enabled() and private.any_requires_grad(*given.tensors, *captured)
        return [
            (trace.program.for_backward if has_backward else trace.program).form(trace.shared, trace.summed)
        ]

    def program(self, *args: Any, **kwargs: Any) -> str:
        """What a call with these arguments runs, as text, with the function's own lines."""
        name = self._settings.name
        return "\n\n".join(
            listing(name, form) if not isinstance(form, str) else form for form in self._forms(args, kwargs)
        )

    def source(self, *args: Any, **kwargs: Any) -> str:
        """The CUDA C++ that a GPU runs for a call with arguments like these, which may be on the CPU."""
        forms = self._forms(args, kwargs, on_gpu=True)
        return "\n".join(f"// {form}\n" if isinstance(form, str) else dense_source(form) for form in forms)

    # As a method, and as part of a model.

    def __set_name__(self, owner: type, name: str) -> None:
        self._owners = (*self._owners, owner)
        if self._binds():
            setattr(owner, name, _Method(self))

    def _binds(self) -> bool:
        return hasattr(self._fn, "__get__") and not hasattr(self._fn, "__self__")

    if torch.__version__ >= "2.13":  # for one that is assigned to a finished class; see _Method

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None or not self._binds():
                return self
            if not isinstance(instance, self._owners):
                self._owners = (*self._owners, type(instance))
            return _Bound(self, instance)

    def _dims_for(self, args: Sequence[Any]) -> Any:
        """All items share `self`, whether or not in_dims lists it."""
        dims = self._in_dims
        if not (args and isinstance(args[0], self._owners)):
            return dims
        if isinstance(dims, tuple):
            return dims if len(dims) == len(args) else (None, *dims)
        return None, *[dims] * (len(args) - 1)

    def __reduce__(self) -> Any:
        name, found = getattr(self, "__qualname__", ""), sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return functools.partial(fuse, strict=self._settings.strict), (
            self._fn,
            self._in_dims,
            self._settings.out_dims,
        )


class _Method:
    """It binds in a fused function's place. Dynamo 2.11 would look for that in the class of any object that
    holds it, if it had `__get__` itself."""

    fused_parts = ("__func__",)

    def __init__(self, function: Fused[Any]) -> None:
        self.__func__ = function

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.__func__ if instance is None else _Bound(self.__func__, instance)


class _Bound:
    """A fused method of one object."""

    fused_parts = ("__func__", "__self__")

    def __init__(self, function: Fused[Any], instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def program(self, *args: Any, **kwargs: Any) -> str:
        return self.__func__.program(self.__self__, *args, **kwargs)

    def source(self, *args: Any, **kwargs: Any) -> str:
        return self.__func__.source(self.__self__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__func__.__name__)  # type: ignore[attr-defined]


def fuse(
    fn: Callable[..., _Result], in_dims: Any = 0, out_dims: Any = 0, *, strict: bool = False
) -> Fused[_Result]:
    """`torch.vmap(fn, in_dims, out_dims)` as one kernel, with our linear algebra in the place of torch's.

    `fn` is written for one item. It is traced again whenever something that it reads may have changed. An
    `out_dims` of "sum" adds an output up over the items. The result is differentiable in every mode. What
    cannot be fused runs through `torch.vmap` with one warning, or raises if `strict`. docs/fuse.md has the
    details.
    """
    if not callable(fn):
        raise TypeError(f"fuse: fn must be callable, but got {type(fn).__name__}")
    if torch.compiler.is_dynamo_compiling():  # fn exists only inside the compiler, so it cannot be traced
        return functools.partial(by_vmap, fn, in_dims, out_dims)  # type: ignore[return-value]
    if not all(
        dim is None or dim == arguments.SUM or isinstance(dim, int)
        for dim in private.tree_flatten(out_dims)[0]
    ):
        raise ValueError(f'fuse: out_dims must be an int, "sum" or a pytree of those, but it is {out_dims!r}')
    return Fused(fn, in_dims, out_dims, strict)


fuse.__module__ = __name__.partition(".")[0]  # the name under which a saved model refers to it
