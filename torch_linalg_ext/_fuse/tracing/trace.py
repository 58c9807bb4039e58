"""One run of a function on one item: its program, and when that program still holds."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch import private
from ..._dispatch.inspection import is_plain
from .. import arguments, subclasses
from ..capture.changes import Changes
from ..capture.draft import Condition, Session
from ..capture.guard import Guard, GuardWriter
from ..capture.layouts import has_contiguous_items
from ..capture.numbers import Numbers, Varying
from ..capture.paths import Path
from ..capture.recorder import Recorder
from ..capture.stand_ins import Settled
from ..capture.streams import Streams
from ..capture.surroundings import Surroundings
from ..capture.watch import watching
from ..control.custom import Backward, check_shared_calls
from ..graph import Graph, Slot
from ..limits import DependsOnStrides, Unsupported
from ..program import Program
from ..saving import Copies
from ..suspension import autocasts, under_autocast
from .calls import around_users_code
from .scripts import scripts_interpreted


class Settings(NamedTuple):
    name: str
    out_dims: Any
    strict: bool


class Effort(NamedTuple):
    """How to trace."""

    is_watched: bool = True
    lifts_constants: bool = False
    varying: Sequence[Path] = ()  # the numbers that are to become inputs
    like: "Trace | None" = None  # if it is not watched: one that was, whose side effects it may have too


@dataclass(eq=False)
class Trace:
    error: Exception | None = None  # why there is no program
    program: Any = None
    shared: tuple[bool, ...] = ()
    summed: tuple[int, ...] = ()
    contiguous: dict[int, str] = field(default_factory=dict)  # inputs that must be, and for which line
    structure: Any = None  # of the outputs
    dims: Sequence[Any] = ()
    packing: str = ""  # "tensor" or "tuple", if that is all there is to the outputs
    # It serves later calls only if it has a guard. Otherwise `unguarded` says why not.
    guard: Guard | None = None
    unguarded: str = ""
    subjects: Sequence[Path] = ()
    conditions: Sequence[tuple[Graph, Condition]] = ()
    paths: Sequence[Path] = ()  # of the tensors that the guard returns
    numbers: dict[Any, tuple[Path, Any]] = field(default_factory=dict)
    copies: Copies | None = (
        None  # None if a copy would hide an edit from the caller or from a backward method
    )
    backwards: Sequence[Backward] = ()
    splits_cotangents = False  # as in its session
    handles_errors: bool = False
    asks_types: bool = False
    is_opaque: bool = False  # whether it reaches something whose changes may not all be taken back
    changes: Changes | None = None  # if it has made any
    streams: Sequence[Path] = ()

    def tensors(self, roots: Sequence[Any], given: Sequence[Tensor]) -> tuple[Tensor, ...] | str:
        """Those that it closes over, as they are now; or what has changed."""
        found = self.guard(roots)  # type: ignore[misc]
        if isinstance(found, int):
            return f"{self.subjects[found].text} has changed"
        for graph, condition in self.conditions:
            inputs = [*given, *found]
            with torch.no_grad(), private.disable_autocast():
                is_readable = all(
                    is_plain(x) for x, shared in zip(inputs, self.shared, strict=True) if shared
                )
                if not is_readable or repr(graph.run(inputs)[0].tolist()) != condition.expected:
                    return f"the value that Python reads at {condition.place} has changed"
        return found

    def refusal(self, operands: Sequence[Tensor]) -> Exception | None:
        """Why the program cannot serve a call."""
        for i, place in self.contiguous.items():
            if not has_contiguous_items(operands[i], self.shared[i]):
                return DependsOnStrides(place)
        return self.error or subclasses.refusal(operands, self.shared)

    def to_save(self, operands: list[Tensor]) -> list[Tensor]:
        """For a call in grad mode."""
        if read := {id(x) for y in self.backwards if y.reading.first for x in y.reading.first.tensors}:
            operands = [x.clone() if id(x) in read else x for x in operands]
        if self.copies and private.any_requires_grad(*operands):
            return self.copies.of(operands, self.shared)
        return operands

    def packed(self, outputs: Sequence[Tensor]) -> Any:
        if self.packing:
            return outputs[0] if self.packing == "tensor" else tuple(outputs)
        pairs = zip(outputs, self.dims, strict=True)
        return private.tree_unflatten(
            [y if dim in (0, arguments.SUM) else y.movedim(0, dim) for y, dim in pairs], self.structure
        )


class Traced(NamedTuple):
    trace: Trace
    tensors: Sequence[Tensor]  # that it closes over
    # It takes back the run's side effects, as far as they were seen, and returns what `Streams.undo` does.
    undo: Callable[[], dict[int, Any]]
    surroundings: Any = None  # of a new trace


@contextlib.contextmanager
def _varying(paths: Sequence[Path], roots: list[Any]) -> Iterator[Numbers | None]:
    numbers, placed = Numbers(), []
    try:
        for path in paths:
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                if (
                    type(value := path.follow(roots)) is not bool
                    and isinstance(value, (int, float))
                    and type(value) is not Varying
                ):
                    path.put(roots, stand_in := Varying(numbers, value))
                    placed.append((path, stand_in))
        yield numbers if placed else None
    finally:
        numbers.close()
        for path, stand_in in placed:
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                if path.follow(roots) is stand_in:
                    path.put(roots, stand_in.value)


def trace(
    settings: Settings, roots: Sequence[Any], given: arguments.Arguments, device: torch.device, effort: Effort
) -> Traced:
    """`roots` are the function, its arguments that are not tensors, and the shared tensors among them.
    `given` has no tensors while Dynamo compiles."""
    made, writer, roots = Trace(), GuardWriter(), list(roots)
    others, default_device = slice(1, 1 + len(given.others)), private.default_device_mode()
    shared_tensors = iter(roots[others.stop :])
    inputs = [
        next(shared_tensors) if leaf[2] and given.tensors else Slot(*leaf[:2])
        for leaf in given.leaves
        if leaf
    ]

    def on_item(tensors: list[Tensor]) -> Any:
        args, kwargs = given.rebuilt(tensors, roots[others])
        with (
            torch.set_grad_enabled(grad_enabled),
            under_autocast(casts),
            watching(surroundings) if surroundings else contextlib.nullcontext(),
        ):
            result = roots[0](*args, **kwargs)
        outputs, made.structure = private.tree_flatten(result)
        made.dims = arguments.output_dims(settings.out_dims, made.structure) or ()
        if not outputs or not made.dims or not all(map(_is_mapped_along, outputs, made.dims)):
            raise Unsupported(
                "it must return tensors, and out_dims must give each a dimension", "return only such tensors"
            )
        if not grad_enabled and any(y.grad_fn for y in outputs):
            raise Unsupported("it records gradients under no_grad", "enable them around the call")
        made.summed = tuple(i for i, dim in enumerate(made.dims) if dim == arguments.SUM)
        return [
            y.long() if i in made.summed and not Slot.of(y).is_differentiable else y
            for i, y in enumerate(outputs)
        ]

    grad_enabled, casts = torch.is_grad_enabled(), autocasts()
    streams, is_inference = Streams(roots), torch.is_inference_mode_enabled()
    with _varying(effort.varying, roots) as numbers, scripts_interpreted(), contextlib.closing(streams):
        modes = functools.partial(around_users_code, numbers=numbers, default_device=default_device)
        session = Session(device, modes, effort.lifts_constants, ignores_grad_mode=not grad_enabled)
        recorder = Recorder(session)
        names = [settings.name, *["an argument"] * (len(roots) - 1)]
        with private.disable_torch_function():
            surroundings = Surroundings(roots, names, writer, streams) if effort.is_watched else None
            changes = surroundings.changes if surroundings else None
            if effort.like and not surroundings:
                changes = effort.like.changes and effort.like.changes.anew()
                streams.add_at(effort.like.streams)
        try:
            stored = recorder.stored(recorder.run(on_item, inputs))
            if is_inference and surroundings and id(torch.is_inference_mode_enabled) in surroundings.found:
                raise Unsupported(
                    "it asks whether inference mode is on", "ask outside, and pass the answer in"
                )
            program = Program.of(settings.name, settings.strict, stored, recorder.places)
            made.shared = given.shared() + (True,) * len(recorder.captured)
            check_shared_calls(program.graph, made.shared)
            if session.backwards and program.graph.edits_inputs:
                raise Unsupported("it edits an argument in place", "return the new value instead")
            made.contiguous = recorder.contiguous_inputs(program.graph)
            made.program = program
        except Exception as error:
            made.error = _bare(session.failure or error)
    if made.program:
        _describe(made, recorder)
    made.unguarded = session.volatile or (surroundings.volatile if surroundings else "it is not watched")
    if made.error and (session.has_opaque or not isinstance(made.error, Unsupported)):
        made.unguarded = "it has failed"  # and may not do so again
    if surroundings:
        with private.disable_torch_function():
            _add_guard(made, surroundings, recorder, numbers, roots)
        made.streams = streams.paths

    def undo() -> dict[int, Any]:
        for action in reversed(session.undo):
            action()
        if changes:
            changes.undo()
        return streams.undo()

    tensors = recorder.captured
    if session.has_opaque and made.program and made.unguarded and given.tensors:
        kept = [(weakref.ref(x), number) for x, number in recorder.stand_ins()]
        recorder.forget()
        _settle(kept, made, [*given.tensors, *tensors])
    return Traced(made, tensors, undo, surroundings)


def _is_mapped_along(y: Any, dim: Any) -> bool:
    return isinstance(y, Tensor) and (
        dim == arguments.SUM or (isinstance(dim, int) and -y.ndim - 1 <= dim <= y.ndim)
    )


def _bare(error: Exception) -> Exception:
    """Without the frames of the trace, which hold the user's objects."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)


