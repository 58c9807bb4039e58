"""Derivatives of a function of one item's tensors, as functions of the same kind.

`wrt` lists inputs and `of` lists outputs. A "vjp" takes the function's inputs and then cotangents of those
outputs, and returns gradients for those inputs. A "jvp" takes its inputs and then tangents of those inputs,
and returns tangents of those outputs.
"""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# torch's forward mode has one level for the whole process. No code of the user's runs under this lock.
_forward_mode = [threading.RLock()]
os.register_at_fork(after_in_child=lambda: _forward_mode.insert(0, threading.RLock()))


class Derivative(NamedTuple):
    kind: str
    wrt: tuple[int, ...]
    of: tuple[int, ...]

    def applied(self, function: Function, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.kind == "jvp":
            return self.with_tangents(function, inputs)[1]
        primals, cotangents = inputs[: -len(self.of)], inputs[-len(self.of) :]
        restricted = self._restricted(function, primals)
        return private.pulled_back(
            lambda *some: restricted(*some)[0], [primals[i] for i in self.wrt], cotangents
        )

    def with_tangents(self, function: Function, inputs: Sequence[Tensor]) -> tuple[Any, Any]:
        """All the outputs, and the tangents of some."""
        primals, tangents = inputs[: -len(self.wrt)], tuple(inputs[-len(self.wrt) :])
        restricted, some = self._restricted(function, primals), tuple(primals[i] for i in self.wrt)
        with _forward_mode[0]:
            _, moved, outputs = torch.func.jvp(restricted, some, tangents, has_aux=True)  # type: ignore[misc]
        # Torch may widen the tangent of a 0-d tensor that meets a Python number.
        return outputs, tuple(d.to(outputs[i].dtype) for d, i in zip(moved, self.of, strict=True))

    def _restricted(self, function: Function, inputs: Sequence[Tensor]) -> Callable[..., Any]:
        def restricted(*some: Tensor) -> Any:
            replaced = dict(zip(self.wrt, some, strict=True))
            outputs = function([replaced.get(i, x) for i, x in enumerate(inputs)])
            return tuple(outputs[i] for i in self.of), list(outputs)

        return restricted
