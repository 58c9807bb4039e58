"""complex and polar, which build complex numbers from two real tensors."""

import numpy as np
import torch

from .entry import Case, ExtOpInfo, Wrong
from .operands import literal, normal, ones

_CASES = [
    Case(normal(2, 3), normal(2, 3)).small(),
    Case(normal(), normal(3)).small(),
    Case(literal([0, -2, 1]), normal(2, 1)).small(),  # a modulus of zero, and a negative one
    Case(normal(), normal()),
    Case(normal(3), normal()),
    Case(normal(0), normal(0)),
    Case(normal(2, 1), normal(0)),
    Case(normal(37), normal(37)),
    Case(normal(5, 7).strided(), normal(3, 1, 7).strided()),
]


def _errors(first: str, second: str) -> list[Wrong]:
    return [
        Wrong(Case(ones(3).to(torch.int64), ones(3).to(torch.int64)), first),
        Wrong(Case(ones(3).to(torch.complex64), ones(3).to(torch.complex64)), first),
        Wrong(Case(ones(3), ones(3).to(torch.float64)), second),
        Wrong(Case(ones(3), ones(4)), second),
    ]


ENTRIES = [
    ExtOpInfo(
        "complex",
        ref=lambda real, imag: real + 1j * imag,
        cases=_CASES,
        errors=_errors("real", "imag"),
        dtypes=(torch.float32, torch.float64),
    ),
    ExtOpInfo(
        "polar",
        ref=lambda modulus, angle: modulus * np.exp(1j * angle),
        cases=_CASES,
        errors=_errors("abs", "angle"),
        dtypes=(torch.float32, torch.float64),
    ),
]
