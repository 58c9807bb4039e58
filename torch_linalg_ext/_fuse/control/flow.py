"""`scan`, `while_loop`, and torch.cond inside a fused function."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch import private
from ..capture.body import repeated
from ..graph import Graph, Slot, renumbered
from ..signals import RAISE_WHERE
from ..suspension import current
from .loop import Loop
from .masking import count_of, for_active, merged

_MOST_STEPS = 2**31 - 1


class _Tree:
    """A pytree of tensors, in which None may stand for nothing."""

    def __init__(self, tree: Any, what: str, device: torch.device | None = None) -> None:
        self._leaves, self._structure = private.tree_flatten(tree)
        device = next((x.device for x in self._leaves if isinstance(x, Tensor)), device)
        self.tensors = []
        for x in self._leaves:
            if not isinstance(x, (Tensor, int, float, complex, type(None))):
                raise TypeError(f"{what} must hold tensors, but it holds a {type(x).__name__}")
            if x is not None:
                self.tensors.append(x if isinstance(x, Tensor) else torch.tensor(x, device=device))

    def of(self, tensors: Sequence[Any]) -> Any:
        rest = iter(tensors)
        return private.tree_unflatten([x if x is None else next(rest) for x in self._leaves], self._structure)

    def _described(self) -> str:
        return repr(
            self.of([f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in self.tensors])
        ).replace("'", "")

    def matching(self, tree: Any, what: str) -> list[Tensor]:
        """The tensors of another tree, which must be like this one."""
        other = _Tree(tree, what, self.tensors[0].device if self.tensors else None)
        if (
            isinstance(tree, dict)
            and isinstance(own := self.of(self.tensors), dict)
            and tree.keys() == own.keys()
        ):
            other = _Tree({key: tree[key] for key in own}, what)
        is_alike = [x is None for x in self._leaves] == [x is None for x in other._leaves]
        if not (is_alike and self._structure == other._structure) or any(
            x.shape != y.shape or x.dtype != y.dtype for x, y in zip(self.tensors, other.tensors, strict=True)
        ):
            raise TypeError(
                f"{what} must keep its structure, shapes and dtypes, but it changes from {self._described()} "
                f"to {other._described()}"
            )
        return other.tensors


def _clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A body may edit its carries in place."""
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _count(name: str, value: Any) -> int:
    if not 0 <= operator.index(value) <= _MOST_STEPS:
        raise ValueError(f"{name} must be from 0 to {_MOST_STEPS:,}, but it is {value}")
    return operator.index(value)


def _as_loop(
    step: Callable[..., Any],
    functions: Sequence[Any],
    limit: Any,
    carries: Sequence[Tensor],
    xs: Sequence[Tensor],
    **fields: Any,
) -> Any:
    """Records the step, which calls the user's functions, as a loop whose constants are what it closes
    over."""
    recorder = current.recorder
    slots = [*map(Slot.of, carries), *(Slot(tuple(x.shape[1:]), x.dtype) for x in xs)]
    body, constants = (
        repeated(recorder, step, slots, functions) if fields["length"] > 1 else recorder.nested(step, slots)
    )
    loop = Loop(body, carries=len(carries), xs=len(xs), ys=len(body.outputs) - len(carries), **fields)
    limit = limit if isinstance(limit, Tensor) else torch.full((), limit, device=recorder.device)
    return loop(limit, *carries, *xs, *constants)[:-1]


