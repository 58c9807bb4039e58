"""The op that every loop and branch of a graph is. Its derivatives are loops too.

    operands   limit, carries, xs, constants          results   carries, ys, sums, steps taken
    the body   carries, a row of each x, constants -> carries, a row of each y, a term of each sum

An item takes min(limit, length) steps: at rows 0, 1, ..., or with `reverse` at the same rows backwards. With
`is_tested` it also stops once its last carry, a truth value, is false. Rows that it does not reach mean
nothing. With `saves`, the last ys are the carries as each step found them. The op's text is the JSON of
those fields, with the body as a graph.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._dispatch import private
from .. import parting
from ..capture.recorder import record
from ..derivatives import Derivative
from ..graph import Graph, Slot, Texts, encode, text_of, under_vmap
from ..limits import Unsupported
from ..list_op import Call, Gradients, ListOp, spread
from ..suspension import current
from .masking import borrowed, count_of, is_mapped, merged

_T = TypeVar("_T")
_MOST_CHECKED = 64  # entries of a gradient that is searched for NaN


@dataclass(eq=False)
class Loop:
    body: Graph
    length: int
    carries: int
    xs: int = 0
    ys: int = 0
    reverse: bool = False
    is_tested: bool = False
    saves: bool = False
    derived: dict[Any, "Loop"] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        carried, inputs, outputs = self.carries, self.body.inputs, self.body.outputs
        counts = (
            self.length,
            carried,
            self.xs,
            self.ys,
            len(inputs) - carried - self.xs,
            len(outputs) - carried - self.ys,
        )
        if min(counts) < 0 or not 0 < self.length < 2**31 or inputs[:carried] != outputs[:carried]:
            raise ValueError("a loop's fields do not fit its body")

    @functools.cached_property
    def text(self) -> str:
        fields = {
            name: getattr(self, name)
            for name in ("length", "carries", "xs", "ys", "reverse", "is_tested", "saves")
        }
        return text_of(fields | {"body": self.body.stored})

    def operands(self, every: Sequence[_T]) -> tuple[_T, Sequence[_T], Sequence[_T], Sequence[_T]]:
        first, second = 1 + self.carries, 1 + self.carries + self.xs
        return every[0], every[1:first], every[first:second], every[second:]

    def results(self, every: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T], Sequence[_T]]:
        """Of the body; or of the op, without the steps taken."""
        return (
            every[: self.carries],
            every[self.carries : self.carries + self.ys],
            every[self.carries + self.ys :],
        )

    def slots(self) -> list[Slot]:
        carries, ys, sums = self.results(self.body.outputs)
        return [*carries, *(Slot((self.length, *y.shape), y.dtype) for y in ys), *sums, Slot((), torch.int64)]

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        LOOPS[self.text] = self
        return list(LOOP(list(operands), self.text))

    def cached(self, key: Any, make: Callable[[], "Loop"]) -> "Loop":
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]

    def saving(self) -> "Loop":
        stored, end = self.body.stored, self.carries + self.ys
        found = [[i, *slot] for i, slot in enumerate(stored["inputs"][: self.carries])]
        body = Graph(
            stored | {"outputs": [*stored["outputs"][:end], *found, *stored["outputs"][end:]]},
            self.body.places,
        )
        return replace(self, body=body, ys=self.ys + self.carries, saves=True)

    @functools.cached_property
    def for_backward(self) -> "Loop":
        body = parting.for_backward(self.body)
        return self if body is self.body else replace(self, body=body)

    def moving(self, inputs: Sequence[int]) -> list[int]:
        """The body's inputs that have a derivative at some step, if these have one at first."""
        found = set(inputs)
        while more := {i for i in range(self.carries) if self._feeds(found, i)} - found:
            found |= more
        return sorted(found)

    def _feeds(self, inputs: set[int], output: int) -> bool:
        return self.body.outputs[output].is_differentiable and not inputs.isdisjoint(
            self.body.sources[output]
        )

    def moved(self, inputs: Sequence[int]) -> list[int]:
        """The body's outputs that follow from those inputs."""
        return [
            i
            for i in range(len(self.body.outputs))
            if (i in inputs if i < self.carries else self._feeds(set(inputs), i))
        ]


LOOPS: Texts[Loop] = Texts(lambda stored: Loop(**stored | {"body": Graph(stored["body"])}))


