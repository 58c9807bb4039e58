"""Lets the library repeat a plain call without Python's checks, which cost more than a small matrix.

A body reads only its options and the metadata of its tensors. So if it did nothing but launch kernels, a
call that agrees in all those takes the same launches, and the library runs them as a list of steps. A call
with gradients takes the steps of each of its nodes. A body may end with a function of the outputs, by `then`.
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
from .primitive import IF_CLEAN, UNLESS_FAILED, Primitive

_REMEMBERED = 1024  # calls of one op
_MOST_VALUES = 14  # tensors of one call: csrc/bindings/plain.h has room for these and one kernel's more

Function = Callable[..., Any]


class Entry(NamedTuple):
    """A call takes the steps, or goes to the function if there are none or one of them stops."""

    steps: bytes | None
    function: Function
    finish: Function | None = None  # makes the result of the steps' outputs, if they are not it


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


class _Tail(NamedTuple):
    function: Function
    args: Tensors
    result: Any


def then(function: Function, *values: Tensor | None) -> Any:
    """function(*values), as a body's last step. A replay calls the same function again, so that must hold
    neither `run` nor anything of the call's tensors but their metadata."""
    result = function(*values)
    if thread.current.tails is not None:
        thread.current.tails.append(_Tail(function, values, result))
    return result


class _Run(NamedTuple):
    """A body's call of a primitive."""

    primitive: Primitive
    args: tuple[Any, ...]
    outputs: Tensors
    conditions: int | None
    launches: list[tuple[int, Tensors, Tensors | None]]  # the request, the operands and the outputs


class Recording:
    """Of one plain call. Inside its `with` block, the body is to get this `run` and these `args`."""

    def __init__(self, args: Sequence[Any], way: int) -> None:
        self._is_direct = way == DIRECT
        self._is_spoiled = thread.current.column_major  # by a routed call around this one
        self._runs: list[_Run] = []
        self._tails: list[_Tail] = []
        self.args = list(args)
        if self._is_direct:  # A tensor that is given twice may be two the next time.
            seen: set[int] = set()
            for place, x in enumerate(args):
                if isinstance(x, Tensor) and id(x) in seen:
                    self.args[place] = x.detach()
                seen.add(id(x))

    def __enter__(self) -> "Recording":
        self._outer, thread.current.tails = thread.current.tails, self._tails
        return self

    def __exit__(self, *_: object) -> None:
        thread.current.tails = self._outer

    def run(self, primitive: Primitive, *args: Any, conditions: int = 0) -> Tensors:
        current = thread.current
        launches: list[Any] = []
        previous, current.launches = current.launches, launches
        try:
            outputs: Tensors = primitive.compute(*args) if self._is_direct else primitive.recorded(*args)
        finally:
            current.launches = previous
        is_recorded = not self._is_direct and private.any_requires_grad(*primitive.split(args)[0])
        ran: Any = primitive.for_backward(args) if is_recorded else primitive
        own = ran.replay_conditions(args)
        self._runs.append(_Run(ran, args, outputs, None if own is None else own | conditions, launches))
        return outputs

    def reads_values(self) -> None:
        """The call's course depends on more than its metadata."""
        self._is_spoiled = True

    def went_to_aten(self) -> bool:
        launches = [launch for run in self._runs[:1] for launch in run.launches]
        return bool(launches) and launches[0][2] is None

    def entry(self, result: Any, given: Sequence[Any], function: Function) -> Entry:
        """For calls of `function` like this one, which was given these positional arguments."""
        runs, finish = self._runs, None
        if self._is_spoiled or any(run.conditions is None for run in runs):
            return Entry(None, function)
        if self._tails and (finish := _ending(self._tails[-1], result)):
            result = self._tails[-1].args
        if not self._is_direct or not runs:
            return Entry(None, _through_nodes(runs, result, finish, given, function) or function)
        return Entry(_steps([x for x in self.args if isinstance(x, Tensor)], runs, result), function, finish)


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
            values += outputs
            conditions, checked = run.conditions or 0, [-1]
            if conditions & IF_CLEAN and outputs is run.launches[-1][2]:
                checked = _places(values, run.outputs[-1:]) or []
                if not checked:
                    return None
            words += request, conditions & UNLESS_FAILED, *checked, len(outputs), len(places), *places
    results = result if type(result) is tuple else (result,)
    places = _places(values, results)
    if places is None or len(values) > _MOST_VALUES:
        return None
    there = [place for place in places if place >= 0]
    if not there or min(there) < len(tensors) or len(set(there)) < len(there):
        return None
    return array.array("q", [*words, results is result, len(places), *places]).tobytes()


def _picker(values: Sequence[Any], wanted: Any) -> Callable[[Any], Any] | None:
    """What takes this tensor, or this tuple, out of such values."""
    places = _places(values, wanted if type(wanted) is tuple else (wanted,))
    if not places or min(places) < 0:
        return None
    if type(wanted) is tuple and len(places) == 1:
        return operator.itemgetter(slice(places[0], places[0] + 1))
    return operator.itemgetter(*places)


def _ending(tail: _Tail, result: Any) -> Function | None:
    """The tail's function, if the body has returned its result or some of that."""
    function = tail.function
    if result is tail.result:
        return function
    pick = _picker(tail.result, result) if type(tail.result) is tuple else None
    return pick and private.never_compiled(lambda *values: pick(function(*values)))


def _through_nodes(
    runs: Sequence[_Run], result: Any, finish: Function | None, given: Sequence[Any], function: Function
) -> Function | None:
    """`function` by the steps of each primitive, and its node if it has one. None unless all are known."""
    values, stages, replay = list(given), [], native.functions.replay
    for run in runs:
        operands, options = run.primitive.split(run.args)
        steps, pick = _steps(operands, [run], run.outputs), _picker(values, operands)
        if steps is None or pick is None:
            return None
        is_recorded = run.primitive.differentiable and private.any_requires_grad(*operands)
        node = run.primitive.node if is_recorded else None
        stages.append((steps, pick, node, run.primitive.facts(operands, options)))
        values += run.outputs
    if (pick_result := _picker(values, result)) is None:
        return None

    @private.never_compiled
    def again(*args: Any, **keywords: Any) -> Any:
        values = args
        for steps, pick, node, facts in stages:
            operands = pick(values)
            outputs = replay(steps, operands)
            if outputs is NotImplemented:
                return function(*args, **keywords)
            values += node((facts, outputs), *operands) if node else outputs
        return finish(*pick_result(values)) if finish else pick_result(values)

    return again
