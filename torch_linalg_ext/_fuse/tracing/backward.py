"""Keeps a backward pass true if an autograd.Function's `backward` reads something that has changed since the
forward pass. It is then recorded again, and that one backward pass runs in eager mode. So does one that will
be differentiated, if such a method reads any state: the later pass calls the method again."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch import private
from .. import stages
from ..capture.draft import Session
from ..capture.early import State
from ..capture.recorder import Recorder
from ..control.custom import CUSTOM, RENEWALS, Backward, Function
from ..control.loop import LOOP
from ..graph import Graph, encode, text_of
from ..limits import Unsupported
from ..list_op import spread
from ..program import Program
from ..suspension import suspended
from .calls import around_users_code
from .scripts import scripts_interpreted
from .second_pass import Apart, HiddenGraph, can_hide
from .trace import Trace

_keys = itertools.count()


def _recorded_again(backward: Backward, before: State | None, device: torch.device) -> tuple[Any, Any]:
    """Its graph, with the same inputs, and the places of its results. New tensors are constants in it."""
    edited = before.edited() if before else set(map(id, backward.closed))
    recorder = Recorder(
        Session(device, functools.partial(around_users_code, numbers=None, default_device=None))
    )

    def run(tensors: list[Tensor]) -> Any:
        for x, own in zip(backward.closed[::-1], tensors[::-1], strict=False):
            if id(x) not in backward.outside or (x.requires_grad and id(x) not in edited):
                recorder.replace(x, own)
        return backward.run(tensors)

    try:
        with scripts_interpreted():
            gradients, places = recorder.run(run, backward.slots)
            stored = recorder.stored(gradients)
        if torch.is_grad_enabled() and private.any_requires_grad(*recorder.captured):
            raise Unsupported("a second derivative needs a tensor that it did not read then")
    except Unsupported as error:
        raise RuntimeError(
            f"fuse: what the backward of {backward.name} reads has changed since the forward pass, "
            f"and {error}. Apply that function outside the fused one."
        ) from None
    with suspended():
        constants: list[Any] = [
            ["tensor", encode((x.flatten().tolist(), x.shape, x.dtype)), {}, True, 1]
            for x in recorder.captured
        ]
    inputs = stored["inputs"][: len(backward.slots)]
    return stored | {"inputs": inputs, "nodes": [*constants, *stored["nodes"]]}, places


def _with_backwards(
    stored: dict[str, Any], fresh: dict[int, tuple[Any, Any]], renewal: int
) -> dict[str, Any]:
    """A stored graph, with other graphs for the backward methods of those numbers."""
    nodes = list(stored["nodes"])
    for index, (name, args, *rest) in enumerate(nodes):
        if name not in (str(LOOP), str(CUSTOM)):
            continue
        held = json.loads(args[1])
        if name == str(LOOP):
            held["body"] = _with_backwards(held["body"], fresh, renewal)
        else:
            held["graphs"] = {
                key: _with_backwards(graph, fresh, renewal) for key, graph in held["graphs"].items()
            }
            held["renewal"] = renewal
            if held["number"] in fresh:
                held["graphs"]["backward"], held["returned"]["backward"] = fresh[held["number"]]
        nodes[index] = [name, [args[0], text_of(held)], *rest]
    return stored | {"nodes": nodes}


class _Renewal:
    """Serves the backward passes through the gradients of one."""

    def __init__(self, trace: Trace, states: Sequence[State | None], device: torch.device) -> None:
        self._trace, self._states, self._device, self.key = trace, states, device, next(_keys)

    def __call__(self, function: Function) -> Function:
        if function.number < 0:
            return function
        backward, state = self._trace.backwards[function.number], self._states[function.number]
        stored, places = _recorded_again(backward, state, self._device)
        return dataclasses.replace(
            function,
            graphs=function.graphs | {"backward": Graph(stored)},
            returned=function.returned | {"backward": places},
        )


class _Call:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.moving = trace, list[int]()  # the outputs that have gradients
        self.states = [x.reading.state() if trace.guard else x.reading.first for x in trace.backwards]
        self.is_linear = all(x.is_linear for x in trace.backwards)
        self.is_transformed = private.are_transforms_active() or private.in_dual_level()
        self.hidden: HiddenGraph | None = None

    def changed(self) -> list[int]:
        return [i for i, x in enumerate(self.trace.backwards) if not x.reading.is_as(self.states[i])]

    def may_change_later(self) -> bool:
        """Whether the user's code can run between this backward pass and one through its results."""
        return torch.is_grad_enabled() and not private.are_transforms_active() and self.reads_state()

    def reads_state(self) -> bool:
        return any(x.reading.reads_state() for x in self.trace.backwards)

    def may_hide(self) -> bool:
        """Whether a method is not linear, or may cease to be."""
        return not self.is_linear or self.reads_state()

    def hides(self, cotangents: Sequence[Any]) -> bool:
        """Whether this backward pass goes through the hidden graph."""
        if self.hidden or self.is_transformed or not torch.is_grad_enabled():
            return self.hidden is not None
        return not self.is_linear or (self.reads_state() and can_hide(cotangents))

    def in_eager_mode(
        self, changed: Sequence[int], operands: Sequence[Tensor], renewal: int = -1
    ) -> Callable[..., list[Tensor]]:
        """The call, as a function from the operands at some places to the outputs at others."""
        trace, device = self.trace, self._device(operands)
        fresh = {i: _recorded_again(trace.backwards[i], self.states[i], device) for i in changed}
        graph = Graph(_with_backwards(trace.program.graph.stored, fresh, renewal), trace.program.graph.places)
        program = Program(trace.program.name, trace.program.strict, graph).for_backward

        def function(wrt: Sequence[int], places: Sequence[int], *some: Tensor) -> list[Tensor]:
            replaced = dict(zip(wrt, some, strict=True))
            inputs = [replaced.get(i, x).to(device) for i, x in enumerate(operands)]
            outputs = stages.mapped(program, inputs, [None if x else 0 for x in trace.shared], trace.summed)
            return [outputs[i] for i in places]

        return function

    def _device(self, operands: Sequence[Tensor]) -> torch.device:
        return operands[self.trace.shared.index(False)].device

    def gradients(
        self,
        changed: Sequence[int],
        operands: Sequence[Tensor],
        needed: Sequence[bool],
        cotangents: Sequence[Any],
    ) -> list[Any]:
        renewal = (
            _Renewal(self.trace, self.states, self._device(operands)) if torch.is_grad_enabled() else None
        )
        given = {i: g for i, g in zip(self.moving, cotangents, strict=True) if g is not None}
        sources = self.trace.program.graph.sources
        wrt = [i for i in range(len(operands)) if needed[i] and any(i in sources[y] for y in given)]
        eager = self.in_eager_mode(changed, operands, renewal.key if renewal else -1)
        function = functools.partial(eager, wrt, list(given))
        found = private.pulled_back(function, [operands[i] for i in wrt], list(given.values())) if wrt else ()
        for g in found:
            node: Any = g.grad_fn
            if renewal and node:
                RENEWALS[renewal.key] = node.metadata["fuse"] = renewal  # which keeps it alive
        return spread(found, wrt, len(operands))

    def hidden_gradients(
        self, operands: Sequence[Tensor], needed: Sequence[bool], cotangents: Sequence[Any], link: Tensor
    ) -> list[Any]:
        wrt = [i for i in range(len(operands)) if needed[i]]
        if self.hidden is None:
            self._renewal = _Renewal(self.trace, self.states, self._device(operands))
            RENEWALS[self._renewal.key] = self._renewal
            function = functools.partial(
                self.in_eager_mode((), operands, self._renewal.key), wrt, self.moving
            )
            self.hidden = HiddenGraph(function, [operands[i] for i in wrt])
        return spread(self.hidden.gradients(cotangents, link), wrt, len(operands))


