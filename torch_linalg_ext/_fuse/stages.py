"""Splits a program that should not run as one kernel. Autograd joins the parts.

- Large work on shared tensors runs once, in torch, before the rest. So does shared work that cannot be
  lowered, and an autograd.Function of shared tensors, whose backward need not be linear.
- A product with a wide matrix, such as a layer's weights, runs in torch, whose BLAS is faster.
- On a GPU, any op too large for one thread runs in torch or in our team kernels, between fused stretches. A
  long program is cut too, since the time to compile a kernel grows faster than its length.
- A program that cannot be lowered at all runs under torch.vmap.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import native, plan, private
from .._dispatch.primitive import NAMESPACE
from .capture.recorder import record
from .control.custom import CUSTOM, FUNCTIONS
from .control.loop import LOOP, LOOPS
from .execution import check_devices, eager_chunk, runner_for
from .form.statements import Form
from .graph import Graph, Slot, is_view
from .limits import Unsupported
from .program import Program
from .rehearsal import FACTORIES
from .sizes import axis_of, without

_MOST_SHARED_ENTRIES = 1024
_THREAD_ENTRIES, _THREAD_MATRIX, _THREAD_PRODUCT = 400, 81, 2000  # the most that a GPU's thread is given
_WIDE_SIDE, _WIDE_ENTRIES = 16, 2048  # the least of each that a wide matrix has
_KERNEL_WORK = 6000  # scalar operations, roughly, of one kernel's forward pass
_PRODUCTS = ("mm", "bmm", "mv", "addmm", "baddbmm", "_linalg_matmul")

ONCE, FUSED, MAPPED = range(3)


class _Stage(NamedTuple):
    how: int
    program: Program
    given: Sequence[int]  # values of the whole graph
    made: Sequence[int]


@dataclass(eq=False)
class Split:
    stages: Sequence[_Stage]
    shared: set[int]  # the values that have no batch
    error: Unsupported | None = None  # why it is not fused at all
    is_reported: bool = False

    def run(
        self,
        call: Callable[..., Any],
        program: Program,
        operands: Sequence[Tensor],
        summed: tuple[int, ...],
        batch: Any,
    ) -> list[Tensor]:
        """As `run_flat`, given the way to call a fused part."""
        device = check_devices(program, operands, [i in self.shared for i in range(len(operands))])
        values, count = dict(enumerate(operands)), math.prod(batch)
        for stage in self.stages:
            how, part, given, made = stage
            inputs, is_last = [values[value] for value in given], stage is self.stages[-1]
            if how == FUSED:
                outputs = call(
                    part, inputs, summed if is_last else (), count if isinstance(count, int) else None
                )
            elif how == ONCE:
                with private.disable_autocast():
                    outputs = part.graph.run([x.to(device) for x in inputs], device=device)
            else:
                dims = [None if value in self.shared else 0 for value in given]
                outputs = mapped(part, [x.to(device) for x in inputs], dims, summed if is_last else ())
            values.update(zip(made, outputs, strict=True))
        return list(outputs)

    def forms(self, summed: tuple[int, ...]) -> list[Form | str]:
        """Of the stages. One that torch runs is described."""
        forms: list[Form | str] = []
        for place, (how, part, given, _) in enumerate(self.stages, 1):
            if how == FUSED:
                shared = [value in self.shared for value in given]
                forms.append(part.form(shared, summed if place == len(self.stages) else ()))
            else:
                ops = ", ".join(node[0] for node in part.graph.stored["nodes"])
                forms.append(f"{'once' if how == ONCE else 'for all items'}, in eager mode: {ops}")
        return forms


def mapped(
    part: Program, inputs: Sequence[Tensor], dims: Sequence[int | None], summed: Sequence[int]
) -> list[Tensor]:
    """Large sums are formed a few items at a time."""
    function, count = torch.vmap(part.function(mapped=True), (list(dims),)), inputs[dims.index(0)].shape[0]
    chunk = eager_chunk(part) if summed and isinstance(count, int) and count else None
    columns: list[list[Tensor]] = [[] for _ in part.outputs]
    for items in [slice(start, start + chunk) for start in range(0, count, chunk)] if chunk else [None]:
        with private.disable_autocast():
            outputs = function(
                [x if dim is None or items is None else x[items] for x, dim in zip(inputs, dims, strict=True)]
            )
        for i, (y, column) in enumerate(zip(outputs, columns, strict=True)):
            column.append(sum([y.sum(0), *column[-1:]]) if i in summed else y)  # type: ignore[arg-type]
    return [
        column[-1] if i in summed or len(column) == 1 else torch.cat(column)
        for i, column in enumerate(columns)
    ]


def split(
    program: Program, shared: tuple[bool, ...], summed: tuple[int, ...], device: torch.device
) -> Split | None:
    """None if it runs whole on the device."""
    device = device if plan.precompiler is None else torch.device("cuda")
    key = shared, summed, device, native.for_cpu
    if key not in program.splits:
        try:
            program.splits[key] = (
                None if program.derivatives else _Splitter(program, shared, summed, device).split()
            )
        except Unsupported as error:
            every = range(len(program.inputs))
            stage = _Stage(MAPPED, program, every, program.graph.returned)
            program.splits[key] = Split([stage], {i for i in every if shared[i]}, error.with_traceback(None))
    return program.splits[key]


def _slots_of(graph: Graph) -> Sequence[Slot]:
    if not graph.slots:
        slots = list(graph.inputs)
        record(
            lambda inputs: graph.run(inputs, watch=lambda _, made: slots.extend(map(Slot.of, made))),
            graph.inputs,
        )
        graph.slots = slots
    return graph.slots


def _entries(slot: Slot) -> int:
    """That are live at once."""
    return math.prod(without(slot.shape, axis_of(slot.shape))) * (1 + slot.dtype.is_complex)


def _is_wide(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and min(shape) >= _WIDE_SIDE and math.prod(shape) >= _WIDE_ENTRIES


def _costs(graph: Graph, slots: Sequence[Slot], index: int, on_gpu: bool) -> tuple[int, bool]:
    """Of a node: its scalar operations, roughly, and whether it is too large to fuse."""
    op, reads, makes = graph.nodes[index]
    if op is None or is_view(op):
        return 0, False
    if op in (LOOP, CUSTOM):
        text = graph.stored["nodes"][index][1][1]
        inner = LOOPS[text].body if op is LOOP else FUNCTIONS[text].graphs["forward"]
        own = _slots_of(inner)
        costs = [_costs(inner, own, i, on_gpu) for i in range(len(inner.nodes))]
        return sum(work for work, _ in costs), any(is_large for _, is_large in costs)
    made = sum(_entries(slots[value]) for value in makes)
    if private.op_name(op)[0] in _PRODUCTS:
        terms = slots[reads[-2]].shape[-1:]
        work = made * _entries(Slot(terms, slots[reads[-2]].dtype))
        is_wide = any(_is_wide(slots[value].shape[-2:]) for value in reads[-2:])
        return work, is_wide or (on_gpu and (work > _THREAD_PRODUCT or made > _THREAD_ENTRIES))
    if op.namespace == NAMESPACE and len(shape := slots[reads[0]].shape) > 1:
        matrix = Slot(shape[-2:], slots[reads[0]].dtype)
        return 4 * _entries(slots[reads[0]]) * min(shape[-2:]), on_gpu and _entries(matrix) > _THREAD_MATRIX
    return made, on_gpu and made > _THREAD_ENTRIES


class _Splitter:
    def __init__(
        self, program: Program, shared: tuple[bool, ...], summed: tuple[int, ...], device: torch.device
    ) -> None:
        self.program, self.graph, self.summed = program, program.graph, summed
        self.inputs, self.shared = shared, program.graph.shared_values(shared)
        self.backend = native.for_cpu if device.type == "cpu" else None
        self.is_for_gpu = device.type == "cuda" or bool(self.backend and self.backend.runtime)
        self.slots = _slots_of(self.graph)
        self.movable = self._movable()

    def _movable(self) -> dict[int, bool]:
        """The nodes that may run apart from the items, each with whether it depends on an input."""
        graph, found = self.graph, dict[int, bool]()
        depends = {i: True for i, is_shared in enumerate(self.inputs) if is_shared}
        for index, (op, reads, makes) in enumerate(graph.nodes):
            is_edited = any(graph.owners[value] in graph.edits for value in (*reads, *makes))
            if op is not LOOP and not is_edited and all(value in depends for value in reads):
                is_factory = op is not None and private.op_name(op)[0] in FACTORIES
                found[index] = not is_factory and any(depends[value] for value in reads)
                depends.update(dict.fromkeys(makes, found[index]))
        return found

    def _runs_once(self, index: int) -> bool:
        op, reads, makes = self.graph.nodes[index]
        shapes = (self.slots[value].shape for value in (*reads, *makes))
        if any(axis_of(shape) is not None or math.prod(shape) > _MOST_SHARED_ENTRIES for shape in shapes):
            return True
        return op is CUSTOM or _costs(self.graph, self.slots, index, self.is_for_gpu)[1]

    def split(self) -> Split | None:
        candidates = [index for index, depends in self.movable.items() if depends]
        hoisted = set(filter(self._runs_once, candidates))
        while True:
            stages, indices = self._stages(hoisted)
            try:
                for stage, own in zip(stages, indices, strict=True):  # noqa: B007
                    if stage.how == FUSED:
                        self._check(stage, stage is stages[-1])
            except Unsupported as error:
                if error.node is None or own[error.node] in hoisted or own[error.node] not in candidates:
                    raise
                hoisted.add(own[error.node])
            else:
                is_whole = len(stages) == 1 and stages[0].how == FUSED
                return None if is_whole else Split(stages, self.shared)

    def _check(self, stage: _Stage, is_last: bool) -> None:
        if self.backend and not self.is_for_gpu:
            shared = tuple(value in self.shared for value in stage.given)
            runner_for(stage.program, self.backend, shared, self.summed if is_last else ())
        else:
            stage.program.check()

    def _stages(self, hoisted: set[int]) -> tuple[list[_Stage], list[Sequence[int]]]:
        """And the nodes of each."""
        graph, end = self.graph, len(self.graph.nodes)
        once = graph.needed_for((), end, also=sorted(hoisted))
        ready = {value for index in once if self.movable[index] for value in graph.nodes[index].makes}
        own = [
            index
            for index in range(end)
            if index not in self.movable or not (index in once or self._is_spare(index))
        ]
        runs = self._runs(own)
        if not once and len(runs) == 1:
            return [_Stage(runs[0][0], self.program, range(len(graph.inputs)), graph.returned)], [range(end)]

        # What is shared and small is computed again by each stage that needs it.
        handed = ready | {
            value for index in own if index not in self.movable for value in graph.nodes[index].makes
        }
        stages, indices, wanted = list[_Stage](), list[Sequence[int]](), list(graph.returned)
        for place, (how, run) in reversed(list(enumerate(runs))):
            mine = {value for index in run for value in graph.nodes[index].makes}
            made = wanted if place == len(runs) - 1 else sorted(mine.intersection(wanted))
            nodes = graph.needed_for(
                made, run[-1] + 1 if run and place < len(runs) - 1 else end, handed - mine, run
            )
            stages.insert(0, self._stage(how, nodes, made))
            indices.insert(0, nodes)
            wanted = [*wanted, *stages[0].given] if place < len(runs) - 1 else list(stages[0].given)
            self.shared = self.shared - (set(made) - ready if place < len(runs) - 1 else set())
        if once:
            stages.insert(0, self._stage(ONCE, once, sorted(ready.intersection(wanted))))
            indices.insert(0, once)
        return stages, indices

    def _is_spare(self, index: int) -> bool:
        """Whether a shared node need not run unless its result is read: it cannot raise."""
        op = self.graph.nodes[index].op
        return op is None or (
            op.namespace == "aten"
            and private.op_name(op)[0] not in ("_is_all_true", "_is_any_true", "_assert_async")
        )

    def _stage(self, how: int, nodes: Sequence[int], made: Sequence[int]) -> _Stage:
        graph = self.graph
        own = {value for index in nodes for value in graph.nodes[index].makes}
        given = {value for index in nodes for value in graph.nodes[index].reads}.union(made) - own
        if how != ONCE and given <= self.shared:  # so that it has the batch
            given.add(self.inputs.index(False))
        part = graph.part(nodes, sorted(given), made, self.slots)
        return _Stage(
            how,
            Program.of(self.program.name, self.program.strict, part.stored, part.places),
            sorted(given),
            made,
        )

    def _runs(self, own: Sequence[int]) -> list[tuple[int, list[int]]]:
        """Consecutive nodes. A tensor's edits stay with the node that made it. Where a long run is cut, the
        next starts with the same op at the same line, so that the turns of an unrolled loop give equal
        kernels."""
        graph, blocks, until = self.graph, list[list[int]](), -1
        for index in own:
            if index > until:
                blocks.append([])
            blocks[-1].append(index)
            until = max([until, *(graph.edits.get(value, -1) for value in graph.nodes[index].makes)])

        def mark(index: int) -> Any:
            return graph.nodes[index].op, graph.places[index]

        runs, work = [(FUSED, list[int]())], 0
        for block in blocks:
            costs = [_costs(graph, self.slots, index, self.is_for_gpu) for index in block]
            how, cost = (
                MAPPED if any(is_large for _, is_large in costs) else FUSED,
                sum(cost for cost, _ in costs),
            )
            (last, run), is_free = runs[-1], cost == 0 and how == FUSED
            is_full = (
                self.is_for_gpu
                and how == FUSED
                and (
                    work + cost > _KERNEL_WORK
                    or (2 * work > _KERNEL_WORK and len(runs) > 1 and mark(block[0]) == mark(run[0]))
                )
            )
            if run and not is_free and (how != last or is_full) and (work or last == MAPPED):
                runs.append((how, []))
                work = 0
            runs[-1] = runs[-1][0] if is_free else how, runs[-1][1] + block
            work += cost
        return runs