def scan(
    combine_fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = combine_fn(carry, x)` for each slice x of `xs` along `dim`, and returns the last carry
    and the ys, stacked along `dim` where they have that dimension, and else along the first.

    All of those may be pytrees. `xs` may be None, with a `length`. With `reverse` the slices are taken from
    the last, and each y stays at the place of its x. Inside `fuse`, `combine_fn` is traced and compiled once.
    """
    rows = _Tree(xs, "scan: xs")
    carried = _Tree(init, "scan: init", rows.tensors[0].device if rows.tensors else None)
    sliced = [x.movedim(dim, 0) if dim or not x.ndim else x for x in rows.tensors]
    lengths = {len(x) for x in sliced} | (set() if length is None else {_count("scan: length", length)})
    if len(lengths) != 1:
        raise ValueError(
            f"scan: xs and length must give one number of steps, but they give {sorted(lengths)}"
        )
    (length,), count, made = lengths, len(carried.tensors), list[_Tree]()

    def step(tensors: Sequence[Tensor]) -> list[Tensor]:
        result = combine_fn(carried.of(_clones(tensors[:count])), rows.of(tensors[count:]))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError("scan: combine_fn must return a pair (carry, y)")
        if not made:
            made.append(_Tree(result[1], "scan: y"))
        return [*carried.matching(result[0], "scan: the carry"), *made[0].matching(result[1], "scan: y")]

    def finished(carries: Sequence[Tensor], ys: Sequence[Tensor]) -> tuple[Any, Any]:
        axis = dim % sliced[0].ndim if sliced else max(dim, 0)
        return carried.of(carries), made[0].of([y.movedim(0, axis) if 0 < axis < y.ndim else y for y in ys])

    if length == 0:  # one step on ones shows the shapes of the ys
        ys = step([*carried.tensors, *(x.new_ones(x.shape[1:]) for x in sliced)])[count:]
        return finished(_clones(carried.tensors), [y.new_empty(0, *y.shape) for y in ys])
    if current.recorder is not None:
        outputs = _as_loop(
            step, [combine_fn], length, carried.tensors, sliced, length=length, reverse=bool(reverse)
        )
        return finished(outputs[:count], outputs[count:])
    outputs, columns, steps = carried.tensors, [x.unbind() for x in sliced], []
    for i in reversed(range(length)) if reverse else range(length):
        outputs = step([*outputs[:count], *(column[i] for column in columns)])
        steps.append(outputs[count:])
    ys = [torch.stack(column) for column in zip(*(steps[::-1] if reverse else steps), strict=True)]
    return finished(outputs[:count], ys)


def _truth(x: Any, what: str, device: torch.device) -> Tensor:
    x = torch.tensor(x, device=device) if isinstance(x, bool) else x
    if not isinstance(x, Tensor) or x.dtype != torch.bool or x.numel() != 1:
        found = f"a {x.dtype} tensor of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{what} must be one bool, but it is {found}")
    return x.reshape(())


def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carried_inputs: Sequence[Any],
    *,
    max_steps: int = 10_000,
) -> tuple[Any, ...]:
    """Runs `carried = body_fn(*carried)` while `cond_fn(*carried)`, and returns the last values.

    Under `fuse` or `torch.vmap` each item takes its own number of steps. One whose condition still holds
    after `max_steps` raises a RuntimeError that names it.
    """
    if not isinstance(carried_inputs, (tuple, list)):
        raise TypeError(
            f"while_loop: carried_inputs must be a tuple, but it is a {type(carried_inputs).__name__}"
        )
    carried, max_steps = (
        _Tree(tuple(carried_inputs), "while_loop: carried_inputs"),
        _count("while_loop: max_steps", max_steps),
    )
    if not carried.tensors:
        raise ValueError("while_loop: carried_inputs holds no tensor")

    def tested(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            *tensors,
            _truth(cond_fn(*carried.of(tensors)), "while_loop: the result of cond_fn", tensors[0].device),
        ]

    def step(tensors: Sequence[Tensor]) -> list[Tensor]:
        result = body_fn(*carried.of(_clones(tensors[:-1])))
        is_bare = not isinstance(result, (tuple, list)) or len(result) != len(carried_inputs) == 1
        return tested(carried.matching((result,) if is_bare else tuple(result), "while_loop: the carry"))

    state = tested(_clones(carried.tensors))
    if current.recorder is not None and max_steps:
        state = _as_loop(
            step, [cond_fn, body_fn], state[-1] * max_steps, state, [], length=max_steps, is_tested=True
        )
    for _ in range(max_steps if current.recorder is None else 0):
        some, every = count_of(active := state[-1])
        if not some:
            break
        state = step(state) if every else merged(active, for_active(step, state, active), state)
    RAISE_WHERE(state[-1], "while_loop", f"the condition still holds after max_steps={max_steps} steps")
    return tuple(carried.of(state[:-1]))


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    """Each branch is a loop of one step or none, whose carries are the results."""
    recorder, made = current.recorder, list[_Tree]()
    taken = pred.reshape(()).bool()

    def branch(function: Callable[..., Any]) -> list[Tensor]:
        result = function(*operands)
        if not made:
            made.append(_Tree(result, "torch.cond: a branch's result"))
        return made[0].matching(result, "torch.cond: the result, from one branch to the other,")

    if recorder is None:
        results = None
        for function, active in ((true_fn, taken), (false_fn, ~taken)):
            some, every = count_of(active)
            if some or every:
                new = branch(function) if every else for_active(lambda _: branch(function), [], active)  # noqa: B023
                results = new if results is None else merged(active, new, results)
        return made[0].of(results or [])

    results = None
    for function, active in ((true_fn, taken), (false_fn, ~taken)):
        body, constants = recorder.nested(lambda _: branch(function), [Slot((), torch.bool)])  # noqa: B023
        results = results or [
            torch.zeros(shape, dtype=dtype, device=recorder.device) for shape, dtype in body.outputs
        ]
        results = Loop(_with_carries(body), 1, len(results))(active.long(), *results, active, *constants)[:-1]
    return made[0].of(results or [])


def _with_carries(graph: Graph) -> Graph:
    """With inputs that it ignores, like its outputs, before its own."""
    stored, count = graph.stored, len(graph.outputs)
    shifted = {
        "inputs": [*(entry[1:] for entry in stored["outputs"]), *stored["inputs"]],
        "nodes": [renumbered(node, count.__add__) for node in stored["nodes"]],
        "outputs": [[value + count, *slot] for value, *slot in stored["outputs"]],
    }
    return Graph(shifted, graph.places)
