"""The functions of csrc/bindings/direct.cpp, by which plain calls skip the dispatcher."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import private, thread

# The ways that a call can take: through the dispatcher, straight to its kernels, or through an autograd node.
WATCHED, DIRECT, RECORDED = range(3)

onlookers: list[object] = []  # whatever needs Python to see each call, in every thread


@contextlib.contextmanager
def looking_on() -> Iterator[None]:
    onlookers.append(None)
    try:
        yield
    finally:
        onlookers.remove(None)


class Functions(NamedTuple):
    """`launch` and `all_finite` return NotImplemented for what they cannot take."""

    way: Callable[..., int]  # of tensors, among which None may stand
    launch: Callable[..., Any]  # (request, how many outputs, *operands): those, or None if ATen is to serve
    all_finite: Callable[[Tensor], Any]
    recalling: Callable[..., Callable[..., Any]]  # see replay.py


def _is_in_forward_mode() -> bool:
    return private.in_dual_level() and private.is_forward_grad_enabled()


_NAMES = SimpleNamespace(
    none=None,
    yes=True,
    no=False,
    not_implemented=NotImplemented,
    tensor=Tensor,
    parameter=torch.nn.Parameter,
    integer=int,
    real=float,
    text=str,
    tuple=tuple,
    list=list,
    dtype=torch.dtype,
    key_set=torch.DispatchKeySet,
    is_subclass_like=private.is_subclass_like,
    is_conj=Tensor.is_conj,
    is_neg=Tensor.is_neg,
    handle_of=private.handle_of,
    tensors_of=private.tensors_of,
    # While one of these holds, no call is plain.
    watchers=(
        _is_in_forward_mode,
        private.are_transforms_active,
        private.is_function_mode_enabled,
        private.is_jit_tracing,
    ),
    # While one of these does, none is replayed. A profile also needs the dispatcher to see each kernel.
    onlookers=onlookers,
    is_profiling=private.is_profiling,
    is_autocasting=private.is_any_autocast_enabled,
    # A call is replayed only if these are as they were.
    circumstances=(
        private.is_forward_grad_enabled,
        torch.is_inference_mode_enabled,
        functools.partial(getattr, thread.current, "wants_torch"),
    ),
)


def connect(library: Path) -> Functions:
    entry = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("tle_connect", ctypes.CDLL(str(library))))
    return Functions(*entry(_NAMES))
