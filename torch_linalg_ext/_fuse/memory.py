"""Which scalars each tensor holds.

Lowering runs on real tensors of one item, whose values mean nothing, and keeps a list of scalars beside each
storage. So torch works out shapes, dtypes and views, and an edit in place reaches every alias.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._dispatch import private
from .arrays import DOUBLE, DTYPES, Array, offsets
from .limits import MOST_ENTRIES, Unsupported
from .scalars import ZERO, Scalars


def check_size(shape: Any) -> None:
    if math.prod(shape) > MOST_ENTRIES:
        raise Unsupported(f"a tensor of shape {tuple(shape)} has more than {MOST_ENTRIES:,} entries")


def stand_in(shape: Any, dtype: torch.dtype) -> Tensor:
    """NaN where it can be, so that a value that escaped the trace could not pass for a result."""
    check_size(shape)
    if dtype not in DTYPES:
        raise Unsupported(f"{dtype} is not supported")
    return torch.full(shape, math.nan if dtype.is_floating_point or dtype.is_complex else 0, dtype=dtype)


class Memory:
    def __init__(self, scalars: Scalars) -> None:
        self.scalars = scalars
        self._words: dict[torch.UntypedStorage, list[int]] = {}
        self._inputs: set[torch.UntypedStorage] = set()

    def add_input(self, x: Tensor) -> None:
        """Makes a stand-in the program's next input."""
        scalars, position = self.scalars, len(self._inputs)
        words = [scalars.node("input", position, word) for word in range(x.numel() * (1 + x.is_complex()))]
        if x.dtype == torch.bool:
            scalars.truths.update(words)
        self.write(x, Array(scalars, tuple(x.shape), x.dtype, words).checked())
        self._inputs.add(x.untyped_storage())

    def holds(self, x: Tensor) -> bool:
        return x.layout == torch.strided and x.untyped_storage() in self._words

    def read(self, x: Tensor) -> Array:
        """A tensor that was never written is a constant."""
        shape = tuple(x.shape)
        check_size(shape)
        if private.is_zero_tensor(x):
            return Array(self.scalars, shape, x.dtype, [ZERO] * (x.numel() * (1 + x.is_complex())))
        words = self._words.get(x.untyped_storage())
        if words is None:
            return Array.of_values(self.scalars, shape, x.dtype, x.flatten().tolist())
        return Array(self.scalars, shape, x.dtype, self._signed(x, [words[place] for place in _places(x)]))

    def write(self, x: Tensor, array: Array) -> None:
        storage = x.untyped_storage()
        if storage in self._inputs:
            raise Unsupported("it edits an argument, or a tensor that it closes over, in place")
        if x.dtype in DOUBLE and not self.scalars.wide:
            self.scalars.wide = not array.is_constant()
        elif x.dtype not in DTYPES and not array.is_constant():
            raise Unsupported(f"{x.dtype} is not supported")
        self.scalars.spend(len(array.words))
        if storage not in self._words:
            self._words[storage] = [ZERO] * (storage.nbytes() // x.element_size() * (1 + x.is_complex()))
        words = self._words[storage]
        for place, scalar in zip(_places(x), self._signed(x, array.words), strict=True):
            words[place] = scalar

    def _signed(self, x: Tensor, words: list[int]) -> list[int]:
        """Applies a view's conjugate and negative bits."""
        if x.is_neg():
            words = [self.scalars.apply("neg", word) for word in words]
        if x.is_conj():
            words = [self.scalars.apply("neg", word) if i % 2 else word for i, word in enumerate(words)]
        return words


def _places(x: Tensor) -> list[int]:
    start, entries = int(x.storage_offset()), offsets(tuple(x.shape), x.stride())
    if x.is_complex():
        return [2 * (start + entry) + part for entry in entries for part in (0, 1)]
    return [start + entry for entry in entries] if start else entries
