"""Puts the calls of the regions into the graph, in the place of their nodes."""

import operator
from typing import Any

from torch import fx

from .planning import Stretch
from .steps import Step, Value
from .symbols import Symbols, example_of


def rewrite(graph: fx.Graph, plan: Stretch, symbols: Symbols, renamed: dict[fx.Node, fx.Node]) -> None:
    """`renamed` has, and gets, the nodes that have taken the place of others."""
    partition = plan.partition
    if not plan.regions:
        return
    end = partition.steps[-1].node.next
    outputs: dict[Value, fx.Node] = {}
    placed: set[Step] = set()

    def node_for(node: fx.Node) -> fx.Node:
        """It now stands before the end, as does all that it needs."""
        step, stand_in = partition.by_node.get(node), plan.stand_ins.get(node)
        if stand_in is not None and node not in renamed:
            renamed[node] = outputs[stand_in] if isinstance(stand_in, Value) else node_for(stand_in)
        elif stand_in is None and step in plan.kept and step not in placed:
            placed.add(step)
            for source in node.all_input_nodes:
                node_for(source)
            end.prepend(node)
        return renamed.get(node, node)

    for group in partition.ordered():
        if group not in plan.regions:
            node_for(group.steps[0].node)
            continue
        region = plan.regions[group]
        given: list[Any] = [node_for(x.holder) for x, _ in region.inputs]  # type: ignore[arg-type]
        batch = tuple(symbols.node(axis.size) for axis in region.batch)
        with graph.inserting_before(end):
            call = graph.call_function(plan.calls[group], (batch, *given))
            outputs |= {
                y: graph.call_function(operator.getitem, (call, i)) for i, y in enumerate(region.outputs)
            }
    for step in partition.steps:
        if step in plan.kept or step.node in plan.stand_ins:
            node_for(step.node)
    for node in plan.stand_ins:
        renamed[node].meta.setdefault("example_value", example_of(node))
        node.replace_all_uses_with(renamed[node])
    for step in reversed(partition.steps):
        if step not in plan.kept:
            graph.erase_node(step.node)
