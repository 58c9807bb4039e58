"""The graph that runs in another's place when a backward pass is recorded.

A decomposition then parts equal values (_formulas/parting.py). A derivative runs the graph again, and would
part them too, so the values that its cotangents were computed from must have been parted alike.
"""

from collections.abc import Callable
from typing import Any

from .._dispatch.primitive import Primitive
from .graph import Graph

# For the ops that hold graphs: their text for a backward pass, given their own.
of_texts: dict[Any, Callable[[str], str]] = {}


def for_backward(graph: Graph) -> Graph:
    """The graph itself, if it differentiates no decomposition."""
    primitives = {primitive.op: primitive for primitive in Primitive.defined}
    nodes = list(graph.stored["nodes"])
    for index, (op, _, makes) in enumerate(graph.nodes):
        name, args, *rest = nodes[index]
        if op in primitives and graph.source_bits[makes[0]]:
            nodes[index] = [str(primitives[op].for_backward(tuple(args)).op), args, *rest]
        elif op in of_texts and graph.source_bits[makes[0]]:
            nodes[index] = [name, [args[0], of_texts[op](args[1])], *rest]
    if nodes == graph.stored["nodes"]:
        return graph
    parted = Graph(graph.stored | {"nodes": nodes}, graph.places)
    parted.slots = graph.slots
    return parted
