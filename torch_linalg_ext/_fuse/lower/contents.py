"""What a storage may hold. Each kind gives the scalar at an address: an offset in words, plus terms."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..form.builder import Builder
from ..form.nodes import INT, POSITION, TRUE, Buffer
from ..graph import word_dtype
from ..limits import MOST_ENTRIES

MOST_CHOICES = 8  # to this many places, a computed address is a choice among them rather than a load


class Term(NamedTuple):
    """Part of an address: an index below `size`, times a stride."""

    scalar: int
    stride: int
    size: int


def pairs(terms: Sequence[Term]) -> list[tuple[int, int]]:
    return [(term.scalar, term.stride) for term in terms]


def choices(b: Builder, offset: int, terms: Sequence[Term]) -> list[tuple[int, int]]:
    """Each word that an address may be, with the condition for that."""
    found = []
    for values in itertools.product(*(range(term.size) for term in terms)):
        tests = [b.apply("eq", x.scalar, b.constant(i, INT)) for x, i in zip(terms, values, strict=True)]
        found.append(
            (
                offset + sum(x.stride * i for x, i in zip(terms, values, strict=True)),
                b.tree("and", [TRUE, *tests]),
            )
        )
    b.spend(len(found))
    return found


class Content:
    def __init__(self, b: Builder, dtype: torch.dtype, size: int) -> None:
        self.b, self.dtype, self.size = b, dtype, size  # of the words
        self._copy: Buffer | None = None

    def word(self, offset: int, terms: Sequence[Term] = ()) -> int:
        raise NotImplementedError

    def _loaded(self, offset: int, terms: Sequence[Term], scalars: Sequence[int]) -> int:
        """From a copy in memory, which is made as early as the scalars allow."""
        b = self.b
        if self._copy is None or not b.is_open(b.scopes[self._copy.node]):
            scope = b.scope_of(scalars)
            self._copy = b.buffer("scratch", self.dtype, self.size, scope)
            for place, along, scalar, length in self._stores():
                b.write(self._copy, place, along, scalar, length, scope)
        return b.load(self._copy, offset, pairs(terms))

    def _stores(self) -> list[tuple[int, list[tuple[int, int]], int, int]]:
        raise NotImplementedError


class Words(Content):
    """A scalar for each word. Those of an input are in its buffer too."""

    def __init__(
        self, b: Builder, dtype: torch.dtype, words: list[int], buffer: Buffer | None = None
    ) -> None:
        super().__init__(b, dtype, len(words))
        self.words, self._copy = words, buffer

    def word(self, offset: int, terms: Sequence[Term] = ()) -> int:
        if math.prod(term.size for term in terms) > MOST_CHOICES:
            return self._loaded(offset, terms, self.words)
        found = self.words[offset]
        for place, condition in choices(self.b, offset, terms)[1:]:
            found = self.b.apply("select", condition, self.words[place], found)
        return found

    def _stores(self) -> list[tuple[int, list[tuple[int, int]], int, int]]:
        return [(place, [], scalar, 0) for place, scalar in enumerate(self.words)]


class Known(Content):
    """Constants."""

    def __init__(self, b: Builder, entries: Tensor) -> None:
        """Given a flat tensor that nothing will change."""
        words = torch.view_as_real(entries).flatten() if entries.is_complex() else entries
        super().__init__(b, word_dtype(entries.dtype), len(words))
        self.entries, self._words = entries, words.to(self.dtype)
        self._listed = self._words.tolist() if self.size <= MOST_ENTRIES else None
        self._is_uniform: bool | None = None

    def is_uniform(self) -> bool:
        if self._is_uniform is None:
            first, signs = self._words[:1], self._words.signbit()
            self._is_uniform = bool((self._words == first).all()) and bool(signs.all() == signs.any())
        return self._is_uniform

    def word(self, offset: int, terms: Sequence[Term] = ()) -> int:
        if not terms or self.is_uniform():
            return self.b.constant(
                self._listed[offset] if self._listed else self._words[offset].item(), self.dtype
            )
        if self._copy is None:
            self._copy = self.b.buffer("table", self.dtype, self.size, table=self._words)
        return self.b.load(self._copy, offset, pairs(terms))


class Stored(Content):
    """A buffer."""

    def __init__(self, b: Builder, buffer: Buffer) -> None:
        super().__init__(b, buffer.dtype, buffer.words)
        self.buffer = buffer

    def word(self, offset: int, terms: Sequence[Term] = ()) -> int:
        return self.b.load(self.buffer, offset, pairs(terms))


class Long(Content):
    """Blocks, each of `length` rows of `width` words. `rows` has one row of each block, for any POSITION."""

    def __init__(self, b: Builder, dtype: torch.dtype, length: int, width: int, rows: list[int]) -> None:
        super().__init__(b, dtype, length * len(rows))
        self.length, self.width, self.rows = length, width, rows

    def word(self, offset: int, terms: Sequence[Term] = ()) -> int:
        b, width = self.b, self.width
        block, within = divmod(offset, self.length * width)
        row, column = divmod(within, width)
        reaches = [term.stride // width * (term.size - 1) for term in terms]
        first, last = (row + sum(extreme(reach, 0) for reach in reaches) for extreme in (min, max))
        if first < 0 or last >= self.length or any(term.stride % width for term in terms):
            return self._loaded(offset, terms, self.rows)
        position = b.index(row, [(term.scalar, term.stride // width) for term in terms])
        return b.at(self.rows[block * width + column], position)

    def _stores(self) -> list[tuple[int, list[tuple[int, int]], int, int]]:
        width, length = self.width, self.length
        return [
            (i // width * length * width + i % width, [(POSITION, width)], scalar, length)
            for i, scalar in enumerate(self.rows)
        ]


class Summed(Content):
    """Another content, plus what has been added to some buffers at computed addresses. While nothing reads
    it, those additions can go straight to an output."""

    def __init__(self, base: Content, buffers: Sequence[Buffer]) -> None:
        super().__init__(base.b, base.dtype, base.size)
        self.base, self.buffers = base, buffers

    def word(self, offset: int, terms: Sequence[Term] = ()) -> int:
        b, found = self.b, self.base.word(offset, terms)
        for buffer in self.buffers:
            found = b.apply("add", found, b.convert(b.load(buffer, offset, pairs(terms)), self.dtype))
        return found
