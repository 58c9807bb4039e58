"""Shows the walk (surroundings.py) each Python frame that starts in this thread."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from . import kinds
from .surroundings import Surroundings

_OURS = __name__.partition(".")[0] + "."


@contextlib.contextmanager
def watching(surroundings: Surroundings) -> Iterator[None]:
    """It takes whichever of the profiler's and the debugger's hooks is free."""

    def hook(frame: types.FrameType, event: str, _: Any) -> None:
        if event != "call" or surroundings.volatile:
            return
        module = frame.f_globals.get("__name__")
        if not kinds.is_trusted(module):
            surroundings.enter(frame)
        elif frame.f_back and surroundings.is_followed(frame.f_back.f_code) and not module.startswith(_OURS):  # type: ignore[union-attr]
            surroundings.lend(frame)

    hooks: Any = (sys.getprofile, sys.setprofile), (sys.gettrace, sys.settrace)
    get, put = next((pair for pair in hooks if pair[0]() is None), (lambda: None, lambda _: None))
    put(hook)
    try:
        yield
    finally:
        if get() is hook:
            put(None)
        else:
            surroundings.volatile = (
                surroundings.volatile or "a debugger or a profiler keeps it from being watched"
            )
