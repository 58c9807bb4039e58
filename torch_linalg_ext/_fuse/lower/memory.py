"""Which scalars each tensor holds.

Lowering runs on real tensors of one item, whose values mean nothing, and keeps a content (contents.py)
beside each storage. So torch works out shapes, dtypes and views, and an edit in place reaches every alias.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._dispatch import private
from ..form.builder import Builder
from ..form.nodes import INT, POSITION, Buffer, Region
from ..form.statements import Output
from ..graph import Slot, word_dtype
from ..limits import MOST_ENTRIES, Unsupported
from ..sizes import axis_of, check_size, without
from .arrays import DTYPES, Array, offsets, row_major
from .contents import Content, Known, Long, Stored, Summed, Term, Words

_MOST_PIECES = 6  # of a long line of moved entries; more become a table


def stand_in(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype not in DTYPES:
        raise Unsupported(f"{dtype} is not supported", "convert the tensor to another dtype first")
    return (torch.zeros if math.prod(shape) <= MOST_ENTRIES else torch.empty)(tuple(shape), dtype=dtype)


def _parts(x: Tensor) -> int:
    return 1 + x.is_complex()


def _storage_entries(x: Tensor) -> int:
    return x.untyped_storage().nbytes() // x.element_size()


def is_whole(x: Tensor) -> bool:
    """Whether it shows every entry of its storage once, as it is."""
    if x.numel() != _storage_entries(x) or x.is_conj() or x.is_neg():
        return False
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def is_laid_out_alike(x: Tensor, y: Tensor) -> bool:
    """Of two whole tensors."""
    strides = zip(x.shape, x.stride(), y.stride(), strict=False)
    return x.shape == y.shape and x.dtype == y.dtype and all(size == 1 or s == t for size, s, t in strides)


def entry_numbers(x: Tensor, first: int = 0) -> Tensor:
    """Where each entry lies in its storage, counted from `first`."""
    numbers = torch.tensor(first + x.storage_offset())
    for size, stride in zip(x.shape, x.stride(), strict=True):
        numbers = numbers.unsqueeze(-1) + stride * torch.arange(size)
    return numbers


class Memory:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self._contents: dict[torch.UntypedStorage, Content] = {}
        self._wholes: dict[torch.UntypedStorage, Tensor] = {}  # the tensor that each was made for
        self._frozen: set[torch.UntypedStorage] = set()

    def add_input(self, position: int, slot: Slot) -> Tensor:
        b, x, dtype = self.b, stand_in(*slot), word_dtype(slot.dtype)
        buffer = b.buffer("input", dtype, x.numel() * _parts(x), position=position)
        if axis_of(x.shape) is not None or x.numel() > MOST_ENTRIES:
            self.set(x, Stored(b, buffer))
        else:
            words = [b.node(("input", (position, word)), dtype) for word in range(buffer.words)]
            self.set(x, Words(b, dtype, words, buffer))
        self._frozen.add(x.untyped_storage())
        return x

    def adopted(self, constant: Tensor) -> Tensor:
        """Notes its shape, for an edit that reaches it through a view."""
        self._wholes.setdefault(constant.untyped_storage(), constant)
        return constant

    def holds(self, x: Tensor) -> bool:
        return x.layout == torch.strided and x.untyped_storage() in self._contents

    def set(self, x: Tensor, content: Content) -> None:
        """Of x's whole storage."""
        storage = x.untyped_storage()
        if storage in self._frozen:
            raise Unsupported("it edits an argument in place", "edit a clone of it, and return that")
        self._contents[storage] = content
        self._wholes.setdefault(storage, x)

    def content(self, x: Tensor) -> Content:
        """A tensor that was never written is a constant."""
        content = self._contents.get(x.untyped_storage())
        if content is None:
            if x.dtype not in DTYPES:
                raise Unsupported(f"{x.dtype} is not supported", "use another dtype")
            content = Known(self.b, torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).clone())
            self.set(x, content)
        return content

    def is_constant(self, x: Tensor) -> bool:
        if private.is_zero_tensor(x) or type(content := self.content(x)) is Known:
            return True
        return type(content) is Words and all(map(self.b.constants.__contains__, self.read(x).words))

    def values(self, x: Tensor) -> Tensor:
        """Of a constant."""
        if private.is_zero_tensor(x):
            return torch.zeros(x.shape, dtype=x.dtype)
        content = self.content(x)
        if (
            isinstance(content, Known)
            and content.entries.dtype == x.dtype
            and not (x.is_conj() or x.is_neg())
        ):
            return content.entries.as_strided(x.shape, x.stride(), x.storage_offset())
        words = torch.tensor([self.b.constants[word] for word in self.read(x).words], dtype=content.dtype)
        return (
            (torch.view_as_complex(words.view(-1, 2)) if x.is_complex() else words).to(x.dtype).view(x.shape)
        )

    # Reading.

    def entry(self, x: Tensor, offset: int, terms: Sequence[Term]) -> list[int]:
        """The words of the entry at an address in x's storage, which counts entries."""
        if private.is_zero_tensor(x):
            return [self.b.constant(0, word_dtype(x.dtype))] * _parts(x)
        parts, content, moving = _parts(x), self.content(x), []
        for index, stride, size in terms:
            if index in self.b.constants:
                offset += stride * min(max(self.b.constants[index], 0), size - 1)
            elif stride and size > 1:
                moving.append(Term(index, stride * parts, size))
        return self._signed(x, [content.word(offset * parts + part, moving) for part in range(parts)])

    def read(self, x: Tensor, axis: int | None = None, terms: Sequence[Term] = ()) -> Array:
        """With an axis, for any POSITION along it. `terms` move the whole view."""
        check_size(x.shape, axis)
        shape = without(x.shape, axis)
        content = None if private.is_zero_tensor(x) else self.content(x)
        if type(content) is Words and axis is None and not terms:
            words = self._signed(x, [content.words[place] for place in _places(x)])
        else:
            terms = [*terms] if axis is None else [*terms, Term(POSITION, x.stride(axis), x.shape[axis])]
            start = int(x.storage_offset())
            words = [
                word for entry in offsets(shape, x.stride()) for word in self.entry(x, start + entry, terms)
            ]
        return Array(self.b, shape, x.dtype, words)

    def _signed(self, x: Tensor, words: list[int]) -> list[int]:
        """Applies a view's conjugate and negative bits."""
        if x.is_neg():
            words = [self.b.apply("neg", word) for word in words]
        if x.is_conj():
            words = [self.b.apply("neg", word) if i % 2 else word for i, word in enumerate(words)]
        return words

    # Writing.

    def tensor(self, array: Array, shape: Sequence[int] | None = None, axis: int | None = None) -> Tensor:
        y = stand_in(array.shape if shape is None else shape, array.dtype)
        self.write(y, array, axis)
        return y

    def write(self, x: Tensor, array: Array, axis: int | None = None) -> None:
        if x.dtype not in DTYPES:
            raise Unsupported(f"{x.dtype} is not supported", "use another dtype")
        b, parts, dtype = self.b, _parts(x), word_dtype(x.dtype)
        b.spend(len(array.words))
        words, size = self._signed(x, array.rounded().words), _storage_entries(x) * parts
        if axis is not None and is_whole(x):
            width, rows = x.stride(axis) * parts, [0] * len(words)
            entries = offsets(array.shape, x.stride())
            for word, place in zip(
                words, (e * parts + p for e in entries for p in range(parts)), strict=True
            ):
                rows[place // (width * x.shape[axis]) * width + place % width] = word
            return self.set(x, Long(b, dtype, x.shape[axis], width, rows))
        old = self._contents.get(x.untyped_storage())
        if old is None or (axis is None and len(words) == size):
            every = [b.constant(0, dtype)] * size
        elif type(old) is Words:
            every = list(old.words)
        elif axis_of(self._wholes[x.untyped_storage()].shape) is None:
            every = list(map(old.word, range(size)))
        else:
            return self._write_part(x, self.tensor(array, x.shape, axis))
        if axis is not None:
            words = self._signed(x, self.read(self.tensor(array, x.shape, axis)).words)
        for place, scalar in zip(_places(x), words, strict=True):
            every[place] = scalar
        return self.set(x, Words(b, dtype, every))

    def _write_part(self, x: Tensor, source: Tensor) -> None:
        whole = self._wholes[x.untyped_storage()]
        if whole.dtype != x.dtype or x.is_conj() or x.is_neg() or not is_whole(whole):
            raise Unsupported("it edits part of a long complex tensor", "build the tensor with torch.complex")
        numbers = torch.arange(1, 1 + whole.numel())
        numbers.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(
            entry_numbers(source, 1 + len(numbers))
        )
        self.rearrange(whole, numbers.as_strided(whole.shape, whole.stride()), [whole, source])

    def assign(self, x: Tensor, source: Tensor) -> None:
        """x[...] = source"""
        if (
            not private.is_zero_tensor(source)
            and is_laid_out_alike(x, source)
            and is_whole(x)
            and is_whole(source)
        ):
            self.set(x, self.content(source))
        elif x.numel():
            axis = axis_of(x.shape)
            self.write(x, self.read(source.expand(x.shape), axis).to(x.dtype), axis)

    def rearrange(
        self, y: Tensor, numbers: Tensor, sources: Sequence[Tensor], fill: Array | None = None
    ) -> None:
        """Each entry of y becomes the one with its number: 0 stands for `fill` or zero, and the entries of
        the sources' storages follow. Along a long dimension most such ops are a few slices end to end."""
        b, axis = self.b, axis_of(y.shape)
        firsts = list(itertools.accumulate((_storage_entries(x) for x in sources), initial=1))
        which = torch.bucketize(numbers.contiguous(), torch.tensor(firsts), right=True) - 1

        def entry(source: int, number: int, terms: Sequence[Term]) -> list[int]:
            if source < 0:
                return (fill or Array.of_values(b, (), y.dtype, [0])).words
            x = sources[source]
            return Array(b, (), x.dtype, self.entry(x, number - firsts[source], terms)).to(y.dtype).words

        def chosen(condition: int, yes: list[int], no: list[int]) -> list[int]:
            return [b.apply("select", condition, *pair) for pair in zip(yes, no, strict=True)] if no else yes

        def line(numbers: Tensor, which: Tensor) -> list[int]:
            words: list[int] = []
            pieces = _pieces(numbers, which)
            for start, length, stride in pieces:
                term = Term(b.apply("add", POSITION, b.constant(-start, INT)), stride, length)
                has_begun = b.apply("le", b.constant(start, INT), POSITION)
                words = chosen(has_begun, entry(int(which[start]), int(numbers[start]), [term]), words)
            for source in () if pieces else which.unique().tolist():
                place, own = (
                    Known(b, table).word(0, [Term(POSITION, 1, len(table))])
                    for table in ((numbers - firsts[source]) * (which == source), which == source)
                )
                terms = [Term(place, 1, _storage_entries(sources[source]))]
                words = chosen(own, entry(source, firsts[source], terms), words)
            return words

        check_size(y.shape, axis)
        if axis is None:
            found = zip(which.flatten().tolist(), numbers.flatten().tolist(), strict=True)
            words = [word for source, number in found for word in entry(source, number, ())]
        else:
            lines = (x.movedim(axis, -1).reshape(-1, y.shape[axis]) for x in (numbers, which))
            words = [word for pair in zip(*lines, strict=True) for word in line(*pair)]
        self.write(y, Array(b, without(y.shape, axis), y.dtype, words), axis)

    def store(
        self, buffer: Buffer, x: Tensor, terms: Sequence[tuple[int, int]] = (), scope: Region | None = None
    ) -> None:
        """Writes x, in row-major order, at an address. Zeros are not added."""
        b, axis = self.b, axis_of(x.shape)
        array, parts, strides = self.read(x, axis), _parts(x), row_major(x.shape)
        length = 0 if axis is None else x.shape[axis]
        terms = terms if axis is None else [*terms, (POSITION, strides[axis] * parts)]
        places = (entry * parts + part for entry in offsets(array.shape, strides) for part in range(parts))
        for place, word in zip(places, array.words, strict=True):
            if not (buffer.accumulates and b.constants.get(word) == 0):
                b.write(buffer, place, terms, b.convert(word, buffer.dtype), length, scope)

    def split_sum(self, x: Tensor) -> tuple[Tensor, Sequence[Buffer]]:
        """x as another tensor plus buffers, which are laid out as x is."""
        if private.is_zero_tensor(x) or not isinstance(content := self.content(x), Summed) or not is_whole(x):
            return x, ()
        base = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
        self.set(base, content.base)
        return base, content.buffers

    def output(self, position: int, y: Tensor) -> Output:
        slot = Slot.of(y)
        buffer = self.b.buffer("output", word_dtype(y.dtype), y.numel() * _parts(y), position=position)
        is_plain = y.numel() and not private.is_zero_tensor(y) and y.is_contiguous() and is_whole(y)
        content = self.content(y) if is_plain else None
        if isinstance(content, Summed) and all(x.dtype is buffer.dtype for x in content.buffers):
            y, buffers = self.split_sum(y)
            buffer.accumulates, buffer.sources = True, list(buffers)
        elif (
            isinstance(content, Stored)
            and content.buffer.kind == "scratch"
            and not content.buffer.is_rewritten
        ):
            buffer.sources = [content.buffer]
            return Output(slot, buffer, None)
        elif axis_of(y.shape) is None:
            return Output(slot, buffer, self.read(y).words)
        self.store(buffer, y)
        return Output(slot, buffer, None)


def _places(x: Tensor) -> list[int]:
    start, entries = int(x.storage_offset()), offsets(tuple(x.shape), x.stride())
    if x.is_complex():
        return [2 * (start + entry) + part for entry in entries for part in (0, 1)]
    return [start + entry for entry in entries] if start else entries


def _pieces(numbers: Tensor, which: Tensor) -> list[tuple[int, int, int]]:
    """The start, length and stride of each evenly spaced run from one source; nothing if there are many."""
    pieces, start = list[tuple[int, int, int]](), 0
    while start < len(numbers):
        if len(pieces) == _MOST_PIECES:
            return []
        rest = numbers[start:]
        stride = int(rest[1] - rest[0]) if len(rest) > 1 else 0
        strays = (
            (rest != rest[0] + stride * torch.arange(len(rest))) | (which[start:] != which[start])
        ).nonzero()
        pieces.append((start, int(strays[0]) if len(strays) else len(rest), stride))
        start += pieces[-1][1]
    return pieces
