"""Sizes, which Dynamo may keep symbolic. Nothing here adds a guard, except `pin` and `settle`."""

import functools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._dispatch import private
from .._fuse.graph import tensors_in

Size = Any  # an int, or a SymPy expression

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPERATORS = {"Add": operator.add, "Mul": operator.mul, "Pow": operator.mul, "FloorDiv": operator.floordiv}
_SIZE_METHODS = ("size", "numel", "dim")
_SIZE_FUNCTIONS = (operator.getitem, operator.mul, operator.add, operator.sub, torch.Size, torch.numel)

_settled: "weakref.WeakKeyDictionary[Any, dict[Any, int]]" = weakref.WeakKeyDictionary()  # see `settle`


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def has_examples(node: fx.Node) -> bool:
    """Of all its arguments. A missing one would pass for None."""
    return all(example_of(x) is not None for x in node.all_input_nodes)


def replace(node: fx.Node, new: Any) -> None:
    """In its users' arguments, by a node or by any other argument."""
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: new if x is node else x)


def size_of(x: Any) -> Size:
    expression = x
    if isinstance(x, torch.SymInt):
        expression = private.expression(x)
        if settled := _settled.get(private.shape_env_of(x)):
            expression = expression.xreplace(settled)
    return int(expression) if type(expression) is not int and expression.is_Integer else expression


@functools.lru_cache(maxsize=1024)
def quotient(size: Size, divisor: Size) -> Size | None:
    """If it is whole, whatever the symbols stand for."""
    if type(size) is int and type(divisor) is int:
        return None if size % divisor else size // divisor
    numerator, denominator = (size / divisor).cancel().as_numer_denom()
    return size_of(numerator) if denominator == 1 else None


def memory_order(x: Tensor) -> list[int]:
    """Its dimensions, the outermost first. Those of size 1 keep their places."""
    long = [dim for dim, size in enumerate(x.shape) if size_of(size) != 1]
    ordered = iter(sorted(long, key=lambda dim: -private.example_size(x.stride(dim), 0)))
    return [next(ordered) if dim in long else dim for dim in range(x.ndim)]


def is_dense(x: Tensor) -> bool:
    """Whether it is contiguous in some order of its dimensions, from the start of its memory."""
    stride = 1
    for dim in reversed(memory_order(x)):
        if (size := private.example_size(x.shape[dim], 0)) != 1 and private.example_size(
            x.stride(dim), 0
        ) != stride:
            return False
        stride *= size
    return private.example_size(x.storage_offset(), 1) == 0


class Symbols:
    """The sizes of a graph's inputs."""

    def __init__(self, graph: fx.Graph, given: Sequence[Any] = (), outer: "Symbols | None" = None) -> None:
        """`given` are the real inputs of the outermost graph."""
        self._given, self._outer = given, outer
        self._graph, self._inputs = graph, list(graph.find_nodes(op="placeholder"))
        self._last = self._inputs[-1] if self._inputs else None
        self._made: dict[Size, fx.Node] = {}
        self._find()

    def _find(self) -> None:
        self._sources: dict[Any, tuple[fx.Node, int | None, torch.SymInt]] = {}
        for node in self._inputs:
            x = example_of(node)
            sizes: Any = enumerate(x.shape) if isinstance(x, Tensor) and not x.is_nested else [(None, x)]
            for dim, size in sizes:
                if isinstance(size, torch.SymInt) and private.example_size(size, -1) >= 0:
                    self._sources.setdefault(size_of(size), (node, dim, size))

    def knows(self, size: Size) -> bool:
        """Whether `node` can compute it."""
        if type(size) is int or size in self._sources:
            return True
        if size.is_Pow:
            return self.knows(size.base) and size.exp.is_Integer and size.exp > 0
        return type(size).__name__ in _OPERATORS and all(self.knows(size_of(part)) for part in size.args)

    def node(self, size: Size) -> Any:
        """The size as an argument of a node. Its own nodes stand at the start of the graph."""
        if type(size) is not int and size not in self._made:
            if size in self._sources:
                source, dim, _ = self._sources[size]
                self._made[size] = source if dim is None else self._added("size", source, dim)
            else:
                parts = [size.base] * int(size.exp) if size.is_Pow else size.args
                add = functools.partial(self._added, _OPERATORS[type(size).__name__])
                self._made[size] = functools.reduce(add, [self.node(size_of(part)) for part in parts])
        return self._made.get(size, size)

    def _added(self, function: Any, *args: Any) -> fx.Node:
        with self._graph.inserting_after(self._last):
            kind = "call_method" if isinstance(function, str) else "call_function"
            self._last = self._graph.create_node(kind, function, args)
        return self._last

    def hint(self, size: Size) -> int:
        """Its value in the call that is being compiled; a large one if that is not known."""
        if type(size) is int:
            return size
        if not self.knows(size):
            return 1 << 20
        return int(
            size.xreplace({x: private.example_size(given, 0) for x, (*_, given) in self._sources.items()})
        )

    def settle(self) -> None:
        """Dynamo's last size for `view(-1, 3, 3)` of n entries is n // (3 * (n // 9)). This makes it 3."""
        for x in tensors_in([example_of(node) for node in self._graph.nodes]):
            for size in () if x.is_nested else x.shape:
                own = size_of(size)
                if type(own).__name__ == "FloorDiv" and own.args[1].has(type(own)) and self.knows(own):
                    _settled.setdefault(private.shape_env_of(size), {})[own] = int(size)

    def detach_sizes(self) -> None:
        """Computes sizes from those of the inputs, so that no tensor has to exist for its shape's sake."""
        for node in list(self._graph.nodes):
            if node.target not in (_SIZE_METHODS if node.op == "call_method" else _SIZE_FUNCTIONS):
                continue
            x = example_of(node)
            parts = x if isinstance(x, torch.Size) else [x]
            if all(type(n) in (int, torch.SymInt) and self.knows(size_of(n)) for n in parts):
                made = [self.node(size_of(n)) for n in parts]
                for new, n in zip(made, parts, strict=True):
                    if isinstance(new, fx.Node):
                        new.meta.setdefault("example_value", n)
                replace(node, tuple(made) if parts is x else made[0])
                self._graph.erase_node(node)

    def pin(self, sizes: Iterable[Size]) -> bool:
        """Makes the compiled code specific to those of the symbols that look like sizes of matrices, and are
        symbolic only because all sizes are. Returns whether there were any."""
        is_pinned = self._outer.pin(sizes) if self._outer else self._pin(sizes)
        self._find()
        return is_pinned

    def _pin(self, sizes: Iterable[Size]) -> bool:
        allowed, marked = set[Size](), set[Size]()
        for node, given in zip(self._inputs, self._given, strict=False):
            if isinstance(x := example_of(node), Tensor) and not x.is_nested:
                shape = list(map(size_of, x.shape))
                allowed.update(shape[1:] if private.are_all_sizes_dynamic() else ())
                allowed.update(shape[-1:] if shape[-2:-1] == shape[-1:] else ())
                marked.update(shape[dim] for dim in private.marked_dynamic(given))
        pinned = [size for size in (allowed - marked).intersection(sizes) if type(size) is not int]
        for size in pinned:
            int(self._sources[size][2])
        return bool(pinned)
