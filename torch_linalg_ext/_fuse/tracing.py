"""Runs a function once, on stand-ins for one item, to get its graph."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path as File
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.inspection import PLAIN_TYPES
from .closure import Path, Surroundings
from .graph import Graph, Slot, encode
from .limits import MOST_OPS, Unsupported
from .lowering import Lowering, is_about_shapes, map_tensors, tensors_in
from .memory import stand_in
from .program import Lowered
from .routes import WithOurOps

_LIBRARIES = tuple(f"{File(path).parent}/" for path in (torch.__file__, File(__file__).parent))

# These read values without a call that a dispatch mode would see.
_READERS = (
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.data_ptr,
    Tensor.__deepcopy__,
)
_BUILDERS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
# What these do would be missing from the graph.
_AUTOGRAD = (Tensor.requires_grad_, Tensor.register_hook, Tensor.backward, Tensor.data.__set__)  # type: ignore[attr-defined]


class Captured(NamedTuple):
    """A tensor that the function closes over."""

    paths: list[Path]
    slot: Slot


class Traced(NamedTuple):
    graph: Graph
    lowered: Lowered
    captured: list[Captured]
    structure: Any  # of the outputs


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    is_users = frame and "concurrent" not in frame.f_globals.get("__name__", "")
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame and is_users else ""


class _Recorder(Lowering):
    """Lowers as it records, so that what cannot be fused is met at the user's own line."""

    def __init__(self, surroundings: Surroundings) -> None:
        super().__init__()
        self.surroundings = surroundings
        self.inputs: list[Tensor] = []
        self.nodes: list[list[Any]] = []
        self.captured: list[Captured] = []
        self.failure: Unsupported | None = None  # kept in case the function swallows it
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of a captured tensor
        # By id, each tensor's place: an input's is negative, because more inputs may be found.
        self._values: dict[int, tuple[Tensor, int]] = {}
        self._count = 0

    def add_input(self, slot: Slot) -> Tensor:
        with private.no_dispatch_modes():
            x = stand_in(*slot)
            self.memory.add_input(x)
        self.inputs.append(x)
        self._values[id(x)] = x, -len(self.inputs)
        return x

    def capture(self, x: Tensor) -> Tensor:
        if id(x) not in self._stand_ins:
            if x.layout != torch.strided or x.is_nested:
                raise Unsupported("it closes over a sparse or nested tensor")
            slot = Slot(tuple(map(int, x.shape)), x.dtype)
            self._stand_ins[id(x)] = x, self.add_input(slot)
            self.captured.append(Captured(self.surroundings.tensors.get(id(x)) or [Path(x, ())], slot))
        return self._stand_ins[id(x)][1]

    def own(self, x: Tensor) -> Tensor:
        if id(x) in self._values:
            return x
        if id(x) not in self.surroundings.tensors and (type(x) not in PLAIN_TYPES or self.memory.holds(x)):
            raise Unsupported("it uses a tensor whose origin the trace did not see")
        return self.capture(x)

    def place_of(self, x: Tensor) -> int:
        return self._values[id(x)][1]

    def refuse(self, error: Unsupported) -> Unsupported:
        error.place = error.place or _users_line()
        self.failure = self.failure or error
        return error

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.enclosing:
            return super().__torch_dispatch__(op, types, args, kwargs)
        try:
            return self._record(op, types, args, kwargs or {})
        except Unsupported as error:
            raise self.refuse(error) from None

    def _record(self, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_about_shapes(args, kwargs):
            return op(*args, **kwargs)
        if not private.is_forward_grad_enabled():
            raise Unsupported(f"{op} runs in a custom autograd.Function or in inference mode")
        if len(self.nodes) >= MOST_OPS:
            raise Unsupported(f"it calls more than {MOST_OPS:,} ops")
        if op is torch.ops.aten.lift_fresh.default:
            x = super().__torch_dispatch__(op, types, args, kwargs)
            name, args, result = "tensor", (x.flatten().tolist(), x.shape, x.dtype), x
        else:
            args, kwargs = map_tensors(self.own, (args, kwargs))
            name, result = str(op), super().__torch_dispatch__(op, types, args, kwargs)
        outputs = list(tensors_in(result))
        if outputs:
            named = {key: encode(x, self.place_of) for key, x in kwargs.items()}
            self.nodes.append(
                [name, encode(args, self.place_of), named, torch.is_grad_enabled(), len(outputs)]
            )
        for y in outputs:
            self._values[id(y)] = y, self._count
            self._count += 1
        return result

    def graph(self, outputs: Sequence[Tensor]) -> Graph:
        def numbered(x: Any) -> Any:
            if type(x) is dict and "value" in x and type(x["value"]) is int:
                return {"value": number(x["value"])}
            return list(map(numbered, x)) if type(x) is list else x

        def number(place: int) -> int:
            return -1 - place if place < 0 else len(self.inputs) + place

        def described(x: Tensor) -> Any:
            return encode((x.shape, x.dtype), self.place_of)

        nodes = [
            [name, numbered(args), {key: numbered(x) for key, x in kwargs.items()}, *rest]
            for name, args, kwargs, *rest in self.nodes
        ]
        returned = [[number(self.place_of(y)), *described(y)] for y in outputs]
        return Graph({"inputs": list(map(described, self.inputs)), "nodes": nodes, "outputs": returned})


class _Calls(WithOurOps):
    """Replaces captured tensors before any transform or subclass that wraps them can see the call."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if recorder.enclosing:
            return function(*args, **kwargs)
        try:
            if (
                function in _READERS
                or (function in _AUTOGRAD and not private.are_transforms_active())
                or (
                    function in _BUILDERS
                    and any(True for x in args if type(x) in (list, tuple) for _ in tensors_in(x))
                )
            ):
                raise Unsupported(f"{function.__name__} hides what it does with a tensor from the trace")
            known = recorder.surroundings.tensors
            args, kwargs = map_tensors(lambda x: recorder.capture(x) if id(x) in known else x, (args, kwargs))
        except Unsupported as error:
            raise recorder.refuse(error) from None
        return super().__torch_function__(function, types, args, kwargs)


def trace(
    function: Callable[[list[Tensor]], Any], slots: Sequence[Slot], surroundings: Surroundings
) -> Traced:
    """It must be called in isolation."""
    recorder = _Recorder(surroundings)
    inputs = list(map(recorder.add_input, slots))
    with recorder, _Calls(recorder):
        result = function(inputs)
    if recorder.failure:
        raise recorder.failure
    outputs, structure = private.tree_flatten(result)
    if not outputs or not all(isinstance(y, Tensor) for y in outputs):
        raise Unsupported("it must return tensors")
    if [tuple(x.shape) for x in inputs] != [slot.shape for slot in slots]:
        raise Unsupported("it reshapes an argument in place")
    outputs = list(map(recorder.own, outputs))
    lowered = Lowered(recorder.scalars, [recorder.memory.read(y).keep_exact().words for y in outputs])
    return Traced(recorder.graph(outputs), lowered, recorder.captured, structure)
