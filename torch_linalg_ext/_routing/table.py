"""The routes, which follow from the ops' schemas and from what they declare in `_dispatch/routes.py`."""

from collections.abc import Iterator
from typing import Any

import torch

from .. import _ops  # noqa: F401 (it defines the ops)
from .._dispatch import private, routes
from .._dispatch.operator import Operator
from .route import Route


def _in_aten(name: str) -> Any:
    """ATen's overload of that name, or None: not every supported torch has every op."""
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base, None), overload or "default", None)


def _parameters(op: Any) -> list[tuple[str, str]]:
    return [(x.name, str(x.type)) for x in private.schema_arguments(op) if not x.is_out]


def _routes() -> Iterator[Route]:
    for name, alias in routes.aliases.items():
        if aten := _in_aten(name):
            yield Route(aten, alias.body, alias.level, alias.widens, None, routes.layouts.get(alias.body))
    for operator in Operator.defined:
        name = operator.op.name().partition("::")[2]
        aten, level = _in_aten(name), routes.levels.get(operator, "above autograd")
        if aten and level and name not in routes.aliases and _parameters(aten) == _parameters(operator.op):
            exception, layout = routes.exceptions.get(operator), routes.layouts.get(operator)
            yield Route(aten, operator.body, level, bool(operator.widened), exception, layout)


ROUTES = list(_routes())


def out_form(route: Route) -> tuple[Any, list[str]] | None:
    """The overload that writes the route's results to tensors of the caller's, and their names."""
    packet = route.aten.overloadpacket
    for op in (getattr(packet, name) for name in packet.overloads()):
        names = [x.name for x in private.schema_arguments(op) if x.is_out]
        if names and _parameters(op) == _parameters(route.aten):
            return op, names
    return None