class _Diverted(torch.autograd.Function):
    """Of a call, its moving outputs and its operands. It returns the outputs, and hands their gradients
    either to the fused backward pass or past it. A last output is the link of second_pass.py."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return *(y.detach() for y in tensors[: len(call.moving)]), tensors[0].new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[len(output) :], output[-1])
        ctx.save_for_forward(*inputs[len(output) :], output[-1])

    @staticmethod
    @private.never_compiled
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        call, cotangents, count = ctx.call, cotangents[:-1], len(cotangents) - 1
        needed = ctx.needs_input_grad[1 + count :]
        if call.hides(cotangents):
            *operands, link = ctx.saved_tensors
            return None, *[None] * count, *call.hidden_gradients(operands, needed, cotangents, link)
        if not ((changed := call.changed()) or call.may_change_later()):
            return None, *cotangents, *[None] * len(needed)
        return None, *[None] * count, *call.gradients(changed, ctx.saved_tensors[:-1], needed, cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        return *tangents[: len(ctx.call.moving)], torch.zeros_like(ctx.saved_tensors[-1])


def _is_out_of_reach(y: Tensor) -> bool:
    """Whether it may be differentiated twice in reverse, under a transform, where no graph can hide."""
    return torch.func.debug_unwrap(y).requires_grad or private.levels_with_grad(y) > 1


def kept_true(
    trace: Trace, operands: Sequence[Tensor], run: Callable[[list[Tensor]], Sequence[Tensor]]
) -> Sequence[Tensor] | None:
    """The outputs of `run`, or None if only torch.vmap has their derivatives."""
    if torch.compiler.is_compiling() or private.is_jit_tracing():  # a stored program reads no Python
        return run(list(operands))
    call = _Call(trace)
    operands = [x.clone() if x.is_inference() else x for x in operands]
    outputs = list(run(operands))
    call.moving = [i for i, y in enumerate(outputs) if private.levels_with_grad(y)]
    if call.moving and (
        trace.splits_cotangents
        or (call.is_transformed and not call.is_linear and any(map(_is_out_of_reach, outputs)))
    ):
        return None
    if call.moving:
        diverted = _Diverted.apply(call, *(outputs[i] for i in call.moving), *operands)[:-1]
        for i, y in zip(call.moving, Apart.apply(*diverted) if call.may_hide() else diverted, strict=True):
            outputs[i] = y
    return outputs
