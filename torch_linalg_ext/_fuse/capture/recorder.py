"""The dispatch mode that records a function's ops as a graph.

What depends on the item is a stand-in, with no values. Every other op really runs, with autograd, so that
whatever the function keeps of it, such as a cached factor, is true.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch import private
from ..._dispatch.primitive import NAMESPACE
from ..graph import CHECKS, Graph, Slot, is_view, map_tensors, tensors_in
from ..indices import put_where
from ..limits import MOST_OPS, SHORTEN, DependsOnStrides, Unsupported
from ..rehearsal import METADATA, is_about_shapes, is_anomaly_check
from ..sizes import check_growth
from ..suspension import autocasts, current, suspended, under_autocast
from .aten_linalg import AS_OURS, UNKNOWN
from .draft import BRANCHLESS, Draft, Session
from .layouts import VIEW_OR_COPY, merges_dimensions
from .places import from_here, users_line
from .stand_ins import Geometry, StandIn, outcome, stand_in, stand_ins

_MASKED = ("index", "index_put", "index_put_", "_index_put_impl_")
_NATIVE = f"_{NAMESPACE}_"  # how the namespaces of our libraries start
_VALUE_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class _Facts(NamedTuple):
    text: str
    name: str
    mutates: bool
    is_view: bool
    reads_values: bool
    is_linalg: bool  # whether an op of ours takes its place


@functools.cache
def _facts(op: Any) -> _Facts:
    name = private.op_name(op)[0]
    if any(
        x.alias_info and x.alias_info.is_write for x in private.schema_arguments(op)[1:]
    ) or name.startswith("_foreach"):
        raise Unsupported(f"{op} edits several tensors or an `out`", "use the op that returns its result")
    if op.namespace not in ("aten", NAMESPACE) or name == "from_file":
        raise Unsupported(f"{op} is not an op of torch's or ours")
    reads = name not in _MASKED and any(tag in op.tags for tag in _VALUE_TAGS)
    return _Facts(str(op), name, private.mutates(op), is_view(op), reads, op in AS_OURS)


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if type(x) is StandIn else x


class Recorder(Draft, private.DispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it; it watches no frame here

    @private.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with private.disable_torch_function():
                return self._record(op, args, kwargs or {})
        except Unsupported as error:
            raise self.refuse(error) from None
        except RuntimeError as error:
            if op is torch.ops.aten.view.default and "size and stride" in str(error):
                raise self.refuse(DependsOnStrides()) from None
            raise

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (space := op.namespace) == "prim" or space.startswith(_NATIVE):  # a question, such as for the plan
            return op(*args, **kwargs)
        tensors = tensors_in((args, kwargs) if kwargs else args)
        if is_about_shapes(tensors, kwargs):
            return op(*map_tensors(_on_meta, args), **kwargs)
        facts, session = _facts(op), self.session
        if facts.name in METADATA:
            return outcome(op, args, kwargs, {})
        if (
            facts.text in CHECKS
            and is_anomaly_check(op)
            and private.current_backward() != self.outer_backward
        ):
            return torch.tensor(False)
        if len(self._nodes) >= MOST_OPS:
            raise Unsupported(f"it calls more than {MOST_OPS:,} ops", SHORTEN)
        if facts.name == "lift_fresh":
            if args[0].untyped_storage().resizable():
                return self._lifted(args[0])
            session.borrowed.add(args[0].untyped_storage())
            return args[0]
        if facts.name.endswith("batch_norm") and args[3] is not None and args[5]:
            raise Unsupported("a batch norm updates its running statistics", "put it in eval mode")
        if facts.is_linalg and not all(map(self.has_values, tensors_in(args))):
            return self._as_ours(op, args, kwargs)
        if facts.name == "detach" and type(args[0]) is StandIn and not self._can_see(args[0]):
            return stand_in(Slot.of(args[0]), self.device)  # autograd is saving what may never be read
        if not (args and type(args[0]) is StandIn):  # else `outcome` does it, once
            check_growth(op, args, kwargs)
        if (facts.mutates or facts.is_view) and isinstance(args[0], Tensor) and self.has_values(args[0]):
            is_borrowed = args[0].untyped_storage() in session.borrowed
            if facts.mutates and (
                is_borrowed or not self.knows(args[0]) or args[0].untyped_storage() in self._outside
            ):
                return self._edited_outside(op, args, kwargs)
            if is_borrowed:
                return op(*args, **kwargs)

        if session.borrowed or any([self.own(x) is not x for x in tensors]):
            args, kwargs = map_tensors(self.own, (args, kwargs))
            tensors = tensors_in((args, kwargs))
        masks: dict[int, Tensor] = {}
        if facts.name in _MASKED and any(
            x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1]
        ):
            if (result := self._with_masks(facts, args, masks)) is not None:
                return result
            args = args[0], [masks.get(id(x), x) for x in args[1]], *args[2:]
            tensors = tensors_in((args, kwargs))
        if not all(map(self.has_values, tensors)):
            result = self._without_values(
                op, facts, args, kwargs, tensors, masks and {id(x): x.cpu() for x in masks.values()}
            )
        elif facts.reads_values:
            return self._read_by(op, facts, args, kwargs, tensors)
        else:
            result = self._computed(op, args, kwargs)
            if facts.text in CHECKS and bool(result) != CHECKS[facts.text]:
                return self._read_by(op, facts, args, kwargs, tensors)
        self._add_node(facts.text, *self._with_dtype(op, args, kwargs, tensors, result), result)
        if facts.name in VIEW_OR_COPY:
            self._note_fork(facts, args[0], result)
        elif facts.text in CHECKS:
            self._dependent.discard(self._count - 1)
        return result

    def _note_fork(self, facts: _Facts, x: Tensor, result: Tensor) -> None:
        is_reshape = facts.is_view and facts.name != "alias"
        if merges_dimensions(x.shape, result.shape) if is_reshape else self.may_copy:
            self._forks[len(self._nodes) - 1] = self.may_copy

    def _with_dtype(
        self, op: Any, args: Any, kwargs: dict[str, Any], tensors: Sequence[Tensor], result: Any
    ) -> tuple[Any, dict[str, Any]]:
        """The same call, in a form that does not depend on the default dtype, which may change."""
        if not isinstance(result, Tensor) or not (result.is_floating_point() or result.is_complex()):
            return args, kwargs
        if not tensors and any(x.name == "dtype" and x.kwarg_only for x in private.schema_arguments(op)):
            return args, kwargs | {"dtype": result.dtype}
        if (
            any([x.is_floating_point() or x.is_complex() for x in tensors])
            or torch.Tag.pointwise not in op.tags
        ):
            return args, kwargs
        to = torch.ops.aten._to_copy.default
        return map_tensors(lambda x: self._record(to, (x,), {"dtype": result.dtype}), args), kwargs

    def _computed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except Exception:  # which the function may catch, and other values may not cause
            self.session.volatile = self.session.volatile or f"an op raises at {users_line()}"
            raise

    def _as_ours(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            result = AS_OURS[op](*args, **kwargs)
        if not isinstance(result, tuple):
            return result
        return tuple(stand_in(Slot((0,), torch.int32), self.device) if y is UNKNOWN else y for y in result)

    def _read_by(
        self, op: Any, facts: _Facts, args: Any, kwargs: dict[str, Any], tensors: Sequence[Tensor]
    ) -> Any:
        """An op whose result, or its shape, shows values. Under the conditions that result is a constant."""
        for x in tensors:
            self.read(x)
        result = op(*args, **kwargs)
        for y in tensors_in(result):
            if not Slot.of(y).is_differentiable:
                self._lifted(y)
        return result

    def _with_masks(self, facts: _Facts, args: Any, masks: dict[int, Tensor]) -> Any:
        """A write of one value under one mask is a `where`. Any other mask must be known."""
        given = [x for x in args[1] if x is not None and x.dtype in (torch.bool, torch.uint8)]
        if facts.name != "index" and any(self._values[id(x)][1] in self._dependent for x in given):
            try:
                with self:
                    result = put_where(args[0], args[1], args[2], *args[3:4])
                    return args[0].copy_(result) if facts.mutates else result
            except Unsupported:
                pass
        for x in given:
            if not self.has_values(x):
                raise Unsupported("a mask that depends on the item has no fixed shape", "use torch.where")
            self.read(x)
            masks[id(x)] = self._lifted(x.clone(), is_fixed=True)
        return None

    def _without_values(
        self,
        op: Any,
        facts: _Facts,
        args: Any,
        kwargs: dict[str, Any],
        tensors: Sequence[Tensor],
        masks: dict[int, Tensor],
    ) -> Any:
        if facts.reads_values:
            raise Unsupported("Python reads a value that depends on the item or on a transform", BRANCHLESS)
        if facts.text in CHECKS:
            return torch.tensor(CHECKS[facts.text])
        device = kwargs.get("device")
        if device and (device.type != self.device.type or device.index not in (None, self.device.index)):
            raise Unsupported(f"it moves a tensor to {device}")
        made = outcome(op, args, kwargs, masks)
        if not facts.mutates:
            return stand_ins(made, self.device)
        target = args[0]
        if made != Geometry.of(target):
            if self._values[id(target)][1] < 0:
                raise Unsupported("it reshapes an argument in place", "use the op that returns a view")
            private.set_geometry(target, made.shape, made.strides, made.offset)
        if self.has_values(target):
            self.session.tainted.add(target.untyped_storage())
            if Slot.of(
                target
            ).is_differentiable:  # so that no false number is left, should the function keep it
                target.new_empty(0).set_(target.untyped_storage()).fill_(math.nan)
        return target

    def _edited_outside(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The function really edits a tensor of the user's, at every call. The graph keeps the old values."""
        target, session = args[0], self.session
        if self._outer or not all(map(self.is_plain, tensors_in((args, kwargs)))):
            raise Unsupported("it edits a tensor from outside in place", "return the new value instead")
        session.volatile = session.volatile or f"it edits a tensor from outside at {users_line()}"
        for x in self._sharing(target):
            number = self._values.pop(id(x))[1]
            if number < 0:
                place = -1 - number - (len(self._inputs) - len(self.captured))
                if x.requires_grad or place < 0:
                    raise Unsupported(
                        "it edits a parameter or a shared argument in place", "return the new value instead"
                    )
                self.captured[place] = x.clone()
        session.undo.append(functools.partial(target.data.copy_, target.clone()))
        return op(*args, **kwargs)

    def run(self, function: Callable[[list[Tensor]], Any], inputs: Sequence[Tensor | Slot]) -> Any:
        """What the function returns, with tensors that the graph knows."""
        place, grad_enabled = self._outer and users_line(), torch.is_grad_enabled() or self._outer is None
        casts = autocasts() if self._outer else ()
        with suspended():
            given = list(map(self._argument, inputs))
            current.recorder, current.place = self, place or ""
            with self, self.session.modes(self), torch.set_grad_enabled(grad_enabled), under_autocast(casts):
                result = from_here(function, given)
            if self.session.failure:
                raise self.session.failure
            return result

    def nested(
        self, function: Callable[[list[Tensor]], Sequence[Tensor]], slots: Sequence[Slot]
    ) -> tuple[Graph, list[Tensor]]:
        """The graph of a loop's body or a branch, and the tensors that it closes over."""
        inner = Recorder(self.session, self)
        graph = inner.graph(inner.run(function, slots))
        if graph.edits_inputs:
            raise self.refuse(
                Unsupported("a loop or a branch edits a tensor from outside in place", "carry the tensor")
            )
        try:
            for place in inner.contiguous_inputs(graph).values():
                raise DependsOnStrides(place)
        except Unsupported as error:
            raise self.refuse(error) from None
        return graph, inner.captured


def record(function: Callable[[list[Tensor]], Sequence[Tensor]], slots: Sequence[Slot]) -> Graph:
    """The graph of a function of ours, which closes over no tensor."""
    recorder = Recorder(Session(torch.device("cpu")))
    return recorder.graph(recorder.run(function, slots))
