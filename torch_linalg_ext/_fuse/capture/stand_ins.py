"""The tensors of a trace that have no values, and how an op gets its outputs from them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch import private
from ..graph import Slot, map_tensors
from ..rehearsal import rehearsed
from ..sizes import check_growth

_MOST_REMEMBERED = 20_000


class Geometry(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool

    @staticmethod
    def of(x: Tensor) -> "Geometry":
        return Geometry(x.shape, x.stride(), int(x.storage_offset()), x.dtype, x.is_conj(), x.is_neg())


class StandIn(Tensor):
    """It has a shape, a dtype and a device, so that no number of it can escape the trace."""

    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            "fuse: this tensor has escaped from the trace of a fused function or of a loop in one, and has "
            "no values. Return it from that function instead."
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return described(self)

    def __format__(self, spec: str) -> str:
        return described(self)


class Settled(Tensor):
    """What a stand-in becomes if the function has kept it, and its value can be found after the trace."""

    value: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda x: x.value if type(x) is Settled else x, (args, kwargs or {}))
        return function(*args, **kwargs)

    __torch_dispatch__ = StandIn.__dict__["__torch_dispatch__"]


def described(x: Tensor) -> str:
    with private.disable_torch_function():
        kind = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
    return f"<traced {kind}; torch_linalg_ext.set_fusing(False) shows its values>"


def stand_in(geometry: Geometry | Slot, device: torch.device) -> Any:
    if isinstance(geometry, Slot):
        return private.wrapper_subclass(StandIn, geometry.shape, dtype=geometry.dtype, device=device)
    shape, strides, offset, dtype, is_conj, is_neg = geometry
    x = private.wrapper_subclass(StandIn, shape, strides, offset, dtype=dtype, device=device)
    if is_conj or is_neg:
        private.set_view_bits(x, is_conj, is_neg)
    return x


def _key(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        return tuple(map(_key, x))
    if isinstance(x, Tensor):  # a Geometry, which takes longer to make
        return x.shape, x.stride(), x.storage_offset(), x.dtype, x.is_conj(), x.is_neg()
    return type(x), x


_outcomes: dict[Any, Any] = {}


def outcome(op: Any, args: Any, kwargs: dict[str, Any], masks: dict[int, Tensor]) -> Any:
    """What the op returns, with a Geometry for each tensor. `masks` has the values that decide its shapes."""
    key = op, _key(args), _key(list(kwargs.items())) if kwargs else (), torch.get_default_dtype()
    if masks or (found := _outcomes.get(key, _outcomes)) is _outcomes:
        check_growth(op, args, kwargs)
        found = map_tensors(Geometry.of, rehearsed(op, args, kwargs, lambda x: masks.get(id(x))))
        if len(_outcomes) > _MOST_REMEMBERED:
            _outcomes.clear()
        if not masks:
            _outcomes[key] = found
    return found


def stand_ins(outcome: Any, device: torch.device) -> Any:
    if type(outcome) is Geometry:
        return stand_in(outcome, device)
    return (
        type(outcome)([stand_ins(x, device) for x in outcome]) if type(outcome) in (list, tuple) else outcome
    )
