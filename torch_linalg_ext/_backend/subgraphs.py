"""Gives checkpoints and autograd Functions back what they do in eager mode.

Dynamo writes both for a compiler that traces the backward pass once. Run as they are, a checkpoint draws
other random numbers the second time, and a Function's backward pass counts as a constant in a second
derivative.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from .._dispatch import private
from .symbols import example_of

_GRAD_MODES = {"no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "ctx_factory"}


def restore(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="get_attr"):
        if not isinstance(inner := getattr(module, node.target, None), fx.GraphModule):
            continue
        restore(inner)
        for user in list(node.users):
            if str(user.target) == "tag_activation_checkpoint":
                _restore_checkpoint(user, inner)
            elif str(user.target) == "autograd_function_apply" and user.args[1] is node:
                _restore_backward(user, inner.graph)


def _restore_checkpoint(call: fx.Node, body: fx.GraphModule) -> None:
    """The body's parameters have become arguments, and its results may include temporaries, which only the
    form that is not reentrant takes."""
    options = {**call.kwargs, "use_reentrant": False}
    if call.kwargs.get("use_reentrant") is not False:
        options["early_stop"] = False
    given: Any = fx.map_arg(call.args[1:], example_of)
    options["buffers"] = [
        i
        for i, x in enumerate(given)
        if isinstance(x, torch.Tensor) and not x.requires_grad and private.has_been_edited(x)
    ]
    call.target, call.kwargs = _checkpointed, options


def _checkpointed(body: fx.GraphModule, *args: Any, buffers: Sequence[int], **options: Any) -> Any:
    """The `buffers` among the arguments are not saved, since autograd would object to their edits."""
    kept = {i: args[i] for i in buffers}

    def run(*saved: Any) -> Any:
        return body(*(kept.get(i, x) for i, x in enumerate(saved)))

    if contexts := private.checkpoint_contexts(body):
        options["context_fn"] = contexts
    return checkpoint(run, *(None if i in kept else x for i, x in enumerate(args)), **options)


def _restore_backward(call: fx.Node, graph: fx.Graph) -> None:
    switches = [node for node in graph.nodes if getattr(node.target, "__name__", "") == "_set_grad_enabled"]
    if not switches:
        return
    if len(switches) > 2 or _minds_grad_mode(call, graph):
        with graph.inserting_before(switches[0]):
            graph.call_function(_refuse_second_derivative)
    graph.erase_node(switches[0])
    graph.erase_node(switches[-1])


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
            "set or read the grad mode, which torch.compile does not record. Call that Function in a "
            "function that is decorated with torch.compiler.disable."
        )
