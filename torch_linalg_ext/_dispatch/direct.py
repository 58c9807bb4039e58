"""The functions of csrc/bindings/direct.cpp, by which plain calls skip the dispatcher."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import private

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
    """`launch`, `replay` and `all_finite` return NotImplemented for what they cannot take."""

    way: Callable[..., int]  # of tensors, among which None may stand
    launch: Callable[..., Any]  # (request, how many outputs, *operands): those, or None if ATen is to serve
    replay: Callable[[bytes, Any], Any]  # (steps, a tuple of the tensors for which they were recorded)
    all_finite: Callable[..., Any]  # of tensors, among which bools and strings may stand
    recalling: Callable[..., Callable[..., Any]]  # see replay.py
    route_products: Callable[..., None]  # see csrc/bindings/routed_product.cpp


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
    is_nested="is_nested",
    requires_grad="requires_grad",
    # No call is plain while one of these holds, or forward mode is on at a level.
    watchers=(private.are_transforms_active, private.is_function_mode_enabled, private.is_jit_tracing),
    is_forward_grad_enabled=private.is_forward_grad_enabled,
    is_inference_mode_enabled=torch.is_inference_mode_enabled,
    forward_ad=torch.autograd.forward_ad,
    level=private.DUAL_LEVEL,
    no_level=-1,
    onlookers=onlookers,  # no call is replayed while there is one
)


def connect(library: Path) -> Functions:
    entry = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("tle_connect", ctypes.CDLL(str(library))))
    return Functions(*entry(_NAMES))
