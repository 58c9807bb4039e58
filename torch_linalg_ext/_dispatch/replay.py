"""Lets the library repeat a plain call without Python, whose checks cost more than a small matrix.

A body reads only its options and the metadata of its tensors. So if it did nothing but launch kernels, a
call that agrees in all those takes the same launches, and the library runs them as a list of steps.
"""

import array
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from . import native, thread
from .kernel import Tensors
from .primitive import Primitive

_REMEMBERED = 1024  # calls of one op
_MOST_VALUES = 22  # tensors of one call: csrc/bindings/plain.h has room for these and one kernel's more


class Replays:
    """`call(*args, **keywords)` does what it has been told for such arguments. If nothing, it returns
    first(key, args, keywords or None), where the key is None if the call is not one to remember."""

    def __init__(self, first: Callable[[bytes | None, tuple[Any, ...], Any], Any]) -> None:
        self._known: dict[bytes, tuple[bytes | None, Callable[..., Any]]] = {}
        self.call = native.functions.recalling(self._known.get, first)

    def remember(self, key: bytes, function: Callable[..., Any], steps: bytes | None = None) -> None:
        """Such calls take the steps. They go to the function if there are none, or if one is stopped."""
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[key] = steps, function


class Recording:
    """Of one direct call. The body is to get `args`, in which no tensor stands twice, and `run`."""

    def __init__(self, args: Sequence[Any]) -> None:
        self._places: dict[int, int] = {id(None): -1}
        self._values: list[Tensor | None] = []
        self._words: list[int] | None = None if thread.current.column_major else [0]
        self.args = [self._distinct(x) if isinstance(x, Tensor) else x for x in args]
        self._given = len(self._values)

    def _distinct(self, x: Tensor) -> Tensor:
        self._add(x := x.detach() if id(x) in self._places else x)
        return x

    def _add(self, x: Tensor | None) -> None:
        self._places.setdefault(id(x), len(self._values))
        self._values.append(x)

    def run(self, primitive: Primitive, *args: Any, conditions: int = 0) -> Tensors:
        own = primitive.replay_conditions(args)
        if own is None or self._words is None:
            self._words = None
            return primitive.compute(*args)
        current, launches = thread.current, []  # type: ignore[var-annotated]
        previous, current.launches = current.launches, launches
        try:
            outputs = primitive.compute(*args)
        finally:
            current.launches = previous
        for request, operands, results in launches:
            places = [self._places.get(id(x)) for x in operands]
            if results is None or None in places:
                self._words = None
                break
            self._words[0] += 1
            self._words += [request, own | conditions, len(results), len(places), *places]  # type: ignore[list-item]
            for y in results:
                self._add(y)
        return outputs

    def steps(self, result: Any) -> bytes | None:
        """As direct.cpp reads them. None if the body's result took more than those."""
        is_tuple = type(result) is tuple
        places = [self._places.get(id(y), -1) for y in (result if is_tuple else (result,))]
        if self._words is None or len(self._values) > _MOST_VALUES:
            return None
        if min(places) < self._given or len(set(places)) < len(places):
            return None
        return array.array("q", [*self._words, is_tuple, len(places), *places]).tobytes()
