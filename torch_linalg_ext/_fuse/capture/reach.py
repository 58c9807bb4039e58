"""The objects that a walk has reached, and which of their attributes it has visited."""

import collections
import functools
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import kinds
from .changes import MISSING, Changes
from .guard import GuardWriter
from .paths import ATTRIBUTE, OWN, Path

CACHE = type(functools.lru_cache(len))


@dataclass(eq=False)
class Found:
    """An object that the walk has reached. `source` is its name in the guard."""

    x: Any
    source: str
    path: Path
    is_whole: bool = False  # whether code may read attributes that it does not name
    children: list["Found"] = field(default_factory=list)
    spaces: list["Space"] = field(default_factory=list)


@dataclass(eq=False)
class Space:
    """The entries of a `__dict__` or the slots of an object, of which some have been visited."""

    owner: Found
    entries: Any
    source: str  # of the dict; empty for slots
    unvisited: set[str]

    def __post_init__(self) -> None:
        self.names = frozenset(self.unvisited)  # that it had when it was reached


def functions_in(x: Any) -> Iterable[Any]:
    for _ in range(8):
        if type(x) is types.FunctionType:
            yield x
        if isinstance(x, property):
            yield from (f for f in (x.fget, x.fset) if type(f) is types.FunctionType)
        if not isinstance(x, (types.FunctionType, staticmethod, classmethod, CACHE)):
            return
        x = getattr(x, "__wrapped__", None)


class Reach:
    def __init__(self, writer: GuardWriter) -> None:
        self.writer = writer
        self.volatile = ""  # why no guard can vouch for the trace
        self.is_over = False  # whether the walk has stopped
        self.found: dict[int, Found] = {}
        self.changes = Changes()
        self._compares = self._is_reflective = False
        self._names, self._users_names = set[str](), set[str]()
        self._spaces: list[Space] = []
        self._methods: dict[int, list[tuple[Space, str]]] = collections.defaultdict(list)  # by their code
        self._queue: collections.deque[tuple[Any, str, Path, Found | None]] = collections.deque()

    def _give_up(self, reason: str) -> None:
        """The walk goes on, to find what must be taken back if the function runs again."""
        self.volatile = self.volatile or reason

    def _stop(self, reason: str) -> None:
        self._give_up(reason)
        self._queue.clear()
        self.is_over = True

    def _store(self, holder: Any, name: str, x: Any, source: str, path: Path, parent: Found | None) -> None:
        self.changes.entry(path, holder, name)
        self._queue.append((x, source, path, parent))

    def _adopt(self, parent: Found | None, found: Found) -> None:
        if parent:
            parent.children.append(found)
        if self._is_reflective or (parent and parent.is_whole and not isinstance(found.x, types.ModuleType)):
            self._make_whole(found)

    def _names_for(self, found: Found) -> set[str]:
        if found.x is torch.nn.functional:  # which torch's own layers call, and users patch
            return self._names
        is_librarys = (
            found.x is Tensor
            or isinstance(found.x, Tensor)
            or (
                isinstance(found.x, types.ModuleType)
                and (kinds.is_trusted(found.x.__name__) or found.path.text in ("sys", "os"))
            )
        )
        return self._users_names if is_librarys else self._names

    def _add_space(self, found: Found, entries: Any, source: str, names: Iterable[str] = ()) -> Space:
        space = Space(found, entries, source, {name for name in entries or names if isinstance(name, str)})
        found.spaces.append(space)
        self._spaces.append(space)
        has_methods = isinstance(found.x, type) and found.x is not Tensor
        for name in space.unvisited if has_methods else space.unvisited & {"__getattr__"}:
            for function in functions_in(entries.get(name)):
                self._methods[id(function.__code__)].append((space, name))
        self._open(space, space.unvisited & self._names_for(found))
        return space

    def _open(self, space: Space, names: Iterable[str]) -> None:
        found = space.owner
        for name in sorted(names):
            space.unvisited.discard(name)
            if space.source:
                self._store(
                    found.x if isinstance(found.x, type) else space.entries,
                    name,
                    space.entries.get(name, MISSING),
                    f"{space.source}[{name!r}]",
                    found.path.to(OWN, name),
                    found,
                )
            elif name != "grad" or found.x.is_leaf:
                source = f"getattr({found.source}, {name!r}, {self.writer.constant(MISSING)})"
                self._store(
                    found.x,
                    name,
                    getattr(found.x, name, MISSING),
                    source,
                    found.path.to(ATTRIBUTE, name),
                    found,
                )

    def _make_whole(self, found: Found) -> None:
        todo = [found]
        while todo:
            found = todo.pop()
            x = found.x
            module = (
                x.__name__
                if isinstance(x, types.ModuleType)
                else x.__module__
                if isinstance(x, type)
                else None
            )
            if (
                found.is_whole
                or isinstance(x, (Tensor, types.FunctionType))
                or kinds.is_trusted(module)
                or kinds.is_torchs(module)
            ):
                continue
            found.is_whole = self._compares = True
            for space in found.spaces:
                self._open(space, [name for name in space.unvisited if not name.startswith("__")])
            todo += (child for child in found.children if not isinstance(child.x, types.ModuleType))
