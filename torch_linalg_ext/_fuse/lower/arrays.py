"""The tensors of one item, as arrays of scalars."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..form.builder import Builder
from ..graph import HALVES, word_dtype
from .numbers import Complex, Number, Real

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128, *HALVES, *INTEGERS, torch.bool)
ROUNDINGS = {torch.float16: "round_half", torch.bfloat16: "round_bfloat"}


@functools.lru_cache(256)
def offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int]:
    """Of the entries, in row-major order."""
    result = [0]
    for size, stride in zip(shape, strides, strict=True):
        result = [start + i * stride for start in result for i in range(size)]
    return result


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class Array(NamedTuple):
    """`words` are in row-major order, a complex entry's real part before its imaginary one. A dimension
    that has become a loop has size 1 here. A 16-bit float is held as a float32."""

    b: Builder
    shape: tuple[int, ...]
    dtype: torch.dtype
    words: list[int]

    @staticmethod
    def of(b: Builder, shape: Sequence[int], dtype: torch.dtype, numbers: Sequence[Number]) -> "Array":
        """The numbers are converted to the dtype."""
        parts = [part for x in numbers for part in (x.re, x.im)] if dtype.is_complex else numbers
        own, dtypes = word_dtype(dtype), b.dtypes
        words = [x.scalar if dtypes[x.scalar] is own else b.convert(x.scalar, own) for x in parts]
        return Array(b, tuple(shape), dtype, words)

    @staticmethod
    def of_values(b: Builder, shape: Sequence[int], dtype: torch.dtype, values: Sequence[Any]) -> "Array":
        if dtype.is_complex:
            values = [part for x in values for part in (x.real, x.imag)]
        return Array(b, tuple(shape), dtype, [b.constant(x, word_dtype(dtype)) for x in values])

    def numbers(self) -> list[Number]:
        reals = [Real(self.b, x) for x in self.words]
        return list(map(Complex, reals[::2], reals[1::2])) if self.dtype.is_complex else reals

    def take(self, shape: Sequence[int], places: Sequence[int]) -> "Array":
        """The entries at these row-major places."""
        words = self.words
        if self.dtype.is_complex:
            places = [2 * place + part for place in places for part in (0, 1)]
        return self._replace(shape=tuple(shape), words=[words[place] for place in places])

    def expand(self, shape: Sequence[int]) -> "Array":
        shape = tuple(shape)
        if shape == self.shape:
            return self
        own = (1,) * (len(shape) - len(self.shape)) + self.shape
        if len(own) > len(shape) or any(size not in (1, full) for size, full in zip(own, shape, strict=True)):
            raise RuntimeError(f"the shape {self.shape} does not broadcast to {shape}")
        strides = tuple(stride * (size != 1) for size, stride in zip(own, row_major(own), strict=True))
        return self.take(shape, offsets(shape, strides))

    def lines(self, dims: Sequence[int]) -> list[list[int]]:
        """For each index of the other dimensions, the places of the entries along these."""
        dims = sorted({dim % len(self.shape) for dim in dims}) if self.shape else []
        others = [dim for dim in range(len(self.shape)) if dim not in dims]
        strides = row_major(self.shape)
        starts, steps = (
            offsets(tuple(self.shape[dim] for dim in some), tuple(strides[dim] for dim in some))
            for some in (others, dims)
        )
        return [[start + step for step in steps] for start in starts]

    def to(self, dtype: torch.dtype) -> "Array":
        if dtype == self.dtype:
            return self
        numbers = self.numbers()
        if dtype == torch.bool:
            numbers = [x.differs(0) for x in numbers]
        elif not dtype.is_complex:
            numbers = [x.re for x in numbers]
        return Array.of(self.b, self.shape, dtype, numbers).rounded()

    def rounded(self) -> "Array":
        if self.dtype not in ROUNDINGS:
            return self
        return self._replace(words=[self.b.apply(ROUNDINGS[self.dtype], x) for x in self.words])
