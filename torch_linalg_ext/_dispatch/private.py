"""Every private name of torch that the package uses at run time."""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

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
# A capsule with a new handle of the stable ABI; and a list of tensors for capsules, whose handles it deletes.
handle_of = _find("torch._C", "_aoti.unsafe_alloc_void_ptr_from_tensor")
tensors_of = _find("torch._C", "_aoti.alloc_tensors_by_stealing_from_void_ptrs")
is_forward_grad_enabled = _find("torch._C", "_is_fwd_grad_enabled")
is_function_mode_enabled = _find("torch._C", "_is_torch_function_mode_enabled")
is_jit_tracing = _find("torch._C", "_is_tracing")
# ATen's own test: wrappers of torch.func, batched gradients, subclasses, dispatch modes, meta, sparse.
is_subclass_like = _find("torch._C", "_dispatch_isTensorSubclassLike")
set_key_excluded = _find("torch._C", "_SetExcludeDispatchKeyGuard")
SingleLevelFunction = _find("torch.autograd.function", "_SingleLevelFunction")
enable_single_level_function = _find("torch._functorch.utils", "enable_single_level_autograd_function")
set_forward_grad_enabled = _find("torch.autograd.forward_ad", "_set_fwd_grad_enabled")
register_namedtuple = _find("torch.utils._pytree", "_register_namedtuple")
current_backward = _find_optional("torch._C", "_current_graph_task_id")
keeps_graph = _find("torch._C._autograd", "_get_current_graph_task_keep_graph")
after_backward = _find("torch.autograd", "Variable._execution_engine.queue_callback")
disable_dispatch_modes = _find_optional("torch.utils._python_dispatch", "_disable_current_modes")
disable_torch_function = _find_optional("torch._C", "DisableTorchFunction")
is_any_autocast_enabled = _find("torch._C", "_is_any_autocast_enabled")
TRACING_TYPES = (
    _find_optional("torch._subclasses.fake_tensor", "FakeTensor"),
    _find_optional("torch._subclasses.functional_tensor", "FunctionalTensor"),
)
_dispatch_modes = _find_optional("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack")
_top_hooks = _find_optional("torch._C._autograd", "_top_saved_tensors_default_hooks")
_enter_legacy_vmap = _find("torch._C", "_vmapmode_increment_nesting")
_leave_legacy_vmap = _find("torch._C", "_vmapmode_decrement_nesting")
_add_legacy_batch, _remove_legacy_batch = (
    _find("torch", "_add_batch_dim"),
    _find("torch", "_remove_batch_dim"),
)
_is_wrapper = _find("torch._C._functorch", "is_functorch_wrapped_tensor")
unwrapped_once = _find("torch._C._functorch", "get_unwrapped")
DUAL_LEVEL = "_current_level"
_find("torch.autograd.forward_ad", DUAL_LEVEL)
_forward_ad: Any = torch.autograd.forward_ad


def in_dual_level() -> bool:
    """Whether Python code has opened a level of forward-mode AD. Compiled graphs do not say so."""
    return bool(_forward_ad._current_level >= 0)


def has_watching_mode() -> bool:
    """Whether a dispatch mode is active that is not one of torch's tracers."""
    return not all(mode.is_infra_mode() for mode in _dispatch_modes())


def levels_with_grad(x: torch.Tensor) -> int:
    """Counts `requires_grad`, which a wrapper of torch.func hides."""
    return x.requires_grad + (levels_with_grad(unwrapped_once(x)) if _is_wrapper(x) else 0)


def without_legacy_batch(tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[int | None], Any]:
    """Beneath the innermost level of autograd's own vmap: the tensors, 0 for each that has the level's
    dimension, and the function that puts a tensor back."""
    level = _enter_legacy_vmap()
    _leave_legacy_vmap()
    while True:
        level -= 1
        pairs = [(x, _remove_legacy_batch(x, level, 0, 0)) for x in tensors]  # empty if x lacks the level
        if level == 1 or any(len(y) for _, y in pairs):
            break
    dims = [0 if len(y) else None for _, y in pairs]
    return [y if len(y) else x for x, y in pairs], dims, lambda y: _add_legacy_batch(y, 0, level)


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


def checkpoint_hooks() -> Any:
    """The innermost pair, to pack and to unpack saved tensors, if it is a checkpoint's."""
    hooks = _top_hooks(False)
    return hooks if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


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

_Function = TypeVar("_Function", bound=Callable[..., Any])

