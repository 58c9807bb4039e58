"""A graph while it is recorded: its inputs, its nodes, and the tensor that stands for each value."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch import private
from ..._dispatch.inspection import PLAIN_TYPES, has_tangent
from ..graph import Graph, Slot, encode, renumbered, tensors_in
from ..limits import Unsupported
from ..suspension import current, suspended
from . import layouts
from .places import users_line
from .stand_ins import StandIn, stand_in

_MOST_LISTED = 4096  # entries of a constant that the graph's text holds, or of a tensor that Python reads
BRANCHLESS = "use torch.where, torch.cond or torch_linalg_ext.while_loop"


@dataclass(eq=False)
class Session:
    """What a function's recorder shares with those of the loops in it."""

    device: torch.device
    modes: Callable[[Any], Any] = lambda _: contextlib.nullcontext()  # around the user's code
    lifts_constants: bool = False  # whether they become inputs, so that new values give the same graph
    ignores_grad_mode: bool = False  # it is off, but not by the function's own doing
    volatile: str = ""  # why no guard can vouch for the trace
    failure: Unsupported | None = None  # kept in case the function swallows it
    constants: dict[int, Tensor] = field(default_factory=dict)  # by id, the inputs that the trace has made
    tainted: set[Any] = field(default_factory=set)  # real storages into which an item has been written
    borrowed: set[Any] = field(default_factory=set)  # those that NumPy can change unseen
    undo: list[Callable[[], Any]] = field(default_factory=list)  # of the edits of the user's tensors
    has_opaque: bool = False  # whether a shared tensor has no values, under a transform or a tracer
    backwards: list[Any] = field(default_factory=list)  # of the autograd.Functions (control/custom.py)
    keeps_tensors: bool = False  # whether one of them holds a tensor whose edits torch would not check
    splits_cotangents: bool = False  # whether a derivative would call one that is not linear on each part

    def constant(self, x: Tensor) -> Tensor:
        self.constants[id(x)] = x
        return x


class Condition(NamedTuple):
    """Python has read a value that follows from shared tensors."""

    value: int
    end: int  # how many nodes had run
    expected: str
    place: str


