"""The base class of everything that `assert_close` can compare."""

import abc
import reprlib
from typing import Any, NoReturn

from .error_meta import ErrorMeta, Path
from .options import Options

# A pair is shown when something has already gone wrong: reprlib bounds the length and survives a broken repr.
_SHORT = reprlib.Repr()
_SHORT.maxother = 400


class Pair(abc.ABC):
    """Two corresponding items of the inputs, which know how to compare themselves.

    To compare a new kind of item, implement `accepts` and `compare`, and pass the class in `pair_types`.

    Attributes:
        actual, expected: the items.
        path: the indices, keys and field names that lead to them from the top-level inputs.
        options: the call's settings as attributes (`rtol`, `equal_nan`, `check_dtype`, ...).
            `options.tolerances(*dtypes)` gives `(rtol, atol)` with the defaults filled in.
    """

    def __init__(self, actual: Any, expected: Any, *, path: Path, options: Options) -> None:
        self.actual = actual
        self.expected = expected
        self.path = path
        self.options = options

    @classmethod
    @abc.abstractmethod
    def accepts(cls, actual: Any, expected: Any) -> bool:
        """Whether this class compares these two items."""

    @abc.abstractmethod
    def compare(self) -> None:
        """Returns if the items are close. Otherwise raises an `ErrorMeta`, most simply through `fail`."""

    def fail(self, msg: str, type: type[Exception] = AssertionError) -> NoReturn:
        """Reports an expected failure of this pair."""
        raise ErrorMeta(type, msg, self.path)

    def __repr__(self) -> str:
        return describe_items(type(self).__name__, self.actual, self.expected)


def describe_items(title: str, actual: object, expected: object) -> str:
    return f"{title}(\n    actual={_SHORT.repr(actual)},\n    expected={_SHORT.repr(expected)},\n)"
