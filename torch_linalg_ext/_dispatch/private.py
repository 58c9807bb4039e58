"""Every private name of torch that the package uses at run time."""

import functools
import importlib
from typing import Any

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(
        f"torch_linalg_ext needs torch 2.11 or newer, but torch {torch.__version__} is installed. "
        "Upgrade it: pip install --upgrade torch"
    )


def _find(module: str, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"torch_linalg_ext needs {module}.{name}, which torch {torch.__version__} does not have. "
            "Upgrade torch_linalg_ext, or install an earlier torch."
        ) from error


DispatchKey = _find("torch._C", "DispatchKey")
after_autograd_keyset = _find("torch._C", "_after_autograd_keyset")
any_requires_grad = _find("torch._C", "_any_requires_grad")
are_transforms_active = _find("torch._C", "_are_functorch_transforms_active")
below_autograd = _find("torch._C", "_AutoDispatchBelowAutograd")
disable_autocast = _find("torch._C", "_DisableAutocast")
is_forward_grad_enabled = _find("torch._C", "_is_fwd_grad_enabled")
is_function_mode_enabled = _find("torch._C", "_is_torch_function_mode_enabled")
is_jit_tracing = _find("torch._C", "_is_tracing")
# ATen's own test: wrappers of torch.func, batched gradients, subclasses, dispatch modes, meta, sparse.
is_subclass_like = _find("torch._C", "_dispatch_isTensorSubclassLike")
set_key_excluded = _find("torch._C", "_SetExcludeDispatchKeyGuard")
unpack_dual = _find("torch", "_unpack_dual")
SingleLevelFunction = _find("torch.autograd.function", "_SingleLevelFunction")
enable_single_level_function = _find("torch._functorch.utils", "enable_single_level_autograd_function")
set_forward_grad_enabled = _find("torch.autograd.forward_ad", "_set_fwd_grad_enabled")
register_namedtuple = _find("torch.utils._pytree", "_register_namedtuple")
_find("torch.autograd.forward_ad", "_current_level")
_forward_ad: Any = torch.autograd.forward_ad


def in_dual_level() -> bool:
    """Whether Python code has opened a level of forward-mode AD. Compiled graphs do not say so."""
    return bool(_forward_ad._current_level >= 0)


def schema_arguments(op: Any) -> list[Any]:
    return list(op._schema.arguments)


def unwrapped(op: Any) -> Any:
    """The C++ callable behind an op overload, which saves a Python frame."""
    return op._op
