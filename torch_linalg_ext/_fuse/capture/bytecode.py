"""What a piece of code can read, as far as its instructions show."""

import dis
import functools
import types
from collections.abc import Sequence
from typing import NamedTuple

# With these, code reaches attributes that it does not name.
_REFLECTIVE = frozenset(
    ("vars", "dir", "__dict__", "__getattribute__", "__setattr__", "attrgetter", "methodcaller", "format_map")
)
_BY_NAME = frozenset(("getattr", "hasattr", "setattr", "delattr"))
_HANDLERS = frozenset(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"))
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Reading(NamedTuple):
    variables: tuple[str, ...]  # global ones
    attributes: frozenset[str]
    imports: tuple[str, ...]
    is_reflective: bool
    compares: bool  # whether it may ask if two objects are the same
    handles_errors: bool


def _is_plain_load(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith("LOAD_") and instruction.opname not in _ATTRIBUTES


def _names_its_attribute(following: Sequence[dis.Instruction]) -> bool:
    """Whether the instructions after `getattr` are `(a.b.c, "name")` or `(a.b.c, "name", default)`."""
    rest = [x for x in following if x.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    if not rest or not _is_plain_load(rest[0]) or isinstance(rest[0].argval, tuple):
        return False
    place = next((i for i, x in enumerate(rest[1:], 1) if x.opname != "LOAD_ATTR"), len(rest))
    name, *after = rest[place : place + 3] or [rest[0]]
    if name.opname != "LOAD_CONST" or not isinstance(name.argval, str) or not after:
        return False
    call = after[-1] if _is_plain_load(after[0]) else after[0]
    return call.opname in ("PRECALL", "CALL", "CALL_FUNCTION") and call.arg == 2 + (call is not after[0])


@functools.lru_cache(4096)
def reading_of(code: types.CodeType) -> Reading:
    instructions = list(dis.get_instructions(code))
    variables, attributes, imports = dict[str, None](), set[str](), []
    is_reflective = compares = False
    for place, instruction in enumerate(instructions):
        name, argument = instruction.opname, instruction.argval
        if name.endswith(("_GLOBAL", "_NAME")) and name != "IMPORT_NAME":
            variables[argument] = None
            is_reflective |= argument in _BY_NAME and not _names_its_attribute(
                instructions[place + 1 : place + 12]
            )
        elif name == "IMPORT_NAME":
            imports.append("." * instructions[place - 2].argval + argument)
        elif instruction.opcode in dis.hasname or (name == "LOAD_CONST" and isinstance(argument, str)):
            attributes.add(argument)
            is_reflective |= (
                name == "LOAD_CONST" and "{" in argument and "." in argument and "format" in code.co_names
            )
        is_reflective |= name == "MATCH_CLASS"
        compares |= (
            name in ("IS_OP", "CONTAINS_OP", "COMPARE_OP") and instructions[place - 1].opname != "LOAD_CONST"
        )
    is_reflective |= not _REFLECTIVE.isdisjoint(code.co_names)
    handles_errors = (
        any(x.opname in _HANDLERS for x in instructions) and not code.co_flags & 0x20
    )  # a generator
    return Reading(
        tuple(variables), frozenset(attributes), tuple(imports), is_reflective, compares, handles_errors
    )
