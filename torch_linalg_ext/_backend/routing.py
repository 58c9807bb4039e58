"""torch's linear algebra as ours, by the routes of `override`: always in a region, elsewhere if faster."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, fx

from .._dispatch import routes
from .._routing import enable
from .._routing.functions import NAMESPACE as NAMESPACE
from .._routing.functions import Overload, bind, has_subclass
from .symbols import example_of, has_examples


def _bound(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Overload, list[Any]] | None:
    function = Tensor.matmul if function is operator.matmul else function
    return bind(function, args, kwargs) if kwargs.get("out") is None else None


def as_ours(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls the function on tensors without values. A program has its own products."""
    found = _bound(function, args, kwargs)
    if found and not found[0].route.is_product:
        overload, values = found
        try:
            return overload.route.insisting(values)
        except routes.Declined:
            pass
    return function(*args, **kwargs)


def route(node: fx.Node) -> None:
    """Lets a node that runs on torch ask its route first, unless the answer is known to be no."""
    if enable.is_enabled or node.op not in ("call_function", "call_method"):
        return
    function = getattr(Tensor, node.target, None) if node.op == "call_method" else node.target  # type: ignore[arg-type]
    if not isinstance(function, Hashable) or not has_examples(node):
        return
    found = _bound(function, *fx.map_arg((node.args, dict(node.kwargs)), example_of))
    if found is None:
        return
    overload, values = found
    if has_subclass(values) or (overload.route.has_products and overload.route.refusal(values)):
        return
    node.args, node.kwargs = overload.arguments(overload.gathered(node.args, dict(node.kwargs)))
    node.op, node.target = "call_function", overload.traceable
