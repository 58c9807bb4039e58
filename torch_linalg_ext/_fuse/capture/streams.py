"""Takes back a trace's draws from iterators and random generators, when the function runs again."""

import contextlib
import functools
import io
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .paths import Path

_UNREACHABLE = (AttributeError, LookupError, TypeError, ValueError)


class _Raised(NamedTuple):
    error: Exception


class Relay:
    """It stands in an iterator's place, and yields `first` before that one's items."""

    def __init__(
        self, source: Iterator[Any], first: list[Any], when_spent: Callable[[], Any] = tuple
    ) -> None:
        self.source, self.taken = source, list[Any]()
        self._first, self._when_spent = first, when_spent

    def __iter__(self) -> "Relay":
        return self

    def __next__(self) -> Any:
        if not self._first:
            try:
                self.taken.append(next(self.source))
            except Exception as error:
                self.taken.append(_Raised(error))
                raise
            return self.taken[-1]
        if len(self._first) == 1:
            self._when_spent()
        if type(item := self._first.pop(0)) is _Raised:
            raise item.error
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)


def _rewinder(x: Any) -> Callable[[], Any] | None:
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return functools.partial(x.setstate, x.getstate())
    if type(x).__module__.startswith("numpy.random"):
        if hasattr(x, "get_state"):
            return functools.partial(x.set_state, x.get_state(legacy=False))
        if hasattr(x, "bit_generator"):
            return functools.partial(setattr, x.bit_generator, "state", x.bit_generator.state)
    return None


class Streams:
    def __init__(self, roots: list[Any]) -> None:
        self._roots = roots
        self.paths: list[Path] = []  # of all that it has taken on
        self._rewinders: list[Callable[[], Any]] = []
        self._relays: list[tuple[Path, Relay]] = []

    def _swap(self, path: Path, old: Any, new: Any) -> None:
        with contextlib.suppress(*_UNREACHABLE):
            if path.follow(self._roots) is old:
                path.put(self._roots, new)

    def add(self, x: Any, path: Path) -> None:
        """An object that the walk cannot see into, before the function uses it."""
        if rewind := _rewinder(x):
            self._rewinders.append(rewind)
        elif isinstance(x, Iterator) and not isinstance(x, io.IOBase):
            self._relays.append((path, Relay(x, [])))
            self._swap(path, x, self._relays[-1][1])
        else:
            return
        self.paths.append(path)

    def add_at(self, paths: Sequence[Path]) -> None:
        for path in paths:
            with contextlib.suppress(*_UNREACHABLE):
                self.add(path.follow(self._roots), path)

    def close(self) -> None:
        for path, relay in self._relays:
            self._swap(path, relay, relay.source)

    def undo(self) -> dict[int, Relay]:
        """Returns what should stand for the arguments that are iterators, by their ids."""
        for rewind in reversed(self._rewinders):
            rewind()
        return {id(relay.source): self._replay(path, relay) for path, relay in self._relays if relay.taken}

    def _replay(self, path: Path, relay: Relay) -> Relay:
        replay: Relay = Relay(relay.source, relay.taken, lambda: self._swap(path, replay, relay.source))
        self._swap(path, relay.source, replay)
        return replay
