"""Constants and elementwise ops as C++, in the terms of csrc/cuda/fused.h."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..form.nodes import BOOL, DOUBLE, FLOAT, INT

TYPES = {
    **{FLOAT: "float", DOUBLE: "double", BOOL: "bool", INT: "int64_t", torch.int32: "int32_t"},
    **{torch.int16: "int16_t", torch.int8: "int8_t", torch.uint8: "uint8_t"},
}

_OF_ALL = {
    **{name: f"{name}({{0}}, {{1}})" for name in ("add", "sub", "mul")},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"},
    **{"max": "larger({0}, {1})", "min": "smaller({0}, {1})", "select": "{0} ? {1} : {2}"},
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"},
}
_OF_TRUTHS = _OF_ALL | {"not": "!{0}", "and": "{0} && {1}", "or": "{0} || {1}"}
_OF_INTEGERS = _OF_ALL | {
    **{"not": "~{0}", "neg": "0 - uint64_t({0})", "abs": "{0} < 0 ? 0 - uint64_t({0}) : {0}"},
    **{
        "div": "quotient({0}, {1})",
        "fmod": "rest({0}, {1})",
        "shl": "uint64_t({0}) << {1}",
        "shr": "{0} >> {1}",
    },
}
_OF_REALS = _OF_ALL | {
    **{"neg": "-{0}", "abs": "fabs({0})", "div": "{0} / {1}"},
    **{"round_half": "tle::rounded_to_half({0})", "round_bfloat": "tle::rounded_to_bfloat({0})"},
}


def literal(value: Any, dtype: torch.dtype) -> str:
    if dtype is BOOL:
        return str(value).lower()
    if not dtype.is_floating_point:
        return f"{TYPES[dtype]}({value if value > -(2**63) else f'{value % 2**64}ull'})"
    if not math.isfinite(value):
        special = f"tle::Limits<{TYPES[dtype]}>::{'nan' if math.isnan(value) else 'infinity'}"
        return f"(-{special})" if value < 0 else special
    text = f"{value!r}" if dtype is DOUBLE else f"{float(f'{value:.9g}')!r}f"  # nine digits tell floats apart
    return f"({text})" if text.startswith("-") else text


def elementwise(op: str, operands: Sequence[str], dtype: torch.dtype, result: torch.dtype) -> str:
    """Given the dtype of the last operand. Any op that the tables lack is a function of the C library's."""
    if op == "convert":
        is_narrow = dtype.is_floating_point and not result.is_floating_point and result.itemsize < 4
        return f"{TYPES[result]}({f'int64_t({operands[0]})' if is_narrow else operands[0]})"
    table = _OF_TRUTHS if dtype is BOOL else _OF_REALS if dtype.is_floating_point else _OF_INTEGERS
    return table[op].format(*operands) if op in table else f"{op}({', '.join(operands)})"


def dot(operands: Sequence[str], dtype: torch.dtype, rounds: bool) -> str:
    text, half = literal(0.0, dtype), len(operands) // 2
    for x, y in zip(operands[:half], operands[half:], strict=True):
        text = f"add({text}, mul({x}, {y}))" if rounds else f"mad({x}, {y}, {text})"
    return text
