"""The dispatch mode that turns the ops of one item into a program of scalars.

Our own ops need nothing here. A primitive's `compute` runs under the mode like any other function, and each
kernel that it launches becomes a call. Where it asks `if rare.any():`, the answer is no, and the program
leaves the items for which that is wrong to eager mode, which computes or raises as it always does.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native, private
from .._dispatch.kernel import Kernel
from .._dispatch.primitive import NAMESPACE
from .._dispatch.shapes import broadcast_shapes
from .._fallbacks.isclose import isclose_by_aten
from .arrays import INTEGERS, Array
from .limits import MOST_KERNEL_ENTRIES, Unsupported
from .memory import Memory, check_size, stand_in
from .rules import RULES, Step
from .scalars import ZERO, Scalars, Site

_OPTIONS = (1 << 8) - 1  # the bits of a request that hold a kernel's options
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_VIEWS_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_")
_METADATA = ("is_same_size", "_has_same_storage_numel", "_assert_tensor_metadata")
_INDEXING = ("index", "gather", "scatter")
_UNFILLED = ("empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided")
_LIKE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_FACTORIES = (*_UNFILLED, *_LIKE, "_new_zeros_with_same_feature_meta")  # which read no values


def map_tensors(function: Callable[[Tensor], Any], x: Any) -> Any:
    if isinstance(x, Tensor):
        return function(x)
    if type(x) in (list, tuple):
        return type(x)([map_tensors(function, y) for y in x])
    return {key: map_tensors(function, y) for key, y in x.items()} if type(x) is dict else x


def tensors_in(x: Any) -> Iterator[Any]:
    if isinstance(x, (Tensor, Array)):
        yield x
    elif isinstance(x, (list, tuple, dict)):
        for y in x.values() if isinstance(x, dict) else x:
            yield from tensors_in(y)


def is_about_shapes(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call is on meta tensors, with which autograd works out shapes."""
    return str(kwargs.get("device")) == "meta" or any(x.is_meta for x in tensors_in(args))


kernel_named = functools.cache(Kernel)


def _is_fallible(op: Any) -> bool:
    return [argument.name for argument in private.schema_arguments(op)[-2:]] == ["caller", "mode"]


def _question(op: Any, args: Any) -> Any:
    """An op of a library that reads no tensor, such as the one that gives the plan."""
    if any(True for _ in tensors_in(args)):
        raise Unsupported("it has no lowering")
    return op(*args)


def _isclose(a: Tensor, b: Tensor, *options: Any) -> Tensor:
    if not (a.is_floating_point() or a.is_complex()):
        a, b = a.double(), b.double()  # which is exact for the integers of a tape
    return isclose_by_aten(a, b, *options)


_OWN_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_isclose": _isclose,
    "_allclose": lambda *args: _isclose(*args).all(),
}


