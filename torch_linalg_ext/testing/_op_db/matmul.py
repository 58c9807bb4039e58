"""matmul. Short batches are torch's, so the samples that matter here are long."""

import numpy as np
import torch

from .entry import Case, ExtOpInfo, Wrong
from .operands import normal, ones
from .traits import Traits

ENTRIES = [
    ExtOpInfo(
        "linalg.matmul",
        traits=Traits("general", lambda A: (A, A.mT.contiguous()), tall=True, wide=True),
        ref=np.matmul,
        cases=[
            Case(normal(2, 1, 2, 3), normal(2, 3, 2)).small(),
            Case(normal(2, 3, 3), normal(2, 3, 3)).small(),
            Case(normal(3), normal(2, 3, 2)),
            Case(normal(2, 1, 2, 3), normal(3)),
            Case(normal(3), normal(3)),
            Case(normal(4, 3), normal(3, 5)),
            Case(normal(515, 3, 3), normal(515, 3, 3)),
            Case(normal(259, 2, 3).strided(), normal(259, 3, 4).strided()),
            Case(normal(4, 4), normal(131, 4, 2)),
            Case(normal(19, 1, 3, 2), normal(21, 2, 3)),
            Case(normal(3), normal(531, 3, 4)),
            Case(normal(531, 4, 3).strided(), normal(3)),
            Case(normal(35, 3, 40), normal(35, 40, 3)),
            Case(normal(0, 3, 3), normal(3, 2)),
            Case(normal(2, 3, 0), normal(2, 0, 4)),
            Case(normal(2, 33, 33), normal(33, 34)),
        ],
        errors=[
            Wrong(Case(ones(), ones(3)), "at least 1 dimension"),
            Wrong(Case(ones(2, 3), ones(2, 3)), "cannot be multiplied"),
            Wrong(Case(ones(2, 3, 3), ones(4)), "cannot be multiplied"),
            Wrong(Case(ones(2, 3, 3), ones(4, 3, 3)), "do not broadcast"),
            Wrong(Case(ones(2, 3, 3), ones(3, 3).to(torch.float64)), "same dtype"),
        ],
        # 16-bit floats and autocast are torch's, so the rules of the other ops do not apply.
        dtypes=(torch.float32, torch.float64, torch.complex64, torch.complex128),
    )
]
