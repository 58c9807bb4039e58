"""`enable` and `disable`: replace ATen's kernels in the dispatcher, which every caller passes through.

Most ops are replaced above autograd and vmap, so that our derivatives and batching rules apply, and again
at the device's own key, where inference mode and compiled graphs arrive. A call that we do not take goes
to the kernel that was there before.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from .._dispatch import plan, private, thread
from .._dispatch.compile_cache import tag_cache_keys
from .._ops.matmul import product_if_faster
from . import report
from .route import Route, is_simple_out
from .table import ROUTES, out_form

_Kernel = Callable[..., Any]  # takes the dispatcher's keys, then the op's arguments

_REMEMBERED_SHAPES = 4096

_lock = threading.Lock()
_library: torch.library.Library | None = None
is_enabled = False


def _above_autograd(route: Route, args: Sequence[Any]) -> Any:
    with private.disable_torch_function():  # it has had its turn, and sees nothing of torch's kernel either
        return route.attempt(args)


def _beneath_autograd(route: Route, args: Sequence[Any]) -> Any:
    """Whatever derivatives there are have been seen to, but the tensors still carry them."""
    # Under __torch_dispatch__ the first two keys are off, and a body may make such views.
    with (
        private.set_key_excluded(private.DispatchKey.Conjugate, False),
        private.set_key_excluded(private.DispatchKey.Negative, False),
        torch.no_grad(),
        private.set_forward_grad_enabled(False),
    ):
        return _above_autograd(route, args)


def _by_torch(original: _Kernel, keys: Any, given: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if report.listening:
        return report.uncounted(original, keys, *given, **keywords)
    return original(keys, *given, **keywords)


def _replacement(route: Route, attempt: Callable[[Route, Any], Any], original: _Kernel) -> _Kernel:
    def kernel(keys: Any, /, *given: Any, **keywords: Any) -> Any:
        result = None if thread.current.wants_torch else attempt(route, route.complete(given, keywords))
        return _by_torch(original, keys, given, keywords) if result is None else result

    return kernel


def _out_replacement(route: Route, names: list[str], original: _Kernel) -> _Kernel:
    def kernel(keys: Any, /, *given: Any, **keywords: Any) -> Any:
        args, outs = route.complete(given, keywords), [keywords[name] for name in names]
        is_ours = not thread.current.wants_torch and is_simple_out(args, outs)
        filled = route.fill(_beneath_autograd(route, args), outs) if is_ours else None
        return _by_torch(original, keys, given, keywords) if filled is None else filled

    return kernel


def _cpu_bmm(route: Route, general: _Kernel, original: _Kernel) -> _Kernel:
    """`general`, cut short for the one op that programs call by the thousand and often leave to torch."""
    may_be_ours: dict[tuple[Any, ...], bool] = {}
    current = thread.current

    def kernel(keys: Any, A: Tensor, B: Tensor) -> Any:
        if report.listening or plan.record is not None:
            return general(keys, A, B)
        case = A.shape, B.shape, A.dtype, B.dtype
        verdict = may_be_ours.get(case)
        if verdict is False:
            return original(keys, A, B)
        if has_torch_function_variadic(A, B) or current.wants_torch:
            return general(keys, A, B)
        if verdict is None:
            if len(may_be_ours) >= _REMEMBERED_SHAPES:
                may_be_ours.clear()
            may_be_ours[case] = route.refusal((A, B)) is None
            return general(keys, A, B)
        result = product_if_faster(A, B)
        return original(keys, A, B) if result is None else result

    return kernel


def _devices() -> list[str]:
    # The CUDA library is loaded by the first call that needs it.
    return ["CPU", "CUDA"] if torch.version.cuda else ["CPU"]


def _replacements(route: Route) -> Iterator[tuple[Any, str, _Kernel]]:
    """Each overload, key and kernel."""

    def original(op: Any, key: str) -> _Kernel:
        kernel: _Kernel = torch.library.get_kernel(op, key).call_boxed
        return kernel

    if route.level == "composed":
        return
    above = [f"Autograd{device}" for device in _devices()] if route.level == "above autograd" else []
    for key in _devices():
        kernel = _replacement(route, _beneath_autograd, original(route.aten, key))
        if (route.base, key) == ("bmm", "CPU"):
            kernel = _cpu_bmm(route, kernel, original(route.aten, key))
        yield route.aten, key, kernel
    for key in [*above, "FuncTorchBatched"] if above else []:
        yield route.aten, key, _replacement(route, _above_autograd, original(route.aten, key))
    if found := out_form(route):
        op, names = found
        for key in (*_devices(), *above):
            yield op, key, _out_replacement(route, names, original(op, key))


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
        _library, is_enabled = library, True
        _forget_compiled_code()


def disable() -> None:
    """Gives torch its own kernels back. It does nothing unless `enable` is in force."""
    global _library, is_enabled
    with _lock:
        if not is_enabled:
            return
        private.destroy_library(_library)
        _library, is_enabled = None, False
        _forget_compiled_code()
