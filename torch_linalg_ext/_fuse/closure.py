"""Where a function finds the tensors and numbers that are not its arguments.

A trace keeps the path to each, rather than the object, so that it sees a variable that is bound again, or a
parameter that `torch.func.functional_call` or `torch.export` has swapped.
"""

import collections
import functools
import numbers
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_OBJECTS, _LONGEST_CONTAINER = 20_000, 1024
_LIBRARIES = ("torch", "torch_linalg_ext", "numpy", "builtins")  # whose functions hide nothing of the user's

Steps = tuple[tuple[bool, Any], ...]  # each is an item if true, and an attribute otherwise


class Path(NamedTuple):
    root: Any
    steps: Steps

    def follow(self) -> Any:
        x = self.root
        for is_item, key in self.steps:
            x = x[key] if is_item else getattr(x, key)
        return x


def is_setting(x: Any) -> bool:
    """Whether it is a plain value, which a trace holds as a constant."""
    return x is None or isinstance(x, (numbers.Number, str, torch.dtype))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}.union(*inner)


class Surroundings:
    """What can be reached from some objects, through the names that their code uses."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.tensors: dict[int, list[Path]] = collections.defaultdict(list)  # by id
        self.settings: list[tuple[Path, Any]] = []
        self._names = {"__call__", "forward", "__wrapped__"}
        known = None
        while known != len(self._names):  # code that a walk finds may name more attributes
            known = len(self._names)
            self._walk(roots)

    def _walk(self, roots: Sequence[Any]) -> None:
        self.tensors.clear()
        self.settings.clear()
        queue = collections.deque((x, Path(x, ())) for x in roots)
        seen: dict[int, Any] = {}
        while queue and len(seen) < _MOST_OBJECTS:
            x, path = queue.popleft()
            if isinstance(x, Tensor):
                self.tensors[id(x)].append(path)
            elif is_setting(x):
                self.settings.append((path, x))
            elif id(x) not in seen:
                seen[id(x)] = x
                for step, y in self._children(x):
                    queue.append(
                        (y, step if isinstance(step, Path) else Path(path.root, (*path.steps, step)))
                    )

    def _children(self, x: Any) -> Iterator[tuple[Any, Any]]:
        """Each with the step from x, or a path of its own."""
        if isinstance(x, types.FunctionType):
            yield from self._of_function(x)
        elif isinstance(x, (list, tuple, dict)):
            if len(x) <= _LONGEST_CONTAINER:
                yield from (
                    ((True, key), y) for key, y in list(x.items() if isinstance(x, dict) else enumerate(x))
                )
        elif isinstance(x, types.MethodType):
            yield from (((False, name), getattr(x, name)) for name in ("__self__", "__func__"))
        elif isinstance(x, functools.partial):
            yield from (((False, name), getattr(x, name)) for name in ("func", "args", "keywords"))
        elif not _is_library(x) or not isinstance(x, (type, types.ModuleType)):
            yield from self._of_object(x)

    def _of_function(self, function: types.FunctionType) -> Iterator[tuple[Any, Any]]:
        if wrapped := vars(function).get("__wrapped__"):
            yield (False, "__wrapped__"), wrapped
        if str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES:
            return
        names = _names_in(function.__code__)
        self._names |= names
        for name in sorted(names & function.__globals__.keys()):
            yield Path(function.__globals__, ((True, name),)), function.__globals__[name]
        for cell in function.__closure__ or ():
            if cell != types.CellType():  # which is empty
                yield Path(cell, ((False, "cell_contents"),)), cell.cell_contents
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                yield (False, name), getattr(function, name)

    def _of_object(self, x: Any) -> Iterator[tuple[Any, Any]]:
        own = getattr(x, "__dict__", {})
        for name in sorted(self._names & own.keys()):
            yield (False, name), own[name]
        if isinstance(x, torch.nn.Module):  # torch's own modules name these in code that is not searched
            settings = [name for name, y in own.items() if is_setting(y) and not name.startswith("_")]
            yield from (((False, name), own[name]) for name in settings if name not in self._names)
            members = (
                *x.named_parameters("", False, False),
                *x.named_buffers("", False, False),
                *x.named_children(),
            )
            yield from (((False, name), y) for name, y in members)
        for kind in type(x).__mro__:
            if _is_library(kind):
                continue
            for name in sorted((self._names & vars(kind).keys()) - own.keys()):
                member = vars(kind)[name]
                if isinstance(member, property):
                    yield Path(member.fget, ()), member.fget
                elif is_setting(member) or isinstance(member, (Tensor, types.MemberDescriptorType)):
                    yield (False, name), getattr(x, name, None)
                else:
                    yield Path(member, ()), member


def _is_library(x: Any) -> bool:
    module = x.__name__ if isinstance(x, types.ModuleType) else getattr(x, "__module__", None)
    return str(module).partition(".")[0] in _LIBRARIES
