"""A `torch.autograd.Function` in a graph: an op that holds a graph for each of its methods.

The op's operands are the function's own tensors, then those that each of the graphs closes over. `forward`
takes its own tensors; `backward` those, the outputs and their cotangents; and `jvp` those, the outputs and
the tangents. Each then takes what it closes over. The op's text is the JSON of those fields.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._dispatch import private
from ..graph import Graph, Slot, Texts, text_of
from ..limits import Unsupported
from ..list_op import Call, Gradients, ListOp, spread
from ..suspension import current, suspended
from .loop import LOOP

_SHARED_CALL = "an autograd.Function of shared tensors needs the sum of all the items' gradients"


@dataclass(eq=False)
class Function:
    name: str
    own: int  # how many of the operands
    graphs: dict[str, Graph]  # of the methods that it has
    closed: dict[
        str, Sequence[int]
    ]  # for each of those, the first and the end of the operands that it closes over
    returned: dict[str, Sequence[int]]  # the places of the derivatives that `backward` and `jvp` return
    inert: Sequence[int]  # the outputs that have none
    mapped: int = 0  # how many dimensions of torch.vmap lead all operands

    @functools.cached_property
    def text(self) -> str:
        return text_of(vars(self) | {"graphs": {name: graph.stored for name, graph in self.graphs.items()}})

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        FUNCTIONS[self.text] = self
        return list(CUSTOM(list(operands), self.text))

    def run(self, method: str, operands: Sequence[Tensor], *more: Tensor) -> Sequence[Tensor]:
        if method not in self.graphs:
            raise NotImplementedError(f"fuse: the autograd.Function {self.name} has no {method}")
        run: Any = functools.partial(self.graphs[method].run, mapped=self.mapped > 0)
        for _ in range(self.mapped):
            run = torch.vmap(run)
        return run([*operands[: self.own], *more, *operands[slice(*self.closed[method])]])

    def forward(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.run("forward", operands)


FUNCTIONS: Texts[Function] = Texts(
    lambda stored: Function(
        **stored | {"graphs": {name: Graph(graph) for name, graph in stored["graphs"].items()}}
    )
)


def _or_zeros(derivatives: Gradients, like: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(x) if d is None else d for d, x in zip(derivatives, like, strict=False)]


class _Custom(ListOp):
    schema = "_custom(Tensor[] operands, str function) -> Tensor[]"

    def compute(self, operands: Sequence[Tensor], text: str) -> Sequence[Tensor]:
        with suspended(), torch.no_grad():
            outputs = FUNCTIONS[text].forward(operands)
            return [y.resolve_conj().clone(memory_format=torch.contiguous_format) for y in outputs]

    def fake(self, operands: Sequence[Tensor], text: str) -> list[Tensor]:
        function = FUNCTIONS[text]
        batch = operands[0].shape[: function.mapped]
        return [
            operands[0].new_empty((*batch, *shape), dtype=dtype)
            for shape, dtype in function.graphs["forward"].outputs
        ]

    def batched(self, size: int, dims: Sequence[int | None], operands: Sequence[Tensor], text: str) -> Any:
        moved = (
            x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(operands, dims, strict=True)
        )
        return replace(FUNCTIONS[text], mapped=FUNCTIONS[text].mapped + 1)(*moved)

    def save(self, outputs: Sequence[Tensor], text: str) -> Sequence[Tensor]:
        return outputs

    def inert(self, needed: Sequence[bool], text: str) -> Sequence[int]:
        return FUNCTIONS[text].inert

    def vjp(self, call: Call, cotangents: Gradients) -> Gradients:
        function = FUNCTIONS[call.options[0]]
        gradients = function.run("backward", call.operands, *call.saved, *_or_zeros(cotangents, call.saved))
        return spread(gradients, function.returned["backward"], len(call.operands))

    def jvp(self, call: Call, tangents: Gradients) -> Gradients:
        function = FUNCTIONS[call.options[0]]
        moved = function.run(
            "jvp", call.operands, *call.saved, *_or_zeros(tangents, call.operands[: function.own])
        )
        return spread(moved, function.returned["jvp"], len(call.saved))


CUSTOM = _Custom().op


class _Context:
    """The `ctx` of a method that is being recorded. Every tensor may come to need its gradient."""

    def __init__(self, args: Sequence[Any], method: str) -> None:
        self.needs_input_grad = tuple(isinstance(x, Tensor) and Slot.of(x).is_differentiable for x in args)
        self.saved_tensors: Sequence[Any] = ()
        self.inert: Sequence[Tensor] = ()
        self._method = method

    def save_for_backward(self, *tensors: Any) -> None:
        self.to_save = tensors
        if self._method == "backward":
            self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        self.saved_for_forward = tensors
        if self._method == "jvp":
            self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.inert = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Zeros serve a method that is ready for None."""

    def mark_dirty(self, *tensors: Tensor) -> None:
        raise Unsupported("an autograd.Function edits its argument in place", "let it return a new tensor")


