"""Makes TorchScript run its ops one by one while a function is traced.

Once a script has run twice, TorchScript may replace its ops by a kernel or a derivative of its own, of which
a trace would see nothing. It offers no hook, so the `__call__` of its functions and methods is swapped
meanwhile.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..._dispatch import private
from ..limits import DependsOnStrides
from ..suspension import current

_ORIGINALS: dict[Any, Any] = {
    kind: vars(kind)["__call__"] for kind in (torch.jit.ScriptFunction, torch.ScriptMethod)
}
_traces: list[None] = []  # one for each that is running, in any thread


def _call(script: Any, *args: Any, **kwargs: Any) -> Any:
    if current.recorder is None:
        return _ORIGINALS[type(script)].__get__(script)(*args, **kwargs)
    args = (script.owner, *args) if isinstance(script, torch.ScriptMethod) else args
    rest = [
        kwargs.pop(x.name) if x.name in kwargs or not x.has_default_value() else x.default_value
        for x in script.schema.arguments[len(args) :]
    ]
    if kwargs:
        raise TypeError(f"{script.name} takes no argument {next(iter(kwargs))!r}")
    graph, recorder = script.inlined_graph, current.recorder
    if any(graph.findNode(f"aten::{name}") for name in ("stride", "is_contiguous", "storage_offset")):
        raise recorder.refuse(DependsOnStrides())
    for node in graph.findAllNodes("aten::contiguous"):  # as for a call from Python
        alias = graph.create("aten::alias", [node.output()]).insertAfter(node)
        node.output().replaceAllUsesAfterNodeWith(alias, alias.output())
    recorder.may_copy = True
    try:
        return private.interpret_script(graph, (*args, *rest))
    finally:
        recorder.may_copy = False


def _swap() -> None:
    """Until it has seen the last change, since traces begin and end in other threads too."""
    is_tracing = None
    while is_tracing != bool(_traces):
        is_tracing = bool(_traces)
        for kind, original in _ORIGINALS.items():
            kind.__call__ = _call if is_tracing else original


@contextlib.contextmanager
def scripts_interpreted() -> Iterator[None]:
    _traces.append(None)
    try:
        _swap()
        yield
    finally:
        _traces.pop()
        _swap()
