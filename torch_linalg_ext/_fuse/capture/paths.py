"""The way from a call's roots to an object that the function can reach."""

from typing import Any, NamedTuple

OWN, ATTRIBUTE, ITEM = range(3)  # a step: to an entry of `__dict__`, to any other attribute, or to an item


class Path(NamedTuple):
    root: Any  # the place of one of the call's roots, or a tuple of an object that stays the same
    steps: tuple[tuple[int, Any], ...]
    text: str  # for messages

    def to(self, kind: int, key: Any, text: str | None = None) -> "Path":
        if text is None:
            text = f"{self.text}[{key!r}]" if kind == ITEM else f"{self.text}.{key}"
        return Path(self.root, (*self.steps, (kind, key)), text)

    @staticmethod
    def fixed(x: Any, text: str) -> "Path":
        return Path((x,), (), text)

    @property
    def key(self) -> Any:
        return self.root if isinstance(self.root, int) else (id(self.root[0]),), self.steps

    def follow(self, roots: Any, end: int | None = None) -> Any:
        x = roots[self.root] if isinstance(self.root, int) else self.root[0]
        for kind, key in self.steps[:end]:
            if kind == ITEM:
                x = x[key]
            elif key != "__func__" or hasattr(x, key):  # a class has already unwrapped its static method
                x = getattr(x, key)
        return x

    def put(self, roots: list[Any], value: Any) -> None:
        """Raises where the place cannot change."""
        if not self.steps:
            roots[self.root] = value
            return
        holder, (kind, key) = self.follow(roots, -1), self.steps[-1]
        if isinstance(holder, type):
            type.__setattr__(holder, key, value)
        elif kind == ATTRIBUTE:
            object.__setattr__(holder, key, value)
        elif kind == OWN:
            vars(holder)[key] = value
        else:
            (dict if isinstance(holder, dict) else list).__setitem__(holder, key, value)