class Lowering(private.DispatchMode):
    def __init__(self, *, quiet: bool = False) -> None:
        """With `quiet`, the program does not look for matrices that fail."""
        super().__init__()
        self._quiet = quiet
        self.scalars = Scalars()
        self.memory = Memory(self.scalars)
        self.enclosing: list[Any] = []  # the ops that are being decomposed
        self._likely: set[int] = set()  # the results of `all`, which are taken to be true

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it; no compiled code is on the stack of this thread

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self.lower(op, args, kwargs or {})
        except Unsupported as error:
            if not self.enclosing:
                error.args = (f"{op.namespace}.{private.op_name(op)[0]}: {error}",)
            raise

    def lower(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, overload = private.op_name(op)
        if name in _METADATA or is_about_shapes(args, kwargs):
            return op(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": torch.device("cpu")}
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported("random numbers are not supported")
        if op.namespace.startswith(f"_{NAMESPACE}_"):
            return self._launch(op, name, *args) if name in native.cpu.kernels else _question(op, args)
        if op.namespace not in ("aten", "prims", NAMESPACE) or name == "from_file":
            raise Unsupported("it is not an op of torch's or ours")
        if private.has_kernel(op, "CompositeImplicitAutograd"):
            return self._within(op, private.kernel_for(op, "CompositeImplicitAutograd"), args, kwargs)
        if op.namespace == "prims":
            return self._within(op, op.impl_aten, args, kwargs)
        if name == "lift_fresh":
            self.memory.write(args[0], self.memory.read(args[0]))
            return args[0]
        if op.is_view or name in _UNMARKED_VIEWS or name in _VIEWS_IN_PLACE:
            return self._view(op, overload, args, kwargs)
        if private.mutates(op):
            return self._in_place(op, name, args, kwargs)

        rule = RULES.get(f"{name}.{overload}") or RULES.get(name)
        if op.namespace == NAMESPACE and rule is None:
            if self._quiet and _is_fallible(op):
                args = (*args[:-2], "", args[-1])
            compute = _OWN_DECOMPOSITIONS.get(name) or private.kernel_for(op, "CompositeExplicitAutograd")
            result = self._within(op, compute, args, kwargs)
            return map_tensors(lambda y: self._tensor(self.memory.read(y)), result)
        if name in _FACTORIES:
            return self._constant(op, name, map_tensors(self._harmless, args), kwargs)
        arrays, named = map_tensors(self.memory.read, (args, kwargs))
        if op.namespace == "aten" and all(x.is_constant() for x in tensors_in((arrays, named))):
            return self._constant(
                op, name, *map_tensors(lambda x: self.memory.read(x).values(), (args, kwargs))
            )
        if name == "_local_scalar_dense":
            return self._assumed(arrays[0])
        if rule is None:
            return self._decomposed(op, name, args, kwargs)

        result = self._rehearsed(op, name, args, kwargs)
        first = next(tensors_in(result))
        made = rule(Step(op, self.scalars, tuple(first.shape), first.dtype, args), *arrays, **named)
        for y, array in zip(tensors_in(result), tensors_in(made), strict=True):
            self.memory.write(y, array.expand(y.shape))
        if name == "all":
            self._likely.update(made.words)
        return result

    def _within(self, op: Any, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.enclosing.append(op)
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self.enclosing.pop()

    def _tensor(self, array: Array) -> Tensor:
        y = torch.empty(array.shape, dtype=array.dtype)
        self.memory.write(y, array)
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
        functional = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
        if functional is None or torch.Tag.inplace_view in op.tags or not isinstance(args[0], Tensor):
            raise Unsupported("it has no lowering")
        target, result = args[0], self._within(op, functional, args, kwargs)
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"the result of {name} does not fit the tensor that it edits")
        if any(stride == 0 and size > 1 for size, stride in zip(target.shape, target.stride(), strict=True)):
            raise Unsupported("it edits an expanded tensor")
        self.memory.write(target, self.memory.read(result).to(target.dtype))
        return target

    def _constant(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        for y in tensors_in(result):
            if y.layout != torch.strided:
                raise Unsupported("sparse tensors are not supported")
            if not private.is_zero_tensor(y):
                self.memory.write(y, self.memory.read(y.zero_() if name in _UNFILLED else y))
        return result

    def _assumed(self, x: Array) -> bool:
        if x.dtype != torch.bool or not any(op.namespace == NAMESPACE for op in self.enclosing):
            raise Unsupported("Python reads a value that depends on the item")
        likely = x.words[0] in self._likely
        self.scalars.guard(self.scalars.apply("eq", ZERO, x.words[0]) if likely else x.words[0])
        return likely

    def _harmless(self, x: Tensor, filler: int = 0) -> Tensor:
        """An operand whose values cannot make an op raise."""
        if x.dtype in (*INTEGERS, torch.bool):
            array = self.memory.read(x)
            if array.is_constant():
                return array.values()
            return torch.full_like(x, filler * (x.dtype != torch.bool))
        return torch.zeros(x.shape, dtype=x.dtype) if private.is_zero_tensor(x) else x

    def _rehearsed(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Torch's own outputs, for their shapes, dtypes and strides, or its own error."""
        if torch.Tag.pointwise in op.tags:
            shapes = [x.shape[::-1] for x in tensors_in(args)]
            check_size([max(s[d] for s in shapes if d < len(s)) for d in range(max(map(len, shapes)))])
        filler = int(not any(word in name for word in _INDEXING))  # a valid divisor, or a valid index
        args, kwargs = map_tensors(lambda x: self._harmless(x, filler), (args, kwargs))
        result = op(*args, **kwargs)
        for y in tensors_in(result):
            check_size(y.shape)
        # An output may be an operand that the op had no need to change.
        return map_tensors(lambda y: y.clone() if self.memory.holds(y) else y, result)

    def _decomposed(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        decomposition = private.decomposition_of(op)
        if decomposition is None or op in self.enclosing:
            raise Unsupported(
                f"it needs aten.{name}, which has no lowering" if self.enclosing else "it has no lowering"
            )
        made = self._within(op, decomposition, args, kwargs)
        if made is NotImplemented:
            raise Unsupported("it has no lowering")
        result = self._rehearsed(op, name, args, kwargs)
        for y, part in zip(tensors_in(result), tensors_in(made), strict=True):
            if y.numel():
                self.memory.write(y, self.memory.read(part).to(y.dtype)._replace(shape=tuple(y.shape)))
        return result

    def _launch(self, op: Any, name: str, request: int, *operands: Any) -> tuple[Any, ...]:
        kernel, flags = kernel_named(name), request & _OPTIONS
        arrays = [None if x is None else self.memory.read(x) for x in operands]
        given = [(x, rank) for x, rank in zip(arrays, kernel.ranks, strict=True) if x]
        batch = tuple(broadcast_shapes(*(x.shape[: len(x.shape) - rank] for x, rank in given)))
        specs = kernel.specs(flags, *operands)
        outputs = [stand_in((*batch, *shape), dtype) for shape, dtype in specs]
        specs = specs[: len(specs) - kernel.has_info]
        items = [x.shape[len(x.shape) - rank :] for x, rank in given]
        if name == "matmul":
            step = Step(op, self.scalars, tuple(outputs[0].shape), outputs[0].dtype, operands)
            return self._tensor(RULES["_linalg_matmul"](step, *arrays)), None
        problem = kernel.sizes(operands)
        if max(math.prod(items[0]), *problem.values()) > MOST_KERNEL_ENTRIES or not kernel.scheme_of(
            native.cpu, flags, given[0][0].dtype, batch=1, **problem
        ):
            raise Unsupported(f"a matrix has more than {MOST_KERNEL_ENTRIES:,} entries")

        sizes = [math.prod(shape) * (1 + dtype.is_complex) for shape, dtype in specs]
        described = iter((shape, x.dtype.is_complex) for shape, (x, _) in zip(items, given, strict=True))
        site = Site(name, flags, tuple(x and next(described) for x in arrays), sum(sizes))
        count = math.prod(batch)
        inputs = [x.expand((*batch, *shape)).words for shape, (x, _) in zip(items, given, strict=True)]
        columns: list[list[int]] = [[] for _ in outputs]
        for i in range(count):
            words = [word for x in inputs for word in x[i * len(x) // count : (i + 1) * len(x) // count]]
            results = iter(self.scalars.call(site, words))
            for column, size in zip(columns, [*sizes, 1], strict=False):
                column += [next(results) for _ in range(size)]
        for y, column in zip(outputs, columns, strict=True):
            self.memory.write(y, Array(self.scalars, tuple(y.shape), y.dtype, column))
        return (*outputs, *[None] * (private.output_count(op) - len(outputs)))
