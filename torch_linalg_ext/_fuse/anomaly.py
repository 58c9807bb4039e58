"""Under torch.autograd.detect_anomaly(), finds the op whose derivative has made a NaN."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .execution import on_any_batch, run_flat, sharing
from .program import Program
from .suspension import suspended


def _has_nan(tensors: Sequence[Tensor | None]) -> bool:
    return any(x is not None and bool(x.isnan().any()) for x in tensors)


def explain(backward: Program, operands: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Raises for a first derivative with a NaN, by running its first such item in eager mode."""
    if len(backward.derivatives) == 1 and _has_nan(gradients):
        with suspended():
            on_any_batch(_raise_for_first, backward, [x.detach() for x in operands], ())


def _raise_for_first(
    backward: Program, operands: Sequence[Tensor], _: Any, batch: Sequence[int]
) -> list[Tensor]:
    shared, graph, ((_kind, wrt, of),) = sharing(backward, operands), backward.graph, backward.derivatives
    first, end, summed = 0, len(operands[shared.index(False)]), tuple(range(len(wrt)))

    def of_items(items: Any) -> list[Tensor]:
        return [x if is_shared else x[items] for x, is_shared in zip(operands, shared, strict=True)]

    while end - first > 1:
        middle = (first + end) // 2
        is_early = _has_nan(run_flat(backward, of_items(slice(first, middle)), summed, (middle - first,)))
        first, end = (first, middle) if is_early else (middle, end)

    def check(index: int, given: Sequence[Tensor | None], *_: Any) -> None:
        if _has_nan(given):
            place = f", at {graph.places[index]}" if graph.places[index] else ""
            cause = f"the derivative of {graph.nodes[index].op} returned nan values"
            raise RuntimeError(
                f"fuse: (Batch element {first}): {cause}\n  in the fused function {backward.name}{place}"
            )

    def watch(index: int, outputs: list[Tensor]) -> None:
        for node in {y.grad_fn for y in outputs} - {None}:
            node.register_hook(functools.partial(check, index))  # type: ignore[union-attr]

    inputs = [x.clone().requires_grad_(i in wrt) for i, x in enumerate(of_items(first))]
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        outputs = graph.run(inputs[: -len(of)], watch=watch)
        pairs = [
            (outputs[i], g) for i, g in zip(of, inputs[-len(of) :], strict=True) if outputs[i].requires_grad
        ]
        torch.autograd.backward([y for y, _ in pairs], [g for _, g in pairs])
    return []
