"""What a rule is."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ..arrays import Array
from ..numbers import Number
from ..scalars import Scalars


class Step(NamedTuple):
    """A call of an op, with the shape and dtype that torch gives its first output."""

    op: Any
    scalars: Scalars
    shape: tuple[int, ...]
    dtype: torch.dtype
    operands: tuple[Any, ...]  # the arguments as tensors, whose values mean nothing

    def result(self, numbers: Sequence[Number], dtype: torch.dtype | None = None) -> Array:
        return Array.of(self.scalars, self.shape, dtype or self.dtype, numbers)

    def array(self, x: Any, dtype: torch.dtype | None = None) -> Array:
        """An argument, which may be a Python number, in the output's dtype or another."""
        dtype = dtype or self.dtype
        if isinstance(x, Array):
            return x.to(dtype)
        if dtype == torch.bool:
            x = bool(x)
        elif not (dtype.is_floating_point or dtype.is_complex):
            x = torch.tensor(x).to(dtype).item()
        return Array.of_values(self.scalars, (), dtype, [x])


# rule(step, *arguments) has an Array for each tensor, and returns an Array for each output.
RULES: dict[str, Callable[..., Any]] = {}

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def rule(names: str) -> Callable[[_Rule], _Rule]:
    """Names are ATen's. One without an overload stands for all overloads."""

    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