def _in_eager_mode(operands: Sequence[Tensor], text: str, mapped: bool = True) -> list[Tensor]:
    loop = LOOPS[text]
    limit, carries, xs, constants = loop.operands(operands)
    _, y_slots, sum_slots = loop.results(loop.body.outputs)
    steps: Any = limit.clamp(0, loop.length)
    active, taken, rows = steps > 0, torch.zeros_like(limit), []
    steps = steps if is_mapped(steps) else int(steps)
    sums = [limit.new_zeros(shape, dtype=dtype) for shape, dtype in sum_slots]
    for step in range(loop.length):
        some, every = count_of(active)
        if not some:
            break
        place: Any = steps - 1 - step if loop.reverse else step
        inputs = [
            *carries,
            *(x[place] if type(place) is int else x[place.clamp_min(0)[None]][0] for x in xs),
            *constants,
        ]
        inputs = inputs if every else [borrowed(x, active) for x in inputs]
        new, ys, terms = loop.results(loop.body.run(inputs, mapped=mapped))
        added = list(map(torch.add, sums, terms))
        carries, sums = (new, added) if every else (merged(active, new, carries), merged(active, added, sums))
        rows.append(ys)
        taken = taken + active
        active = active & (steps > step + 1) & (carries[-1] if loop.is_tested else True)

    stacked = []
    for i, (shape, dtype) in enumerate(y_slots):
        y = torch.stack([row[i] for row in rows] or [limit.new_zeros(shape, dtype=dtype)])
        places = torch.arange(loop.length, device=y.device)
        stacked.append(y[(steps - 1 - places if loop.reverse else places).clamp(0, len(y) - 1)])
    return [*(x.clone() for x in carries), *stacked, *sums, taken]


