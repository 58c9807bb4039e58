"""The ops that a function calls on one item, as JSON values. It can be run again, and so differentiated.

    {"inputs": [[shape, dtype], ...], "nodes": [[op, args, kwargs, records grad, outputs], ...],
     "outputs": [[value, shape, dtype], ...]}

Values are numbered: the inputs, then each node's outputs. An argument is a JSON value, or one of
{"value": number}, {"complex": [re, im]}, {"torch": name of a dtype or layout} and {"device": null}.
The op "tensor" is a constant, whose arguments are its entries, shape and dtype.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.primitive import NAMESPACE
from .limits import Unsupported
from .lowering import tensors_in

_NAMED = (torch.dtype, torch.layout, torch.memory_format)


class Slot(NamedTuple):
    """An input or output of one item."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


def encode(x: Any, number_of: Callable[[Tensor], int]) -> Any:
    if isinstance(x, Tensor):
        return {"value": number_of(x)}
    if isinstance(x, (list, tuple)):
        return [encode(y, number_of) for y in x]
    if isinstance(x, complex):
        return {"complex": [x.real, x.imag]}
    if isinstance(x, _NAMED):
        return {"torch": str(x).removeprefix("torch.")}
    if isinstance(x, torch.device):
        return {"device": None}
    if x is None or isinstance(x, (int, float, str)):
        return x
    raise Unsupported(f"an argument of type {type(x).__name__} is not supported")


def _decode(x: Any, values: Sequence[Any], device: torch.device | None) -> Any:
    if type(x) is list:
        return [_decode(y, values, device) for y in x]
    if type(x) is not dict:
        return x
    ((kind, content),) = x.items()
    if kind == "value" and 0 <= content < len(values):
        return values[content]
    if kind == "torch" and isinstance(vars(torch).get(content), _NAMED):
        return getattr(torch, content)
    if kind in ("complex", "device"):
        return complex(*content) if kind == "complex" else device
    raise ValueError(f"{x} is not an argument")


@functools.cache
def _op_named(name: str) -> Any:
    namespace, packet, overload = name.split(".")
    if namespace not in ("aten", NAMESPACE) or packet == "from_file":
        raise ValueError(f"{name} is not an op that a program may call")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def _slot(shape: Any, dtype: Any) -> Slot:
    slot = Slot(tuple(shape), _decode(dtype, (), None))
    if not isinstance(slot.dtype, torch.dtype) or any(type(size) is not int or size < 0 for size in shape):
        raise ValueError(f"{shape} and {dtype} are not a shape and a dtype")
    return slot


class Graph:
    def __init__(self, stored: dict[str, Any]) -> None:
        """Raises if a node calls an unknown op or reads a value that does not exist yet."""
        self.stored = stored
        self.inputs = [_slot(*entry) for entry in stored["inputs"]]
        self.outputs = [_slot(*entry[1:]) for entry in stored["outputs"]]
        owners = list(range(len(self.inputs)))  # for each value, the one whose memory it shares
        self._edited: set[int] = set()
        for name, args, kwargs, _, count in stored["nodes"]:
            op = None if name == "tensor" else _op_named(name)
            first = _decode([args, list(kwargs.values())], owners, None)[0][:1]
            if op and private.mutates(op):
                self._edited.add(first[0])
            aliases = op and (op.is_view or private.mutates(op))
            owners += first * count if aliases else range(len(owners), len(owners) + count)
        if not self.inputs or not all(0 <= entry[0] < len(owners) for entry in stored["outputs"]):
            raise ValueError("an input or an output is missing")

    def run(self, inputs: Sequence[Tensor], *, mapped: bool) -> list[Tensor]:
        """`mapped` says that this runs under torch.vmap."""
        values, device = list(inputs), inputs[0].device
        for name, args, kwargs, records_grad, _ in self.stored["nodes"]:
            args = _decode(args, values, device)
            kwargs = {key: _decode(x, values, device) for key, x in kwargs.items()}
            if records_grad:
                result = _call(name, args, kwargs, device)
            else:
                with torch.no_grad():
                    result = _call(name, args, kwargs, device)
            for y in tensors_in(result):
                if mapped and len(values) in self._edited:  # each item needs a temporary of its own
                    y = inputs[0].new_empty(y.shape, dtype=y.dtype).copy_(y)
                values.append(y)
        return [values[entry[0]] for entry in self.stored["outputs"]]


def _call(name: str, args: list[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
    if name == "tensor":
        return torch.tensor(args[0], dtype=args[2], device=device).reshape(args[1])
    if name in ("aten.view.default", "aten._unsafe_view.default"):
        return args[0].reshape(args[1])  # under vmap, strides may differ from those of the trace
    result = _op_named(name)(*args, **kwargs)
    if name == "aten._is_all_true.default" and not result:
        raise ValueError("fuse: an item fails a check of arguments inside the function")
    return result
