"""Lets the library repeat a plain call without Python's checks, which cost more than a small matrix.

A body reads only its options and the metadata of its tensors. So if it did nothing but launch kernels, a
call that agrees in all those takes the same launches, and the library runs them as a list of steps. A call
with gradients takes the steps of each of its nodes. Other work is followed only if it is done by `then`.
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


class _Then(NamedTuple):
    function: Function
    args: Tensors
    result: Any


def then(function: Function, *values: Tensor | None) -> Any:
    """function(*values), as a step of a body. A replay calls the same function again, so that must hold
    neither `run` nor anything of the call's tensors but their metadata."""
    result, current = function(*values), thread.current
    if current.stages is not None and not current.is_asking:
        current.stages.append(_Then(function, values, result))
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
        self._stages: list[_Run | _Then] = []  # those among the body's other steps
        self.args = list(args)
        if self._is_direct:  # A tensor that is given twice may be two the next time.
            seen: set[int] = set()
            for place, x in enumerate(args):
                if isinstance(x, Tensor) and id(x) in seen:
                    self.args[place] = x.detach()
                seen.add(id(x))

    def __enter__(self) -> "Recording":
        self._outer, thread.current.stages = thread.current.stages, self._stages
        return self

    def __exit__(self, *_: object) -> None:
        thread.current.stages = self._outer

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
        self._stages.append(self._runs[-1])
        return outputs

    def reads_values(self) -> None:
        """The call's course depends on more than its metadata."""
        self._is_spoiled = True

    def went_to_aten(self) -> bool:
        """With the caller's own matrix. On a transposed or shared one, ATen rounds in another way."""
        launches = [launch for run in self._runs[:1] for launch in run.launches]
        if len(launches) != 1:
            return False
        _, operands, outputs = launches[0]
        return outputs is None and any(x is given for x in operands[:1] for given in self.args)

    def entry(self, result: Any, given: Sequence[Any], function: Function) -> Entry:
        """For calls of `function` like this one, which was given these positional arguments."""
        runs = self._runs
        if self._is_spoiled or any(run.conditions is None for run in runs):
            return Entry(None, function)
        if self._is_direct and runs:
            last, finish, outputs = self._stages[-1], None, result
            if isinstance(last, _Then) and (finish := _ending(last, result)):
                outputs = last.args
            if steps := _steps([x for x in self.args if isinstance(x, Tensor)], runs, outputs):
                return Entry(steps, function, finish)
        return Entry(None, _by_stages(self._stages, self._is_direct, result, given, function) or function)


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


def _ending(last: _Then, result: Any) -> Function | None:
    """The last step's function, if the body has returned its result or some of that."""
    function = last.function
    if result is last.result:
        return function
    pick = _picker(last.result, result) if type(last.result) is tuple else None
    return pick and private.never_compiled(lambda *values: pick(function(*values)))


def _by_stages(
    recorded: Sequence[_Run | _Then], is_direct: bool, result: Any, given: Sequence[Any], function: Function
) -> Function | None:
    """`function` by the steps of each primitive, its node if it has one, and the functions in between. None
    unless all are known."""
    values, replay = list(given), native.functions.replay
    stages: list[tuple[Any, ...]] = []
    for stage in recorded:
        if isinstance(stage, _Then):
            is_tuple = type(stage.result) is tuple
            stages.append((_picker(values, stage.args), None, stage.function, is_tuple))
            values = [None if x is stage.result else x for x in values]  # it may hand one on
            values += stage.result if is_tuple else [stage.result]
            continue
        primitive = stage.primitive
        operands, options = primitive.split(stage.args)
        if (steps := _steps(operands, [stage], stage.outputs)) is None:
            return None
        is_recorded = not is_direct and primitive.differentiable and private.any_requires_grad(*operands)
        node = primitive.node if is_recorded else None
        stages.append((_picker(values, operands), steps, node, primitive.facts(operands, options)))
        values += stage.outputs
    if (pick_result := _picker(values, result)) is None or any(pick is None for pick, *_ in stages):
        return None

    @private.never_compiled
    def again(*args: Any, **keywords: Any) -> Any:
        values = args
        for pick, steps, call, facts in stages:
            operands = pick(values)
            if steps is None:
                values += call(*operands) if facts else (call(*operands),)
                continue
            outputs = replay(steps, operands)
            if outputs is NotImplemented:
                return function(*args, **keywords)
            values += call((facts, outputs), *operands) if call else outputs
        return pick_result(values)

    return again
