"""Every private name of torch that the package uses at run time."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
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


def _find_optional(module: str, name: str) -> Any:
    """For a name that only one feature needs: if it is missing, calling it says so."""
    try:
        return _find(module, name)
    except ImportError:
        return type("Missing", (), {"__init__": lambda *_, **__: _find(module, name)})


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
current_backward = _find_optional("torch._C", "_current_graph_task_id")
disable_dispatch_modes = _find_optional("torch.utils._python_dispatch", "_disable_current_modes")
disable_torch_function = _find_optional("torch._C", "DisableTorchFunction")
is_any_autocast_enabled = _find("torch._C", "_is_any_autocast_enabled")
TRACING_TYPES = (
    _find_optional("torch._subclasses.fake_tensor", "FakeTensor"),
    _find_optional("torch._subclasses.functional_tensor", "FunctionalTensor"),
)
_top_hooks = _find_optional("torch._C._autograd", "_top_saved_tensors_default_hooks")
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


def schema_text(op: Any) -> str:
    return str(op._schema)


def saved_tensors_hook() -> Any:
    """The innermost hook that packs saved tensors, if there is one."""
    hooks = _top_hooks(True)
    return hooks and hooks[0]


def example_size(size: Any, default: int) -> int:
    """The value that a size had when tracing began. Asking for it adds no guard."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return default if hint is None else int(hint)


def destroy_library(library: Any) -> None:
    library._destroy()


def forget_python_dispatch(op: Any) -> None:
    """Empties the cache in which tracers keep the kernel that each key resolves to."""
    op._dispatch_cache.clear()


def register_script_builtin(function: Any, op: str) -> None:
    """Makes TorchScript compile calls of the function to the named op, if this torch has TorchScript."""
    register = getattr(getattr(torch.jit, "_builtins", None), "_register_builtin", None)
    if register:
        register(function, op)


# The rest serves `fuse` alone.


DispatchMode = _find_optional("torch.utils._python_dispatch", "TorchDispatchMode")
no_dispatch_modes = _find_optional("torch._C", "_DisableTorchDispatch")
tree_flatten = _find_optional("torch.utils._pytree", "tree_flatten")
tree_unflatten = _find_optional("torch.utils._pytree", "tree_unflatten")
broadcast_to_structure = _find_optional("torch.utils._pytree", "_broadcast_to_and_flatten")
is_zero_tensor = _find_optional("torch", "_is_zerotensor")


def op_name(op: Any) -> tuple[str, str]:
    """Without the namespace; and the overload's."""
    return op.overloadpacket.__name__, op._overloadname


def mutates(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def output_count(op: Any) -> int:
    return len(op._schema.returns)


def has_kernel(op: Any, key: str) -> bool:
    return bool(_find("torch._C", "_dispatch_has_kernel_for_dispatch_key")(op.name(), key))


def kernel_for(op: Any, key: str) -> Any:
    return functools.partial(op._op_dk, getattr(DispatchKey, key))


def decomposition_of(op: Any) -> Any:
    return _find("torch._decomp", "decomposition_table").get(op)


def constant_when_compiled(function: Any) -> Any:
    """torch.compiler.assume_constant_result, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


@contextlib.contextmanager
def sharing_dual_level() -> Iterator[None]:
    """Lets this thread's torch.func.jvp use the level of forward-mode AD that another has opened."""
    transforms = _find("torch._functorch", "eager_transforms")
    transforms.JVP_NESTING += 1
    try:
        yield
    finally:
        transforms.JVP_NESTING -= 1


def specialized(number: Any) -> Any:
    """Under Dynamo, a symbolic number's value, on which the compiled code then depends."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)
