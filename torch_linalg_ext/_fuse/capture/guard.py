"""A guard: a generated function that checks a trace's surroundings, and fetches the tensors that it uses."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .kinds import same_value
from .paths import Path

# Given a call's roots, it returns the tensors, or else the number of the first check that fails.
Guard = Callable[[Sequence[Any]], tuple[Any, ...] | int]


def _same_values(now: Any, before: Sequence[Any]) -> bool:
    return len(now) == len(before) and (
        all(map(operator.is_, now, before)) or all(map(same_value, now, before))
    )


class GuardWriter:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, Any] = {"same": same_value, "same_values": _same_values, "torch": torch}
        self._constants: dict[int, str] = {}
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

    def compiled(self, returned: Sequence[str]) -> Guard:
        body = "".join(f"  {line}\n" for line in self._lines)
        names = dict(self._names)
        ending = f"  return ({''.join(f'{x}, ' for x in returned)})\n except Exception:\n  return 0"
        exec(f"def guard(roots):\n try:\n{body}{ending}", names)
        return names["guard"]
