"""`fuse`, and the traces that a fused function keeps."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .._dispatch import native, private
from . import arguments, execution, operator
from .assembly import assemble
from .closure import Path, Surroundings, is_setting
from .isolation import is_isolated, isolated
from .limits import Unsupported
from .listing import listing
from .program import Program
from .routes import WithOurOps
from .tracing import Captured, trace

_Result = TypeVar("_Result", covariant=True)

_MOST_SIGNATURES, _MOST_VARIANTS = 64, 4  # that a function keeps traces for
_MANY_TRACES = 100


class Fused(Protocol[_Result]):
    """What `fuse` returns."""

    def __call__(self, *args: Any, **kwargs: Any) -> _Result: ...

    def program(self, *args: Any, **kwargs: Any) -> str:
        """The instructions that a call with these arguments runs, as text."""


class _Trace:
    """One trace of a function, or the reason why there is none."""

    def __init__(self, key: Any, others: Sequence[Any]) -> None:
        self.key = key
        self.others = others  # kept alive, because their ids are in the signature
        self.error: Exception | None = None
        self.is_reported = False
        self.program: Any = None
        self.captured: list[Captured] = []
        self.settings: list[tuple[Path, Any]] = []
        self.structure: Any = None
        self.dims: list[int] = []
        self.packing = ""  # "tensor" or "tuple", if that is all there is to the outputs

    def closed_over(self) -> list[Tensor] | None:
        """The tensors as they are now. None if the surroundings have changed in a way that needs a trace."""
        tensors = []
        try:
            for path, value in self.settings:
                now = path.follow()
                if now is not value and not (type(now) is type(value) and now == value):
                    return None
            for (path, *aliases), (shape, dtype) in self.captured:
                x = path.follow()
                if not isinstance(x, Tensor) or x.shape != shape or x.dtype != dtype:
                    return None
                for alias in aliases:
                    if alias.follow() is not x:
                        return None
                tensors.append(x)
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        return tensors

    def packed(self, outputs: Sequence[Tensor]) -> Any:
        if self.packing:
            return outputs[0] if self.packing == "tensor" else tuple(outputs)
        moved = [y.movedim(0, dim) if dim else y for y, dim in zip(outputs, self.dims, strict=True)]
        return private.tree_unflatten(moved, self.structure)


def _by_vmap(fn: Callable[..., Any], in_dims: Any, out_dims: Any, /, *args: Any, **kwargs: Any) -> Any:
    with WithOurOps():
        return torch.vmap(fn, in_dims, out_dims)(*args, **kwargs)


class _Function:
    def __init__(self, fn: Callable[..., Any], in_dims: Any, out_dims: Any, strict: bool) -> None:
        self.fn, self.in_dims, self.out_dims, self.strict = fn, in_dims, out_dims, strict
        self.name = str(getattr(fn, "__name__", type(fn).__name__))
        self.key = str(next(_numbers))  # an int could become symbolic in Dynamo
        self._traces: dict[Any, list[_Trace]] = {}
        self._times_traced = 0
        _functions[self.key] = self

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = arguments.flatten(args, kwargs, self.in_dims)
        if given is not None and torch.compiler.is_dynamo_compiling():
            return self._call_compiled(given, args, kwargs)
        if given is None or is_isolated():  # torch.vmap raises its own error, or joins the enclosing trace
            return self._by_vmap(args, kwargs)
        found, captured = self.find(given)
        if found.error is None:
            return found.packed(operator.call(found.program, given.tensors + captured, (), given.count))
        if self.strict and isinstance(found.error, Unsupported):
            execution.report(self.name, True, found.error)
        result = self._by_vmap(args, kwargs)  # which raises, if the function itself is at fault
        self.report(found)
        return result

    def report(self, found: _Trace) -> None:
        if found.error and not found.is_reported:
            execution.report(self.name, self.strict, found.error, stacklevel=4)
            found.is_reported = True
            if not isinstance(found.error, Unsupported):
                self._keep(found)

    def _by_vmap(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _by_vmap(self.fn, self.in_dims, self.out_dims, *args, **kwargs)

    def _call_compiled(self, given: arguments.Arguments, args: Any, kwargs: Any) -> Any:
        """Dynamo traces this. It reads the captured tensors itself, and so makes them inputs of its graph."""
        is_flat = given.structure is None
        skeleton = None if is_flat else private.tree_unflatten([0] * len(given.leaves), given.structure)
        others = [private.specialized(x) if isinstance(x, (int, float)) else x for x in given.others]
        name, text, ranks = _compiled_trace(self.key, given.leaves, skeleton, *others)
        found = getattr(self, name)
        captured = found.closed_over()
        if not text or captured is None:
            return self._by_vmap(args, kwargs)
        return found.packed(operator.dispatch(text, ranks, given.tensors + captured, ()))

    def find(self, given: arguments.Arguments) -> tuple[_Trace, list[Tensor]]:
        key = given.signature()
        found = self._kept(key)
        if found is None:
            backend = native.backend_for(given.tensors[0]) if given.tensors else None
            found = isolated(lambda: self._kept(key) or self._traced(key, given, backend))
            self._times_traced += 1
            if self._times_traced == _MANY_TRACES:
                warnings.warn(
                    f"fuse: {self.name} has been traced {_MANY_TRACES} times. If it uses a number that keeps "
                    "changing, make that a 0-d tensor.",
                    stacklevel=4,
                )
        return found

    def _kept(self, key: Any) -> tuple[_Trace, list[Tensor]] | None:
        for variant in self._traces.get(key, ()):
            captured = variant.closed_over()
            if captured is not None:
                return variant, captured
        return None

    def _traced(
        self, key: Any, given: arguments.Arguments, backend: native.Backend | None
    ) -> tuple[_Trace, list[Tensor]]:
        def on_item(tensors: list[Tensor]) -> Any:
            args, kwargs = given.rebuilt(tensors)
            return self.fn(*args, **kwargs)

        made = _Trace(key, given.others)
        surroundings = Surroundings([self.fn, *(x for x in given.others if not is_setting(x))])
        try:
            if any(hasattr(x, "__array__") and not is_setting(x) for x in given.others):
                raise Unsupported("an argument is an array; pass it as a tensor")
            graph, lowered, made.captured, made.structure = trace(on_item, given.slots(), surroundings)
            dims = arguments.output_dims(self.out_dims, made.structure, graph.outputs)
            if dims is None:
                raise Unsupported("out_dims must give each output a dimension")
            made.dims, made.program = dims, Program(self.name, self.strict, graph)
            plain = {"tensor": 0, "tuple": tuple(dims)} if not any(dims) else {}
            made.packing = next(
                (k for k, x in plain.items() if private.tree_flatten(x)[1] == made.structure), ""
            )
            if made.closed_over() is None:
                raise Unsupported("it binds a variable that it closes over to another tensor")
            if backend:
                execution.build(
                    made.program, lowered, backend, given.shared() + (True,) * len(made.captured), ()
                )
        except Exception as error:
            made.error, made.captured = error, []
        captured = made.closed_over() or []
        # A setting that the function itself has just changed, such as a counter, is no reason to trace again.
        made.settings = [(path, x) for path, x in surroundings.settings if _still(path, x)]
        if not made.error or isinstance(made.error, Unsupported):  # another error may not happen again
            self._keep(made)
        return made, captured

    def _keep(self, made: _Trace) -> None:
        kept = self._traces | {made.key: [made, *self._traces.get(made.key, ())][:_MOST_VARIANTS]}
        self._traces = dict(list(kept.items())[-_MOST_SIGNATURES:])

    def program(self, *args: Any, **kwargs: Any) -> str:
        given = arguments.flatten(args, kwargs, self.in_dims)
        if given is None:
            raise ValueError(f"fuse: the arguments of {self.name} do not match in_dims={self.in_dims}")
        found, captured = self.find(given)
        if found.error:
            execution.report(self.name, True, found.error)
        program, shared = found.program, given.shared() + (True,) * len(captured)
        return listing(program, isolated(lambda: assemble(program.lowered(), program.inputs, shared, ())))


def _still(path: Path, value: Any) -> bool:
    try:
        return path.follow() is value
    except (AttributeError, LookupError, TypeError, ValueError):
        return False


_numbers = itertools.count()
_functions: "weakref.WeakValueDictionary[str, _Function]" = weakref.WeakValueDictionary()


@private.constant_when_compiled
def _compiled_trace(key: str, leaves: Any, skeleton: Any, *others: Any) -> tuple[str, str, tuple[int, ...]]:
    """Runs while Dynamo compiles. Returns the attribute in which it leaves the trace, and its program."""
    function, structure = _functions[key], skeleton and private.tree_flatten(skeleton)[1]
    found, _ = function.find(arguments.Arguments([], None, leaves, structure, list(others)))
    function.report(found)
    name = f"trace_{id(found)}"
    setattr(function, name, found)
    return (name, "", ()) if found.error else (name, found.program.text, found.program.ranks)


def fuse(
    fn: Callable[..., _Result], in_dims: Any = 0, out_dims: Any = 0, *, strict: bool = False
) -> Fused[_Result]:
    """`torch.vmap(fn, in_dims, out_dims)` as one kernel, with our linear algebra in the place of torch's.

    `fn` is written for one item, and is traced once for each combination of item shapes and dtypes. The
    result is differentiable in every mode. What cannot be fused runs through `torch.vmap` with one warning,
    or raises if `strict`. docs/fuse.md has the details.
    """
    if not callable(fn):
        raise TypeError(f"fuse: fn must be callable, but got {type(fn).__name__}")
    torch.vmap(fn, in_dims, out_dims)  # which checks what it can without a call
    if torch.compiler.is_dynamo_compiling():  # fn exists only inside the compiler, so it cannot be traced
        return functools.partial(_by_vmap, fn, in_dims, out_dims)  # type: ignore[return-value]
    function = _Function(fn, in_dims, out_dims, strict)

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        return function.call(args, kwargs)

    fused.program = function.program  # type: ignore[attr-defined]
    return fused  # type: ignore[return-value]
