"""A `torch.autograd.Function` in a graph: an op that holds a graph for each of its methods.

The op's operands are the function's own tensors, then those that each of the graphs closes over. `forward`
takes its own tensors; `backward` those, the outputs and their cotangents; and `jvp` those, the outputs and
the tangents. Each then takes what it closes over. The op's text is the JSON of those fields.

A `backward` that asks for None in the place of unused cotangents is recorded once for each set of those, in
one graph. The sets are numbered by their bits, and set n returns operand i's gradient at n * own + i.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._dispatch import private
from ..capture.early import EarlyReading
from ..capture.kinds import is_torchs
from ..capture.watch import watching
from ..graph import Graph, Slot, Texts, map_tensors, tensors_in, text_of
from ..limits import Unsupported
from ..list_op import Call, Gradients, ListOp, spread
from ..suspension import current, suspended
from .linearity import is_linear
from .loop import LOOP

_MOST_OPTIONAL = 4  # outputs whose cotangents may be None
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
    number: int = -1  # of its `Backward`, among those of the trace
    optional: Sequence[int] = ()  # the outputs whose cotangents may be None
    renewal: int = -1  # a key of RENEWALS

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

# For a graph that runs in eager mode: what gives a function the backward that Python's state now calls for.
RENEWALS: "weakref.WeakValueDictionary[int, Callable[[Function], Function]]" = weakref.WeakValueDictionary()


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
        if renewed := RENEWALS.get(function.renewal):
            function = renewed(function)
        gradients = function.run("backward", call.operands, *call.saved, *_or_zeros(cotangents, call.saved))
        unused = sum(1 << bit for bit, i in enumerate(function.optional) if cotangents[i] is None)
        found = dict(zip(function.returned["backward"], gradients, strict=True))
        own = [found.get(unused * function.own + i) for i in range(function.own)]
        return [*own, *[None] * (len(call.operands) - function.own)]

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
        self._method, self._materializes = method, True

    def attributes(self) -> dict[str, Any]:
        """Those that the user has set."""
        saved = "saved_tensors", "to_save", "saved_for_forward", "inert"
        return {name: x for name, x in vars(self).items() if name not in saved}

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
        self._materializes = value

    def optional_among(self, outputs: Sequence[Tensor]) -> list[int] | None:
        """The places of those that may or may not get a cotangent; None if all get one."""
        if self._materializes:
            return None
        inert = set(map(id, self.inert))
        return [i for i, y in enumerate(outputs) if Slot.of(y).is_differentiable and id(y) not in inert]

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


def _picked(found: Sequence[Any], like: Sequence[Slot]) -> tuple[list[Tensor], list[int]]:
    """The derivatives that count, as autograd would take them, and their places."""
    places = [i for i, d in enumerate(found) if d is not None and like[i].is_differentiable]
    pairs = ((found[i], like[i]) for i in places)
    return [(d if x.dtype.is_complex else d.real).sum_to_size(x.shape).to(x.dtype) for d, x in pairs], places


class Backward:
    """A call's backward method and its `ctx`. Torch runs it in the backward pass, so it may have to be
    recorded again then (tracing/backward.py)."""

    slots: Sequence[Slot]  # of its graph's inputs, which end with those that it closes over
    closed: Sequence[Tensor]
    outside: set[int]  # the ids of those that are the user's
    is_linear: bool  # in the cotangents, for certain

    def __init__(
        self, kind: Any, arguments: _Mixed, results: _Mixed, context: _Context, optional: list[int] | None
    ) -> None:
        """While the method's graph is being recorded, once `setup_context` has run."""
        self.name, self._arguments, self._results = kind.__name__, arguments, results
        self._method = kind.backward if _overrides(kind, "backward") else kind.vjp
        recorder, self._context, self._optional = current.recorder, context, optional
        made = [x for x in tensors_in(vars(context)) if not recorder.is_from_outside(x)]
        self._made, self._setup = made, recorder.graph(made)
        self.reading = EarlyReading([self._method, kind, context], [self.name, self.name, "ctx"])

    def run(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
        made = self._setup.run(tensors[: len(self._setup.inputs)])
        return self.run_with(dict(zip(map(id, self._made), made, strict=True)), tensors)

    def run_with(self, made: dict[int, Tensor], tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
        own, count = len(self._arguments.places), len(self._results.places)
        cotangents, like = tensors[own + count : own + 2 * count], list(map(Slot.of, tensors[:own]))
        if self._optional is None:
            return self._run_once(made, cotangents, like)
        gradients, places = list[Tensor](), list[int]()
        for unused in range(max(2 ** len(self._optional) - 1, 1)):
            used = [i for bit, i in enumerate(self._optional) if not unused >> bit & 1]
            try:
                found = self._run_once(made, spread([cotangents[i] for i in used], used, count), like)
            except (
                AttributeError,
                TypeError,
            ):  # this None would make it fail in torch too
                if not unused:
                    raise
                found = self._run_once(made, cotangents, like)
            gradients += found[0]
            places += [unused * own + i for i in found[1]]
        return gradients, places

    def _run_once(
        self, made: dict[int, Tensor], cotangents: Sequence[Any], like: Sequence[Slot]
    ) -> tuple[list[Tensor], list[int]]:
        context = copy.copy(self._context)
        for name, x in vars(self._context).items():
            if any(id(y) in made for y in tensors_in(x)):
                setattr(context, name, map_tensors(lambda y: made.get(id(y), y), x))
        with private.disable_autocast():
            found = _tuple(self._method(context, *self._results.of(cotangents, alone=True)))
        return _picked(self._arguments.picked(found), like)


def recorded_call(kind: Any, *args: Any) -> Any:
    """kind.apply(*args), as one op."""
    arguments, results = _Mixed(args), list[Any]()
    given, recorder = arguments.picked(args), current.recorder
    if recorder.is_nested and all(map(recorder.has_values, given)) and private.any_requires_grad(*given):
        raise Unsupported(_SHARED_CALL, "apply it before the loop or the branch")
    operands = [x.clone() for x in given]  # the op saves them and its outputs, which the user may edit
    own, function = list(map(Slot.of, operands)), Function(kind.__name__, len(operands), {}, {}, {}, ())
    session, attempts = recorder.session, list[Backward]()

    def add(method: str, graph: Graph, closed: Sequence[Tensor]) -> None:
        function.graphs[method], function.closed[method] = graph, (len(operands), len(operands) + len(closed))
        operands.extend(closed)

    def forward(tensors: Sequence[Tensor]) -> Any:
        with torch.no_grad():
            results.append(kind.forward(*arguments.of(tensors)))
        return [y for y in _tuple(results[0]) if isinstance(y, Tensor)]

    def returned(outputs: Sequence[Tensor]) -> Any:
        return mixed.of(outputs) if isinstance(results[0], tuple) else outputs[0]

    def context_for(method: str, tensors: Sequence[Tensor]) -> _Context:
        context, outputs = _Context(args, method), tensors[len(own) : len(own) + len(made)]
        kind.setup_context(context, arguments.of(tensors[: len(own)]), returned(outputs))
        function.inert = [i for i, y in enumerate(outputs) if any(y is x for x in context.inert)]
        return context

    def backward(tensors: Sequence[Tensor]) -> list[Tensor]:
        context = context_for("backward", tensors)
        # Torch does not check a tensor that is kept as an attribute, so the method sees its later edits.
        users = {id(x): y for x, y in zip(tensors, given, strict=False) if recorder.is_from_outside(y)}
        for name, x in context.attributes().items():
            setattr(context, name, x := users.get(id(x), x))
            session.keeps_tensors |= not all(map(current.recorder.is_from_outside, tensors_in(x)))
        optional = context.optional_among(tensors[len(own) : len(own) + len(made)])
        function.optional = optional or ()
        if len(function.optional) > _MOST_OPTIONAL:
            raise Unsupported(f"more than {_MOST_OPTIONAL} gradients of {kind.__name__} may each be None")
        attempts.append(Backward(kind, arguments, mixed, context, optional))
        with watching(attempts[-1].reading.seen):
            gradients, function.returned["backward"] = attempts[-1].run_with({}, tensors)
        return gradients

    def jvp(tensors: Sequence[Tensor]) -> list[Tensor]:
        tangents = arguments.of(tensors[len(own) + len(made) :], alone=True)
        found = mixed.picked(_tuple(kind.jvp(context_for("jvp", tensors), *tangents)))
        moved, function.returned["jvp"] = _picked(
            [None if i in function.inert else d for i, d in enumerate(found)], made
        )
        return moved

    def add_backward() -> None:
        for _ in range(2):  # the first run may fill a cache
            graph, closed = recorder.nested(backward, [*own, *made, *made])
            last, seen = attempts[-1], attempts[-1].reading.seen
            with suspended():
                change = seen.changes.first()
            cause = seen.volatile or (change and f"it changes {change.text}")
            if seen.is_named("is_grad_enabled"):
                cause = cause or "it asks whether grad mode is on"
                break
            if cause:
                continue
            last.slots, last.closed = graph.inputs, closed
            last.outside = {id(x) for x in closed if recorder.is_from_outside(x)}
            last.is_linear = is_linear(graph, range(len(own) + len(made), len(own) + 2 * len(made)))
            last.reading.close()
            function.number = len(session.backwards)
            session.backwards.append(last)
            return add("backward", graph, closed)
        raise Unsupported(f"the backward of {kind.__name__} must run in the backward pass, because {cause}")

    add("forward", *recorder.nested(forward, own))
    made, mixed = function.graphs["forward"].outputs, _Mixed(_tuple(results[0]))
    if _overrides(kind, "backward") or _overrides(kind, "vjp"):
        add_backward()
    if _overrides(kind, "jvp"):
        # The class that an inner torch.vmap makes of the user's has a jvp, which fails if that one has none.
        failures = (AssertionError, ValueError) if is_torchs(kind.__module__) else ()
        with contextlib.suppress(NotImplementedError, *failures):
            add("jvp", *recorder.nested(jvp, [*own, *made, *own]))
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