def _backward_loop(loop: Loop, wrt: Sequence[int], of: Sequence[int]) -> Loop:
    """Each step is computed again from the carries that it found."""
    body, carried = loop.body, sum(i < loop.carries for i in of)
    stepped, rows = loop.carries + loop.xs, sum(i < loop.carries + loop.ys for i in of) - carried
    cotangents = [body.outputs[i] for i in of]

    def step(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        rest = iter(inputs)
        counts = carried, stepped, rows, len(body.inputs) - stepped, len(of) - carried - rows
        g_carries, own, g_ys, constants, g_sums = ([next(rest) for _ in range(count)] for count in counts)
        given = [*own, *constants, *g_carries, *g_ys, *g_sums]
        return Derivative("vjp", tuple(wrt), tuple(of)).applied(body.run, given)

    slots = [
        *(*cotangents[:carried], *body.inputs[:stepped], *cotangents[carried : carried + rows]),
        *(*body.inputs[stepped:], *cotangents[carried + rows :]),
    ]
    ys = sum(i < stepped for i in wrt) - carried
    return Loop(record(step, slots), loop.length, carried, stepped + rows, ys, not loop.reverse)


def _with_tangents(loop: Loop, wrt: Sequence[int], of: Sequence[int]) -> Loop:
    """Its carries, xs and constants are the loop's own, each kind followed by its tangents."""
    body, carried = loop.body, sum(i < loop.carries for i in wrt)
    stepped, rows = loop.carries + loop.xs, sum(i < loop.carries + loop.xs for i in wrt) - carried
    tangents = [body.inputs[i] for i in wrt]

    def step(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        rest = iter(inputs)
        counts = loop.carries, carried, loop.xs, rows, len(body.inputs) - stepped, len(wrt) - carried - rows
        carries, d_carries, xs, d_xs, constants, d_constants = (
            [next(rest) for _ in range(count)] for count in counts
        )
        given = [*carries, *xs, *constants, *d_carries, *d_xs, *d_constants]
        outputs, moved = Derivative("jvp", tuple(wrt), tuple(of)).with_tangents(body.run, given)
        return [*outputs[: loop.carries], *moved]

    slots = [
        *(*body.inputs[: loop.carries], *tangents[:carried]),
        *(*body.inputs[loop.carries : stepped], *tangents[carried : carried + rows]),
        *(*body.inputs[stepped:], *tangents[carried + rows :]),
    ]
    ys = sum(i < loop.carries + loop.ys for i in of) - carried
    return Loop(record(step, slots), loop.length, loop.carries + carried, loop.xs + rows, ys, loop.reverse)


def _or_zeros(given: Gradients, places: Sequence[int], slots: Sequence[Slot], like: Tensor) -> list[Tensor]:
    return [
        like.new_zeros(slots[i].shape, dtype=slots[i].dtype) if (x := given[i]) is None else x for i in places
    ]


def _doubt(derivatives: Sequence[Tensor]) -> None:
    """A carry with no derivative at the first step was given zeros, and zero times infinity is NaN. Eager
    mode needs no such zeros, so the items that have a NaN go there."""
    for x in derivatives if current.recorder is None else ():
        if x.numel() <= _MOST_CHECKED:
            torch.ops.aten._is_any_true(x.isnan())


def _before_computing_again(operands: Sequence[Tensor]) -> None:
    """A derivative of a backward loop reaches each autograd.Function apart from that of the loop itself."""
    session = current.recorder and current.recorder.session
    if session and (bent := [x.name for x in session.backwards if not x.is_linear]):
        session.splits_cotangents = True
        if any(private.levels_with_grad(x) > 1 for x in operands):
            raise Unsupported(
                f"a loop or a branch is differentiated twice, and {bent[0]}.backward may not be linear",
                "use Python's loop",
            )


class _Loop(ListOp):
    schema = "_loop(Tensor[] operands, str loop) -> Tensor[]"

    def compute(self, operands: Sequence[Tensor], text: str) -> Sequence[Tensor]:
        return [y.contiguous() for y in _in_eager_mode(operands, text, False)]

    def fake(self, operands: Sequence[Tensor], text: str) -> list[Tensor]:
        return [operands[0].new_empty(shape, dtype=dtype) for shape, dtype in LOOPS[text].slots()]

    def batched(self, size: int, dims: Sequence[int | None], operands: Sequence[Tensor], text: str) -> Any:
        """A loop over the mapped dimension, so that each of its entries takes its own number of steps."""
        order = sorted(range(len(operands)), key=lambda i: dims[i] is None)
        moved = [operands[i] if dims[i] is None else operands[i].movedim(dims[i], 0) for i in order]  # type: ignore[arg-type]
        inputs = [encode(Slot.of(x if dims[i] is None else x[0])) for i, x in zip(order, moved, strict=True)]
        slots = LOOPS[text].slots()
        node = [
            str(self.op),
            [[{"value": order.index(i)} for i in range(len(order))], text],
            {},
            True,
            len(slots),
        ]
        outputs = [[len(inputs) + i, *encode(slot)] for i, slot in enumerate(slots)]
        body = Graph({"inputs": inputs, "nodes": [node], "outputs": outputs})
        loop = Loop(body, size, 0, sum(dim is not None for dim in dims), len(slots))
        return loop(torch.full((), size, device=operands[0].device), *moved)[:-1]

    def in_parts(self, operands: Sequence[Tensor], text: str) -> Sequence[Tensor] | None:
        loop = LOOPS[text]
        if private.any_requires_grad(*operands) and loop.for_backward is not loop:
            return loop.for_backward(*operands)
        if loop.saves or loop.length == 1 or not loop.carries or not private.any_requires_grad(*operands):
            return None
        outputs, end = loop.cached("saving", loop.saving)(*operands), loop.carries + loop.ys
        return [*outputs[:end], *outputs[end + loop.carries :]]

    def save(self, outputs: Sequence[Tensor], text: str) -> Sequence[Tensor]:
        loop = LOOPS[text]
        end = loop.carries + loop.ys
        return *outputs[end - loop.carries * loop.saves : end], outputs[-1]

    def vjp(self, call: Call, cotangents: Gradients) -> Gradients:
        loop = LOOPS[call.options[0]]
        (*found, taken), (_, carries, xs, constants) = call.saved, loop.operands(call.operands)
        moving = loop.moving([i for i, needed in enumerate(call.needed[1:]) if needed])
        given = {i for i in loop.moved(moving) if cotangents[i] is not None}
        used = set(given)
        while (
            more := {i for y in used for i in loop.body.sources[y] if i < loop.carries and i in moving} - used
        ):
            used |= more
        of = sorted(used)
        wrt = [
            i
            for i in moving
            if (i in used if i < loop.carries else any(i in loop.body.sources[y] for y in of))
        ]
        if not wrt:
            return [None] * len(call.operands)

        _before_computing_again(call.operands)
        backward = loop.cached(("vjp", *wrt, None, *of), lambda: _backward_loop(loop, wrt, of))
        every = _or_zeros(cotangents, of, loop.slots(), taken)
        first, second = backward.carries, sum(i < loop.carries + loop.ys for i in of)
        found = found or [x[None] for x in carries]
        gradients = backward(
            taken, *every[:first], *found, *xs, *every[first:second], *constants, *every[second:]
        )[:-1]
        if used != given and loop.length > 1:
            _doubt([g for i, g in zip(wrt, gradients, strict=True) if call.needed[1 + i]])
        return None, *spread(gradients, wrt, len(call.operands) - 1)

    def jvp(self, call: Call, tangents: Gradients) -> Gradients:
        loop = LOOPS[call.options[0]]
        taken, (_, carries, xs, constants) = call.saved[-1], loop.operands(call.operands)
        given = [i for i, d in enumerate(tangents[1:]) if d is not None]
        wrt = loop.moving(given)
        of, slots = loop.moved(wrt), loop.slots()
        # Autograd insists on a tangent for every real output.
        still = [i for i, slot in enumerate(slots) if slot.is_differentiable and i not in of]
        tangents_out = spread(_or_zeros([None] * len(slots), still, slots, taken), still, len(slots))
        if not of:
            return tangents_out
        forward = loop.cached(("jvp", *wrt), lambda: _with_tangents(loop, wrt, of))
        every = _or_zeros(tangents[1:], wrt, loop.body.inputs, taken)
        first, second = forward.carries - loop.carries, sum(i < loop.carries + loop.xs for i in wrt)
        moved = forward(
            taken, *carries, *every[:first], *xs, *every[first:second], *constants, *every[second:]
        )
        if wrt != given and loop.length > 1:
            _doubt(moved[loop.carries : -1])
        for i, d in zip(of, moved[loop.carries : -1], strict=True):
            tangents_out[i] = d
        return tangents_out


LOOP = _Loop().op
under_vmap[LOOP] = _in_eager_mode


def _text_for_backward(text: str) -> str:
    loop = LOOPS[text].for_backward
    LOOPS[loop.text] = loop
    return loop.text


parting.of_texts[LOOP] = _text_for_backward
