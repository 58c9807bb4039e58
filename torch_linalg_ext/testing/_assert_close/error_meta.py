"""An expected failure of a comparison, and the path to the item that failed."""

import builtins
from collections.abc import Callable, Hashable

Path = tuple[Hashable, ...]


class FieldName(str):
    """A step of a path that names an attribute, and so prints as `.name` instead of `['name']`."""


def format_path(path: Path) -> str:
    """The Python expression that reaches the item from the top-level input, such as `['fit'][0].weight`."""
    return "".join(f".{step}" if isinstance(step, FieldName) else f"[{step!r}]" for step in path)


class ErrorMeta(Exception):
    """Describes the exception that `assert_close` is to raise. A `Pair` raises it to report a failure.

    Args:
        type: the exception's class: `AssertionError` for a mismatch, another if no comparison is possible.
        msg: what is wrong, without the path.
        path: the indices, keys and field names that lead from the top-level inputs to the item.
    """

    def __init__(self, type: builtins.type[Exception], msg: str, path: Path = ()) -> None:
        super().__init__(type, msg, path)
        self.type = type
        self.msg = msg
        self.path = path

    def __str__(self) -> str:
        return f"{self.msg}\n\nItem: {format_path(self.path)}" if self.path else self.msg

    def to_error(self, msg: str | Callable[[str], str] | None = None) -> Exception:
        """The exception to raise. A string `msg` replaces the generated message; a callable rewrites it."""
        if msg is None:
            return self.type(str(self))
        return self.type(msg if isinstance(msg, str) else msg(str(self)))
