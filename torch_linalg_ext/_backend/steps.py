"""The nodes of Dynamo's graph, each with the ATen ops that it stands for.

The graph itself stays as it is, so whatever is not fused runs exactly as the user wrote it. A node that is
not understood is a barrier: nothing moves across it.
"""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .._dispatch import native, private
from .._dispatch.primitive import NAMESPACE
from .._formulas.taps import keep_tap, tap_of
from .._fuse.graph import is_view, map_tensors, tensors_in
from .._fuse.indices import put_where
from .._fuse.limits import Unsupported
from . import routing
from .symbols import SYMBOLIC, Size, example_of, has_examples, is_dense, size_of

NUMBER = "it is a number"

_TORCH = f"{Path(torch.__file__).parent}/"
_HOMES = ("torch", "torch.functional", "torch.nn.functional", "_operator")
_NATIVE_HOMES = ("torch._C._linalg", "torch._C._nn", "torch._C._special", "torch._C._fft")
_ARITHMETIC = ("_operator", "math")
_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag")
_QUESTIONS = ("size", "stride", "numel", "dim", "storage_offset", "item")
# These make a tensor's history visible, or give it other sizes than the nodes before them saw.
_HISTORY = ("grad", "backward", "register_hook", "retain_grad", "_autograd_grad")
_RESHAPING = (
    *("set_", "resize_", "resize_as_", "as_strided_", "detach_"),
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
)
_MASKS = (torch.bool, torch.uint8)
_VALUE_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


