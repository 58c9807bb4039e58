"""The typed form as text, for a user who wants to see what runs."""

import linecache
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .nodes import TRUE, Access
from .statements import Form, Statement, walk


def _dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class _Listing:
    def __init__(self, form: Form) -> None:
        self._form, self._place = form, ""
        self._others = [*form.buffers("table"), *form.buffers("scratch")]

    def values(self, values: Iterable[int | None]) -> str:
        return " ".join(map(self._value, values))

    def _value(self, x: int | None) -> str:
        form = self._form
        if x in form.words:
            return "input{}[{}]".format(*form.words[x])
        if x in form.constants:
            return f"{form.constants[x]:g}" if form.dtypes[x].is_floating_point else str(form.constants[x])
        return "_" if x is None else f"v{x}"

    def _word(self, access: Access, index: int) -> str:
        buffer, offset, scale, _ = access
        number = self._others.index(buffer) if buffer.position < 0 else buffer.position
        moving = "" if self._form.constants.get(index) == 0 else f" + {scale} * {self._value(index)}"
        return f"{buffer.kind}{number}[{offset}{moving}]"

    def lines(self, statements: Sequence[Statement], indent: str) -> Iterator[str]:
        for statement in statements:
            if statement.place != self._place and statement.place:
                file, _, line = statement.place.rpartition(":")
                yield f"{indent}# {statement.place}: {linecache.getline(file, int(line)).strip()}"
            self._place = statement.place
            if statement.op == "loop":
                yield from self._loop(statement.detail, indent)
            else:
                yield indent + self._line(statement)

    def _loop(self, loop: Any, indent: str) -> Iterator[str]:
        if loop.carried:
            yield f"{indent}{self.values(loop.carried)} = {self.values(loop.firsts)}"
        condition = "" if loop.enter == TRUE else f", if {self._value(loop.enter)}"
        yield f"{indent}for v{loop.step} below {loop.length}{condition}:"
        yield from self.lines(loop.body, indent + "  ")
        if loop.carried:
            yield f"{indent}  {self.values(loop.carried)} = {self.values(loop.nexts)}"
        if loop.again != TRUE:
            yield f"{indent}  stop unless {self._value(loop.again)}"

    def _line(self, statement: Statement) -> str:
        op, results, operands, detail, _ = statement
        if op == "clear":
            return f"clear scratch{self._others.index(detail.buffer)}"
        if op in ("store", "add_to"):
            sign = "=" if op == "store" else "+="
            return f"{self._word(detail, operands[0])} {sign} {self._value(operands[1])}"
        if op == "call":
            shapes = ", ".join("x".join(map(str, x[0])) or "()" for x in detail.inputs if x)
            return f"{self.values(results)} = kernel {detail.kernel}[{shapes}] {self.values(operands)}"
        half, made = len(operands) // 2, f"{self.values(results)}: {_dtype(self._form.dtypes[results[0]])}"
        if op == "dot":
            return f"{made} = dot({self.values(operands[:half])}; {self.values(operands[half:])})"
        return (
            f"{made} = {self._word(detail, operands[0]) if op == 'load' else f'{op} {self.values(operands)}'}"
        )


def listing(name: str, form: Form) -> str:
    text, statements = _Listing(form), list(walk([*form.setup, *form.body]))
    calls, loops = (sum(x.op == op for x in statements) for op in ("call", "loop"))
    lines = [f"{name}: {len(statements)} statements ({calls} kernels, {loops} loops)"]
    for position, ((shape, dtype), shared) in enumerate(zip(form.inputs, form.shared, strict=True)):
        lines.append(f"input{position}: {_dtype(dtype)}{list(shape)}{', shared' * shared}")
    for title, code in (("once:", form.setup), ("for each item:", form.body)):
        lines += [title, *_Listing(form).lines(code, "  ")] if code else []
    for position, ((shape, dtype), _, words, is_summed) in enumerate(form.outputs):
        content = f" = {text.values(words)}" if words else ""
        lines.append(f"output{position}: {_dtype(dtype)}{list(shape)}{', summed' * is_summed}{content}")
    actions = {"redo": "eager mode raises or takes over", "warn": "it warns", "raise": "it raises"}
    lines += [f"{actions[signal.kind]} where {text.values([x])}" for signal, x in form.signals.items()]
    return "\n".join(lines)
