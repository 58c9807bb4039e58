"""Tensor subclasses that work by `__torch_function__`. torch.vmap hides the class of a mapped tensor and of
an output, but a shared tensor keeps its class, and hands it on to whatever is computed from it."""

from collections.abc import Sequence

from torch import Tensor

from .._dispatch.inspection import PLAIN_TYPES
from .limits import Unsupported


def _is_in_python(x: Tensor) -> bool:
    kind = type(x)
    return (
        kind not in PLAIN_TYPES
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        and hasattr(kind.__torch_function__, "__func__")  # a parameter's is switched off, by a builtin
    )


def _overrides(kind: type) -> bool:
    own = (name for base in kind.__mro__ if base not in Tensor.__mro__ for name in vars(base))
    return any(
        callable(getattr(kind, name, None)) and hasattr(Tensor, name)
        for name in own
        if name not in ("__new__", "__init__", "__repr__")
    )


def refusal(operands: Sequence[Tensor], shared: Sequence[bool]) -> Unsupported | None:
    for x, is_shared in zip(operands, shared, strict=True):
        if is_shared and _is_in_python(x) and _overrides(type(x)):
            return Unsupported(
                f"a shared {type(x).__name__} may change the calls in it", "use a plain tensor"
            )
    return None


def plain(x: Tensor) -> Tensor:
    return x.as_subclass(Tensor) if _is_in_python(x) else x
