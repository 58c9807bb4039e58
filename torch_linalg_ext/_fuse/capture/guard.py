"""A guard: a generated function that checks a trace's surroundings, and fetches the tensors that it uses."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch import private
from ..._dispatch.inspection import PLAIN_TYPES
from .kinds import same_value
from .paths import Path

# Given a call's roots, it returns the tensors, or else the number of the first check that fails.
Guard = Callable[[Sequence[Any]], tuple[Any, ...] | int]


def _same_values(now: Any, before: Sequence[Any]) -> bool:
    return len(now) == len(before) and (
        all(map(operator.is_, now, before)) or all(map(same_value, now, before))
    )


def _has_keys(entries: dict[str, Any], keys: list[str], seen: list[int]) -> bool:
    version = private.dict_version(entries)
    if [*entries] != keys:
        return False
    seen[0] = version
    return True


class GuardWriter:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, Any] = {"same": same_value, "same_values": _same_values, "torch": torch}
        self._constants: dict[int, str] = {}
        self._tensors: dict[str, Tensor] = {}  # the plain ones, by their variables
        self._of_tensors: list[str] = []  # their checks, which one call of torch's usually spares
        self.subjects: list[Path] = [Path.fixed(None, "what it reads")]  # of each check

    def constant(self, x: Any) -> str:
        if id(x) not in self._constants:
            self._constants[id(x)] = f"c{len(self._constants)}"
            self._names[self._constants[id(x)]] = x
        return self._constants[id(x)]

    def variable(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        self._lines.append(f"v{len(self._lines)} = {expression}")
        return f"v{len(self._lines) - 1}"

    def require(self, condition: str, subject: Path) -> None:
        self._lines.append(f"if not ({condition}): return {len(self.subjects)}")
        self.subjects.append(subject)

    def require_value(self, expression: str, value: Any, subject: Path) -> None:
        name = self.constant(value)
        is_unique = value is None or isinstance(value, (bool, torch.dtype))
        self.require(
            f"{expression} is {name}" + ("" if is_unique else f" or same({expression}, {name})"), subject
        )

    def require_keys(self, source: str, entries: dict[str, Any], subject: Path) -> None:
        """Of a dict. They are compared only if it has changed since they last were."""
        version, has_keys, seen = map(self.constant, (private.dict_version, _has_keys, [-1]))
        keys = self.constant([*entries])
        self.require(f"{version}({source}) == {seen}[0] or {has_keys}({source}, {keys}, {seen})", subject)

    def require_like(self, source: str, x: Tensor, subject: Path) -> None:
        """A tensor of the same type, shape and dtype."""
        condition = f"type({source}) is {self.constant(type(x))}"
        is_dense = x.layout == torch.strided and not x.is_nested
        if is_dense:
            shape, dtype = self.constant(tuple(map(int, x.shape))), self.constant(x.dtype)
            condition += f" and {source}.shape == {shape} and {source}.dtype is {dtype}"
        self.require(condition, subject)
        if is_dense and type(x) in PLAIN_TYPES and private.transform_level(x) == -1:
            self._tensors[source] = x
            self._of_tensors.append(self._lines.pop())

    def compiled(self, returned: Sequence[str]) -> Guard:
        lines, names = self._lines, dict(self._names)
        if self._tensors:
            names["are_alike"] = private.tensor_check(list(self._tensors.values()))
            lines = [
                *lines,
                f"if not are_alike({', '.join(self._tensors)}):",
                *(f" {x}" for x in self._of_tensors),
            ]
        body = "".join(f"  {line}\n" for line in lines)
        ending = f"  return ({''.join(f'{x}, ' for x in returned)})\n except Exception:\n  return 0"
        exec(f"def guard(roots):\n try:\n{body}{ending}", names)
        return names["guard"]
