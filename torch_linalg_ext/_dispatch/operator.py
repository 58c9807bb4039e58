"""Public ops: a schema, and a body that checks the arguments and calls primitives.

The body is the op's kernel at every level of the dispatcher, so it sees the logical shapes under `vmap`,
fake tensors get the same errors as real ones, and derivatives come from the primitives.
"""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import native, private
from .direct import DIRECT, WATCHED
from .dtypes import LOW_PRECISION
from .failure import MASKED, PLAIN
from .inspection import PLAIN_TYPES, are_unwatched, way_of
from .kernel import Tensors
from .primitive import LIBRARY, Primitive, define
from .replay import Entry, Recording, Replays

# How a body calls a primitive: run(primitive, *args).
Run = Callable[..., Tensors]

_PYTHON_TYPES: dict[str, Any] = {
    "Tensor": Tensor,
    "bool": bool,
    "float": numbers.Real,
    "int": numbers.Integral,
    "str": str,
    "number": numbers.Number,
    "List[int]": (numbers.Integral, Sequence),
    "ScalarType": torch.dtype,
}


def direct(primitive: Primitive, *args: Any) -> Tensors:
    # ATen's column-major results stay as they are: no tracer has been promised a layout.
    return primitive.compute(*args)


def recorded(primitive: Primitive, *args: Any) -> Tensors:
    return primitive.recorded(*args)


def dispatched(primitive: Primitive, *args: Any) -> Tensors:
    return primitive(*args)


def unviewed(y: Tensor) -> Tensor:
    """A view of a primitive's output, as a tensor of its own. With derivatives that takes a copy."""
    return y.detach() if not is_compiling() and are_unwatched(y) else y.clone()


def detached(x: Tensor) -> Tensor:
    """x without derivatives. A replay can follow it if it had none."""
    return x if are_unwatched(x) else x.detach()


def in_float32(name: str, function: Callable[..., Any], **operands: Tensor) -> Any:
    """Calls function(*operands) with 16-bit floats widened. Its real results are narrowed again,
    except under autocast, where linear algebra stays in float32."""
    first, *others = operands.values()
    if all(x.dtype not in LOW_PRECISION for x in operands.values()):
        return function(first, *others)
    device = first.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if not autocast and any(x.dtype != first.dtype for x in others):
        dtypes = " and ".join(f"{key} is {x.dtype}" for key, x in operands.items())
        raise RuntimeError(f"{name}: {' and '.join(operands)} must have the same dtype, but {dtypes}")
    result = function(*(x.float() if x.dtype in LOW_PRECISION else x for x in operands.values()))
    if autocast:
        return result

    def narrowed(y: Tensor | None) -> Tensor | None:
        return y.to(first.dtype) if y is not None and y.dtype == torch.float32 else y

    return tuple(map(narrowed, result)) if isinstance(result, tuple) else narrowed(result)


def _is_real_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and x.is_floating_point()


def _is_default(argument: Any, value: Any) -> bool:
    default = argument.default_value
    return argument.has_default_value() and type(value) is type(default) and value == default


def _is_leading(argument: Any) -> bool:
    return not argument.kwarg_only and not argument.has_default_value()


