"""An error that depends on values, as an op, which sees them beneath any transform."""

import torch
from torch import Tensor

from .._dispatch.failure import first_failure
from .._dispatch.inspection import is_capturing
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.primitive import Primitive


class _RaiseWhere(Primitive):
    schema = "_raise_where(Tensor due, str caller, str message) -> Tensor"
    ranks = (0,)
    differentiable = False

    def specs(self, due: Tensor, *_: str) -> list[Spec]:
        return [((), due.dtype)]

    def compute(self, due: Tensor, caller: str, message: str) -> Tensors:
        if not is_capturing(due) and due.any():
            kind = torch.linalg.LinAlgError if "linalg" in caller else RuntimeError
            raise kind(f"{first_failure(caller, due)[0]} {message}")
        return (due.clone(),)


RAISE_WHERE = _RaiseWhere()
