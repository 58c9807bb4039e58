"""Lets the library repeat a plain call without Python's checks, which cost more than a small matrix.

A body reads only its options and the metadata of its tensors. So if it did nothing but launch kernels, a
call that agrees in all those takes the same launches, and the library runs them as a list of steps.
"""

import array
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import native, private, thread
from .direct import DIRECT
from .kernel import Tensors
from .primitive import Primitive

_REMEMBERED = 1024  # calls of one op
_MOST_VALUES = 14  # tensors of one call: csrc/bindings/plain.h has room for these and one kernel's more

Function = Callable[..., Any]


class Entry(NamedTuple):
    """A call takes the steps, or goes to the function if there are none or one of them stops."""

    steps: bytes | None
    function: Function


class Replays:
    """`call(*args, **keywords)` follows the entry for such arguments. If there is none, it returns
    first(key, args, keywords or None), where the key is None unless the call is one to remember.

    The key includes the truth of each of the `circumstances`."""

    def __init__(self, first: Function, *circumstances: Callable[[], bool]) -> None:
        self._known: dict[bytes, Entry] = {}
        circumstances += private.is_forward_grad_enabled, torch.is_inference_mode_enabled
        self.call = native.functions.recalling(self._known.get, first, circumstances)

    def remember(self, key: bytes, entry: Entry) -> None:
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[key] = entry


class _Run(NamedTuple):
    """A body's call of a primitive."""

    primitive: Primitive
    args: tuple[Any, ...]
    outputs: Tensors
    conditions: int | None
    launches: list[tuple[int, Tensors, Tensors | None]]  # the request, the operands and the outputs


class Recording:
    """Of one plain call, whose body is to get this `run` and these `args`."""

    def __init__(self, args: Sequence[Any], way: int) -> None:
        self._is_direct, self._is_nested = way == DIRECT, thread.current.column_major
        self._runs: list[_Run] = []
        self.args = list(args)
        if self._is_direct:  # A tensor that is given twice may be two the next time.
            seen: set[int] = set()
            for place, x in enumerate(args):
                if isinstance(x, Tensor) and id(x) in seen:
                    self.args[place] = x.detach()
                seen.add(id(x))

    def run(self, primitive: Primitive, *args: Any, conditions: int = 0) -> Tensors:
        current = thread.current
        launches: list[Any] = []
        previous, current.launches = current.launches, launches
        try:
            outputs: Tensors = primitive.compute(*args) if self._is_direct else primitive.recorded(*args)
        finally:
            current.launches = previous
        ran: Any = primitive if self._is_direct else primitive.for_backward(args)
        own = ran.replay_conditions(args)
        self._runs.append(_Run(ran, args, outputs, None if own is None else own | conditions, launches))
        return outputs

    def entry(self, result: Any, given: Sequence[Any], function: Function) -> Entry:
        """For calls of `function` like this one, which was given these positional arguments."""
        if self._is_nested or any(run.conditions is None for run in self._runs):
            return Entry(None, function)
        if self._is_direct:
            return Entry(
                _steps([x for x in self.args if isinstance(x, Tensor)], self._runs, result), function
            )
        is_one_node = len(self._runs) == 1 and self._runs[0].primitive.differentiable
        return Entry(
            None, (is_one_node and _through_node(self._runs[0], result, given, function)) or function
        )


def _places(values: Sequence[Any], wanted: Sequence[Any]) -> list[int] | None:
    """Where each stands among the values, if each does so once. None stands at -1."""
    known = [id(x) for x in values]
    if all(y is None or known.count(id(y)) == 1 for y in wanted):
        return [-1 if y is None else known.index(id(y)) for y in wanted]
    return None


def _steps(tensors: Sequence[Tensor], runs: Sequence[_Run], result: Any) -> bytes | None:
    """As direct.cpp reads them. None if the result took more than launches."""
    values, words = list(tensors), [0]
    for run in runs:
        for request, operands, outputs in run.launches:
            if outputs is None or (places := _places(values, operands)) is None:
                return None
            words[0] += 1
            words += request, run.conditions or 0, len(outputs), len(places), *places
            values += outputs
    results = result if type(result) is tuple else (result,)
    places = _places(values, results)
    if places is None or len(values) > _MOST_VALUES:
        return None
    there = [place for place in places if place >= 0]
    if not there or min(there) < len(tensors) or len(set(there)) < len(there):
        return None
    return array.array("q", [*words, results is result, len(places), *places]).tobytes()


def _picker(places: Sequence[int]) -> Callable[[Any], Tensors]:
    return operator.itemgetter(*places if len(places) > 1 else [slice(places[0], places[0] + 1)])


def _through_node(run: _Run, result: Any, given: Sequence[Any], function: Function) -> Function | None:
    """`function` for a call that records one node, if its steps are known."""
    primitive, replay = run.primitive, native.functions.replay
    operands, options = primitive.split(run.args)
    steps = _steps(operands, [run], run.outputs)
    sources = _places(given, operands)
    places = _places(run.outputs, result if type(result) is tuple else (result,))
    if steps is None or sources is None or places is None or min(*sources, *places) < 0:
        return None
    operands_of = _picker(sources)
    result_of = _picker(places) if type(result) is tuple else operator.itemgetter(places[0])
    node, facts = primitive.node, primitive.facts(operands, options)

    def again(*args: Any, **keywords: Any) -> Any:
        operands = operands_of(args)
        outputs = replay(steps, operands)
        if outputs is NotImplemented:
            return function(*args, **keywords)
        return result_of(node((facts, outputs), *operands))

    return again
