"""The dispatch mode that turns the ops of one item into a program of scalars.

Our own ops need nothing here. A primitive's `compute` runs under the mode like any other function, and each
kernel that it launches becomes a call. Where it asks `if rare.any():`, the answer is no, and the program
leaves the items for which that is wrong to eager mode, which computes or raises as it always does.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch import native, private
from ..._dispatch.primitive import NAMESPACE
from ..control import custom, loop
from ..derivatives import Function
from ..form.builder import Builder
from ..form.statements import Output
from ..graph import Slot, is_view, map_tensors, tensors_in
from ..limits import Unsupported
from ..rehearsal import FACTORIES, METADATA, UNFILLED, is_about_shapes, is_anomaly_check, rehearsed
from ..sizes import check_growth
from ..suspension import current, suspended
from .decompositions import DECOMPOSITIONS
from .kernels import kernel_named, launch
from .long_systems import is_long_system, long_system
from .loops import lower_loop
from .memory import Memory, is_whole, stand_in
from .rules import RULES, Call

_OPTIONS = (1 << 8) - 1  # the bits of a request that hold a kernel's options
_VIEWS_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_")
_CHECKS = ("_is_all_true", "_is_any_true", "_assert_async")  # which are for an item to fail, not the lowering


class Lowered(NamedTuple):
    builder: Builder
    outputs: list[Output]


def lower(function: Function, inputs: Sequence[Slot], outputs: Sequence[Slot], *, quiet: bool) -> Lowered:
    """With `quiet`, the program does not look for matrices that fail."""
    with suspended():
        lowering = _Lowering(quiet)
        given = [lowering.memory.add_input(position, slot) for position, slot in enumerate(inputs)]
        with lowering:
            results = function(given)
        if list(map(Slot.of, results)) != list(outputs):
            raise Unsupported(
                "its outputs do not have the shapes and dtypes that it declares", "export it again"
            )
        lowering.memory.b.place = ""
        return Lowered(
            lowering.memory.b, [lowering.memory.output(i, y.detach()) for i, y in enumerate(results)]
        )


def _is_fallible(op: Any) -> bool:
    return [argument.name for argument in private.schema_arguments(op)[-2:]] == ["caller", "mode"]


class _Lowering(private.DispatchMode):
    def __init__(self, quiet: bool) -> None:
        super().__init__()
        self._quiet, self._outer_backward = quiet, private.current_backward()
        self.memory = Memory(Builder())
        self._enclosing: list[Any] = []  # the ops that are being decomposed
        self._likely: set[int] = set()  # the results of `all`, which are taken to be true

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it; it watches no frame here

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        b, is_backward = self.memory.b, private.current_backward() != self._outer_backward
        if is_backward and is_anomaly_check(op):
            return torch.tensor(False)
        b.place, b.is_exact = current.place, not (is_backward or current.is_backward)
        try:
            return self._lowered(op, args, kwargs or {})
        except Unsupported as error:
            if not self._enclosing and op not in (loop.LOOP, custom.CUSTOM):
                error.args = (f"{op.namespace}.{private.op_name(op)[0]}: {error}",)
            raise

    def _lowered(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        (name, overload), memory = private.op_name(op), self.memory
        if name in METADATA or is_about_shapes(args, kwargs):
            return op(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": torch.device("cpu")}
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported("random numbers are not supported", "draw them outside, and pass them in")
        if op.namespace.startswith(f"_{NAMESPACE}_"):
            return self._native(op, name, *args)
        if op is loop.LOOP:
            held = loop.LOOPS[args[1]]
            return lower_loop(memory, held, args[0], lambda inputs: self._nested(held.body.run, inputs))
        if op is custom.CUSTOM:
            return [self._copy(y) for y in self._nested(custom.FUNCTIONS[args[1]].forward, args[0])]
        if op.namespace not in ("aten", "prims", NAMESPACE) or name == "from_file":
            raise Unsupported("it is not an op of torch's or ours")
        if private.has_kernel(op, "CompositeImplicitAutograd"):
            return self._within(op, private.kernel_for(op, "CompositeImplicitAutograd"), args, kwargs)
        if op.namespace == "prims":
            return self._within(op, op.impl_aten, args, kwargs)
        if name == "lift_fresh":
            return memory.adopted(args[0])
        if is_view(op) or name in _VIEWS_IN_PLACE:
            return self._view(op, overload, args, kwargs)
        if private.mutates(op):
            return self._in_place(op, name, args, kwargs)
        if self._quiet and op.namespace == NAMESPACE and _is_fallible(op):
            args = (*args[:-2], "", args[-1])
        return self._computed(op, name, RULES.get(f"{name}.{overload}") or RULES.get(name), args, kwargs)

    def _computed(self, op: Any, name: str, rule: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        memory = self.memory
        check_growth(op, args, kwargs)
        if name in FACTORIES:
            return self._constant(
                op,
                name,
                map_tensors(lambda x: stand_in(x.shape, x.dtype) if private.is_zero_tensor(x) else x, args),
                kwargs,
            )
        if (
            op.namespace == "aten"
            and name not in _CHECKS
            and all(map(memory.is_constant, tensors_in((args, kwargs))))
        ):
            return self._constant(op, name, *map_tensors(memory.values, (args, kwargs)))
        if name == "_local_scalar_dense":
            return self._assumed(args[0])
        if name in DECOMPOSITIONS:
            return map_tensors(self._copy, self._within(op, DECOMPOSITIONS[name], args, kwargs))
        if is_long_system(name, args):
            return map_tensors(self._copy, self._within(op, long_system, (op, *args), kwargs))
        if rule is None and op.namespace == NAMESPACE:
            made = self._within(op, private.kernel_for(op, "CompositeExplicitAutograd"), args, kwargs)
            return map_tensors(self._copy, made)
        if rule is None:
            return self._decomposed(op, name, args, kwargs)
        result = self._rehearsed(op, args, kwargs)
        rule(Call(op, memory, tensors_in(result), args), *args, **kwargs)
        if name == "all" and result.numel() == 1:
            self._likely.update(memory.read(result).words)
        return result

    def _within(self, op: Any, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._enclosing.append(op)
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._enclosing.pop()

    def _nested(self, function: Function, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """A graph that a node holds, which may use transforms of its own."""
        place, is_backward, inputs = current.place, current.is_backward, [x.detach() for x in inputs]
        with suspended(), self:
            current.place, current.is_backward = place, is_backward
            return function(inputs)

    def _copy(self, x: Tensor) -> Tensor:
        y = stand_in(x.shape, x.dtype)
        self.memory.assign(y, x)
        return y

    def _view(self, op: Any, overload: str, args: Any, kwargs: dict[str, Any]) -> Any:
        base = args[0]
        if overload == "dtype" and args[1] != base.dtype:
            raise Unsupported("the bits of numbers are not supported")
        result = op(*args, **kwargs)
        # Autograd takes the conjugate of a number as a view too.
        if (
            isinstance(base, Tensor)
            and self.memory.holds(base)
            and not all(map(self.memory.holds, tensors_in(result)))
        ):
            raise Unsupported("it has no lowering")
        return result

    def _in_place(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        functional = getattr(torch.ops.aten, stem, None) if stem != name else None
        if functional is None or torch.Tag.inplace_view in op.tags or not isinstance(args[0], Tensor):
            raise Unsupported("it has no lowering")
        target, result = args[0], self._within(op, functional, args, kwargs)
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"the result of {name} does not fit the tensor that it edits")
        if any(stride == 0 and size > 1 for size, stride in zip(target.shape, target.stride(), strict=True)):
            raise Unsupported("it edits an expanded tensor", "clone the tensor first")
        self.memory.content(target)
        self.memory.assign(target, result)
        return target

    def _constant(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Memory reads the values off the result, which must therefore have a storage of its own."""
        result = op(*args, **kwargs)
        given = {x.untyped_storage() for x in tensors_in(args)}

        def own(y: Tensor) -> Tensor:
            if y.layout != torch.strided:
                raise Unsupported("sparse tensors are not supported")
            if private.is_zero_tensor(y):
                return y
            return self.memory.adopted(
                y.zero_() if name in UNFILLED else y.clone() if y.untyped_storage() in given else y
            )

        return map_tensors(own, result)

    def _assumed(self, x: Tensor) -> bool:
        """A truth value, or an `info`, which is taken to be zero."""
        is_ours = any(op.namespace == NAMESPACE for op in self._enclosing)
        if not is_ours or x.dtype not in (torch.bool, torch.int32):
            raise Unsupported(
                "Python reads a value that depends on the item", "use torch.where or torch.cond"
            )
        b, (word,) = self.memory.b, self.memory.read(x).words
        likely = word in self._likely
        b.guard(b.apply("not", word) if likely else b.convert(word, torch.bool))
        return likely

    def _rehearsed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        memory = self.memory

        def mask(x: Tensor) -> Tensor | None:
            return (
                memory.values(x) if x.dtype in (torch.bool, torch.uint8) and memory.is_constant(x) else None
            )

        return map_tensors(
            lambda y: y if is_whole(y) else stand_in(y.shape, y.dtype), rehearsed(op, args, kwargs, mask)
        )

    def _decomposed(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        decomposition = private.decomposition_of(op)
        if decomposition is None or op in self._enclosing:
            raise Unsupported(
                f"it needs aten.{name}, which has no lowering" if self._enclosing else "it has no lowering"
            )
        made = self._within(op, decomposition, args, kwargs)
        if made is NotImplemented:
            raise Unsupported("it has no lowering")
        result = self._rehearsed(op, args, kwargs)
        for y, part in zip(tensors_in(result), tensors_in(made), strict=True):
            if y.numel():
                self.memory.assign(y, part if part.shape == y.shape else self._copy(part).view(y.shape))
        return result

    def _native(self, op: Any, name: str, *args: Any) -> Any:
        """An op of one of our libraries: a kernel's launch, or a question such as the one for the plan."""
        if name not in native.cpu.kernels:
            if any(True for _ in tensors_in(args)):
                raise Unsupported("it has no lowering")
            return op(*args)
        request, *operands = args
        kernel, flags = kernel_named(name), request & _OPTIONS
        if name == "matmul":
            outputs = [self._within(op, torch.ops.torch_linalg_ext._linalg_matmul, operands, {})]
        else:
            outputs = launch(self.memory, kernel, flags, operands)
        return (*outputs, *[None] * (private.output_count(op) - len(outputs)))
