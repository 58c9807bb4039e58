"""The ops that a function calls on one item, as JSON values. It can be run again, and so differentiated.

    {"inputs": [[shape, dtype], ...], "nodes": [[op, args, kwargs, records grad, outputs], ...],
     "outputs": [[value, shape, dtype], ...]}

Values are numbered: the inputs, then each node's outputs. An argument is a JSON value, or one of
{"value": number}, {"complex": [re, im]}, {"torch": name of a dtype or layout} and {"device": null}.
The op "tensor" is a constant, whose arguments are its entries, shape and dtype. A node that was recorded
in a backward pass has one more entry, true. The ops of control/ hold graphs of their own, as text.
"""

import collections
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.primitive import NAMESPACE
from .limits import Unsupported
from .suspension import current

HALVES = (torch.float16, torch.bfloat16)
# How torch checks arguments, and the answer that a graph counts on.
CHECKS = {"aten._is_all_true.default": True, "aten._is_any_true.default": False}

_PLAIN = frozenset((type(None), bool, int, float, str))
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
# Their outputs do not depend on the values of their operands, as far as autograd knows.
_GRADIENT_STOPS = ("detach", "zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones")

# For the ops that torch.vmap cannot batch as they are: what to call under it instead.
under_vmap: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._conj_physical.default: lambda x: x.conj().clone(),
}


class Slot(NamedTuple):
    """An input or output of one item."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor) -> "Slot":
        return Slot(tuple(map(int, x.shape)), x.dtype)

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


def word_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of the real numbers in which a program holds an entry."""
    return torch.float32 if dtype in HALVES else dtype.to_real()


def map_tensors(function: Callable[[Tensor], Any], x: Any) -> Any:
    if (kind := type(x)) is tuple or kind is list:
        return kind([y if type(y) in _PLAIN else map_tensors(function, y) for y in x])
    if kind is dict:
        return {key: map_tensors(function, y) for key, y in x.items()} if x else {}
    return function(x) if isinstance(x, Tensor) else x


def tensors_in(x: Any) -> list[Tensor]:
    if isinstance(x, Tensor):
        return [x]
    found = []
    for y in x if isinstance(x, (list, tuple)) else x.values() if isinstance(x, dict) else ():
        if type(y) not in _PLAIN:
            found += [y] if isinstance(y, Tensor) else tensors_in(y)
    return found


@functools.cache
def is_view(op: Any) -> bool:
    return bool(op.is_view) or private.op_name(op)[0] in _UNMARKED_VIEWS


def encode(x: Any, number_of: Callable[[Tensor], int] = id) -> Any:
    if isinstance(x, (list, tuple)):
        return [y if type(y) in _PLAIN else encode(y, number_of) for y in x]
    if isinstance(x, Tensor):
        return {"value": number_of(x)}
    if x is None or isinstance(x, (int, float, str)):
        return x
    if isinstance(x, complex):
        return {"complex": [x.real, x.imag]}
    if isinstance(x, _NAMED):
        return {"torch": str(x).removeprefix("torch.")}
    if isinstance(x, torch.device):
        return {"device": None}
    raise Unsupported(f"an argument of type {type(x).__name__} is not supported")


def _decode(x: Any, values: Sequence[Any], device: torch.device | None) -> Any:
    if type(x) is list:
        return [_decode(y, values, device) for y in x]
    if type(x) is not dict:
        return x
    ((kind, content),) = x.items()
    if kind == "value" and 0 <= content < len(values):
        return values[content]
    if kind == "torch" and isinstance(vars(torch).get(content), _NAMED):
        return getattr(torch, content)
    if kind in ("complex", "device"):
        return complex(*content) if kind == "complex" else device
    raise ValueError(f"{x} is not an argument")


def renumbered(node: Sequence[Any], number_of: Callable[[int], int]) -> list[Any]:
    def changed(x: Any) -> Any:
        if type(x) is dict and "value" in x:
            return {"value": number_of(x["value"])}
        return list(map(changed, x)) if type(x) is list else x

    name, args, kwargs, *rest = node
    return [
        name,
        args if name == "tensor" else changed(args),
        {k: changed(x) for k, x in kwargs.items()} if kwargs else {},
        *rest,
    ]


@functools.cache
def _op_named(name: str) -> Any:
    namespace, packet, overload = name.split(".")
    if namespace not in ("aten", NAMESPACE) or packet == "from_file":
        raise ValueError(f"{name} is not an op that a program may call")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def _slot(shape: Any, dtype: Any) -> Slot:
    slot = Slot(tuple(shape), _decode(dtype, (), None))
    if not isinstance(slot.dtype, torch.dtype) or any(type(size) is not int or size < 0 for size in shape):
        raise ValueError(f"{shape} and {dtype} are not a shape and a dtype")
    return slot


