"""Gathers the steps between two barriers into regions, and finds an order in which to run them.

The steps of a region have one batch. Views and constants belong to none: each region that needs one has a
copy, and so has torch. A region may edit a tensor in place if nothing else sees it before the last edit.
"""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from . import rules
from .axes import Axis
from .independence import Proof
from .rules import reads
from .steps import Step, Value
from .symbols import memory_order

_MOST_OPS = 6000  # of a region, so that no program comes near the limits of `fuse`


@dataclass(eq=False)
class Group:
    """A region, or one step that runs on torch."""

    batch: frozenset[Axis] | None  # None for the latter
    steps: list[Step] = field(default_factory=list)
    after: dict["Group", None] = field(default_factory=dict)  # those that must have run, in a fixed order
    size: int = 0
    family: int | None = None  # of its steps that autograd records


def stretches(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """The calls between barriers."""
    stretch: list[Step] = []
    for step in steps:
        if step.is_barrier:
            yield stretch
            stretch = []
        elif step.node.op.startswith("call"):
            stretch.append(step)
    yield stretch


def families(steps: Sequence[Step]) -> dict[Step, int]:
    """Tells apart the parts of autograd's graph that share nothing but arguments. Each may get a backward
    pass of its own, and the first would free what a common region has saved."""
    arguments = {x.memory for step in steps if not step.node.op.startswith("call") for x in step.results}
    parents: dict[int, int] = {}

    def root(memory: int) -> int:
        while (parent := parents.setdefault(memory, memory)) != memory:
            parents[memory] = memory = parents[parent]
        return memory

    def learned(values: Sequence[Value]) -> list[int]:
        inner = (x for x in values if not x.is_number and x.memory not in arguments)
        return [x.memory for x in inner if x.example.requires_grad]

    made = {step: memories[0] for step in steps if (memories := learned(step.results))}
    for step, first in made.items():
        for memory in learned([*step.given, *step.results]):
            parents[root(first)] = root(memory)
    return {step: root(memory) for step, memory in made.items()}


def _is_new(y: Value) -> bool:
    """Whether it is no view of what its step was given."""
    return all(x.memory != y.memory for x in y.step.given)


def _reaches(starts: Sequence[Group], goal: Group) -> bool:
    seen, stack = set(starts), list(starts)
    while stack and goal not in seen:
        new = stack.pop().after.keys() - seen
        seen |= new
        stack += new
    return goal in seen


class Partition:
    def __init__(self, steps: Sequence[Step], proofs: dict[Step, Proof], families: dict[Step, int]) -> None:
        self.steps, self.proofs, self._families = steps, proofs, families
        self.by_node = {step.node: step for step in steps}
        self.groups: list[Group] = []
        self.group_of: dict[Step, Group] = {}
        self.floating: set[Step] = set()
        self._edited = {memory for step in steps for memory in step.edited}
        self._constants: set[Value] = set()
        self._needs: dict[Step, dict[Group, None]] = {}  # of a floating step
        self._blanks: dict[int, Step] = {}  # by memory, the constants that go where they are first used
        self._open: dict[object, Group] = {}  # by batch, device and family; for no family, the last one used
        # The memories that their own region must not read once they are complete.
        self._final = {
            y.memory
            for step in steps
            for y in step.results
            if y.step is step and step in proofs and not step.reason and _is_new(y)
            if y.is_watched or proofs[step].is_sum
        }
        self._last_edits = {memory: step.index for step in steps for memory in step.edited}
        last_ordered = None
        for step in steps:
            needs = self._needed_by(step)
            if step.is_ordered and last_ordered:
                needs[self.group_of[last_ordered]] = None
            last_ordered = step if step.is_ordered else last_ordered
            if step.reason:
                self._add(step, self._new(None), needs)
            elif self._floats(step):
                self.floating.add(step)
                self._needs[step] = needs
            else:
                self._add(step, self._region_for(step, needs), needs)

    def _needed_by(self, step: Step) -> dict[Group, None]:
        needs: dict[Group, None] = {}
        for node in step.node.all_input_nodes:
            if (source := self.by_node.get(node)) in self.group_of:
                needs[self.group_of[source]] = None
            elif source is not None:
                needs |= self._needs[source]
        for x in step.given:  # a view that was taken before its base had a place
            if (blank := self._blanks.get(x.memory)) in self.group_of:
                needs[self.group_of[blank]] = None
        return needs

    def _floats(self, step: Step) -> bool:
        if step.edited:
            return False
        inner = {y for op in step.ops for y in op.outputs}
        sources = [x for op in step.ops for x in reads(op) if x not in inner] if step.ops else step.given
        is_constant = all(x in self._constants for x in sources) and not any(
            op.flow.kind == rules.KERNEL or op.flow.table or op.edits for op in step.ops
        )
        if is_constant and not self.proofs[step].is_sum:
            for y in step.results:
                if y.memory not in self._edited:
                    self._constants.add(y)
                elif y.step is step and _is_new(y):
                    self._blanks[y.memory] = step
            return True
        return {y.memory for y in step.results} <= {x.memory for x in step.given}

    def _new(self, batch: frozenset[Axis] | None) -> Group:
        self.groups.append(Group(batch))
        return self.groups[-1]

    def _region_for(self, step: Step, needs: dict[Group, None]) -> Group:
        proof = self.proofs[step]
        place, family = (proof.batch, step.device), self._families.get(step)
        region = self._open.get((place, family)) or self._open.get((place, None))
        whole = [x for x in step.given if self._is_final(x, step) or x in proof.tables.values()]
        if (
            region is None
            or (family is not None and region.family not in (None, family))
            or region.size > _MOST_OPS
            or any(self._comes_from(x, region) for x in whole)
            or _reaches([group for group in needs if group is not region], region)
        ):
            region = self._new(proof.batch)
        region.family = region.family if family is None else family
        self._open[place, family] = self._open[place, None] = region
        return region

    def _is_final(self, x: Value, reader: Step) -> bool:
        return x.memory in self._final and reader.index > self._last_edits.get(x.memory, -1)

    def _comes_from(self, x: Value, region: Group) -> bool:
        makers = x.step, self._blanks.get(x.memory)
        return any(
            step and (self.group_of.get(step) is region or region in self._needs.get(step, ()))
            for step in makers
        )

    def _add(self, step: Step, group: Group, needs: dict[Group, None]) -> None:
        for x in step.given:
            blank = self._blanks.get(x.memory)
            if blank in self.floating and self.proofs[blank].batch == group.batch:
                self.floating.remove(blank)
                self._add(blank, group, self._needs[blank])
        group.steps.append(step)
        group.size += len(step.ops)
        group.after |= {other: None for other in needs if other is not group}
        self.group_of[step] = group

    @property
    def regions(self) -> list[Group]:
        return [group for group in self.groups if group.batch is not None]

    def refuse_shared_edits(self) -> bool:
        """Refuses the edits that no region can keep to itself. Returns whether there were any."""
        users = collections.defaultdict[int, list[Step]](list)
        for step in self.steps:
            for memory in {x.memory for x in (*step.given, *step.results)} & self._edited:
                users[memory].append(step)
        found = False
        for step in self.floating.union(*(region.steps for region in self.regions)):
            if any(op.name == "detach" and op.args[0].memory in self._edited for op in step.ops):
                found = True  # a program would take the result to need the gradients of the edits
                step.refuse("it detaches a tensor that is edited in place")
        for memory, steps in users.items():
            edits, maker = [step for step in steps if memory in step.edited], steps[0]
            early = (step for step in steps if step.index <= edits[-1].index and step not in self.floating)
            is_own = maker in self.group_of and memory not in {x.memory for x in maker.given}
            is_own = is_own and not (maker in self.proofs and self.proofs[maker].is_sum)
            if (
                not is_own
                or len({self.group_of[step] for step in early}) > 1
                or not _keeps_views(memory, steps)
            ):
                found = True
                for step in edits:
                    step.refuse("it edits a tensor that is used outside the region")
        return found

    def ordered(self) -> list[Group]:
        """Each group after those that it needs, and otherwise as they were made."""
        done: dict[Group, None] = {}
        for group in self.groups:
            stack = [group]
            while stack:
                if waiting := [other for other in stack[-1].after if other not in done]:
                    stack += waiting[::-1]
                else:
                    done[stack.pop()] = None
        return list(done)


def _keeps_views(memory: int, steps: Sequence[Step]) -> bool:
    """Whether a `view` of the edited tensor is one of an item too. An item is contiguous."""
    base = next(y for y in steps[0].results if y.memory == memory)
    return memory_order(base.example) == list(range(base.ndim)) or not any(
        op.name in ("view", "_unsafe_view") and op.args[0].memory == memory
        for step in steps
        for op in step.ops
    )
