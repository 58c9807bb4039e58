"""Products of matrices and vectors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...graph import word_dtype
from ...sizes import axis_of, without
from ..arrays import Array
from ..numbers import Real
from .table import Call, Step, aligned, rule

# Below this many terms for a product, ATen's batched one rounds each. Code that relies on an exact
# cancellation, such as a distance of a point from itself, gets it here too: in a dot product, and where the
# sums are as short as those of geometry. Longer sums of matrices would lose a sixth of their speed.
_ROUNDED_WORK, _ROUNDED_TERMS = 400, 4


def _multiplied(step: Step, A: Array, B: Array, shape: Sequence[int], rounds: bool) -> Array:
    b, dtype, (*batch, m, k), n = step.b, word_dtype(step.dtype), shape, A.shape[-1]
    A, B = A.expand((*batch, m, n)), B.expand((*batch, n, k))
    b.spend(math.prod(shape) * n // 8)  # so that a product far too long is refused at once
    if step.dtype.is_complex:
        # A row's parts times (re, -im) of a column give the real part, and times (im, re) the imaginary one.
        re, im = B.words[::2], B.words[1::2]
        twins, width = [(re, [b.apply("neg", x) for x in im]), (im, re)], 2 * n
    else:
        twins, width = [(B.words,)], n  # type: ignore[list-item]
    words: list[int] = []
    for item in range(math.prod(batch)):
        columns = [
            [part[place] for place in range(item * n * k + j, (item + 1) * n * k, k) for part in parts]
            for j in range(k)
            for parts in twins
        ]
        for i in range(item * m, (item + 1) * m):
            row = A.words[i * width : (i + 1) * width]
            words += [b.dot(row, column, dtype, rounds) for column in columns]
    if step.length:
        words = [step.over_length(Real(b, x)).scalar for x in words]
    return Array(b, step.shape, step.dtype, words)


@rule("mm bmm mv dot vdot _linalg_matmul")
def _product(call: Call, A: Tensor, B: Tensor) -> None:
    """A loop runs along the longest dimension of the result, or else along the sum."""
    memory, (y,) = call.memory, call.results
    A = A.conj() if call.op is torch.ops.aten.vdot.default else A
    A, B = A if A.ndim > 1 else A.unsqueeze(0), B if B.ndim > 1 else B.unsqueeze(1)
    shape, n = (*y.shape[:-2], A.shape[-2], B.shape[-1]), A.shape[-1]
    axis, rows = axis_of((*shape, n)), len(shape) - 2
    if axis == len(shape) and axis_of(shape) is not None:
        axis = axis_of(shape)
    if axis == len(shape):
        step, arrays, axis = (
            call.step(None, n),
            (memory.read(A, A.ndim - 1), memory.read(B, B.ndim - 2)),
            None,
        )
    else:
        step = call.step(axis)
        axes = (None if axis == rows + 1 else axis, None if axis == rows else axis)
        arrays = (
            memory.read(A, aligned(axes[0], len(shape), A.shape)),
            memory.read(B, aligned(axes[1], len(shape), B.shape)),
        )
    entries = math.prod(shape[-2:])
    is_short = entries * n < _ROUNDED_WORK and (n <= _ROUNDED_TERMS or entries == 1)
    rounds = step.b.is_exact and call.op.namespace == "aten" and is_short
    call.deliver(_multiplied(step, *arrays, without(shape, axis), rounds), axis)
