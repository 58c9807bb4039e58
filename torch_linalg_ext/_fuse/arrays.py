"""The tensors of one item, as arrays of scalars."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .limits import Unsupported
from .numbers import Complex, Number, Real
from .scalars import WHOLE_LIMIT, ZERO, Scalars

SINGLE = (torch.float32, torch.complex64)
DOUBLE = (torch.float64, torch.complex128)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*SINGLE, *DOUBLE, *INTEGERS, torch.bool)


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
    """`words` are in row-major order, a complex entry's real part before its imaginary one."""

    scalars: Scalars
    shape: tuple[int, ...]
    dtype: torch.dtype
    words: list[int]

    @staticmethod
    def of(scalars: Scalars, shape: Sequence[int], dtype: torch.dtype, numbers: Sequence[Number]) -> "Array":
        if dtype.is_complex:
            words = [part.scalar for x in numbers for part in (x.re, x.im)]
        else:
            words = [x.scalar for x in numbers]
        return Array(scalars, tuple(shape), dtype, words)

    @staticmethod
    def of_values(
        scalars: Scalars, shape: Sequence[int], dtype: torch.dtype, values: Sequence[Any]
    ) -> "Array":
        if dtype.is_complex:
            values = [part for x in values for part in (x.real, x.imag)]
        elif dtype in INTEGERS and any(float(x) != x for x in values):
            raise Unsupported("an integer is too large for float64")
        if dtype in SINGLE:
            values = list(map(_single, values))
        return Array(scalars, tuple(shape), dtype, list(map(scalars.constant, values)))

    def is_constant(self) -> bool:
        return all(map(self.scalars.constants.__contains__, self.words))

    def values(self) -> Tensor:
        """Of a constant array."""
        words = torch.tensor([self.scalars.constants[x] for x in self.words], dtype=torch.float64)
        entries = torch.view_as_complex(words.view(-1, 2)) if self.dtype.is_complex else words
        return entries.to(self.dtype).reshape(self.shape)

    def keep_exact(self) -> "Array":
        """Makes the program wide if float32 would round one of these constants."""
        values = (self.scalars.constants.get(x, 0.0) for x in self.words)
        if self.dtype not in SINGLE and any(
            _single(value) != value and not math.isnan(value) for value in values
        ):
            self.scalars.wide = True
        return self

    def numbers(self) -> list[Number]:
        scalars = self.scalars
        if self.dtype in INTEGERS:
            self.keep_exact()
        reals = [Real(scalars, x) for x in self.words]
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
        """In a program that has float64 anywhere, this is the only rounding to float32."""
        if dtype == self.dtype:
            return self
        scalars = self.scalars
        if dtype == torch.bool:
            return Array.of(scalars, self.shape, dtype, [x.differs(0) for x in self.numbers()])
        words = self.words
        if self.dtype.is_complex != dtype.is_complex:
            words = words[::2] if self.dtype.is_complex else [part for x in words for part in (x, ZERO)]
        if dtype in SINGLE and self.dtype not in (*SINGLE, torch.bool):
            constants = scalars.constants
            words = [
                scalars.constant(_single(constants[x])) if x in constants else scalars.apply("narrow", x)
                for x in words
            ]
        elif dtype in INTEGERS and self.dtype != torch.bool:
            if self.dtype not in INTEGERS:
                words = [scalars.apply("trunc", x) for x in words]
            if not (self.dtype in INTEGERS and torch.promote_types(self.dtype, dtype) == dtype):
                return Array(scalars, self.shape, dtype, words).checked()
        return Array(scalars, self.shape, dtype, words)

    def checked(self) -> "Array":
        """Leaves an item to eager mode if one of these integers has wrapped around or lost digits."""
        if self.dtype in INTEGERS:
            scalars, limits = self.scalars, torch.iinfo(self.dtype)
            for x in (Real(scalars, x) for x in self.words if x not in scalars.truths):
                fits = abs(x) < Real(scalars, WHOLE_LIMIT)
                if self.dtype != torch.int64:
                    fits = fits & (x >= limits.min) & (x <= limits.max)
                scalars.guard((~fits).scalar)
        return self


def _single(value: float) -> float:
    return ctypes.c_float(value).value
