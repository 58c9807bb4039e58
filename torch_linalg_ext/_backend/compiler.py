"""The backend: from Dynamo's graph to the function that runs in its place."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from .._dispatch import private
from .._routing import report
from . import checkpoints, functions, routing
from .planning import Planner, Stretch
from .rewriting import rewrite
from .steps import NUMBER, Step, read
from .symbols import Symbols

_RESTS = ("torch", "inductor")
_FUNCTION = "autograd_function_apply"


def _rest(settings: dict[str, Any]) -> str:
    options = dict(settings.pop("options", None) or {})
    rest = options.pop("rest", "torch")
    if unknown := [*settings, *options]:
        raise ValueError(f'the backend "torch_linalg_ext" has the one option "rest", but got {unknown[0]!r}')
    if rest not in _RESTS:
        raise ValueError(f'the option "rest" must be "torch" or "inductor", but it is {rest!r}')
    return str(rest)


def _describe(summary: report.Graph, steps: Sequence[Step], plans: Sequence[Stretch]) -> None:
    for region in (region for plan in plans for region in plan.regions.values()):
        own = sorted(region.group.steps, key=lambda step: step.index)
        batch = tuple(axis.size if type(axis.size) is int else str(axis.size) for axis in region.batch)
        names = tuple(step.name for step in own)
        summary.regions.append(report.Region(batch, names, own[0].place, own[-1].place))
    for step in steps:
        if step.reason and any(not x.is_number for x in step.results or step.given) and step.reason != NUMBER:
            summary.boundaries.append(report.Boundary(step.name, step.place, step.reason))


def _fuse(graph: fx.Graph, symbols: Symbols, summary: report.Graph) -> None:
    symbols.settle()
    symbols.detach_sizes()
    try:
        steps = read(graph)
        plans = Planner(steps, symbols).plan()
    except Exception as error:  # the graph is still whole
        warnings.warn(
            f"torch_linalg_ext: a graph is not fused, since its analysis raised {error!r}", stacklevel=1
        )
        return
    _describe(summary, steps, plans)
    renamed: dict[fx.Node, fx.Node] = {}
    for plan in plans:
        rewrite(graph, plan, symbols, renamed)


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _restore(module: fx.GraphModule) -> None:
    """For a graph that runs as it is, with its subgraphs."""
    for inner in module.modules():
        for node in inner.graph.nodes if isinstance(inner, fx.GraphModule) else ():
            if _name(node) == "tag_activation_checkpoint":
                checkpoints.restore(node)
            elif _name(node) == _FUNCTION:
                functions.restore(node, *(getattr(inner, x.target).graph for x in node.args[:2]))


def _transform(module: fx.GraphModule, symbols: Symbols | None, summary: report.Graph) -> None:
    """Without symbols, ops are only routed."""
    graph = module.graph
    # A backward pass runs under a state of autocast that is not known here.
    is_cast = private.is_any_autocast_enabled() or any("autocast" in str(node.target) for node in graph.nodes)
    if symbols:
        _fuse(graph, symbols, summary)
    for node in graph.nodes:
        routing.route(node)
        if node.op == "get_attr" and isinstance(inner := getattr(module, node.target, None), fx.GraphModule):
            is_method = all(_name(user) == _FUNCTION for user in node.users)
            fuses = symbols and is_method and not is_cast
            _transform(inner, Symbols(inner.graph, outer=symbols) if fuses else None, summary)
    graph.lint()
    module.recompile()


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    rest, summary = _rest(settings), report.Graph([], [])
    if rest == "torch":
        _restore(module)
    _transform(module, Symbols(module.graph, inputs), summary)
    compiled = private.by_inductor(module, inputs) if rest == "inductor" else module.forward

    def run(*args: Any) -> Any:
        if report.listening:
            report.record_graph(summary)
        return compiled(*args)

    return run
