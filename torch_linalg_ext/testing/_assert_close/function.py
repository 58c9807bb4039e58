"""`assert_close`: walks the inputs into pairs, compares each, and raises the first failure."""

from collections.abc import Callable, Iterable
from typing import Any

from .error_meta import ErrorMeta
from .options import Options
from .pair import Pair
from .scalar_pairs import BooleanPair, NonePair, NumberPair
from .tensor_pair import TensorPair
from .walk import unexpected_error, walk

_BUILT_IN_PAIR_TYPES: tuple[type[Pair], ...] = (TensorPair, NonePair, BooleanPair, NumberPair)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    check_is_coalesced: bool = True,
    allow_meta: bool = False,
    pair_types: Iterable[type[Pair]] = (),
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Asserts that `actual` has the structure and attributes of `expected`, and close values.

    Values are close as in our `isclose`: equal, or `|actual - expected| <= atol + rtol * |expected|`.

    Args:
        actual, expected: tensors, NumPy arrays, numbers, booleans or None, or sequences, mappings,
            named tuples and dataclasses of them, nested to any depth.
        allow_subclasses: whether one tensor's, array's or dataclass's type may derive from the other's.
        rtol, atol: give both or neither. The defaults are torch's, for the less precise of the dtypes.
        equal_nan: whether two NaNs are close.
        check_device: whether devices must match. Tensors on different devices are compared on the CPU.
        check_dtype: whether dtypes must match. Different dtypes are promoted.
        check_layout: whether layouts must match. Different layouts are made dense.
        check_stride: whether the strides of strided tensors must match.
        check_is_coalesced: whether sparse COO tensors must agree in `is_coalesced()`. Either way they are
            compared as stored, never coalesced.
        allow_meta: whether meta tensors are accepted, and compared by their attributes alone.
        pair_types: subclasses of `Pair`, tried in order on every item before the built-in kinds.
        msg: replaces the message of a mismatch. A callable maps the generated message to another.

    Raises:
        AssertionError: the structures, attributes or values differ.
        TypeError: two corresponding items have unsupported or unrelated types.
        ValueError: the tolerances are invalid, or a tensor is on the meta device and `allow_meta` is False.
        RuntimeError: a comparison raised an unexpected exception, which is chained as the cause.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line.
    options = Options(
        allow_subclasses=allow_subclasses,
        rtol=rtol,
        atol=atol,
        equal_nan=equal_nan,
        check_device=check_device,
        check_dtype=check_dtype,
        check_layout=check_layout,
        check_stride=check_stride,
        check_is_coalesced=check_is_coalesced,
        allow_meta=allow_meta,
    )
    if not (msg is None or isinstance(msg, str) or callable(msg)):
        raise TypeError(f"assert_close: msg must be a string or a callable, got {msg!r}")
    candidates = (*_checked(pair_types), *_BUILT_IN_PAIR_TYPES)
    try:
        for pair in list(walk(actual, expected, candidates, options)):
            _compare(pair)
    except ErrorMeta as failure:
        # msg describes a mismatch. It would hide the reason why inputs cannot be compared at all.
        raise failure.to_error(msg if issubclass(failure.type, AssertionError) else None) from None


def _checked(pair_types: Iterable[type[Pair]]) -> tuple[type[Pair], ...]:
    classes = tuple(pair_types) if isinstance(pair_types, Iterable) else None
    if classes is None or not all(isinstance(cls, type) and issubclass(cls, Pair) for cls in classes):
        raise TypeError(
            f"assert_close: pair_types must be a sequence of subclasses of Pair, got {pair_types!r}"
        )
    return classes


def _compare(pair: Pair) -> None:
    try:
        pair.compare()
    except ErrorMeta as failure:
        failure.path = failure.path or pair.path
        raise
    except Exception as error:
        raise unexpected_error(error, repr(pair), pair.path) from error
