"""A fused function in eager mode, through torch.vmap."""

from collections.abc import Callable
from typing import Any

import torch

from .._dispatch import private
from .arguments import SUM, output_dims
from .control import flow
from .control.masking import is_mapped
from .indices import assign_where, has_mask, has_scalar_index, with_tensor_indices
from .routes import WithOurOps


class _Switch:
    is_on = True


switch = _Switch()


class set_fusing:
    """`set_fusing(False)` makes every fused function run in eager mode, through `torch.vmap`, so that `print`
    and breakpoints work in it. It holds for all threads, from the call on or for a `with` block."""

    def __init__(self, mode: bool) -> None:
        self._before, switch.is_on = switch.is_on, bool(mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        switch.is_on = self._before


class _AsInFused(WithOurOps):
    """What a fused function may do, and torch.vmap alone does not."""

    has_torchs_strides = True

    def __init__(self, routes: bool) -> None:
        super().__init__()
        self._routes = routes

    @private.never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__getitem__", "__setitem__") and has_scalar_index(args[1], is_mapped):
            return with_tensor_indices(function, *args)
        if name == "__setitem__" and has_mask(args[1], is_mapped):
            return assign_where(*args)
        if name == "cond" and function is torch.ops.higher_order.cond:
            with self:
                return flow.cond(*args)
        if not self._routes:
            return function(*args, **(kwargs or {}))
        return super().__torch_function__(function, types, args, kwargs)


class _Uncompiled(private.DispatchMode):
    """torch.cond compiles its branches unless a dispatch mode is active."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @private.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


def by_vmap(fn: Callable[..., Any], in_dims: Any, out_dims: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _mapped(fn, in_dims, out_dims, args, kwargs, routes=True)


def by_torch(fn: Callable[..., Any], in_dims: Any, out_dims: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With torch's own linear algebra, so that every stride is exactly as under torch.vmap."""
    return _mapped(fn, in_dims, out_dims, args, kwargs, routes=False)


def _mapped(fn: Callable[..., Any], in_dims: Any, out_dims: Any, args: Any, kwargs: Any, routes: bool) -> Any:
    leaves, structure = private.tree_flatten(out_dims)
    mapped = private.tree_unflatten([0 if dim == SUM else dim for dim in leaves], structure)
    if torch.compiler.is_dynamo_compiling():
        with WithOurOps():
            result = torch.vmap(fn, in_dims, mapped)(*args, **kwargs)
    else:
        with _AsInFused(routes), _Uncompiled():
            result = torch.vmap(fn, in_dims, mapped)(*args, **kwargs)
    if SUM not in leaves:
        return result
    outputs, structure = private.tree_flatten(result)
    dims = output_dims(out_dims, structure) or ()
    return private.tree_unflatten(
        [y.sum(0) if dim == SUM else y for y, dim in zip(outputs, dims, strict=True)], structure
    )


def for_debugging(fn: Callable[..., Any], in_dims: Any, out_dims: Any, args: Any, kwargs: Any) -> Any:
    """torch.vmap cannot write an item into a new tensor, as `fuse` can. Then the items run one by one."""
    try:
        return by_vmap(fn, in_dims, out_dims, *args, **kwargs)
    except RuntimeError as error:
        if "vmap: inplace" not in str(error):
            raise
    given, structure = private.tree_flatten(args)
    pairs = list(zip(given, private.broadcast_to_structure(in_dims, structure), strict=True))
    results = []
    for i in range(next(x.shape[dim] for x, dim in pairs if dim is not None)):
        item = private.tree_unflatten([x if dim is None else x.select(dim, i) for x, dim in pairs], structure)
        with _AsInFused(routes=True):
            outputs, returned = private.tree_flatten(fn(*item, **kwargs))
        results.append(outputs)
    columns = zip(zip(*results, strict=True), output_dims(out_dims, returned) or (), strict=True)
    stacked = [torch.stack(ys).sum(0) if dim == SUM else torch.stack(ys, dim) for ys, dim in columns]
    return private.tree_unflatten(stacked, returned)
