"""The traces of a function for one signature, and what to do when none of them holds."""

import collections
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch

from ..arguments import Arguments
from ..capture.kinds import same_value
from ..limits import Unsupported
from .trace import Effort, Settings, Trace, Traced, trace

_MOST_TRACES, _MOST_HISTORIES = 16, 512
_CHANGES = 2  # after so many, a number becomes an input
# Traces in a row for the same cause, after which: constants become inputs; and the user is told, and the
# function is watched only now and then.
_LIFTING, _RESTLESS = 2, 8


class History:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.traces: list[Trace] = []  # the newest first
        self.cause, self.streak = "", 0
        self.has_warned = False
        self._watched: Trace | None = None  # the last one that was
        self._changes = collections.Counter[Any]()
        self._may_vary = True

    def find(self, roots: Sequence[Any], given: Arguments, device: torch.device) -> Traced:
        if self._watched and self._watched.is_opaque and isinstance(self._watched.error, Unsupported):
            return Traced(self._watched, (), dict)  # another attempt would repeat its side effects
        cause = self._watched.unguarded if self._watched else ""
        for place, kept in enumerate(self.traces):
            tensors = kept.tensors(roots, given.tensors)
            if not isinstance(tensors, str):
                self.streak = 0
                if place:
                    self.traces = [kept, *(other for other in self.traces if other is not kept)]
                return Traced(kept, tensors, dict)
            cause = cause or tensors
        self.cause, self.streak = cause, (self.streak if cause == self.cause else 0) + bool(cause)
        effort = self._effort(roots) if given.tensors else Effort()
        traced = trace(self.settings, roots, given, device, effort)
        if traced.trace.error and (effort.varying or effort.lifts_constants):
            traced.undo()
            traced = trace(self.settings, roots, given, device, Effort())
            self._may_vary = bool(traced.trace.error)
        if effort.is_watched:
            self._watched = traced.trace
        elif self._watched:
            traced.trace.handles_errors = self._watched.handles_errors
        if traced.trace.guard:
            self.traces = [traced.trace, *self.traces[: _MOST_TRACES - 1]]
        return traced

    def is_restless(self) -> bool:
        """Whether every call is traced. A function that fills a cache changes something once or twice."""
        return self.streak >= (_RESTLESS if not self._watched or self._watched.guard else _LIFTING)

    def _effort(self, roots: Sequence[Any]) -> Effort:
        last, streak = self._watched, self.streak
        if last is None or not self._may_vary:
            return Effort()
        is_watched = streak <= _RESTLESS or streak.bit_count() == 1 or last.handles_errors
        varying = []
        for key, (path, before) in last.numbers.items() if is_watched else ():
            try:
                self._changes[key] += not same_value(path.follow(roots), before)
            except (AttributeError, LookupError, TypeError, ValueError):
                continue
            if self._changes[key] >= _CHANGES and last.guard and not last.asks_types:
                varying.append(path)
        # A number that has become an input and still brings new traces goes through Python's own hands.
        is_stubborn = (
            any(count > _CHANGES for count in self._changes.values()) and "has changed" in self.cause
        )
        is_impure = bool(last.unguarded) and not last.unguarded.startswith("it changes")
        return Effort(is_watched, is_impure or is_stubborn or streak > _LIFTING, varying, last)


def code_of(fn: Any) -> Any:
    """What new closures, bound methods and copies of a function have in common."""
    while isinstance(fn, (types.MethodType, functools.partial)):
        fn = fn.__func__ if isinstance(fn, types.MethodType) else fn.func
    if isinstance(fn, types.FunctionType):
        return fn.__code__, fn.__code__.co_filename
    return fn if isinstance(fn, types.BuiltinFunctionType) and fn.__self__ is None else type(fn)


_histories: dict[Any, History] = {}


def history_for(key: Any, settings: Settings) -> History:
    history = _histories.get(key)
    if history is None:
        history = _histories.setdefault(key, History(settings))
        for old in list(_histories)[:-_MOST_HISTORIES]:
            _histories.pop(old, None)
    return history
