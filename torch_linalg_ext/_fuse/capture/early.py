"""What a piece of code has read in a trace, although torch would run it later: a backward method."""

import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch import private
from ..._dispatch.inspection import is_plain
from ..suspension import suspended
from .guard import GuardWriter
from .kinds import same_value
from .numbers import Varying
from .paths import ITEM
from .surroundings import Surroundings


class State(NamedTuple):
    """What may differ between the calls that one trace serves."""

    numbers: Sequence[Any]
    tensors: Sequence[Tensor]
    entries: Sequence[Tensor | None]  # copies of those that have values, as an edit of `data` leaves no mark

    def edited(self) -> set[int]:
        """The ids of the tensors whose values have changed."""
        pairs = zip(self.tensors, self.entries, strict=True)
        with suspended():
            return {id(x) for x, before in pairs if before is not None and not torch.equal(x, before)}


class EarlyReading:
    def __init__(self, roots: Sequence[Any], names: Sequence[str]) -> None:
        """The code is to run while `seen` watches."""
        self._roots = roots
        with private.disable_torch_function():
            self.seen = Surroundings(roots, names, GuardWriter())

    def reads_state(self) -> bool:
        """Whether it reads data that the user's code could change. The last root is private to the call, with
        its attributes and their tuples."""
        return any(
            isinstance(x, (list, dict))
            or path.root != len(self._roots) - 1
            or any(kind != ITEM for kind, _ in path.steps[1:])
            for x, path in self.seen.data
            if not any(str(key).endswith("defaults__") for _, key in path.steps)
        )

    def close(self) -> None:
        seen = self.seen
        with suspended():
            seen.finish()
            self._guard = seen.writer.compiled(
                [found.source for found in seen.found.values() if isinstance(found.x, Tensor)]
            )
            numbers = ((path, path.follow(self._roots)) for path, _ in seen.numbers.values())
            self._varying = [(path, x) for path, x in numbers if type(x) is Varying]
        self.first = self.state()

    def _look(self) -> tuple[Sequence[Any], Sequence[Tensor]] | None:
        if isinstance(tensors := self._guard(self._roots), int):
            return None
        numbers = (path.follow(self._roots) for path, _ in self._varying)
        return [x.value if type(x) is Varying else x for x in numbers], tensors

    def state(self) -> State | None:
        """None if it is not like that of the trace."""
        if (found := self._look()) is None:
            return None
        if not found[1]:
            return State(*found, ())
        with suspended():
            return State(*found, [x.detach().clone() if is_plain(x) else None for x in found[1]])

    def is_as(self, before: State | None) -> bool:
        now = self._look()
        return (
            before is not None
            and now is not None
            and all(map(same_value, now[0], before.numbers))
            and all(x is y for x, y in zip(now[1], before.tensors, strict=True))
            and not before.edited()
        )

    def pin(self, outer: Surroundings) -> None:
        """A trace's guard accepts new objects like the old, but this watches the old ones."""
        holders, writer = self.seen.changes.holders(), outer.writer
        for key, found in outer.found.items():
            cells = found.x.__closure__ or () if type(found.x) is types.FunctionType else ()
            is_watched = key in self.seen.found or any(id(cell) in holders for cell in cells)
            if is_watched and not isinstance(found.x, (tuple, types.MethodType, types.BuiltinFunctionType)):
                writer.require(f"{found.source} is {writer.constant(found.x)}", found.path)
        for path, x in self._varying:
            is_in_its_place = path.follow(self._roots) is not x  # where the trace has put the number back
            if x.source and not is_in_its_place:
                writer.require_value(x.source, x.value, x.path)
