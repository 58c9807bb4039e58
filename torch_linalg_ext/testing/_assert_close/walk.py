"""Walks two nested inputs side by side, into a list of pairs."""

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from .error_meta import ErrorMeta, FieldName, Path, format_path
from .options import Options
from .pair import Pair, describe_items
from .types import require_related, type_name

_Members = list[tuple[Hashable, Any, Any]]


def walk(
    actual: Any, expected: Any, pair_types: Sequence[type[Pair]], options: Options, path: Path = ()
) -> Iterator[Pair]:
    """Yields a pair for each leaf. The pair types come first, so that one of them can claim a container."""
    try:
        pair_type = next((cls for cls in pair_types if cls.accepts(actual, expected)), None)
        leaf = pair_type(actual, expected, path=path, options=options) if pair_type else None
        members = _members(actual, expected, options, path) if leaf is None else []
    except ErrorMeta as failure:
        failure.path = failure.path or path
        raise
    except Exception as error:
        raise unexpected_error(error, describe_items("Pair", actual, expected), path) from error
    if leaf is not None:
        yield leaf
    for step, actual_member, expected_member in members:
        yield from walk(actual_member, expected_member, pair_types, options, (*path, step))


def unexpected_error(cause: Exception, pair: str, path: Path) -> RuntimeError:
    item = f" of item {format_path(path)}" if path else ""
    return RuntimeError(
        f"assert_close: the comparison{item} raised {type(cause).__name__}: {cause}\n\n{pair}"
    )


def _members(actual: Any, expected: Any, options: Options, path: Path) -> _Members:
    if _is_sequence(actual) and _is_sequence(expected):
        if len(actual) != len(expected):
            message = f"Sequences differ in length: got {len(actual)}, expected {len(expected)}."
            raise ErrorMeta(AssertionError, message, path)
        return list(zip(_sequence_steps(actual, expected), actual, expected, strict=True))

    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        _require_same_keys("Mappings differ in their keys.", actual, expected, path)
        return [(key, actual[key], expected[key]) for key in expected]

    if _is_dataclass(actual) and _is_dataclass(expected):
        require_related(actual, expected, path, allow_subclasses=options.allow_subclasses)
        names = _compared_fields(expected)
        _require_same_keys("Dataclasses differ in their fields.", _compared_fields(actual), names, path)
        return [(FieldName(name), getattr(actual, name), getattr(expected, name)) for name in names]

    raise ErrorMeta(
        TypeError,
        f"Cannot compare {type_name(actual)} with {type_name(expected)}: "
        "the types are unsupported or unrelated. "
        "To compare a new kind of item, pass a subclass of Pair in pair_types.",
        path,
    )


def _is_sequence(item: object) -> bool:
    """Not a string, whose members are strings without end."""
    return isinstance(item, Sequence) and not isinstance(item, str)


def _sequence_steps(actual: Sequence[Any], expected: Sequence[Any]) -> Sequence[Hashable]:
    """The field names of a named tuple, torch's return types included, or else the indices."""
    for item in (expected, actual):
        names = getattr(item, "__match_args__", ())
        if isinstance(item, tuple) and len(names) == len(item):
            return [FieldName(name) for name in names]
    return range(len(expected))


def _is_dataclass(item: object) -> bool:
    return dataclasses.is_dataclass(item) and not isinstance(item, type)


def _compared_fields(item: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(item) if field.compare]


def _require_same_keys(title: str, actual: Collection[Any], expected: Collection[Any], path: Path) -> None:
    missing = [key for key in expected if key not in actual]
    unexpected = [key for key in actual if key not in expected]
    if missing or unexpected:
        raise ErrorMeta(AssertionError, f"{title}\n\nMissing: {missing}\nUnexpected: {unexpected}", path)