class Draft:
    def __init__(self, session: Session, outer: "Draft | None" = None) -> None:
        super().__init__()
        self.session, self.device, self._outer = session, session.device, outer
        self.captured: list[Tensor] = []  # the inputs after the arguments
        self.conditions: list[Condition] = []
        self.level = (private.current_level() or 0) + 1  # a tensor of a lower one is a wrapper from outside
        self.outer_backward = private.current_backward()
        # A value's number is negative for an input, because more inputs may be found.
        self.slots: dict[int, Slot] = {}
        self._inputs: list[Tensor] = []
        self._nodes: list[list[Any]] = []
        self._places: list[str] = []
        self._values: dict[int, tuple[Tensor, int]] = {}  # by id
        self._replaced: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of a captured tensor with no values
        self._dependent: set[int] = set()  # the numbers of the values that follow from inputs
        self._outside: set[Any] = set()  # the storages of the real inputs
        self._count = 0
        self.may_copy = False  # whether the call under way gives a view or a copy, as strides allow
        self._forks: dict[int, bool] = {}  # as layouts.py takes them
        self._asked: list[tuple[int, str]] = []
        self._strides: dict[int, Sequence[int]] = {}

    # Inputs.

    def has_values(self, x: Tensor) -> bool:
        tainted = self.session.tainted
        return type(x) in PLAIN_TYPES and not (tainted and x.untyped_storage() in tainted)

    def is_plain(self, x: Tensor) -> bool:
        if type(x) not in PLAIN_TYPES or private.transform_level(x) != -1 or x.is_meta:
            return False
        if not (self.session.tainted or private.in_dual_level()):
            return True
        # Asking for a tangent makes a view, by a kernel that is switched off under a dispatch mode.
        with (
            private.no_dispatch_modes(),
            private.set_key_excluded(private.DispatchKey.ADInplaceOrView, False),
        ):
            return self.has_values(x) and not (private.in_dual_level() and has_tangent(x))

    def add_input(self, x: Tensor | Slot) -> Tensor:
        """A slot, or a tensor that is not plain, gets a stand-in."""
        if isinstance(x, Tensor) and (x.layout != torch.strided or x.is_nested):
            raise Unsupported("it uses a sparse or nested tensor", "make the tensor dense")
        slot = x if isinstance(x, Slot) else Slot.of(x)
        if isinstance(x, Tensor) and self.is_plain(x):
            own = x
            self._outside.add(x.untyped_storage())
        else:
            own = stand_in(slot, self.device)
            if isinstance(x, Tensor):
                self._replaced[id(x)] = x, own
                self.session.has_opaque |= self._outer is None
        self._inputs.append(own)
        number = -len(self._inputs)
        self._values[id(own)], self.slots[number] = (own, number), slot
        self._strides[number] = own.stride()
        self._dependent.add(number)
        return own

    def _argument(self, x: Tensor | Slot) -> Tensor:
        if isinstance(x, Slot) or not self.knows(x):
            return self.add_input(x)
        self.add_input(Slot.of(x))  # which stays unread: the guard checks that the two are one tensor
        return x

    def knows(self, x: Tensor) -> bool:
        return id(x) in self._values

    def own(self, x: Tensor) -> Tensor:
        """x, or what stands for it in the graph."""
        if self.session.borrowed and self.has_values(x) and x.untyped_storage() in self.session.borrowed:
            return self._lifted(x.clone())
        if id(x) in self._values:
            return x
        if id(x) in self._replaced:
            return self._replaced[id(x)][1]
        if type(x) is StandIn and not (self._outer and self._outer._can_see(x)):
            raise Unsupported(
                "it uses a tensor that has escaped from a loop or from an earlier trace", "return it instead"
            )
        own = self.add_input(x)
        self.captured.append(x)
        return own

    def replace(self, x: Tensor, own: Tensor) -> None:
        self._replaced[id(x)] = x, own

    def is_from_outside(self, x: Tensor) -> bool:
        """Whether it is a tensor of the user's, and not one that the function has made."""
        return self.is_input(x) and (self._outer.is_from_outside(x) if self._outer else self.has_values(x))

    def _can_see(self, x: Tensor) -> bool:
        return id(x) in self._values or bool(self._outer and self._outer._can_see(x))

    def _lifted(self, x: Tensor, is_fixed: bool = False) -> Tensor:
        """Records a constant."""
        is_input = x.numel() > _MOST_LISTED or (self.session.lifts_constants and x.dtype != torch.bool)
        if is_input and not is_fixed:
            self._add_node("aten.clone.default", [self.own(self.session.constant(x.clone()))], {}, x)
        else:
            self._add_node("tensor", (x.flatten().tolist(), x.shape, x.dtype), {}, x)
        return x

    # What Python reads.

    def read(self, x: Tensor) -> None:
        """Python is about to see x's values."""
        if not self.has_values(x := self.own(x)):
            raise Unsupported("Python reads a value that depends on the item or on a transform", BRANCHLESS)
        if (number := self._values[id(x)][1]) not in self._dependent:
            return
        if self._outer or x.numel() > _MOST_LISTED:
            self.session.volatile = (
                self.session.volatile or f"Python reads a tensor's values at {users_line()}"
            )
        elif not self.conditions or self.conditions[-1][:2] != (number, len(self._nodes)):
            self.conditions.append(Condition(number, len(self._nodes), repr(x.tolist()), users_line()))

    def expose(self, x: Tensor) -> None:
        """Code outside torch is about to get x's memory."""
        self.read(x)
        self.session.volatile = self.session.volatile or f"a tensor leaves torch at {users_line()}"
        if x.untyped_storage() not in self._outside and not any(y.requires_grad for y in self._sharing(x)):
            self.session.borrowed.add(x.untyped_storage())

    def read_strides(self, x: Tensor) -> None:
        self._asked.append((self._values[id(self.own(x))][1], users_line()))

    def _sharing(self, x: Tensor) -> list[Tensor]:
        storage = x.untyped_storage()
        return [
            y for y, _ in self._values.values() if type(y) in PLAIN_TYPES and y.untyped_storage() is storage
        ]

    # Nodes.

    def refuse(self, error: Unsupported) -> Unsupported:
        error.place = error.place or users_line()
        self.session.failure = self.session.failure or error
        return error

    def _add_node(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        reads: list[int] = []

        def number_of(x: Tensor) -> int:
            reads.append(self._values[id(x)][1])
            return reads[-1]

        outputs = tensors_in(result)
        node: list[Any] = [name, encode(args, number_of), {}]
        for key, x in kwargs.items():
            node[2][key] = encode(x, number_of)
        node += torch.is_grad_enabled() or self.session.ignores_grad_mode, len(outputs)
        node += [True] * (current.is_backward or private.current_backward() != self.outer_backward)
        self._nodes.append(node)
        self._places.append(users_line())
        is_dependent = not self._dependent.isdisjoint(reads)
        if is_dependent and outputs and self.knows(outputs[0]) and self.has_values(outputs[0]):  # an edit
            self._dependent.update(self._values[id(x)][1] for x in self._sharing(outputs[0]))
        for y in outputs:
            self._values[id(y)], self.slots[self._count] = (y, self._count), Slot(tuple(y.shape), y.dtype)
            self._strides[self._count] = y.stride()
            if is_dependent:
                self._dependent.add(self._count)
            self._count += 1

    # The whole.

    def number(self, value: int) -> int:
        return -1 - value if value < 0 else len(self._inputs) + value

    def graph(self, outputs: Sequence[Tensor]) -> Graph:
        return Graph(self.stored(outputs), self._places)

    def stored(self, outputs: Sequence[Tensor]) -> dict[str, Any]:
        if not all(isinstance(y, Tensor) for y in outputs):
            raise Unsupported("it must return tensors", "return only tensors")
        with suspended():
            returned = [self._values[id(self.own(y))][1] for y in outputs]
        return {
            "inputs": [encode(self.slots[-1 - i]) for i in range(len(self._inputs))],
            "nodes": [renumbered(node, self.number) for node in self._nodes],
            "outputs": [[self.number(value), *encode(self.slots[value])] for value in returned],
        }

    def contiguous_inputs(self, graph: Graph) -> dict[int, str]:
        """Of the finished graph, as in layouts.py."""
        if not (self._asked or (self._forks and graph.edits)):
            return {}
        values = sorted(self.slots, key=self.number)
        return layouts.contiguous_inputs(
            graph,
            [layouts.Layout(self.slots[value].shape, self._strides[value]) for value in values],
            self._forks,
            [(self.number(value), place) for value, place in self._asked],
            [(self.number(condition.value), condition.end) for condition in self.conditions],
        )

    @property
    def places(self) -> tuple[str, ...]:
        return tuple(self._places)

    def is_input(self, x: Tensor) -> bool:
        return self._values.get(id(x), (x, -1))[1] < 0 and private.transform_level(x) == -1

    def forget(self) -> None:
        """Lets go of the stand-ins, so that only those which the function has kept stay alive."""
        self._values, self._replaced, self._inputs = {}, {}, []

    def stand_ins(self) -> Iterator[tuple[Tensor, int]]:
        return ((x, self.number(value)) for x, value in self._values.values() if type(x) is StandIn)

    @property
    def is_nested(self) -> bool:
        return self._outer is not None
