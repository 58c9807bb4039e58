"""A launch of one of our kernels, as a call for each matrix of an item."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch import native
from ..._dispatch.kernel import Kernel
from ..._dispatch.shapes import broadcast_shapes
from ..form.nodes import Site
from ..limits import LONG, MOST_KERNEL_ENTRIES, Unsupported
from ..sizes import axis_of, without
from .arrays import Array
from .memory import Memory, stand_in
from .rules.table import aligned

kernel_named = functools.cache(Kernel)


def launch(memory: Memory, kernel: Kernel, flags: int, operands: Sequence[Tensor | None]) -> list[Tensor]:
    """The outputs, and `info` if the kernel has one."""
    b, problem = memory.b, kernel.sizes(operands)
    given = [(x, rank) for x, rank in zip(operands, kernel.ranks, strict=True) if x is not None]
    first, real = given[0][0], given[0][0].dtype.to_real()
    if max(
        math.prod(first.shape[first.ndim - given[0][1] :]), problem["m"], problem["n"]
    ) > MOST_KERNEL_ENTRIES or not (kernel.scheme_of(native.cpu, flags, first.dtype, batch=1, **problem)):
        raise Unsupported(f"a matrix has more than {MOST_KERNEL_ENTRIES:,} entries")
    batch = tuple(broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in given)))
    if problem["k"] > MOST_KERNEL_ENTRIES or (
        problem["k"] > LONG and _has_independent_columns(kernel, flags, first, problem)
    ):
        return _by_columns(memory, kernel, flags, operands)
    specs, axis = kernel.specs(flags, *operands), axis_of(batch)  # type: ignore[arg-type]
    b.length, some = 0 if axis is None else batch[axis], without(batch, axis)

    sizes = [
        math.prod(shape) * (1 + dtype.is_complex) for shape, dtype in specs[: len(specs) - kernel.has_info]
    ]
    ends = [sum(sizes[: i + 1]) for i in range(len(sizes))]
    wholes = {sum(sizes)}.union(
        *(
            range(end - size, end)
            for size, end, (_, dtype) in zip(sizes, ends, specs, strict=False)
            if dtype == torch.int32
        )
    )
    described: Any = [
        None if x is None else (tuple(x.shape[x.ndim - rank :]), x.is_complex())
        for x, rank in zip(operands, kernel.ranks, strict=True)
    ]
    site = Site(kernel.name, flags, real, tuple(described), sum(sizes), frozenset(wholes))
    inputs = []
    for x, rank in given:
        array = memory.read(x, aligned(axis, len(batch), x.shape[: x.ndim - rank]))
        inputs.append(
            [b.convert(word, real) for word in array.expand((*some, *x.shape[x.ndim - rank :])).words]
        )

    count, columns = math.prod(some), [list[int]() for _ in specs]
    for i in range(count):
        results = iter(
            b.call(
                site, [word for x in inputs for word in x[i * len(x) // count : (i + 1) * len(x) // count]]
            )
        )
        for column, size in zip(columns, [*sizes, 1], strict=False):
            column += [next(results) for _ in range(size)]
    outputs = []
    for (shape, dtype), column in zip(specs, columns, strict=True):
        words = [b.convert(word, dtype.to_real()) for word in column]
        outputs.append(memory.tensor(Array(b, (*some, *shape), dtype, words), (*batch, *shape), axis))
    return outputs


def _has_independent_columns(kernel: Kernel, flags: int, first: Tensor, problem: dict[str, Any]) -> bool:
    """The plan takes any number of columns only then."""
    return bool(kernel.scheme_of(native.cpu, flags, first.dtype, batch=1, **problem | {"k": 1 << 20}))


def _by_columns(
    memory: Memory, kernel: Kernel, flags: int, operands: Sequence[Tensor | None]
) -> list[Tensor]:
    """Each right-hand side becomes a problem of its own, in a new last dimension of the batch."""
    split = [
        None
        if x is None
        else x.mT.unsqueeze(-1)
        if declared.dims[1:] == ["k"]
        else x.unsqueeze(-1 - len(declared.dims))
        for x, declared in zip(operands, kernel.inputs, strict=True)
    ]
    outputs, declared = [], [y.dims for y in kernel.outputs(flags)]
    for y, dims in zip(launch(memory, kernel, flags, split), [*declared, []], strict=False):
        joined = y.squeeze(-1).mT if dims[1:] == ["k"] else y.select(-1 - len(dims), 0)
        outputs.append(stand_in(joined.shape, y.dtype))
        memory.assign(outputs[-1], joined)
    return outputs