@dataclass(eq=False)
class Value:
    """A tensor, or a symbolic float. An edit in place makes no new one."""

    example: Any
    memory: int  # the same for all views of one tensor
    step: "Step"  # that makes it
    holder: fx.Node | None = None  # the first node that has it, unless it is a step's temporary
    constant: Tensor | None = None
    is_watched: bool = False  # the graph returns it, so the caller may ask for the gradient that it gets
    tap: "Value | None" = None  # if it holds eigenvectors (_formulas/taps.py)

    @property
    def is_number(self) -> bool:
        return not isinstance(self.example, Tensor)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.is_number else self.example.dtype

    @functools.cached_property
    def shape(self) -> tuple[Size, ...]:
        return () if self.is_number else tuple(map(size_of, self.example.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)


def values_in(x: Any) -> Iterator[Value]:
    if isinstance(x, Value):
        yield x
    elif isinstance(x, (list, tuple, dict)):
        for y in x.values() if isinstance(x, dict) else x:
            yield from values_in(y)


@dataclass(eq=False)
class Op:
    """A call of ATen's or of a primitive, with a Value for each tensor."""

    target: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    outputs: list[Value]
    records_grad: bool
    flow: Any = None  # rules.py's

    @functools.cached_property
    def name(self) -> str:
        """The same for the form that edits in place."""
        name = private.op_name(self.target)[0]
        return name.removesuffix("_") if self.edits and not name.startswith("__") else name

    @property
    def edits(self) -> bool:
        return private.mutates(self.target)

    @functools.cached_property
    def operands(self) -> list[Value]:
        return list(values_in((self.args, self.kwargs)))

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        """All the arguments."""
        declared = private.schema_arguments(self.target)
        given = {x.name: value for x, value in zip(declared, self.args, strict=False)} | self.kwargs
        return {x.name: x.default_value for x in declared} | given


@dataclass(eq=False)
class Step:
    node: fx.Node
    index: int
    reason: str = ""  # why it is not fused
    is_barrier: bool = False
    is_ordered: bool = False  # it draws random numbers, so it keeps its turn among those that do
    is_pick: bool = False  # it takes one result from a list
    ops: list[Op] = field(default_factory=list)
    given: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    edited: set[int] = field(default_factory=set)  # memories of its arguments
    device: torch.device | None = None

    def refuse(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.is_barrier |= bool(self.edited)

    @property
    def name(self) -> str:
        return _name(self.node)

    @functools.cached_property
    def place(self) -> str:
        """The innermost line of Python that is not torch's."""
        frames = re.findall(r'File "(.*)", line (\d+)', self.node.meta.get("stack_trace") or "")
        own = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
        return ":".join(own[-1]) if own else ""


def _name(node: fx.Node) -> str:
    target = node.args[1] if node.target is getattr else node.target
    return str(getattr(target, "__name__", target)).partition(".")[0]


def _is_pick(node: fx.Node) -> bool:
    return node.target is operator.getitem and type(node.args[1]) is int


def _tensors(arguments: Any) -> list[Tensor]:
    return list(tensors_in(fx.map_arg(arguments, example_of)))


def _memory(x: Tensor) -> int:
    return private.storage_id(x)


def _passed_on(node: fx.Node) -> fx.Node | None:
    """The argument of a dropout that drops nothing. It is also the result, which Dynamo takes for a copy."""
    if node.target not in (torch.dropout, torch.nn.functional.dropout):
        return None
    named: Any = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
    is_idle = named.get("training", named.get("train")) is False or named.get("p") == 0
    return named["input"] if is_idle else None


def _is_ordinary(x: Tensor) -> bool:
    return (
        type(x) is private.TRACING_TYPES[0]
        and private.transform_level(x) == -1
        and x.layout == torch.strided
        and not (x.is_nested or x.is_quantized)
    )


def _is_of_torch(node: fx.Node) -> bool:
    """Whether all that it does to tensors goes through the dispatcher."""
    target: Any = node.target
    if node.op == "call_method":
        return isinstance(example_of(node.args[0]), Tensor)  # type: ignore[arg-type]
    if node.op != "call_function" or target is getattr:
        return target is getattr and node.args[1] in _VIEW_ATTRIBUTES
    if namespace := private.namespace_of(target):
        return namespace in ("aten", NAMESPACE, routing.NAMESPACE)
    owner = getattr(target, "__objclass__", None)
    if owner is not None:
        return issubclass(Tensor, owner)
    return getattr(target, "__module__", None) in (*_HOMES, *_NATIVE_HOMES)


class _Recorder(private.DispatchMode):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step
        self.values: dict[int, tuple[Any, Value]] = {}  # by the id of a tensor, which is kept alive
        self.numbers: dict[Any, Value] = {}  # by their expressions

    def _known(self, x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [self._known(y) for y in x]
        if isinstance(x, torch.SymFloat):
            return self.numbers.get(private.expression(x), x)
        if isinstance(x, Tensor) and id(x) not in self.values:
            raise Unsupported("it uses a tensor that is not among its arguments")
        return self.values[id(x)][1] if isinstance(x, Tensor) else x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, private.op_name(op)[0]
        if op.namespace == "prim" or op.namespace.startswith(f"_{NAMESPACE}_") or name.startswith("sym_"):
            return op(*args, **kwargs)
        if private.has_kernel(
            op, "CompositeImplicitAutograd"
        ):  # beneath this mode, autograd does not split it
            with self:
                return private.kernel_for(op, "CompositeImplicitAutograd")(*args, **kwargs)
        masks = name.startswith("index") and any(x.dtype in _MASKS for x in tensors_in(args[1:2]))
        if masks and name in ("index_put", "index_put_"):
            with self, contextlib.suppress(Unsupported):
                result = put_where(*args)
                return args[0].copy_(result) if private.mutates(op) else result
        if any(tag in op.tags for tag in _VALUE_TAGS) and (masks or name != "index"):
            raise Unsupported("it reads values, or has a shape that depends on them")
        result = op(*args, **kwargs)
        is_constant = name == "lift_fresh" and id(args[0]) not in self.values
        known = [] if is_constant else self._known(args)
        named = {key: self._known(x) for key, x in kwargs.items()}
        outputs = []
        for y in tensors_in(result):
            if not (private.mutates(op) and id(y) in self.values):
                memory = known[0].memory if is_view(op) and known else _memory(y)
                self.values[id(y)] = y, Value(y, memory, self.step, constant=args[0] if is_constant else None)
            outputs.append(self.values[id(y)][1])
        self.step.ops.append(Op(op, known, named, outputs, torch.is_grad_enabled()))
        return result


class _Reader:
    def __init__(self, graph: fx.Graph) -> None:
        self._values: dict[fx.Node, Any] = {}  # the examples, with a Value for each tensor
        self._stand_ins: dict[Value, Tensor] = {}
        self._autocasts: dict[fx.Node, Any] = {}
        self._refusal = ""  # of all that follows
        self._reshaped: set[int] = set()
        self._aliases: dict[
            int, int
        ] = {}  # the true memories of the examples that only seem to have their own
        for node in graph.nodes:
            if (source := _passed_on(node)) and _is_ordinary(x := example_of(source)):
                self._aliases[_memory(example_of(node))] = self._memory(x)
                self._reshaped.update([] if is_dense(x) else [self._memory(x)])
            name = _name(node) if node.op.startswith("call") else ""
            given = _tensors(node.args) if name in _HISTORY else []
            if given and all(private.transform_level(x) == -1 for x in given):
                self._refusal = "the graph takes gradients, or hooks into them"
            if name in _RESHAPING or "out" in node.kwargs:
                for x in _tensors((node.args[:1], node.kwargs)):
                    self._reshaped.update([self._memory(x)] if _is_ordinary(x) else [])

    def _memory(self, x: Tensor) -> int:
        return self._aliases.get(_memory(x), _memory(x))

    def read(self, graph: fx.Graph) -> list[Step]:
        steps: list[Step] = []
        try:
            for node in list(graph.nodes):
                steps.append(step := Step(node, len(steps)))
                step.given = list(values_in([self._values[x] for x in node.all_input_nodes]))
                if node.op.startswith("call"):
                    self._call(step)
                elif node.op == "output":
                    for x in step.given:
                        x.is_watched = not x.is_number and x.example.requires_grad
                if node not in self._values:
                    self._values[node] = self._opaque(example_of(node), step)
                step.results = list(values_in(self._values[node]))
                if isinstance(value := self._values[node], Value):
                    value.holder = value.holder or node
        finally:
            for state in reversed(self._autocasts.values()):
                state.__exit__(None, None, None)
        return steps

    def _opaque(self, x: Any, step: Step) -> Any:
        if isinstance(x, (list, tuple)):
            return [self._opaque(y, step) for y in x]
        if isinstance(x, (Tensor, torch.SymFloat)):
            return Value(x, self._memory(x) if isinstance(x, Tensor) and _is_ordinary(x) else id(x), step)
        return x

    def _call(self, step: Step) -> None:
        node, name = step.node, step.name
        tensors = [x for x in step.given if not x.is_number]
        if _is_pick(node) and isinstance(held := self._values.get(node.args[0]), list):  # type: ignore[arg-type]
            self._values[node] = held[node.args[1]]  # type: ignore[index]
            step.given, step.is_pick = list(values_in(self._values[node])), True
            return
        is_symbolic = isinstance(example_of(node), (*SYMBOLIC, torch.Size))
        is_arithmetic = not tensors and (is_symbolic or getattr(node.target, "__module__", "") in _ARITHMETIC)
        if is_arithmetic or (is_symbolic and name in _QUESTIONS):
            step.refuse(NUMBER)
            return
        if "autocast" in name:
            self._follow_autocast(node, name)
        try:
            self._trace(step, tensors)
        except Exception as error:  # whatever the cause, the node will run as it is
            step.ops, step.is_barrier = [], True
            step.reason = str(error) if isinstance(error, Unsupported) else "it cannot be traced"

    def _follow_autocast(self, node: fx.Node, name: str) -> None:
        """So that the casts are among the ops."""
        if name == "_enter_autocast" and not node.all_input_nodes:
            self._autocasts[node] = node.target(*node.args)  # type: ignore[operator]
        elif name == "_exit_autocast" and node.args[0] in self._autocasts:
            self._autocasts.pop(node.args[0]).__exit__(None, None, None)  # type: ignore[arg-type]
        else:
            self._refusal = "the state of autocast is not known"

    def _trace(self, step: Step, tensors: Sequence[Value]) -> None:
        node, recorder = step.node, _Recorder(step)
        expected = list(tensors_in(example_of(node)))
        every = [*expected, *(x.example for x in tensors)]
        if self._refusal:
            raise Unsupported(self._refusal)
        if not _is_of_torch(node) or not every or node.kwargs.get("requires_grad"):
            raise Unsupported("it is not an op on tensors")
        if not all(map(_is_ordinary, every)):
            raise Unsupported("a tensor is sparse, of a subclass, or under a transform")
        if any(self._memory(x) in self._reshaped for x in every):
            raise Unsupported("a tensor is reshaped in place, or is an `out`")
        if not has_examples(node):
            raise Unsupported("it cannot be traced")
        counts = [n for n in map(example_of, node.all_input_nodes) if isinstance(n, torch.SymInt)]
        if any(private.example_size(n, -1) < 0 for n in (*counts, *(n for x in every for n in x.shape))):
            raise Unsupported("it reads values, or has a shape that depends on them")

        def stand_in(x: Any) -> Any:
            if type(x) is list:
                return list(map(stand_in, x))
            if not isinstance(x, Value):
                return x
            if x.is_number:
                recorder.numbers[private.expression(x.example)] = x
                return x.example
            if x not in self._stand_ins:
                self._stand_ins[x] = x.example.data  # with a version counter of its own
                if x.tap:
                    keep_tap(self._stand_ins[x], None)
            recorder.values[id(self._stand_ins[x])] = self._stand_ins[x], x
            return self._stand_ins[x]

        with private.fake_mode_of(every[0]), torch.inference_mode(False), torch.enable_grad():
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: stand_in(self._values[x]))
            with recorder:
                if source := _passed_on(node):
                    result = stand_in(self._values[source])
                else:
                    result = routing.as_ours(_function(node), args, dict(kwargs))
        self._adopt(step, recorder, result, expected)
        self._judge(step, every)

    def _adopt(self, step: Step, recorder: _Recorder, result: Any, expected: Sequence[Tensor]) -> None:
        """Dynamo's own examples have the strides that the rest of the graph counts on."""
        found = [recorder.values[id(y)][1] for y in tensors_in(result)]
        outside = {x.memory for x in step.given}
        step.edited = {op.operands[0].memory for op in step.ops if op.edits} & outside
        sets_state = step.node.op == "call_method" and re.fullmatch(r".*[^_]_", step.name)
        if not step.edited and (sets_state or not found):
            raise Unsupported("it is not an op on tensors")
        for value, x in zip(found, expected, strict=True):
            is_alike = (value.shape, value.dtype) == (tuple(map(size_of, x.shape)), x.dtype)
            memory = self._memory(x)
            if not is_alike or (value.memory != memory and outside & {value.memory, memory}):
                raise Unsupported("it cannot be traced")
        for value, x in zip(found, expected, strict=True):
            if value.step is step:
                value.example, value.memory = x, self._memory(x)

        for value, y in zip(found, tensors_in(result), strict=True):
            if (tap := tap_of(y)) is not None:
                value.tap = recorder.values[id(tap)][1]

        def known(x: Any) -> Any:
            return list(map(known, x)) if isinstance(x, (list, tuple)) else x

        self._values[step.node] = map_tensors(lambda y: recorder.values[id(y)][1], known(result))

    def _judge(self, step: Step, tensors: Sequence[Tensor]) -> None:
        for op in step.ops:
            declared = private.schema_arguments(op.target)
            edits_others = any(x.alias_info and x.alias_info.is_write for x in declared[1:])
            # A batch norm edits its statistics, and does not say so.
            if op.target.namespace not in ("aten", NAMESPACE) or edits_others or "batch_norm" in op.name:
                raise Unsupported("it has no rule")
            if torch.Tag.nondeterministic_seeded in op.target.tags:
                step.is_ordered = True
                step.refuse("it draws random numbers")
        step.device = tensors[0].device
        if any(x.device != step.device for x in tensors):
            step.refuse("its tensors are on different devices")
        elif not (tensors[0].is_cpu or tensors[0].is_cuda) or native.backend_for(tensors[0]) is None:
            step.refuse("we have no kernels for the device")
        elif any(0 in x.shape for x in (*step.given, *values_in(self._values[step.node]))):
            step.refuse("a tensor is empty")
        elif any(x.holder is None for x in step.given) or (
            isinstance(example_of(step.node), (list, tuple)) and not all(map(_is_pick, step.node.users))
        ):
            step.refuse("a list of tensors is passed on whole")


def _function(node: fx.Node) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(Tensor, node.target) if node.op == "call_method" else node.target  # type: ignore[arg-type, assignment]
    return function


def read(graph: fx.Graph) -> list[Step]:
    return _Reader(graph).read(graph)
