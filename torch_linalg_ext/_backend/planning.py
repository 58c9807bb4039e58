"""Decides what is fused. Refusing a step may change the regions, so they are then formed again."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import fx

from .._fuse.limits import Unsupported
from . import costs, rules
from .axes import Axes
from .call import RegionCall
from .independence import Proof, prove
from .item import Region
from .partition import Group, Partition, families, stretches
from .steps import Step, Value
from .symbols import Symbols

_MOST_TRIES = 8  # to lower a region without the op that `fuse` has refused


@dataclass
class Stretch:
    """The plan for the steps between two barriers."""

    partition: Partition
    regions: dict[Group, Region]
    kept: set[Step]  # the floating steps that torch needs
    stand_ins: dict[fx.Node, fx.Node | Value]  # for the regions' nodes that it needs: another, or an output
    calls: dict[Group, RegionCall]


def _axes(steps: Sequence[Step], symbols: Symbols) -> Axes:
    for step in steps:
        for op in step.ops:
            op.flow = None if step.reason else rules.flow_of(op)
            if op.flow is None:
                step.refuse(f"{op.name} has no rule")
    return Axes([op for step in steps if not step.reason for op in step.ops], symbols)


def _stretch(partition: Partition, axes: Axes) -> Stretch:
    """Finds the regions' outputs: what torch or another region reads."""
    regions = {group: Region(group, partition, axes) for group in partition.regions}
    plan, by_node = Stretch(partition, regions, set(), {}, {}), partition.by_node
    wanted = [node for node in by_node if any(user not in by_node for user in node.users)]
    wanted += [step.node for step in partition.steps if step.reason]
    wanted += [x.holder for region in regions.values() for x, _ in region.inputs]  # type: ignore[misc]
    seen = set[fx.Node]()
    while wanted:
        node = wanted.pop()
        if node in seen or (step := by_node.get(node)) is None:
            continue
        seen.add(node)
        y = step.results[0] if len(step.results) == 1 else None
        region = regions.get(partition.group_of.get(y.step)) if y else None  # type: ignore[arg-type]
        if region and y and y.holder is node:
            region.outputs.append(y)
            plan.stand_ins[node] = y
        elif partition.group_of.get(step) in regions or (region and step.is_pick):  # it has an earlier holder
            plan.stand_ins[node] = y.holder  # type: ignore[assignment, union-attr]
            wanted.append(y.holder)  # type: ignore[arg-type, union-attr]
        else:
            plan.kept.add(step)
            wanted += node.all_input_nodes
    for region in regions.values():
        region.outputs.sort(key=lambda y: y.step.index)
    return plan


def _refuse(steps: Iterable[Step], reason: str) -> None:
    for step in steps:
        step.refuse(reason)


class Planner:
    def __init__(self, steps: Sequence[Step], symbols: Symbols) -> None:
        self._steps, self._symbols, self._tries = steps, symbols, 0
        self._axes = _axes(steps, symbols)
        while symbols.pin(self._axes.small_symbols):
            for step in steps:
                for x in (*step.results, *(y for op in step.ops for y in op.outputs)):
                    vars(x).pop("shape", None)
            self._axes = _axes(steps, symbols)
        self._families = families(steps)
        self._proofs: dict[Step, Proof] = {}
        for step in steps:
            if step.node.op.startswith("call") and not step.reason and (proof := prove(step, self._axes)):
                self._proofs[step] = proof
                if not all(symbols.knows(axis.size) for axis in proof.batch):
                    step.refuse("the batch's size does not follow from the inputs' sizes")
                elif not costs.ALWAYS and costs.is_large_product(step, self._axes):
                    step.refuse("torch is faster at products of this size")

    def plan(self) -> list[Stretch]:
        plans, waiting = [], list(stretches(self._steps))
        while waiting:
            steps = waiting.pop()
            if plan := self._attempt(steps):
                plans.append(plan)
            else:
                waiting += stretches(steps)
        return plans[::-1]

    def _attempt(self, steps: Sequence[Step]) -> Stretch | None:
        """None if more steps have been refused."""
        partition = Partition(steps, self._proofs, self._families)
        if partition.refuse_shared_edits():
            return None
        plan = _stretch(partition, self._axes)
        if gathers := [x for region in plan.regions.values() for x in self._sparse_gathers(region)]:
            _refuse(gathers, "the backward pass would need a copy of a large table")
            return None
        slower = [region for region in plan.regions.values() if not self._is_worthwhile(region)]
        for region in slower:
            _refuse(region.group.steps, "torch is as fast")
        if slower or not all([self._lower(plan, region) for region in plan.regions.values()]):
            return None
        return plan

    def _is_worthwhile(self, region: Region) -> bool:
        return bool(region.inputs and region.outputs) and (
            costs.ALWAYS or costs.is_faster(region, self._symbols)
        )

    def _may_be_edited(self, region: Region) -> list[bool]:
        """For each input: later in the graph, or by the caller."""
        later = [step for step in self._steps[region.steps[0].index :] if step.is_barrier]
        edited = {memory for step in later for memory in step.edited}
        edited |= {x.memory for step in later if not step.ops for x in step.given}
        ends = (step for step in self._steps if step.node.op in ("placeholder", "output"))
        edited |= {x.memory for step in ends for x in (*step.given, *step.results)}
        return [not x.is_number and x.memory in edited for x, _ in region.inputs]

    def _sparse_gathers(self, region: Region) -> list[Step]:
        """Those that read less than a copy of their table would. A table's gradient is as large as that."""
        if not any(y.example.requires_grad for y in region.outputs):
            return []
        pairs = zip(region.inputs, self._may_be_edited(region), strict=True)
        copied = {x for (x, _), is_copied in pairs if is_copied and not x.is_number}
        return [
            step
            for step in region.group.steps
            for op, table in self._proofs[step].tables.items()
            if table in copied and not table.example.requires_grad
            if math.prod(table.shape) > math.prod(map(self._symbols.hint, op.outputs[0].shape))
        ]

    def _lower(self, plan: Stretch, region: Region) -> bool:
        origins: Sequence[Step | None] = ()
        try:
            program, origins = region.program("region")
            call = RegionCall(region, program, self._may_be_edited(region))
            if (split := call.split()) and split.error:
                raise split.error
        except Exception as error:  # the region runs on torch, which raises if the fault is the user's
            cause = str(error) if isinstance(error, Unsupported) else repr(error)
            place = getattr(error, "node", None)
            step = origins[place] if place is not None and place < len(origins) else None
            self._tries += 1
            blamed = [step] if step and self._tries <= _MOST_TRIES else region.group.steps
            _refuse(blamed, f"fuse refuses it ({cause})")
            return False
        plan.calls[region.group] = call
        return True