def _tuple(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)


class _Mixed:
    """A tuple, some of whose members are tensors."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.members, self.places = members, [i for i, x in enumerate(members) if isinstance(x, Tensor)]

    def picked(self, members: Sequence[Any]) -> list[Any]:
        return [members[i] for i in self.places]

    def of(self, tensors: Sequence[Any], *, alone: bool = False) -> tuple[Any, ...]:
        """With other tensors, and if `alone`, with None for the rest."""
        given = dict(zip(self.places, tensors, strict=True))
        return tuple(given.get(i, None if alone else x) for i, x in enumerate(self.members))


def recorded_call(kind: Any, *args: Any) -> Any:
    """kind.apply(*args), as one op."""
    arguments, results = _Mixed(args), list[Any]()
    operands, recorder = arguments.picked(args), current.recorder
    if (
        recorder.is_nested
        and all(map(recorder.has_values, operands))
        and private.any_requires_grad(*operands)
    ):
        raise Unsupported(_SHARED_CALL, "apply it before the loop or the branch")
    operands = [x.clone() for x in operands]  # the op saves them and its outputs, which the user may edit
    own, function = list(map(Slot.of, operands)), Function(kind.__name__, len(operands), {}, {}, {}, ())

    def add(method: str, run: Callable[[Sequence[Tensor]], Any], slots: Sequence[Slot]) -> None:
        function.graphs[method], closed = recorder.nested(run, slots)
        function.closed[method] = len(operands), len(operands) + len(closed)
        operands.extend(closed)

    def forward(tensors: Sequence[Tensor]) -> Any:
        with torch.no_grad():
            results.append(kind.forward(*arguments.of(tensors)))
        return [y for y in _tuple(results[0]) if isinstance(y, Tensor)]

    def returned(outputs: Sequence[Tensor]) -> Any:
        return mixed.of(outputs) if isinstance(results[0], tuple) else outputs[0]

    def derivative(method: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        first, second, context = len(own), len(own) + len(made), _Context(args, method)
        inputs, outputs, given = tensors[:first], tensors[first:second], tensors[second:]
        kind.setup_context(context, arguments.of(inputs), returned(outputs))
        function.inert = [i for i, y in enumerate(outputs) if any(y is x for x in context.inert)]
        if method == "jvp":
            found, like = mixed.picked(_tuple(kind.jvp(context, *arguments.of(given, alone=True)))), outputs
            found = [None if i in function.inert else d for i, d in enumerate(found)]
        else:
            backward = kind.backward if _overrides(kind, "backward") else kind.vjp
            found, like = arguments.picked(_tuple(backward(context, *mixed.of(given, alone=True)))), inputs
        function.returned[method] = [
            i for i, d in enumerate(found) if d is not None and Slot.of(like[i]).is_differentiable
        ]
        pairs = ((found[i], like[i]) for i in function.returned[method])
        return [(d if x.is_complex() else d.real).sum_to_size(x.shape).to(x.dtype) for d, x in pairs]

    add("forward", forward, own)
    made, mixed = function.graphs["forward"].outputs, _Mixed(_tuple(results[0]))
    if _overrides(kind, "backward") or _overrides(kind, "vjp"):
        add("backward", functools.partial(derivative, "backward"), [*own, *made, *made])
    if _overrides(kind, "jvp"):
        add("jvp", functools.partial(derivative, "jvp"), [*own, *made, *own])
    return returned([y.clone() for y in function(*operands)])


def check_shared_calls(graph: Graph, inputs: Sequence[bool]) -> None:
    """Raises unless stages.py can run each call on shared tensors apart from the items."""
    calls = [index for index, node in enumerate(graph.nodes) if node.op is CUSTOM]
    shared = graph.shared_values(inputs) if calls else set()
    for index in calls:
        if shared.issuperset(graph.nodes[index].reads) and any(
            op is LOOP or any(graph.owners[value] in graph.edits for value in (*reads, *makes))
            for op, reads, makes in (graph.nodes[i] for i in graph.needed_for((), index + 1, also=[index]))
        ):
            error = Unsupported(_SHARED_CALL, "make its arguments with no loop and no edit in place")
            error.place = graph.places[index]
            raise error


def _overrides(kind: Any, method: str) -> bool:
    return getattr(kind, method) is not getattr(torch.autograd.Function, method)
