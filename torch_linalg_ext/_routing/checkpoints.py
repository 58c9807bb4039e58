"""Finds out whether the code that is running will run again during the backward pass.

Torch switches function modes off there. A checkpoint that began inside `override` would therefore get our
signs in its first run and torch's in its second, and with them a gradient of the wrong sign.
"""

import functools
import inspect
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from .._dispatch import private
from .._dispatch.functions import code_of, owners_of

# A backward that names one of these differentiates something anew.
_DIFFERENTIATING = frozenset(("enable_grad", "set_grad_enabled", "vjp"))


class Position(NamedTuple):
    """Where a thread stands among checkpoints."""

    hook: Any = None  # the innermost for saved tensors, by which a checkpoint that is not reentrant works
    backward: int = -1  # the backward pass that is running
    functions: int = 0  # how many forward methods of autograd.Function are


OUTSIDE = Position()


@functools.lru_cache(4096)
def _backward_names(forward: CodeType) -> frozenset[str] | None:
    """If this is the code of an autograd.Function's forward, the names that its backward uses."""
    owners = owners_of(forward)
    backwards = [code_of(method) for cls in owners for method in (cls.backward, cls.vjp)]
    return frozenset(name for code in backwards if code for name in code.co_names) if owners else None


def _was_given_code(frame: FrameType) -> bool:
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    given = [*map(values.get, names), *(extra if isinstance(extra, tuple | list) else ())]
    return any(map(callable, given))


def _functions(op: str) -> list[bool]:
    """For each autograd.Function whose forward is running, innermost first, whether its backward may
    call `op` again: it was given code to run, as a reentrant checkpoint is, or it names the way to the op."""
    if private.is_forward_grad_enabled():  # `apply` switches that off
        return []
    repeats, callers = [], {op}
    frame = inspect.currentframe()
    while frame is not None:
        callers.add(frame.f_code.co_name)
        if (names := _backward_names(frame.f_code)) is not None:
            repeats.append(_was_given_code(frame) or bool(names & (callers | _DIFFERENTIATING)))
        frame = frame.f_back
    return repeats if repeats or torch.is_inference_mode_enabled() else [True]


def position() -> Position:
    return Position(private.saved_tensors_hook(), private.current_backward(), len(_functions("")))


def has_begun_since(start: Position, op: str) -> bool:
    """Whether this call of `op` is in either run of a checkpoint that began after `start`."""
    if private.saved_tensors_hook() is not start.hook or private.current_backward() != start.backward:
        return True
    repeats = _functions(op)
    return any(repeats[: max(len(repeats) - start.functions, 0)])


def __getattr__(name: str) -> bool:
    # As an attribute, because torch.compile reads those again before it reuses a graph.
    if name == "is_inside_any":
        return position() != OUTSIDE
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
