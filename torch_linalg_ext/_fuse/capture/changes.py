"""What a traced function has done to the objects that it can reach, and how to take that back."""

import itertools
from collections.abc import Callable
from typing import Any

from .kinds import same_value
from .numbers import Varying
from .paths import Path

MISSING = object()


def _differs(now: Any, before: Any) -> bool:
    return now is not before and not same_value(now, before) and Varying not in (type(now), type(before))


class Changes:
    """A guard accepts a new tensor or object in the place of one like it. Here only the same one will do."""

    def __init__(self) -> None:
        self._places: list[tuple[Path, Callable[[], bool], Callable[[], Any]]] = []  # has it changed; undo
        self._holders: dict[int, dict[Any, Any]] = {}
        self._notes: list[tuple[Any, ...]] = []  # the calls that have added the places

    def anew(self) -> "Changes":
        """Of the same places, from now on."""
        changes = Changes()
        for method, *args in self._notes:
            method(changes, *args)
        return changes

    def entry(self, path: Path, holder: Any, name: str) -> None:
        """Of a dict, or an attribute of anything else."""
        self._notes.append((Changes.entry, path, holder, name))
        is_dict = isinstance(holder, dict)

        def get() -> Any:
            if is_dict or isinstance(holder, type):
                return (holder if is_dict else vars(holder)).get(name, MISSING)
            try:
                return getattr(holder, name, MISSING)
            except ValueError:  # an empty cell
                return MISSING

        def undo() -> None:
            setter = (
                dict.__setitem__
                if is_dict
                else type.__setattr__
                if isinstance(holder, type)
                else object.__setattr__
            )
            if before is not MISSING:
                setter(holder, name, before)

        before = self._holders.setdefault(id(holder), {})[name] = get()
        self._places.append((path, lambda: _differs(get(), before), undo))

    def keys(self, path: Path, entries: dict[str, Any]) -> None:
        self._notes.append((Changes.keys, path, entries))
        before = set(entries)
        self._places.append(
            (
                path,
                lambda: entries.keys() != before,
                lambda: [entries.pop(key) for key in entries.keys() - before],
            )
        )

    def container(self, path: Path, x: Any, base: Any) -> None:
        def members() -> list[Any]:
            # Each in one step of the interpreter, since another thread may be changing it.
            return list(itertools.chain(*base.items(x)) if isinstance(x, dict) else base.__iter__(x))

        def undo() -> None:
            base.clear(x)
            fill = base.extend if hasattr(base, "extend") else base.update
            fill(x, zip(before[::2], before[1::2], strict=True) if isinstance(x, dict) else before)

        self._notes.append((Changes.container, path, x, base))
        before = members()
        self._holders.setdefault(id(x), {}).update(
            dict.items(x) if isinstance(x, dict) and x else {None: None}
        )
        self._places.append(
            (path, lambda: len(now := members()) != len(before) or any(map(_differs, now, before)), undo)
        )

    def array(self, path: Path, x: Any) -> None:
        self._notes.append((Changes.array, path, x))
        before, self._holders[id(x)] = x.copy(), {None: None}
        self._places.append(
            (path, lambda: x.tobytes() != before.tobytes(), lambda: x.__setitem__(..., before))
        )

    def holders(self) -> dict[int, dict[Any, Any]]:
        """By the id of each object, what was read of it."""
        return self._holders

    def first(self) -> Path | None:
        return next((path for path, has_changed, _ in self._places if has_changed()), None)

    def undo(self) -> None:
        for _, has_changed, undo in self._places:
            if has_changed():
                undo()
