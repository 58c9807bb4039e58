"""Questions about the types of two items."""

import sys

from .error_meta import ErrorMeta, Path


def is_numpy(item: object, class_name: str) -> bool:
    """`isinstance(item, numpy.<class_name>)`. No such item exists until someone else imports NumPy."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(item, getattr(numpy, class_name))


def type_name(item: object) -> str:
    cls = type(item)
    return cls.__name__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__name__}"


def require_related(actual: object, expected: object, path: Path, *, allow_subclasses: bool) -> None:
    """Fails unless the types are the same or, where that is allowed, one derives from the other."""
    if type(actual) is type(expected):
        return
    if not isinstance(actual, type(expected)) and not isinstance(expected, type(actual)):
        reason = "the types are unrelated"
    elif not allow_subclasses:
        reason = "the types differ and allow_subclasses is False"
    else:
        return
    raise ErrorMeta(
        TypeError, f"Cannot compare {type_name(actual)} with {type_name(expected)}: {reason}.", path
    )
