"""What the public functions return: named tuples, and the `out` argument."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import private

Out = Tensor | None
Outs = Sequence[Tensor] | None

_Result = TypeVar("_Result", bound=tuple[Tensor, ...])
_TORCHS: set[type] = set()  # they take their fields as one tuple


def result_type(torchs: str = "") -> Callable[[type[_Result]], type[_Result]]:
    """Marks a named tuple as an op's result. At run time it is torch's type of the given name, if any."""

    def mark(kind: type[_Result]) -> Any:
        if torchs:
            _TORCHS.add(kind := getattr(torch.return_types, torchs))
            return kind
        # Exported programs store this name.
        private.register_namedtuple(kind, serialized_type_name=f"torch_linalg_ext.{kind.__name__}")
        return kind

    return mark


def deliver_as(kind: type[_Result], op: str, results: tuple[Tensor, ...], out: Outs) -> _Result:
    """`deliver_all`, as a type that `result_type` has marked."""
    results = results if out is None else deliver_all(op, results, out)
    make: Any = kind
    return make(results) if kind in _TORCHS else make(*results)


def deliver(op: str, result: Tensor, out: Out, exact: bool = False) -> Tensor:
    """`result`, or `out` after it has been filled with it. If `exact`, their dtypes must be the same."""
    if out is None:
        return result
    if exact and isinstance(out, Tensor) and out.dtype != result.dtype:
        raise RuntimeError(f"{op}: out must have dtype {result.dtype}, but got {out.dtype}")
    return deliver_all(op, (result,), (out,))[0]


def deliver_all(op: str, results: tuple[Tensor, ...], out: Outs) -> tuple[Tensor, ...]:
    if out is None:
        return results
    if isinstance(out, Tensor) or len(out) != len(results) or not all(isinstance(x, Tensor) for x in out):
        wanted = "a tensor" if len(results) == 1 else f"a tuple of {len(results)} tensors"
        raise TypeError(f"{op}: out must be {wanted}")
    for result, target in zip(results, out, strict=True):
        if result.requires_grad or (target.requires_grad and torch.is_grad_enabled()):
            raise RuntimeError(
                f"{op}: out does not support automatic differentiation, but an argument requires grad"
            )
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(
                f"{op}: out has dtype {target.dtype}, which cannot hold a {result.dtype} result"
            )
        if target.device != result.device:
            raise RuntimeError(f"{op}: out must be on {result.device}, but it is on {target.device}")
    for result, target in zip(results, out, strict=True):
        if target.shape != result.shape:
            if target.numel() > 0:
                message = f"{op}: out was resized from {tuple(target.shape)} to {tuple(result.shape)}"
                warnings.warn(message, stacklevel=3)
            target.resize_(result.shape)
        target.copy_(result)
    return tuple(out)
