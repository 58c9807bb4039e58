"""Which `autograd.Function`s are running. Their forwards tell: from torch 2.14 on, `apply` has no frame."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from . import private


def code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def _descendants(base: Any) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def owners_of(forward: CodeType) -> list[Any]:
    """The Functions whose forward has this code."""
    return [cls for cls in _descendants(torch.autograd.Function) if code_of(cls.forward) == forward]


@functools.lru_cache(4096)
def _is_of_checkpoint(forward: CodeType) -> bool:
    # By name, which the libraries' own share with torch's. Another Function's backward may be written by
    # hand, and rely on the very results that it would get outside.
    return any("checkpoint" in cls.__name__.lower() for cls in owners_of(forward))


def is_in_first_pass() -> bool:
    """Whether a reentrant checkpoint is running this code unrecorded, to record it when it runs again."""
    if private.is_forward_grad_enabled() or torch.is_inference_mode_enabled():  # `apply` switches that off
        return False
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and _is_of_checkpoint(frame.f_code):
            return True
        frame = frame.f_back
    return False