class Operator:
    """A public op. Calling it, with every argument in the schema's order, is calling the op, less the
    dispatcher's cost when the tensors are plain and no transform or tracer is involved."""

    defined: ClassVar[list["Operator"]] = []

    def __init__(self, schema: str, body: Callable[..., Any], widened: Sequence[str]) -> None:
        self.op = define(schema)
        self.name = schema[: schema.index("(")].partition(".")[0].replace("linalg_", "linalg.")
        self.body = body
        self.widened = tuple(widened)
        self.is_torchs_if_finite = False
        self._arguments = arguments = private.schema_arguments(self.op)
        self._names = [argument.name for argument in arguments]
        self._types = [str(argument.real_type) for argument in arguments]
        self._defaults = [argument.default_value for argument in arguments]
        self._outputs = schema.partition("->")[2].count("Tensor")
        self._positional = sum(not argument.kwarg_only for argument in arguments)
        # For each combination of Python types that has passed the check: where its tensors are.
        self._tensor_positions: dict[tuple[type, ...], list[int]] = {}
        self._replays = Replays(self._first, *[] if widened else [private.is_any_autocast_enabled])
        self._recalled = self._replays.call
        for key in ("CompositeImplicitAutograd", "FuncTorchBatched", "Batched"):
            LIBRARY.impl(self.op, self._kernel, key)
        self.defined.append(self)

    def __call__(self, *args: Any) -> Any:
        return self._dispatch(args) if is_compiling() else self._recalled(*args)

    def _first(self, key: bytes | None, args: tuple[Any, ...], _: None) -> Any:
        types = tuple(map(type, args))
        positions = self._tensor_positions.get(types)
        if positions is None:
            positions = self._tensor_positions[types] = self._check_types(args)
        tensors = [args[position] for position in positions]
        way = way_of(*tensors)
        if way == WATCHED:
            return self._dispatch(args) if PLAIN_TYPES.issuperset(map(type, tensors)) else self._offer(args)
        for x in tensors:
            if x.dtype in LOW_PRECISION:
                return self._dispatch(args)
        function = functools.partial(self.body, direct if way == DIRECT else recorded)
        if key is None or private.is_any_autocast_enabled():
            return function(*args)
        with Recording(args, way) as recording:
            result = self.body(recording.run, *recording.args)
        entry = recording.entry(result, args, function)
        if (
            self.is_torchs_if_finite
            and way == DIRECT
            and recording.went_to_aten()
            and _is_real_on_cpu(tensors[0])
        ):
            entry = Entry(None, self._by_torch_first(args, function))
        self._replays.remember(key, entry)
        return result

    def _torchs(self) -> Any:
        namespace, _, name = self.name.rpartition(".")
        return getattr(torch.linalg if namespace else torch, name, None)

    def _by_torch_first(self, args: tuple[Any, ...], function: Callable[..., Any]) -> Callable[..., Any]:
        """For calls that the plan leaves to ATen, where a fallback's checks may cost more than the work."""
        count, is_single, all_finite = self._positional, self._outputs == 1, native.functions.all_finite
        torchs = functools.partial(
            self._torchs(), **dict(zip(self._names[count:], args[count:], strict=True))
        )

        def call(*args: Any) -> Any:
            try:
                result = torchs(*args[:count]) if all_finite(*args) is True else None
            except RuntimeError:
                result = None
            if result is not None and is_single and all_finite(result) is True:
                return result.detach()  # which may be a view
            if result is not None and not is_single and all_finite(*result) is True:
                return tuple(result)
            return function(*args)

        return call

    def _offer(self, args: tuple[Any, ...]) -> Any:
        """Runs the op on a subclass or a tensor-like object. One that refuses it gets torch's function."""
        function = self._torchs()
        try:
            return self._dispatch(args)
        except (NotImplementedError, TypeError):
            if function is None or not torch.overrides.has_torch_function(args):
                raise
        # Such a handler may know only some of the function's arguments, so it is spared the defaults.
        given = [x for x in zip(self._arguments, args, strict=True) if not _is_default(*x)]
        return function(
            *(value for argument, value in given if _is_leading(argument)),
            **{argument.name: value for argument, value in given if not _is_leading(argument)},
        )

    def _dispatch(self, args: tuple[Any, ...]) -> Any:
        count = self._positional
        result = self.op(*args[:count], **dict(zip(self._names[count:], args[count:], strict=True)))
        # One proxy of torch.fx stands for all the outputs, and can be indexed but not unpacked.
        return result if self._outputs == 1 else tuple(result[i] for i in range(self._outputs))

    def _check_types(self, args: tuple[Any, ...]) -> list[int]:
        positions = []
        for position, (value, name, declared) in enumerate(zip(args, self._names, self._types, strict=True)):
            expected = declared[len("Optional[") : -1] if declared.startswith("Optional[") else declared
            if value is None and expected != declared:
                continue
            # Objects such as torch.fx's proxies stand in for any type.
            if hasattr(value, "__torch_function__") and not isinstance(value, Tensor):
                return [position]
            if not isinstance(value, _PYTHON_TYPES[expected]):
                raise TypeError(f"{self.name}: {name} must be {expected}, but got {type(value).__name__}")
            if expected == "Tensor":
                positions.append(position)
        return positions

    def _kernel(self, *given: Any, **keywords: Any) -> Any:
        # The dispatcher leaves out the arguments that have their default values.
        rest = zip(self._names[len(given) :], self._defaults[len(given) :], strict=True)
        args = (*given, *(keywords.get(name, default) for name, default in rest))
        if not self.widened:
            return self.body(dispatched, *args)
        options = args[len(self.widened) :]
        return in_float32(
            self.name,
            lambda *operands: self.body(dispatched, *operands, *options),
            **dict(zip(self.widened, args, strict=False)),
        )


def torchs_if_finite(*ops: Operator) -> None:
    """For real matrices on the CPU that go to ATen, torch's function gives these ops' result whenever it
    does not raise and all is finite."""
    for op in ops:
        op.is_torchs_if_finite = True


def operator(schema: str, widened: Sequence[str] = ("A",)) -> Callable[[Callable[..., Any]], Operator]:
    """Defines a public op with body(run, *arguments). `widened` names the leading operands, which are
    computed in float32 when they are 16-bit floats."""
    return lambda body: Operator(schema, body, widened)


def fallible_operator(
    schema: str, body: Callable[..., Tensors], widened: Sequence[str] = ("A",)
) -> tuple[Operator, Operator]:
    """Defines a public op and its `_ex` form, from the plain one's schema with every output named.

    body(run, name, policy, *arguments) returns the outputs and then `info`. It reports wrong arguments
    under `name`, and passes *policy to a Fallible as its last two arguments.
    """
    head, _, outputs = schema.partition(") -> ")
    qualified, _, parameters = head.partition("(")
    base, dot, overload = qualified.partition(".")
    name, outputs = base.replace("linalg_", "linalg."), outputs.strip("()")
    is_single, policy = "," not in outputs, (name, PLAIN)
    ex_parameters = f"{parameters}{'' if '*' in parameters else ', *'}, bool check_errors=False"

    def plain(run: Run, *args: Any) -> Any:
        results = body(run, name, policy, *args)
        return results[0] if is_single else results[:-1]

    def ex(run: Run, *args: Any) -> Tensors:
        return body(run, f"{name}_ex", (f"{name}_ex" if args[-1] else "", MASKED), *args[:-1])

    return (
        Operator(f"{head}) -> Tensor" if is_single else schema, plain, widened),
        Operator(f"{base}_ex{dot}{overload}({ex_parameters}) -> ({outputs}, Tensor info)", ex, widened),
    )
