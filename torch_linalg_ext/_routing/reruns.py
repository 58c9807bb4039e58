"""Whether the code that is running may run twice, the second time in a backward pass.

Torch switches function modes off there. Under `override`, a checkpoint would get our signs in its first run
and torch's in its second, and with them a gradient of the wrong sign.
"""

import torch

from .._dispatch import private


def may_run_twice() -> bool:
    """A checkpoint works by a hook for saved tensors, or is an `autograd.Function`. Nothing shows whether a
    Function's backward will repeat its forward."""
    # Function.apply switches forward mode off.
    is_in_function = not private.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
    return is_in_function or private.saved_tensors_hook() is not None or private.current_backward() != -1


def __getattr__(name: str) -> bool:
    # As an attribute, because torch.compile reads those again before it reuses a graph.
    if name == "is_possible":
        return may_run_twice()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