DispatchMode = _find_optional("torch.utils._python_dispatch", "TorchDispatchMode")
no_dispatch_modes = _find_optional("torch._C", "_DisableTorchDispatch")
tree_flatten = _find_optional("torch.utils._pytree", "tree_flatten")
tree_unflatten = _find_optional("torch.utils._pytree", "tree_unflatten")
broadcast_to_structure = _find_optional("torch.utils._pytree", "_broadcast_to_and_flatten")
is_zero_tensor = _find_optional("torch", "_is_zerotensor")
wrapper_subclass = _find_optional("torch", "Tensor._make_wrapper_subclass")
dict_version = _find_optional("torch._C", "_dynamo.guards.dict_version")  # which no other dict or state has
function_modes = _find_optional("torch.overrides", "_get_current_function_mode_stack")
no_torch_function = _find_optional("torch._C", "_disabled_torch_function_impl")
transform_level = _find_optional("torch._C._functorch", "maybe_get_level")  # of a tensor; -1 if it is plain
current_level = _find_optional("torch._C._functorch", "maybe_current_level")
no_transforms = _find_optional("torch._C", "_DisableFuncTorch")
interpret_script = _find_optional("torch._C", "_jit_interpret_graph")
is_legacy_batched = _find_optional("torch._C._functorch", "is_legacy_batchedtensor")
cleared_transforms = _find_optional("torch._functorch.pyfunctorch", "temporarily_clear_interpreter_stack")
is_batched = _find_optional("torch._C._functorch", "is_batchedtensor")
vmap_level = _find_optional("torch._functorch.vmap", "vmap_increment_nesting")
custom_function_call = _find_optional("torch._functorch.autograd_function", "custom_function_call")
_transforms = _find_optional("torch._functorch", "eager_transforms")


def version(x: torch.Tensor) -> int:
    """It grows with each edit in place."""
    return int(x._version)


def tensor_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that others have these ones' types, shapes and dtypes. It also fails for other strides,
    devices or `requires_grad`, and under other dispatch keys."""
    return _find("torch._C", "_dynamo.guards.TensorGuards")(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    ).check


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


def never_compiled(function: _Function) -> _Function:
    """torch.compiler.disable, without the seconds that importing Dynamo takes."""
    frames = _find("torch._C", "_dynamo.eval_frame")
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2)
    )
    return function


def constant_when_compiled(function: Any) -> Any:
    """torch.compiler.assume_constant_result, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Sets aside this thread's transforms, modes, tracers and hooks, and Dynamo's watch on its frames."""
    C: Any = torch._C
    with contextlib.ExitStack() as stack:
        stack.callback(C._dynamo.eval_frame.set_eval_frame, C._dynamo.eval_frame.set_eval_frame(None))
        modes = [C._pop_torch_function_stack() for _ in range(C._len_torch_function_stack())]
        for mode in modes:
            stack.callback(C._push_on_torch_function_stack, mode)
        stack.enter_context(C._EnableTorchFunction())
        stack.enter_context(cleared_transforms())
        stack.enter_context(disable_dispatch_modes())
        if is_jit_tracing():
            stack.callback(C._set_tracing_state, C._get_tracing_state())
            C._set_tracing_state(None)
        set_hooks_aside = C._autograd._saved_tensors_hooks_set_tracing
        stack.callback(set_hooks_aside, set_hooks_aside(True))
        stack.enter_context(torch.inference_mode(False))
        included = C.DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
        stack.enter_context(C._ForceDispatchKeyGuard(included, included - included))
        stack.enter_context(disable_autocast())
        if in_dual_level():  # torch.func.jvp must then use that level, as the whole process has only one
            _transforms.JVP_NESTING += 1
            stack.callback(lambda: setattr(_transforms, "JVP_NESTING", _transforms.JVP_NESTING - 1))
        yield


def default_device_mode() -> Any:
    """The mode of `torch.set_default_device`, if there is one."""
    kind = _find("torch.utils._device", "DeviceContext")
    return next((mode for mode in reversed(function_modes()) if isinstance(mode, kind)), None)


@contextlib.contextmanager
def function_mode_pushed(mode: Any) -> Iterator[None]:
    """Without what entering the mode does besides."""
    torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_function_stack()


def _gradients(outputs: Any, cotangents: Any, leaves: Any, retain: bool) -> list[torch.Tensor]:
    pairs = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if y.requires_grad]
    run_backward = _find("torch.autograd", "Variable._execution_engine.run_backward")
    found = run_backward(*zip(*pairs, strict=True), retain, True, tuple(leaves), True, False) if pairs else ()
    return [torch.zeros_like(x) if g is None else g for x, g in itertools.zip_longest(leaves, found)]


def pulled_back(function: Any, primals: Any, cotangents: Any) -> list[torch.Tensor]:
    """torch.func.vjp of a function of tensors, without the seconds that its imports take."""
    with _transforms.grad_increment_nesting() as level, torch.enable_grad():
        inputs = _transforms._create_differentiable(
            _transforms._wrap_all_tensors(list(primals), level), level
        )
        gradients = _gradients(function(*inputs), cotangents, inputs, False)
        return list(_transforms._undo_create_differentiable(gradients, level))


class GradLevel:
    """A level of torch.func.grad, in which autograd may run any number of times."""

    def __init__(self, level: int) -> None:
        self._level = level

    def leaf(self, x: torch.Tensor) -> Any:
        return _transforms._create_differentiable(x.clone(), self._level)  # the level wraps the copy

    def value(self, y: torch.Tensor) -> Any:
        """y, for use beneath the level."""
        return _transforms._undo_create_differentiable(y, self._level)

    def gradients(self, y: torch.Tensor, cotangent: torch.Tensor, leaves: Any) -> list[torch.Tensor]:
        return _gradients((y,), (cotangent,), leaves, True)


@contextlib.contextmanager
def grad_level() -> Iterator[GradLevel]:
    with _transforms.grad_increment_nesting() as level, torch.enable_grad():
        yield GradLevel(level)


def through_transform(operator: Any, *args: Any) -> Any:
    """Hands a higher-order operator to the innermost transform's rule."""
    return operator.dispatch(DispatchKey.FuncTorchDynamicLayerFrontMode, *args)


