"""Whether a running `autograd.Function` will run its code again. It is found by its forward's frame: from
torch 2.14 on, `apply` has none."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from . import private

_DIFFERENTIATING = frozenset(("backward", "grad", "vjp", "jacrev", "jacobian"))
_DECOMPOSITIONS = frozenset(("eigh", "svd", "eig"))  # which have no frame when they are torch's


def _code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def _descendants(base: Any) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def _owners_of(forward: CodeType) -> list[Any]:
    """The Functions whose forward has this code."""
    return [cls for cls in _descendants(torch.autograd.Function) if _code_of(cls.forward) == forward]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(code.co_freevars, *inner)


def _closure_of(function: Any) -> dict[str, Any]:
    try:
        return dict(inspect.getclosurevars(function).nonlocals)
    except ValueError:  # a cell is empty
        return {}


def _names_of_backward(cls: Any) -> set[str]:
    """The names that it uses, or that any helper in its class, closure or module does. A compiled
    graph is run by a Function of torch's internals, which uses none."""
    names: set[str] = set()
    seen, waiting = set(), [cls.backward, cls.vjp]
    while waiting:
        function = inspect.unwrap(waiting.pop())
        code = _code_of(function)
        if code is None or code in seen or (function.__module__ or "").startswith("torch._"):
            continue
        seen.add(code)
        own = _names_in(code)
        names |= own
        scope = function.__globals__ | _closure_of(function)
        helpers = [x for name in own for x in (scope.get(name), getattr(cls, name, None))]
        waiting += [x for x in helpers if inspect.isroutine(x) and _package(x) == _package(function)]
    return names


def _package(function: Any) -> str:
    return (getattr(function, "__module__", None) or "").partition(".")[0]


@functools.lru_cache(4096)
def _runs_again(forward: CodeType, callee: str) -> bool | None:
    """If this is a Function's forward, whether its backward differentiates anew what it is calling: code
    that it was given, or that both name."""
    owners = _owners_of(forward)
    if not owners:
        return None
    names = set[str]().union(*map(_names_of_backward, owners))
    way = _names_in(forward) & (_DECOMPOSITIONS | {callee})
    return bool(names & _DIFFERENTIATING and (not way or names & (way | {"forward"})))


def is_in_first_pass() -> bool:
    """Whether a Function, such as a reentrant checkpoint, is running this code unrecorded, to record it when
    its backward runs it again.

    Torch keeps no note of that, and it cannot be assumed: a backward that is written by hand may rely on the
    very results that it would get outside. So this reads the backward of the innermost Function.
    """
    if private.is_forward_grad_enabled() or torch.is_inference_mode_enabled():  # `apply` switches that off
        return False
    frame, callee = inspect.currentframe(), ""
    while frame is not None:
        if frame.f_code.co_name == "forward" and (verdict := _runs_again(frame.f_code, callee)) is not None:
            return verdict
        frame, callee = frame.f_back, frame.f_code.co_name
    return False
