"""Makes an autograd.Function in Dynamo's graph behave as in eager mode again.

Dynamo's op counts on a compiler that traces the backward pass. Run as it is, that pass is a constant in a
second derivative, an edit of a saved tensor goes unnoticed, and a saved output is never freed.
"""

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .._dispatch import private
from .symbols import example_of

# `ctx_factory` stands for the others as decorators. With grad mode off, `apply` is traced as a plain forward.
_GRAD_MODES = {"no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "ctx_factory", "apply"}


class _Marks(NamedTuple):
    saved: tuple[int, ...]  # of the values that the backward pass takes; the others are attributes of `ctx`
    dirty: tuple[int, ...]  # of the outputs
    non_differentiable: tuple[int, ...]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, marks: _Marks, *args: Any) -> Any:
        result, values = forward(*args)
        outputs = result if isinstance(result, (tuple, list)) else (result,)
        saved = {i: values[i] for i in marks.saved if isinstance(values[i], Tensor)}
        ctx.save_for_backward(*saved.values())
        ctx.facts = backward, list(saved), [None if i in saved else x for i, x in enumerate(values)]
        ctx.mark_dirty(*(outputs[i] for i in marks.dirty))
        ctx.mark_non_differentiable(*(outputs[i] for i in marks.non_differentiable))
        return result

    @staticmethod
    @private.never_compiled
    def backward(ctx: Any, *cotangents: Any) -> Any:
        backward, places, others = ctx.facts
        saved = dict(zip(places, ctx.saved_tensors, strict=True))
        return None, None, None, *backward(*cotangents, *(saved.get(i, x) for i, x in enumerate(others)))


def restore(call: fx.Node, forward: fx.Graph, backward: fx.Graph) -> None:
    moved = _move_views(forward, backward)
    if switches := _switches(backward):
        if moved is None or len(switches) > 2 or _minds_grad_mode(call, backward):
            with backward.inserting_before(switches[0]):
                backward.call_function(_refuse_second_derivative)
        backward.erase_node(switches[0])
        backward.erase_node(switches[-1])
    outputs, values = _returned(forward)
    outputs = outputs if isinstance(outputs, (tuple, list)) else (outputs,)
    options: Any = call.kwargs
    saved = {*options["saved_for_backward_idx"], *(moved or ())}
    saved.update(i for i, x in enumerate(values) if x in outputs)
    marks = _Marks(tuple(sorted(saved)), options.get("dirty_idx", ()), options["non_differentiable_idx"])
    original: Any = call.target

    def autograd_function_apply(forward: Any, backward: Any, *args: Any, **options: Any) -> Any:
        if private.are_transforms_active():
            return original(forward, backward, *args, **options)
        return _Function.apply(forward, backward, marks, *args)

    call.target = autograd_function_apply


def _returned(forward: fx.Graph) -> Any:
    """The outputs, and the values that the backward pass takes."""
    return forward.output_node().args[0]


def _switches(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if getattr(node.target, "__name__", "") == "_set_grad_enabled"]


def _move_views(forward: fx.Graph, backward: fx.Graph) -> Sequence[int] | None:
    """Dynamo takes the backward pass's `saved.mT` at the end of the forward pass, before an output has its
    history. Returns the places of the values that this changes, or None if anything else is left there."""
    switches, late = _switches(forward), []
    node = forward.output_node().prev
    while switches and node is not switches[-1]:
        late.append(node)
        node = node.prev
    outputs, given = _returned(forward)
    values, moved = list(given), []
    inputs = list(backward.find_nodes(op="placeholder"))
    for i, taken in enumerate(inputs[len(inputs) - len(values) :]):
        while (x := values[i]) in late and x.target is getattr:
            with backward.inserting_after(inputs[-1]):
                view = backward.call_function(getattr, (taken, x.args[1]))
            taken.replace_all_uses_with(view, functools.partial(operator.is_not, view))
            values[i] = x.args[0]
            view.meta, taken.meta = dict(x.meta), dict(values[i].meta)
            moved.append(i)
    forward.output_node().args = ((outputs, tuple(values)),)
    for node in late:
        if node.target is getattr and not node.users:
            forward.erase_node(node)
    return None if any(x in late and isinstance(example_of(x), Tensor) for x in values) else moved


def _frames(node: fx.Node) -> set[tuple[str, str]]:
    return set(re.findall(r'File "(.*)", line \d+, in (\S+)', node.meta.get("stack_trace") or ""))


def _minds_grad_mode(call: fx.Node, graph: fx.Graph) -> bool:
    """The pass was traced with grad mode off, so its graph shows neither a question nor a `no_grad`."""
    own = set().union(*(_frames(node) for node in graph.nodes if node.op.startswith("call"))) - _frames(call)
    return any(
        "is_grad_enabled" in code.co_names
        or ((code.co_filename, code.co_name) in own and _GRAD_MODES & {*code.co_names, *code.co_freevars})
        for code in private.traced_code()
    )


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "torch_linalg_ext: create_graph=True has reached an autograd.Function whose backward pass may "
            "set or read the grad mode, or apply another Function, which torch.compile does not record. "
            "Call it in a function that is decorated with torch.compiler.disable."
        )
