"""What an op may declare about calls of torch that `enable` and `override` route to it.

An op that has the name and the arguments of one of ATen's is routed without any of this. Routing runs the
op's body as far as its first primitive. If the body raises before that, or the plan leaves that primitive
to ATen, torch keeps the call.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from .operator import Operator
from .primitive import Primitive

_Body = TypeVar("_Body", bound=Callable[..., Any])
Condition = Callable[..., bool]  # of an op's arguments

# Where `enable` replaces torch's kernel: above its derivative formula, so that ours is used; beneath it; or
# nowhere, because torch composes the op of others that are routed. `override` routes all three kinds.
Level = Literal["above autograd", "beneath autograd", "composed"]

SLOWER = "torch is as fast at this shape and batch"


class Declined(Exception):
    """Raised by an alias, before its first primitive, to leave the call to torch. It holds the reason."""


class DeclinedForValues(Declined):
    """Another call with the same shapes may be ours."""


class Failed(DeclinedForValues):
    def __init__(self) -> None:
        super().__init__("a matrix failed, or is not finite")


class Alias(NamedTuple):
    body: Callable[..., Any]
    level: Level
    widens: bool


aliases: dict[str, Alias] = {}
levels: dict[Operator, Level | None] = {}
exceptions: dict[Operator, tuple[str, Condition]] = {}
layouts: dict[Operator | Callable[..., Any], Condition] = {}
substitutes: dict[Primitive, Primitive] = {}


def alias(*names: str, level: Level = "composed", widens: bool = True) -> Callable[[_Body], _Body]:
    """Routes ATen's ops of these names ("svd", "linalg_norm.ord_str") to body(run, *their arguments).
    With `widens`, 16-bit matrices become float32 under autocast."""

    def declare(body: _Body) -> _Body:
        aliases.update(dict.fromkeys(names, Alias(body, level, widens)))
        return body

    return declare


def composed(*ops: Operator) -> None:
    """`enable` leaves these ops alone, because torch builds them from others that it routes."""
    levels.update(dict.fromkeys(ops, "composed"))


def unrouted(*ops: Operator) -> None:
    """These ops have no kernel of ours, so routing them would only cost time."""
    levels.update(dict.fromkeys(ops, None))


def left_to_torch(*ops: Operator, why: str, when: Condition) -> None:
    """Torch keeps the calls that meet the condition."""
    exceptions.update(dict.fromkeys(ops, (why, when)))


def column_major(*ops: Operator | Callable[..., Any], when: Condition = lambda *_: True) -> None:
    """Torch returns the matrices of these ops or aliases column by column, so routed calls do too."""
    layouts.update(dict.fromkeys(ops, when))


def substitute(primitive: Primitive, routed: Primitive) -> None:
    """Routed calls run another primitive in this one's place, whose derivatives are torch's."""
    substitutes[primitive] = routed
