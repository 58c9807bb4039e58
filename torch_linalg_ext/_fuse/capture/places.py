"""The user's line that has called an op."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..suspension import current

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/", contextlib.__file__)
_RELAYS = ("torch.overrides", "torch._tensor")


def from_here(function: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> Any:
    """A call beyond which `users_line` does not look."""
    return function(tensors)


def users_line() -> str:
    frame: Any = sys._getframe(1)
    while frame and (code := frame.f_code).co_filename.startswith(_LIBRARIES):
        if code is from_here.__code__:
            return current.place
        frame = frame.f_back
    return f"{code.co_filename}:{frame.f_lineno}" if frame else ""


def is_called_by_library() -> bool:
    """In a function mode: whether torch's code or ours has made the call."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_code.co_name == "__torch_function__" or frame.f_globals.get("__name__") in _RELAYS:
        frame = frame.f_back
    return bool(frame.f_code.co_filename.startswith(_LIBRARIES))


def users_calls() -> int:
    """A key for the chain of lines that has led here: one layer's `forward` may serve several callers."""
    frame: Any = sys._getframe(1)
    calls = []
    while frame:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            calls.append((id(frame.f_code), frame.f_lineno))
        frame = frame.f_back
    return hash(tuple(calls))