class Node(NamedTuple):
    op: Any  # None for a constant
    reads: list[int]
    makes: range


class Graph:
    def __init__(self, stored: dict[str, Any], places: Sequence[str] = ()) -> None:
        """Raises if a node calls an unknown op or reads a value that does not exist yet.

        `places` has the user's line of each node. They are not stored."""
        self.stored, self.places = stored, places or [""] * len(stored["nodes"])
        self.slots: Sequence[Slot] = ()  # of every value, once known
        self.inputs = [_slot(*entry) for entry in stored["inputs"]]
        self.outputs = [_slot(*entry[1:]) for entry in stored["outputs"]]
        self.returned: list[int] = [entry[0] for entry in stored["outputs"]]
        self.nodes: list[Node] = []
        self.owners = owners = list(range(len(self.inputs)))  # for each value, the one whose memory it shares
        self.edits: dict[int, int] = {}  # for each of those that is edited in place, the last node that does
        for entry in stored["nodes"]:
            name, args, kwargs, _, count = entry[:5]
            op, reads = None if name == "tensor" else _op_named(name), list[int]()
            renumbered(entry, lambda value: reads.append(value) or value)  # type: ignore[func-returns-value]  # noqa: B023
            _decode([args, list(kwargs.values())], owners, None)
            if op and private.mutates(op):
                self.edits[owners[reads[0]]] = len(self.nodes)
            self.nodes.append(Node(op, reads, range(len(owners), len(owners) + count)))
            owners += (
                [owners[reads[0]]] * count
                if op and (is_view(op) or private.mutates(op))
                else self.nodes[-1].makes
            )
        if not self.inputs or not all(0 <= value < len(owners) for value in self.returned):
            raise ValueError("an input or an output is missing")

    def run(
        self,
        inputs: Sequence[Tensor],
        *,
        mapped: bool = False,
        watch: Callable[[int, list[Tensor]], None] | None = None,
        device: torch.device | None = None,
    ) -> list[Tensor]:
        """`mapped` says that this runs under torch.vmap. `watch` sees each node's index and outputs.
        An error gets the attributes `place` and `node`."""
        values, device, outer = list(inputs), device or inputs[0].device, (current.place, current.is_backward)
        like: Any = None
        if mapped and self.edits:  # a number that has every level of torch.vmap that an input has
            like = sum(x.new_zeros((), dtype=torch.uint8, device=device) for x in inputs)
        try:
            for index, (name, args, kwargs, records_grad, count, *is_backward) in enumerate(
                self.stored["nodes"]
            ):
                current.place = self.places[index] or outer[0]
                current.is_backward = outer[1] or bool(is_backward)
                args = _decode(args, values, device)
                kwargs = {key: _decode(x, values, device) for key, x in kwargs.items()}
                with torch.set_grad_enabled(records_grad and torch.is_grad_enabled()):
                    result = _call(name, args, kwargs, device, mapped)
                for y in tensors_in(result)[:count]:
                    is_edited = len(values) in self.edits
                    values.append(_editable(y, name, like) if is_edited else y)
                if watch:
                    watch(index, values[self.nodes[index].makes.start :])
        except Exception as error:
            vars(error).update(place=getattr(error, "place", "") or current.place, node=index)
            raise
        finally:
            current.place, current.is_backward = outer
        return [values[value] for value in self.returned]

    @property
    def edits_inputs(self) -> bool:
        return any(value < len(self.inputs) for value in self.edits)

    @functools.cached_property
    def sources(self) -> list[set[int]]:
        """For each output, the inputs that its gradient may reach."""
        every = (self.source_bits[value] for value in self.returned)
        return [{i for i in range(len(self.inputs)) if bits >> i & 1} for bits in every]

    @functools.cached_property
    def source_bits(self) -> list[int]:
        """The same for each value, with a bit for each input."""
        found = [1 << i for i in range(len(self.inputs))] + [0] * (len(self.owners) - len(self.inputs))
        edited = collections.defaultdict[int, int](int)
        for (op, reads, makes), entry in zip(self.nodes, self.stored["nodes"], strict=True):
            bits = 0
            for value in reads:
                bits |= found[value] | edited[self.owners[value]]
            if op and private.mutates(op):
                edited[self.owners[reads[0]]] |= bits
            if op and private.op_name(op)[0] not in _GRADIENT_STOPS and (entry[3] or is_view(op)):
                found[makes.start : makes.stop] = [bits] * len(makes)
        return [bits | edited[owner] for bits, owner in zip(found, self.owners, strict=True)]

    def shared_values(self, inputs: Sequence[bool]) -> set[int]:
        """Those that no item affects, given which inputs are such."""
        owners = {i for i, is_shared in enumerate(inputs) if not is_shared}
        while True:
            before = len(owners)
            for _, reads, makes in self.nodes:
                if any(self.owners[value] in owners for value in reads):
                    owners.update(self.owners[value] for value in makes)
            if len(owners) == before or not self.edits:
                return {value for value, owner in enumerate(self.owners) if owner not in owners}

    def part(
        self, indices: Sequence[int], given: Sequence[int], returned: Sequence[int], slots: Any
    ) -> "Graph":
        """Some of the nodes, as a function of some values. `slots` describes those and the returned ones."""
        made = (value for index in indices for value in self.nodes[index].makes)
        numbers = {value: number for number, value in enumerate([*given, *made])}
        stored = {
            "inputs": [encode(slots[value]) for value in given],
            "nodes": [renumbered(self.stored["nodes"][index], numbers.__getitem__) for index in indices],
            "outputs": [[numbers[value], *encode(slots[value])] for value in returned],
        }
        return Graph(stored, [self.places[index] for index in indices])

    def needed_for(
        self, values: Sequence[int], end: int, stops: Any = (), also: Sequence[int] = ()
    ) -> list[int]:
        """The nodes before `end` that compute these values from the inputs and `stops`, and the nodes
        `also`."""
        wanted, forced, found = set(values), set(also), []
        touched = {self.owners[value] for value in values if value not in stops}
        for index in reversed(range(end)):
            op, reads, makes = self.nodes[index]
            edits = op and private.mutates(op) and self.owners[reads[0]] in touched
            if edits or index in forced or any(value in wanted and value not in stops for value in makes):
                found.append(index)
                wanted.update(reads)
                touched.update(self.owners[value] for value in reads if value not in stops)
        return found[::-1]


