"""Runs a function outside whatever transforms, tracers, modes and autocast surround the caller.

Torch keeps all of those for each thread, so a new thread has none.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from .._dispatch import private

_Result = TypeVar("_Result")

_ONE_AT_A_TIME = threading.Lock()  # torch.func's forward mode has one level for the whole process
_thread = threading.local()


def is_isolated() -> bool:
    return getattr(_thread, "is_isolated", False)


def isolated(function: Callable[[], _Result], device: torch.device | None = None) -> _Result:
    """Work on `device`, if that is a GPU, goes to the caller's stream."""
    if is_isolated():
        return function()
    stream = torch.cuda.current_stream(device) if device and device.type == "cuda" else None

    def run() -> _Result:
        _thread.is_isolated = True
        with contextlib.ExitStack() as stack:
            if stream:
                stack.enter_context(torch.cuda.stream(stream))
            if private.in_dual_level():
                stack.enter_context(private.sharing_dual_level())
            return function()

    with _ONE_AT_A_TIME, ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
