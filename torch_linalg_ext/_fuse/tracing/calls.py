"""The function mode around a traced function: it sees what a dispatch mode would not."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch import private
from ..capture.numbers import Lifter, Numbers, pinned
from ..capture.places import is_called_by_library
from ..capture.recorder import Recorder
from ..capture.stand_ins import StandIn, described
from ..control import custom, flow
from ..graph import map_tensors, tensors_in
from ..indices import has_scalar_index, with_tensor_indices
from ..limits import DependsOnStrides, Unsupported
from ..routes import WithOurOps
from ..suspension import autocasts

_EXPOSERS = (
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.data_ptr,
    Tensor.untyped_storage,
    Tensor.__deepcopy__,
    Tensor.__reduce_ex__,
)
_BUILDERS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
# What these do would be missing from the graph.
_AUTOGRAD = (
    Tensor.register_hook,
    Tensor.retain_grad,
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
)
_LAYOUTS = (Tensor.as_strided, Tensor.as_strided_, torch.as_strided, Tensor.set_, Tensor.data.__set__)  # type: ignore[attr-defined]
# The constructors, such as torch.Tensor([x, y]), call these where no dispatch mode sees them.
_READERS = (
    Tensor.tolist,
    Tensor.__float__,
    Tensor.__int__,
    Tensor.__index__,
    Tensor.__complex__,
    Tensor.__bool__,
)
# These give a view or a copy, as the strides allow; and so may any that takes a memory format.
_RESHAPERS = ("reshape", "reshape_as", "flatten", "ravel")
_RESOLVERS = ("contiguous", "resolve_conj", "resolve_neg")
_CONVERTERS = ("to", "type", "cpu", "cuda", "half", "bfloat16", "float", "double", "int", "long", "bool")
_STRIDE_READERS = ("stride", "is_contiguous", "dim_order", "is_conj", "is_neg", "storage_offset", "is_set_to")
# torch.vmap makes these of other ops, and autocast sees only those.
_CAST_IN_PARTS = (
    *("linear", "addmm", "addmv", "addbmm", "baddbmm", "mv", "dot", "vdot", "inner", "tensordot"),
    *("conv1d", "conv2d", "conv3d", "prelu", "trace", "l1_loss", "cross_entropy"),
)
_SPECIAL = frozenset((*_EXPOSERS, *_BUILDERS, *_AUTOGRAD, *_LAYOUTS, *_READERS))


@contextlib.contextmanager
def around_users_code(recorder: Recorder, numbers: Numbers | None, default_device: Any) -> Iterator[None]:
    """The code runs in a level of torch.vmap that maps nothing, so torch refuses what it would there. The
    levels beneath that stand for the caller's, whose wrappers can thereby be told from those that the code
    makes."""
    with contextlib.ExitStack() as stack:
        for _ in range(recorder.level):
            stack.enter_context(private.vmap_level(1, "error"))
        if default_device:
            stack.enter_context(private.function_mode_pushed(default_device))
        stack.enter_context(_Calls(recorder, numbers))
        yield


class _Calls(WithOurOps):
    def __init__(self, recorder: Recorder, numbers: Numbers | None) -> None:
        super().__init__()
        self._recorder, self._session = recorder, recorder.session
        lifts, self._has_numbers = self._session.lifts_constants, numbers is not None
        self._lifter = Lifter(numbers or Numbers(), lifts, self._constant) if numbers or lifts else None

    def _constant(self, data: Any, dtype: Any) -> Tensor:
        with private.no_dispatch_modes(), private.no_transforms():
            make: Any = (
                torch.scalar_tensor if type(data) is float and dtype and abs(data) < 1e30 else torch.tensor
            )
            return self._session.constant(make(data, dtype=dtype, device="cpu"))

    @private.never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            kwargs = map_tensors(self._own, kwargs) if kwargs else {}
            return self._call(function, map_tensors(self._own, args), kwargs)
        except Unsupported as error:
            raise self._recorder.refuse(error) from None

    def _own(self, x: Tensor) -> Tensor:
        """Replaces a wrapper or a subclass from outside, before its own rules can see the call."""
        recorder, inner = self._recorder, x
        if recorder.knows(x):
            return x
        while not -1 <= private.transform_level(inner) <= recorder.level:  # a finished transform's is -2
            inner = private.unwrapped_once(inner)
        if (
            type(inner) is StandIn
            or recorder.knows(inner)
            or recorder.is_plain(inner)
            or (type(inner) is Tensor and inner.is_meta)
        ):
            return x
        if inner is not x:
            raise Unsupported(
                "a transform inside it takes a tensor from a transform or a tracer outside",
                "pass that tensor as an argument",
            )
        return recorder.own(x)

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, name = self._recorder, getattr(function, "__name__", "")
        if self._lifter:
            if (result := self._lifter.call(function, args, kwargs)) is not NotImplemented:
                return result
            args, kwargs = pinned((args, kwargs)) if self._has_numbers else (args, kwargs)
        if name in ("__getitem__", "__setitem__") and type(args[1]) is tuple:
            self._read_listed(args[1])
        if (
            function is Tensor.__bool__
            and not recorder.has_values(_innermost(args[0]))
            and _is_in_constraint()
        ):
            return bool(torch.ops.aten._is_all_true(args[0]))  # so an item that fails it raises
        if function in _SPECIAL:
            self._check(function, [*args, *kwargs.values()], private.current_level() == recorder.level)
        elif name in ("__getitem__", "__setitem__") and has_scalar_index(
            args[1], lambda i: self._is_unknown(i, args[0])
        ):
            return with_tensor_indices(function, *args)
        elif name in ("__repr__", "__format__") and not recorder.has_values(_innermost(args[0])):
            return described(args[0])
        elif args and (
            name in _RESHAPERS or name in _RESOLVERS or (name in _CONVERTERS and "memory_format" in kwargs)
        ):
            return self._view_or_copy(function, name, args, kwargs)
        elif name in _STRIDE_READERS and args and not is_called_by_library():
            self._read_strides(name, _innermost(args[0]))
        elif name in _CAST_IN_PARTS and autocasts():
            return self._mapped(function, args, kwargs)
        elif name == "_set_grad_enabled":
            self._session.ignores_grad_mode = False
        elif function is private.custom_function_call:
            with self:
                return (
                    custom.recorded_call(*args)
                    if private.current_level() == recorder.level
                    else private.through_transform(function, *args)
                )
        elif name == "cond" and function is torch.ops.higher_order.cond:
            with self:
                return flow.cond(*args)
        return super().__torch_function__(function, (), args, kwargs)

    def _mapped(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call, under torch.vmap of one item."""
        items = [x for x in tensors_in((args, kwargs)) if not self._recorder.has_values(_innermost(x))]
        call = functools.partial(super().__torch_function__, function, ())

        def on_items(*mapped: Tensor) -> Any:
            own = dict(zip(map(id, items), mapped, strict=True))
            return call(*map_tensors(lambda x: own.get(id(x), x), (args, kwargs)))

        return torch.vmap(on_items)(*[x[None] for x in items])[0] if items else call(args, kwargs)

    def _view_or_copy(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, x = self._recorder, args[0]
        recorder.may_copy = True
        try:
            y = function(*args, **kwargs)
            if y is x and name not in _RESHAPERS and not (recorder.is_input(x) and recorder.has_values(x)):
                return x[...]  # so that the graph tells the two sides apart
            return y
        finally:
            recorder.may_copy = False

    def _read_strides(self, name: str, x: Tensor) -> None:
        recorder = self._recorder
        if name != "is_set_to" and recorder.is_input(x) and recorder.has_values(x):
            return  # the guard checks those of a tensor from outside
        if name in ("storage_offset", "is_set_to"):
            raise DependsOnStrides
        recorder.read_strides(x)

    def _is_unknown(self, index: Tensor, base: Tensor) -> bool:
        """A shared index into an input is a load too, so that a new value needs no new trace."""
        recorder = self._recorder
        return not recorder.has_values(_innermost(index)) or (
            recorder.is_input(index) and recorder.is_input(base)
        )

    def _check(self, function: Any, args: Sequence[Any], is_innermost: bool) -> None:
        recorder = self._recorder
        is_pullback = function is torch.autograd.grad and all(
            private.transform_level(x) == -2
            for x in tensors_in(args[1])  # of a finished torch.func.vjp
        )
        if function in _LAYOUTS or (function in _AUTOGRAD and is_innermost and not is_pullback):
            raise Unsupported(f"{function.__name__} hides what it does with a tensor from the trace")
        if function in _EXPOSERS:
            recorder.expose(_innermost(args[0]))
        elif function in _READERS:
            recorder.read(_innermost(args[0]))
        elif function in _BUILDERS:
            self._read_listed(args)

    def _read_listed(self, args: Sequence[Any]) -> None:
        """Torch makes a constant of a list of tensors."""
        for x in tensors_in([x for x in args if type(x) in (list, tuple)]):
            self._recorder.read(_innermost(x))


def _is_in_constraint() -> bool:
    """Whether the caller is a check of torch.distributions, which stops early if a first test fails."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(name for name in modules if name != __name__) == "torch.distributions.constraints"


def _innermost(x: Tensor) -> Tensor:
    return torch.func.debug_unwrap(x)
