"""`python -m benchmarks.loops`: loops, tables and long tensors, under `fuse` and in eager torch.

The method is that of `fused.py`: float32, one thread, CPU time, and answers compared with torch's first.
"""

import argparse
import functools
import importlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_linalg_ext import fuse, scan, while_loop

from . import loop_steps as steps
from .fused import Call, race

FILTERS = 1024


def likelihood(noise: Tensor, track: Tensor) -> Tensor:
    def step(carry: Any, z: Tensor) -> Any:
        x, P, term = steps.filter_step(torch, carry[0], carry[1], z, noise, steps.MOTION)
        return (x, P, carry[2] + term), None

    total: Tensor = scan(step, (torch.zeros(4, 1), torch.eye(4), torch.zeros(())), track)[0][2]
    return total


def likelihoods_in_torch(noise: Tensor, tracks: Tensor) -> Tensor:
    x, P, total = torch.zeros(len(noise), 4, 1), torch.eye(4), torch.zeros(())
    for z in tracks.unbind(1):
        x, P, term = steps.filter_step(torch, x, P, z, noise, steps.MOTION)
        total = total + term
    return total


def integrate(t: Tensor, h: Tensor, y: Tensor, k: Tensor) -> Any:
    def step(t: Tensor, h: Tensor, y: Tensor) -> Any:
        return steps.ode_step(torch, t, h, y, k)

    return while_loop(lambda t, h, y: t < steps.END, step, (t, h, y))[2]


def integrate_in_torch(t: Tensor, h: Tensor, y: Tensor, k: Tensor) -> Tensor:
    """Items that have finished are dropped."""
    result, places = torch.empty_like(y), torch.arange(len(y))
    while len(places):
        t, h, y = steps.ode_step(torch, t, h, y, k)
        if (done := t >= steps.END).any():
            result[places[done]] = y[done]
            kept = (~done).nonzero()[:, 0]
            t, h, y, k, places = (x[kept] for x in (t, h, y, k, places))
    return result


def forces(tetrahedra: Tensor, inverse_rest: Tensor, vertices: Tensor) -> Tensor:
    each = steps.corner_forces(torch, vertices[tetrahedra], inverse_rest)
    return torch.zeros_like(vertices).index_add(0, tetrahedra.flatten(), each.reshape(-1, 3))


def scores_in_torch(poses: Tensor, *points: Tensor) -> Tensor:
    """In chunks that fit a cache, which is faster than all at once."""
    return torch.cat([steps.score(some, *points) for some in poses.split(8)])


class Program(NamedTuple):
    title: str  # with a place for the size
    size: int
    inputs: Callable[[int], Sequence[Tensor]]
    eager: Callable[..., Tensor]
    item: Callable[..., Tensor]
    dims: tuple[Any, Any] = (0, 0)
    has_gradient: bool = False  # for the first input

    def call(self, function: Callable[..., Tensor], first: Tensor, *others: Tensor) -> Call:
        if not self.has_gradient:
            return lambda: [function(first, *others)]
        first = first.detach().requires_grad_()
        return lambda: torch.autograd.grad(function(first, *others).sum(), first)


_FILTER = Program(
    f"{FILTERS:,} Kalman likelihoods of {{:,}} steps",
    1000,
    functools.partial(steps.filter_inputs, FILTERS),
    likelihoods_in_torch,
    likelihood,
)
# The one with the gradient comes first, so that its first call makes both passes.
PROGRAMS = {
    "gradient": _FILTER._replace(title=f"{_FILTER.title}, with backward", has_gradient=True),
    "filter": _FILTER,
    "ode": Program(
        "{:,} stiff ODEs, each to its end", 16_384, steps.ode_inputs, integrate_in_torch, integrate
    ),
    "mesh": Program(
        "forces of {:,} tetrahedra", 200_000, steps.mesh_inputs, forces, forces, ((0, 0, None), "sum")
    ),
    "score": Program(
        "2,000 poses against {:,} points",
        25_000,
        functools.partial(steps.score_inputs, 2000),
        scores_in_torch,
        steps.score,
        ((0, None, None), 0),
    ),
}


def _seconds(call: Call) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def table(peers: Sequence[str] = (), names: Sequence[str] = tuple(PROGRAMS)) -> Iterator[str]:
    """The lines of the report, in Markdown."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    others = [importlib.import_module(f".loops_{peer.lower()}", __package__) for peer in peers]
    header = ["torch, ms", "`fuse`", "Speed-up", "First call", "Ten times the size", *peers]
    yield f"| Program | {' | '.join(header)} |"
    yield f"| --- |{' ---: |' * len(header)}"
    for name in names:
        program = PROGRAMS[name]
        inputs, fused = program.inputs(program.size), fuse(program.item, *program.dims, strict=True)
        calls = [program.call(function, *inputs) for function in (program.eager, fused)]
        first = _seconds(calls[1])
        of_peers = [module.prepared(name, inputs) for module in others]
        theirs, ours, *rest = race([*calls, *filter(None, of_peers)])
        larger = program.call(fused, *program.inputs(10 * program.size))
        tenfold = min(_seconds(larger) for _ in range(3))
        cells = [f"{1e3 * theirs:,.0f}", f"{1e3 * ours:,.1f}", f"{theirs / ours:.1f}x"]
        cells += [f"{1e3 * each:,.0f}" for each in (first, tenfold)]
        cells += [f"{1e3 * rest.pop(0):,.0f}" if call else "-" for call in of_peers]
        yield f"| {program.title.format(program.size)} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loops", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument(
        "--peers",
        nargs="+",
        default=[],
        choices=["JAX", "Warp"],
        help="JAX needs `pip install jax`, and Warp `pip install warp-lang`",
    )
    arguments = parser.parse_args()
    if "JAX" in arguments.peers:  # which has no switch for its number of threads
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for line in table(arguments.peers, arguments.only):
        print(line, flush=True)


if __name__ == "__main__":
    main()
