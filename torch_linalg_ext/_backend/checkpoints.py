"""Makes a checkpoint in Dynamo's graph a checkpoint of eager mode's again.

Dynamo's op counts on a compiler that traces the backward pass. Run as it is, it draws other random numbers
the second time.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from .._dispatch import private
from .symbols import example_of


def restore(call: fx.Node) -> None:
    """The body's parameters have become arguments, and its results may include temporaries, which only the
    form that is not reentrant takes."""
    options: dict[str, Any] = {**call.kwargs, "use_reentrant": False}
    if call.kwargs.get("use_reentrant") is not False:
        options["early_stop"] = False
    given: Any = fx.map_arg(call.args[1:], example_of)
    options["buffers"] = [
        i
        for i, x in enumerate(given)
        if isinstance(x, torch.Tensor) and not x.requires_grad and private.has_been_edited(x)
    ]
    call.target, call.kwargs = checkpoint, options


def checkpoint(body: fx.GraphModule, *args: Any, buffers: Sequence[int], **options: Any) -> Any:
    """The `buffers` among the arguments are not saved, since autograd would object to their edits."""
    kept = {i: args[i] for i in buffers}

    def run(*saved: Any) -> Any:
        return body(*(kept.get(i, x) for i, x in enumerate(saved)))

    if contexts := private.checkpoint_contexts(body):
        options["context_fn"] = contexts
    others = (None if i in kept else x for i, x in enumerate(args))
    return torch.utils.checkpoint.checkpoint(run, *others, **options)
