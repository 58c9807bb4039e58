"""A fused function inside torch.compile.

The function is traced while Dynamo compiles. Dynamo then follows the paths to the tensors that it closes
over, which makes them inputs of its graph. For all else, Dynamo guards an attribute of a module of ours, and
reading that attribute runs the trace's own guard.
"""

import itertools
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import private
from . import operator, stages
from .arguments import Arguments
from .capture.paths import ATTRIBUTE, Path
from .tracing.trace import Effort, Trace, Traced, trace

# Dynamo cannot take these steps, or would not know their results for the same objects.
_INNER = (
    "__closure__",
    "__self__",
    "__func__",
    "__defaults__",
    "__kwdefaults__",
    "__wrapped__",
    "func",
    "args",
    "keywords",
    "fget",
)

# Before that, Dynamo can hand only constants to code that runs while it compiles.
_TAKES_OBJECTS = torch.__version__ >= "2.13"
_CONSTANTS = (type(None), int, float, complex, str, type, types.FunctionType, torch.dtype, torch.device)

_numbers = itertools.count()
_functions: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_entries: "weakref.WeakValueDictionary[str, _Entry]" = weakref.WeakValueDictionary()


def register(function: Any) -> str:
    key = str(next(_numbers))  # an int could become symbolic in Dynamo
    _functions[key] = function
    return key


def _reference(x: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(x)
    except TypeError:
        return lambda: x


def _for_dynamo(path: Path, roots: Sequence[Any]) -> Path:
    end = max(
        (
            i + 1 + (key == "__closure__")
            for i, (kind, key) in enumerate(path.steps)
            if kind == ATTRIBUTE and key in _INNER
        ),
        default=0,
    )
    return Path((path.follow(roots, end),), path.steps[end:], path.text) if end or path.root == 0 else path


class _Entry:
    def __init__(self, made: Trace, roots: Sequence[Any]) -> None:
        self.trace, self.paths = made, [_for_dynamo(path, roots) for path in made.paths]
        self._roots = list(map(_reference, roots))

    def holds(self) -> bool:
        roots = [reference() for reference in self._roots]
        tensors = self.trace.tensors(roots, ())
        return not isinstance(tensors, str) and all(
            path.follow(roots) is x for path, x in zip(self.paths, tensors, strict=True)
        )


verdicts = sys.modules[f"{__name__}_verdicts"] = types.ModuleType(f"{__name__}_verdicts")


def _verdict(name: str) -> bool:
    if not name.startswith("trace_"):
        raise AttributeError(name)
    return name in _entries and _entries[name].holds()


verdicts.__getattr__ = _verdict  # type: ignore[method-assign]


def _is_about_to_change(traced: Traced) -> bool:
    """Dynamo puts off the side effects of the code that it compiles, so the trace has not seen them. It does
    see a new tensor, at the end of a path."""
    reached, globals_ = traced.surroundings.changes.holders(), traced.surroundings.variables()
    for holder, names in private.pending_mutations():
        if holder is None:
            if not globals_.isdisjoint(names):
                return True
        elif (
            old := reached.get(id(holder)) or reached.get(id(getattr(holder, "__dict__", None)))
        ) is not None:
            touched = [old[name] for name in names if name in old] if names else old.values()
            if not all(isinstance(x, Tensor) for x in touched) or (
                not names and not isinstance(holder, dict)
            ):
                return True
    return False


def _traced(function: Any, given: Arguments, device: torch.device) -> tuple[Traced, str]:
    """And why it cannot serve."""
    roots, settings = [function._fn, *given.others], function._settings
    first = last = trace(settings, roots, given, device, Effort())
    if first.trace.unguarded.startswith("it changes"):  # perhaps by filling a cache
        last = trace(settings, roots, given, device, Effort())
    made = last.trace
    if made.error is None:
        made.error = getattr(stages.split(made.program, made.shared, made.summed, device), "error", None)
    reason = made.unguarded or ("Python reads a tensor's values" if made.conditions else "")
    reason = reason or ("what it does depends on the strides of a tensor" if made.contiguous else "")
    if not (made.error or reason) and _is_about_to_change(last):
        reason = "the compiled code changes something that it reads"
    if made.error or reason:
        last.undo()
        first.undo()
    return last, reason


@private.constant_when_compiled
def _prepared(
    key: str, leaves: Any, skeleton: Any, device: torch.device, *others: Any
) -> tuple[str, str, Any, Any]:
    """Runs while Dynamo compiles. Returns the attribute in which it leaves the trace, and what the op
    takes."""
    function, structure = _functions[key], skeleton and private.tree_flatten(skeleton)[1]
    traced, reason = _traced(function, Arguments([], None, leaves, structure, list(others)), device)
    made = traced.trace
    if made.error:
        function._report(made.error)
    elif reason:
        warnings.warn(
            f"fuse: torch.compile runs {function._settings.name} through torch.vmap, because {reason}.",
            stacklevel=1,
        )
    if made.error or reason:
        return "", "", (), ()
    name = f"trace_{next(_numbers)}"
    _entries[name] = entry = _Entry(made, [function._fn, *others])
    setattr(function, name, entry)
    return name, made.program.text, made.program.ranks, made.summed


def call(function: Any, given: Arguments) -> Any:
    """Dynamo traces this. NotImplemented leaves the call to torch.vmap."""
    if not _TAKES_OBJECTS and not all(isinstance(x, _CONSTANTS) for x in given.others):
        return NotImplemented
    skeleton = (
        None if given.structure is None else private.tree_unflatten([0] * len(given.leaves), given.structure)
    )
    others = [private.specialized(x) if isinstance(x, (int, float)) else x for x in given.others]
    device = given.tensors[given.shared().index(False)].device
    name, text, ranks, summed = _prepared(function._key, given.leaves, skeleton, device, *others)
    if not name or not getattr(verdicts, name):
        return NotImplemented
    entry = getattr(function, name)
    captured = [path.follow([None, *others]) for path in entry.paths]
    return entry.trace.packed(operator.dispatch(text, ranks, given.tensors + captured, summed))
