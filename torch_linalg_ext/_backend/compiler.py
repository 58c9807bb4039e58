"""The backend: from Dynamo's graph to the function that runs in its place."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from .._dispatch import private
from .._routing import report
from . import routing
from .planning import Planner, Stretch
from .rewriting import rewrite
from .steps import Step, read
from .symbols import Symbols

_RESTS = ("torch", "inductor")


def _rest(settings: dict[str, Any]) -> str:
    options = dict(settings.pop("options", None) or {})
    rest = options.pop("rest", "torch")
    if unknown := [*settings, *options]:
        raise ValueError(f'the backend "torch_linalg_ext" has the one option "rest", but got {unknown[0]!r}')
    if rest not in _RESTS:
        raise ValueError(f'the option "rest" must be "torch" or "inductor", but it is {rest!r}')
    return str(rest)


def _summary(steps: Sequence[Step], plans: Sequence[Stretch]) -> report.Graph:
    regions = []
    for region in (region for plan in plans for region in plan.regions.values()):
        own = sorted(region.group.steps, key=lambda step: step.index)
        batch = tuple(axis.size if type(axis.size) is int else str(axis.size) for axis in region.batch)
        regions.append(report.Region(batch, tuple(step.name for step in own), own[0].place, own[-1].place))
    left = [step for step in steps if step.reason and not all(x.is_number for x in step.given + step.results)]
    boundaries = [report.Boundary(step.name, step.place, step.reason) for step in left]
    return report.Graph(tuple(regions), tuple(boundaries))


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    rest, graph = _rest(settings), module.graph
    symbols = Symbols(graph)
    symbols.detach_sizes()
    steps = read(graph, symbols)
    plans = Planner(steps, symbols, inputs).plan()
    summary, renamed = _summary(steps, plans), dict[fx.Node, fx.Node]()
    for step in steps:
        if step.reason:
            routing.route(step.node)
    for plan in plans:
        rewrite(graph, plan, symbols, renamed)
    graph.lint()
    module.recompile()
    compiled = private.by_inductor(module, inputs) if rest == "inductor" else module.forward

    def run(*args: Any) -> Any:
        if report.listening:
            report.record_graph(summary)
        return compiled(*args)

    return run
