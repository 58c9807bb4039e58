"""For each kind of op, the dimensions along which it treats positions alike and apart.

A rule labels dimensions as `einsum` does. Each output has each label once, and what it holds at a position
along that label is one and the same function of what the operands hold at that position. An op may do
anything along a dimension without a label. An op without a rule is never fused.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._dispatch import private
from .._dispatch.primitive import NAMESPACE, Primitive
from .steps import Op, Value
from .symbols import size_of

Labels = Sequence[Hashable]  # None where a dimension has none
Dim = tuple[Value, int]

# What an item's op is, if not the same op with the same arguments.
RESHAPE, EXPAND, REPEAT, FILL, ALIAS, CONSTANT = "reshape", "expand", "repeat", "fill", "alias", "constant"
# Kinds that keep their arguments.
POINTWISE, PRODUCT, KERNEL, SUM, OTHER = "pointwise", "product", "kernel", "sum", "other"

FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}
_MASKS = (torch.bool, torch.uint8)


@dataclass
class Flow:
    kind: str
    links: list[list[Dim]] = field(default_factory=list)  # the dimensions that share each label
    own: list[Dim] = field(default_factory=list)  # those without one
    table: Value | None = None  # an operand that is only picked from, along its dimensions without labels


def _flow(
    op: Op,
    operands: Sequence[tuple[Value, Labels]],
    labels: Labels,
    kind: str = OTHER,
    *,
    broadcasts: bool = False,
    outputs: Sequence[Labels] = (),
) -> Flow:
    """A label holds only if its dimensions have one size, or size 1 where the op `broadcasts`."""
    flow, links = Flow(kind), dict[Hashable, list[Dim]]()
    made = list(zip(op.outputs, outputs or [labels] * len(op.outputs), strict=True))
    for x, names in (*made, *operands):
        for dim, name in zip(range(x.ndim), names, strict=True):
            (flow.own if name is None or name not in labels else links.setdefault(name, [])).append((x, dim))
    for link in links.values():
        size = link[0][0].shape[link[0][1]]
        link = [(x, dim) for x, dim in link if not broadcasts or x.shape[dim] != 1 or size == 1]
        if all(x.shape[dim] == size for x, dim in link):
            flow.links.append(link)
        else:
            flow.own += link
    return flow


_RULES: dict[str, Callable[[Op], Flow | None]] = {}


def _rule(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _from_right(ndim: int) -> list[int]:
    return list(range(-ndim, 0))


def _dims(dims: Any, ndim: int) -> list[int]:
    return [int(dim) % max(ndim, 1) for dim in (dims if isinstance(dims, (list, tuple)) else [dims])]


def _except(ndim: int, dims: Any) -> list[int | None]:
    without = _dims(dims, ndim)
    return [None if dim in without else dim for dim in range(ndim)]


@_rule(
    "alias detach clone _to_copy copy fill zero _conj _neg_view conj_physical _conj_physical lift_fresh_copy "
    "masked_fill where complex polar floor_divide rsub __and__ __or__ __xor__ __iand__ __ior__ __ixor__ "
    "__lshift__ __rshift__ gelu silu elu softplus leaky_relu hardtanh"
)
def _pointwise(op: Op) -> Flow | None:
    if any(x.ndim > op.outputs[0].ndim for x in op.operands):
        return None
    operands = [(x, _from_right(x.ndim)) for x in op.operands]
    return _flow(op, operands, _from_right(op.outputs[0].ndim), POINTWISE, broadcasts=True)


@_rule("expand")
def _expand(op: Op) -> Flow:
    x, y = op.args[0], op.outputs[0]
    return _flow(op, [(x, _from_right(x.ndim))], _from_right(y.ndim), EXPAND, broadcasts=True)


@_rule("repeat")
def _repeat(op: Op) -> Flow:
    x, y = op.args[0], op.outputs[0]
    return _flow(op, [(x, _from_right(x.ndim))], _from_right(y.ndim), REPEAT, broadcasts=True)


@_rule("view _unsafe_view squeeze unsqueeze")
def _reshape(op: Op) -> Flow | None:
    """It keeps the order of all the entries, and so needs no labels."""
    return None if private.op_name(op.target)[1] == "dtype" else Flow(RESHAPE)


@_rule("scalar_tensor " + " ".join(f"{name} {name}_like new_{name}" for name in FILLS))
def _filled(op: Op) -> Flow:
    return _flow(op, [], range(op.outputs[0].ndim), FILL)


@_rule("lift_fresh eye arange linspace")
def _constant(op: Op) -> Flow | None:
    if op.operands:
        return _pointwise(op) if op.name == "lift_fresh" else None
    return _flow(op, [], [None] * op.outputs[0].ndim, CONSTANT if op.name == "lift_fresh" else OTHER)


@_rule("permute transpose t")
def _permuted(op: Op) -> Flow:
    x = op.args[0]
    order = _dims(op.args[1], x.ndim) if op.name == "permute" else list(range(x.ndim))
    if op.name != "permute" and x.ndim > 1:
        i, j = _dims(op.args[1:] or (0, 1), x.ndim)
        order[i], order[j] = j, i
    return _flow(op, [(x, range(x.ndim))], order)


@_rule("slice")
def _slice(op: Op) -> Flow:
    """A slice with the size of its dimension is all of it."""
    x = op.args[0]
    if x.shape == op.outputs[0].shape:
        return _flow(op, [(x, range(x.ndim))], range(x.ndim), ALIAS)
    return _along(op)


@_rule(
    "cat split split_with_sizes unsafe_split cumsum cumprod _softmax _log_softmax sort gather scatter "
    "scatter_add flip roll tril triu constant_pad_nd slice_scatter"
)
def _along(op: Op) -> Flow | None:
    """All its tensors have the same dimensions."""
    ndim, dims = op.outputs[0].ndim, op.named.get("dim", op.named.get("dims"))
    if op.name in ("tril", "triu"):
        dims = -2, -1
    elif op.name == "constant_pad_nd":
        dims = [-1 - place // 2 for place, width in enumerate(op.args[1]) if size_of(width) != 0]
    elif op.name == "roll" and not dims:
        dims = list(range(ndim))
    if any(x.ndim != ndim for x in op.operands) or op.named.get("sparse_grad"):
        return None
    return _flow(op, [(x, _except(ndim, dims)) for x in op.operands], _except(ndim, dims))


@_rule("linalg_cross")
def _cross(op: Op) -> Flow:
    labels = _except(op.outputs[0].ndim, op.named["dim"])
    return _flow(op, [(x, labels) for x in op.operands], labels, broadcasts=True)


@_rule("stack")
def _stack(op: Op) -> Flow:
    labels = _except(op.outputs[0].ndim, op.named["dim"])
    return _flow(op, [(x, [name for name in labels if name is not None]) for x in op.operands], labels)


@_rule(
    "select unbind sum mean prod amax amin any all argmax argmin linalg_vector_norm logsumexp var std "
    "var_mean std_mean max min median"
)
def _reduced(op: Op) -> Flow | None:
    x, dims = op.args[0], op.named.get("dim")
    if len(op.operands) > 1:
        return None
    labels = _except(x.ndim, list(range(x.ndim)) if dims is None or dims == [] else dims)
    kept = labels if op.outputs[0].ndim == x.ndim else [name for name in labels if name is not None]
    return _flow(op, [(x, labels)], kept, SUM if op.name in ("sum", "mean") else OTHER)


@_rule("diagonal")
def _diagonal(op: Op) -> Flow:
    labels = _except(op.args[0].ndim, (op.named["dim1"], op.named["dim2"]))
    return _flow(op, [(op.args[0], labels)], [*(name for name in labels if name is not None), None])


@_rule("diag_embed")
def _diag_embed(op: Op) -> Flow:
    labels = _except(op.outputs[0].ndim, (op.named["dim1"], op.named["dim2"]))
    return _flow(op, [(op.args[0], [*(name for name in labels if name is not None), None])], labels)


@_rule("view_as_real view_as_complex")
def _parts(op: Op) -> Flow:
    x, y = op.args[0], op.outputs[0]
    labels = [*range(min(x.ndim, y.ndim)), None]
    return _flow(op, [(x, labels[: x.ndim])], labels[: y.ndim])


_PRODUCTS = {"mm": "ik,kj,ij", "bmm": "bik,bkj,bij", "mv": "ik,k,i", "dot": "k,k,", "vdot": "k,k,"}
_PRODUCTS |= {"addmm": _PRODUCTS["mm"], "baddbmm": _PRODUCTS["bmm"], "addmv": _PRODUCTS["mv"]}


@_rule(" ".join(_PRODUCTS))
def _product(op: Op) -> Flow:
    (*terms, A, B), (left, right, labels) = op.operands, map(list, _PRODUCTS[op.name].split(","))
    added = [(x, labels[len(labels) - x.ndim :]) for x in terms]
    return _flow(op, [*added, (A, left), (B, right)], labels, PRODUCT, broadcasts=True)


def _picked(x: Value, indices: Sequence[Value | None]) -> tuple[Labels, Labels, list[Any]] | None:
    """Labels for x[indices]: of x, of the result, and the indices with theirs."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in _MASKS for index in given.values()):
        return None
    others = [dim for dim in range(x.ndim) if dim not in given]
    place = min(given) if max(given) - min(given) < len(given) else 0  # first, unless they are adjacent
    block = _from_right(max(index.ndim for index in given.values()))
    labelled = [(index, _from_right(index.ndim)) for index in given.values()]
    return _except(x.ndim, list(given)), [*others[:place], *block, *others[place:]], labelled


