"""Shows the walks (surroundings.py) each Python frame that starts in this thread."""

import contextlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from . import kinds
from .surroundings import Surroundings

_OURS = __name__.partition(".")[0] + "."
_HOOKS: Any = (sys.getprofile, sys.setprofile), (sys.gettrace, sys.settrace)


class _Thread(threading.local):
    walks: tuple[Surroundings, ...] = ()  # a function's, and those of the loops in it


_current = _Thread()


def _hook(frame: types.FrameType, event: str, _: Any) -> None:
    if event != "call":
        return
    module: Any = frame.f_globals.get("__name__")
    for walk in _current.walks:
        if walk.is_over or (walk.volatile and str(module).partition(".")[0] in sys.stdlib_module_names):
            continue
        if not kinds.is_trusted(module):
            walk.enter(frame)
        elif frame.f_back and walk.is_followed(frame.f_back.f_code) and not module.startswith(_OURS):
            walk.lend(frame)


@contextlib.contextmanager
def watching(surroundings: Surroundings) -> Iterator[None]:
    """It takes whichever of the profiler's and the debugger's hooks is free."""
    outer = _current.walks
    usable = (pair for wanted in (_hook, None) for pair in _HOOKS if pair[0]() is wanted)
    get, put = next(usable, (lambda: None, lambda _: None))
    before, _current.walks = get(), (*outer, surroundings)
    put(_hook)
    try:
        yield
    finally:
        _current.walks = outer
        if get() is _hook:
            put(before)
        else:
            surroundings.volatile = (
                surroundings.volatile or "a debugger or a profiler keeps it from being watched"
            )
