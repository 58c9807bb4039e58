"""eigh for the shapes that go to ATen, with our signs."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .._formulas import spectrum
from .handover import one_by_one_on_failure


def large_eigh(A: Tensor) -> Tensors:
    L, V, info = one_by_one_on_failure(torch.linalg.eigh, A)
    return L, spectrum.orient(V)[0], info


def large_eigvalsh(A: Tensor) -> Tensors:
    return one_by_one_on_failure(lambda A: (torch.linalg.eigvalsh(A),), A)