@_rule("index index_select embedding")
def _gathered(op: Op) -> Flow | None:
    x, indices = op.args[0], op.args[1]
    if op.name == "embedding":
        indices = [None if op.named["scale_grad_by_freq"] or op.named["sparse"] else indices]
    elif op.name == "index_select":
        indices = [*[None] * _dims(op.args[1], x.ndim)[0], op.args[2] if x.ndim and op.args[2].ndim else None]
    if (found := _picked(x, indices)) is None:
        return None
    flow = _flow(op, [(x, found[0]), *found[2]], found[1], broadcasts=True)
    flow.table = None if x in indices else x
    return flow


@_rule("index_put")
def _put(op: Op) -> Flow | None:
    """The indices are the same along every label."""
    x, indices, values = op.args[:3]
    if (found := _picked(x, indices)) is None or values.ndim > len(found[1]):
        return None
    labels, picked, labelled = found
    operands = [(x, labels), (values, picked[len(picked) - values.ndim :]), *labelled]
    return _flow(op, operands, labels, broadcasts=True)


def ranks_of(op: Op) -> tuple[int, ...]:
    """Of a primitive's operands; empty for any other op."""
    return next((primitive.ranks for primitive in Primitive.defined if primitive.op is op.target), ())


def _primitive(op: Op) -> Flow | None:
    """The batches of its operands broadcast, and lead its outputs."""
    ranks = ranks_of(op)
    if not ranks or op.name in ("_allclose", "_raise_where"):
        return None
    if op.operands != list(op.args[: len(ranks)]):
        return None
    pairs = list(zip(op.operands, ranks, strict=True))
    batch = _from_right(max(x.ndim - rank for x, rank in pairs))
    operands = [(x, [*_from_right(x.ndim - rank), *[None] * rank]) for x, rank in pairs]
    outputs = [[*batch, *[None] * (y.ndim - len(batch))] for y in op.outputs]
    return _flow(op, operands, batch, KERNEL, broadcasts=True, outputs=outputs)


def reads(op: Op) -> list[Value]:
    """The operands whose values matter."""
    return [] if op.flow.kind == FILL else op.operands


def flow_of(op: Op) -> Flow | None:
    if not op.outputs or torch.Tag.inplace_view in op.target.tags:
        return None
    if op.target.namespace == NAMESPACE:
        return _primitive(op)
    if op.name in _RULES:
        return _RULES[op.name](op)
    return _pointwise(op) if torch.Tag.pointwise in op.target.tags else None
