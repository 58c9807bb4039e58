"""`enable` and `disable`: replace ATen's kernels in the dispatcher, which every caller passes through.

Most ops are replaced above autograd and vmap, so that our derivatives and batching rules apply, and again
at the device's own key, where inference mode and compiled graphs arrive. A call that we do not take goes
to the kernel that was there before.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._dispatch import native, private
from .._dispatch.autograd import beneath_autograd
from .._dispatch.compile_cache import tag_cache_keys
from .._ops.matmul import native_request
from .gate import Gate, Kernel, OutGate
from .route import Route
from .table import ROUTES, out_form

_lock = threading.Lock()
_library: torch.library.Library | None = None
is_enabled = False


def _above_autograd(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    with private.disable_torch_function():  # it has had its turn, and sees nothing of torch's kernel either
        return function(values)


def _beneath_autograd(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    return beneath_autograd(_above_autograd, function, values)


def _devices() -> list[str]:
    # The CUDA library is loaded by the first call that needs it.
    return ["CPU", "CUDA"] if torch.version.cuda else ["CPU"]


def _replacements(route: Route) -> Iterator[tuple[Any, str, Kernel]]:
    """Each overload, key and kernel."""

    def original(op: Any, key: str) -> Kernel:
        kernel: Kernel = torch.library.get_kernel(op, key).call_boxed
        return kernel

    if route.level == "composed":
        return
    above = [f"Autograd{device}" for device in _devices()] if route.level == "above autograd" else []
    for key in _devices():
        yield route.aten, key, Gate(route, _beneath_autograd, original(route.aten, key)).kernel
    for key in [*above, "FuncTorchBatched"] if above else []:
        yield route.aten, key, Gate(route, _above_autograd, original(route.aten, key)).kernel
    if found := out_form(route):
        op, names = found
        # Not beneath autograd too: torch's own kernels call these forms there, and would pay for it.
        for key in above or _devices():
            yield op, key, OutGate(route, _beneath_autograd, original(op, key), names).kernel


def _forget_compiled_code() -> None:
    """A compiled graph holds the ops that were chosen when it was traced, and no guard knows of us."""
    tag_cache_keys(is_enabled)
    for route in ROUTES:
        private.forget_python_dispatch(route.aten)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def enable() -> None:
    """Routes torch's linear algebra and batched products to our kernels, in the whole process.

    A call stays with torch where torch is as fast, or where we reject an argument. The others have our
    signs, order and ties, and torch's conventions otherwise. Calling it again does nothing.
    Switch while no other thread is inside torch, and not between a forward pass and its backward pass.
    """
    global _library, is_enabled
    with _lock:
        if is_enabled:
            return
        # All of torch's kernels are fetched first, because replacing one key changes what others resolve to.
        replacements = [replacement for route in ROUTES for replacement in _replacements(route)]
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for op, key, kernel in replacements:
                library.impl(op, kernel, key, with_keyset=True, allow_override=True)
                if op is torch.ops.aten.bmm.default and key == "CPU":
                    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
                    native.functions.route_products(functools.partial(kernel, keys), *native_request())
        _library, is_enabled = library, True
        _forget_compiled_code()


def disable() -> None:
    """Gives torch its own kernels back. It does nothing unless `enable` is in force."""
    global _library, is_enabled
    with _lock:
        if not is_enabled:
            return
        native.functions.route_products()
        private.destroy_library(_library)
        _library, is_enabled = None, False
        _forget_compiled_code()