def _describe(made: Trace, recorder: Recorder) -> None:
    plain = {"tensor": 0, "tuple": tuple(made.dims)} if set(made.dims) <= {0, arguments.SUM} else {}
    made.packing = next((k for k, x in plain.items() if private.tree_flatten(x)[1] == made.structure), "")
    graph, session = made.program.graph, recorder.session
    made.backwards, made.splits_cotangents = session.backwards, session.splits_cotangents
    made.copies = None if session.keeps_tensors or graph.edits_inputs else Copies()
    graph.slots = [recorder.slots[value] for value in sorted(recorder.slots, key=recorder.number)]
    for condition in recorder.conditions:
        value, inputs = recorder.number(condition.value), range(len(graph.inputs))
        made.conditions = [
            *made.conditions,
            (graph.part(graph.needed_for([value], condition.end), inputs, [value], graph.slots), condition),
        ]


def _add_guard(
    made: Trace, surroundings: Surroundings, recorder: Recorder, numbers: Numbers | None, roots: Sequence[Any]
) -> None:
    made.numbers, made.handles_errors, made.asks_types = (
        surroundings.numbers,
        surroundings.handles_errors,
        surroundings.asks_types,
    )
    made.is_opaque = bool(surroundings.volatile)
    if path := surroundings.changes.first():
        made.changes, made.unguarded = surroundings.changes, made.unguarded or f"it changes {path.text}"
    writer, sources, paths = surroundings.writer, [], []
    for x in recorder.captured if made.program and not made.unguarded else ():
        if found := surroundings.found.get(id(x)):
            source, path = found.source, found.path
        elif id(x) in recorder.session.constants:
            source, path = (numbers and numbers.recipes.get(id(x))) or writer.constant(x), Path.fixed(x, "")
        else:
            made.unguarded = f"it uses a tensor of shape {tuple(x.shape)} from a place that it cannot watch"
            return
        sources.append(source)
        paths.append(path)
    if not made.unguarded:
        surroundings.finish()
        for backward in made.backwards:
            backward.reading.pin(surroundings)
        guard = writer.compiled(sources)
        if isinstance(failed := guard(roots), int):
            made.unguarded = f"it changes {writer.subjects[failed].text}"
        else:
            made.guard, made.subjects, made.paths = guard, writer.subjects, paths


def _settle(kept: Sequence[tuple[Any, int]], made: Trace, inputs: Sequence[Tensor]) -> None:
    """Under a transform, shared tensors have no values in the trace. What the function has kept of them, in a
    cache, gets its value now."""
    graph, values = made.program.graph, list(inputs)
    alive = {number: x for reference, number in kept if (x := reference()) is not None}
    shared = graph.shared_values(made.shared)
    wanted = [number for number in alive if number in shared]
    if wanted:
        part = graph.part(graph.needed_for(wanted, len(graph.nodes)), range(len(inputs)), wanted, graph.slots)
        with private.disable_autocast():
            values = part.run(values)
        for number, value in zip(wanted, values, strict=True):
            alive[number].__class__ = Settled
            alive[number].value = value
