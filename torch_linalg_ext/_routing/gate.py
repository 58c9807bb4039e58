"""Where a call of torch's takes its route or stays with torch. `enable` and `override` differ only in where
they put their gates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._dispatch import private, thread
from .._dispatch.direct import DIRECT
from .._dispatch.inspection import way_of
from .._dispatch.replay import Entry, Recording, Replays
from .._dispatch.routes import Declined, DeclinedForValues
from . import report
from .route import Route, tensors_among

Kernel = Callable[..., Any]  # takes the dispatcher's keys, then the op's arguments
Around = Callable[[Callable[[Sequence[Any]], Any], Sequence[Any]], Any]

_wants_torch = functools.partial(getattr, thread.current, "wants_torch")


def attempt(route: Route, around: Around, values: Sequence[Any]) -> Any:
    """Our result, or None if the call is left to torch."""
    if thread.current.wants_torch:
        return None
    reason = None
    try:
        return around(route.take, values)
    except Declined as declined:
        reason = str(declined)
        return None
    finally:
        if report.listening:
            report.record(route.name, values, reason)


def by_torch(original: Kernel, /, *args: Any, **keywords: Any) -> Any:
    if report.listening:
        return report.uncounted(original, *args, **keywords)
    return original(*args, **keywords)


class Gate:
    """`kernel` stands in for `original`. around(function, arguments) calls the function on those, as the
    gate's place requires, or raises `Declined`. What a plain call comes to is remembered (replay.py)."""

    def __init__(self, route: Route, around: Around, original: Kernel) -> None:
        self._route, self._around, self._original = route, around, original
        self._replays = Replays(self._first, private.is_any_autocast_enabled, _wants_torch)
        self.kernel: Kernel = self._replays.call

    @private.never_compiled  # torch may call a gate from a function that is compiled in part
    def _first(self, key: bytes | None, args: tuple[Any, ...], keywords: dict[str, Any] | None) -> Any:
        route, keywords = self._route, keywords or {}
        values = route.complete(args[1:], keywords)
        if key is None or private.is_any_autocast_enabled():
            result = attempt(route, self._around, values)
            return by_torch(self._original, *args, **keywords) if result is None else result

        def learn(values: Sequence[Any]) -> Any:
            with Recording(values, way_of(*tensors_among(values))) as recording:
                result = route.take(recording.args, recording)
            self._replays.remember(key, recording.entry(result, args, self._again))
            return result

        try:
            if not thread.current.wants_torch:
                return self._around(learn, values)
            self._replays.remember(key, Entry(None, self._original))
        except DeclinedForValues:
            return self._past_other_gates(args, keywords)
        except Declined:
            self._replays.remember(key, Entry(None, self._original))
        return self._original(*args, **keywords)

    @private.never_compiled
    def _again(self, keys: Any, /, *given: Any, **keywords: Any) -> Any:
        try:
            return self._around(self._route.run, self._route.complete(given, keywords))
        except Declined:
            pass
        return self._past_other_gates((keys, *given), keywords)

    def _past_other_gates(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Those beneath this one would run our kernel again, to decline for the same values."""
        with thread.on_torch():
            return self._original(*args, **keywords)


def filled(route: Route, around: Around, values: Sequence[Any], outs: Sequence[Tensor]) -> Any:
    """`outs`, holding our result. None leaves the call to torch, whose `out` has rules for derivatives."""
    if way_of(*tensors_among(values), *outs) != DIRECT:
        return None
    return route.fill(attempt(route, around, values), outs)


class OutGate(Gate):
    """For the form of an op that writes to the tensors of these names. Only its refusals are remembered."""

    def __init__(self, route: Route, around: Around, original: Kernel, names: Sequence[str]) -> None:
        super().__init__(route, around, original)
        self._names = names

    @private.never_compiled
    def _first(self, key: bytes | None, args: tuple[Any, ...], keywords: Any) -> Any:
        route, outs = self._route, [keywords[name] for name in self._names]
        values = route.complete(args[1:], keywords)
        with private.disable_torch_function():
            result = filled(route, self._around, values, outs)
            if result is None and key is not None and (thread.current.wants_torch or route.refusal(values)):
                self._replays.remember(key, Entry(None, self._original))
        return by_torch(self._original, *args, **keywords) if result is None else result