def set_geometry(x: torch.Tensor, shape: Any, strides: Any, offset: int) -> None:
    """Gives a wrapper subclass other sizes and strides."""
    keys = torch._C._dispatch_tls_local_include_set().add(DispatchKey.Meta)
    with (
        no_dispatch_modes(),
        torch._C._ForceDispatchKeyGuard(keys, torch._C._dispatch_tls_local_exclude_set()),
    ):
        x.as_strided_(shape, strides, offset)


def set_view_bits(x: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    torch._C._set_conj(x, is_conj)
    torch._C._set_neg(x, is_neg)


def pending_mutations() -> Iterator[tuple[Any, list[str]]]:
    """While Dynamo compiles: each object that the code has changed so far, or None for a global variable,
    with the names of the attributes that it has set."""
    effects = (
        _find("torch._dynamo.symbolic_convert", "InstructionTranslator").current_tx().output.side_effects
    )
    objects = {id(x): x for x in effects.keepalive}
    for key, variable in effects.id_to_variable.items():
        if key in objects and effects.is_modified(variable):
            holder = None if type(objects[key]) is object else objects[key]
            yield holder, list(effects.store_attr_mutations.get(variable, ()))


def specialized(number: Any) -> Any:
    """Under Dynamo, a symbolic number's value, on which the compiled code then depends."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


# The rest serves the backend of torch.compile alone.

BACKEND_REGISTRY = "torch._dynamo.backends.registry"


def register_backend(registry: Any, name: str, backend: Any) -> None:
    """Unless Dynamo has found the entry point, and so will do it."""
    if name not in registry._BACKENDS:
        registry.register_backend(backend, name=name)


def by_inductor(module: Any, inputs: Any) -> Any:
    return _find("torch._inductor", "compile")(module, list(inputs))


def traced_code() -> list[Any]:
    """The code objects that Dynamo has read for the graph that it is compiling."""
    return list(_find("torch._guards", "TracingContext.get_traced_code")() or ())


def checkpoint_contexts(body: Any) -> Any:
    """The `context_fn` of a checkpoint in Dynamo's graph, if it has one."""
    return body.meta.get("_checkpoint_context_fn")


def has_been_edited(x: torch.Tensor) -> bool:
    return not x.is_inference() and x._version > 0


def expression(number: Any) -> Any:
    """Of a symbolic number, in SymPy."""
    return number.node.expr


def shape_env_of(number: Any) -> Any:
    return number.node.shape_env


def are_all_sizes_dynamic() -> bool:
    """Whether torch.compile was given `dynamic=True`."""
    return not _find("torch._dynamo", "config").assume_static_by_default


def marked_dynamic(x: Any) -> list[int]:
    """The dimensions for which the user has asked that they stay dynamic."""
    return [dim for name in ("", "_weak") for dim in getattr(x, f"_dynamo{name}_dynamic_indices", ())]


def storage_id(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata


def namespace_of(function: Any) -> str:
    """Of an op or of its overloads; empty for any other function."""
    if isinstance(function, _find("torch._ops", "OpOverloadPacket")):
        return str(function._qualified_op_name.partition("::")[0])
    return function.namespace if isinstance(function, _find("torch._ops", "OpOverload")) else ""


@contextlib.contextmanager
def fake_mode_of(x: Any) -> Iterator[None]:
    """As Dynamo runs an op on its examples."""
    with x.fake_mode, _find("torch._dispatch.python", "enable_python_dispatcher")():
        yield


def entries(x: Any) -> list[Any]:
    """Of a constant that a tracer has met."""
    with disable_dispatch_modes():
        return list(getattr(x, "constant", x).flatten().tolist())


view_of_its_own = torch.ops.aten._unsafe_view.default  # which autograd takes for a new tensor
