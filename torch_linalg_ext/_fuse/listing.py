"""A program as text, for a user who wants to see what runs."""

from collections.abc import Iterator, Sequence

from .assembly import Assembled, Instruction, Port
from .graph import Slot
from .program import Program


def _registers(numbers: Sequence[int], constants: dict[int, float]) -> str:
    return " ".join(f"{constants[x]:g}" if x in constants else f"r{x}" for x in numbers)


def _lines(instruction: Instruction, constants: dict[int, float]) -> Iterator[str]:
    name, results, operands, detail = instruction
    if name == "call":
        shapes = ", ".join("x".join(map(str, x[0])) or "()" for x in detail.inputs if x)
        name = f"kernel {detail.kernel}[{shapes}]"
    if name != "products":
        yield f"{_registers(results, constants)} = {name} {_registers(operands, constants)}"
        return
    rows, cols = detail
    sign, factors = "+" if constants[operands[0]] > 0 else "-", operands[1 + len(results) :]
    for place, (result, addend) in enumerate(zip(results, operands[1:], strict=False)):
        left, right = (
            _registers(factors[i :: rows + cols], constants) for i in (place // cols, rows + place % cols)
        )
        start = (
            "" if constants.get(addend) == 0 and sign == "+" else f"{_registers([addend], constants)} {sign} "
        )
        yield f"{'| ' if place else ''}r{result} = {start}dot({left}; {right})"


def _ports(kind: str, ports: Sequence[Port], slots: Sequence[Slot]) -> Iterator[str]:
    for position, (port, (shape, dtype)) in enumerate(zip(ports, slots, strict=True)):
        yield f"{kind} {position}: {str(dtype).removeprefix('torch.')}{list(shape)} from r{port.first}"


def listing(program: Program, tape: Assembled) -> str:
    calls = sum(instruction.name == "call" for instruction in (*tape.setup, *tape.body))
    lines = [
        f"{program.name}: {len(program.graph.stored['nodes'])} ops as {len(tape.setup) + len(tape.body)} "
        f"instructions ({calls} kernels) on {tape.registers} float{64 if tape.wide else 32} registers",
        *_ports("input", tape.inputs, program.inputs),
        *_ports("output", tape.outputs, program.outputs),
    ]
    for title, code in (("once:", tape.setup), ("for each item:", tape.body)):
        lines += (
            [title, *(f"  {line}" for one in code for line in _lines(one, tape.constants))] if code else []
        )
    if tape.has_status:
        lines.append(f"eager mode raises, warns or takes over where r{tape.status} is not zero")
    return "\n".join(lines)