def _editable(y: Tensor, name: str, like: Tensor | None) -> Tensor:
    """With the strides that its views count on (capture/layouts.py); under torch.vmap, one for each item."""
    has_own_strides = "empty_strided" in name
    if like is None:
        return y if has_own_strides else y.contiguous()
    if has_own_strides:
        return like.new_empty_strided(y.shape, y.stride(), dtype=y.dtype)
    return like.new_empty(y.shape, dtype=y.dtype).copy_(y)


def _call(name: str, args: list[Any], kwargs: dict[str, Any], device: torch.device, mapped: bool) -> Any:
    if name == "tensor":
        return torch.tensor(args[0], dtype=args[2], device=device).reshape(args[1])
    if name in ("aten.view.default", "aten._unsafe_view.default"):
        return args[0].reshape(args[1])  # strides may differ from those of the trace
    if name == "aten.view_as_real.default":
        args = [args[0].resolve_conj()]  # and so may the conjugate bit
    if name.startswith("aten._assert_async"):  # which torch.vmap cannot batch
        name, args = "aten._is_all_true.default", [args[0] != 0]
    op = _op_named(name)
    if name in CHECKS:
        if bool(verdict := op(*args)) != CHECKS[name]:
            raise ValueError("a check of arguments inside the function fails")
        return verdict
    return (under_vmap.get(op, op) if mapped else op)(*args, **kwargs)


def text_of(stored: Any) -> str:
    return json.dumps(stored, separators=(",", ":"), check_circular=False)


_Parsed = TypeVar("_Parsed")


class Texts(Generic[_Parsed]):
    """The objects that texts stand for. One that was made here is kept, since it knows the user's lines."""

    def __init__(self, parse: Callable[[Any], _Parsed], most: int = 256) -> None:
        self._parse, self._most = parse, most
        self._kept: dict[str, _Parsed] = {}

    def __getitem__(self, text: str) -> _Parsed:
        found = self._kept.get(text)
        if found is None:
            try:
                found = self._parse(json.loads(text))
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise RuntimeError(f"fuse: the stored program is not valid: {error!r}") from error
            self[text] = found
        return found

    def get(self, text: str) -> _Parsed | None:
        return self._kept.get(text)

    def __setitem__(self, text: str, parsed: _Parsed) -> None:
        self._kept.pop(text, None)
        self._kept[text] = parsed
        for old in list(self._kept)[: -self._most] if len(self._kept) > self._most else ():
            self._kept.pop(old, None)
